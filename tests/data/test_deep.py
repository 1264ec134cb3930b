"""Deep pixels, bands, colour profiles and transparency, from a training set to a model's input."""

import dataclasses
import io
import struct
import threading
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from data.making import encoded, folder, scene
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from pictures import SIDE, field, p3, shape, strokes, tiff, with_alpha
from PIL import Image, ImageCms

from onchip.data import scan
from onchip.data.decoding import choose_decoding
from onchip.data.skipped import Skipped
from onchip.data.sources import open_data
from onchip.data.store import build_store, survey
from onchip.runtime import decode, deep, formats, raster
from onchip.runtime.errors import InputError
from onchip.runtime.preprocess import Preprocess

STORED = Preprocess(height=SIDE, width=SIDE, channels=3)
NEW = dataclasses.replace(STORED, decoding=2)
COUNT = 12


def trained_on(top, files, bands=None, base=STORED):
    names = (f"{'ab'[index % 2]}/{index}.tif" for index in range(len(files)))
    return choose_decoding(
        open_data(folder(top, dict(zip(names, files, strict=True)))), base, bands
    )


def seen(image, preprocess=NEW):
    return decode.pixels_of(image, preprocess).astype(int)


def png(values):
    return bytes(imagecodecs.png_encode(values))


def colours(seed):
    return np.asarray(scene(seed, (SIDE, SIDE)))


