"""A recipe's optimiser as an Optax transformation.

Unlike Optax's, this one keeps each kernel's norm, so the rate is the share by which it turns in a
step. That holds the pace of a short run steady, and needs no weight decay.
"""

import fnmatch
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from onchip.recipes.recipe import Optimizer
from onchip.runs.model import Weights

ITERATIONS = 3
QUINTIC = (3.4445, -4.7750, 2.0315)
"""An odd polynomial that lifts small singular values quickly and keeps all of them near 1."""


def _is_hidden_kernel(name: str, weight: Any) -> bool:
    """Hidden kernels. A classifier's columns belong to classes, and must be free to grow."""
    return weight.ndim > 1 and name.endswith(".kernel") and "classifier" not in name


def muon(rate: jax.Array | float, momentum: float, nesterov: bool) -> optax.GradientTransformation:
    def turn(direction: jax.Array, kernel: jax.Array) -> jax.Array:
        matrix = direction.reshape(-1, kernel.shape[-1])
        unit = orthogonalised(matrix).reshape(kernel.shape) / math.sqrt(min(matrix.shape))
        norm = jnp.linalg.norm(kernel)
        moved = kernel - rate * norm * unit
        return moved * (norm / (jnp.linalg.norm(moved) + 1e-20)) - kernel

    def update(directions: Weights, params: Any) -> Any:
        return jax.tree.map(turn, directions, params)

    return optax.chain(optax.trace(momentum, nesterov), optax.stateless(update))


def orthogonalised(matrix: jax.Array) -> jax.Array:
    """`matrix` with its singular values drawn towards 1, by Newton and Schulz's iteration."""
    if matrix.shape[0] < matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x = matrix / (jnp.linalg.norm(matrix) + 1e-20)
    first, third, fifth = QUINTIC
    for _ in range(ITERATIONS):
        gram = x.T @ x
        x = first * x + x @ (third * gram + fifth * gram @ gram)
    return x


def transformation(
    settings: Optimizer, rate: jax.Array | float, done: jax.Array | int
) -> optax.GradientTransformation:
    """The update that follows `done` earlier ones. Its state has one form for any rate."""
    parts = []
    if settings.clip_norm is not None:
        parts.append(optax.clip_by_global_norm(settings.clip_norm))
    parts.append(_rule(settings, rate, done))
    if settings.weight_decay:
        parts.append(optax.add_decayed_weights(-rate * settings.weight_decay, _matrices))
    if settings.shares:
        parts.append(_shared_out(settings.shares))
    return optax.chain(*parts)


def _rule(
    settings: Optimizer, rate: jax.Array | float, done: jax.Array | int
) -> optax.GradientTransformation:
    momentum = settings.momentum or None
    if settings.name == "sgd":
        return optax.sgd(rate, momentum, settings.nesterov)
    if settings.name == "rmsprop":
        return optax.rmsprop(
            rate,
            decay=settings.decay,
            eps=settings.epsilon,
            initial_scale=settings.initial_scale,
            momentum=momentum,
            nesterov=settings.nesterov,
        )
    # Keras and TensorFlow add epsilon before the bias correction, and Optax after it.
    correction = jnp.sqrt(1 - settings.beta2 ** (done + 1.0))
    adam = optax.adam(
        rate,
        settings.beta1,
        settings.beta2,
        eps=settings.epsilon / correction,
        nesterov=settings.nesterov,
    )
    if settings.name == "adam":
        return adam
    return optax.partition(
        {"muon": muon(rate, settings.momentum, settings.nesterov), "adam": adam},
        lambda params: {
            n: "muon" if _is_hidden_kernel(n, p) else "adam" for n, p in params.items()
        },
    )


def _shared_out(shares: Mapping[str, float]) -> optax.GradientTransformation:
    """Scale each weight's change by the share of the first pattern that its name matches."""

    def share(name: str) -> float:
        return next((s for p, s in shares.items() if fnmatch.fnmatchcase(name, p)), 1.0)

    def update(changes: Any, params: Any) -> Weights:
        return {name: change * share(name) for name, change in changes.items()}

    return optax.stateless(update)


def _matrices(params: Weights) -> dict[str, bool]:
    """Biases and normalisation scales do not decay."""
    return {name: value.ndim > 1 for name, value in params.items()}
