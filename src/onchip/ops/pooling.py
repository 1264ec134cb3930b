"""Pooling as elementwise work on strided slices, which XLA fuses with its neighbours.

The gradient of `lax.reduce_window` is a scatter that fuses with nothing and rereads the input.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onchip.hardware.fusion import no_fusion
from onchip.ops.shapes import NO_PADDING, Padding, Size, output_size, overlap_add, pad

MAX_WINDOW = 8
"""Each position in the window is an operation to compile."""


def max_pool(x: jax.Array, window: int, stride: int, padding: Padding, on_cpu: bool) -> jax.Array:
    return _max_pool(x, x.shape[1:3], window, stride, padding, on_cpu)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3, 4, 5))
def _max_pool(
    x: jax.Array, size: Size, window: int, stride: int, padding: Padding, on_cpu: bool
) -> jax.Array:
    return _forward(x, size, window, stride, padding, on_cpu)[0]


def _forward(
    x: jax.Array, size: Size, window: int, stride: int, padding: Padding, on_cpu: bool
) -> tuple[jax.Array, jax.Array]:
    pool = _first_maximum_unfused if on_cpu else _first_maximum
    return pool(pad(x, padding, -np.inf), window, stride)


def _first_maximum(x: jax.Array, window: int, stride: int) -> tuple[jax.Array, jax.Array]:
    """Each window's maximum, and the first position to reach it, as `lax` breaks ties."""
    down, across = (
        stride * (n - 1) + 1
        for n in output_size(x.shape[1:3], (window, window), stride, NO_PADDING)
    )
    batch, _, _, channels = x.shape
    candidates = [
        lax.slice(x, (0, i, j, 0), (batch, i + down, j + across, channels), (1, stride, stride, 1))
        for i in range(window)
        for j in range(window)
    ]
    best = functools.reduce(lax.max, candidates)
    winner = lax.full(best.shape, len(candidates) - 1, np.int32)
    for number in reversed(range(len(candidates) - 1)):
        numbered = lax.full(best.shape, number, np.int32)
        winner = lax.select(lax.eq(candidates[number], best), numbered, winner)
    return best, winner.astype(np.int8)


_first_maximum_unfused = no_fusion(1, 2)(_first_maximum)


def _backward(
    size: Size,
    window: int,
    stride: int,
    padding: Padding,
    on_cpu: bool,
    winner: jax.Array,
    dy: jax.Array,
) -> tuple[jax.Array]:
    numbers = np.arange(window**2, dtype=np.int8).reshape(window, 1, window, 1)

    def block(rows: slice, columns: slice) -> jax.Array:
        won = winner[:, :, None, :, None] == numbers[rows, :, columns]
        return jnp.where(won, dy[:, :, None, :, None], 0)

    return (overlap_add(block, (window, window), stride, padding, size),)


_max_pool.defvjp(_forward, _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def max_of_groups(x: jax.Array, groups: int) -> jax.Array:
    """Max pooling of windows that lie side by side along the channels."""
    return _groups_forward(x, groups)[0]


def _groups_forward(x: jax.Array, groups: int) -> tuple[jax.Array, jax.Array]:
    """One reduction gives both results. XLA vectorises it only over a single short axis."""
    candidates = x.reshape(*x.shape[:-1], groups, -1)
    numbers = lax.broadcasted_iota(np.int8, candidates.shape, x.ndim - 1)

    def better(a: tuple, b: tuple) -> tuple:
        first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return lax.max(a[0], b[0]), lax.select(first, a[1], b[1])

    start = np.array(-np.inf, x.dtype), np.int8(groups)
    return lax.reduce((candidates, numbers), start, better, (x.ndim - 1,))


def _groups_backward(groups: int, winner: jax.Array, dy: jax.Array) -> tuple[jax.Array]:
    return (_to_winners(groups, winner, dy).reshape(*dy.shape[:-1], -1),)


@no_fusion(0)
def _to_winners(groups: int, winner: jax.Array, dy: jax.Array) -> jax.Array:
    won = winner[..., None, :] == np.arange(groups, dtype=np.int8)[:, None]
    return jnp.where(won, dy[..., None, :], 0)


max_of_groups.defvjp(_groups_forward, _groups_backward)
