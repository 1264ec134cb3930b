"""Turns labels as they are written into classes, sets of classes or numbers.

Readers collect one value for each image. The rules here are the same for every format.
"""

import ast
import collections
import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onchip.core.text import first_few
from onchip.data.dataset import Dataset, Problem, sort_classes
from onchip.data.sources.layout import word_set, words
from onchip.data.sources.numbers import (
    ANY_NUMBER,
    NUMBER,
    NUMBER_WITH_UNIT,
    STYLES,
    decimal_marks,
    parsed,
)
from onchip.data.sources.rows import NO_LABEL, Value, objects
from onchip.runtime import notes
from onchip.runtime.classes import ImageClass
from onchip.runtime.errors import InputError
from onchip.runtime.label_space import MAX_NUMBER, LabelSpace
from onchip.runtime.labels import UNLABELLED, TaskName, has_label

# What scripts and spreadsheets write for a missing number.
MISSING = re.compile(r"[+-]?(nan|inf)|<?na>?|n/a|null|none|[-?.]|#[\w/]+[!?]?", re.IGNORECASE)
# These mean a missing value among text too. `NA` and `None` may be classes.
SPREADSHEET_ERROR = re.compile(r"#(N/[ABD]|NV|\u041d/\u0414|[^\s#a-z]+[!?])|Err:5\d\d|NaN|<NA>")
BLANK = ("", NO_LABEL, (), "[]")
SEPARATORS = {";": "`;`", "|": "`|`", ",": "commas", " ": "spaces"}
PLURAL_HEADING = re.compile(r"(labels|tags|classes|categories|genres|attributes)$", re.IGNORECASE)
CLASS_HEADING = re.compile(
    r"(?i:class|categor|species|breed|(^|[\W_]|label)(id|idx|code)$)|[a-z]I[dD]$"
)
QUANTITY_WORDS = word_set(
    "age years months days score rating price cost count weight mass height length area size "
    "volume amount percent percentage ratio angle distance depth temperature speed value damage "
    "ripeness yield bmi kg cm mm"
)
GENERIC_HEADING = re.compile(r"labels?|targets?|y|", re.IGNORECASE)
# A column with more different numbers than this may be a measurement.
FEW_VALUES = 20


class LabelColumn(NamedTuple):
    """The labels of a data set as they are written."""

    values: np.ndarray
    """A `Value` for each image, split after split."""
    where: Callable[[int], str]
    """Names the place of a value in messages, such as "line 3 of labels.csv"."""
    origin: str
    heading: str = ""
    all_classes: Sequence[str] = ()
    """Classes that exist even if no image has them."""
    are_classes: bool = False
    """Whether the format says that the values are classes, even if they are numbers."""
    verbatim: bool = False
    """Whether each value is the id of one class. `where` then says why an image has none."""
    is_pending: np.ndarray | None = None
    """A mask of the images that await their labels."""

    def place_of(self, value: Value) -> str:
        """Where `value` is first written, as the start of a sentence."""
        place = self.where(self.values.tolist().index(value))
        return (
            place[0].upper() + place[1:] if place.startswith(("line ", "row ", "the ")) else place
        )


def text_of(value: object) -> Value:
    """A value from JSON, a sheet or an array, as a table would hold it."""
    if isinstance(value, list | tuple):
        return tuple(text for item in value if (text := str(text_of(item))))
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if value is None or value != value:
        return ""
    return plain_number(repr(value)) if isinstance(value, float) else " ".join(str(value).split())


def plain_number(text: str) -> str:
    """`1.0` and `1.00e+00` as `1`. Other text, including `01` and the id `12e3`, is kept."""
    if re.search(r"\.|[eE][+-]", text) and NUMBER.fullmatch(text):
        number = float(text)
        return str(int(number)) if number.is_integer() and abs(number) < 2**53 else text
    return text


