"""Builds the network that a model card describes, and changes the classes of a model."""

import dataclasses
import importlib
from collections.abc import Callable, Sequence

import numpy as np

from onchip.models.architectures import convnext, mobilenet
from onchip.models.initializers import truncated_normal
from onchip.models.network import Network, from_module
from onchip.ops.context import Compute
from onchip.runs.model import Model, ModelCard
from onchip.runtime.classes import ImageClass
from onchip.runtime.errors import InputError, suggest

# Architecture -> (module, class). The class is built from the card.
ARCHITECTURES = {
    "stack": ("stack", "Stack"),
    "resnet18": ("resnet", "ResNet"),
    "resnet34": ("resnet", "ResNet"),
    "resnet50": ("resnet", "ResNet"),
    "inception_v3": ("inception", "InceptionV3"),
    "vit": ("vit", "ViT"),
    "ensemble": ("ensemble", "Ensemble"),
    "patch_memory": ("patch_memory", "PatchMemory"),
    **dict.fromkeys(mobilenet.CONFIGURATIONS, ("mobilenet", "MobileNet")),
    **dict.fromkeys(convnext.CONFIGURATIONS, ("convnext", "ConvNeXt")),
}
WITH_BLOCKS = ("vit", "ensemble", "patch_memory", *convnext.CONFIGURATIONS)
"""The architectures whose arithmetic is nearly all in `ops.transformer`."""


def build(card: ModelCard, compute: Compute) -> Network:
    if card.architecture not in ARCHITECTURES:
        raise InputError(
            f"There is no architecture {card.architecture!r}.",
            suggest(card.architecture, ARCHITECTURES),
        )
    module, name = ARCHITECTURES[card.architecture]
    kind = getattr(importlib.import_module(f"onchip.models.architectures.{module}"), name)
    return from_module(kind(card), card.head, compute)


def with_classes(
    model: Model,
    classes: Sequence[ImageClass],
    seed: int,
    build: Callable[[ModelCard, Compute], Network] = build,
) -> Model:
    """Classes are matched by id. New ones start near zero, and all other weights are kept."""
    old = model.card
    if [c.id for c in classes] == [c.id for c in old.classes]:
        return dataclasses.replace(model, card=dataclasses.replace(old, classes=tuple(classes)))
    head = "logits" if old.head == "sigmoid" and len(classes) != 2 else old.head
    card = dataclasses.replace(old.uncalibrated(), classes=tuple(classes), head=head)
    network = build(card, Compute())
    if network.classifier is None:
        raise InputError(
            "This model does not end in a dense layer, so its classes cannot be changed.",
            "Train it on the classes it has, or choose another model.",
        )
    params, rng = dict(model.params), np.random.default_rng(seed)
    for name, like in network.shapes[0].items():
        layer, _, leaf = name.rpartition(".")
        if layer in (network.classifier, f"auxiliary.{network.classifier}"):
            shape = (*like.shape[:-1], len(classes))
            fresh = truncated_normal(0.01)(rng, shape) if leaf == "kernel" else np.zeros(shape)
            params[name] = _carry_over(model.params.get(name), old, fresh, card)
    return Model(card, params, model.state)


def _carry_over(
    weight: np.ndarray | None, old: ModelCard, fresh: np.ndarray, new: ModelCard
) -> np.ndarray:
    """A sigmoid's logit is the difference of two, so it is split and joined as such."""
    if weight is not None:
        weight = np.asarray(weight)
        if old.head == "sigmoid":
            weight = np.concatenate([-weight / 2, weight / 2], -1)
        known = {c.id: index for index, c in enumerate(old.classes)}
        for index, c in enumerate(new.classes):
            if c.id in known:
                fresh[..., index] = weight[..., known[c.id]]
    return (np.diff(fresh) if new.head == "sigmoid" else fresh).astype(np.float32)
