"""Find a recipe by name or path, and read it."""

import datetime
import io
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from onchip.core.errors import InputError, suggest
from onchip.core.validation import convert, from_dict
from onchip.recipes.recipe import Recipe

FOLDER = Path(__file__).parent
MAX_BYTES = 1 << 20
MAX_DEPTH = 16

_SLIPS = {
    "^```": "Leave out the lines of backticks around the recipe.",
    "\u00a0": "Replace its no-break spaces with plain ones.",
    "[\u2018\u2019\u201c-\u201e]": 'Use straight quotes: "like this".',
    r'"[^"]*\\': "Put a path with backslashes in single quotes.",
    r"= *(True|False)\b": "Write true and false in lower case.",
    r"= *-?\d+,\d": "Write numbers with a decimal point and no commas: 0.5, 10000.",
    r"= *-?\.\d": "Put a digit before the point: 0.5.",
}


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def load(recipe: str) -> Recipe:
    return from_dict(Recipe, table(recipe), f"Recipe {recipe}")


def table(recipe: str) -> dict[str, Any]:
    text = read(recipe)
    try:
        values = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{recipe} is not valid TOML: {error}.", _toml_fix(text, error)) from None
    if not values:
        raise InputError(f"{recipe} is empty.", "Start from a recipe that `onchip recipe` prints.")
    if isinstance(values.get("phase"), dict):
        values["phase"] = [values["phase"]]  # One phase, under [phase] in place of [[phase]].
    for key, value in values.items():
        _check_storable(value, f"Recipe {recipe}: {key}", 1)
    return values


def _toml_fix(text: str, error: Exception) -> str:
    at = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(at[1]) - 1].strip(" \t") if at else ""
    hints = (hint for pattern, hint in _SLIPS.items() if re.search(pattern, line))
    return f"Correct that line: {line[:200]}\n{next(hints, '')}".strip() if line else "Correct it."


def _check_storable(value: Any, where: str, depth: int) -> None:
    """TOML has values that run.json has not, and a model's options are stored as they come."""
    if depth > MAX_DEPTH:
        raise InputError(f"{where} is nested more than {MAX_DEPTH} deep.", "Flatten it.")
    if isinstance(value, dict):
        for key, item in value.items():
            _check_storable(item, f"{where}.{key}", depth + 1)
    elif isinstance(value, list):
        for position, item in enumerate(value, start=1):
            _check_storable(item, f"{where} entry {position}", depth + 1)
    elif isinstance(value, datetime.date | datetime.time):
        raise InputError(f"{where} cannot be a date or a time.", "Put it in quotes.")
    elif not isinstance(value, str | bool):
        convert(float, value, where)  # Refuses nan, inf and huge numbers.


def read(recipe: str) -> str:
    """The text of a built-in recipe or of a file."""
    # Path's own methods raise on an overlong name, and on a ~ that names no user.
    path = FOLDER / f"{recipe}.toml" if recipe in names() else Path(os.path.expanduser(recipe))  # noqa: PTH111
    if not os.path.isfile(path):  # noqa: PTH113
        raise InputError(f"There is no recipe or file {recipe!r}.", suggest(path.stem, names()))
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {recipe}: {error.strerror}.", "Make it readable.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{recipe} is over 1 MiB, too large for a recipe.", "Give a TOML file.")
    # PowerShell's `>` writes UTF-16, and Notepad may add a byte order mark.
    encoding = "utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        return io.TextIOWrapper(io.BytesIO(raw), encoding).read()
    except UnicodeError:
        raise InputError(f"{recipe} is not UTF-8 text.", "Save it as UTF-8.") from None