def with_labels(
    dataset: Dataset,
    column: LabelColumn,
    task: TaskName | None = None,
    *,
    keep_unlabelled: bool = False,
) -> Dataset:
    """Give the images their labels.

    Args:
        dataset: The images.
        column: Their labels.
        task: The task that was asked for, or None to infer it. Verbatim labels are of one class.
        keep_unlabelled: Whether images without a label stay among those that have one.

    Returns:
        `dataset` with its task and classes. Images that are left out are among its problems,
        or its unlabelled ones.
    """
    counts = collections.Counter(column.values)
    task, classes, table, blank, lines = _encoded(counts, column, task)
    position = {value: row for row, value in enumerate(counts)}
    codes = np.fromiter(map(position.__getitem__, column.values), np.intp, len(column.values))
    space = LabelSpace.of(task, () if blank.all() else map(ImageClass.of, classes))
    problems, splits, unlabelled, start = list(dataset.problems), {}, dict(dataset.unlabelled), 0
    left_out = dict(dataset.left_out)
    is_pending = np.zeros(len(codes), bool) if column.is_pending is None else column.is_pending
    for name, examples in dataset.splits.items():
        own = codes[start : start + len(examples)]
        labels = space.missing(len(own)) if blank[own].all() else table[own]
        examples = dataclasses.replace(examples, labels=labels)
        kept = has_label(labels) | blank[own].all() | keep_unlabelled
        if (pending := ~kept & is_pending[start : start + len(own)]).any():
            unlabelled[name] = examples.take(np.flatnonzero(pending))
        if len(lacking := np.flatnonzero(~kept & ~pending)):
            left_out[name] = examples.take(lacking)
        for row in lacking.tolist():
            value, message = column.values[start + row], column.where(start + row)
            if value or not column.verbatim:
                message += " has no label" + f", only {value}" * (value not in BLANK)
            problems.append(Problem(examples.path(row), "unlabelled", message))
        if kept.any():
            splits[name] = examples if kept.all() else examples.take(np.flatnonzero(kept))
        start += len(own)
    if not splits:
        raise InputError(f"No image has a label in {column.origin}.", "Give each image its label.")
    labelled = dataclasses.replace(
        dataset,
        task=task,
        classes=space.classes,
        splits=splits,
        unlabelled=unlabelled,
        left_out=left_out,
        problems=tuple(problems),
        reading=dataset.reading + lines,
    )
    return sort_classes(labelled)


def _encoded(
    counts: Mapping[Value, int], column: LabelColumn, task: TaskName | None
) -> tuple[TaskName, list[str], np.ndarray, np.ndarray, tuple[str, ...]]:
    """The task, the classes, each value's label, which values say nothing, and a line to print."""
    meanings: dict[Value, Value] = {v: "" if v in ("", NO_LABEL) else (str(v),) for v in counts}
    meanings, task = (meanings, "single") if column.verbatim else (_normalized(counts), task)
    blank = np.array([meaning == "" for meaning in meanings.values()])
    present: collections.Counter[Value] = collections.Counter()
    for value, meaning in meanings.items():
        if meaning != "":
            present[meaning] += counts[value]
    reason = "--task says so"
    if task is None and not column.are_classes:
        _refuse_damaged_numbers(present, column)
        if _are_formatted_numbers(_number_texts(meanings), column):
            task, reason = "number", "the labels have thousands separators or decimal commas"
    separator = _separator(present, task, column) if task in (None, "multi") else None
    task, reason = (task, reason) if task else _inferred_task(present, separator, column)
    if task == "number":
        line = f"Task: a number for each image, because {reason}."
        return task, [column.heading or "value"], _numbers(meanings, column), blank, (line,)
    if task == "multi":
        joined = f" Labels are joined by {SEPARATORS[separator]}." if separator else ""
        line = f"Task: several labels for each image, because {reason}.{joined}"
        return task, *_label_sets(meanings, separator, column.all_classes), blank, (line,)
    return task, *_single_labels(meanings, column), blank, ()


def _normalized(values: Collection[Value]) -> dict[Value, Value]:
    """What each value means: a list written as text is a list, and a missing value is empty."""
    texts = [v for v in values if isinstance(v, str) and v and not MISSING.fullmatch(v)]
    numeric = all(map(ANY_NUMBER.fullmatch, texts))
    lists = {text: items for text in texts if (items := _written_list(text)) is not None}
    if len(lists) < len(texts):  # Among plain labels, `[old]` is one too.
        lists = {text: items for text, items in lists.items() if re.search("[\"']|^..$", text)}
    rows = lists or {text: tuple(re.split("[ ,;|]+", text)) for text in texts}
    if _are_rows_of_flags(rows.values()):
        lists = {t: tuple(str(n) for n, c in enumerate(r) if c[0] == "1") for t, r in rows.items()}

    def meaning(value: Value) -> Value:
        if isinstance(value, tuple):
            return value
        if SPREADSHEET_ERROR.fullmatch(value) or (texts and numeric and MISSING.fullmatch(value)):
            return ""
        if (items := lists.get(value)) is not None:
            return tuple(dict.fromkeys(items))
        return plain_number(value) if numeric else value

    return {value: meaning(value) for value in values}


