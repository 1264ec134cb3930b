"""Decodes images and resizes them to a model's input. Every command uses this module."""

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from . import colour, deep, formats, raster
from .formats import SIGNATURE as SIGNATURE
from .formats import SIGNATURE_BYTES as SIGNATURE_BYTES
from .formats import Opened as Opened
from .formats import header_shape as header_shape
from .formats import opened as opened
from .preprocess import Preprocess
from .raster import Raster
from .raster import Unreadable as Unreadable

MAX_FILE_BYTES = 1_000_000_000
# A large image is decoded at a smaller scale, but keeps this many pixels a side, and this many
# for each of the model's. With fewer, its answers differ from those for the full image.
KEPT_SIDE, KEPT_PER_INPUT_PIXEL = 720, 2.25
# An image of more pixels is converted in strips, so that it is never copied whole.
HUGE_PIXELS, STRIP_PIXELS = 16_000_000, 1_000_000
# The memory that all threads together may use for decoding. A larger image is decoded alone.
SHARED_BYTES = 1_000_000_000
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
ANY_MODEL = Preprocess(height=1, width=1, channels=3, decoding=2)
"""How an image is read where no model says how."""


class Picture(NamedTuple):
    """A decoded image: upright, 8-bit grey or RGB, and perhaps smaller than its file."""

    image: Image.Image
    size: tuple[int, int]
    """Its width and height at full scale."""
    box: tuple[float, float, float, float]
    """Where its edges lie in `image`, whose outermost pixels may be only partly covered."""
    exif: bytes | None = None
    more_frames: bool = False
    """It is the first frame of a file that has others."""

    def fit(self, preprocess: Preprocess) -> np.ndarray:
        """The picture as uint8 of `preprocess.shape`."""
        image = self.image
        if preprocess.channels == 1 and image.mode != "L":
            image = image.convert("L")
        width, height = resized_size(*self.size, preprocess)
        left, top = round((width - preprocess.width) / 2), round((height - preprocess.height) / 2)
        x, y, right, bottom = self.box
        # Resizing only the part that is kept spares a long, thin picture a huge intermediate.
        box = (
            x + left * (right - x) / width,
            y + top * (bottom - y) / height,
            x + (left + preprocess.width) * (right - x) / width,
            y + (top + preprocess.height) * (bottom - y) / height,
        )
        method = Image.Resampling[preprocess.interpolation.upper()]
        pixels = np.asarray(image.resize((preprocess.width, preprocess.height), method, box))
        return np.broadcast_to(np.atleast_3d(pixels), preprocess.shape)


class SharedMemory:
    """Makes a thread wait while the others' images fill `SHARED_BYTES`."""

    def __init__(self) -> None:
        self._freed, self._used = threading.Condition(), 0

    @contextlib.contextmanager
    def hold(self, size: int) -> Iterator[None]:
        with self._freed:
            self._freed.wait_for(lambda: not self._used or self._used + size <= SHARED_BYTES)
            self._used += size
        try:
            yield
        finally:
            with self._freed:
                self._used -= size
                self._freed.notify_all()


_memory = SharedMemory()


@contextlib.contextmanager
def decoding(image: Opened, factor: int = 1) -> Iterator[None]:
    """Wait until there is memory to decode an image, and turn errors into `Unreadable`."""
    with _memory.hold(peak_bytes(image, factor)), formats.reading(image.format):
        yield


def pixels_of(image: bytes | Opened, preprocess: Preprocess) -> np.ndarray:
    """What a model is shown of an image: `picture_of(image, preprocess).fit(preprocess)`."""
    return picture_of(image, preprocess).fit(preprocess)


