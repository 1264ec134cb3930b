"""Tell which rows and columns of a table hold the files and their labels."""

import collections
import dataclasses
import re
from collections.abc import Sequence

from onchip.core import notes
from onchip.core.errors import InputError, suggest
from onchip.core.text import first_few
from onchip.data.sources import layout
from onchip.data.sources.finder import Finder
from onchip.data.sources.options import ReadOptions
from onchip.data.sources.text import Row
from onchip.data.sources.values import Value, text_of

# Headings, in lower case and without spaces or signs. An earlier one is preferred.
FILE_HEADINGS = (
    *("filepath", "filepaths", "path", "imagepath", "filename", "filenames", "file", "fname"),
    *("imagename", "image", "images", "img", "photo", "imageid", "idcode", "id", "name"),
)
LABEL_HEADINGS = (
    *("label", "labels", "class", "classname", "labelname", "category", "target", "species"),
    *("breed", "diagnosis", "dx", "classid", "labelid", "categoryid", "tag", "tags", "y"),
)
SPLIT_HEADINGS = ("split", "set", "subset", "dataset", "partition", "isvalid", "usage")
IS_VALID = {"true": "val", "1": "val", "false": "train", "0": "train"}
ROWS_SAMPLED = 200
NAME_IT = "Give the table a header row, and call the column of classes `label`."