def _are_rows_of_flags(rows: Collection[tuple[str, ...]]) -> bool:
    """Whether lists such as `[0, 1, 1]` have a place for each class."""
    lengths = set(map(len, rows))
    is_binary = all(cell in ("0", "1", "0.0", "1.0") for row in rows for cell in row)
    return is_binary and len(rows) > 1 and len(lengths) == 1 and min(lengths) > 1


def labels_in(value: Value) -> tuple[str, ...]:
    """The items of a list, written or not, or else the one text."""
    items = _written_list(value) if isinstance(value, str) and value else None
    return _parts(value, None) if items is None else items


def _written_list(text: str) -> tuple[str, ...] | None:
    """The items of `['cat', 'dog']`, which is how pandas writes a list, or of `[cat, dog]`."""
    if text.startswith('{"choices":'):  # From Label Studio.
        text = text.partition(":")[2][:-1].strip() or text
    if text[0] + text[-1] not in ("[]", "()", "{}") or len(text) > 100_000:
        return None
    inner = text[1:-1]
    if quoted := re.findall(r"""'(?:[^'\\]|\\[\\'])*'|"(?:[^"\\]|\\["\\]|\\u\w{4})*\"""", inner):
        try:
            return tuple(filter(None, (ast.literal_eval(item).strip() for item in quoted)))
        except (SyntaxError, ValueError):
            return None
    items = map(str.strip, inner.split("," if "," in inner else " "))
    return tuple(filter(None, items)) if text[0] == "[" else None


def _parts(value: Value, separator: str | None) -> tuple[str, ...]:
    if isinstance(value, tuple):
        return value
    parts = value.split(separator) if separator else [value]
    return tuple(dict.fromkeys(filter(None, map(str.strip, parts))))


def _separator(values: Collection[Value], task: TaskName | None, column: LabelColumn) -> str | None:
    """What joins several labels in a cell, if anything does. Refuses if that is in doubt."""
    texts = [value for value in values if isinstance(value, str)]
    separator = next((s for s in SEPARATORS if any(s in text for text in texts)), None)
    if separator is None:
        return None
    cells = [_parts(text, separator) for text in texts]
    joined = [cell for cell in cells if len(cell) > 1]
    uses = collections.Counter(part for cell in set(cells) for part in cell)
    parts = {part for cell in joined for part in cell}
    shared = sum(uses[part] > 1 for part in parts) / max(len(parts), 1)
    alone = len(parts & {cell[0] for cell in cells if len(cell) == 1}) / max(len(parts), 1)
    numbered, plural = all(map(str.isdigit, uses)), PLURAL_HEADING.search(column.heading)
    if task == "multi":
        return separator if separator != " " or shared or numbered else None
    if not joined:
        return separator if separator in ";|" and plural else None
    lengths = {len(cell) for cell in cells}
    if separator in ";|":
        certain, possible = bool(shared) and len(lengths) > 1, bool(shared)
    elif separator == "," and numbered and max(lengths) == 2:
        if plural or is_quantity(column.heading):
            return separator if plural else None
        raise InputError(
            f"In {column.origin}, {','.join(joined[0])!r} may be a decimal number or two labels.",
            "Choose with --task number, --task multi, or --task single for one class.",
        )
    else:
        # Names such as `golden retriever` share words, but their words are not classes themselves.
        combinations = len(cells) > len(uses) and len(lengths) > 1
        certain = numbered or (len(joined) > 1 and (alone >= 0.75 or combinations))
        possible = alone > 0.5 or (separator == "," and shared > 0.5)
    if certain or (plural and (possible or separator in ";|")):
        return separator
    if possible:
        example = next(text for text in texts if len(_parts(text, separator)) > 1)
        raise InputError(
            f"In {column.origin}, {example!r} may be one class or several labels.",
            "Choose with --task single or --task multi.",
        )
    return None


def is_quantity(column: str) -> bool:
    """Whether a heading, such as `age`, names a measurement."""
    return not (QUANTITY_WORDS.isdisjoint(words(column)) or CLASS_HEADING.search(column))


