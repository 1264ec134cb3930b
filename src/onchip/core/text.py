"""Formats numbers and lists for people, decodes text files, and writes CSV files."""

import csv
import io
import json
import re
import shlex
import sys
from collections.abc import Iterable, Sequence

from onchip.runtime.errors import InputError

NEW_LINE = re.compile(r"\r\n?|\n")


class NotText(InputError):
    """A file's bytes are not text in the encoding that it was read with."""


def decode_text(content: bytes, path: object, encoding: str | None = None) -> str:
    """Decode a text file that a user saved. Raises `NotText`.

    Args:
        content: The file's bytes.
        path: Names the file in messages.
        encoding: That of a file without a byte order mark, if it is not UTF-8, UTF-16 or UTF-32.

    Returns:
        The text, without its byte order mark.
    """
    marked = json.detect_encoding(content)
    encoding = encoding if encoding and marked == "utf-8" else marked
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        raise NotText(
            f"Line {len(NEW_LINE.split(before))} of {path} is not {encoding.upper()} text.",
            'Save it as UTF-8 (in Excel, as "CSV UTF-8"), or name a table\'s encoding, as in '
            "--encoding cp1252 (Western), cp1251 (Cyrillic) or cp932 (Japanese).",
        ) from None
    if "\0" in text:
        raise NotText(f"{path} is not a text file.", "Save it as CSV or plain text, in UTF-8.")
    return text


def format_bytes(size: float) -> str:
    """A number of bytes, for people."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def first_few(names: list[str], limit: int = 5) -> str:
    """The first few of `names`, and how many more there are."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def command_line(words: Sequence[str]) -> str:
    """`words` as one command, quoted for this system's shell. On Windows that is PowerShell."""
    if sys.platform != "win32":
        return shlex.join(words)
    quoted = ("'" + re.sub("(['\u2018-\u201b])", r"\1\1", word) + "'" for word in words)
    return " ".join(
        w if re.fullmatch(r"[\w.:/\\-]+", w) else q for w, q in zip(words, quoted, strict=True)
    )


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s"
    return f"{minutes // 60} h {minutes % 60} min"


def flops(per_second: float) -> str:
    if per_second < 1e12:
        return f"{per_second / 1e9:.3g} GFLOP/s"
    return f"{per_second / 1e12:,.1f} TFLOP/s"


def number(value: float, digits: int) -> str:
    """`value` with this many significant digits, and without an exponent unless it is extreme."""
    return f"{float(f'{value:.{digits}g}'):,.12g}"


def percent(fraction: float | None, digits: int = 1) -> str:
    return "-" if fraction is None else f"{fraction:.{digits}%}"


# Excel in East Asian languages also takes the full-width forms of = + - and @.
FORMULA = re.compile(r"(?![+-]?[0-9.]+\Z)(\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r])")


def to_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """A cell that a spreadsheet would run as a formula gets a leading apostrophe."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    for row in (header, *rows):
        writer.writerow(f"'{c}" if isinstance(c, str) and FORMULA.match(c) else c for c in row)
    text = buffer.getvalue()
    # Excel reads anything but ASCII as UTF-8 only after a byte order mark.
    return text.encode("utf-8" if text.isascii() else "utf-8-sig", "backslashreplace")
