"""`--profile`: a listener that traces some steps of the last phase for the profile viewer."""

import time
from pathlib import Path

import jax

from onchip.core import notes
from onchip.training.callbacks import Event, PhaseStarted, Trained
from onchip.training.clock import Clock
from onchip.training.schedule import PhaseSchedule

WARM_UP_STEPS = 5
# A trace ends after the most steps, or once it has the fewest and has lasted this long.
FEWEST_STEPS, MOST_STEPS, ENOUGH_SECONDS = 3, 100, 2.0


class Profiler:
    def __init__(self, folder: Path, course: PhaseSchedule, clock: Clock) -> None:
        self._folder, self._course, self._clock = folder, course, clock
        self._phase_start: int | None = None
        self._began: tuple[int, float] | None = None
        self._step, self._done = 0, False

    @property
    def running(self) -> bool:
        return self._began is not None

    def listen(self, event: Event) -> None:
        course = self._course
        if isinstance(event, PhaseStarted) and event.first_step == course.first:
            self._phase_start = event.step
        if self._done or self._phase_start is None or not isinstance(event, PhaseStarted | Trained):
            return
        self._step = step = event.step
        if self._began:
            steps, seconds = step - self._began[0], time.monotonic() - self._began[1]
            enough = steps >= MOST_STEPS or (steps >= FEWEST_STEPS and seconds >= ENOUGH_SECONDS)
            if enough or step == course.last:
                self.close()
            return
        # Events trail the device, so a short phase is traced from its start.
        last_chance = course.last - step <= MOST_STEPS + course.log_every
        if step < course.last and (last_chance or step >= self._phase_start + WARM_UP_STEPS):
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
