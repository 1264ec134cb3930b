"""What a setup would need of its target, in memory and at the least in time, without running it."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from onchip.core import notes
from onchip.hardware import chips
from onchip.models.network import TRAINING_PASSES
from onchip.training import features, memory
from onchip.training.memory import BatchSizeFinder, MemoryEstimate
from onchip.training.schedule import PhaseSchedule
from onchip.training.setup import PhaseSetup, TrainSetup


@dataclasses.dataclass(frozen=True)
class Forecast:
    need: MemoryEstimate
    """Of the most demanding program."""
    least_s: float | None
    """The matrix arithmetic at the chips' peak rate, which no run reaches."""


def forecast(sizer: BatchSizeFinder) -> Forecast:
    setup = sizer.setup
    needs, flops = [], 0.0
    on_pixels = [schedule for schedule in setup.schedules if schedule.phase.inputs == "pixels"]
    if on_pixels:
        needs.append(sizer.measure(sizer.batch_size, setup.config.accumulate))
        flops += sum(_flops(setup, schedule, needs[0]) for schedule in on_pixels)
    for schedule in setup.schedules:
        if schedule.phase.inputs == "features":
            needs += _on_features(setup, schedule)
            flops += setup.forward_flops * sum(map(len, setup.stores.values()))
    chip = chips.chip_for(setup.target.devices[0].device_kind)
    peak = chip and chip.peak_flops[setup.target.precision] * len(setup.target.devices)
    return Forecast(memory.largest_estimate(needs), flops / peak if peak else None)


def _flops(setup: TrainSetup, schedule: PhaseSchedule, need: MemoryEstimate) -> float:
    """The textbook count includes gradients that nobody needs, and the compiler's other work."""
    a_step: float = setup.forward_flops * TRAINING_PASSES * schedule.phase.batch_size
    if need.flops:
        a_step = min(a_step, need.flops * setup.config.accumulate * len(setup.target.devices))
    return a_step * (schedule.last - schedule.first)


def _on_features(setup: TrainSetup, schedule: PhaseSchedule) -> Iterator[MemoryEstimate]:
    notes.say("Compiling the network that computes features, and the step that fits them.")
    phase_setup = stage_of(setup, schedule)
    yield memory.estimate_program(features.extractor_for(setup).compile)
    yield memory.estimate_phase(phase_setup)


def stage_of(setup: TrainSetup, schedule: PhaseSchedule) -> PhaseSetup:
    """The phase_setup that `train` would make, with blank features where it computes them."""
    if schedule.phase.inputs == "pixels":
        return setup.on_pixels(schedule)
    classifier = features.classifier_of(setup.network).classifier
    kernel: jax.ShapeDtypeStruct = setup.network.shapes[0][f"{classifier}.kernel"]
    blank = {
        split: features.Features(
            np.broadcast_to(np.float32(0), (len(store), kernel.shape[0])),
            store.labels,
            np.ones(len(store), bool),
        )
        for split, store in setup.stores.items()
    }
    return features.on_features(setup, schedule, blank)