def dicom(stored, photometric="MONOCHROME2", **elements):
    pydicom = pytest.importorskip("pydicom")
    header = pydicom.Dataset()
    header.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    header.set_pixel_data(stored, photometric, stored.itemsize * 8)
    for name, value in elements.items():
        header.add_new(name, *value) if isinstance(value, tuple) else setattr(header, name, value)
    header.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def with_border(values, fill):
    values = values.copy()
    values[:, : SIDE // 4] = fill
    return values


@pytest.mark.parametrize(
    ("dtype", "low", "span", "fill", "write"),
    [
        ("u2", 29400, 300, 0, png),
        ("u2", 29400, 300, 65535, tiff),
        ("u2", 29400, 300, 29000, lambda v: tiff(v, no_data=29000)),
        ("i2", -200, 12000, -9999, tiff),
        ("i2", -200, 900, -32768, lambda v: tiff(v, compression="lzw")),
        ("i2", -200, 900, -300, lambda v: dicom(v, PixelPaddingValue=("SS", -300))),
        ("i2", -200, 900, -300, lambda v: dicom(v, PixelPaddingValue=("US", 65236))),
        ("i4", 10**9, 1000, -1, tiff),
        ("f4", 20, 5, np.nan, lambda v: tiff(v, compression="zlib", predictor=True)),
        ("f4", 20, 5, -3.4e38, tiff),
        ("f4", 0.001, 0.002, 9.97e36, tiff),
        ("f8", -1, 2, -999, tiff),
    ],
)
def test_one_scale_comes_from_the_values_that_are_data(tmp_path, dtype, low, span, fill, write):
    values = [(low + span * field(seed)).astype(dtype) for seed in range(COUNT)]
    how, (line,) = trained_on(tmp_path, [write(with_border(v, fill)) for v in values])
    black, white = how.value_range
    assert low - span / 10 <= black <= low < low + span <= white <= low + 1.1 * span
    assert f"{black:.10g} is black" in line
    dimmer = (low + span * field(0) / 2).astype(dtype)
    wanted = (dimmer.astype(float) - black) * 255 / (white - black)
    assert np.abs(seen(write(dimmer), how)[..., 0] - wanted).max() <= 0.6


@pytest.mark.parametrize("base", [100, 29400])
def test_hot_pixels_and_one_odd_file_do_not_move_the_scale(tmp_path, base):
    clean = [np.uint16(base + 3000 * field(seed)) for seed in range(COUNT)]
    hot = [values.copy() for values in clean]
    for index, values in enumerate(hot):
        values[5, 7] = 50_000 + index
    hot[3] = np.uint16(65000 * field(3))
    how, _ = trained_on(tmp_path / "clean", list(map(tiff, clean)))
    assert trained_on(tmp_path / "hot", list(map(tiff, hot)))[0] == how
    for model in (how, NEW):
        assert (seen(tiff(hot[0]), model) != seen(tiff(clean[0]), model)).any(axis=-1).sum() <= 1


@pytest.mark.parametrize("place", [(5, 7), (0, 0), (SIDE - 1, 9)])
@pytest.mark.parametrize("value", [0, 4095, 5000])
def test_a_lone_hot_or_dead_pixel_is_replaced(place, value):
    how, values = dataclasses.replace(NEW, value_range=(0, 4095)), np.full((SIDE, SIDE), 1606, "u2")
    values[place] = value
    assert (seen(tiff(values), how) == 100).all()
    values[10:12, 10:12] = value
    assert (seen(tiff(values), how)[10:12, 10:12] != 100).all()


def test_small_bright_objects_keep_their_brightness(tmp_path):
    noise = np.random.default_rng(0).integers(90, 110, (COUNT, 96, 96), np.uint16)
    for index, values in enumerate(noise):
        values[8:12, 8:12] += (1000, 9000)[index % 2]
    how, _ = trained_on(tmp_path, list(map(tiff, noise)))
    assert 9000 < how.value_range[1] < 10_000


@pytest.mark.parametrize("write", [png, tiff, lambda v: dicom(v, "RGB")], ids=range(3))
@pytest.mark.parametrize("white", [4095, 65535])
def test_deep_colour_looks_like_its_8_bit_twin(tmp_path, write, white):
    files = [write(np.uint16(np.rint(colours(s) * (white / 255)))) for s in range(COUNT)]
    how, _ = trained_on(tmp_path, [*files, encoded(scene(0))])
    assert how.value_range == (0, white)
    for model in (how, NEW):
        assert np.array_equal(seen(files[1], model), colours(1))
        assert np.array_equal(seen(png(colours(1)), model), colours(1))


def test_floats_and_whole_numbers_of_another_range_are_refused(tmp_path):
    files = [tiff(np.uint16(60000 * field(s)) if s % 3 else field(s)) for s in range(COUNT)]
    with pytest.raises(InputError, match="cannot share one scale"):
        trained_on(tmp_path, files)


def test_stored_models_read_as_they_learnt():
    assert seen(tiff(np.full((SIDE, SIDE), 4095, "u2")), STORED).min() == 255
    assert seen(tiff(np.full((SIDE, SIDE), 4096, "u2")), STORED).max() == 16
    assert np.array_equal(seen(png(np.uint16(colours(0)) * 16), STORED), colours(0) // 16)
    pages = tiff(np.moveaxis(colours(0), -1, 0), imagej=True, metadata={"axes": "CYX"})
    assert np.array_equal(seen(pages, STORED)[..., 2], colours(0)[..., 0])
    assert seen(encoded(strokes(0, 255)), STORED).min() == 255
    assert np.array_equal(
        seen(encoded(scene(0, (SIDE, SIDE)), icc_profile=p3()), STORED), colours(0)
    )


@pytest.mark.parametrize(
    ("arrange", "options"),
    [
        (lambda v: v, {"imagej": True, "metadata": {"axes": "CYX"}}),
        (lambda v: np.stack([v, 0 * v]), {"imagej": True, "metadata": {"axes": "ZCYX"}}),
        (lambda v: np.stack([v, 0 * v], 1), {"ome": True, "metadata": {"axes": "CZYX"}}),
        (lambda v: np.stack([v, 0 * v], 1), {"metadata": {"axes": "CZYX"}}),
        (lambda v: v, {"metadata": None}),
        (lambda v: v, {"planarconfig": "separate"}),
    ],
)
def test_channels_become_colours(tmp_path, arrange, options):
    file = tiff(arrange(np.moveaxis(colours(0), -1, 0)), photometric="minisblack", **options)
    how, (line,) = trained_on(tmp_path, [file, file])
    assert "1, 2, 3 as red, green and blue" in line
    assert np.array_equal(seen(file, how), colours(0))
    assert np.array_equal(seen(file), colours(0))


def test_a_stack_gives_its_first_slice_and_says_so(tmp_path):
    file = tiff(np.moveaxis(colours(0), -1, 0), imagej=True, metadata={"axes": "ZYX"})
    how, (line,) = trained_on(tmp_path, [file, file])
    assert "sees 1 as grey" in line
    assert np.array_equal(seen(file, how)[..., 1], colours(0)[..., 0])


@pytest.mark.parametrize("count", [4, 13])
@pytest.mark.parametrize("layout", ["contig", "separate", None])
def test_many_bands_must_be_chosen(tmp_path, count, layout):
    values = np.zeros((SIDE, SIDE, count), np.uint16)
    values[..., [3, 2, 1]] = np.uint16(colours(0)) * 257
    values = values if layout == "contig" else np.moveaxis(values, -1, 0)
    files = [tiff(values, photometric="minisblack", planarconfig=layout)] * 2
    with pytest.raises(InputError, match=rf"(?s)has {count} bands.*--bands"):
        trained_on(tmp_path, files)
    with pytest.raises(decode.Unreadable, match=rf"{count} bands.*--bands"):
        seen(files[0])
    with pytest.raises(InputError, match=f"has only {count}"):
        trained_on(tmp_path, files, "14")
    how, _ = trained_on(tmp_path, files, "4, 3,2")
    assert np.array_equal(seen(files[0], how), colours(0))
    assert trained_on(tmp_path, files, base=how)[0] == how
    with pytest.raises(decode.Unreadable, match="no band 4"):
        seen(png(colours(0)), how)


@pytest.mark.parametrize("bands", ["", "0", "red", "1,2,3,4", "-1", (1.5,), ()])
def test_bad_bands_are_refused(tmp_path, bands):
    with pytest.raises(InputError, match="--bands must be"):
        trained_on(tmp_path, [png(colours(0))] * 2, bands)


@pytest.mark.parametrize(
    "write",
    [
        png,
        lambda v: tiff(v, photometric="rgb", extrasamples=["unspecified"]),
        lambda v: tiff(v, photometric="rgb", extrasamples=["unassalpha"]),
        lambda v: tiff(np.uint16(v) * 257, photometric="rgb", extrasamples=["unassalpha"]),
    ],
    ids=range(4),
)
def test_a_fourth_band_of_data_is_not_transparency(tmp_path, write):
    infrared = [np.uint8(20 + 200 * field(seed)) for seed in range(COUNT)]
    infrared[0][:, : SIDE // 2] = 0
    files = [write(np.dstack([colours(seed), infrared[seed]])) for seed in range(COUNT)]
    how, lines = trained_on(tmp_path, files)
    assert "--bands" in " ".join(lines)
    assert np.array_equal(seen(files[0], how), colours(0))
    assert np.array_equal(seen(files[1]), colours(1))
    how, _ = trained_on(tmp_path, files, (4, 1, 2))
    assert np.abs(seen(files[1], how)[..., 0] - infrared[1]).max() <= 1


@pytest.mark.parametrize(
    ("inks", "background"),
    [([0], 255), ([255], 0), ([(250, 240, 230)], 0), ([0, 255], 128), ([0, 128, 255], 192)],
)
def test_the_background_differs_from_every_ink(tmp_path, inks, background):
    files = [encoded(strokes(seed, inks[seed % len(inks)])) for seed in range(COUNT)]
    how, _ = trained_on(tmp_path, files)
    assert how.background == background
    pixels = seen(files[0], how)
    assert (pixels[shape(0) == 0] == background).all()
    assert (pixels[shape(0) == 255] == inks[0]).all()


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "16-bit"])
@pytest.mark.parametrize("ink", [0, 255])
def test_a_picture_that_is_only_in_alpha_is_seen_on_any_background(mode, ink):
    alpha = np.uint8(255 * field(0))
    image = with_alpha(ink, alpha)
    if mode == "P":
        (image := Image.fromarray(alpha)).putpalette([ink] * 768)
        content = encoded(image, transparency=bytes(range(256)))
    else:
        content = png(np.uint16(image) * 257) if mode == "16-bit" else encoded(image.convert(mode))
    for background, wanted in ((255, 255 - alpha), (0, alpha)):
        how = dataclasses.replace(NEW, background=background)
        assert np.abs(seen(content, how)[..., 0] - wanted).max() <= 1


def test_a_transparent_value_in_16_bit_grey():
    content = encoded(Image.fromarray(np.uint16(255 - shape(0)) * 7), transparency=7 * 255)
    assert np.array_equal(seen(content)[..., 0], 255 - shape(0))


def test_a_dicom_mask_of_one_bit_is_black_and_white():
    assert np.array_equal(seen(dicom(shape(0) // 255, BitsStored=1))[..., 0], shape(0))


def test_an_unused_alpha_band_hides_nothing():
    assert np.array_equal(seen(png(np.dstack([colours(0), 0 * shape(0)]))), colours(0))
    assert seen(encoded(Image.new("RGBA", (4, 4)))).min() == 255


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF", "WEBP", "16-bit"])
def test_colour_profiles_are_applied(format):
    photo, srgb = scene(0, (SIDE, SIDE)), ImageCms.createProfile("sRGB")
    wide = ImageCms.profileToProfile(photo, srgb, io.BytesIO(p3()))
    if format == "16-bit":
        content = tiff(np.uint16(wide) * 257, iccprofile=p3())
    else:
        options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}
        content = encoded(wide, format, icc_profile=p3(), **options.get(format, {}))
    assert (
        np.abs(seen(content) - photo).mean() < 1 < 4 < np.abs(seen(content, STORED) - photo).mean()
    )


@pytest.mark.parametrize("profile", [b"damaged", "sRGB", "LAB"])
def test_profiles_that_change_nothing(profile):
    if isinstance(profile, str):
        profile = ImageCms.ImageCmsProfile(ImageCms.createProfile(profile)).tobytes()
    assert np.array_equal(seen(encoded(scene(0, (SIDE, SIDE)), icc_profile=profile)), colours(0))


def test_a_grey_profile_is_applied():
    linear = imagecodecs.cms_profile("gray", gamma=1.0)
    assert seen(encoded(Image.new("L", (4, 4), 55), icc_profile=linear)).max() == 128


def look_up_table(entries, bits, layout):
    item = pytest.importorskip("pydicom").Dataset()
    item.add_new("LUTDescriptor", "US", [len(entries), 100, bits])
    item.add_new(
        "LUTData",
        *(("OW", entries.astype(layout).tobytes()) if layout else ("US", entries.tolist())),
    )
    return [item]


RAMP = np.arange(SIDE**2, dtype=np.uint16).reshape(SIDE, SIDE)


@pytest.mark.parametrize(
    ("bits", "layout"), [(8, "u1"), (8, "<u2"), (8, None), (12, "<u2"), (16, None)]
)
def test_dicom_voi_tables(bits, layout):
    entries = np.rint(np.linspace(0, 2**bits - 1, RAMP.size)).astype(int)
    content = dicom(RAMP + 100, VOILUTSequence=look_up_table(entries, bits, layout))
    assert np.abs(seen(content)[..., 0] - RAMP / RAMP.max() * 255).max() <= 0.6


@pytest.mark.parametrize(
    ("bits", "layout", "gain"), [(8, "u1", 1), (8, "<u2", 1), (16, "<u2", 1), (16, "<u2", 257)]
)
def test_dicom_palettes(bits, layout, gain):
    elements = {}
    for name, entries in zip(("Red", "Green", "Blue"), colours(0).reshape(-1, 3).T, strict=True):
        table = f"{name}PaletteColorLookupTable"
        elements[f"{table}Descriptor"] = "US", [RAMP.size, 0, bits]
        elements[f"{table}Data"] = (entries.astype(layout) * gain).tobytes()
    assert np.array_equal(seen(dicom(RAMP, "PALETTE COLOR", **elements)), colours(0))


@pytest.mark.parametrize("window", [{}, {"WindowCenter": 512, "WindowWidth": 1024}])
def test_dicom_padding_is_black_in_an_inverted_image(window):
    content = dicom(with_border(RAMP + 5, 0), "MONOCHROME1", PixelPaddingValue=("US", 0), **window)
    pixels = seen(content, dataclasses.replace(NEW, value_range=(0, 1024)))
    assert pixels[:, 0].max() == 0
    assert pixels[0, -1, 0] > 240


def test_12_bit_jpeg_in_dicom_names_its_package():
    pydicom = pytest.importorskip("pydicom")
    if "pylibjpeg" in pydicom.pixels.get_decoder(pydicom.uid.JPEGExtended12Bit).available_plugins:
        pytest.skip("the package is installed")
    with open(pydicom.data.get_testdata_file("JPGExtended.dcm", download=False), "rb") as file:  # noqa: PTH123
        content = file.read()
    with pytest.raises(decode.Unreadable, match="pip install pylibjpeg pylibjpeg-libjpeg"):
        seen(content)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_files_are_turned_as_8_bit_ones_are(orientation):
    tags, wide = [(274, "H", 1, orientation)], np.asarray(scene(0, (48, 32)))
    plain, other = (tiff(v, extratags=tags) for v in (wide, np.uint16(wide) * 257))
    assert np.array_equal(seen(other), seen(plain))
    assert len({decode.header_shape(decode.opened(c)) for c in (plain, other)}) == 1


def test_a_deflated_dicom_file_is_measured_before_it_is_read(monkeypatch):
    pydicom = pytest.importorskip("pydicom")
    header = pydicom.dcmread(io.BytesIO(plain := dicom(RAMP)))
    header.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian
    header.save_as(file := io.BytesIO())
    assert np.array_equal(seen(file.getvalue()), seen(plain))
    monkeypatch.setattr(raster, "MAX_DECODED_BYTES", RAMP.nbytes)
    with pytest.raises(decode.Unreadable, match="more than the limit"):
        decode.opened(file.getvalue())


@pytest.mark.parametrize("write", [png, tiff])
def test_a_pillow_image_of_16_bit_colour_leads_back_to_its_file(tmp_path, write):
    (path := tmp_path / "image").write_bytes(content := write(np.uint16(colours(0)) * 16))
    assert formats.file_behind(Image.open(io.BytesIO(content))) == content
    assert formats.file_behind(Image.open(io.BytesIO(write(colours(0))))) is None
    with Image.open(path) as image:
        assert formats.file_behind(image) == content
        image.load()
        assert formats.file_behind(image) == content
        image.putpixel((0, 0), (255, 0, 0))
        assert formats.file_behind(image) is None


def test_blank_images_are_named(tmp_path):
    speck, thin = np.zeros((2, 200, 200), np.uint8)
    speck[3, 3] = thin[100] = 255
    noise = np.random.default_rng(0).integers(100, 140, (200, 200), np.uint8)
    files = {"a/speck.png": png(speck), "a/thin.png": png(thin), "b/noise.png": png(noise)}
    files |= {
        "b/ink.png": encoded(strokes(0, 255)),
        "b/empty.png": encoded(Image.new("LA", (9, 9))),
    }
    examples = open_data(folder(tmp_path, files)).splits["train"]
    found = scan.blank_images(examples, survey(examples, np.arange(len(examples)))[0])
    assert [Path(problem.path).name for problem in found] == ["speck.png", "empty.png"]


def test_the_cache_and_the_thumbnails_follow_the_scale(tmp_path):
    how, _ = trained_on(tmp_path / "data", [png(np.uint16(29400 + 300 * field(s))) for s in (0, 1)])
    examples, rows = open_data(tmp_path / "data").splits["train"], np.arange(2)
    skipped = Skipped(len(rows), strict=True, training=False)
    old, new = (
        build_store(examples, rows, p, cache=tmp_path / "cache", skipped=skipped, thumbnails=True)
        for p in (STORED, how)
    )
    assert np.ptp(old.store.read(rows).pixels) < 3 < 200 < np.ptp(new.store.read(rows).pixels)
    assert np.ptp(new.facts["thumbnail"]) > 150
    assert np.array_equal(new.facts, survey(examples, rows, how)[0])


def test_jpeg_files_are_not_read_to_choose(tmp_path, monkeypatch):
    monkeypatch.setattr(decode, "opened", None)
    assert trained_on(tmp_path, [encoded(scene(0), "JPEG")] * 4) == (NEW, [])


@pytest.mark.parametrize("how", [STORED, NEW], ids=["stored", "new"])
@pytest.mark.parametrize("mode", ["RGBA", "P", "RGB"])
def test_a_huge_image_is_converted_in_strips(monkeypatch, mode, how):
    picture = with_alpha(
        np.asarray(scene(0, (403, 301))), np.kron(shape(0), np.ones((10, 13), "u1"))[:301, :403]
    )
    content = encoded(picture.convert(mode))
    whole = seen(content, how)
    for name, value in {"HUGE_PIXELS": 50_000, "STRIP_PIXELS": 9000, "KEPT_SIDE": 75}.items():
        monkeypatch.setattr(decode, name, value)
    assert decode.picture_of(content, how).image.size == (101, 76)
    assert np.abs(seen(content, how) - whole).mean() < 1.5


def test_threads_share_the_memory_for_decoding(monkeypatch):
    content, done = encoded(scene(0)), threading.Event()
    monkeypatch.setattr(decode, "SHARED_BYTES", 10)
    waiting = threading.Thread(target=lambda: (seen(content), done.set()))
    with decode.decoding(decode.opened(content)):
        waiting.start()
        assert not done.wait(0.1)
    waiting.join()
    assert done.is_set()


@pytest.mark.parametrize(
    ("tags", "limit"),
    [
        ({"ImageWidth": 60000, "ImageLength": 60000}, "pixels"),
        ({"ImageWidth": 10000, "ImageLength": 10000}, "bytes"),
        ({"TileWidth": 60000, "TileLength": 60000}, "bytes"),
    ],
)
def test_a_header_over_the_limits_is_refused(tags, limit):
    file = io.BytesIO(tiff(np.zeros((32, 32, 13), "u2"), planarconfig="contig", tile=(16, 16)))
    with tifffile.TiffFile(file) as opened:
        for name, value in tags.items():
            opened.pages.first.tags[name].overwrite(value)
    with pytest.raises(decode.Unreadable, match=rf"limit of [\d,]+ {limit}"):
        decode.opened(file.getvalue())


DEEP = np.uint16(colours(0))[:8, :8] * 257
SAMPLES = [
    png(DEEP),
    tiff(DEEP),
    tiff(np.float32(DEEP), compression="lzw"),
    tiff(np.moveaxis(DEEP, -1, 0), imagej=True, metadata={"axes": "CYX"}),
]


@given(st.sampled_from(SAMPLES), st.integers(0, 400), st.integers(0, 0xFFFF), st.booleans())
def test_damaged_deep_files_give_pixels_or_a_reason(content, at, word, cut):
    damaged = content[:at] if cut else content[:at] + struct.pack("<H", word) + content[at + 2 :]
    try:
        assert seen(damaged).shape == NEW.shape
    except decode.Unreadable as why:
        assert str(why).startswith("it")


@given(
    arrays.arrays(
        st.sampled_from(["u2", "i1", "i2", "i4", "u8", "f2", "f4", "f8"]),
        st.tuples(st.just(4), st.integers(1, 5), st.integers(1, 5), st.just(1)),
    )
)
def test_any_values_get_a_scale_that_keeps_their_order(images):
    black, white = deep.choose_range([deep.summarise(v, None, None) for v in images], False)
    assert -np.inf < black < white < np.inf
    values = np.sort(images[np.isfinite(images)]).reshape(1, -1)
    assert (
        not values.size or (np.diff(deep.to_bytes(values, (black, white)).astype(int)) >= 0).all()
    )
    assert seen(raster.of_array(images[0])).shape == NEW.shape
