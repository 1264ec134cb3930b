"""`onchip.check`."""

import dataclasses
import os
from typing import Any

from onchip.core.errors import InputError
from onchip.core.files import cache_root
from onchip.data import audit
from onchip.data.sources import open_data


def check(
    data: Any,
    *,
    classes: Any = None,
    strict: bool = False,
    cache: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Read every image of `data`, and report its classes, their counts and its problems.

    `counts` are as found, so they include unreadable files. With `strict`, a problem is an error.
    """
    dataset = open_data(data, classes=classes, cache=cache_root(cache))
    names, counts = audit.class_names(dataset), audit.counts(dataset)
    problems, repeats = audit.problems(dataset)
    result = {
        "source": dataset.source,
        "data_format": dataset.format,
        "classes": names,
        "counts": {s: dict(zip(names, row.tolist(), strict=True)) for s, row in counts.items()},
        "unlabelled": {s: len(images) for s, images in dataset.splits.items() if s not in counts},
        "repeats": repeats,
        "problems": [dataclasses.asdict(problem) for problem in problems],
    }
    if strict and problems:
        raise InputError(f"{dataset.source} has problems, and --strict allows none.", result=result)
    return result
