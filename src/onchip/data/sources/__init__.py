"""Recognise what DATA is, and index it. Each format has a module of its own."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

from onchip.core import notes
from onchip.core.errors import InputError, suggest
from onchip.data.dataset import Dataset
from onchip.data.sources import arrays, builtin, names, recognise
from onchip.storage.bucket import is_address
from onchip.storage.remote import local_copy


def open_data(data: Any, *, classes: Any = None, cache: Path | None = None) -> Dataset:
    """Index a built-in name, a path, a list of image paths or NumPy arrays.

    `classes` names numbered classes: a file, a list, or a mapping from label to name.
    `cache` is where downloads and unpacked archives go, if not to the usual place.
    """
    given = None if classes is None else names.names_from(classes)
    dataset = _opened(data, cache)
    return names.named(dataset, given) if given and dataset.classes else dataset


def _opened(data: Any, cache: Path | None) -> Dataset:
    if isinstance(data, list | tuple) and data and _are_paths(data):
        if len(data) > 1:
            return recognise.open_images([_local(path, cache) for path in data], cache)
        data = data[0]
    if not isinstance(data, str | os.PathLike):
        return builtin.recognised(arrays.from_python(data))
    path, open_path = _local(data, cache), functools.partial(recognise.open_path, cache=cache)
    if isinstance(data, str) and data in builtin.KNOWN:
        if path.exists():
            notes.note(f"{data} means the built-in data set. For your own, write ./{data}")
        return builtin.open_builtin(data, cache, open_path)
    if not data or not path.exists():
        raise InputError(f"{data or 'DATA'} does not exist.", _nearest(path))
    dataset = open_path(path)
    return dataclasses.replace(dataset, source=str(data)) if is_address(data) else dataset


def _local(name: Any, cache: Path | None) -> Path:
    return local_copy(name, cache) if is_address(name) else Path(name).expanduser()


def _are_paths(items: Any) -> bool:
    return all(isinstance(item, str | os.PathLike) for item in items)


def _nearest(path: Path) -> str:
    if len(path.parts) > 1 or path.suffix:
        return "Check the path."
    return f"Give a path or a built-in name. {suggest(path.name, builtin.KNOWN)}"
