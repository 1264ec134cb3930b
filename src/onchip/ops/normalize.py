"""Batch normalisation and dropout masks."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Normalized = tuple[jax.Array, jax.Array, jax.Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def batch_norm(x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float) -> Normalized:
    """No gradient flows through the returned mean and variance."""
    return _forward(x, scale, bias, epsilon)[0]


def _forward(
    x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float
) -> tuple[Normalized, tuple]:
    wide, count = x.astype(jnp.float32), x.size // x.shape[-1]
    mean = _total(wide) / count
    variance = jnp.maximum(_total(wide * wide) / count - mean * mean, 0)
    inverse = lax.rsqrt(variance + epsilon)
    y = (wide - mean) * (scale * inverse) + bias
    return (y.astype(x.dtype), mean, variance), (x, scale, mean, inverse)


def _backward(epsilon: float, saved: tuple, cotangents: Normalized) -> Normalized:
    x, scale, mean, inverse = saved
    dy, count = cotangents[0].astype(jnp.float32), x.size // x.shape[-1]
    wide, d_bias = x.astype(jnp.float32), _total(dy)
    # The mean is taken off after the sum, which would otherwise need x - mean in memory.
    d_scale = (_total(dy * wide) - mean * d_bias) * inverse
    dx = (dy - d_bias / count - (wide - mean) * (d_scale * inverse / count)) * (scale * inverse)
    return dx.astype(x.dtype), d_scale, d_bias


batch_norm.defvjp(_forward, _backward)


def _total(x: jax.Array) -> jax.Array:
    return x.sum(tuple(range(x.ndim - 1)))


def keep_mask(key: jax.Array, shape: tuple[int, ...], rate: float) -> jax.Array:
    """True with probability 1 - rate. Costs a dozen integer operations per value, and no memory."""
    words = jax.random.key_data(key)
    position = lax.iota(np.uint32, math.prod(shape)).reshape(shape)
    # The second word enters between the rounds, so that no two keys give shifted copies.
    bits = _mix(_mix(position + words[0]) ^ words[-1])
    return bits >= np.uint32(rate * 2**32)


def _mix(bits: jax.Array) -> jax.Array:
    """The multipliers are MurmurHash3's."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    return (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
