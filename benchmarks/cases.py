"""The models that are timed, and the inputs that every framework gets for them."""

import dataclasses
from typing import Any

import numpy as np

from onchip.config import TrainConfig
from onchip.recipes import load, resolve
from onchip.recipes.recipe import ModelChoice, Recipe

GREY, PHOTO = (28, 28, 1), (224, 224, 3)
ENDLESS = 10**8
AGREEMENT_RATE = 0.001
"""At ten times this, rounding grows until PyTorch's own two layouts differ by some per cent."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    recipe: str
    architecture: str | None = None
    """In place of the recipe's model."""
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    shape: tuple[int, int, int]
    classes: int
    batch: dict[str, int]
    """By device. A case runs by default on the devices that it has a batch for."""
    training: bool = True
    cpu_target: float | None = None
    """The least that onchip aims for, as a multiple of PyTorch's or ONNX Runtime's CPU speed."""

    @property
    def small(self) -> bool:
        """Whether it is a stack of layers, which Keras is timed on too."""
        return self.classes <= 10 and not self.architecture

    def settings(self, batch: int | None = None, device: str = "cpu") -> Recipe:
        """The recipe without augmentation, which the peers would leave to their loaders."""
        flags = TrainConfig(
            batch_size=batch, augment="none", fine_tune=self.recipe == "finetune" or None
        )
        recipe = resolve.apply_config(load.load(self.recipe), flags, device)
        if self.architecture:
            recipe = dataclasses.replace(
                recipe,
                model=ModelChoice(architecture=self.architecture, options=self.options),
                input=dataclasses.replace(recipe.input, size=self.shape[0]),
            )
        return dataclasses.replace(recipe, phase=recipe.phase[-1:])

    def examples(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Random uint8 pixels, and labels."""
        rng = np.random.default_rng(0)
        pixels = rng.integers(0, 256, (count, *self.shape), np.uint8)
        return pixels, rng.integers(0, self.classes, count, np.int32)


def normalised(pixels: np.ndarray, recipe: Recipe) -> np.ndarray:
    mean, std = np.float32(recipe.input.mean or 0), np.float32(recipe.input.std or 255)
    return (pixels.astype(np.float32) - mean) / std


def _grey(recipe: str, cpu: int, gpu: int, target: float) -> Case:
    batch = {"cpu": cpu, "gpu": gpu}
    return Case(recipe=recipe, shape=GREY, classes=10, batch=batch, cpu_target=target)


_RESNET = Case(recipe="imagenet-resnet50", shape=PHOTO, classes=1000, batch={"gpu": 128})
_RESNET18 = dataclasses.replace(_RESNET, architecture="resnet18", cpu_target=1.2)
_DINOV2 = Case(
    recipe="finetune",
    architecture="vit",
    options={"patch": 14, "grid": 37, "layer_scale": 1.0, "pool": "token+mean"},
    shape=(140, 140, 3),
    classes=10,
    batch={"cpu": 8},
    training=False,
    cpu_target=1.3,
)

CASES = {
    "mnist-mlp": _grey("mnist-mlp", 128, 128, 2),
    "mnist-lenet": _grey("mnist-lenet", 64, 64, 1.5),
    # The recipe's batch of 1,000 takes some peers ten seconds a step on a CPU.
    "fashion-cnn": _grey("fashion-cnn", 128, 1000, 2),
    "photos-cnn": Case(
        recipe="photos-cnn", shape=PHOTO, classes=2, batch={"cpu": 16, "gpu": 16}, cpu_target=1.2
    ),
    "resnet18": dataclasses.replace(_RESNET18, batch={"cpu": 16, "gpu": 128}),
    # These are the batches that `eval` and `predict` choose for photos.
    "resnet18-inference": dataclasses.replace(
        _RESNET18, batch={"cpu": 8, "gpu": 32}, training=False
    ),
    "resnet50": _RESNET,
    "dinov2-140": _DINOV2,
    "dinov2-224": dataclasses.replace(_DINOV2, shape=PHOTO),
    "dinov2-single": dataclasses.replace(_DINOV2, batch={"cpu": 1}, cpu_target=1.0),
    "dinov2-finetune": dataclasses.replace(_DINOV2, batch={"cpu": 16}, training=True),
    "inception-v3": Case(
        recipe="imagenet-inception-v3",
        shape=(299, 299, 3),
        classes=1000,
        batch={"cpu": 8, "gpu": 128},
        cpu_target=1.0,
    ),
}
