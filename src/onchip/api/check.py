"""`onchip.check`."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, cast

from onchip.core.files import cache_root
from onchip.data import anomalies, audit
from onchip.data.decoding import choose_decoding
from onchip.data.sources import open_data
from onchip.results import CheckResult
from onchip.runtime.decode import ANY_MODEL
from onchip.runtime.errors import InputError


def check(
    data: Any,
    *,
    classes: Any = None,
    task: str | None = None,
    label: str | None = None,
    encoding: str | None = None,
    bands: str | Sequence[int] | None = None,
    group_by: str | None = None,
    strict: bool = False,
    cache: str | os.PathLike[str] | None = None,
) -> CheckResult:
    """Read every image of a data set, and report how it was read, its counts and its problems.

    Args:
        data: A path, a built-in name, or arrays, as for `train`.
        classes: Names for numbered classes: a file, a list, or a mapping from label to name.
        task: "single", "multi", "number" or "anomaly". By default it is inferred from the labels.
        label: The column that holds the labels, or `folder[:N]` or `filename[:N]`.
        encoding: As for `train`, like `bands` and `group_by`.
        strict: Raise `InputError` if there is a problem.
        cache: Where downloads and unpacked archives are kept.

    Returns:
        What `onchip check --json` prints. Its `counts` include unreadable files.
    """
    dataset = open_data(
        data, classes=classes, task=task, label=label, encoding=encoding, cache=cache_root(cache)
    )
    dataset, _ = anomalies.resolved(dataset, task)
    preprocess, decoding = choose_decoding(
        dataset, dataclasses.replace(ANY_MODEL, decoding=1), bands
    )
    space, counts = dataset.label_space, audit.counts(dataset)
    problems, repeats, groups = audit.audit(dataset, preprocess, group_by)
    unlabelled = {s: len(images) for s, images in dataset.splits.items() if s not in counts}
    result: dict[str, Any] = {
        "source": dataset.source,
        "data_format": dataset.format,
        "task": dataset.task,
        "reading": [*dataset.reading, *decoding, *([f"Groups: {groups}"] if groups else [])],
        "images": {split: len(examples) for split, examples in dataset.splits.items()},
        "classes": space.names,
        "counts": {
            s: dict(zip(space.names, row.tolist(), strict=True)) for s, row in counts.items()
        },
        "unlabelled": unlabelled | {s: len(images) for s, images in dataset.unlabelled.items()},
        "repeats": repeats,
        "problems": [dataclasses.asdict(problem) for problem in problems],
    }
    for split in counts:
        for key, value in space.summary(dataset.splits[split].labels).items():
            result.setdefault(key, {})[split] = value
    if strict and problems:
        raise InputError(f"{dataset.source} has problems, and --strict allows none.", result=result)
    return cast(CheckResult, result)
