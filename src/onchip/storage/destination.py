"""Checks a file that a command will write, before the work and not after it."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from onchip.core.errors import InputError
from onchip.storage.bucket import is_address


def destination(
    name: str | os.PathLike[str], inputs: Iterable[Any], folders: Iterable[Any] = ()
) -> Path:
    """It may be none of the `inputs`, nor a file that one of the `folders` already holds."""
    path = Path(name).expanduser()
    if is_address(name):
        raise InputError(f"Cannot write to {name}.", "Give a file on this machine, then copy it.")
    if path.is_dir():
        raise InputError(f"{path} is a folder.", "Give the name of a file to write.")
    if path.exists() and (
        any(one.samefile(path) for one in _paths(inputs))
        or any(path.resolve().is_relative_to(one.resolve()) for one in _paths(folders))
    ):
        raise InputError(f"{path} is among the inputs, and would be lost.", "Choose another name.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}.", "Choose another place."
        ) from None
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write in {path.parent}.", "Choose another place.")
    return path


def _paths(names: Iterable[Any]) -> list[Path]:
    paths = (Path(name).expanduser() for name in names if isinstance(name, str | os.PathLike))
    return [path for path in paths if path.exists()]
