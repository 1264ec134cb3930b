"""Reads the TIFF files that hold more than Pillow shows: deep pixels, many bands, and channels."""

import io
import itertools
import logging
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from .raster import MAX_DECODED_BYTES, RGB, TOO_MANY_BYTES, Raster, Unreadable, select

SIGNATURE = re.compile(rb"II[*+]\0|MM\0[*+]")
MAX_PAGES = 1000
WHITE_IS_ZERO, BLACK_IS_ZERO, COLOUR = 0, 1, 2
UNSPECIFIED, PREMULTIPLIED, ALPHA = 0, 1, 2
BITS_TAG, ORIENTATION_TAG, SAMPLE_FORMAT_TAG, NO_DATA_TAG = 258, 274, 339, 42113

# Without a handler, Python prints tifffile's remarks on odd metadata.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def opened(content: bytes, with_pillow: Callable[[], Image.Image]) -> Raster | None:
    """Read the header of a TIFF file.

    Args:
        content: The file.
        with_pillow: Opens it with Pillow.

    Returns:
        The raster, or None for an ordinary picture, which Pillow reads in full.
    """
    try:
        import tifffile
    except ModuleNotFoundError:  # A bundle may be installed without it.
        if _is_ordinary(with_pillow()):
            return None
        raise
    file = tifffile.TiffFile(io.BytesIO(content), is_lsm=False, is_ndpi=False, is_scanimage=False)
    first: Any = file.pages.first
    # These codecs take an image's size from their own data, where it cannot be limited first.
    holds_images = first.compression in tifffile.TIFF.IMAGE_COMPRESSIONS
    samples, colours = first.samplesperpixel, 3 if first.photometric == COLOUR else 1
    if first.photometric > COLOUR or first.dtype is None or np.max(first.bitspersample) < 8:
        return None
    extra = [*first.extrasamples, UNSPECIFIED][0] if samples > colours else None
    alpha = colours + 1 if extra in (PREMULTIPLIED, ALPHA) and samples == colours + 1 else None
    pages, are_channels = _pages(file) if samples == 1 else ([first], False)
    count = samples * len(pages)
    if first.dtype == np.uint8 and (count == colours + bool(alpha) or holds_images):
        return None
    if holds_images or first.dtype.kind == "c":
        kind = f"{first.compression.name} compression" if holds_images else "complex numbers"
        raise Unreadable(f"it is a deep TIFF with {kind}: save it as real numbers, with Deflate")
    default: tuple[int, ...] | None = RGB if colours == 3 else (1,)
    if are_channels or (colours == 1 and samples > 1 and not alpha):
        default = RGB[:count] if count <= 3 else None
    if math.prod(first.chunks) * first.dtype.itemsize > MAX_DECODED_BYTES:
        raise Unreadable(TOO_MANY_BYTES)

    def read(bands: Sequence[int]) -> np.ndarray:
        if len(pages) == 1:
            return select(_values(first), bands)
        return np.dstack([_values(pages[band - 1]) for band in bands])

    is_grey = samples == 1 and first.dtype.char in "BhHiIf"
    is_colour = colours == 3 and samples <= 4 and first.dtype.char in "BH"
    no_data = first.tags.valueof(NO_DATA_TAG)
    return Raster(
        format="TIFF",
        width=first.imagewidth,
        height=first.imagelength,
        count=count,
        default_bands=default,
        alpha=alpha,
        premultiplied=extra == PREMULTIPLIED,
        read=read,
        decoded_bytes=first.nbytes * min(len(pages), 3),
        no_data=float(no_data.replace(",", ".")) if no_data else None,
        inverted=first.photometric == WHITE_IS_ZERO,
        orientation=int(first.tags.valueof(ORIENTATION_TAG, 1)),
        profile=first.iccprofile,
        is_stack=_is_stack(file, len(pages) if are_channels else 1),
        first_decoding=with_pillow if is_grey or is_colour else None,
    )


def _is_ordinary(image: Any) -> bool:
    """Whether a TIFF that Pillow has opened is one grey or RGB picture of 8 bits."""
    bits, kinds = (image.tag_v2.get(tag, (1,)) for tag in (BITS_TAG, SAMPLE_FORMAT_TAG))
    whole = len(bits) == len(image.getbands()) and max(bits) <= 8 and max(kinds) == 1
    return whole and image.mode in ("1", "L", "P", "RGB") and not image.is_animated


def _is_stack(file: Any, channels: int) -> bool:
    """Whether there are more pages of the first one's size than its `channels`."""
    alike = (
        page
        for page in itertools.islice(file.pages, MAX_PAGES)
        if page.shape == file.pages.first.shape
    )
    return (
        file.pages.first.imagedepth > 1
        or len(list(itertools.islice(alike, channels + 1))) > channels
    )


def _values(page: Any) -> np.ndarray:
    """(height, width, samples), whatever their layout. A volume gives its first slice."""
    if not all(page.databytecounts) and NO_DATA_TAG not in page.tags and not page.is_geotiff:
        raise Unreadable("it is damaged (part of the image is missing)")
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    return planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)


def _pages(file: Any) -> tuple[list[Any], bool]:
    """The pages of a grey file that count as bands, and whether they are channels, not a stack."""
    first = file.pages.first
    pages = [
        page
        for page in itertools.islice(file.pages, MAX_PAGES)
        if (page.shaped, page.dtype, page.compression, page.chunks)
        == (first.shaped, first.dtype, first.compression, first.chunks)
    ]
    axes, step = _axes(file), 1
    for name, size in axes.items():
        if name == "C" and size > 1:
            return pages[: size * step : step], True
        step *= size
    return pages, step == 1 and len(pages) > 1


def _axes(file: Any) -> dict[str, int]:
    """What the file says its pages are, such as {"C": 3, "Z": 40}, the fastest-changing first."""
    if imagej := file.imagej_metadata:
        names = {"C": "channels", "Z": "slices", "T": "frames"}
        return {axis: int(imagej.get(name, 1)) for axis, name in names.items()}
    # tifffile's own `series` would open the other files that OME metadata names.
    text = file.pages.first.description
    if order := re.search(r'DimensionOrder="XY([CZT]{3})"', text):
        sizes = dict(reversed(re.findall(r' Size([CZT])="(\d+)"', text)))
        return {axis: int(sizes.get(axis, 1)) for axis in order[1]}
    if shaped := re.search(r'"shape": \[([\d, ]+)\].*"axes": "(\w+)YX"', text):
        return dict(reversed(list(zip(shaped[2], map(int, shaped[1].split(",")), strict=False))))
    return {}
