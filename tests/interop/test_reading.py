"""The code that `export` prints reads a file as `predict` does."""

import dataclasses

import imagecodecs
import numpy as np
import pytest
from data.making import encoded, scene
from pictures import SIDE, field, p3, strokes, tiff, with_alpha
from PIL import Image

from onchip.exporting.reading import reading
from onchip.runtime import decode
from onchip.runtime.preprocess import Preprocess

PHOTO = scene(0, (SIDE, SIDE))
COLOURS, SOFT = np.asarray(PHOTO), np.uint8(255 * field(1))
PICTURES = {
    "photo": encoded(PHOTO, "JPEG"),
    "CMYK": encoded(PHOTO.convert("CMYK"), "JPEG"),
    "profile": encoded(PHOTO, icc_profile=p3()),
    "grey profile": encoded(
        PHOTO.convert("L"), icc_profile=imagecodecs.cms_profile("gray", gamma=1.0)
    ),
    "black strokes": encoded(strokes(0, 0)),
    "white strokes": encoded(strokes(0, 255).convert("LA")),
    "palette": encoded(strokes(0, (200, 0, 0)).quantize()),
    "only alpha": encoded(with_alpha(255, SOFT)),
    "soft edges": encoded(with_alpha(COLOURS, np.uint8(np.clip(3.0 * SOFT - 200, 0, 255)))),
    "infrared": encoded(with_alpha(COLOURS, SOFT // 2 + 20)),
    "unused alpha": encoded(with_alpha(COLOURS, 0 * SOFT)),
}
DEEP = np.uint16(COLOURS) * 10 + 1000
SCALE = {"value_range": (1100.0, 3400.0)}
BANDS = {
    "grey PNG": (encoded(Image.fromarray(DEEP[..., 0])), SCALE),
    "colour PNG": (imagecodecs.png_encode(DEEP), SCALE),
    "hot pixel": (
        tiff(
            np.where(
                np.arange(SIDE**2).reshape(SIDE, -1) == 70, 65535, DEEP[..., 0] // 4 + 1500
            ).astype("u2")
        ),
        SCALE,
    ),
    "8-bit JPEG": (PICTURES["photo"], SCALE),
    "float": (tiff(np.where(SOFT > 9, np.float32(DEEP[..., 0]), np.nan)), SCALE),
    "six bands": (tiff(DEEP.repeat(2, 2), planarconfig="contig"), SCALE | {"bands": (5, 3, 1)}),
    "one band": (tiff(DEEP), SCALE | {"bands": (2,)}),
    "two pages": (tiff(np.moveaxis(COLOURS, -1, 0)[:2]), {"bands": (1, 2)}),
    "infrared": (PICTURES["infrared"], {"bands": (1, 2, 3)}),
}


@pytest.fixture
def difference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def of(content, **settings):
        how = dataclasses.replace(Preprocess(height=SIDE, width=SIDE, channels=3), **settings)
        (tmp_path / "image.jpg").write_bytes(content)
        exec("\n".join(reading(how, "RGB")), scope := {"np": np, "path": "image.jpg"})
        return np.abs(np.asarray(scope["image"], int) - decode.pixels_of(bytes(content), how)).max()

    return of


@pytest.mark.parametrize("settings", [{}, {"decoding": 2}, {"decoding": 2, "background": 0}])
@pytest.mark.parametrize("name", PICTURES)
def test_pictures(difference, name, settings):
    assert difference(PICTURES[name], **settings) <= 1


@pytest.mark.parametrize("name", BANDS)
def test_deep_pixels_and_bands(difference, name):
    content, settings = BANDS[name]
    assert difference(content, decoding=2, **settings) <= 1


FRAMES = {"save_all": True, "append_images": [PHOTO.rotate(90)]}
GREY = DEEP[..., 0]
REFUSED = {
    "16-bit grey": (BANDS["grey PNG"][0], {}),
    "16-bit colour": (BANDS["colour PNG"][0], {}),
    "16-bit colour TIFF": (tiff(DEEP), {}),
    "a fourth band": (tiff(np.dstack([COLOURS, SOFT]), photometric="rgb", extrasamples=[0]), {}),
    "pages": (BANDS["two pages"][0], {}),
    "animation": (encoded(PHOTO, "GIF", **FRAMES), {}),
    "turned": (tiff(GREY, extratags=[(274, "H", 1, 6)]), SCALE),
    "no data": (tiff(GREY, extratags=[(42113, "s", 0, "1500")]), SCALE),
    "inverted": (tiff(GREY, photometric="miniswhite"), SCALE),
    "slices": (tiff(np.stack([GREY] * 3), imagej=True, metadata={"axes": "ZYX"}), SCALE),
    "transparent": (PICTURES["soft edges"], SCALE),
    "profile": (PICTURES["profile"], SCALE),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_the_code_would_read_otherwise_is_refused(difference, name):
    content, settings = REFUSED[name]
    with pytest.raises(ValueError, match="Export a bundle"):
        difference(content, decoding=2, **settings)
