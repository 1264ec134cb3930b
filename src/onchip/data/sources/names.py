"""Names for numbered classes: from `--classes`, or from a list that comes with the data."""

import ast
import collections
import csv
import dataclasses
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onchip.core.text import first_few
from onchip.data.dataset import Dataset, sort_classes
from onchip.data.folder import Folder
from onchip.data.sources import layout, tree
from onchip.data.sources.layout import WNID
from onchip.data.sources.text import clean, read_text, rows_of
from onchip.runtime import notes
from onchip.runtime.classes import ImageClass
from onchip.runtime.errors import InputError

NUMBER = re.compile(r"[0-9]{1,9}(?:\.0)?")
KEY_FIRST = re.compile(rf"""["']?({NUMBER.pattern}|n[0-9]{{8}})["']?(?:\s*[:,;|=]\s*|\.?\s+)(.+)""")
KEY_LAST = re.compile(rf"""(.+)[:,;|=\t] ?["']?({NUMBER.pattern})["']?""")
HEADINGS = re.compile(r"(class|label|category)?[ _]?(name)?(e?s)?:?", re.IGNORECASE)
REMARK = re.compile(r"#( |$)|sep=|```")
PYTHON_LITERAL = re.compile(
    r"""(?:#.*\n|\s)*(?:[\w.]+ *(?::[^=\n]*)?= *)?(?=[\[{]|\(\s*["'])|\s*(?=(?:np\.)?array\()"""
)
YAML_NAMES = re.compile(r"^names *:", re.MULTILINE)
NAME_KEYS = ("id2label", "names", "classes", "labels", "class_names")
MAX_LITERAL_CHARACTERS = 5_000_000
HOW = "Give one name a line, in the order of the labels, or lines such as `0,cat`."


@dataclasses.dataclass(frozen=True)
class Names:
    """Either in the order of the labels, or by label."""

    source: str
    listed: tuple[str, ...] = ()
    keyed: dict[str, str] = dataclasses.field(default_factory=dict)
    is_guess: bool = False
    """Whether they may be about something else, so that classes without a name are no fault."""


def names_from(given: Any, encoding: str | None = None) -> Names:
    """From a file, a list of names, or a mapping from label to name or from name to label."""
    if isinstance(given, str | os.PathLike):
        if re.match(r"\s*[\[{].*[\]}]\s*$", str(given), re.DOTALL):
            return _from_python(str(given), "--classes")
        return read_names(tree.single(Path(given).expanduser()), 0, encoding)
    return _from_values(given.tolist() if hasattr(given, "tolist") else given, "`classes`")


def read_names(folder: Folder, index: int, encoding: str | None = None) -> Names:
    path, text = folder.path(index), read_text(folder, index, encoding)
    if path.lower().endswith(".json") or re.match(r'\s*[\[{]\s*"', text):
        try:
            return _from_values(json.loads(text), path)
        except (json.JSONDecodeError, RecursionError):
            return _from_python(text, path)
    if PYTHON_LITERAL.match(text) and not re.match(r"\s*\[[^]\n'\",]*] *[^\s,]", text):
        return _from_python(text, path)
    if layout.suffix(path) in ("yaml", "yml") or YAML_NAMES.search(text):
        return _from_yaml(text, path)
    if len(text.strip().split("\n")) == 1:  # All names in one row.
        return _from_values([name for _, cells in rows_of(text, path) for name in cells], path)
    if layout.suffix(path) in ("csv", "tsv") and (names := _from_columns(text, path)):
        return names
    lines = [clean(line).rstrip(",;\t| ") for line in text.split("\n")]
    return _from_lines([line for line in lines if line and not REMARK.match(line)], path)


def _from_yaml(text: str, path: str) -> Names:
    import yaml

    try:
        found = yaml.load(text, yaml.BaseLoader)  # It makes only text, so `no` stays a name.
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid YAML: {' '.join(str(error).split())}.", HOW
        ) from None
    values = found.get("names") if isinstance(found, dict) else None
    items = values.values() if isinstance(values, dict) else values
    if not (items and all(isinstance(name, str) for name in items)):
        raise InputError(f"{path} has no list called `names`.", HOW)
    return _from_values(values, path)


