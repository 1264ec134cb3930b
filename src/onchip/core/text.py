"""Formats numbers and lists for people, decodes text files, and writes CSV files."""

import codecs
import csv
import io
import math
import re
from collections.abc import Iterable, Sequence

# In order of preference.
NARROW_ENCODINGS = ["utf_8", "cp1252", "latin_1"]
WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]


def decode_text(content: bytes) -> str | None:
    """Decode a text file that a user saved.

    Args:
        content: The file's bytes, in UTF-8, UTF-16, UTF-32 or Windows-1252.

    Returns:
        The text without its byte order mark, or None if the bytes are not text.
    """
    import charset_normalizer

    # Given every code page, the library misreads short files: `niño` comes out as Chinese.
    has_mark = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    wide = has_mark or 16 * content.count(0) > len(content)
    encodings = WIDE_ENCODINGS if wide else NARROW_ENCODINGS
    matches = charset_normalizer.from_bytes(content, cp_isolation=encodings, threshold=math.inf)
    match = min(matches, key=lambda m: 0 if wide else encodings.index(m.encoding), default=None)
    return None if match is None or "\0" in str(match) else str(match)


def format_bytes(size: float) -> str:
    """A number of bytes, for people."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def first_few(names: list[str], limit: int = 5) -> str:
    """The first few of `names`, and how many more there are."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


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
