"""`--profile`: a callback that traces some steps of the last phase for the profile viewer."""

import time
from pathlib import Path
from typing import Any

import jax

from onchip.core.clock import Clock
from onchip.runtime import notes
from onchip.training.callbacks import Callback, PhaseInfo, TrainMetrics
from onchip.training.schedule import PhaseSchedule

WARM_UP_STEPS = 5
# A trace ends after MAX_STEPS, or after both MIN_STEPS and ENOUGH_SECONDS.
MIN_STEPS, MAX_STEPS, ENOUGH_SECONDS = 3, 100, 2.0


class Profiler(Callback):
    def __init__(self, folder: Path, schedules: list[PhaseSchedule], clock: Clock) -> None:
        self._folder, self._schedules, self._clock = folder, schedules, clock
        self._phase: PhaseInfo | None = None
        self._began: tuple[int, float] | None = None
        self._step, self._done = 0, False

    @property
    def running(self) -> bool:
        return self._began is not None

    def on_phase_start(self, phase: PhaseInfo) -> None:
        if not self._schedules:
            self._start()  # There are no steps, so it traces the work on features.
        elif phase.inputs == "pixels" and phase.first_step == self._schedules[-1].first:
            self._phase = phase
        self._at_step(phase.step)

    def on_log(self, log: TrainMetrics) -> None:
        self._at_step(log.step)

    def on_end(self, record: dict[str, Any]) -> None:
        self.close()

    def _at_step(self, step: int) -> None:
        if self._done or self._phase is None:
            return
        last, self._step = self._phase.last_step, step
        if self._began:
            steps, seconds = step - self._began[0], time.monotonic() - self._began[1]
            enough = steps >= MAX_STEPS or (steps >= MIN_STEPS and seconds >= ENOUGH_SECONDS)
            if enough or step == last:
                self.close()
            return
        # Metrics arrive after their steps have run, so a short phase is traced from its start.
        last_chance = last - step <= MAX_STEPS + self._schedules[-1].log_every
        if step < last and (last_chance or step >= self._phase.step + WARM_UP_STEPS):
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
            work = f"Steps {began[0] + 1:,} to {self._step:,}" if self._phase else "The features"
            notes.note(
                f"{work} were profiled, which slowed them. "
                "`onchip board` shows the trace under Profile."
            )