def _from_python(text: str, path: str) -> Names:
    """From a list or dict as Python prints it. It is parsed, and never run."""
    start = found.end() if (found := PYTHON_LITERAL.match(text)) else 0
    try:
        parsed = ast.parse(text[start:MAX_LITERAL_CHARACTERS].strip().rstrip(";"), mode="eval")
        # Python joins `'cat' 'dog'`, which is how NumPy prints an array, into one name.
        if re.search(r"""[^\s,:\[({\\'"]['"]\s+['"]""", text):
            raise ValueError("commas are missing between the names")
        values = ast.literal_eval(parsed)
        if isinstance(parsed.body, ast.Dict) and len(values) < len(parsed.body.keys):
            raise ValueError("a key is repeated")
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError) as error:
        line = text.count("\n", 0, start) + (getattr(error, "lineno", None) or 1)
        reason = getattr(error, "msg", None) or str(error).partition(" on line")[0]
        raise InputError(
            f"{path} is not a valid JSON or Python list or dict, from line {line} on: {reason}.",
            HOW,
        ) from None
    if isinstance(values, set):
        raise InputError(f"{path} holds a set, which has no order.", HOW)
    return _from_values(values, path)


def _from_columns(text: str, path: str) -> Names | None:
    """From a table that has more columns than the number and the name."""
    rows = [cells for _, cells in rows_of(text, path) if len(cells) > 1]
    header = next((cells for cells in rows if len(cells) > 2), [])
    if not header or any(map(NUMBER.fullmatch, header)):
        return None
    body = [cells + [""] * len(header) for cells in rows[rows.index(header) + 1 :]]
    columns = dict(zip(header, zip(*body, strict=False), strict=False))
    numbers = [cells for cells in columns.values() if all(map(NUMBER.fullmatch, cells))]
    texts = [h for h, cells in columns.items() if all(cells) and cells not in numbers]
    if not (numbers and texts):
        raise InputError(f"{path} needs a column of numbers and a column of names.", HOW)
    heading = next((heading for heading in texts if HEADINGS.fullmatch(heading)), texts[0])
    return _keyed(list(zip(numbers[0], columns[heading], strict=True)), path)


def _from_lines(lines: list[str], path: str) -> Names:
    for pattern, step in ((KEY_FIRST, 1), (KEY_LAST, -1)):
        found = [pattern.fullmatch(line) for line in lines]
        start = next((n for n, match in enumerate(found) if match), len(found))
        pairs = [match.groups()[::step] for match in found if match]
        if not _are_keys([key for key, _ in pairs]):
            continue
        if all(found[start:]):  # What lies above the first pair is a title or a header.
            return _keyed([(key, _unquoted(name.strip())) for key, name in pairs], path)
        if pattern is KEY_FIRST and len(pairs) > len(lines) / 2:
            odd = lines[found.index(None, start)]
            raise InputError(f"{path} has a line without a number and a name: {odd!r}.", HOW)
    if len(lines) > 2 and all(map(NUMBER.fullmatch, lines[1:])) and not lines[0].isdigit():
        raise InputError(f"{path} has numbers but no names.", HOW)
    return _from_values([_unquoted(line) for line in lines], path)


def _are_keys(keys: Sequence[str]) -> bool:
    """Names such as `5 euro` and `10 euro` only start with a number."""
    numbers = [float(key) for key in keys if NUMBER.fullmatch(key)]
    return len(keys) > 1 and (not numbers or (min(numbers) <= 1 and max(numbers) <= len(keys)))


def _unquoted(name: str) -> str:
    if len(name) > 2 and name[0] == name[-1] and name[0] in "\"'" and len(name) < 10_000:
        cells = next(csv.reader([name], quotechar=name[0]))
        return clean(cells[0]) if len(cells) == 1 else name
    return name


