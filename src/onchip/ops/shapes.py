"""The geometry that convolution and pooling share."""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Size = tuple[int, ...]
"""Height and width, often sliced from a shape."""
Padding = tuple[tuple[int, int], tuple[int, int]]
NO_PADDING: Padding = ((0, 0), (0, 0))

FEW_CHANNELS = 8
"""Under this a pixel does not fill a vector register."""


def output_size(size: Size, window: Size, stride: int, padding: Padding) -> Size:
    height, width = (
        (side + sum(pad) - taps) // stride + 1
        for side, taps, pad in zip(size, window, padding, strict=True)
    )
    return height, width


def pad(x: jax.Array, padding: Padding, value: float = 0) -> jax.Array:
    """Negative padding crops."""
    edges = ((0, 0, 0), (*padding[0], 0), (*padding[1], 0), (0, 0, 0))
    return lax.pad(x, np.array(value, x.dtype), edges)


def windows(x: jax.Array, window: Size, stride: int) -> jax.Array:
    """(batch, height, width, row, column, channel).

    One gather runs several times faster than a concatenation of slices, and compiles faster.
    """
    if window == (1, 1):
        return x[:, ::stride, ::stride, None, None]
    batch, _, width, channels = x.shape
    starts = _corners(x, window, stride)[..., None] + width * np.arange(window[0])
    if channels < FEW_CHANNELS:
        # A window's row is contiguous, and long enough to copy as vectors.
        axes = lax.GatherDimensionNumbers((0, 4), (), (1,))
        sizes = batch, window[1] * channels
        flat, index = x.reshape(batch, -1), starts[..., None] * channels
        rows = lax.gather(flat, index, axes, sizes, mode="promise_in_bounds")
    else:
        index = (starts[..., None] + np.arange(window[1])).reshape(*starts.shape[:2], -1)
        rows = _take(x.reshape(batch, -1, channels), index)
    return rows.reshape(batch, *starts.shape[:2], *window, channels)


def transposed_windows(x: jax.Array, window: Size, stride: int) -> jax.Array:
    """(row, column, channel, batch, height, width), gathered value by value."""
    batch, _, width, channels = x.shape
    pixels = width * np.arange(window[0])[:, None] + np.arange(window[1])
    offsets = (pixels[..., None] * channels + np.arange(channels)).ravel()
    rows = _take(x.reshape(batch, -1), _corners(x, window, stride)[..., None] * channels + offsets)
    return rows.reshape(*rows.shape[:3], *window, channels).transpose(3, 4, 5, 0, 1, 2)


def _corners(x: jax.Array, window: Size, stride: int) -> jax.Array:
    """The number of each window's first pixel."""
    down, across = output_size(x.shape[1:3], window, stride, NO_PADDING)
    return stride * (x.shape[2] * jnp.arange(down)[:, None] + jnp.arange(across))


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    return x.at[:, index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def overlap_add(
    block: Callable[[slice, slice], jax.Array],
    window: Size,
    stride: int,
    padding: Padding,
    size: Size,
) -> jax.Array:
    """Add overlapping windows back into an image, in one pass and without a scatter.

    The window is cut into blocks of `stride` by `stride` positions, whose copies never overlap.
    `block(rows, columns)` gives one, as (batch, height, row, width, column, channel).
    """
    down, across = (-(-side // stride) for side in window)
    parts = []
    for i, j in itertools.product(range(down), range(across)):
        rows = slice(i * stride, min((i + 1) * stride, window[0]))
        columns = slice(j * stride, min((j + 1) * stride, window[1]))
        part = block(rows, columns)
        vertical = (i, down - 1 - i), (0, stride - part.shape[2])
        horizontal = (j, across - 1 - j), (0, stride - part.shape[4])
        edges = [(*edge, 0) for edge in ((0, 0), *vertical, *horizontal, (0, 0))]
        parts.append(lax.pad(part, np.zeros((), part.dtype), edges))
    total = functools.reduce(lax.add, parts)
    batch, height, _, width, _, channels = total.shape
    total = total.reshape(batch, height * stride, width * stride, channels)
    (top, _), (left, _) = padding
    bottom, right = size[0] + top - height * stride, size[1] + left - width * stride
    return pad(total, ((-top, bottom), (-left, right)))
