"""Depthwise convolution in JAX, as sums of shifted slices that XLA compiles to one vector loop."""

import functools

import jax
import numpy as np
from jax import lax

from onchip.hardware.fusion import no_fusion
from onchip.ops.shapes import NO_PADDING, Padding, Size, output_size, pad

MAX_ROWS = 16
"""The kernel's gradient has a term to compile for each row, so taller images go in bands."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def conv(x: jax.Array, kernel: jax.Array, stride: int, padding: Padding) -> jax.Array:
    return _forward(x, kernel, stride, padding)[0]


def _forward(
    x: jax.Array, kernel: jax.Array, stride: int, padding: Padding
) -> tuple[jax.Array, tuple]:
    return _shifted_sum(pad(x, padding), kernel, stride), (x, kernel)


def _backward(
    stride: int, padding: Padding, saved: tuple, dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    window = kernel.shape[:2]
    edges = [
        (taps - 1 - before, side + before - stride * (outputs - 1) - 1, stride - 1)
        for taps, (before, _), side, outputs in zip(
            window, padding, x.shape[1:3], dy.shape[1:3], strict=True
        )
    ]
    spread = lax.pad(dy, np.zeros((), dy.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    dx = _shifted_sum(spread, kernel[::-1, ::-1], 1)
    return dx, _kernel_gradient(pad(x, padding), dy, window, stride)


conv.defvjp(_forward, _backward)


@no_fusion(2)
def _shifted_sum(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    size = output_size(x.shape[1:3], kernel.shape[:2], stride, NO_PADDING)
    down, across = (stride * (side - 1) + 1 for side in size)
    terms = (
        lax.slice(
            x, (0, i, j, 0), (len(x), i + down, j + across, x.shape[3]), (1, stride, stride, 1)
        )
        * kernel[i, j, 0]
        for i, j in np.ndindex(kernel.shape[:2])
    )
    return functools.reduce(lax.add, terms)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _kernel_gradient(x: jax.Array, dy: jax.Array, window: Size, stride: int) -> jax.Array:
    """XLA's reductions are slow, so the sum over rows is written out, and leaves them little."""
    rows = max(n for n in range(1, MAX_ROWS + 1) if dy.shape[1] % n == 0)
    bands = dy.shape[1] // rows

    def column(number: jax.Array) -> jax.Array:
        band, j = divmod(number, window[1])
        return _row_sum(x, dy, band * rows, j, rows, window[0], stride).sum(2)

    sums = lax.map(column, lax.iota(np.int32, bands * window[1]))
    # The batch may be split over devices, and a sum across them must not be inside a loop.
    return sums.sum(1).reshape(bands, window[1], window[0], 1, -1).sum(0).swapaxes(0, 1)


@no_fusion(4, 5, 6)
def _row_sum(
    x: jax.Array, dy: jax.Array, top: jax.Array, j: jax.Array, rows: int, taps: int, stride: int
) -> jax.Array:
    """(batch, kernel row, width, channel), for column `j` of the kernel."""
    batch, _, width, channels = dy.shape
    cut = functools.partial(lax.dynamic_slice, allow_negative_indices=False)
    span = stride * (width - 1) + 1

    def term(row: jax.Array) -> jax.Array:
        reached = cut(x, (0, stride * row, j, 0), (batch, taps, span, channels))
        gradient = cut(dy, (0, row, 0, 0), (batch, 1, width, channels))
        return lax.slice_in_dim(reached, 0, span, stride, axis=2) * gradient

    return functools.reduce(lax.add, (term(top + row) for row in range(rows)))
