"""Recognises an image file and reads its header, without decoding its pixels."""

import contextlib
import dataclasses
import functools
import importlib.util
import io
import os
import re
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from . import dicom, raster, tiff
from .errors import InputError
from .raster import MAX_DECODED_BYTES, MAX_PIXELS, TOO_LARGE, TOO_MANY_BYTES, Raster, Unreadable

# Named, because some of Pillow's other readers start outside programs.
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")
SUFFIXES = frozenset(
    "jpg jpeg jpe jfif pjpeg mpo png apng gif bmp dib tif tiff webp avif heic heif hif "  # noqa: SIM905
    "ppm pgm pbm pnm jp2 j2k dcm dicom".split()
)
HEIF = re.compile(rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)", re.DOTALL)
SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|BM....\0\0\0\0|P[1-6]\s+[#\d]|II[*+]\0|MM\0[*+]|RIFF....WEBP"
    rb"|....jP  |....ftypavi[fs]|" + HEIF.pattern + b"|" + dicom.SIGNATURE.pattern,
    re.DOTALL,
)
SIGNATURE_BYTES = 132
GREY_MODES = ("1", "L", "LA", "La", "I", "F")
PNG_DEPTH_BYTE = 24

Opened = Image.Image | Raster


class _IgnoreDecoderWarnings(contextlib.ContextDecorator):
    """Hides warnings about odd metadata and large pictures while any thread is decoding.

    `warnings.catch_warnings` is not safe in threads, so this adds and removes a single filter.
    """

    def __init__(self) -> None:
        self._lock, self._depth = threading.Lock(), 0
        self._filter: Any = ("ignore", None, Warning, re.compile(r"(PIL|pydicom)\.\w"), 0)

    def __enter__(self) -> None:
        with self._lock:
            self._depth += 1
            if self._filter not in warnings.filters:
                cast(list, warnings.filters).insert(0, self._filter)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth and self._filter in warnings.filters:
                cast(list, warnings.filters).remove(self._filter)


ignore_warnings = _IgnoreDecoderWarnings()


@contextlib.contextmanager
def reading(format: str | None) -> Iterator[None]:
    """Turn a decoder's errors, which are of every kind on damaged files, into `Unreadable`."""
    try:
        with ignore_warnings:
            yield
    except (Unreadable, InputError):
        raise
    except Image.DecompressionBombError:
        raise Unreadable(TOO_LARGE) from None
    except Exception as error:
        error.__traceback__ = None  # Its frames form a cycle that would keep the pixels in memory.
        reason = " ".join(str(error).split())[:300]
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing or "'imagecodecs' package" in reason:
            raise Unreadable(
                f"it needs a library: pip install {missing or 'imagecodecs'}"
            ) from None
        if format == "DICOM":
            raise Unreadable(f"its DICOM data cannot be decoded ({reason})") from None
        cause = "cut short" if "truncated" in reason.lower() else f"damaged ({reason})"
        raise Unreadable(f"it is {cause}") from None


def opened(content: bytes) -> Opened:
    """Read the header of an image file.

    Args:
        content: The file.

    Returns:
        A Pillow image that is not loaded yet, or a `Raster` if Pillow would lose part of the
        data. Both have `width`, `height` and `format`.

    Raises:
        Unreadable: It is not an image, is damaged, or is over the limits.
    """
    with_pillow = functools.partial(_with_pillow, content)
    is_dicom = dicom.SIGNATURE.match(content)
    with reading("DICOM" if is_dicom else None):
        image: Opened
        if is_dicom:
            image = dicom.opened(content)
        elif tiff.SIGNATURE.match(content):
            image = tiff.opened(content, with_pillow) or with_pillow()
        else:
            image = with_pillow()
            if image.format == "PNG" and image.mode[0] == "R" and content[PNG_DEPTH_BYTE] == 16:
                image = _deep_png(content, image)
    if not image.width * image.height:
        raise Unreadable("it has no pixels")
    if image.width * image.height > MAX_PIXELS:
        raise Unreadable(TOO_LARGE)
    if isinstance(image, Raster) and image.decoded_bytes > MAX_DECODED_BYTES:
        raise Unreadable(TOO_MANY_BYTES)
    return image


