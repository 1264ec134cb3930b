"""Reads CSV files that hold the pixels themselves: one column for each, or all in one cell."""

import dataclasses
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from onchip.core.text import NEW_LINE
from onchip.data.folder import Entry
from onchip.data.sources import layout
from onchip.data.sources.arrays import as_images, require_memory, table_rows
from onchip.data.sources.columns import named_columns
from onchip.data.sources.rows import ReadOptions, Rows, Table, Unused
from onchip.data.sources.shards import array_splits
from onchip.data.sources.text import Row, clean, read_text, separator_of, split_rows
from onchip.data.sources.values import NUMBER
from onchip.runtime import notes
from onchip.runtime.errors import InputError

MIN_PIXELS = 64
HEAD_BYTES, ROWS_SAMPLED = 2**19, 12
# Text, its lines and their pixels together take several times the file's size.
MEMORY_PER_BYTE = 5
BETWEEN_PIXELS = str.maketrans("[](),;", "      ")


@dataclasses.dataclass(frozen=True, eq=False)
class PixelColumns:
    entry: Entry
    images: int
    """An estimate, if the file is large."""
    header: list[str]
    first_line: int
    width: int
    """The number of cells in a row."""
    pixels: range
    """The columns that hold pixels. Without a header they may include one that is the label."""


def find_pixels(entry: Entry) -> list[PixelColumns]:
    """Where the pixels are, if the start of the text file at `entry` shows that it holds any."""
    head = entry[0].head(entry[1], HEAD_BYTES)
    text = NEW_LINE.sub("\n", head.decode(json.detect_encoding(head), "replace"))
    text = text.rpartition("\n")[0] if len(head) == HEAD_BYTES else text
    try:
        rows = list(itertools.islice(_rows(text, ""), ROWS_SAMPLED))
    except InputError:
        return []
    for position, (line, cells) in enumerate(rows):
        if any(layout.suffix(c) in layout.IMAGE_SUFFIXES for c in cells) and not _cell_of(cells):
            return []
        if (pixels := _cell_of(cells) or _run_of_numbers(cells)) and not _counts_up(cells, pixels):
            above = rows[position - 1][1] if position else []
            header = above if len(above) == len(cells) else []
            pixels = _numbered_headings(header) if header and len(pixels) > 1 else pixels
            counts = [len(pixels), *([] if header else [len(pixels) - 1])]
            fits = len(pixels) == 1 or any(map(_shape_of, counts))
            images = (
                (len(text.strip().split("\n")) - line + 1)
                * entry[0].stamp(entry[1])[0]
                // len(head)
            )
            return [PixelColumns(entry, images, header, line, len(cells), pixels)] * fits
    return []


def _rows(text: str, path: str) -> Iterator[Row]:
    """Unlike `rows_of`, one at a time and without cleaning every pixel."""
    words = ((n, line[0].split()) for n, line in enumerate(re.finditer(r".*\n|.+", text), 1))
    separator = separator_of(text)
    for number, cells in split_rows(text, separator, path) if separator else words:
        while cells and not clean(cells[-1]):
            cells.pop()
        if cells:
            yield number, [clean(cells[0]), *cells[1:]]


