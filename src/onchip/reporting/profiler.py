"""`--profile`: a callback that traces some steps of the last phase for the profile viewer."""

import time
from pathlib import Path
from typing import Any

import jax

from onchip.core import notes
from onchip.training.callbacks import Callback, PhaseInfo, TrainMetrics
from onchip.training.context import Clock
from onchip.training.schedule import PhaseSchedule

WARM_UP_STEPS = 5
# A trace ends after MAX_STEPS, or after both MIN_STEPS and ENOUGH_SECONDS.
MIN_STEPS, MAX_STEPS, ENOUGH_SECONDS = 3, 100, 2.0


class Profiler(Callback):
    def __init__(self, folder: Path, schedule: PhaseSchedule, clock: Clock) -> None:
        self._folder, self._schedule, self._clock = folder, schedule, clock
        self._phase_start: int | None = None
        self._began: tuple[int, float] | None = None
        self._step, self._done = 0, False

    @property
    def running(self) -> bool:
        return self._began is not None

    def on_phase_start(self, phase: PhaseInfo) -> None:
        if phase.first_step == self._schedule.first:
            self._phase_start = phase.step
        self._at_step(phase.step)

    def on_log(self, log: TrainMetrics) -> None:
        self._at_step(log.step)

    def on_end(self, record: dict[str, Any]) -> None:
        self.close()

    def _at_step(self, step: int) -> None:
        if self._done or self._phase_start is None:
            return
        schedule, self._step = self._schedule, step
        if self._began:
            steps, seconds = step - self._began[0], time.monotonic() - self._began[1]
            enough = steps >= MAX_STEPS or (steps >= MIN_STEPS and seconds >= ENOUGH_SECONDS)
            if enough or step == schedule.last:
                self.close()
            return
        # Metrics arrive after their steps have run, so a short phase is traced from its start.
        last_chance = schedule.last - step <= MAX_STEPS + schedule.log_every
        if step < schedule.last and (last_chance or step >= self._phase_start + WARM_UP_STEPS):
            self._start()

    def _start(self) -> None:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # Tracing every Python call would slow what is measured.
        with self._clock.doing("reporting"):
            jax.profiler.start_trace(self._folder, profiler_options=options)
        self._began = self._step, time.monotonic()

    def close(self) -> None:
        began, self._began, self._done = self._began, None, True
        if began:
            with self._clock.doing("reporting"):
                jax.profiler.stop_trace()
            notes.note(
                f"Steps {began[0] + 1:,} to {self._step:,} were profiled, which slowed them. "
                "`onchip board` shows the trace under Profile."
            )
