"""Reads NumPy arrays as rows. Every conversion of pixels or labels gets a note."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import psutil

from onchip.core.text import format_bytes
from onchip.data.dataset import SPLITS
from onchip.data.sources.rows import Rows, Table, Value, split_column
from onchip.data.sources.values import text_of
from onchip.runtime import deep, notes
from onchip.runtime.errors import InputError
from onchip.runtime.labels import TaskName

CHANNELS = (1, 3, 4)
# 16-bit images are judged by a sample, and refused if 8 bits would leave them fewer greys.
MIN_SAMPLED, MAX_SAMPLED, MIN_GREYS = 16, 96, 8
GIVE = "Give (images, labels), or ((x_train, y_train), (x_test, y_test))."


def from_python(data: Any, task: TaskName | None) -> Rows:
    """`images`, `(images, labels)`, or such pairs for train and test, or train, val and test."""
    if isinstance(data, tuple | list) and len(data) in (2, 3) and all(map(_is_pair, data)):
        pairs = dict(zip(SPLITS if len(data) == 3 else ("train", "test"), data, strict=True))
    else:
        pairs = {"train": data if _is_pair(data) else (data, None)}
    parts = [(split, x, {} if y is None else {"": y}) for split, (x, y) in pairs.items()]
    return array_rows(parts, "the arrays", "arrays", "the arrays", task)


def _is_pair(data: Any) -> bool:
    """Whether `data` is images and labels, as opposed to two images."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    if _is_list_of_label_sets(data[1]) and data[1]:
        return True
    first, second = (_array(part, "the arrays") for part in data)
    return first.ndim >= 2 and (isinstance(data, tuple) or first.shape != second.shape)


def _array(value: Any, where: str) -> np.ndarray:
    try:
        return np.asarray(value)
    except (ValueError, TypeError):
        raise InputError(
            f"The entries of {where} differ in shape.", f"Resize the images to one size. {GIVE}"
        ) from None


def require_memory(size: int, source: str) -> None:
    total = psutil.virtual_memory().total
    if size > total / 2:
        raise InputError(
            f"{source} unpacks to {format_bytes(size)}; arrays may fill half the memory, "
            f"which is {format_bytes(total)} here.",
            "Save the images as files, a folder for each class. Those are read as needed.",
        )


def as_images(parts: Sequence[tuple[str, Any]], source: str) -> list[np.ndarray]:
    """Pairs of a split and some of its images, as uint8 (count, height, width, 1 or 3)."""
    conversions: dict[str, None] = {}
    wheres = [f"the {split} split of {source}" for split, _ in parts]
    pairs = zip(parts, wheres, strict=True)
    images = [_channels_last(_array(x, where), where, conversions) for (_, x), where in pairs]
    # Splits must be on one scale, or the test score would mean nothing.
    whites: dict[str, int] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for (split, _), pixels in zip(parts, images, strict=True):
        whites[split] = max(whites.get(split, 0), _white(pixels, source))
        if shapes.setdefault(split, pixels.shape[1:]) != pixels.shape[1:]:
            raise InputError(f"The images of {source} differ in size.", "Give one of its files.")
    if len(set(whites.values())) > 1:
        scales = " but ".join(f"0 to {white} in {split}" for split, white in whites.items())
        raise InputError(f"The pixels of {source} run from {scales}.", "Scale all splits alike.")
    images = [_as_bytes(pixels, max(whites.values()), conversions) for pixels in images]
    for line in conversions:
        notes.note(line)
    return images