def _shape_of(count: int) -> tuple[int, int, int] | None:
    for channels in (1, 3):
        side = math.isqrt(count // channels)
        if count >= MIN_PIXELS and side * side * channels == count:
            return side, side, channels
    return None


def _cell_of(cells: list[str]) -> range:
    """The column whose cell is a whole image."""
    for column, cell in enumerate(cells):
        values = cell.translate(BETWEEN_PIXELS).split() if len(cell) > MIN_PIXELS else []
        if _shape_of(len(values)) and all(map(NUMBER.fullmatch, values)):
            return range(column, column + 1)
    return range(0)


def _run_of_numbers(cells: list[str]) -> range:
    marks = "".join("1" if NUMBER.fullmatch(cell.strip()) else "0" for cell in cells)
    found = re.search(f"1{{{MIN_PIXELS},}}", marks)
    return range(*found.span()) if found else range(0)


def _counts_up(cells: list[str], columns: range) -> bool:
    """Whether the numbers are the headings that pandas gives to unnamed columns."""
    if len(columns) == 1:
        return False
    numbers = np.array(cells[columns.start : columns.stop], float)
    return bool(numbers[0] in (0, 1) and (np.diff(numbers) == 1).mean() > 0.95)


def _numbered_headings(header: list[str]) -> range:
    """The longest run of headings that differ only in their numbers, as `pixel0`, `pixel1`."""
    runs, start = [], 0
    for _, run in itertools.groupby(header, lambda name: layout.without_numbers(name.strip())):
        runs.append(range(start, start := start + len(list(run))))
    longest = max(runs, key=len)
    return longest if len(longest) > 1 else range(0)


def read_pixel_tables(found: Sequence[PixelColumns], source: str, options: ReadOptions) -> Rows:
    """Read the files in which pixels were `found` as the data set `source`."""
    require_memory(MEMORY_PER_BYTE * sum(c.entry[0].stamp(c.entry[1])[0] for c in found), source)
    named = dict(zip(found, array_splits([(c.entry, None) for c in found], source), strict=True))
    pixels: list[np.ndarray] = []
    splits, tables = [], []
    for columns, split in named.items():
        if split:
            values, table = _read(columns, sum(map(len, pixels)), options)
            splits.append(split)
            pixels.append(values)
            tables.append(table)
            if values.shape[1] != pixels[0].shape[1]:
                paths = f"{tables[0].path} and {table.path}"
                raise InputError(f"The images of {paths} differ in size.", "Give one of them.")
    squares, description = _as_squares(pixels, splits.index("train") if "train" in splits else 0)
    images = as_images(list(zip(splits, squares, strict=True)), source)
    return dataclasses.replace(
        table_rows(splits, images, tables, source),
        unused=[Unused(c.entry[0].path(c.entry[1])) for c in found if not named[c]],
        reading=(f"Pixels: each row is {description}.",),
    )


def _as_squares(parts: list[np.ndarray], judged: int) -> tuple[list[np.ndarray], str]:
    """Rows as images. Colour is interleaved or in planes, whichever makes a part smoother."""
    side, _, channels = _shape_of(parts[0].shape[1]) or (0, 0, 0)
    interleaved = [rows.reshape(-1, side, side, channels) for rows in parts]
    if channels == 1:
        return interleaved, f"a grey image of {side}x{side}"
    planar = [np.moveaxis(rows.reshape(-1, 3, side, side), 1, -1) for rows in parts]

    def roughness(images: list[np.ndarray]) -> float:
        sample = images[judged][:100].astype(np.float32)
        return sum(float(np.abs(np.diff(sample, axis=axis)).mean()) for axis in (1, 2))

    if roughness(planar) < roughness(interleaved):
        return planar, f"an RGB image of {side}x{side}, one colour after the other"
    return interleaved, f"an RGB image of {side}x{side}, pixel by pixel"


def _read(found: PixelColumns, start: int, options: ReadOptions) -> tuple[np.ndarray, Table]:
    """A file's pixels, and its other columns. Its first image is number `start` of all."""
    entry, span = found.entry, found.pixels
    path = entry[0].path(entry[1])
    lines, others, images = [], [], []
    for line, cells in _rows(read_text(*entry, options.encoding, limit=None), path):
        if line < found.first_line or cells == found.header or (len(cells) == 1 < found.width):
            continue
        values = cells[span.start : span.stop]
        if len(span) == 1 and values:
            values = values[0].translate(BETWEEN_PIXELS).split()
        try:
            images.append(_numbers(values))
            if len(images[-1]) != len(images[0]) or len(cells) > found.width:
                raise ValueError(f"it has {len(cells):,} cells, and {len(values):,} pixels")
        except ValueError as error:
            raise InputError(
                f"Line {line} of {path} is not an image like the first: {error}.",
                "Give every row the same number of pixels, as plain numbers.",
            ) from None
        lines.append(line)
        others.append(cells[: span.start] + cells[span.stop :])
    pixels = np.stack(images)
    positions = [n for n in range(found.width) if n not in span]
    columns = {
        n: [clean("".join(row[k : k + 1])) for row in others] for k, n in enumerate(positions)
    }
    if not _shape_of(pixels.shape[1]):
        end = _end_with_label(pixels, span, path, options)
        columns[span[end]] = [f"{value:g}" for value in pixels[:, end].tolist()]
        pixels = pixels[:, :-1] if end else pixels[:, 1:]
    if pixels.dtype != np.uint8 and pixels.max() > 1 and np.isin(pixels, np.arange(256)).all():
        pixels = pixels.astype(np.uint8)
    elif pixels.dtype == np.uint8 and pixels.max() == 1:
        pixels = pixels.astype(np.float32)
    named = named_columns(found.header, [columns.get(n, ()) for n in range(found.width)])
    return pixels, Table(
        path=path,
        format="pixel table",
        images=np.arange(start, start + len(pixels)),
        columns={heading: cells for heading, cells in named.items() if cells},
        where=lambda row: f"line {lines[row]} of {Path(path).name}",
    )


def _numbers(cells: list[str]) -> np.ndarray:
    values = np.array(cells, np.float32)
    with np.errstate(invalid="ignore"):
        small = values.astype(np.uint8)
    return small if (small == values).all() else values


def _end_with_label(values: np.ndarray, span: range, path: str, options: ReadOptions) -> int:
    """0 if the first column of numbers is the label, and -1 if the last one is."""
    for end in (0, -1):
        if options.label == str(span[end] + 1):
            return end
    # A label varies, unlike a blank corner, but has fewer values than the pixels have.
    counts = {end: len(np.unique(values[:, end])) for end in (0, -1)}
    tops = {end: float(values[:, end].max()) for end in counts}
    likely = [e for e in counts if counts[e] > 1 and tops[e] <= 2 * counts[e] and tops[e] % 1 == 0]
    if len(likely) != 1:
        raise InputError(
            f"{path} has no header, and its label may be the first number of a row or the last.",
            f"Choose with --label {span[0] + 1} or --label {span[-1] + 1}.",
        )
    notes.note(f"{path} has no header; reading column {span[likely[0]] + 1} as the label.")
    return likely[0]
