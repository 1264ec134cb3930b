"""Reads data with one label an image as good images and anomalies, and finds their masks."""

import dataclasses
import functools
import re
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import numpy as np
from PIL import Image

from onchip.core.text import first_few
from onchip.data.dataset import Dataset
from onchip.data.examples import Files
from onchip.data.sources.folders import GOOD
from onchip.runtime import decode, notes
from onchip.runtime.classes import ImageClass
from onchip.runtime.errors import InputError
from onchip.runtime.label_space import ANOMALY
from onchip.runtime.preprocess import Preprocess

UNNAMED = ImageClass.of("good")
MASK_ENDING = re.compile(r"[ _.-](mask|gt|label|seg)$", re.IGNORECASE)


def resolved(
    dataset: Dataset,
    task: str | None,
    fix: Callable[[Dataset], tuple[Dataset, Any]] = lambda dataset: (dataset, None),
) -> tuple[Dataset, Any]:
    """Apply fixes, and read the data as good images and anomalies if it is for that task.

    Args:
        dataset: As it was opened.
        task: The value of --task.
        fix: Applies the fixes, which name the data's own classes, and returns their record too.

    Returns:
        The data, and that record.
    """
    good = _good_class(dataset, task)
    dataset, record = fix(_all_good(dataset) if good and not dataset.labelled else dataset)
    if task != "anomaly":  # The fixes may have given a second class, or the only one.
        good = _good_class(dataset, task)
    return for_task(dataset, good) if good else dataset, record


def _good_class(dataset: Dataset, task: str | None) -> ImageClass | None:
    """The class of the good images, or None if the data is not for finding anomalies.

    Args:
        dataset: The data, with one label an image or none.
        task: The value of --task. Without one, training images of a single class decide.
    """
    if task not in (None, "anomaly") or dataset.task != "single":
        return None
    train = dataset.splits.get("train") or next(iter(dataset.splits.values()))
    present = [dataset.classes[i] for i in np.flatnonzero(dataset.label_space.counts(train.labels))]
    if len(present) == 1 and present[0].id != ANOMALY.id:
        return present[0]
    if task is None:
        return None
    if not present:
        return UNNAMED
    if named := [c for c in present if c.name.casefold() in GOOD]:
        return named[0]
    raise InputError(
        f"It is not clear which images of {dataset.source} are good: its training images are of "
        f"{first_few([c.name for c in present])}.",
        "Call that class `good`, or put only good images in train/ and the others in test/.",
    )


def _all_good(dataset: Dataset) -> Dataset:
    """Unlabelled `dataset`, with its training images in the class `UNNAMED`."""
    name, train = next(iter(dataset.splits.items()))
    splits = dataset.splits | {
        name: dataclasses.replace(train, labels=np.zeros(len(train), np.int32))
    }
    return dataclasses.replace(dataset, classes=(UNNAMED,), splits=splits)


def for_task(dataset: Dataset, good: ImageClass) -> Dataset:
    """`dataset` with the classes `good` and `ANOMALY`.

    If it has no good class, its classes stay, since they may not be defects at all.
    """
    is_good = [
        c.id == good.id or c.name.casefold() in {good.name.casefold(), *GOOD}
        for c in dataset.classes
    ]
    if not any(is_good):
        return dataclasses.replace(dataset, task="anomaly")
    others = [c.name for c, is_one in zip(dataset.classes, is_good, strict=True) if not is_one]
    line = (
        f"Task: anomalies. {good.name!r} is good"
        + f"; {first_few(others)} {'is' if len(others) == 1 else 'are'} not" * bool(others)
    )
    dataset = dataset.with_classes([good, ANOMALY], np.where(is_good, 0, 1).astype(np.int32))
    return dataclasses.replace(dataset, task="anomaly", reading=(*dataset.reading, f"{line}."))


@dataclasses.dataclass(frozen=True)
class Masks:
    """The masks among a data set's files. One belongs to the image of its name and folder."""

    files: Files

    @functools.cached_property
    def _rows(self) -> dict[str, list[tuple[str, int]]]:
        found: dict[str, list[tuple[str, int]]] = {}
        for row in range(len(self.files)):
            path = PurePath(self.files.path(row))
            found.setdefault(MASK_ENDING.sub("", path.stem), []).append((path.parent.name, row))
        return found

    def of(self, image: str, preprocess: Preprocess) -> np.ndarray | None:
        """The mask of the file `image`, fitted like it by `preprocess`, or None if it has none."""
        path = PurePath(image)
        named = self._rows.get(path.stem, [])
        rows = [row for folder, row in named if folder == path.parent.name or len(named) == 1]
        if not rows:
            return None
        grey = dataclasses.replace(
            preprocess,
            channels=1,
            mean=(0.0,),
            std=(1.0,),
            bands=None,
            value_range=None,
            background=0,
        )
        try:
            picture = decode.picture_of(self.files.read(rows[0]), grey)
        except decode.Unreadable as why:
            notes.warn(f"Left out the mask {self.files.path(rows[0])}: {why}.")
            return None
        values = np.asarray(picture.image.convert("L"))  # A defect may be 1, or 255.
        marked = Image.fromarray(np.uint8(255) * (values > values.max() / 2))
        return picture._replace(image=marked).fit(grey)[..., 0] > 127
