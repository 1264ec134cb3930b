"""A recipe's optimiser as an Optax transformation.

Muon (Jordan et al., 2024) moves each kernel along the orthogonal part of its momentum. Unlike
Optax's, this one keeps each kernel's norm, so the learning rate is the relative change
of a kernel in one step. That keeps a short run stable, and needs no weight decay.
"""

import fnmatch
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from onchip.models.network import Network
from onchip.recipes.recipe import Optimizer
from onchip.runs.model import Weights
from onchip.runtime.errors import InputError, suggest

ITERATIONS = 3
QUINTIC = (3.4445, -4.7750, 2.0315)
"""An odd polynomial that lifts small singular values quickly and keeps all of them near 1."""
VIT_LAYER = re.compile(
    r"(?P<member>members\.\d+\.|)(blocks\.(?P<block>\d+)\.|patches\.|(token|registers|positions)$)"
)


def matching(names: Iterable[str], patterns: Sequence[str], setting: str) -> list[str]:
    """The weight names that match any of `patterns`, and none that starts with `!`.

    A pattern that matches nothing is a mistake.
    """
    names, wanted, excluded = list(names), set[str](), set[str]()
    for pattern in patterns:
        if not (found := [n for n in names if fnmatch.fnmatchcase(n, pattern.removeprefix("!"))]):
            raise InputError(f"{setting}: {pattern!r} matches no weight.", suggest(pattern, names))
        (excluded if pattern.startswith("!") else wanted).update(found)
    return [name for name in names if name in wanted and name not in excluded]


def hidden_kernels(network: Network, outputs: int) -> frozenset[str]:
    """The kernels for Muon: all but the classifier's, whose columns must be free to grow.

    A network that does not name its classifier has it among the layers with `outputs` outputs.
    """

    def is_classifier(layer: str, shape: tuple[int, ...]) -> bool:
        if network.classifier is None:
            return shape[-1] == outputs
        return layer in (network.classifier, f"auxiliary.{network.classifier}")

    return frozenset(
        name
        for name, weight in network.shapes[0].items()
        if weight.ndim > 1
        and name.endswith(".kernel")
        and not is_classifier(name.removesuffix(".kernel"), weight.shape)
    )


def muon(lr: jax.Array | float, momentum: float, nesterov: bool) -> optax.GradientTransformation:
    def change(direction: jax.Array, kernel: jax.Array) -> jax.Array:
        matrix = direction.reshape(-1, kernel.shape[-1])
        unit = orthogonalise(matrix).reshape(kernel.shape) / math.sqrt(min(matrix.shape))
        norm = jnp.linalg.norm(kernel)
        moved = kernel - lr * norm * unit
        return moved * (norm / (jnp.linalg.norm(moved) + 1e-20)) - kernel

    def update(directions: Weights, params: Any) -> Any:
        return jax.tree.map(change, directions, params)

    return optax.chain(optax.trace(momentum, nesterov), optax.stateless(update))


def orthogonalise(matrix: jax.Array) -> jax.Array:
    """`matrix` with its singular values drawn towards 1, by Newton and Schulz's iteration."""
    if matrix.shape[0] < matrix.shape[1]:
        return orthogonalise(matrix.T).T
    x = matrix / (jnp.linalg.norm(matrix) + 1e-20)
    first, third, fifth = QUINTIC
    for _ in range(ITERATIONS):
        gram = x.T @ x
        x = first * x + x @ (third * gram + fifth * gram @ gram)
    return x


def transformation(
    settings: Optimizer,
    lr: jax.Array | float,
    updates: jax.Array | int,
    muon_kernels: Collection[str],
) -> optax.GradientTransformation:
    """The optimiser for the update that follows `updates` earlier ones.

    Its state has the same structure for any `lr`. Muon updates `muon_kernels`, and Adam the rest.
    """
    parts = []
    if settings.clip_norm is not None:
        parts.append(optax.clip_by_global_norm(settings.clip_norm))
    parts.append(_rule(settings, lr, updates, muon_kernels))
    if settings.weight_decay:
        parts.append(optax.add_decayed_weights(-lr * settings.weight_decay, _matrices))
    if settings.lr_multipliers:
        parts.append(_scale_by_name(settings.lr_multipliers))
    if settings.layer_decay < 1:
        parts.append(_scale_by_depth(settings.layer_decay))
    return optax.chain(*parts)


def _rule(
    settings: Optimizer,
    lr: jax.Array | float,
    updates: jax.Array | int,
    muon_kernels: Collection[str],
) -> optax.GradientTransformation:
    momentum = settings.momentum or None
    if settings.name == "sgd":
        return optax.sgd(lr, momentum, settings.nesterov)
    if settings.name == "rmsprop":
        return optax.rmsprop(
            lr,
            decay=settings.decay,
            eps=settings.epsilon,
            initial_scale=settings.initial_scale,
            momentum=momentum,
            nesterov=settings.nesterov,
        )
    # Keras and TensorFlow add epsilon before the bias correction, and Optax after it.
    correction = jnp.sqrt(1 - settings.beta2 ** (updates + 1.0))
    adam = optax.adam(
        lr,
        settings.beta1,
        settings.beta2,
        eps=settings.epsilon / correction,
        nesterov=settings.nesterov,
    )
    if settings.name == "adam":
        return adam
    return optax.partition(
        {"muon": muon(lr, settings.momentum, settings.nesterov), "adam": adam},
        lambda params: {n: "muon" if n in muon_kernels else "adam" for n in params},
    )


def _scale_by_name(multipliers: Mapping[str, float]) -> optax.GradientTransformation:
    """Scale each weight's change by the multiplier of the first pattern that its name matches."""

    def multiplier(name: str) -> float:
        return next((s for p, s in multipliers.items() if fnmatch.fnmatchcase(name, p)), 1.0)

    def update(changes: Any, params: Any) -> Weights:
        return {name: change * multiplier(name) for name, change in changes.items()}

    return optax.stateless(update)


def _scale_by_depth(decay: float) -> optax.GradientTransformation:
    """Scale the changes to a ViT's weights by `decay` for each block that follows them."""

    def update(changes: Any, params: Any) -> Weights:
        places = {name: found for name in changes if (found := VIT_LAYER.match(name))}
        depths = {name: int(found["block"] or -1) for name, found in places.items()}
        last = {
            places[name]["member"]: depths[name] for name in sorted(depths, key=depths.__getitem__)
        }
        following = {name: last[places[name]["member"]] - depths[name] for name in places}
        return {name: change * decay ** following.get(name, 0) for name, change in changes.items()}

    return optax.stateless(update)


def _matrices(params: Weights) -> dict[str, bool]:
    """Biases and normalisation scales do not decay."""
    return {name: value.ndim > 1 for name, value in params.items()}
