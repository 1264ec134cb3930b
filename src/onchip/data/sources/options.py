"""The settings that every reader is given."""

import dataclasses
from pathlib import Path

from onchip.data.labels import TaskName


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    task: TaskName | None = None
    """None leaves it to the data."""
    label: str | None = None
    """The column or array that holds the labels."""
    label_required: bool = True
    """If False, data that has no column `label` is read as if none had been named."""
    cache: Path | None = None
