"""How a run read its data, which the commands that are given that run repeat by default."""

import dataclasses
from collections.abc import Sequence

from onchip.data.dataset import Dataset
from onchip.data.fixes import Fixes
from onchip.data.sources import NO_LABELS
from onchip.runs.folder import RunFolder
from onchip.runtime.classes import ImageClass


@dataclasses.dataclass(frozen=True)
class Remembered:
    """The run's flags of these names, where they were given."""

    label: str | None = None
    encoding: str | None = None
    bands: str | None = None
    group_by: str | None = None
    fixes: Fixes | None = None
    classes: tuple[ImageClass, ...] = ()
    """The model's, if --classes named them."""

    @classmethod
    def of(cls, run: RunFolder | None, classes: Sequence[ImageClass]) -> "Remembered":
        """Read a `run` whose model has these `classes`. Without a run, nothing is remembered."""
        if run is None:
            return cls()
        record = run.record()
        given = record["arguments"]
        flags = {name: given.get(name) for name in ("label", "encoding", "bands", "group_by")}
        if flags["label"] == NO_LABELS:  # Other data's labels count. The fixes still label its own.
            flags["label"] = None
        named = tuple(classes if given.get("classes") else ())
        return cls(**flags, fixes=record["fixes"], classes=named)

    def name_classes(self, dataset: Dataset) -> Dataset:
        """`dataset` with the remembered names for its classes, unless it has names of its own."""
        if not self.classes or any(c.name != c.id for c in dataset.classes):
            return dataset
        named = {c.id: c for c in self.classes}
        return dataclasses.replace(
            dataset, classes=tuple(named.get(c.id, c) for c in dataset.classes)
        )
