"""The programs that `onchip train` and `onchip eval` compile, on arrays held in memory."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.cases import ENDLESS, Case
from benchmarks.contestants.runner import Runner
from onchip.core.images import ImageClass
from onchip.hardware import chips
from onchip.hardware.select import select
from onchip.models.registry import build
from onchip.recipes.recipe import Recipe
from onchip.recipes.resolve import preprocess_for
from onchip.runs.model import ModelCard, Weights
from onchip.training import state
from onchip.training.clock import Clock
from onchip.training.flops import TRAINING_PASSES
from onchip.training.job import TrainSetup
from onchip.training.metrics import MetricsBuffer

BATCHES = 4
SMALL_BATCHES = 64


@dataclasses.dataclass(frozen=True)
class Pixels:
    """A `training.feed.Source`."""

    pixels: np.ndarray
    labels: np.ndarray
    kind: str = "memory"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pixels.shape[1:]

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        return self.pixels[rows], self.labels[rows], np.ones(len(rows), np.float32)


def prepare(case: Case, variant: str, device: str, batch: int) -> Runner:
    recipe = case.settings(batch, device)
    endless = dataclasses.replace(recipe.phase[0], epochs=None, steps=ENDLESS)
    source = Pixels(*case.examples(batch * (SMALL_BATCHES if case.small else BATCHES)))
    job = job_for(dataclasses.replace(recipe, phase=(endless,)), source, case.classes, device)
    weights = job.network.init(0)
    chip = chips.chip_for(job.target.devices[0].device_kind)
    facts = {
        "precision": job.target.precision,
        "flops_per_image": job.forward_flops * (TRAINING_PASSES if case.training else 1),
        "peak_flops": chip.peak_flops.get(job.target.precision) if chip else None,
    }
    if not case.training:
        advance, program = _inference(job, weights)
        return Runner(advance, facts, program=program.as_text)
    training = Training(job, weights)
    return Runner(training.advance, facts, program=training.program.as_text)


def job_for(
    recipe: Recipe, source: Pixels, classes: int, device: str, precision: str = "auto"
) -> TrainSetup:
    height, width, channels = source.shape
    card = ModelCard(
        architecture=str(recipe.model.architecture),
        options=recipe.model.options,
        head=recipe.model.two_class_head if classes == 2 else "logits",
        classes=tuple(ImageClass.of(str(number)) for number in range(classes)),
        preprocess=preprocess_for(recipe.input, (height, width, channels), None),
    )
    return TrainSetup(
        recipe=recipe,
        card=card,
        network_for=functools.partial(build, card),
        stores={"train": source, "test": source},
        target=select(device, count=1, precision=precision),
    )


class Training:
    """Dispatches as `training.loop.Loop` does, without evaluations and checkpoints."""

    def __init__(self, job: TrainSetup, weights: tuple[Weights, Weights]) -> None:
        course = job.courses[0]
        stage = job.on_pixels(course)
        first = state.fresh(course.phase, *weights, job.recipe.seed, 0)
        self._length = max(stage.dispatch_lengths())
        self.program = stage.lower(first, self._length).compile()
        self._feed, self._step = stage.feed, 0
        self._feed.load()
        self._state = state.to_device(first, job.target.replicated)
        self.events: list = []
        self._tally = MetricsBuffer(course, 0, Clock(time.perf_counter()), self.events.append)

    def advance(self, steps: int) -> int:
        start = self._step
        while self._step < start + steps:
            if self._step % self._feed.length == 0:
                self._window = self._feed.window(self._step)
            self._state, reports = self.program(self._state, self._window)
            self._step += self._length
            self._tally.add(reports)
            self._tally.settle(leave=1)
        self._tally.settle()
        jax.block_until_ready(self._state)
        return (self._step - start) * self._feed.batch_size


def _inference(
    job: TrainSetup, weights: tuple[Weights, Weights]
) -> tuple[Callable[[int], int], Any]:
    evaluator, source = job.on_pixels(job.courses[0]).evaluator, job.stores["test"]
    evaluator.keep(source)
    on_device = jax.device_put(weights, job.target.replicated)

    def advance(steps: int) -> int:
        done = 0
        while done < steps * evaluator.batch_size:
            done += sum(len(batch.rows) for batch in evaluator.batches(on_device, source))
        return done

    return advance, evaluator.compile()
