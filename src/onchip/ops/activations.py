"""The activations that can follow a convolution, by name."""

import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp

Activation = Literal["none", "relu", "hard_swish", "silu", "gelu"]


def hard_sigmoid(x: jax.Array) -> jax.Array:
    return jnp.clip(x * (1 / 6) + 0.5, 0, 1)


def _normal_cdf(x: jax.Array) -> jax.Array:
    return (0.5 + 0.5 * jax.lax.erf(x.astype(jnp.float32) * math.sqrt(0.5))).astype(x.dtype)


GATES: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    "none": jnp.ones_like,
    "relu": lambda x: (x > 0).astype(x.dtype),
    "hard_swish": hard_sigmoid,
    "silu": jax.nn.sigmoid,
    "gelu": _normal_cdf,
}
"""Each activation is `x * gate(x)`."""


def activate(x: jax.Array, activation: Activation) -> jax.Array:
    if activation == "none":
        return x
    return jax.nn.relu(x) if activation == "relu" else x * GATES[activation](x)
