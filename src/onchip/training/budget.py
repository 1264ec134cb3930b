"""`--minutes`: times the last phase's steps, and works out how many of them fit."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from onchip.core import notes
from onchip.core.progress import waiting
from onchip.core.validation import to_dict
from onchip.data.batches import prefetch, to_host
from onchip.recipes.recipe import MAX_STEPS
from onchip.training.context import TrainContext
from onchip.training.recorder import RunRecorder
from onchip.training.result import MIN_REFERENCE_IMAGES
from onchip.training.schedule import PhaseSchedule
from onchip.training.setup import PhaseSetup, TrainSetup
from onchip.training.step import State, StepInputs

TRIAL_SHARE, MAX_TRIAL_S = 0.05, 15.0
"""The steps are timed for this share of the budget, and at most this long."""
TRIAL_IMAGES = 256
REPORT_S, REPORT_COMPILE_SHARE = 0.5, 0.2
"""Saving and reporting take about this long, plus this share of the time to compile so far."""
UNTIMED_SHARE = 0.02
"""Of the time left, for checkpoints and logs."""
MIN_FINE_TUNING_S = 20.0


@dataclasses.dataclass(frozen=True)
class TimeBudget:
    """Fixes the length of the run's last phase once, and stores it, so that a resume repeats it."""

    setup: TrainSetup
    context: TrainContext
    recorder: RunRecorder | None

    def decides(self, schedule: PhaseSchedule) -> bool:
        """Whether this phase's length is still to be fixed."""
        wanted = self.setup.config.minutes and schedule.phase.inputs == "pixels"
        unfixed = self.recorder and not self.recorder.record.get("schedule_fixed")
        return bool(wanted and unfixed and schedule is self.setup.schedules[-1])

    def leaves_out(self, schedule: PhaseSchedule) -> bool:
        """Drop a last phase that follows others, if compiling it would use up the time."""
        if not (self.decides(schedule) and schedule.first):
            return False
        needed = MIN_FINE_TUNING_S + 2 * self.context.clock.spent()["compile"]
        if not any(self.context.group.gather(self._seconds_left() < needed)):
            return False
        notes.note("--minutes leaves too little time for the last phase, so it is left out.")
        self.setup.schedules.pop()
        self._store_schedule()
        return True

    def set_length(self, phase: PhaseSetup, programs: dict[int, Any], state: State) -> State:
        """Give `phase` as many steps as fit. Timing them uses up `state`, so a copy is returned."""
        with self.context.clock.doing("startup"), waiting("timing the steps"):
            copy = to_host(state)
            steps = steps_that_fit(phase, programs, state, self._seconds_left(), self.context)
        phase.set_length(max(1, steps))
        self._store_schedule()
        if steps < 1:
            notes.warn("--minutes is used up before training starts, so it takes only one step.")
        else:
            epochs = phase.schedule.epoch(phase.schedule.first + steps)
            notes.note(f"--minutes allows {steps:,} steps, which are {epochs:,.1f} epochs.")
        return copy

    def _seconds_left(self) -> float:
        assert self.recorder and self.setup.config.minutes
        return 60 * self.setup.config.minutes - self.recorder.seconds()

    def _store_schedule(self) -> None:
        assert self.recorder
        phases = tuple(schedule.phase for schedule in self.setup.schedules)
        settings = to_dict(dataclasses.replace(self.setup.recipe, phase=phases))
        self.recorder.update(settings=settings, schedule_fixed=True)


def steps_that_fit(
    phase: PhaseSetup,
    programs: dict[int, Any],
    state: State,
    seconds_left: float,
    context: TrainContext,
) -> int:
    """Time steps and an evaluation, and fit the phase into the time that is then left.

    Args:
        phase: The run's last phase, compiled and with its data loaded.
        programs: Its compiled programs, by the number of steps that each takes.
        state: Its first state on the devices, which is used up.
        seconds_left: Until the run must have ended.
        context: The hosts, which all get the same answer, and the clock.

    Returns:
        The number of steps, which is 0 or less if none fits.
    """
    setup, schedule, deadline = phase.setup, phase.schedule, time.perf_counter() + seconds_left
    trial_s = min(MAX_TRIAL_S, TRIAL_SHARE * 60 * (setup.config.minutes or 0))
    gap = schedule.next_evaluation(schedule.first) - schedule.first
    per_image = _evaluation_seconds(phase, state)
    longest = max(programs)
    with contextlib.closing(_inputs(phase)) as inputs:
        # Steps that do not fill a long dispatch before an evaluation are taken one at a time.
        per_step, singly = 0.0, gap % longest / gap
        for length, share in ((longest, 1 - singly), (1, singly)):
            if share:
                state, seconds = _time(programs[length], state, inputs, trial_s * share, context)
                per_step += share * seconds / length
    sizes = {split: len(store) for split, store in setup.stores.items()}
    every = float(schedule.phase.evaluate_every or schedule.steps_per_epoch)
    per_step += per_image * sizes[setup.monitored_split] / every
    last_images = (
        2 * sizes.get("val", 0)
        + sizes[setup.result_split]
        + min(sizes["train"], MIN_REFERENCE_IMAGES)
    )
    compile_share = REPORT_COMPILE_SHARE * (2 if setup.distillation else 1)
    reserve = per_image * last_images + REPORT_S + compile_share * context.clock.spent()["compile"]
    left = (deadline - time.perf_counter() - reserve) * (1 - UNTIMED_SHARE)
    return min(*context.group.gather(int(left / per_step)), MAX_STEPS - schedule.first)


def _inputs(phase: PhaseSetup) -> Any:
    """Inputs for one dispatch after another, read as training will read them."""
    loader, first = phase.loader, phase.schedule.first
    if loader.resident:
        yield from itertools.repeat(loader.block(first))
    with prefetch(loader.block, itertools.count(first)) as blocks:
        for block in blocks:
            yield block.result()


def _time(
    program: Any, state: State, inputs: Iterator[StepInputs], seconds: float, context: TrainContext
) -> tuple[State, float]:
    """The state after running `program` for about `seconds`, and its seconds for one dispatch."""
    count, each = 1, 0.0
    for _ in range(3):  # The first run loads the program, and the second sizes the third.
        began, running = time.perf_counter(), None
        for _ in range(count):
            block = next(inputs)
            # Each dispatch repeats the block's first steps. The copy is donated in its place.
            step = jax.device_put(block.first_step, may_alias=False)
            state, metrics = program(state._replace(step=step), block)
            jax.block_until_ready(running)
            running = metrics
        jax.block_until_ready(running)
        warm, each = each > 0, (time.perf_counter() - began) / count
        count = min(context.group.gather(max(2, int(seconds / each)))) if warm else 2
        context.signals.check()
    return state, each


def _evaluation_seconds(phase: PhaseSetup, state: State) -> float:
    """For one image, on as much of the held-out split as it takes to tell."""
    setup, evaluator = phase.setup, phase.evaluator
    store = setup.stores[setup.monitored_split]
    sample = store.take(np.arange(min(len(store), max(TRIAL_IMAGES, evaluator.batch_size))))
    list(evaluator.run(state.variables, sample.take(np.arange(1))))  # This loads the program.
    began = time.perf_counter()
    setup.task.evaluate(evaluator.run(state.variables, sample))
    return (time.perf_counter() - began) / len(sample)
