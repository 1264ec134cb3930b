"""Scores an image by the distance of its patches from the nearest stored patches of good images.

After PatchCore (Roth et al., 2022) and AnomalyDINO (Damm et al., 2024).
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from onchip.core.validation import convert
from onchip.models.architectures import vit
from onchip.models.initializers import constant
from onchip.models.layers import weight
from onchip.ops.context import ForwardContext
from onchip.runs.model import Model, ModelCard, Weights
from onchip.runtime.errors import InputError, require
from onchip.runtime.label_space import AnomalySpace

PATCH_MEMORY = "patch_memory"
SCORED_SHARE = 0.01
"""An image's distance is the mean over this share of its patches, the farthest."""

_product = functools.partial(jnp.matmul, precision="highest")


def backbone_of(model: Model) -> Model:
    """The ViT `model`, with a feature map of its last block and of the one three quarters in."""
    if model.card.architecture != "vit":
        raise InputError(
            f"--task anomaly compares the patches of a ViT, not of {model.card.architecture}.",
            "Leave out --model, or give one such as facebook/dinov2-base.",
        )
    depth = vit.options_of(model.card).depth
    return vit.with_features(model, [f"{n}.mean" for n in sorted({math.ceil(0.75 * depth), depth})])


def with_memory(backbone: Model, memory: Weights) -> Model:
    """`backbone` with the weights `memory` in place of its classifier."""
    card, shape = backbone.card, memory["patches"].shape
    card = dataclasses.replace(
        card, architecture=PATCH_MEMORY, options=card.options | {"memory": list(shape)}
    )
    params = {name: w for name, w in backbone.params.items() if not name.startswith("classifier.")}
    return Model(card, params | {f"memory_{name}": w for name, w in memory.items()}, {})


def unit_patches(maps: Any, width: int) -> Any:
    """(..., features) with length 1, to which each block of `width` features adds the same."""
    blocks = maps.reshape(*maps.shape[:-1], -1, width)
    lengths = (blocks * blocks).sum(-1, keepdims=True) * blocks.shape[-2] + 1e-12
    return (blocks / maps.__array_namespace__().sqrt(lengths)).reshape(maps.shape)


def project(units: jax.Array, centre: Any, axes: Any) -> tuple[jax.Array, jax.Array]:
    """Patches as points along `axes`, and the squared length of what lies outside those."""
    centred = units - centre
    points = _product(centred, axes)
    return points, (centred * centred).sum(-1) - (points * points).sum(-1)


def nearest(points: jax.Array, patches: Any, penalties: Any = 0.0) -> jax.Array:
    """The squared distance of each point from the nearest of `patches`, plus its penalty."""
    gaps = _product(-2 * points, patches.T) + ((patches * patches).sum(-1) + penalties)
    return gaps.min(-1) + (points * points).sum(-1)


def image_distance(distances: Any) -> Any:
    """The mean of the largest few in each row, in operations that every export has."""
    xp, count = distances.__array_namespace__(), math.ceil(SCORED_SHARE * distances.shape[-1])
    total, left = 0.0, float(count)
    for _ in range(count):
        largest = distances.max(-1, keepdims=True)
        found = distances >= largest
        taken = xp.minimum(found.astype("float32").sum(-1, keepdims=True), left)
        total, left, distances = (
            total + taken * largest,
            left - taken,
            xp.where(found, 0, distances),
        )
    return xp.reshape(total, (-1,)) / count


def logits_of(scores: Any) -> Any:
    """The logits for which `AnomalySpace` gives these `scores`."""
    xp = scores.__array_namespace__()
    half = (AnomalySpace.STEEPNESS / 2 * xp.log(xp.maximum(scores, 1e-2)))[:, None]
    return xp.concatenate([-half, half], axis=-1)


class PatchMemory(vit.ViT):
    """Its options are a ViT's, and `memory`: how many patches it stores, and their length."""

    def __init__(self, card: ModelCard) -> None:
        options = dict(card.options)
        rows, length = convert(tuple[int, int], options.pop("memory", None), "The model: memory")
        require(min(rows, length) > 0, "memory", [rows, length], "two sizes above 0")
        super().__init__(dataclasses.replace(card, options=options, classes=()))
        blocks = {self.options.locate(part)[0] for part in self.options.parts}
        features, zeros = self.options.width * len(blocks), constant(0.0)
        self.memory_centre = weight((features,), zeros)
        self.memory_axes = weight((features, length), zeros)
        self.memory_patches = weight((rows, length), zeros)
        self.memory_threshold = weight((1,), constant(1.0))

    def __call__(self, x: jax.Array, ctx: ForwardContext) -> jax.Array:
        super().__call__(x, ctx)
        maps = ctx.extras["feature_map"].astype(jnp.float32)
        units = unit_patches(maps.reshape(len(maps), -1, maps.shape[-1]), self.options.width)
        points, outside = project(units, self.memory_centre[...], self.memory_axes[...])
        distances = (nearest(points, self.memory_patches[...]) + outside) / self.memory_threshold[
            ...
        ]
        ctx.extras["heatmap"] = distances.reshape(maps.shape[:3])
        return logits_of(image_distance(distances))