def _from_values(values: Any, source: str) -> Names:
    if isinstance(values, Mapping):
        inner = (values.get(key) for key in NAME_KEYS)
        values = next((found for found in inner if isinstance(found, list | dict)), values)
    if isinstance(values, list | tuple) and values and all(map(_is_numbered_pair, values)):
        return _keyed([(str(number), name) for number, name in values], source)
    if isinstance(values, Mapping) and values:
        if all(type(value) is int for value in values.values()):
            values = {number: name for name, number in values.items()}
        # Keras's imagenet_class_index.json gives each number an id and a name.
        names = [" ".join(map(str, v)) if isinstance(v, list) else v for v in values.values()]
        if all(isinstance(name, str) and name.strip() for name in names):
            return _keyed(list(zip(map(str, values), names, strict=True)), source)
    is_list = isinstance(values, list | tuple | range) and len(values) > 0
    if is_list and all(isinstance(name, str | int) and str(name).strip() for name in values):
        return Names(source, listed=tuple(map(str, values)))
    raise InputError(f"{source} holds no list of class names.", HOW)


def _is_numbered_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and list(map(type, value)) == [int, str]


def _keyed(pairs: Sequence[tuple[str, str]], source: str) -> Names:
    keyed: dict[str, str] = {}
    for key, name in pairs:
        if keyed.setdefault(_plain(key), name) != name:
            raise InputError(f"{source} gives the label {key} two names.", HOW)
    return Names(source, keyed=keyed)


def _plain(id: str) -> str:
    return str(int(float(id))) if NUMBER.fullmatch(id) else id


def short(title: str) -> str:
    """The first of an ImageNet class's synonyms."""
    return title.partition(",")[0].replace("_", " ")


def titled(id: str, name: str) -> ImageClass:
    """A name that starts with an ImageNet id makes that the id, which pretrained models know."""
    if found := WNID.match(name):
        return ImageClass.of(found[0], short(name[found.end() :].strip(" \t,:;_")))
    return ImageClass.of(id, short(name) if WNID.fullmatch(id) else name)


def apply_names(dataset: Dataset, names: Names) -> Dataset:
    """`dataset` with names for its numbered classes."""
    ids = [_plain(c.id) for c in dataset.classes]
    table = names.keyed or _numbered(names, ids)
    given = {ImageClass.of(name).id for name in table.values()}
    if all(c.id in given for c in dataset.classes) and not all(map(NUMBER.fullmatch, ids)):
        return dataset  # The classes have these names already.
    if lacking := [id for id in ids if id not in table]:
        if names.is_guess:
            return dataset
        raise InputError(
            f"{names.source} has {len(table):,} names, but none for these classes of "
            f"{dataset.source}: {first_few(lacking)}.",
            HOW if NUMBER.fullmatch(lacking[0]) else "--classes is for classes that are numbers.",
        )
    classes = [titled(c.id, table[id]) for c, id in zip(dataset.classes, ids, strict=True)]
    uses = collections.Counter(c.name for c in classes if not WNID.fullmatch(c.id))
    if twice := [name for name, count in uses.items() if count > 1]:
        notes.warn(f"{names.source} gives several classes the same name: {first_few(twice)}.")
    return sort_classes(dataclasses.replace(dataset, classes=tuple(classes)))


def _numbered(names: Names, ids: list[str]) -> dict[str, str]:
    """Names count from 0, or from 1 if the labels do and would otherwise run past them."""
    numbers = [int(id) for id in ids if NUMBER.fullmatch(id)]
    listed = names.listed[1:] if HEADINGS.fullmatch(names.listed[0]) else names.listed
    low, high = min(numbers, default=0), max(numbers, default=0)
    first = int(low >= 1 and high == len(listed))
    if first:
        notes.note(f"The labels count from 1, so 1 is the first name in {names.source}.")
    elif numbers and len(listed) > high + 1 and len(numbers) > 1:
        notes.warn(
            f"{names.source} has {len(listed):,} names, but the labels end at {high}. "
            f"Label {low} is read as {listed[low]!r}."
        )
    return {str(number): name for number, name in enumerate(listed, first)}
