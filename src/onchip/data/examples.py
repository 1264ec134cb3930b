"""One split of a data set, before decoding: arrays of pixels, or image files."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import xxhash

from onchip.data.folder import Folder
from onchip.runtime.labels import UNLABELLED as UNLABELLED
from onchip.runtime.threads import in_parallel

SMALLEST_HASH = 2**32
"""A reader gives a row without a group its own row number, which means nothing in other data."""

content_id = xxhash.xxh3_64_intdigest


def text_id(text: str) -> int:
    return content_id(text.encode("utf-8", "surrogatepass"))


@dataclasses.dataclass(frozen=True, eq=False)
class Arrays:
    name: str
    pixels: np.ndarray
    """uint8 [n, height, width, 1 or 3], contiguous."""
    labels: np.ndarray
    numbers: np.ndarray | None = None
    """Each row's position in the file, if some rows were left out."""

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, row: int) -> str:
        return f"{self.name}/{row if self.numbers is None else self.numbers[row]}"

    def take(self, rows: np.ndarray) -> "Arrays":
        numbers = rows if self.numbers is None else self.numbers[rows]
        return Arrays(self.name, self.pixels[rows], self.labels[rows], numbers)

    @functools.cached_property
    def ids(self) -> np.ndarray:
        return np.fromiter(map(content_id, self.pixels), np.uint64, len(self))


@dataclasses.dataclass(frozen=True, eq=False)
class Files:
    folders: Sequence[Folder]
    places: np.ndarray
    """For each row, which folder and which file in it: int32 [n, 2]."""
    labels: np.ndarray
    columns: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """What rows can be grouped by: for each name, a number a row, equal within a group."""

    def __len__(self) -> int:
        return len(self.labels)

    def locate(self, row: int) -> tuple[Folder, int]:
        folder, index = self.places[row].tolist()
        return self.folders[folder], index

    def path(self, row: int) -> str:
        folder, index = self.locate(row)
        return folder.path(index)

    def read(self, row: int) -> bytes:
        folder, index = self.locate(row)
        return folder.read(index)

    def take(self, rows: np.ndarray) -> "Files":
        columns = {name: values[rows] for name, values in self.columns.items()}
        return Files(self.folders, self.places[rows], self.labels[rows], columns)

    @functools.cached_property
    def stamps(self) -> np.ndarray:
        """For each file, without reading it: a `name` for its place in DATA, a `version` that
        changes when it does, and a `portable` identity made of its name and size alone."""

        def stamp(row: int) -> tuple[int, int, int]:
            folder, index = self.locate(row)
            name, (size, changed) = folder.name(index), folder.stamp(index)
            place = "/".join((*folder.parts, name))
            near = folder.parts[-1] if folder.parts else ""
            return (
                text_id(place),
                text_id(f"{place}/{size}/{changed}"),
                text_id(f"{near}/{name}/{size}"),
            )

        fields = [("name", "u8"), ("version", "u8"), ("portable", "u8")]
        return np.fromiter(in_parallel(stamp, np.arange(len(self)), 4096), fields, len(self))


Examples = Arrays | Files


def concatenate(parts: Sequence[Examples]) -> Examples:
    """The rows of all `parts` in order. They are all files, or all arrays of one shape."""
    if len(parts) == 1:
        return parts[0]
    labels = np.concatenate([part.labels for part in parts])
    if arrays := [part for part in parts if isinstance(part, Arrays)]:
        numbers = [np.arange(len(a)) if a.numbers is None else a.numbers for a in arrays]
        joined = np.concatenate(numbers)
        pixels, distinct = (
            np.concatenate([a.pixels for a in arrays]),
            len(set(joined)) == len(joined),
        )
        return Arrays(arrays[0].name, pixels, labels, joined if distinct else None)
    files = [part for part in parts if isinstance(part, Files)]
    starts = np.cumsum([0, *(len(part.folders) for part in files)])
    places = [
        part.places + np.array([n, 0], np.int32) for part, n in zip(files, starts, strict=False)
    ]
    columns = {}
    for name in dict.fromkeys(name for part in files for name in part.columns):
        groups = np.concatenate([p.columns.get(name, np.zeros(len(p), np.uint64)) for p in files])
        alone = np.arange(len(groups), dtype=np.uint64)
        columns[name] = np.where(groups >= SMALLEST_HASH, groups, alone)
    return Files([f for part in files for f in part.folders], np.vstack(places), labels, columns)
