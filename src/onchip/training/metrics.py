"""Reads the steps' results a little behind the device, so that it never waits for the host."""

import collections
import math

import jax
import numpy as np

from onchip.core.errors import OnchipError
from onchip.training.callbacks import Listener, Trained
from onchip.training.clock import Clock
from onchip.training.schedule import PhaseSchedule


class Diverged(OnchipError):
    def __init__(self, what: str, step: int, course: PhaseSchedule) -> None:
        rate = course.phase.schedule.rate
        super().__init__(
            f"Training diverged: {what} at step {step:,}.",
            f"Try a lower learning rate, such as --lr {rate / 10:.3g}, or --precision float32.",
        )


class MetricsBuffer:
    def __init__(self, course: PhaseSchedule, step: int, clock: Clock, emit: Listener) -> None:
        self.step = step
        """How many steps are known to have finished."""
        self._course, self._clock, self._emit = course, clock, emit
        self._log_every, self._last = course.log_every, course.last
        self._running: collections.deque[jax.Array] = collections.deque()
        self._unlogged: list[list[float]] = []
        self._steady_from = step, clock.stepping()

    def add(self, reports: jax.Array) -> None:
        reports.copy_to_host_async()
        self._running.append(reports)

    def settle(self, leave: int = 0) -> None:
        """Wait for all but the last `leave` dispatches."""
        while len(self._running) > leave:
            rows = np.asarray(self._running.popleft()).tolist()
            finished = self.step + len(rows)
            for row in rows:
                self.step += 1
                if not math.isfinite(row[0]):
                    raise Diverged(f"the loss was {row[0]}", self.step, self._course)
                self._unlogged.append(row)
                if self.step % self._log_every == 0 or self.step == self._last:
                    self._log(finished)

    def warmed_up(self) -> None:
        """Leave the steps so far out of the speed: a program's first run also loads it."""
        if self.step < self._last:
            self._steady_from = self.step, self._clock.stepping()

    def images_per_s(self, finished: int | None = None) -> float:
        step, since = self._steady_from
        images = ((finished or self.step) - step) * self._course.phase.batch_size
        return images / max(self._clock.stepping() - since, 1e-9)

    def _log(self, finished: int) -> None:
        loss, correct, counted = map(sum, zip(*self._unlogged, strict=True))
        self._emit(
            Trained(
                step=self.step,
                epoch=self._course.epoch(self.step),
                loss=loss / len(self._unlogged),
                accuracy=correct / max(1, counted),
                rate=float(self._course.rates(self.step - 1, 1)[0]),
                images_per_s=self.images_per_s(finished),
            )
        )
        self._unlogged.clear()