def array_rows(
    parts: Sequence[tuple[str, Any, Mapping[str, Any]]],
    source: str,
    format: str,
    origin: str,
    task: TaskName | None = "single",
    verbatim: bool = False,
) -> Rows:
    """Make rows of arrays.

    Args:
        parts: A split, images, and by heading the arrays that could be their labels.
        source: Names the data in messages.
        format: The name of the file format.
        origin: Names the labels in messages.
        task: The task that was asked for, or None to infer it.
        verbatim: Whether the format's labels are always classes.

    Returns:
        The rows, with a table for each part.
    """
    images = as_images([(split, x) for split, x, _ in parts], source)
    tables, start, conversions = [], 0, dict[str, None]()
    for (split, _, arrays), count in zip(parts, map(len, images), strict=True):
        where, columns, width = f"the {split} split of {source}", {}, 0
        for heading, given in arrays.items():
            if _is_list_of_label_sets(given):
                columns[heading] = [text_of(sorted(labels, key=str)) for labels in given]
            else:
                labels = _array(given, where)
                columns[heading] = _label_values(labels, task, where, conversions)
                width = labels.shape[1] if labels.ndim == 2 and labels.shape[1] > 1 else 0
            if len(columns[heading]) != count:
                raise InputError(
                    f"There are {count:,} images but {len(columns[heading]):,} labels in {where}.",
                    "Check that they belong together.",
                )
        table = Table(
            path=origin,
            format=format,
            images=np.arange(start, start := start + count),
            columns=columns,
            label=min(columns) if len(columns) == 1 else None,
            verbatim=verbatim,
            all_classes=tuple(map(str, range(width))),
            where=functools.partial("row {1} of {0}".format, where),
        )
        tables.append(table)
    for line in conversions:
        notes.note(line)
    return table_rows([split for split, _, _ in parts], images, tables, source)


def table_rows(splits: Sequence[str], images: list, tables: Sequence[Table], source: str) -> Rows:
    """The rows of `source`, from a split, an array of images and a table for each of its parts."""
    ordered = sorted(zip(map(SPLITS.index, splits), tables, strict=True), key=lambda pair: pair[0])
    return Rows(
        source=source,
        images=images,
        split=split_column(splits).repeat(list(map(len, images))),
        split_origin="the names of files or arrays",
        tables=[table for _, table in ordered],
    )


def _is_list_of_label_sets(labels: Any) -> bool:
    """Whether it is like `[["cat"], ["cat", "dog"]]`, and not rows of 0 and 1."""
    if not isinstance(labels, list) or not all(isinstance(x, list | tuple | set) for x in labels):
        return False
    has_text = any(isinstance(label, str) for row in labels for label in row)
    return has_text or len(set(map(len, labels))) > 1 or any(isinstance(x, set) for x in labels)


def _channels_last(images: np.ndarray, where: str, conversions: dict[str, None]) -> np.ndarray:
    """As [n, height, width, channels]."""
    if images.dtype.kind not in "buif" or not images.size:
        found = f"{images.dtype} values in place of pixels" if images.size else "no images"
        raise InputError(f"There are {found} in {where}.", GIVE)
    side = math.isqrt(images.shape[1]) if images.ndim == 2 else 0
    if side > 1 and side * side == images.shape[1]:
        conversions[f"Reading rows of {side * side} values as grey images of {side}x{side}."] = None
        images = images.reshape(-1, side, side)
    if images.ndim == 3 and images.shape[2] != 3:
        images = images[..., None]
    if images.ndim == 4 and images.shape[3] not in CHANNELS and images.shape[1] in CHANNELS:
        conversions["The images have their channels first; moving them last."] = None
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in CHANNELS:
        raise InputError(
            f"The images in {where} have the shape {images.shape}.",
            "Give (count, height, width), or (count, height, width, channels) with 1 or 3 "
            "channels. For one image, pass image[None].",
        )
    return images


