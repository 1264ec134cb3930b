"""Show how far a long job has come: a bar on a terminal, a few plain lines elsewhere."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from onchip.core import notes

QUIET_S = 1.0
LINE_EVERY_S = 10.0


@contextlib.contextmanager
def progress(task: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the amount just done. A quick job shows nothing."""
    due, done = time.monotonic() + QUIET_S, 0
    draw: Callable[[int], None] | None = None

    def advance(amount: int) -> None:
        nonlocal due, done, draw
        done += amount
        if time.monotonic() < due:
            return
        if sys.stderr.isatty():
            draw = draw or stack.enter_context(_bar(task, total))
            draw(done)
        else:
            notes.say(f"{task}: {min(done / max(total, 1), 1):.0%}")
            due = time.monotonic() + LINE_EVERY_S

    with contextlib.ExitStack() as stack:
        yield advance


@contextlib.contextmanager
def _bar(task: str, total: int) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        job = bar.add_task(escape(notes.printable(task)), total=total)
        yield lambda done: bar.update(job, completed=done)


def format_bytes(size: float) -> str:
    """A number of bytes, for people."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def first_few(names: list[str], limit: int = 5) -> str:
    """The first few of `names`, and how many more there are."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