def picture_of(image: bytes | Opened, preprocess: Preprocess) -> Picture:
    """Decode an image's first frame.

    Args:
        image: A file's content, a Pillow image, which is not changed, or a raster.
        preprocess: How to read it, and the size that it must suffice for.

    Returns:
        The picture.

    Raises:
        Unreadable: The image is damaged, is over the limits, or lacks the bands.
    """
    source = opened(image) if isinstance(image, bytes) else image
    if not source.width * source.height:
        raise Unreadable("it has no pixels")
    more = isinstance(image, bytes) and formats.has_more_frames(source, preprocess.bands)
    is_large = min(source.width, source.height) >= 2 * KEPT_SIDE
    drafted = is_large and isinstance(image, bytes) and _is_jpeg(source)
    factor = 1
    if drafted or source.width * source.height > HUGE_PIXELS:
        factor = reduction(header_shape(source)[1::-1], preprocess)
    with decoding(source, factor):
        follows_first_rules = preprocess.decoding == 1 and not preprocess.bands
        if isinstance(source, Raster) and source.first_decoding and follows_first_rules:
            source = source.first_decoding()
        size, exif = (source.width, source.height), None
        if isinstance(source, Image.Image):
            if drafted:
                source.draft(None, (size[0] // factor, size[1] // factor))
            source.load()
            exif = source.info.get("exif")
        shown = _shown(_eight_bits(source, preprocess), preprocess, 1 if drafted else factor)
        picture = _turned(shown, size, factor, formats.orientation(source))
        return picture._replace(exif=exif, more_frames=more)


def reduction(size: Sequence[int], preprocess: Preprocess) -> int:
    """The factor by which a JPEG or a huge image of this upright width and height is shrunk."""
    (width, height), (across, down) = size, resized_size(size[0], size[1], preprocess)
    most = min(min(size) / KEPT_SIDE, min(width / across, height / down) / KEPT_PER_INPUT_PIXEL)
    if preprocess.interpolation == "nearest":
        return 1
    return next((factor for factor in (8, 4, 2) if factor <= most), 1)


def peak_bytes(image: Opened, factor: int = 1) -> int:
    """An estimate of the memory that decoding takes, from the header and the `reduction`."""
    pixels = image.width * image.height
    if isinstance(image, Raster):
        return 2 * image.decoded_bytes + 8 * pixels
    if _is_jpeg(image):
        # A progressive file's coefficients are all held, whatever the scale.
        return 8 * pixels // factor**2 + 6 * pixels * bool(image.info.get("progressive"))
    by_rows = image.format in ("PNG", "GIF", "BMP") and not formats.is_deep(image)
    return (5 if by_rows and factor > 1 else 16) * pixels


def _is_jpeg(image: Opened) -> bool:
    return image.format in ("JPEG", "MPO")


def as_raster(image: Opened) -> Raster:
    """The bands of an image. A Pillow image is decoded."""
    if isinstance(image, Raster):
        return image
    if formats.is_deep(image):
        values = np.asarray(image)
        if "transparency" in image.info:
            values = np.dstack([values, np.uint8(255) * (values != image.info["transparency"])])
    else:
        mode = "L" if header_shape(image)[2] == 1 else "RGB"
        values = np.asarray(image.convert(mode + "A" * image.has_transparency_data))
    return dataclasses.replace(raster.of_array(values), profile=image.info.get("icc_profile"))


def _eight_bits(image: Opened, preprocess: Preprocess) -> Image.Image:
    """The chosen bands of an image, with deep values scaled."""
    if isinstance(image, Image.Image):
        is_deep = formats.is_deep(image)
        if is_deep and preprocess.decoding == 1:
            return Image.fromarray(deep.by_maximum(np.asarray(image)))
        if not is_deep and preprocess.bands is None:
            return image
    source = as_raster(image)
    bands = source.bands_for(preprocess.bands)
    values, alpha = source.split(preprocess.bands)
    if values.dtype != np.uint8:
        ends = preprocess.value_range or deep.choose_range(
            [deep.summarise(values, source.no_data, alpha)], like_eight_bits=True
        )
        values = deep.to_bytes(values, ends[::-1] if source.inverted else ends, source.no_data)
        deep.mend_hot_pixels(values)
    elif source.inverted:
        values = 255 - values
    planes = [Image.fromarray(plane) for plane in np.moveaxis(values, -1, 0)]
    if len(planes) == 2:
        planes.append(Image.new("L", planes[0].size))
    result = Image.merge("L" if len(planes) == 1 else "RGB", planes)
    if alpha is not None:
        mode = result.mode + "A"
        stored = result.mode + "a" if source.premultiplied else mode
        result = Image.merge(stored, [*planes, Image.fromarray(alpha)]).convert(mode)
    if bands == source.default_bands:
        result.info["icc_profile"] = source.profile
    return result


def _shown(image: Image.Image, preprocess: Preprocess, factor: int) -> Image.Image:
    """An 8-bit image as grey or RGB, shrunk by `factor`."""
    profile, pixels = image.info.get("icc_profile"), image.width * image.height
    convert: colour.Conversion
    if preprocess.decoding == 1:
        convert = colour.on_white
    elif image.has_transparency_data:
        step = math.ceil(math.sqrt(pixels / STRIP_PIXELS)) if pixels > HUGE_PIXELS else 1
        size = math.ceil(image.width / step), math.ceil(image.height / step)
        sample = image if step == 1 else image.resize(size, Image.Resampling.NEAREST)
        convert = colour.flattening(sample.convert("RGBA"), profile, preprocess.background)
    else:
        convert = functools.partial(colour.to_srgb, profile=profile)
    if pixels <= HUGE_PIXELS and factor == 1:
        return convert(image)
    rows = factor * math.ceil(STRIP_PIXELS / image.width / factor)
    size = math.ceil(image.width / factor), math.ceil(image.height / factor)
    whole = Image.new(convert(image.crop((0, 0, 1, 1))).mode, size)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        whole.paste(convert(strip).reduce(factor), (0, top // factor))
    return whole


def _turned(image: Image.Image, size: tuple[int, int], factor: int, orientation: int) -> Picture:
    """The upright picture, given an image that was shrunk by `factor` from `size`."""
    if orientation in UPRIGHT:
        image = image.transpose(UPRIGHT[orientation])
        size = size[::-1] if orientation >= 5 else size
    width, height = size[0] / factor, size[1] / factor
    # The partly covered pixels are those stored last, which turning may bring to the left or top.
    x = image.width - width if orientation in (2, 3, 6, 7) else 0
    y = image.height - height if orientation in (3, 4, 7, 8) else 0
    return Picture(image, size, (x, y, x + width, y + height))


def upright(image: Opened, preprocess: Preprocess = ANY_MODEL) -> Image.Image:
    """`picture_of(image, preprocess).image`: 8-bit grey or RGB, the right way up."""
    return picture_of(image, preprocess).image


def fit(image: Image.Image, preprocess: Preprocess) -> np.ndarray:
    """An upright grey or RGB picture as uint8 of `preprocess.shape`."""
    return Picture(image, image.size, (0, 0, *image.size)).fit(preprocess)


def resized_size(width: int, height: int, preprocess: Preprocess) -> tuple[int, int]:
    """The size a picture is resized to before its centre is kept, rounded as timm does."""
    across = math.floor(preprocess.width / preprocess.crop_fraction)
    down = math.floor(preprocess.height / preprocess.crop_fraction)
    if preprocess.fit == "squash":
        return across, down
    if width * down > height * across:
        return down * width // height, down
    return across, across * height // width
