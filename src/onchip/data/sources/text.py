"""Text files as people and spreadsheets save them."""

import collections
import csv
import io
import itertools
from collections.abc import Iterator

from onchip.core import notes
from onchip.core.errors import InputError
from onchip.core.text import decode_text, format_bytes
from onchip.data.folder import READ_ERRORS, Folder

MAX_TEXT_BYTES = 256_000_000
SEPARATORS = "\t;,|"
ROWS_SAMPLED = 200
# Besides white space: what copying from a page or joining two files leaves in a cell.
INVISIBLE = "\ufeff\u200b\x1a"

Row = tuple[int, list[str]]
"""A line's number and its cells."""


def read_text(folder: Folder, index: int) -> str:
    path = folder.path(index)
    if folder.stamp(index)[0] > MAX_TEXT_BYTES:
        raise InputError(
            f"{path} is larger than the limit of {format_bytes(MAX_TEXT_BYTES)} for a text file.",
            "Keep only the columns of file and label.",
        )
    try:
        with folder.open(index) as file:
            content = file.read()
    except READ_ERRORS as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read: {reason}.", "Check the path.") from None
    if (text := decode_text(content)) is None:
        raise InputError(f"{path} is not a text file.", "Save it as CSV or plain text, in UTF-8.")
    if not (content.isascii() or b"\0" in content or content.endswith(text.encode())):
        notes.note(f"{path} is not UTF-8; reading it as Windows-1252.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def clean(cell: str) -> str:
    return cell.strip().strip(INVISIBLE).strip()


def rows_of(text: str, path: str) -> list[Row]:
    """The rows that are not empty, without their last empty cells."""
    separator = max(SEPARATORS, key=lambda separator: _evenness(text, separator))
    if _evenness(text, separator) < 0.5:
        return _words(text)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    rows, line = [], 1
    try:
        for cells in reader:
            if cells := _trimmed(cells):
                rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path} cannot be read from line {line} on: {error}.",
            "Check that the quotation marks there are in pairs, around whole cells.",
        ) from None
    return rows


def _trimmed(cells: list[str]) -> list[str]:
    cells = [clean(cell) for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _lines(text: str) -> Iterator[str]:
    return (line for line in io.StringIO(text) if line.strip())


def _evenness(text: str, separator: str) -> float:
    """The share of the first rows that `separator` cuts into the same number of cells."""
    lines = [line[:10_000] for line in itertools.islice(_lines(text[: 2**22]), ROWS_SAMPLED)]
    widths = [len(next(csv.reader([line], delimiter=separator))) for line in lines]
    counts = collections.Counter(width for width in widths if width > 1)
    # Ragged rows still count for something, so that they are reported by their line.
    return (max(counts.values(), default=0) + counts.total()) / max(2 * len(lines), 1)


def _words(text: str) -> list[Row]:
    """Cells between spaces. If rows differ in their number, labels have spaces in them."""
    lines = [(n, clean(line)) for n, line in enumerate(text.split("\n"), 1) if clean(line)]
    even = len({len(line.split()) for _, line in lines}) == 1
    return [(number, line.split(None, -1 if even else 1)) for number, line in lines]
