"""onchip's step from PyTorch's weights, on batches in a given order."""

import dataclasses
from pathlib import Path

import jax
import numpy as np

from benchmarks.cases import AGREEMENT_RATE, CASES
from benchmarks.contestants.with_onchip import Training, job_for, memory_store
from onchip.models.pretrained import load_pretrained
from onchip.recipes.recipe import Input, Schedule


def resnet_losses(folder: str, name: str, device: str, batch: int) -> list[float]:
    if device == "gpu":
        jax.config.update("jax_default_matmul_precision", "highest")
    source = memory_store(**np.load(Path(folder, "batches.npz")))
    recipe, steps = CASES[name].settings(batch, device), len(source) // batch
    phase = dataclasses.replace(
        recipe.phase[0],
        epochs=None,
        steps=steps,
        shuffle=False,
        log_every=1,
        schedule=Schedule(lr=AGREEMENT_RATE),
    )
    scaling = Input(mean=recipe.input.mean, std=recipe.input.std)
    recipe = dataclasses.replace(recipe, input=scaling, phase=(phase,))
    setup = job_for(recipe, source, int(source.labels.max()) + 1, device, "float32")
    start = load_pretrained(str(Path(folder, "weights")))
    training = Training(setup, (start.params, start.state))
    training.advance(steps)
    return [event.loss for event in training.events[:steps]]