def _as_bytes(pixels: np.ndarray, white: int, conversions: dict[str, None]) -> np.ndarray:
    """As uint8 grey or RGB."""
    if pixels.dtype != np.uint8:
        conversions[f"Converting {pixels.dtype} pixels from 0 to {white} into 8 bits."] = None
        scaled = np.empty(pixels.shape, np.uint8)
        for start in range(0, len(pixels), 1024):
            part = pixels[start : start + 1024].astype(np.float32)
            scaled[start : start + 1024] = np.rint(part * (255 / white)).clip(0, 255)
        pixels = scaled
    if pixels.shape[3] == 4:
        conversions["Reading the fourth channel as transparency, over a white background."] = None
        ink = (255 - pixels[..., :3]).astype(np.uint16) * pixels[..., 3:]
        pixels = (255 - (ink + 127) // 255).astype(np.uint8)
    return np.ascontiguousarray(pixels)


def _white(pixels: np.ndarray, source: str) -> int:
    if pixels.dtype == np.uint8:
        return 255
    low, high = float(pixels.min()), float(pixels.max())
    whites = (1, 255, 4095, 65535) if pixels.dtype == np.uint16 else (1, 255)
    # Resizing in floating point overshoots by a rounding error.
    white = next((white for white in whites if high <= white * 1.001), None)
    if white is None or low < -white / 1000:
        found = (
            f"run from {low:.4g} to {high:.4g}"
            if math.isfinite(low + high)
            else "hold NaN or infinity"
        )
        raise InputError(
            f"The pixels of {source} {found}.",
            "Give them from 0 to 255 or from 0 to 1, not normalised: the recipe does that.",
        )
    if pixels.dtype != np.uint16 or len(pixels) < MIN_SAMPLED:
        return white
    sample = pixels[:: math.ceil(len(pixels) / MAX_SAMPLED)]
    low, high = deep.choose_range([deep.summarise(image, None, None) for image in sample], True)
    if not low and high in whites:  # A few hot pixels do not decide.
        return min(white, int(high))
    if 255 * (high - low) < MIN_GREYS * white:
        raise InputError(
            f"The 16-bit pixels of {source} lie from {low:g} to {high:g}, which is too narrow for "
            f"the scale of 0 to {white}.",
            "Scale them to 0 to 1, or save them as PNG or TIFF files, whose scale a model stores.",
        )
    return white


def _label_values(
    labels: np.ndarray, task: TaskName | None, where: str, conversions: dict[str, None]
) -> list[Value]:
    """One value for each image. A row of 0 and 1 becomes the positions of its ones."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 2 and labels.dtype.kind in "buif":
        if task == "number" or not np.isin(labels, (0, 1)).all():
            raise InputError(
                f"The labels in {where} have {labels.shape[1]} columns.",
                "Give each image one class, one number, or a row of 0 and 1 for several labels.",
            )
        if task != "multi" and (labels.sum(axis=1) == 1).all():
            conversions["The labels are one-hot; reading each as the position of its 1."] = None
        return [tuple(map(str, np.flatnonzero(row).tolist())) for row in labels]
    if labels.ndim != 1:
        raise InputError(f"The labels in {where} have the shape {labels.shape}.", GIVE)
    if labels.dtype.kind == "O":
        labels = np.array(labels.tolist()) if len(set(map(type, labels))) == 1 else labels
    if labels.dtype.kind not in "buifSU" or labels.ndim != 1:
        raise InputError(f"The labels in {where} are not all numbers or all text.", "Make them so.")
    distinct, inverse = np.unique(
        labels.astype(np.uint8) if labels.dtype == bool else labels, return_inverse=True
    )
    if labels.dtype.kind in "if" and task != "number":
        whole = np.array_equal(distinct, np.rint(distinct), equal_nan=True)
        if (whole or task) and (wrong := np.flatnonzero((labels < 0) | (labels % 1 > 0))).size:
            raise InputError(
                f"Image {wrong[0]} in {where} has the label {labels[wrong[0]]}.",
                "Classes must be whole numbers from 0, or text. A quantity needs --task number.",
            )
    if distinct.dtype == np.float32:  # So that 0.1 stays 0.1.
        distinct = distinct.astype(str).astype(float)
    texts = [text_of(value) for value in distinct.tolist()]
    return [texts[position] for position in inverse.tolist()]