def file_behind(image: Image.Image) -> bytes | None:
    """The file that a Pillow image was opened from, if Pillow shows only a part of its data.

    Args:
        image: A program's own image, which no other thread is using.

    Returns:
        The content of a file with 16-bit colour, channels or a no-data value. None for any other
        image, and for one that was moved to another page or drawn on.
    """
    if not isinstance(image, ImageFile.ImageFile) or image.format not in ("PNG", "TIFF"):
        return None
    with contextlib.suppress(OSError, ValueError, Unreadable), ignore_warnings:
        if image.fp:
            image.fp.seek(0)
        content = image.fp.read() if image.fp else Path(os.fsdecode(image.filename)).read_bytes()
        if image.tell() or not isinstance(opened(content), Raster):
            return None
        if image.tile or _with_pillow(content).tobytes() == image.tobytes():
            return content
    return None


def _with_pillow(content: bytes) -> Image.Image:
    formats: tuple[str, ...] = FORMATS
    if HEIF.match(content) and b"avif" not in content[:32]:
        _register_heif()
        formats = ("HEIF",)
    try:
        image = Image.open(io.BytesIO(content), formats=formats)
    except UnidentifiedImageError:
        raise Unreadable(_describe_non_image(content)) from None
    if image.format in ("JPEG", "MPO"):
        image.decodermaxblock = len(content)  # libjpeg is slower near the end of each block.
    return image


def _deep_png(content: bytes, image: Image.Image) -> Raster:
    """A PNG of 16-bit colour or alpha, of which Pillow would keep only the high bytes."""

    def decode() -> np.ndarray:
        import imagecodecs

        return imagecodecs.png_decode(content)

    has_colour = content[PNG_DEPTH_BYTE + 1] & 2
    channels = (3 if has_colour else 1) + image.has_transparency_data
    return dataclasses.replace(
        raster.of_channels((image.height, image.width, channels), 2, decode),
        format="PNG",
        orientation=orientation(image),
        profile=image.info.get("icc_profile"),
        first_decoding=lambda: image,
    )


@functools.cache
def _register_heif() -> None:
    # onchip installs the first. The second's wheels are under the GPL.
    if not (name := next(filter(importlib.util.find_spec, ("pi_heif", "pillow_heif")), None)):
        raise Unreadable(
            "HEIC needs a plugin: pip install pi-heif, or pillow-heif (GPL) on Python 3.15"
        )
    importlib.import_module(name).register_heif_opener()


def _describe_non_image(content: bytes) -> str:
    start = content[:256].lstrip().lower()
    if not content:
        return "it is empty"
    if b"<html" in start or start.startswith(b"<!doctype"):
        return "it is a web page, not an image"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer: run `git lfs pull`"
    return "it is damaged" if SIGNATURE.match(content) else "it is not an image in a known format"


@ignore_warnings
def has_more_frames(image: Opened, bands: tuple[int, ...] | None) -> bool:
    """Whether decoding `image` with these chosen `bands` leaves out frames or slices."""
    if isinstance(image, Raster):
        return image.is_stack and not (bands and image.count > 1 and image.format == "TIFF")
    with contextlib.suppress(Exception):  # A damaged second frame does not spoil the first.
        # A JPEG's further images and a TIFF's smaller pages are previews or depth maps.
        if image.format == "MPO" or not getattr(image, "is_animated", False):
            return False
        if image.format != "TIFF":
            return True
        size = image.size
        try:
            image.seek(1)
            return image.size == size
        finally:
            image.seek(0)
    return False


def is_deep(image: Image.Image) -> bool:
    """Whether a Pillow image holds 16-bit, 32-bit or float grey values."""
    return image.mode[0] in "IF"


def header_shape(image: Opened) -> tuple[int, int, int]:
    """Height, width and channels, as they will be once decoded."""
    if isinstance(image, Raster):
        is_grey = image.default_bands == (1,)
    else:
        is_grey = image.mode.split(";")[0] in GREY_MODES
    sides = (image.width, image.height) if is_rotated(image) else (image.height, image.width)
    return *sides, 1 if is_grey else 3


@ignore_warnings
def orientation(image: Opened) -> int:
    """The EXIF orientation that is still to be applied."""
    if isinstance(image, Raster):
        return image.orientation
    with contextlib.suppress(Exception):  # Broken metadata does not spoil the picture.
        # A PNG's own method would decode the image to look for metadata behind it.
        exif = Image.Image.getexif(image) if image.format == "PNG" else image.getexif()
        return int(exif.get(ExifTags.Base.Orientation, 1))
    return 1


def is_rotated(image: Opened) -> bool:
    """Whether the width and height of `image` are exchanged once it is upright."""
    turns_itself = isinstance(image, Image.Image) and image.format == "TIFF"
    return not turns_itself and orientation(image) in (5, 6, 7, 8)
