"""A run's ingredients, and each phase bound to its network and data."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from onchip.data.augment import augmented, to_input
from onchip.hardware.target import Target
from onchip.inference.evaluate import Evaluator
from onchip.models import layers
from onchip.models.network import Network
from onchip.ops.context import Compute
from onchip.recipes.recipe import Recipe
from onchip.runs.model import ModelCard, Weights
from onchip.training.flops import TRAINING_PASSES, forward_flops
from onchip.training.loader import DeviceLoader, ExampleSource
from onchip.training.schedule import PhaseSchedule, schedule_phases
from onchip.training.step import Step

LONG_DISPATCH = 32
WHITENING_PIXELS = 400_000
SHORT_STEP_FLOPS = {"cpu": 1e9, "gpu": 5e10, "tpu": 5e10}
"""A step with less work than this takes little longer than starting it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainSetup:
    recipe: Recipe
    card: ModelCard
    network_for: Callable[[Compute], Network]
    stores: Mapping[str, ExampleSource]
    """The labelled splits: train, and val, test or both."""
    plain_train: ExampleSource | None = None
    """For features, where `stores` holds the training images larger, to crop them at random."""
    target: Target
    max_steps: int | None = None
    accumulate: int = 1

    @functools.cached_property
    def network(self) -> Network:
        return self.network_for(Compute.on(self.target))

    @functools.cached_property
    def forward_flops(self) -> int:
        return forward_flops(self.network_for(Compute(plain=True)), self.card.preprocess.shape)

    @functools.cached_property
    def courses(self) -> list[PhaseSchedule]:
        return schedule_phases(self.recipe.phase, len(self.stores["train"]), self.max_steps)

    @property
    def plain_stores(self) -> Mapping[str, ExampleSource]:
        return {**self.stores, "train": self.plain_train or self.stores["train"]}

    @property
    def watched_split(self) -> str:
        """Scored as training goes. Nothing is ever chosen by it when it is test."""
        return "val" if "val" in self.stores else "test"

    @property
    def result_split(self) -> str:
        return "test" if "test" in self.stores else "val"

    def first_weights(self) -> tuple[Weights, Weights]:
        params, state = self.network.init(self.recipe.seed)
        return params, layers.fit_whitening(state, self._sample)

    def _sample(self) -> np.ndarray:
        """Normalised images from all through the training set."""
        train, preprocess = self.stores["train"], self.card.preprocess
        count = min(len(train), 1 + WHITENING_PIXELS // (train.shape[0] * train.shape[1]))
        pixels = train.read(np.linspace(0, len(train) - 1, count, dtype=np.int64))[0]
        return (pixels - np.array(preprocess.mean)) / np.array(preprocess.std)

    def to_input(self, pixels: jax.Array) -> jax.Array:
        return to_input(pixels, self.card.preprocess)

    def on_pixels(self, course: PhaseSchedule) -> "Stage":
        def to_inputs(pixels: jax.Array, aspects: jax.Array, key: jax.Array) -> jax.Array:
            return augmented(pixels, aspects, key, self.recipe.augment, self.card.preprocess)

        return Stage(self, course, self.network, self.stores, to_inputs, self.to_input)


@dataclasses.dataclass(frozen=True)
class Stage:
    """A phase with the network it trains and the examples it trains on."""

    job: TrainSetup
    course: PhaseSchedule
    network: Network
    sources: Mapping[str, ExampleSource]
    training_inputs: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
    plain_inputs: Callable[[jax.Array], jax.Array]

    @functools.cached_property
    def feed(self) -> DeviceLoader:
        job = self.job
        classes = len(job.card.classes)
        return DeviceLoader(
            self.sources["train"], self.course, job.target, job.recipe.seed, classes
        )

    @functools.cached_property
    def evaluator(self) -> Evaluator:
        held_out = (source for split, source in self.sources.items() if split != "train")
        return Evaluator(self.network, self.plain_inputs, self.job.target, max(held_out, key=len))

    def dispatch_lengths(self) -> list[int]:
        course, target = self.course, self.job.target
        on_pixels = course.phase.inputs == "pixels"
        convolves = on_pixels and any(shape.ndim == 4 for shape in self.network.shapes[0].values())
        # A CPU runs convolutions slower inside a loop.
        if (target.platform == "cpu" and convolves) or not self.feed.resident:
            return [1]
        flops = self.job.forward_flops * TRAINING_PASSES * course.phase.batch_size * on_pixels
        length = min(LONG_DISPATCH, course.next_evaluation(course.first) - course.first)
        short = flops / len(target.devices) < SHORT_STEP_FLOPS[target.platform]
        return [length, 1] if short and length >= 4 else [1]

    def lower(self, state: Any, length: int) -> jax.stages.Lowered:
        step = Step(
            phase=self.course.phase,
            network=self.network,
            target=self.job.target,
            example_shape=self.sources["train"].shape,
            to_inputs=self.training_inputs,
            accumulate=self.job.accumulate if self.course.phase.inputs == "pixels" else 1,
        )
        return step.lower(state, self.feed.shapes(), length)
