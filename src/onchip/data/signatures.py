"""What is kept of each image so that its copies and its group can be recognised without it."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from onchip.data.dataset import Dataset
from onchip.data.examples import SMALLEST_HASH, Examples, Files, text_id
from onchip.data.store import MAX_SCANNED, Store, survey
from onchip.runtime.errors import InputError, suggest
from onchip.runtime.label_space import LabelSpace
from onchip.runtime.preprocess import Preprocess

NO_GROUPS = "none"
"""The value of --group-by that turns the search for groups off."""
FOLDERS_KEPT = 3


@dataclasses.dataclass(frozen=True)
class Signatures:
    """Each field has a row for each image, and holds zero where nothing is known."""

    ids: np.ndarray
    classes: np.ndarray
    """A hash of the class's id, if each image has exactly one class."""
    named: np.ndarray
    """A hash of the group that --group-by names."""
    taken: np.ndarray
    """Seconds on the camera's clock."""
    thumbnails: np.ndarray
    """Without columns if no image has one."""
    paths: np.ndarray
    """Strings: the last few folders and the file's name. Empty for an image in an array."""

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def of_ids(cls, ids: np.ndarray) -> "Signatures":
        """For images of which only exact copies can be recognised."""
        zeros = np.zeros(len(ids), np.uint64)
        blank = np.zeros((len(ids), 0), np.uint8)
        return cls(ids, zeros, zeros, zeros.astype(np.int64), blank, np.full(len(ids), "", object))

    @classmethod
    def of(
        cls, store: Store, facts: np.ndarray | None, space: LabelSpace, group_by: str | None = None
    ) -> "Signatures":
        """Describe the images of a store.

        Args:
            store: The images.
            facts: Those of the store's rows, if they were decoded.
            space: What the store's labels mean.
            group_by: A column, which the images need not have.

        Returns:
            A row for each row of the store.
        """
        known = {}
        if space.exclusive:
            hashes = np.array([*(text_id(c.id) for c in space.classes), 0], np.uint64)
            known["classes"] = hashes[store.labels]
        if facts is not None and _has_thumbnails(facts):
            known |= {"taken": facts["taken"], "thumbnails": facts["thumbnail"]}
        if (column := _column(store.examples, group_by)) is not None:
            column = column[store.rows]
            known["named"] = np.where(column >= SMALLEST_HASH, column, 0).astype(np.uint64)
        if isinstance(store.examples, Files):
            known["paths"] = _paths(store.examples, store.rows)
        return dataclasses.replace(cls.of_ids(store.ids()), **known)

    @classmethod
    def join(cls, parts: Sequence["Signatures"]) -> "Signatures":
        """The rows of all `parts`, in order."""
        parts = parts or [cls.of_ids(np.empty(0, np.uint64))]
        columns = {name: [vars(part)[name] for part in parts] for name in vars(parts[0])}
        width = max(one.shape[1] for one in columns["thumbnails"])
        columns["thumbnails"] = [
            np.pad(one, ((0, 0), (0, width - one.shape[1]))) for one in columns["thumbnails"]
        ]
        return cls(**{name: np.concatenate(arrays) for name, arrays in columns.items()})

    def take(self, rows: np.ndarray) -> "Signatures":
        return Signatures(**{name: column[rows] for name, column in vars(self).items()})

    def tensors(self) -> dict[str, np.ndarray]:
        """The fields that hold anything, as arrays of numbers."""
        text = "\0".join(self.paths).encode(errors="surrogatepass")
        columns = vars(self) | {"paths": np.frombuffer(text, np.uint8)}
        return {name: column for name, column in columns.items() if name == "ids" or column.any()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, np.ndarray]) -> "Signatures":
        """The inverse of `tensors`."""
        known = dict(tensors)
        if "paths" in known:
            text = known["paths"].tobytes().decode(errors="surrogatepass")
            known["paths"] = np.array(text.split("\0"), object)
        return dataclasses.replace(cls.of_ids(known["ids"]), **known)


def with_thumbnails(
    store: Store, facts: np.ndarray | None, preprocess: Preprocess
) -> np.ndarray | None:
    """The `facts` of a store's rows, read with `preprocess` if they lack thumbnails that it has."""
    known = facts is not None and _has_thumbnails(facts)
    if known or not isinstance(store.examples, Files) or len(store) > MAX_SCANNED:
        return facts
    return survey(store.examples, store.rows, preprocess)[0]


def _has_thumbnails(facts: np.ndarray) -> bool:
    return "thumbnail" in (facts.dtype.names or ())


def can_group_by(dataset: Dataset, group_by: str | None) -> bool:
    """Whether `group_by` is `none`, is not given, or is a column of some split of `dataset`."""
    columns = (_column(examples, group_by) for examples in dataset.splits.values())
    return group_by in (None, NO_GROUPS) or any(column is not None for column in columns)


def require_column(dataset: Dataset, group_by: str | None) -> None:
    """Refuse a `group_by` that names a column which `dataset` lacks."""
    if can_group_by(dataset, group_by):
        return
    names = {n: 0 for e in dataset.splits.values() if isinstance(e, Files) for n in e.columns}
    raise InputError(
        f"The data has no {group_by!r} to group by.",
        suggest(str(group_by), names)
        if names
        else "--group-by takes `folder` for sub-folders of class folders, a table's column, "
        "or `none`.",
    )


def _column(examples: Examples, group_by: str | None) -> np.ndarray | None:
    if group_by and group_by != NO_GROUPS and isinstance(examples, Files):
        for name, values in examples.columns.items():
            if name.casefold() == group_by.strip().casefold():
                return values
    return None


def _paths(files: Files, rows: np.ndarray) -> np.ndarray:
    above = ["".join(f"{part}/" for part in f.parts[-FOLDERS_KEPT:]) for f in files.folders]
    places = files.places[rows].tolist()
    paths = [above[folder] + files.folders[folder].name(index) for folder, index in places]
    return np.array([path.replace("\0", "") for path in paths], object)
