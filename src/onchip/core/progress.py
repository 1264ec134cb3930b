"""Progress on stderr: a bar on a terminal, and a plain line now and then anywhere else."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from onchip.runtime import notes

QUIET_S = 1.0
LINE_EVERY_S = 10.0


class ProgressBar:
    """Shows nothing until the first `update`, and leaves no bar behind after `close`."""

    def __init__(self, first_line_after_s: float) -> None:
        self._line_due = time.monotonic() + first_line_after_s
        self._bar: Any = None

    def update(self, label: str, done: int, total: int | None, text: str = "") -> None:
        """Show that `done` of `total` is done. Without a total only a terminal shows anything."""
        if sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown"):
            self._draw(notes.printable(label), done, total, text)
        elif total is not None and time.monotonic() >= self._line_due:
            self.print(label, text)

    def print(self, *parts: str) -> None:
        """Print a line that stays."""
        self._line_due = time.monotonic() + LINE_EVERY_S
        notes.say("  ".join(filter(None, parts)))

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None

    def _draw(self, label: str, done: int, total: int | None, text: str) -> None:
        if self._bar is None:
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TextColumn
            from rich.table import Column

            self._bar = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(bar_width=None, table_column=Column(ratio=1, min_width=4)),
                TextColumn("{task.fields[text]}", markup=False),
                console=Console(stderr=True, soft_wrap=True),
                transient=True,
                expand=True,
                refresh_per_second=4,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task(label, total=total, text=text)
            self._bar.start()
        self._bar.update(self._task, description=label, completed=done, total=total, text=text)


@contextlib.contextmanager
def progress(task: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the amount just done. A quick job shows nothing."""
    bar, shown_from, done = ProgressBar(QUIET_S), time.monotonic() + QUIET_S, 0

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        if time.monotonic() >= shown_from:
            bar.update(f"{task}:", done, total, f"{min(done / max(total, 1), 1):.0%}")

    with contextlib.closing(bar):
        yield advance


@contextlib.contextmanager
def waiting(task: str) -> Iterator[None]:
    """Show a moving bar on a terminal during a job of unknown length."""
    with contextlib.closing(ProgressBar(0)) as bar:
        bar.update(task, 0, None)
        yield
