"""Videos are answered frame by frame, and no other file loses frames without a word."""

import csv
import io

import numpy as np
import pytest
import tifffile
from PIL import Image

import onchip
from onchip.runtime import decode, video

FRAMES = np.uint8(255 * np.eye(3))[[0] * 5 + [1] * 5 + [2] * 5, None].repeat(16, 1).repeat(16, 2)
"""Half a second each of a cat, a dog and a fox, to the model `brightest`."""
LABELS = ["cat"] * 5 + ["dog"] * 5 + ["fox"] * 5


def clip(path, frames=FRAMES, degrees=0, mirrored=False):
    av = pytest.importorskip("av")
    with av.open(str(path), "w") as file:
        stream = file.add_stream("mpeg4", rate=10, bit_rate=10**6)
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:]
        if degrees or mirrored:
            stream.set_display_rotation(degrees, hflip=mirrored)
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray")))
        file.mux(stream.encode())
    return path


def animation(path):
    first, *others = map(Image.fromarray, FRAMES[::5])
    first.save(path, save_all=True, append_images=others, duration=500)
    return path


@pytest.mark.parametrize("suffix", ["mp4", "MOV", "mkv", "avi"])
def test_each_frame_gets_a_row_with_its_time(brightest, tmp_path, suffix):
    found = onchip.load(brightest, device="cpu").predict(clip(tmp_path / f"é.{suffix}"))
    assert [answer["label"] for answer in found] == LABELS
    assert [answer["time"] for answer in found] == pytest.approx(np.arange(15) / 10)


def test_the_command_takes_videos_beside_images_and_writes_their_frames(brightest, tmp_path):
    Image.fromarray(FRAMES[-1]).save(photo := tmp_path / "photo.png")
    (broken := tmp_path / "broken.mp4").write_bytes(b"nothing")
    files = clip(tmp_path / "clip.mp4"), broken, photo
    outputs = {"csv": tmp_path / "a.csv", "sort": tmp_path / "sorted", "plot": tmp_path / "a.png"}
    result = onchip.predict(brightest, *files, every=0.5, device="cpu", **outputs)
    rows = list(csv.DictReader(io.StringIO(outputs["csv"].read_text("utf-8-sig"))))
    wanted = [("fox", ""), ("cat", "0.0"), ("dog", "0.5"), ("fox", "1.0")]
    assert [(row["label"], row["time"]) for row in rows] == wanted
    assert [entry["path"] for entry in result["skipped"]] == [str(broken)]
    assert (tmp_path / "sorted" / "dog" / "clip-00000.500s.jpg").is_file()
    assert onchip.predict(brightest, files[0], limit=3, device="cpu")["count"] == 3
    with pytest.raises(onchip.InputError, match="not a readable video"):
        onchip.predict(brightest, broken, device="cpu")


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_frames_are_upright(tmp_path, degrees, mirrored):
    stored = np.zeros((1, 32, 48), np.uint8)
    stored[:, :16, :16] = 255
    ((_, frame),) = video.frames(str(clip(tmp_path / "a.mp4", stored, degrees, mirrored)), None)
    wanted = np.rot90(stored[0], degrees // 90)[:, :: -1 if mirrored else 1]
    assert np.abs(np.asarray(frame.convert("L"), int) - wanted).mean() < 5


def test_a_playlist_does_not_open_other_files(brightest, tmp_path):
    clip(tmp_path / "private.mp4")
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile private.mp4\n", "utf-8")
    with pytest.raises(onchip.InputError, match="not a readable video"):
        onchip.load(brightest, device="cpu").predict(tmp_path / "a.mp4")


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_an_animation_is_named_or_with_every_read_whole(brightest, tmp_path, capsys, suffix):
    path = animation(tmp_path / f"a.{suffix}")
    assert len(onchip.load(brightest, device="cpu").predict(path)) == 1
    assert onchip.predict(brightest, tmp_path, device="cpu")["count"] == 1
    assert capsys.readouterr().err.count(f"a.{suffix} has several frames") == 2
    found = onchip.predict(brightest, path, every=0, device="cpu")["predictions"]
    assert [(p["label"], p["time"]) for p in found] == [("cat", 0), ("dog", 0.5), ("fox", 1)]


def test_check_and_eval_name_such_a_file_also_from_the_cache(brightest, folders, capsys):
    data = folders(cat="cc", dog="dd")
    path = animation(data / "cat" / "moving.gif")
    problems = onchip.check(data)["problems"]
    assert [p["path"] for p in problems if p["kind"] == "several_frames"] == [str(path)]
    for _ in range(2):
        onchip.eval(brightest, data, device="cpu")
        assert "moving.gif has several frames" in capsys.readouterr().err


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize(("axes", "cut"), [("ZYX", True), ("TYX", True), ("CYX", False)])
def test_slices_count_as_frames_and_channels_do_not(axes, cut, dtype):
    tifffile.imwrite(
        file := io.BytesIO(), FRAMES[::5].astype(dtype), imagej=True, metadata={"axes": axes}
    )
    assert decode.picture_of(file.getvalue(), decode.ANY_MODEL).more_frames == cut


@pytest.mark.parametrize(
    ("kind", "size", "cut"), [("TIFF", 48, True), ("TIFF", 8, False), ("MPO", 48, False)]
)
def test_a_preview_is_not_a_frame(kind, size, cut):
    first, second = Image.new("RGB", (48, 48), "red"), Image.new("RGB", (size, size), "blue")
    first.save(file := io.BytesIO(), kind, save_all=True, append_images=[second])
    picture = decode.picture_of(file.getvalue(), decode.ANY_MODEL)
    assert (picture.more_frames, picture.image.getpixel((0, 0))[0] > 200) == (cut, True)
