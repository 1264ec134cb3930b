"""Messages to the user while a command runs: printed at once, and kept for the run's record."""

import contextlib
import sys
from collections.abc import Iterator

_collectors: list[list[str]] = []


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that a file name cannot control the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(text: str) -> None:
    """Print a line of progress that is not worth keeping."""
    print(printable(text), file=sys.stderr, flush=True)


def note(text: str) -> None:
    """Report something done on the user's behalf."""
    _keep(f"Note: {text}")


def warn(text: str) -> None:
    """Report something that is probably wrong."""
    _keep(f"Warning: {text}")


def _keep(line: str) -> None:
    say(line)
    for lines in _collectors:
        lines.append(line)


@contextlib.contextmanager
def collect() -> Iterator[list[str]]:
    """Gather the notes and warnings of a block, from every thread."""
    lines: list[str] = []
    _collectors.append(lines)
    try:
        yield lines
    finally:
        _collectors[:] = [other for other in _collectors if other is not lines]
