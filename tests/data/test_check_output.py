"""What `onchip check` prints of many problems."""

from helpers import stripes
from PIL import Image
from typer.testing import CliRunner

from onchip.cli import app


def test_problems_that_are_alike_are_grouped_unless_all_are_asked_for(tmp_path):
    for number, (image, label) in enumerate(zip(*stripes(20, classes=2), strict=True)):
        for split in ("train", "test"):
            (folder := tmp_path / split / "ab"[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{split}{number}.png")
    short, whole = (
        CliRunner().invoke(app, ["check", str(tmp_path), *flags]).stdout
        for flags in ([], ["--verbose"])
    )
    assert "... and 17 more like these" in short and "more like these" not in whole
    assert len(whole.splitlines()) == len(short.splitlines()) + 16
