"""Recognise what DATA is, and index it. Each format's reader yields `Rows` for `resolve`."""

import collections
import dataclasses
import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onchip.core.text import first_few
from onchip.data.dataset import Dataset
from onchip.data.sources import arrays, builtin, names, recognise
from onchip.data.sources.resolve import resolve
from onchip.data.sources.rows import ReadOptions
from onchip.data.sources.values import with_task
from onchip.runtime import notes
from onchip.runtime.classes import ImageClass
from onchip.runtime.errors import InputError, suggest
from onchip.runtime.labels import TASKS
from onchip.storage.bucket import is_address
from onchip.storage.remote import local_copy

NO_LABELS = "none"
"""The value of --label that ignores the labels in the data."""


def open_data(
    data: Any,
    *,
    classes: Any = None,
    task: str | None = None,
    label: str | None = None,
    label_required: bool = True,
    labels_optional: bool = False,
    encoding: str | None = None,
    cache: Path | None = None,
) -> Dataset:
    """Index a data set, without decoding its images.

    Args:
        data: A built-in name, a path, a list of image paths, or NumPy arrays.
        classes: Names for numbered classes: a file, a list, or a mapping from label to name.
        task: "single", "multi" or "number". By default it is inferred from the labels.
            "anomaly" reads as "single", for `anomalies.for_task` to finish.
        label: The column that holds the labels, `folder[:N]`, `filename[:N]` or `none`.
        label_required: If False, `label` is only preferred, as suits a trained model's column.
        labels_optional: If True, images without a label stay in their split. If the labels are
            in doubt or do not suit `task`, a note says why and no image has one.
        encoding: That of tables and lists, if they are not Unicode.
        cache: Where downloads and unpacked archives go, if not to the usual place.

    Returns:
        The data set.
    """
    if task is not None and task not in TASKS:
        raise InputError(f"--task cannot be {task!r}.", suggest(str(task), TASKS))
    options = ReadOptions(
        task="single" if task == "anomaly" else task,
        label=None if label == NO_LABELS else label,
        labels_ignored=label == NO_LABELS,
        label_required=label_required,
        labels_optional=labels_optional,
        encoding=_checked(encoding),
        cache=cache,
    )
    given = None if classes is None else names.names_from(classes, encoding)
    dataset = _opened(data, options)
    if given and not dataset.label_space.has_classes:
        notes.note("--classes has no effect, because the label is a number.")
    if not (dataset.classes and dataset.label_space.has_classes):
        return dataset
    dataset = names.apply_names(dataset, given) if given else dataset
    _warn_of_similar_names(dataset.classes)
    line = f"Classes: {first_few([c.name for c in dataset.classes], 10)}."
    return dataclasses.replace(dataset, reading=(*dataset.reading, line))


def open_unlabelled(
    data: Any, *, encoding: str | None = None, cache: Path | None = None
) -> Dataset:
    """Index all images of `data`, ignoring its labels and its layout.

    Args:
        data: As for `open_data`.
        encoding: That of a table, if it is not Unicode.
        cache: Where downloads and unpacked archives go, if not to the usual place.

    Returns:
        A data set without classes, whose only split is "train". Of a table or a packed format,
        that is its first split.
    """
    options = ReadOptions(labels_ignored=True, encoding=_checked(encoding), cache=cache)
    dataset = _opened(data, options)
    examples = next(iter(dataset.splits.values()))
    labels = dataset.label_space.missing(len(examples))
    splits = {"train": dataclasses.replace(examples, labels=labels)}
    return Dataset(source=dataset.source, format=dataset.format, classes=(), splits=splits)


def _checked(encoding: str | None) -> str | None:
    try:
        "".encode("utf-8" if encoding is None else encoding)
    except (LookupError, TypeError, ValueError):
        raise InputError(
            f"--encoding cannot be {encoding!r}.", "Give a name such as cp1252, cp1251 or cp932."
        ) from None
    return encoding


def _warn_of_similar_names(classes: Sequence[ImageClass]) -> None:
    spellings = collections.defaultdict(set)
    for c in classes:
        plain = " ".join(unicodedata.normalize("NFKC", c.id).casefold().split())
        spellings[plain.rstrip(".")].add(c.id)
    if similar := [" and ".join(map(repr, sorted(s))) for s in spellings.values() if len(s) > 1]:
        notes.warn(
            "These classes differ only in case, spacing or a final full stop, and stay apart: "
            f"{first_few(similar)}."
        )


def _opened(data: Any, options: ReadOptions) -> Dataset:
    cache = options.cache
    if isinstance(data, list | tuple) and data and _are_paths(data):
        if len(data) > 1:
            rows = recognise.read_paths([_local(path, cache) for path in data], cache)
            return resolve(rows, dataclasses.replace(options, labels_ignored=True))
        data = data[0]
    if not isinstance(data, str | os.PathLike):
        return resolve(arrays.from_python(data, options.task), options)
    path = _local(data, cache)
    if isinstance(data, str) and data in builtin.KNOWN:
        if path.exists():
            notes.note(f"{data} means the built-in data set. For your own, write ./{data}")
        options.refuse_label(data)
        plain = ReadOptions(cache=cache)
        dataset = builtin.open_builtin(data, cache, lambda place: _opened(place, plain))
        return with_task(dataset, options.task or dataset.task)
    if not data or not path.exists():
        raise InputError(f"{data or 'DATA'} does not exist.", _nearest(path))
    dataset = resolve(recognise.read_path(path, options), options)
    return dataclasses.replace(dataset, source=str(data)) if is_address(data) else dataset


def _local(name: Any, cache: Path | None) -> Path:
    return local_copy(name, cache) if is_address(name) else Path(name).expanduser()


def _are_paths(items: Any) -> bool:
    return all(isinstance(item, str | os.PathLike) for item in items)


def _nearest(path: Path) -> str:
    if len(path.parts) > 1 or path.suffix:
        return "Check the path."
    return f"Give a path or a built-in name. {suggest(path.name, builtin.KNOWN)}"
