import numpy as np
import pytest
from PIL import Image

from onchip.reporting import grid


def draw(path, images, name="$\\x$ 猫\x00\udc80 " + "W" * 50):
    writer = grid.GridWriter(path, lambda prediction: f"{name} 50%")
    for number, image in enumerate(images):
        prediction = {"path": f"a/{name}.jpg", "correct": number != 0, "truth": name}
        writer.add(prediction | {"unknown": number == 1}, image)
    return writer.finish()


@pytest.mark.parametrize("count", [1, 7])
def test_a_grid_holds_each_image_in_its_cell(tmp_path, count):
    shades = np.arange(count, dtype=np.uint8) * 20
    images = np.broadcast_to(shades[:, None, None, None], (count, 5, 5, 1))
    (path,) = draw(tmp_path / "grid.png", images)
    with Image.open(path) as opened:
        sheet = np.asarray(opened)
    centres = sheet[70 :: grid.CELL_HEIGHT, 70 :: grid.CELL_WIDTH, 0].ravel()
    assert centres[:count].tolist() == shades.tolist()
    frames = sheet[70 :: grid.CELL_HEIGHT, grid.MARGIN - 2 :: grid.CELL_WIDTH].reshape(-1, 3)
    assert (frames != 255).any(-1).nonzero()[0].tolist() == [0]
    assert (sheet[:, :: grid.CELL_WIDTH] == 255).all(), "a caption ran into the next cell"
    assert (sheet[:: grid.CELL_HEIGHT] == 255).all(), "a caption ran into the next row"


@pytest.mark.parametrize(
    ("suffix", "start"),
    [("JPG", b"\xff\xd8"), ("webp", b"RIFF"), ("pdf", b"%PDF"), ("svg", b"<?xml")],
)
def test_many_images_go_to_further_pages(tmp_path, monkeypatch, suffix, start):
    monkeypatch.setattr(grid, "PER_PAGE", 2)
    pages = draw(tmp_path / f"a.{suffix}", np.zeros((3, 300, 1, 3), np.uint8), "<b>\x00")
    assert [page.stem for page in pages] == ["a", "a-2"]
    assert all(page.read_bytes().startswith(start) for page in pages)


def test_a_caption_has_both_ends_of_the_file_name(tmp_path):
    name = "holiday_at_the_seaside_with_the_family_0042"
    (path,) = draw(tmp_path / "a.svg", np.zeros((1, 2, 2, 3), np.uint8), name)
    lines = [line.strip() for line in path.read_text("utf-8").splitlines()]
    assert any(line.startswith("<!-- holiday") and line.endswith("0042.jpg -->") for line in lines)
