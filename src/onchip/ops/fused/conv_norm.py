"""A convolution, a normalisation and an activation on the direct kernels, with their gradients."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from onchip.ops.activations import activate
from onchip.ops.fused import direct
from onchip.ops.fused.cpus import Cpu
from onchip.ops.fused.direct import Layer

Array = jax.Array


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def affine(layer: Layer, cpu: Cpu, x: Array, kernel: Array, gain: Array, offset: Array) -> Array:
    """activation(conv(x, kernel) * gain + offset)."""
    return direct.forward(layer, cpu, ("y",))(x, kernel, gain, offset)[0]


def _affine_forward(layer: Layer, cpu: Cpu, *primals: Any) -> tuple[Array, tuple]:
    x, kernel, gain, offset = (primal.value for primal in primals)
    results = ("y",) if layer.activation in ("none", "relu") else ("y", "u")
    y, *u = direct.forward(layer, cpu, results)(x, kernel, gain, offset)
    # Without an activation the saved array is not read.
    saved = None if layer.activation == "none" else [y, *u][-1]
    return y, (x, kernel, gain, saved, _flag(primals[0].perturbed))


def _affine_backward(layer: Layer, cpu: Cpu, kept: tuple, dy: Array) -> tuple:
    x, kernel, gain, saved, wants_dx = kept
    run = direct.backward(layer, cpu, False, wants_dx is not None)
    parts, *dx = run(x, _transposed(kernel * gain), dy, dy if saved is None else saved)
    sums = _total(parts)
    # This is the kernel's gradient for a gain of 1, which also gives the gain's.
    d_kernel = sums[:-1].reshape(kernel.shape)
    return dx[0] if dx else None, d_kernel * gain, (d_kernel * kernel).sum((0, 1, 2)), sums[-1]


affine.defvjp(_affine_forward, _affine_backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def batch_norm(
    layer: Layer, cpu: Cpu, epsilon: float, x: Array, kernel: Array, scale: Array, bias: Array
) -> tuple[Array, Array, Array]:
    """activation(BatchNorm(conv(x, kernel))), and its mean and variance without gradients."""
    return _normalise(layer, cpu, epsilon, x, kernel, scale, bias)[0]


def _normalise(
    layer: Layer, cpu: Cpu, epsilon: float, x: Array, kernel: Array, scale: Array, bias: Array
) -> tuple[tuple[Array, Array, Array], tuple]:
    z, parts = direct.forward(layer, cpu, ("z", "moments"))(x, kernel)
    mean, square = parts.sum(0) / math.prod(z.shape[:3])
    variance = jnp.maximum(square - mean * mean, 0)
    inverse = lax.rsqrt(variance + epsilon)
    gain = scale * inverse
    offset = bias - mean * gain
    y = activate(z * gain + offset, layer.activation)
    return (y, mean, variance), (x, kernel, z, mean, inverse, gain, offset)


def _batch_norm_forward(layer: Layer, cpu: Cpu, epsilon: float, *primals: Any) -> tuple:
    results, kept = _normalise(layer, cpu, epsilon, *(primal.value for primal in primals))
    return results, (*kept, _flag(primals[0].perturbed))


def _batch_norm_backward(layer: Layer, cpu: Cpu, _: float, kept: tuple, cotangents: tuple) -> tuple:
    (x, kernel, z, mean, inverse, gain, offset, wants_dx), dy = kept, cotangents[0]
    (parts,) = direct.gradient_sums(z.shape, layer.activation, cpu)(dy, z, gain, offset)
    (d_bias, product), count = parts.sum(0), math.prod(z.shape[:3])
    d_scale = (product - mean * d_bias) * inverse
    slope = -d_scale * inverse / count
    shift = -d_bias / count - mean * slope
    run = direct.backward(layer, cpu, True, wants_dx is not None)
    parts, *dx = run(x, _transposed(kernel * gain), dy, z, gain, offset, slope, shift)
    d_kernel = _total(parts)[:-1].reshape(kernel.shape) * gain
    return dx[0] if dx else None, d_kernel, d_scale, d_bias


batch_norm.defvjp(_batch_norm_forward, _batch_norm_backward, symbolic_zeros=True)


def _flag(value: bool) -> tuple | None:
    """A truth value as an empty tree, which passes to the backward function without tracing."""
    return () if value else None


def _transposed(kernel: Array) -> Array:
    return kernel.swapaxes(2, 3)


def _total(parts: Array) -> Array:
    """Additions fuse with the optimiser's update, which a reduction does not."""
    return functools.reduce(lax.add, parts) if len(parts) <= 4 else parts.sum(0)
