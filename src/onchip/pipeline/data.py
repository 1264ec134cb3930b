"""Opens the data of a run, as the runs that it builds on read and corrected theirs."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from onchip.config import TrainConfig
from onchip.core.files import cache_root
from onchip.data import anomalies
from onchip.data.dataset import Dataset
from onchip.data.fixes import apply_fixes
from onchip.data.merging import merged
from onchip.data.remembered import Remembered
from onchip.data.signatures import can_group_by
from onchip.data.sources import open_data
from onchip.models.loading import LoadedModel
from onchip.runs.record import RunRecord


class Opened(NamedTuple):
    dataset: Dataset
    config: TrainConfig
    """With the flags that it inherited, so that the new run remembers them too."""
    fixes: dict[str, Any] | None
    """`fixes` of the run's record."""


def open_for_run(
    config: TrainConfig, models: Sequence[LoadedModel], earlier: RunRecord | None
) -> Opened:
    """Open DATA and apply its fixes.

    Args:
        config: The user's settings.
        models: The run that is continued and the teacher, whichever there are.
        earlier: The record of the run being resumed, which has inherited its flags already.

    Returns:
        The data, the settings and the fixes.
    """
    runs = [Remembered.of(model.run, model.model.card.classes) for model in models]
    required = config.label is not None and not earlier
    for run in () if earlier else runs:
        flags = {n: getattr(config, n) or getattr(run, n) for n in ("label", "encoding", "bands")}
        config = dataclasses.replace(config, **flags)
    sources = config.data, *config.more_data
    dataset = merged([open_split(data, config, label_required=required) for data in sources])
    if earlier and earlier["arguments"].get("classes") and config.classes is None:
        pairs = zip(dataset.classes, earlier["classes"], strict=False)
        named = tuple(dataclasses.replace(c, name=name) for c, name in pairs)
        dataset = Remembered(classes=named).name_classes(dataset)
    for run in () if earlier else runs:
        if config.group_by is None and can_group_by(dataset, run.group_by):
            config = dataclasses.replace(config, group_by=run.group_by)
        if (renamed := run.name_classes(dataset)).classes != dataset.classes:
            names = {c.id: c.name for c in renamed.classes}
            dataset, config = renamed, dataclasses.replace(config, classes=names)
    inherits = not earlier or (earlier["fixes"] or {}).get("inherited")
    inherited = [run.fixes for run in runs if run.fixes and inherits]
    kept = earlier["classes"] if earlier else [c.name for m in models for c in m.model.card.classes]
    task = (
        earlier["task"]
        if earlier
        else config.task or ("single" if any(m.run for m in models) else None)
    )
    dataset, fixes = anomalies.resolved(
        dataset,
        task,
        lambda data: apply_fixes(data, config.fixes, inherited, config.encoding, kept),
    )
    return Opened(dataset, config, fixes)


def open_split(
    data: Any, config: TrainConfig, task: str | None = None, label_required: bool = False
) -> Dataset:
    """Open DATA or --val, without fixes.

    Args:
        data: As the user gave it.
        config: The flags that say how to read it.
        task: The task, if `config` names none.
        label_required: Whether to refuse data that lacks the column of --label.

    Returns:
        The data set.
    """
    if isinstance(data, Dataset):
        return data
    return open_data(
        data,
        classes=config.classes,
        task=config.task or task,
        label=config.label,
        label_required=label_required,
        encoding=config.encoding,
        cache=cache_root(config.cache),
    )
