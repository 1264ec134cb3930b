"""What every reader yields: images, and columns about them. `resolve` chooses among the columns."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onchip.data.dataset import SPLITS, Problem
from onchip.data.examples import Arrays, Examples, Files
from onchip.data.folder import Folder
from onchip.data.sources import layout
from onchip.data.sources.names import Names
from onchip.runtime.errors import InputError
from onchip.runtime.labels import UNLABELLED, TaskName

Value = str | tuple[str, ...]
"""A cell's text, which is empty if there is none, or a list of labels."""
NO_LABEL = "#N/A"
"""The value of an image whose label is unknown."""
NOT_FOUND = -1
# A column of splits holds int8 positions in `SPLITS`.
NO_SPLIT, TRAIN = -1, SPLITS.index("train")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The arguments of `open_data` that say how to read."""

    task: TaskName | None = None
    label: str | None = None
    label_required: bool = True
    labels_optional: bool = False
    labels_ignored: bool = False
    encoding: str | None = None
    cache: Path | None = None

    def label_from(self, keyword: str) -> int | None:
        """N if the label is `keyword:N`, 0 if it is the bare keyword, and otherwise None."""
        found = re.fullmatch(rf"{keyword}(?::([1-9][0-9]?))?", self.label or "", re.IGNORECASE)
        return int(found[1] or 0) if found else None

    def refuse_label(self, source: str, fix: str = "") -> None:
        """Call this when `label` was not found in `source`. Raises if it is required."""
        if self.label and self.label_required:
            fix = fix or "Leave out --label."
            raise InputError(f"{source} has no column {self.label!r}.", fix)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Table:
    """The columns that one file, or one set of files, gives for some of the images."""

    path: str
    images: np.ndarray
    """For each of its rows, the image's position in `Rows`, or `NOT_FOUND`."""
    columns: Mapping[str, Sequence]
    where: Callable[[int], str]
    """Names the place of a row in messages, such as "line 3 of labels.csv"."""
    name: str = ""
    """The words by which --label chooses this table."""
    format: str = "label table"
    label: str | None = None
    """The heading of the column that the format itself defines as the label."""
    holds_labels: bool = False
    """Whether its name or format says that some column is the label."""
    is_guess: bool = False
    """Whether its `label` yields to other tables, and leaves class folders in doubt."""
    doubt: InputError | None = None
    """Why it gives no labels unless --label names them."""
    is_needed: bool = True
    """Whether a fault in it is a fault of DATA. Otherwise it may be about something else."""
    verbatim: bool = False
    """Whether each label is the id of one class, whatever it looks like."""
    all_classes: tuple[str, ...] = ()
    """Classes that exist even if no image has them."""
    class_names: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    """For each column of class numbers, their names."""
    splits: frozenset[str] = frozenset()
    """The splits that its name or folder mentions."""
    numbered_by: str | None = None
    """The heading of the images, if it was found beside them and names them by mere numbers."""
    problems: Sequence[Problem] = ()
    """Of the rows that match no image, or several."""
    joined: tuple[str, ...] = ()
    """The paths of other tables whose columns were added to it."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PathColumns:
    """The class and the split that each image's folders or file name give it."""

    label: np.ndarray
    """Class ids as objects, and "" for none."""
    split: np.ndarray
    groups: dict[str, np.ndarray]
    """As `Files.columns`."""
    label_origin: str
    split_origin: str
    missing: str = "it lies in no class folder"
    """Why an image has no label."""
    is_pending: np.ndarray
    """A mask of the images that await their labels, which is no fault."""
    merges_folders: bool = False
    """Whether a class has images from several grouping folders."""
    doubt: InputError | None = None
    """Why these columns cannot be used unless a table confirms them."""

    @property
    def in_first_split(self) -> np.ndarray:
        """A mask of the training images, or of the first split if there are none."""
        return self.split == self.split[self.split != NO_SPLIT].min(initial=len(SPLITS))

    @functools.cached_property
    def classes(self) -> list[str]:
        """Those of the first split."""
        return list(filter(None, dict.fromkeys(self.label[self.in_first_split])))

    @property
    def only_group(self) -> bool:
        """Whether the names of the class folders suggest that they are not classes."""
        groups = (layout.may_be_group(name) or layout.is_container(name) for name in self.classes)
        return bool(self.doubt) or all(groups)


class Unused(NamedTuple):
    """A file that could have given columns, and gives none."""

    path: str
    error: InputError | None = None
    is_needed: bool = False
    why: str = ""
    """For a file that may well hold labels: why they are not taken, and how to take them."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Rows:
    """All images of DATA, each known by its position, and all that DATA says about them."""

    source: str
    images: Files | list[np.ndarray]
    """Files, or arrays of pixels that follow one another."""
    split: np.ndarray
    """From the names of the files or folders that hold the images."""
    split_origin: str
    tables: Sequence[Table] = ()
    folders: PathColumns | None = None
    """Only for a folder or archive of image files, as is `file_names`."""
    file_names: Callable[[], PathColumns | None] = lambda: None
    groups: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """What the images can be grouped by, if tables label them."""
    only_listed: bool = False
    """Whether the images that no table lists are no part of DATA."""
    other_splits: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, int))
    """Images of a further split, such as `test_ood`, which must not join the three usual ones."""
    copies: Sequence[int] = ()
    """Images that have the name and bytes of one that a table lists."""
    titles: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Names of classes, by id."""
    class_names: Names | None = None
    """A list of names that came with the data."""
    masks: Files | None = None
    unused: Sequence[Unused] = ()
    problems: Sequence[Problem] = ()
    reading: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.split)

    def path(self, row: int) -> str:
        return self.images.path(row) if isinstance(self.images, Files) else f"row {row}"

    def take(self, split: str, rows: np.ndarray, groups: Mapping[str, np.ndarray]) -> Examples:
        """The images at `rows`, which ascend, as an unlabelled `split` with these `groups`."""
        if isinstance(self.images, Files):
            return dataclasses.replace(self.images, columns=dict(groups)).take(rows)
        parts, start = [], 0
        for pixels in self.images:
            if len(own := rows[(rows >= start) & (rows < start + len(pixels))] - start):
                parts.append(pixels if len(own) == len(pixels) else pixels[own])
            start += len(pixels)
        pixels = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return Arrays(split, pixels, np.full(len(rows), UNLABELLED, np.int32))


def objects(values: Iterable[object]) -> np.ndarray:
    """A column in which equal texts can be one object, so that a row costs only a pointer."""
    return np.fromiter(values, object)


def split_column(splits: Iterable[str | None]) -> np.ndarray:
    """Names of splits, or None, as positions."""
    return np.fromiter((SPLITS.index(s) if s else NO_SPLIT for s in splits), np.int8)


def files_in(folders: Sequence[Folder], chosen: Sequence[np.ndarray] = ()) -> Files:
    """The files of `folders` at the `chosen` positions of each, or else all, unlabelled."""
    chosen = chosen or [np.arange(len(folder)) for folder in folders]
    which = np.repeat(np.arange(len(folders)), list(map(len, chosen)))
    places = np.stack([which, np.concatenate(chosen)], axis=1, dtype=np.int32)
    return Files(folders, places, np.full(len(which), UNLABELLED, np.int32))
