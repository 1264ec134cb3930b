"""Decode many images in parallel, and describe each one."""

import contextlib
import dataclasses
import datetime
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from onchip.data.dataset import Problem
from onchip.data.examples import Arrays, Examples, Files, content_id
from onchip.runtime import decode, formats
from onchip.runtime.preprocess import Preprocess
from onchip.runtime.threads import in_parallel_if_slow

THUMBNAIL_SIDE = 8
THUMBNAIL_BYTES = 3 * THUMBNAIL_SIDE**2
# A file this large takes longer to decode than five images take to resize.
SLOW_FILE_BYTES = 1_000_000
DECODING_RULES = "decoding", "value_range", "bands", "background"
# A picture is blank if no more than this share of it lies outside a range of so many levels.
BLANK_SHARE, BLANK_LEVELS = 0.0005, 4


def fact_type(thumbnails: bool) -> np.dtype:
    """What is known of an image once decoded. `aspect` is 0 if it could not be."""
    more = [("taken", "<i8"), ("thumbnail", "u1", (THUMBNAIL_BYTES,)), ("blank", "?")]
    always = [("id", "<u8"), ("aspect", "<f4"), ("more_frames", "?")]
    return np.dtype([*always, *(more if thumbnails else [])])


class Scanned(NamedTuple):
    facts: tuple
    """A row of `fact_type`."""
    pixels: np.ndarray | None
    problem: Problem | None = None
    others: tuple[np.ndarray | None, ...] = ()
    """Its pixels at each of the other sizes that the same decoding could serve."""


class OtherSizes(NamedTuple):
    """Sizes at which images will be needed too."""

    sizes: tuple[Preprocess, ...] = ()
    of_all: bool = True
    """If only some of the images will be, it is worth preparing only those that decode slowly."""


def scan(
    examples: Examples,
    rows: np.ndarray,
    preprocess: Preprocess,
    thumbnails: bool = False,
    others: OtherSizes = OtherSizes(),
) -> Iterator[Scanned]:
    """The facts and the pixels of the given rows, in order."""

    def one(row: int) -> Scanned:
        if isinstance(examples, Arrays):
            return _from_array(examples.pixels[row], preprocess)
        try:
            return _from_file(examples, row, preprocess, thumbnails, others)
        except decode.Unreadable as why:
            problem = Problem(examples.path(row), "unreadable", str(why))
            return Scanned(np.zeros((), fact_type(thumbnails)).item(), None, problem)

    size = int(np.prod(preprocess.shape))
    return in_parallel_if_slow(one, rows, most=min(max(2**21 // size, 1), 64))


def _from_array(pixels: np.ndarray, preprocess: Preprocess) -> Scanned:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    facts = content_id(pixels.data), image.width / image.height, False
    return Scanned(facts, decode.fit(image, preprocess))


def _from_file(
    files: Files,
    row: int,
    preprocess: Preprocess,
    thumbnails: bool,
    others: OtherSizes,
) -> Scanned:
    content = files.read(row)
    picture = decode.picture_of(content, preprocess)

    def serves(other: Preprocess) -> bool:
        alike = all(getattr(other, rule) == getattr(preprocess, rule) for rule in DECODING_RULES)
        factors = {decode.reduction(picture.size, own) for own in (other, preprocess)}
        return alike and len(factors) == 1

    sizes = others.sizes if others.of_all or len(content) >= SLOW_FILE_BYTES else ()
    resized = tuple(picture.fit(size) if serves(size) else None for size in sizes)
    facts: tuple = content_id(content), picture.size[0] / picture.size[1], picture.more_frames
    if thumbnails:
        # A split must not depend on the recipe, so a thumbnail's source has one scale for all.
        smallest = without_size(preprocess)
        image = (picture if serves(smallest) else decode.picture_of(content, smallest)).image
        small = thumbnail(image)
        facts += _time_taken(picture.exif), small, _is_flat(small) and is_blank(image)
    return Scanned(facts, picture.fit(preprocess), others=resized)


@functools.cache
def without_size(preprocess: Preprocess) -> Preprocess:
    """The settings that read files as `preprocess` does, and keep a single pixel."""
    return dataclasses.replace(
        preprocess, height=1, width=1, fit="squash", crop_fraction=1.0, interpolation="bilinear"
    )


def thumbnail(image: Image.Image) -> np.ndarray:
    """THUMBNAIL_BYTES values by which near-copies are found."""
    small = image.resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR, reducing_gap=8)
    return np.frombuffer(small.convert("RGB").tobytes(), np.uint8)


def _is_flat(thumbnail: np.ndarray) -> bool:
    """A quick test that every blank picture passes."""
    return np.ptp(thumbnail[1::3]) <= 4 * BLANK_LEVELS


def is_blank(image: Image.Image) -> bool:
    """Whether a grey or RGB picture is almost all one colour."""
    below = np.cumsum(np.reshape(image.histogram(), (-1, 256)), axis=1)
    below = np.pad(below, ((0, 0), (1, 0)))
    alike = (below[:, BLANK_LEVELS:] - below[:, :-BLANK_LEVELS]).max(axis=1)
    return bool(alike.min() >= (1 - BLANK_SHARE) * image.width * image.height)


def blank_images(examples: Examples, facts: np.ndarray) -> list[Problem]:
    """Name the images that decode to almost nothing.

    Args:
        examples: A split.
        facts: Those of all its rows. For files they must include thumbnails.

    Returns:
        A problem of the kind "blank" for each.
    """
    if isinstance(examples, Arrays):
        blank = (np.ptp(examples.pixels, axis=(1, 2)) < BLANK_LEVELS).all(axis=1)
    else:
        blank = facts["blank"]
    message = "it decodes to almost a single colour, so the model sees nothing in it"
    return [Problem(examples.path(row), "blank", message) for row in np.flatnonzero(blank).tolist()]


def _time_taken(exif: bytes | None) -> int:
    """Seconds on the camera's clock, or 0."""
    if exif:
        # Broken metadata does not spoil the picture.
        with contextlib.suppress(Exception), formats.ignore_warnings:
            (tags := Image.Exif()).load(exif)
            text = tags.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal]
            moment = datetime.datetime.fromisoformat(text[:19].replace(":", "-", 2))
            return int((moment - datetime.datetime.min).total_seconds())
    return 0
