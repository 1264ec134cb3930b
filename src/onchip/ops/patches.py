"""Any convolution as one matrix product: each window is copied into a row (im2col)."""

import functools

import jax
import jax.numpy as jnp

from onchip.hardware.fusion import no_fusion, product
from onchip.ops.pooling import max_of_groups
from onchip.ops.shapes import (
    FEW_CHANNELS,
    Padding,
    Size,
    overlap_add,
    pad,
    transposed_windows,
    windows,
)

SHORT_PATCH = 64
"""Shorter ones are gathered transposed: that is slower, but their product is much faster."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def conv(x: jax.Array, kernel: jax.Array, stride: int, padding: Padding) -> jax.Array:
    return _forward(x, kernel, stride, padding)[0]


def conv_pool(x: jax.Array, kernel: jax.Array, padding: Padding, side: int) -> jax.Array:
    """Convolution and max pooling, with one patch for a whole pooling window.

    The kernel is repeated at each offset in the window. With few channels, the products with
    zeros cost less than copying a patch for every pixel.
    """
    shifted = [
        jnp.pad(kernel, ((i, side - 1 - i), (j, side - 1 - j), (0, 0), (0, 0)))
        for i in range(side)
        for j in range(side)
    ]
    return max_of_groups(conv(x, jnp.concatenate(shifted, axis=3), side, padding), side**2)


def _forward(
    x: jax.Array, kernel: jax.Array, stride: int, padding: Padding
) -> tuple[jax.Array, tuple]:
    return _gather_and_multiply(pad(x, padding), kernel, stride), (x, kernel)


def _backward(
    stride: int, padding: Padding, saved: tuple, dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    window, (inputs, filters) = kernel.shape[:2], kernel.shape[2:]
    if stride == 1 and window != (1, 1) and FEW_CHANNELS <= filters <= inputs:
        return _from_patches_of_gradient(x, kernel, dy, padding)
    dx = image_gradient(dy, kernel, stride, padding, x.shape[1:3])
    return dx, _kernel_gradient(pad(x, padding), dy, window, stride)


conv.defvjp(_forward, _backward)


def image_gradient(
    dy: jax.Array, kernel: jax.Array, stride: int, padding: Padding, size: Size
) -> jax.Array:
    d_patches = product(dy, kernel.transpose(3, 0, 1, 2), 1)

    def block(rows: slice, columns: slice) -> jax.Array:
        return d_patches[:, :, :, rows, columns].transpose(0, 1, 3, 2, 4, 5)

    return overlap_add(block, kernel.shape[:2], stride, padding, size)


def _from_patches_of_gradient(
    x: jax.Array, kernel: jax.Array, dy: jax.Array, padding: Padding
) -> tuple[jax.Array, jax.Array]:
    """Both gradients from one copy: for each input pixel, of the outputs that it reached."""
    rows, columns = kernel.shape[:2]
    (top, bottom), (left, right) = padding
    margins = (rows - 1 - top, rows - 1 - bottom), (columns - 1 - left, columns - 1 - right)
    reached = _gather(pad(dy, margins), (rows, columns))
    dx = product(reached, kernel[::-1, ::-1].swapaxes(2, 3), 3)
    return dx, _transposed_product(reached, x)[::-1, ::-1].swapaxes(2, 3)


@no_fusion(1)
def _gather(x: jax.Array, window: Size) -> jax.Array:
    return windows(x, window, 1)


@no_fusion(2)
def _gather_and_multiply(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    return product(windows(x, kernel.shape[:2], stride), kernel, 3)


@no_fusion(2, 3)
def _kernel_gradient(x: jax.Array, dy: jax.Array, window: Size, stride: int) -> jax.Array:
    """The patches are gathered again, which costs less than keeping them."""
    if x.shape[3] < FEW_CHANNELS and x.shape[3] * window[0] * window[1] < SHORT_PATCH:
        return product(transposed_windows(x, window, stride), dy, 3)
    return _transposed_product(windows(x, window, stride), dy)


@no_fusion()
def _transposed_product(patches: jax.Array, dy: jax.Array) -> jax.Array:
    # Unless it is given matrices, XLA transposes the patches in memory.
    flat = dy.reshape(-1, dy.shape[3])
    product = jnp.tensordot(patches.reshape(len(flat), -1), flat, (0, 0))
    return product.reshape(*patches.shape[3:], -1)
