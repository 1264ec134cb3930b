"""The loop: takes one phase from its current step to its last."""

import dataclasses
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import jax

from onchip.training.callbacks import Listener
from onchip.training.checkpoint import Saver
from onchip.training.clock import Clock
from onchip.training.loader import DeviceLoader, prefetch
from onchip.training.metrics import MetricsBuffer
from onchip.training.signals import Signals, Stop
from onchip.training.state import State
from onchip.training.step import StepInputs


@dataclasses.dataclass(frozen=True, kw_only=True)
class Surroundings:
    """What a run's phases share."""

    clock: Clock
    signals: Signals
    saver: Saver
    emit: Listener
    placed: set[Any] = dataclasses.field(default_factory=set)
    """The devices that held the steps' results, read from the arrays."""


@dataclasses.dataclass(kw_only=True)
class Loop:
    programs: dict[int, Any]
    """Compiled dispatches, by the number of steps each takes. One of them takes a single step."""
    feed: DeviceLoader
    state: State
    step: int
    around: Surroundings
    evaluate: Callable[[State, int], None]
    save: Callable[[State, int], None]

    def __post_init__(self) -> None:
        self.course = self.feed.course
        self.tally = MetricsBuffer(self.course, self.step, self.around.clock, self.around.emit)
        self._unused = set(self.programs)

    def run(self) -> None:
        around = self.around
        starts = self.feed.starts(self.step)
        with around.signals.held(), around.clock.doing("steps"):
            try:
                self._evaluate_if_due()
                with prefetch(self.feed.window, starts) as windows:
                    for first in starts:
                        window = self._receive(windows)
                        self._work_through(window, min(first + self.feed.length, self.course.last))
            except Stop:
                self._checkpoint()
                raise
            self._checkpoint()

    def _receive(self, windows: Iterator[Future[StepInputs]]) -> StepInputs:
        future = next(windows)
        if future.done():
            return future.result()
        # Only the time that is left once the device has run dry is time lost to the data.
        self.tally.settle()
        with self.around.clock.doing("waiting"):
            return future.result()

    def _work_through(self, window: StepInputs, end: int) -> None:
        longest = max(self.programs)
        while self.step < end:
            edge = min(end, self.course.next_evaluation(self.step))
            while self.step < edge:
                with jax.profiler.StepTraceAnnotation("train", step_num=self.step):
                    self._dispatch(window, longest if self.step + longest <= edge else 1)
                self.around.signals.after_dispatch()
                if self.around.saver.due():
                    self._checkpoint()
            self._evaluate_if_due()

    def _dispatch(self, window: StepInputs, length: int) -> None:
        self.state, reports = self.programs[length](self.state, window)
        self.step += length
        self.tally.add(reports)
        if length not in self._unused:
            self.tally.settle(leave=1)
            return
        self._unused.remove(length)
        self.around.placed.update(reports.sharding.device_set)
        self.tally.settle()
        if length == max(self.programs):
            self.tally.warmed_up()

    def _evaluate_if_due(self) -> None:
        if self.course.evaluates_at(self.step):
            self.tally.settle()
            with self.around.clock.doing("evaluation"):
                self.evaluate(self.state, self.step)

    def _checkpoint(self) -> None:
        self.tally.settle()
        with self.around.clock.doing("checkpoints"):
            self.save(self.state, self.step)
