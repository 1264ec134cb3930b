"""Convolution, pooling, normalisation and dropout on (batch, height, width, channel) arrays."""

import jax
import jax.numpy as jnp
from jax import lax

from onchip.ops import choose, depthwise, fourier, fused, normalize, patches, pooling, winograd
from onchip.ops.activations import Activation, activate
from onchip.ops.context import ForwardContext
from onchip.ops.fused import conv_norm, matmul
from onchip.ops.shapes import NO_PADDING, Padding

__all__ = [
    "NO_PADDING",
    "Padding",
    "avg_pool",
    "batch_norm",
    "conv",
    "conv_affine",
    "conv_batch_norm",
    "conv_pool",
    "dense",
    "dropout",
    "max_pool",
]


def conv(
    x: jax.Array, kernel: jax.Array, stride: int, padding: Padding, ctx: ForwardContext
) -> jax.Array:
    """A kernel with fewer input channels than `x` makes a grouped convolution."""
    if (groups := x.shape[3] // kernel.shape[2]) > 1:
        if choose.depthwise_by_slices(x.shape, kernel.shape, ctx):
            return depthwise.conv(x, kernel, stride, padding)
        return _lax_conv(x, kernel, stride, padding, groups)
    if plan := choose.fused_plan(x.shape, kernel.shape, stride, padding, ctx):
        return fused.conv(x, kernel, stride, padding, plan)
    algorithm = choose.convolution(x.shape, kernel.shape, stride, padding, ctx)
    match algorithm.name:
        case "winograd":
            return winograd.conv(x, kernel, padding, algorithm.tile)
        case "fourier":
            return fourier.conv(x, kernel, padding)
        case "patches":
            return patches.conv(x, kernel, stride, padding)
    return _lax_conv(x, kernel, stride, padding, 1)


def _lax_conv(
    x: jax.Array, kernel: jax.Array, stride: int, padding: Padding, groups: int
) -> jax.Array:
    axes = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=axes, feature_group_count=groups
    )


def conv_affine(
    x: jax.Array,
    kernel: jax.Array,
    gain: jax.Array,
    offset: jax.Array,
    stride: int,
    padding: Padding,
    activation: Activation,
    ctx: ForwardContext,
) -> jax.Array:
    """activation(conv(x, kernel) * gain + offset). The weights are float32."""
    layer = choose.direct_layer(x.shape, kernel.shape, stride, padding, activation)
    if layer and (cpu := ctx.compute.fused_cpu):
        return conv_norm.affine(layer, cpu, x, kernel, gain, offset)
    if ctx.train and x.shape[1:3] != (1, 1):
        # With the gain in the kernel, its gradient needs no pass over the activations.
        y = _conv_or_dense(x, kernel * gain, stride, padding, ctx) + offset
    else:
        y = _conv_or_dense(x, kernel, stride, padding, ctx) * gain + offset
    return activate(y.astype(x.dtype), activation)


def conv_batch_norm(
    x: jax.Array,
    kernel: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    epsilon: float,
    stride: int,
    padding: Padding,
    activation: Activation,
    ctx: ForwardContext,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`conv`, `batch_norm` and an activation. Returns what `batch_norm` does."""
    layer = choose.direct_layer(x.shape, kernel.shape, stride, padding, activation)
    if layer and (cpu := ctx.compute.fused_cpu):
        return conv_norm.batch_norm(layer, cpu, epsilon, x, kernel, scale, bias)
    z = _conv_or_dense(x, kernel, stride, padding, ctx)
    y, mean, variance = batch_norm(z, scale, bias, epsilon, ctx)
    return activate(y, activation), mean, variance


def _conv_or_dense(
    x: jax.Array, kernel: jax.Array, stride: int, padding: Padding, ctx: ForwardContext
) -> jax.Array:
    """`conv` in the type of `x`. On a single pixel, a 1x1 kernel is a dense layer."""
    kernel = kernel.astype(x.dtype)
    if x.shape[1:] == kernel.shape[:3] == (1, 1, x.shape[3]) and not ctx.compute.plain:
        return dense(x[:, 0, 0], kernel[0, 0], ctx)[:, None, None]
    return conv(x, kernel, stride, padding, ctx)


def conv_pool(
    x: jax.Array, kernel: jax.Array, padding: Padding, side: int, ctx: ForwardContext
) -> jax.Array:
    """A stride-1 convolution, then max pooling over windows that do not overlap."""
    if plan := choose.fused_plan(x.shape, kernel.shape, 1, padding, ctx, pools=side == 2):
        y = fused.conv(x, kernel, 1, padding, plan)
        return y if plan.pools else max_pool(y, side, side, NO_PADDING, ctx)
    if choose.pools_within_patches(kernel.shape, side, ctx):
        return patches.conv_pool(x, kernel, padding, side)
    y = conv(x, kernel, 1, padding, ctx)
    if choose.convolution(x.shape, kernel.shape, 1, padding, ctx).name != "fourier":
        return max_pool(y, side, side, NO_PADDING, ctx)
    # In the order that the Fourier method leaves the values in, which is then undone on fewer.
    inner = y.transpose(1, 2, 0, 3).reshape(1, *y.shape[1:3], -1)
    pooled = max_pool(inner, side, side, NO_PADDING, ctx)
    return pooled.reshape(*pooled.shape[1:3], len(y), -1).transpose(2, 0, 1, 3)


def dense(x: jax.Array, kernel: jax.Array, ctx: ForwardContext) -> jax.Array:
    if plan := choose.fused_dense_plan(x.shape, kernel.shape, ctx):
        return fused.conv(x[:, None, None], kernel[None, None], 1, NO_PADDING, plan)[:, 0, 0]
    if cpu := ctx.compute.fused_cpu if ctx.train else None:
        return matmul.dense(x, kernel, cpu)
    return x @ kernel


def max_pool(
    x: jax.Array, window: int, stride: int, padding: Padding, ctx: ForwardContext
) -> jax.Array:
    if choose.pools_by_slices(window, ctx):
        return pooling.max_pool(x, window, stride, padding, ctx.compute.platform == "cpu")
    return lax.reduce_window(
        x,
        -jnp.inf,
        lax.max,
        (1, window, window, 1),
        (1, stride, stride, 1),
        ((0, 0), *padding, (0, 0)),
    )


def avg_pool(
    x: jax.Array, window: int, stride: int, padding: Padding, ctx: ForwardContext
) -> jax.Array:
    """Padding counts as zeros."""
    total = lax.reduce_window(
        x, 0.0, lax.add, (1, window, window, 1), (1, stride, stride, 1), ((0, 0), *padding, (0, 0))
    )
    return total / window**2


def batch_norm(
    x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float, ctx: ForwardContext
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`x` normalised by its own statistics, then their mean and variance in float32."""
    if not ctx.compute.plain:
        return normalize.batch_norm(x, scale, bias, epsilon)
    wide, axes = x.astype(jnp.float32), tuple(range(x.ndim - 1))
    mean, variance = wide.mean(axes), wide.var(axes)
    y = (wide - mean) * (scale * lax.rsqrt(variance + epsilon)) + bias
    return y.astype(x.dtype), mean, variance


def dropout(x: jax.Array, rate: float, ctx: ForwardContext) -> jax.Array:
    if not ctx.train or rate == 0:
        return x
    return jnp.where(normalize.keep_mask(ctx.next_key(), x.shape, rate), x * (1 / (1 - rate)), 0)