def _refuse_damaged_numbers(counts: Mapping[Value, int], column: LabelColumn) -> None:
    """A unit or a stray word must not turn a column of measurements into classes."""
    texts = [value for value in counts if isinstance(value, str)]
    numeric = [text for text in texts if NUMBER_WITH_UNIT.fullmatch(text)]
    odd = [text for text in texts if not ANY_NUMBER.fullmatch(text.replace("\u2212", "-"))]
    has_fractions = any("." in text for text in numeric)
    is_varied = len(numeric) > (5 if has_fractions or is_quantity(column.heading) else FEW_VALUES)
    is_rare = sum(counts.values()) < 5 * len(counts)
    is_suspect = is_quantity(column.heading) or (
        is_rare and not CLASS_HEADING.search(column.heading)
    )
    if odd and is_varied and is_suspect and len(numeric) >= 0.8 * len(counts):
        raise InputError(
            f"{column.place_of(odd[0])} has {odd[0]!r}, in a column of {len(numeric):,} "
            "different numbers. They may be a quantity, or classes.",
            "Write plain numbers to predict a quantity, or give --task single.",
        )
    plain = [text for text in texts if re.fullmatch(r"-?[0-9]+", text)]
    if len(plain) > 1 and len(odd) == 1 == counts[odd[0]] and re.search(r"[^0-9 ,;|]", odd[0]):
        notes.warn(f"{column.place_of(odd[0])} has {odd[0]!r} among labels that are numbers.")


def _number_texts(meanings: Mapping[Value, Value]) -> dict[Value, str]:
    """The values that are not missing, as they are written: `2.000` need not be `2`."""
    texts = {v: " ".join(m) if isinstance(m, tuple) else m and str(v) for v, m in meanings.items()}
    return {v: t.replace("\u2212", "-") for v, t in texts.items() if t and not MISSING.fullmatch(t)}


def _are_formatted_numbers(written: Mapping[Value, str], column: LabelColumn) -> bool:
    """Whether it is a quantity with thousands separators or decimal commas. Refuses if in doubt."""
    texts, heading = list(written.values()), column.heading
    is_named = CLASS_HEADING.search(heading) or PLURAL_HEADING.search(heading)
    is_text = all(isinstance(value, str) and value[0] != "[" for value in written)
    if is_named or not (is_text and all(map(ANY_NUMBER.fullmatch, texts))):
        return False
    marks, is_varied = decimal_marks(texts), len(texts) > 5
    if all(map(NUMBER.fullmatch, texts)):
        return is_varied and marks != ["."]
    if any("." in text or (" " in text and "," in text) or text[0] == "-" for text in texts):
        return bool(marks) or is_varied
    if is_quantity(heading):
        return is_varied
    # `1,250` may be the labels 1 and 250, but then 250 also occurs first or alone.
    cells = [re.split("[, ]", text) for text in texts]
    later = {part for cell in cells for part in cell[1:]}
    if not marks or 2 * len(later & {cell[0] for cell in cells}) >= len(later) > 0:
        return False
    if later and len(texts) <= FEW_VALUES:
        example = next(text for text in texts if not NUMBER.fullmatch(text))
        raise InputError(
            f"In {column.origin}, {example!r} may be a number or several labels.",
            "Choose with --task number, --task multi, or --task single for one class.",
        )
    return True


def _inferred_task(
    counts: Mapping[Value, int], separator: str | None, column: LabelColumn
) -> tuple[TaskName, str]:
    """The task, and the reason for it."""
    several = (parts for value in counts if len(parts := _parts(value, separator)) > 1)
    if example := next(several, None):
        return "multi", f"an image has {' and '.join(example[:2])}"
    heading = "class" if column.are_classes else column.heading
    is_measured = is_quantity(heading)
    if len(counts) < 2 or not all(isinstance(v, str) and NUMBER.fullmatch(v) for v in counts):
        return "single", ""
    numbers, rows = np.array([float(str(value)) for value in counts]), sum(counts.values())
    many, rare = len(numbers) > FEW_VALUES, rows < 5 * len(numbers)
    if (numbers != np.rint(numbers)).any():
        if many or (len(numbers) > 5 and (rows < 2 * len(numbers) or is_measured)):
            return "number", f"the labels are {len(numbers):,} different numbers with fractions"
        notes.note(
            f"The numbers in {column.origin} are read as classes. --task number predicts a value."
        )
        return "single", ""
    counted = numbers.min() in (0, 1) and np.ptp(numbers) < 1.1 * len(numbers)
    if CLASS_HEADING.search(heading):
        return "single", ""
    generic = GENERIC_HEADING.fullmatch(heading)
    is_sparse = len(numbers) > 5 and rows < 2 * len(numbers) and not counted
    is_plausible = generic and (counted or not rare) if many else not is_sparse
    if is_plausible and not (is_measured and len(numbers) > 5):
        if is_measured or (len(numbers) > 5 and (not counted or (many and rare))):
            notes.note(
                f"The {len(numbers):,} different numbers in {column.origin} are read as classes. "
                "To predict a quantity, give --task number."
            )
        return "single", ""
    raise InputError(
        f"The labels in {column.origin} are {len(numbers):,} different whole numbers for {rows:,} "
        "images. They may be classes, or a quantity such as an age.",
        "Choose with --task single or --task number.",
    )


