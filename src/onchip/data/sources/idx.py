"""IDX files, the format of MNIST and its relatives, gzipped or not."""

import contextlib
import io
import math
import re
import struct
from pathlib import Path
from typing import IO

import numpy as np

from onchip.data.folder import READ_ERRORS, Entry, Folder
from onchip.data.sources.arrays import array_rows, require_memory
from onchip.data.sources.layout import IDX, split_of_file
from onchip.data.sources.rows import Rows
from onchip.data.sources.unpack import (
    CacheUnavailable,
    codec,
    damaged,
    limit_expansion,
    limit_rows,
    plain_head,
    unpacked,
)
from onchip.runtime import notes
from onchip.runtime.errors import InputError

TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
MIN_CACHED_BYTES = 1_000_000
AGAIN = "Fetch it again."


def is_idx(folder: Folder, index: int) -> bool:
    """Whether it is one, or is named like one and must be reported as damaged."""
    return bool(IDX.search(folder.name(index)) or _rank(folder, index))


def _rank(folder: Folder, index: int) -> int | None:
    """3 or 4 for a file of images, 1 for labels, None if it is no IDX file."""
    magic = plain_head(folder, index, 4)
    is_idx = len(magic) == 4 and magic[:2] == b"\0\0" and magic[2] in TYPES
    return magic[3] if is_idx and magic[3] in (1, 3, 4) else None


def read_idx(entries: list[Entry], source: str, cache: Path | None) -> Rows:
    """Read the files at `entries`, which are the data set `source`."""
    found: dict[tuple[str, bool], Entry] = {}
    for folder, index in entries:
        name, dimensions = folder.name(index), _rank(folder, index)
        if dimensions is None:
            raise InputError(f"{folder.path(index)} is not an IDX file, or is damaged.", AGAIN)
        key = split_of_file(folder.parts, name) or "train", dimensions == 1
        first, position = found.setdefault(key, (folder, index))
        # torchvision and Kaggle keep the same file twice, under names that differ a little.
        if _identity(first, position) != _identity(folder, index):
            raise InputError(
                f"{source} holds several IDX sets: {first.path(position)}, {folder.path(index)}.",
                "Give a folder with one file of images and one of labels for each split.",
            )
    pairs = {s: _pair(found, s, cache) for s in dict.fromkeys(split for split, _ in found)}
    if all(folder.name(index).lower().startswith("emnist") for folder, index in entries):
        notes.note("EMNIST stores its images transposed; turning them upright.")
        pairs = {split: (x.swapaxes(1, 2), y) for split, (x, y) in pairs.items()}
    parts = [(split, x, {"": y}) for split, (x, y) in pairs.items()]
    return array_rows(parts, source, "IDX", "the IDX files of labels", verbatim=True)


def _identity(folder: Folder, index: int) -> list[str]:
    """Its path, less a folder of its own name and whatever copies differ by."""
    return list(dict.fromkeys(map(_stem, (*folder.parts, folder.name(index)))))


def _stem(name: str) -> str:
    return re.sub(r"\W|_", "", name.lower().removesuffix(".gz"))


def _pair(found: dict[tuple[str, bool], Entry], split: str, cache: Path | None) -> tuple:
    images, labels = found.get((split, False)), found.get((split, True))
    if images is None or labels is None:
        folder, index = found[split, images is None]
        lacking = "images" if images is None else "labels"
        raise InputError(
            f"{folder.path(index)} has no file of {lacking} beside it.",
            f"Put the {split} {lacking} in the same folder, and give that folder.",
        )
    x, y = _read(*images, cache), _read(*labels, cache)
    if len(x) != len(y):
        raise InputError(
            f"{images[0].path(images[1])} holds {len(x):,} images, "
            f"but {labels[0].path(labels[1])} holds {len(y):,} labels.",
            "Check that they are of the same set and split.",
        )
    return x, y


def _opened(folder: Folder, index: int, cache: Path | None) -> IO[bytes]:
    """Decompressing MNIST takes ten times as long as reading it, so the result is kept."""
    if folder.stamp(index)[0] > MIN_CACHED_BYTES:
        with contextlib.suppress(CacheUnavailable):
            return unpacked(folder, index, cache).open()
    with folder.open(index) as file:
        raw = io.BytesIO(file.read())
    return (codec(folder, index) or (lambda file: file))(raw)


def _read(folder: Folder, index: int, cache: Path | None) -> np.ndarray:
    path = folder.path(index)
    try:
        with _opened(folder, index, cache) as file:
            _, kind, dimensions = struct.unpack(">HBB", file.read(4))
            shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
            size = math.prod(shape) * np.dtype(TYPES[kind]).itemsize
            if not size:
                raise InputError(
                    f"{path} holds nothing: its header gives the shape {shape}.", AGAIN
                )
            require_memory(size, path)
            if codec(folder, index):
                limit_expansion(path, folder.stamp(index)[0], size)
            if dimensions > 1:
                limit_rows(path, folder.stamp(index)[0], shape[0])
            content, more = file.read(size), file.read(1)
    except (*READ_ERRORS, struct.error) as error:
        raise damaged(path, error) from None
    if len(content) < size or more:
        state = "longer than it should be" if more else f"cut short at {len(content):,} bytes"
        raise InputError(f"{path} is {state}: its header promises {size:,} bytes.", AGAIN)
    return np.frombuffer(content, TYPES[kind]).reshape(shape)
