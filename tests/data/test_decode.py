"""Images as they really are."""

import dataclasses
import io
import warnings
import zipfile

import numpy as np
import pytest
from data.making import encoded, scene
from PIL import ExifTags, Image, ImageOps

from onchip.runtime import decode
from onchip.runtime.preprocess import Preprocess

RGB = Preprocess(height=16, width=16, channels=3)


def distance(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(format, orientation):
    stored, exif = scene(0, (96, 64)), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored.info["exif"] = exif.tobytes()
    expected = ImageOps.exif_transpose(stored)
    content = encoded(scene(0, (96, 64)), format, exif=exif)
    assert decode.header_shape(decode.opened(content)) == (expected.height, expected.width, 3)
    assert decode.picture_of(content, RGB).size == expected.size
    assert distance(decode.pixels_of(content, RGB), decode.fit(expected, RGB)) < 5


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        ("CMYK", "JPEG"),
        ("CMYK", "TIFF"),
        ("P", "GIF"),
        ("P", "PNG"),
        ("RGB", "BMP"),
        ("RGBA", "WEBP"),
    ],
)
def test_colour_modes(mode, format):
    picture = scene(1, (64, 64))
    content = encoded(picture.quantize() if mode == "P" else picture.convert(mode), format)
    assert distance(decode.pixels_of(content, RGB), decode.fit(picture, RGB)) < 5


def test_grey_and_colour_serve_each_other():
    grey = scene(2).convert("L")
    assert np.array_equal(decode.pixels_of(encoded(grey), RGB), grey.convert("RGB"))
    one = dataclasses.replace(RGB, channels=1)
    assert np.array_equal(decode.pixels_of(encoded(scene(2)), one)[..., 0], grey)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_white(mode):
    clear = Image.new(mode, (16, 16), 0)
    content = encoded(clear, **({"transparency": 0} if mode == "P" else {}))
    assert (decode.pixels_of(content, RGB) == 255).all()


@pytest.mark.parametrize(
    ("dtype", "white", "format"), [("u2", 65535, "PNG"), ("u2", 4095, "TIFF"), ("f4", 1, "TIFF")]
)
def test_deep_grey_is_scaled_and_not_clipped(dtype, white, format):
    ramp = np.arange(256).reshape(16, 16)
    content = encoded(Image.fromarray((ramp * (white / 255)).astype(dtype)), format)
    assert np.array_equal(decode.pixels_of(content, RGB)[..., 0], ramp)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "it is empty"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "not an image in a known format"),
        (encoded(scene(0, (200, 200)), "JPEG")[:-400], "cut short"),
        (encoded(scene(0, (200, 200)))[:-400], "cut short"),
        (b"P5 13000 12000 255 ", "limit of 150,000,000 pixels"),
        (b"P5 90000 90000 255 ", "limit of 150,000,000 pixels"),
    ],
    ids=range(8),
)
def test_unreadable_files_say_why(content, reason):
    with pytest.raises(decode.Unreadable, match=reason):
        decode.pixels_of(content, RGB)


def test_pillows_warnings_are_hidden_only_while_decoding(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 200)
    content, before = encoded(scene(0)), list(warnings.filters)
    decode.pixels_of(content, RGB)
    assert warnings.filters == before
    with pytest.warns(Image.DecompressionBombWarning):
        Image.open(io.BytesIO(content))


def test_a_large_jpeg_is_decoded_small():
    content = encoded(scene(3, (4032, 3024)), "JPEG")
    assert decode.picture_of(content, RGB).image.size == (1008, 756)
    assert decode.picture_of(encoded(scene(3, (512, 384)), "JPEG"), RGB).image.size == (512, 384)


@pytest.mark.parametrize("fit", ["squash", "crop"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_jpeg_decoded_small_gives_the_pixels_of_the_whole(monkeypatch, orientation, fit):
    """Its sides do not divide by the scale, so its last pixels are only partly covered."""
    monkeypatch.setattr(decode, "KEPT_SIDE", 64)
    exif, how = Image.Exif(), dataclasses.replace(RGB, fit=fit)
    exif[ExifTags.Base.Orientation] = orientation
    content = encoded(scene(3, (769, 513)), "JPEG", exif=exif, quality=95)
    assert sorted(decode.picture_of(content, how).image.size) == [65, 97]
    whole = Image.open(io.BytesIO(content))
    assert distance(decode.pixels_of(content, how), decode.pixels_of(whole, how)) < 0.35
    assert whole.size == (769, 513)


def test_the_centre_crop_keeps_proportions():
    picture = Image.new("L", (96, 32))
    picture.paste(255, (28, 0, 68, 32))
    assert (decode.fit(picture, dataclasses.replace(RGB, fit="crop")) == 255).all()


def test_real_rotations_agree(real_data):
    upright, *others = (
        decode.pixels_of(p.read_bytes(), RGB)
        for p in sorted((real_data / "formats/exif").iterdir())
    )
    assert len(others) == 7
    assert max(distance(upright, other) for other in others) < 3


def test_real_formats_decode(real_data):
    pytest.importorskip("pi_heif")
    files = {
        p.name: p.read_bytes()
        for kind in ("pillow", "heic")
        for p in (real_data / "formats" / kind).iterdir()
    }
    with zipfile.ZipFile(real_data / "formats/pngsuite.zip") as suite:
        files |= {name: suite.read(name) for name in suite.namelist() if name.endswith(".png")}
    larger = dataclasses.replace(RGB, height=80, width=80)
    pixels = {name: decode.pixels_of(content, larger) for name, content in files.items()}
    assert len(pixels) == 184
    assert all(decode.SIGNATURE.match(content) for content in files.values())
    for ending in ("avif", "gif", "jpg", "tif", "webp"):
        assert distance(pixels[f"hopper.{ending}"], pixels["hopper.bmp"]) < 4
    assert distance(pixels["16bit.cropped.tif"], pixels["16bit.MM.cropped.tif"]) == 0
    assert 10 < pixels["png/basn0g16.png"].mean() < 245