def _single_labels(
    meanings: Mapping[Value, Value], column: LabelColumn
) -> tuple[list[str], np.ndarray]:
    """The classes, and the label of each value."""
    classes: dict[str, int] = {}
    labels = []
    for value, meaning in meanings.items():
        parts = _parts(meaning, None)
        if len(parts) > 1:
            raise InputError(
                f"{column.place_of(value)} gives one image several classes: "
                f"{first_few(list(parts))}.",
                "Give each image one class, or train with --task multi.",
            )
        labels.append(classes.setdefault(parts[0], len(classes)) if parts else UNLABELLED)
    return list(classes), np.array(labels, np.int32)


def _label_sets(
    meanings: Mapping[Value, Value], separator: str | None, all_classes: Sequence[str]
) -> tuple[list[str], np.ndarray]:
    """The classes, and a row of 0 and 1 for each value. An empty cell has none of the labels."""
    sets = [_parts(meaning, separator) for meaning in meanings.values()]
    if all(NUMBER.fullmatch(part) for parts in sets for part in parts):
        sets = [tuple(map(plain_number, parts)) for parts in sets]
    names = dict.fromkeys([*all_classes, *(part for parts in sets for part in parts)])
    position = {name: column for column, name in enumerate(names)}
    table = np.zeros((len(sets), len(names)), np.int8)
    for row, (value, parts) in enumerate(zip(meanings, sets, strict=True)):
        table[row, [position[part] for part in parts]] = 1
        if isinstance(value, str) and SPREADSHEET_ERROR.fullmatch(value):
            table[row] = UNLABELLED
    return list(names), table


def _numbers(meanings: Mapping[Value, Value], column: LabelColumn) -> np.ndarray:
    """The number that each value stands for, or NaN if it is missing."""
    texts = _number_texts(meanings)
    marks = decimal_marks(texts.values()) or [
        max(STYLES, key=lambda mark: sum(map(bool, map(STYLES[mark].fullmatch, texts.values()))))
    ]
    for value, text in texts.items():
        if not STYLES[marks[0]].fullmatch(text) or abs(parsed(text, marks[0])) > MAX_NUMBER:
            raise InputError(
                f"{column.place_of(value)} has {text!r}, which is not a number like the others.",
                "Write numbers such as 1250.5, without units, or choose a column with --label.",
            )
        if len(readings := sorted({parsed(text, mark) for mark in marks})) > 1:
            raise InputError(
                f"{column.place_of(value)} has {text!r}, which may be {readings[0]:g} or "
                f"{readings[1]:g}. The other numbers do not show which.",
                "Save the column without thousands separators, and with a decimal point.",
            )
    if len(texts) > 5 and all(re.fullmatch(r"[1-9]\d?\d?\.\d{3}", t) for t in texts.values()):
        notes.note(
            f"In {column.origin}, the point in {min(texts.values())} is read as a decimal one."
        )
    numbers = [parsed(texts[value], marks[0]) if value in texts else np.nan for value in meanings]
    return np.array(numbers)


def with_task(dataset: Dataset, task: TaskName) -> Dataset:
    """`dataset` for `task`. For any but its own, it must have one class an image, or none."""
    if task == dataset.task:
        return dataset
    parts = list(dataset.splits.values())
    labels = np.concatenate([p.labels if dataset.classes else np.full(len(p), -1) for p in parts])

    def where(row: int) -> str:
        ends = np.cumsum(list(map(len, parts)))
        part = int(np.searchsorted(ends, row, side="right"))
        return f"the label of {parts[part].path(row - ends[part] + len(parts[part]))}"

    values = objects([*(c.id for c in dataset.classes), NO_LABEL])[labels]
    column = LabelColumn(values, where, dataset.source)
    is_partial = any(0 < has_label(examples.labels).mean() < 1 for examples in parts)
    result = with_labels(dataset, column, task, keep_unlabelled=is_partial)
    named = {c.id: c for c in dataset.classes}
    return dataclasses.replace(result, classes=tuple(named.get(c.id, c) for c in result.classes))
