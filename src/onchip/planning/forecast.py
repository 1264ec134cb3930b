"""What a job would need of its target, in memory and at the least in time, without running it."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from onchip.core import notes
from onchip.hardware import chips
from onchip.training import features, memory
from onchip.training.flops import TRAINING_PASSES
from onchip.training.job import Stage, TrainSetup
from onchip.training.loader import ExampleSource
from onchip.training.memory import BatchSizeFinder, MemoryEstimate
from onchip.training.schedule import PhaseSchedule


@dataclasses.dataclass(frozen=True)
class Forecast:
    need: MemoryEstimate
    """Of the most demanding program."""
    least_s: float | None
    """The matrix arithmetic at the chips' peak rate, which no run reaches."""


def forecast(sizer: BatchSizeFinder) -> Forecast:
    job = sizer.job
    needs, flops = [], 0.0
    on_pixels = [course for course in job.courses if course.phase.inputs == "pixels"]
    if on_pixels:
        needs.append(sizer.measure(sizer.batch_size, job.accumulate))
        flops += sum(_flops(job, course, needs[0]) for course in on_pixels)
    for course in job.courses:
        if course.phase.inputs == "features":
            needs += _on_features(job, course)
            flops += job.forward_flops * sum(map(len, job.stores.values()))
    chip = chips.chip_for(job.target.devices[0].device_kind)
    peak = chip and chip.peak_flops[job.target.precision] * len(job.target.devices)
    return Forecast(memory.largest_estimate(needs), flops / peak if peak else None)


def _flops(job: TrainSetup, course: PhaseSchedule, need: MemoryEstimate) -> float:
    """The textbook count includes gradients that nobody needs, and the compiler's other work."""
    a_step: float = job.forward_flops * TRAINING_PASSES * course.phase.batch_size
    if need.flops:
        a_step = min(a_step, need.flops * job.accumulate * len(job.target.devices))
    return a_step * (course.last - course.first)


def _on_features(job: TrainSetup, course: PhaseSchedule) -> Iterator[MemoryEstimate]:
    notes.say("Compiling the network that computes features, and the step that fits them.")
    stage = stage_of(job, course)
    yield memory.estimate_program(features.extractor_for(job).compile)
    yield memory.estimate_phase(stage)


def stage_of(job: TrainSetup, course: PhaseSchedule) -> Stage:
    """The stage that `train` would make, with blank features where it computes them."""
    if course.phase.inputs == "pixels":
        return job.on_pixels(course)
    classifier = features.classifier_of(job.network).classifier
    kernel: jax.ShapeDtypeStruct = job.network.shapes[0][f"{classifier}.kernel"]
    blank: dict[str, ExampleSource] = {
        split: features.Features(
            np.broadcast_to(np.float32(0), (len(store), kernel.shape[0])), store.labels
        )
        for split, store in job.stores.items()
    }
    return features.on_features(job, course, blank)
