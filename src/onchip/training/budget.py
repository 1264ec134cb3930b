"""`--minutes`: times the last phase's steps, and works out how many of them fit."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from onchip.core.progress import waiting
from onchip.data.batches import to_host
from onchip.recipes.recipe import MAX_STEPS, Recipe
from onchip.runtime import notes
from onchip.runtime.threads import prefetch
from onchip.training.context import TrainContext
from onchip.training.schedule import PhaseSchedule
from onchip.training.setup import TrainSetup
from onchip.training.step import State, StepInputs
from onchip.training.trainer import CompiledPhase, on_devices

TRIAL_SHARE, MAX_TRIAL_S = 0.05, 15.0
"""The steps are timed for this share of the budget, and at most this long."""
TRIAL_IMAGES = 256
LAST_TRAIN_IMAGES = 512
"""About how many training images pass through the finished model, to tell unknown images by."""
REPORT_S, REPORT_COMPILE_SHARE = 0.5, 0.2
"""Saving and reporting take about this long, plus this share of the time to compile so far."""
UNTIMED_SHARE = 0.02
"""Of the time left, for checkpoints and logs."""
MIN_FINE_TUNING_S = 20.0


@dataclasses.dataclass(frozen=True)
class TimeBudget:
    """Fixes the length of a run's last phase on pixels."""

    setup: TrainSetup
    context: TrainContext
    seconds_left: Callable[[], float]
    store: Callable[[Recipe], None]
    """Is given the recipe with that length, so that a resume repeats it."""

    def leaves_out(self, schedule: PhaseSchedule) -> bool:
        """Whether to drop `schedule`, if it follows others and compiling would use up the time."""
        needed = MIN_FINE_TUNING_S + 2 * self.context.clock.spent()["compile"]
        if not (schedule.index and any(self.context.group.gather(self.seconds_left() < needed))):
            return False
        notes.note("--minutes leaves too little time for the last phase, so it is left out.")
        recipe = self.setup.recipe
        self.store(dataclasses.replace(recipe, phase=recipe.phase[: schedule.index]))
        return True

    def fitted(self, phase: CompiledPhase) -> CompiledPhase:
        """`phase` with as many steps as fit, and a copy of its state, which timing uses up."""
        with self.context.clock.doing("startup"), waiting("timing the steps"):
            copy = to_host(phase.state)
            steps = steps_that_fit(self.setup, phase, self.seconds_left(), self.context)
        schedule = phase.schedule.with_length(max(1, steps))
        length = {"steps": schedule.length, "epochs": None, "min_steps": None}
        self.store(self.setup.recipe.with_last_pixel_phase(**length))
        if steps < 1:
            notes.warn("--minutes is used up before training starts, so it takes only one step.")
        else:
            epochs = schedule.epoch(schedule.first + steps)
            notes.note(f"--minutes allows {steps:,} steps, which are {epochs:,.1f} epochs.")
        loader, state = phase.loader.rescheduled(schedule), on_devices(copy, self.setup.target)
        return dataclasses.replace(phase, loader=loader, state=state)


def steps_that_fit(
    setup: TrainSetup,
    phase: CompiledPhase,
    seconds_left: float,
    context: TrainContext,
) -> int:
    """Time steps and an evaluation, and fit the phase into the time that is then left.

    Args:
        setup: What is trained.
        phase: The run's last phase. Its state is used up.
        seconds_left: Until the run must have ended.
        context: The hosts, which all get the same answer, and the clock.

    Returns:
        The number of steps, which is 0 or less if none fits.
    """
    schedule, programs, state = phase.schedule, phase.programs, phase.state
    deadline = time.perf_counter() + seconds_left
    trial_s = min(MAX_TRIAL_S, TRIAL_SHARE * 60 * (setup.config.minutes or 0))
    gap = schedule.next_evaluation(schedule.first) - schedule.first
    per_image = _evaluation_seconds(setup, phase)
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
        2 * sizes.get("val", 0) + sizes[setup.result_split] + min(sizes["train"], LAST_TRAIN_IMAGES)
    )
    compile_share = REPORT_COMPILE_SHARE * (2 if setup.distillation else 1)
    reserve = per_image * last_images + REPORT_S + compile_share * context.clock.spent()["compile"]
    left = (deadline - time.perf_counter() - reserve) * (1 - UNTIMED_SHARE)
    return min(*context.group.gather(int(left / per_step)), MAX_STEPS - schedule.first)


def _inputs(phase: CompiledPhase) -> Any:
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


def _evaluation_seconds(setup: TrainSetup, phase: CompiledPhase) -> float:
    """For one image, on as much of the held-out split as it takes to tell."""
    evaluator, state = phase.evaluator, phase.state
    store = setup.stores[setup.monitored_split]
    sample = store.take(np.arange(min(len(store), max(TRIAL_IMAGES, evaluator.batch_size))))
    list(evaluator.run(state.variables, sample.take(np.arange(1))))  # This loads the program.
    began = time.perf_counter()
    setup.task.evaluate(evaluator.run(state.variables, sample))
    return (time.perf_counter() - began) / len(sample)