class NamesNoImages(InputError):
    """The table is about something else, or its images are elsewhere."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table:
    path: str
    lines: list[int]
    files: list[str]
    heading: str
    labels: list[Value]
    """Empty where the cell is."""
    splits: list[str | None]
    columns: dict[str, list[str]]
    """The others, by their headings."""


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def _cell(cells: Sequence[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _first(keys: Sequence[str], headings: Sequence[str], among: Sequence[int]) -> int | None:
    return next((n for heading in headings for n in among if keys[n] == heading), None)


def table_of(rows: list[Row], path: str, finder: Finder, options: ReadOptions) -> Table:
    file = _file_column(rows, path, finder)
    header, rows = _header_and_body(rows, file, finder)
    width = len(header) or _usual_width(rows)
    keys = [_key(_cell(header, column)) for column in range(width)]
    columns = [[_cell(cells, column) for _, cells in rows] for column in range(width)]
    others = [n for n in range(width) if n != file and any(columns[n])]
    split, splits = _split_column(keys, columns, others)
    others = [n for n in others if n != split]
    wanted = _key(options.label or "")
    labels: Sequence[Value]
    if wanted and wanted in keys:
        labels = columns[keys.index(wanted)]
    elif wanted and options.label_required:
        raise InputError(f"{path} has no column {options.label!r}.", suggest(wanted, header))
    else:
        labels = _labels(header, keys, columns, others, file, path)
    heading = next((_cell(header, n) for n in range(width) if columns[n] is labels), "")
    for (line, cells), label in zip(rows, labels, strict=True):
        if len(cells) > width or "\n" in label:
            fault = f"more than {width} cells" if len(cells) > width else "a label of several lines"
            raise InputError(
                f"Line {line} of {path} has {fault}.",
                "Put a pair of quotation marks around any cell that holds the separator.",
            )
    return Table(
        path=path,
        lines=[line for line, _ in rows],
        files=columns[file],
        heading=heading,
        labels=[text_of(label) for label in labels],
        splits=splits,
        columns={_cell(header, n): columns[n] for n in others if _cell(header, n)},
    )


def _file_column(rows: list[Row], path: str, finder: Finder) -> int:
    """The column that names the most images. Row numbers may do so too, by chance."""
    sample = [cells for _, cells in rows[:: max(len(rows) // ROWS_SAMPLED, 1)]]
    ranks = []
    for column in range(min(max(map(len, sample), default=0), 100)):
        found = {_cell(cells, column) for cells in sample}
        found = {cell for cell in found if cell and finder.find(cell)}
        headings = {_key(_cell(cells, column)) for _, cells in rows[:10]}
        is_headed = not headings.isdisjoint(FILE_HEADINGS)
        is_text = not all(map(str.isdigit, found))
        ranks.append((bool(found), is_text, is_headed, len(found), -column))
    if not ranks or not max(ranks)[0]:
        example = f" Its last row is: {first_few(rows[-1][1])[:100]}" if rows else ""
        raise NamesNoImages(
            f"No column of {path} names an image that could be found.{example}",
            "Keep the table beside or above its images, with a column of their names or paths.",
        )
    return -max(ranks)[-1]


def _header_and_body(rows: list[Row], file: int, finder: Finder) -> tuple[list[str], list[Row]]:
    """Titles lie above the header. Rows below it count, even if their file is missing."""
    start = next(n for n, (_, cells) in enumerate(rows) if finder.find(_cell(cells, file)))
    values = {cell for _, cells in rows[start:] for cell in cells if cell} if start else set()
    shapes = {_shape(_cell(cells, file)) for _, cells in rows[start : start + ROWS_SAMPLED]}

    def is_data(cells: list[str]) -> bool:
        name = _cell(cells, file)
        return layout.suffix(name) in layout.IMAGE_SUFFIXES or _shape(name) in shapes - {""}

    above = [n for n in range(start) if _cell(rows[n][1], file) and not is_data(rows[n][1])]
    known = {*FILE_HEADINGS, *LABEL_HEADINGS}
    wide = [n for n in above if len(rows[n][1]) > 1]
    candidates = [n for n in wide if not known.isdisjoint(map(_key, rows[n][1]))]
    candidates = candidates or [n for n in wide if values.isdisjoint(rows[n][1])]
    header = rows[candidates[-1]][1] if candidates else []
    body = rows[candidates[-1] + 1 :] if candidates else rows
    # A lone cell that names no image is a title or a remark.
    return header, [
        (line, cells)
        for line, cells in body
        if cells != header and (len(cells) > 1 or is_data(cells) or finder.find(cells[0]))
    ]


def _shape(name: str) -> str:
    """What numbered names have in common; nothing for a name without a number."""
    return re.sub(r"\d+", "0", name) if re.search(r"\d", name) else ""


def _usual_width(rows: list[Row]) -> int:
    widths = collections.Counter(len(cells) for _, cells in rows)
    return max((width for width in widths if width > 1), key=widths.__getitem__, default=1)


def _split_column(
    keys: list[str], columns: list[list[str]], others: list[int]
) -> tuple[int | None, list[str | None]]:
    for column in others:
        if keys[column] in LABEL_HEADINGS or (len(others) == 1 and not keys[column]):
            continue
        read = IS_VALID.get if keys[column] == "isvalid" else layout.split_named
        splits = {cell: read(cell.lower()) for cell in set(columns[column]) if cell}
        if all(splits.values()):
            return column, [splits.get(cell) for cell in columns[column]]
        if keys[column] in SPLIT_HEADINGS and any(splits.values()):
            odd = min(cell for cell, split in splits.items() if not split)
            raise InputError(
                f"A table puts an image in the split {odd!r}.", "Use train, val or test."
            )
    return None, [None] * len(columns[0])


def _labels(
    header: list[str],
    keys: list[str],
    columns: list[list[str]],
    others: list[int],
    file: int,
    path: str,
) -> Sequence[Value]:
    count = len(columns[0])
    if (column := _first(keys, LABEL_HEADINGS, others)) is not None:
        return columns[column]
    if not others or not set(keys).isdisjoint(LABEL_HEADINGS):
        return [""] * count
    if header and (labels := _one_hot({header[n]: columns[n] for n in others}, path)):
        return labels
    # Row numbers and second names of the file never repeat; classes do.
    repeating = [n for n in others if len(set(columns[n])) < count] or others
    if len(repeating) == 1:
        if header:
            notes.note(f"Reading the column {header[repeating[0]]!r} of {path} as the label.")
        return columns[repeating[0]]
    if not header and file + 1 in repeating:
        notes.note(f"{path} has no header; reading the column after the file as the label.")
        return columns[file + 1]
    names = first_few([_cell(header, n) or f"column {n + 1}" for n in others], 8)
    raise InputError(f"Cannot tell which column of {path} is the label: {names}.", NAME_IT)


def _one_hot(columns: dict[str, list[str]], path: str) -> list[Value] | None:
    """The labels of a table with a column of 0 and 1 for each class, if it is one."""
    flags = {
        name: cells for name, cells in columns.items() if set(cells) <= {"0", "1", "0.0", "1.0"}
    }
    if len(flags) < 2 or len(flags) < len(columns):
        return None
    labels: list[Value] = []
    for row in zip(*flags.values(), strict=True):
        names = [name for name, cell in zip(flags, row, strict=True) if cell[0] == "1"]
        labels.append(tuple(names))
    return labels
