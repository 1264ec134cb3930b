"""Progress on stderr: a bar on a terminal, and a plain line now and then anywhere else."""

import contextlib
import math
import os
import sys
import time
from collections.abc import Iterator

from onchip.core.notes import say
from onchip.reporting.text import duration
from onchip.training.callbacks import Evaluated, Event, Extracted, Listener, PhaseStarted, Trained

LINE_EVERY_S = 10.0
MAX_EVALUATION_LINES = 20


@contextlib.contextmanager
def progress() -> Iterator[Listener]:
    if not sys.stderr.isatty() or os.environ.get("TERM") in ("dumb", "unknown"):
        yield Lines().listen
        return
    bar = Bar()
    with bar.display:
        yield bar.listen


class Lines:
    """Prints evaluations, at most 20 a phase, and the state of the steps in between."""

    def __init__(self) -> None:
        self._phase: PhaseStarted | None = None
        self._figures = ""
        self._printed = time.monotonic()
        self._evaluation_lines = 0

    def listen(self, event: Event) -> None:
        phase = self._phase
        if isinstance(event, PhaseStarted):
            self._phase, self._evaluation_lines, self._figures = event, 0, ""
        elif isinstance(event, Extracted):
            self.show(
                "forward pass", event.done, event.total, f"{event.done:,}/{event.total:,} images"
            )
        elif isinstance(event, Trained) and phase:
            self._figures = f"loss {event.loss:.4f}  accuracy {event.accuracy:.2%}"
            left = (phase.last_step - event.step) * phase.batch_size / event.images_per_s
            speed = f"{event.images_per_s:,.0f} images/s  {duration(left)} left"
            done, total = event.step - phase.first_step, phase.last_step - phase.first_step
            self.show(_position(event, phase), done, total, f"{self._figures}  {speed}")
        elif isinstance(event, Evaluated) and phase:
            share = (event.step - phase.first_step) / (phase.last_step - phase.first_step)
            due = math.floor(share * MAX_EVALUATION_LINES)
            if due > self._evaluation_lines:
                self._evaluation_lines = due
                scored = f"| {event.split} loss {event.loss:.4f}  accuracy {event.accuracy:.2%}"
                self._say(_position(event, phase), self._figures, scored)

    def show(self, position: str, done: int, total: int, figures: str) -> None:
        if time.monotonic() - self._printed >= LINE_EVERY_S:
            self._say(position, figures)

    def _say(self, *parts: str) -> None:
        self._printed = time.monotonic()
        say("  ".join(filter(None, parts)))


class Bar(Lines):
    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn
        from rich.table import Column

        super().__init__()
        self.display = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=None, table_column=Column(ratio=1, min_width=4)),
            TextColumn("{task.fields[figures]}", markup=False),
            console=Console(stderr=True, soft_wrap=True),
            transient=True,
            expand=True,
            refresh_per_second=4,
        )
        self._task = self.display.add_task("compiling", total=None, figures="")

    def show(self, position: str, done: int, total: int, figures: str) -> None:
        self.display.update(
            self._task, description=position, completed=done, total=total, figures=figures
        )


def _position(event: Trained | Evaluated, phase: PhaseStarted) -> str:
    if phase.epochs < 2 or phase.inputs == "features":
        return f"step {event.step:,}/{phase.last_step:,}"
    total = max(1, math.ceil(phase.epochs - 0.05))
    return f"epoch {min(total, math.ceil(event.epoch))}/{total}"
