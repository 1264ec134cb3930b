"""The programs that `onchip train` and `onchip eval` compile, on arrays held in memory."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from benchmarks.cases import ENDLESS, Case
from benchmarks.contestants.runner import Runner
from onchip.core.images import ImageClass
from onchip.data.prepare import Prepared
from onchip.data.store import Store, memory_store
from onchip.hardware import chips
from onchip.hardware.select import select
from onchip.models.network import TRAINING_PASSES
from onchip.recipes.recipe import Recipe
from onchip.recipes.resolve import preprocess_for
from onchip.runs.model import ModelCard, Weights
from onchip.training.context import Clock, TrainContext
from onchip.training.metrics import MetricsBuffer
from onchip.training.setup import TrainSetup
from onchip.training.trainer import Trainer

BATCHES = 4
SMALL_BATCHES = 64


def prepare(case: Case, variant: str, device: str, batch: int) -> Runner:
    recipe = case.settings(batch, device)
    endless = dataclasses.replace(recipe.phase[0], epochs=None, steps=ENDLESS)
    source = memory_store(*case.examples(batch * (SMALL_BATCHES if case.small else BATCHES)))
    setup = job_for(dataclasses.replace(recipe, phase=(endless,)), source, case.classes, device)
    weights = setup.network.init(0)
    chip = chips.chip_for(setup.target.devices[0].device_kind)
    facts = {
        "precision": setup.target.precision,
        "flops_per_image": setup.forward_flops * (TRAINING_PASSES if case.training else 1),
        "peak_flops": chip.peak_flops.get(setup.target.precision) if chip else None,
    }
    if not case.training:
        advance, program = _inference(setup, weights)
        return Runner(advance, facts, program=program.as_text)
    training = Training(setup, weights)
    return Runner(training.advance, facts, program=training.program.as_text)


def job_for(
    recipe: Recipe, source: Store, classes: int, device: str, precision: str = "auto"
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
        data=Prepared.of_stores(card.classes, {"train": source, "test": source}),
        target=select(device, count=1, precision=precision),
    )


class Training:
    """Dispatches as `Trainer.run_steps` does, without evaluations and checkpoints."""

    def __init__(self, setup: TrainSetup, weights: tuple[Weights, Weights]) -> None:
        phase, trainer = setup.on_pixels(setup.schedules[0]), Trainer(setup, TrainContext())
        self._length = max(phase.dispatch_lengths())
        self.program = phase.lower(self._length).compile()
        self._loader, self._step = phase.loader, 0
        self._loader.load()
        first = phase.step.new_state(weights, setup.recipe.seed, 0)
        trainer.set_state(first, phase.step.lower_init().compile())
        self._state = trainer.state
        self.events: list = []
        self._metrics = MetricsBuffer(phase.schedule, 0, Clock(), setup.task.step_metric)

    def advance(self, steps: int) -> int:
        start = self._step
        while self._step < start + steps:
            if self._step % self._loader.block_steps == 0:
                self._inputs = self._loader.block(self._step)
            self._state, metrics = self.program(self._state, self._inputs)
            self._step += self._length
            self._metrics.add(metrics)
            self.events += self._metrics.flush(keep=1)
        self.events += self._metrics.flush()
        jax.block_until_ready(self._state)
        return (self._step - start) * self._loader.batch_size


def _inference(
    setup: TrainSetup, weights: tuple[Weights, Weights]
) -> tuple[Callable[[int], int], Any]:
    evaluator, source = setup.on_pixels(setup.schedules[0]).evaluator, setup.stores["test"]
    evaluator.keep(source)
    on_device = jax.device_put(weights, setup.target.replicated)

    def advance(steps: int) -> int:
        done = 0
        while done < steps * evaluator.batch_size:
            done += sum(len(batch.rows) for batch in evaluator.run(on_device, source))
        return done

    return advance, evaluator.compile()
