"""A recipe's stack of layers in Keras, trained by `fit`. KERAS_BACKEND chooses the backend."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from benchmarks.cases import Case, normalised
from benchmarks.contestants.runner import Runner
from onchip.recipes.recipe import Phase, Recipe


def prepare(case: Case, variant: str, device: str, batch: int) -> Runner:
    recipe = case.settings(batch, device)
    model = model_for(recipe, case.shape, case.classes)
    pixels, labels = case.examples(batch)
    images = normalised(pixels, recipe)

    def advance(steps: int) -> int:
        x, y = np.concatenate([images] * steps), np.concatenate([labels] * steps)
        model.fit(x, y, batch_size=batch, shuffle=False, verbose=0)
        return steps * batch

    return Runner(advance, {"precision": "float32"})


def model_for(recipe: Recipe, shape: tuple[int, int, int], classes: int) -> keras.Model:
    """Compiled, and reporting accuracy as onchip's step does."""
    if keras.backend.backend() == "torch":
        from benchmarks.contestants.with_torch import configure

        configure()
    options, phase = recipe.model.options, recipe.phase[0]
    binary = recipe.model.two_class_head == "sigmoid" and classes == 2
    last = {"type": "dense", "units": 1 if binary else classes, **options.get("classifier", {})}
    last["activation"] = "sigmoid" if binary else "softmax"
    layers = [layer for table in (*options["layers"], last) for layer in _layers(table)]
    model = keras.Sequential([keras.Input(shape), *layers])
    loss = "binary_crossentropy" if binary else "sparse_categorical_crossentropy"
    model.compile(_optimizer(phase), loss, metrics=["accuracy"])
    return model


def _layers(table: dict[str, Any]) -> Iterator[keras.Layer]:
    activation = table.get("activation")
    match table["type"]:
        case "conv":
            padding = table.get("padding", "valid")
            yield keras.layers.Conv2D(
                table["filters"], table["size"], padding=padding, activation=activation
            )
            yield keras.layers.MaxPooling2D(table["pool"])
        case "dense":
            yield keras.layers.Flatten()
            yield keras.layers.Dense(table["units"], activation)
        case "batch_norm":
            yield keras.layers.BatchNormalization()
        case "dropout":
            yield keras.layers.Dropout(table["rate"])
        case other:
            raise ValueError(f"There is no Keras layer for {other!r}.")


def _optimizer(phase: Phase) -> keras.Optimizer:
    how, rate = phase.optimizer, phase.schedule.lr
    if how.name == "sgd":
        return keras.optimizers.SGD(rate, how.momentum, how.nesterov)
    if how.name == "adam":
        return keras.optimizers.Adam(rate, how.beta1, how.beta2, how.epsilon)
    return keras.optimizers.RMSprop(rate, how.decay, how.momentum, how.epsilon)
