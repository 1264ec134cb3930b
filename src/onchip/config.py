"""Checks the arguments of `train`, alone and against those of the run being resumed."""

import dataclasses
import numbers
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from onchip.core.errors import InputError
from onchip.core.validation import from_dict, require
from onchip.recipes import load
from onchip.recipes.resolve import Flags
from onchip.runs.folder import Record

IN_MEMORY = "(given in Python)"


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The arguments that may be Python objects, and those that only say how to read them."""

    data: Any
    val: Any
    model: Any
    classes: Any
    strict: bool
    cache: Path | Literal["off"] | None
    model_classes: Any = None

    @property
    def cache_folder(self) -> Path | None:
        return None if self.cache == "off" else self.cache


def cache(value: str | os.PathLike[str] | None) -> Path | Literal["off"] | None:
    if value is None:
        return None
    return "off" if value == "off" else Path(value).expanduser()


def flags(**given: Any) -> Flags:
    checked = from_dict(Flags, {key: _plain(value) for key, value in given.items()}, "train")
    if checked.max_steps is not None:
        require(checked.max_steps >= 1, "--max-steps", checked.max_steps, "at least 1")
    if isinstance(checked.val, float):
        require(0 < checked.val < 1, "--val", checked.val, "a path, or a fraction between 0 and 1")
    if checked.recipe is not None:
        load.load(checked.recipe)  # A misspelling should not cost a download first.
    return checked


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return IN_MEMORY


def recipe_file(recipe: str) -> dict[str, Any] | None:
    """A recipe file's values, for a resume to compare with. A built-in recipe has none."""
    return None if recipe in load.names() else load.table(recipe)


def resumed(given: Flags, record: Record) -> Flags:
    """The flags that the run started with. Any given now must agree with them."""
    stored = from_dict(Flags, record["arguments"], "run.json: arguments")
    if isinstance(given.val, str) and isinstance(stored.val, str):
        # Like DATA, it may lie elsewhere on this machine. The fingerprint covers its content.
        stored = dataclasses.replace(stored, val=given.val)
    known = dataclasses.replace(stored, recipe=record["recipe"], seed=record["settings"]["seed"])
    changes: list[str] = []
    for name, now in dataclasses.asdict(given).items():
        if now is None:
            continue
        before, flag = getattr(known, name), f"--{name.replace('_', '-')}"
        if name == "recipe" and record.get("recipe_file") and (values := recipe_file(now)):
            changes += [f"in {now}, {c}" for c in _differences(record["recipe_file"], values, "")]
        else:
            changes += _differences(before, now, flag)
    if changes:
        raise InputError(
            f"Cannot resume with other settings: {'; '.join(changes)}.",
            "Repeat the first command, or choose a new --out. "
            "To train a finished run further, give it as --model.",
        )
    return stored


def _differences(before: Any, now: Any, name: str) -> Iterator[str]:
    if before == now:
        return
    if isinstance(before, dict) and isinstance(now, dict):
        for key in before | now:
            yield from _differences(before.get(key), now.get(key), f"{name}.{key}".lstrip("."))
    elif isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        for position, pair in enumerate(zip(before, now, strict=True), start=1):
            yield from _differences(*pair, f"{name}[{position}]")
    else:
        was, has = ("not given" if value is None else value for value in (before, now))
        yield f"{name} was {was} and is now {has}"
