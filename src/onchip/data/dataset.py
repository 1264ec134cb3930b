"""A data set as found: its classes and an index of each split. Nothing is decoded yet."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from onchip.data.examples import Arrays, Examples, Files
from onchip.runtime import decode, notes
from onchip.runtime.classes import ImageClass, natural_key
from onchip.runtime.errors import InputError
from onchip.runtime.label_space import LabelSpace
from onchip.runtime.labels import UNLABELLED, TaskName, has_label

SPLITS = ("train", "val", "test")
HEADERS_SAMPLED = 24
# Most photos from one camera have one size too, which is no reason to train at that size.
MAX_MAJORITY_SIDE = 224


@dataclasses.dataclass(frozen=True)
class Problem:
    path: str
    kind: str
    message: str


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Dataset:
    source: str
    format: str
    classes: tuple[ImageClass, ...]
    splits: dict[str, Examples]
    """A split is labelled throughout or not at all, unless labels were optional."""
    task: TaskName = "single"
    """For a number, `classes` has one entry, which is named after the column."""
    reading: tuple[str, ...] = ()
    """Lines for the user that say where the labels and the splits came from."""
    builtin: str | None = None
    problems: tuple[Problem, ...] = ()
    """Images that the index already had to leave out."""
    unlabelled: dict[str, Examples] = dataclasses.field(default_factory=dict)
    """For a labelled split, the images that still await their labels, as those in `unsorted/`."""
    left_out: dict[str, Examples] = dataclasses.field(default_factory=dict)
    """Other images that lack only a label: outside the class folders, or not in the table."""
    masks: Files | None = None
    """Segmentation masks that lie among the images."""

    @functools.cached_property
    def label_space(self) -> LabelSpace:
        return LabelSpace.of(self.task, self.classes)

    @property
    def labelled(self) -> bool:
        return any(map(is_labelled, self.splits.values()))

    @functools.cached_property
    def image_shape(self) -> tuple[int, int, int] | None:
        """The shape of all images, or of most if it is small; None if there is no such shape.

        Image files are judged by a sample of their headers.
        """
        shapes = [shape for examples in self.splits.values() for shape in _sample_shapes(examples)]
        sizes = collections.Counter(shape[:2] for shape in shapes)
        if len(sizes) < 2:
            return max(shapes, default=None)
        (height, width), count = sizes.most_common(1)[0]
        if 2 * count <= len(shapes) or max(height, width) > MAX_MAJORITY_SIDE:
            return None
        notes.note(
            f"The images differ in size. Most are {width}x{height} ({count} of {len(shapes)} "
            "sampled), so that is taken as the size of the data."
        )
        return max(shape for shape in shapes if shape[:2] == (height, width))

    @property
    def aspect(self) -> float:
        """The median width over height, in a sample of the first split."""
        shapes = _sample_shapes(next(iter(self.splits.values())))
        return float(np.median([width / height for height, width, _ in shapes] or [1]))

    def match(self, known: Sequence[ImageClass]) -> np.ndarray:
        """For each class of this data, its position among a model's `known` classes, or -1.

        Classes match by id, or else by a name that only one known class has. Numbers that have
        names on both sides go by those, since two sets may number the same classes differently.
        MNIST's digits do not match a class that has a name, such as Fashion-MNIST's "T-shirt/top".
        """
        if not self.label_space.has_classes:
            return np.zeros(len(self.classes), np.int32)
        by_id = {known_class.id: position for position, known_class in enumerate(known)}
        uses = collections.Counter(known_class.name for known_class in known)
        by_name = {c.name: position for position, c in enumerate(known) if uses[c.name] == 1}
        found = [by_id.get(c.id, by_name.get(c.name, UNLABELLED)) for c in self.classes]
        renamed = [
            (label, c)
            for label, c in enumerate(self.classes)
            if c.id.isdigit()
            and c.id in by_id
            and len({c.id, c.name, known[by_id[c.id]].name}) == 3
        ]
        if any(c.name in by_name for c in self.classes):
            for label, c in renamed:
                found[label] = by_name.get(c.name, UNLABELLED)
        elif renamed:
            c = renamed[0][1]
            notes.warn(
                f"Classes are matched by number, though their names differ: {c.id} is {c.name!r} "
                f"in {self.source}, but {known[by_id[c.id]].name!r} to the model."
            )
        if self.builtin == "mnist":
            self._refuse_named_digits([known[position] for position in found if position >= 0])
        return np.array(found, np.int32)

    def labels_for(self, known: Sequence[ImageClass], labels: np.ndarray) -> np.ndarray:
        """Translate labels of this data into a model's classes.

        Args:
            known: The model's classes.
            labels: Labels of some of this data's images.

        Returns:
            Labels of the same task. A single label that the model lacks becomes -1. Of several
            labels, those that the model lacks are dropped, and those that the data lacks are 0.
        """
        return LabelSpace.of(self.task, known).relabel(labels, self.match(known))

    def _refuse_named_digits(self, matched: list[ImageClass]) -> None:
        names = {c.name for c in self.classes}
        if other := next((c for c in matched if c.name not in names and c.name != c.id), None):
            raise InputError(
                f"{self.source} holds digits, but the model's class {other.id} is {other.name!r}.",
                "Use the data the model was made for. If its classes are the digits under other "
                "names, give those names with --classes.",
            )

    def with_classes(self, classes: Sequence[ImageClass], positions: np.ndarray) -> "Dataset":
        """The same images, with class `i` moved to `classes[positions[i]]`."""
        space = LabelSpace.of(self.task, classes)
        splits: dict[str, Examples] = {
            split: dataclasses.replace(examples, labels=space.relabel(examples.labels, positions))
            for split, examples in self.splits.items()
        }
        return dataclasses.replace(self, classes=tuple(classes), splits=splits)


def is_labelled(examples: Examples) -> bool:
    return bool(has_label(examples.labels).any())


def sorted_classes(classes: Sequence[ImageClass]) -> tuple[list[ImageClass], np.ndarray]:
    """The distinct classes in natural order, and where each of `classes` went."""
    first = {c.id: c for c in reversed(classes)}
    position = {id: index for index, id in enumerate(sorted(first, key=natural_key))}
    return [first[id] for id in position], np.array([position[c.id] for c in classes], np.int32)


def sort_classes(dataset: Dataset) -> Dataset:
    """`dataset` with its classes merged by id and sorted, and its splits in the usual order."""
    splits = {split: dataset.splits[split] for split in SPLITS if split in dataset.splits}
    return dataclasses.replace(dataset, splits=splits).with_classes(
        *sorted_classes(dataset.classes)
    )


def _sample_shapes(examples: Examples) -> list[tuple[int, int, int]]:
    rows = np.unique(np.linspace(0, len(examples) - 1, HEADERS_SAMPLED, dtype=int))
    if isinstance(examples, Arrays):
        return [examples.pixels.shape[1:]] * len(rows)
    shapes = []
    for row in rows.tolist():
        with contextlib.suppress(decode.Unreadable):  # `prepare` reports it.
            shapes.append(decode.header_shape(decode.opened(examples.read(row))))
    return shapes
