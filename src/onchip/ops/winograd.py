"""Stride-1 convolution of large images by Winograd's minimal filtering (Lavin and Gray, 2015).

Overlapping tiles of the image, and the kernel, are evaluated as polynomials at a few points. The
channels are summed in one matrix product per point, and interpolation gives a tile of the output.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onchip.hardware.fusion import no_fusion, product
from onchip.ops.shapes import Padding, Size, output_size, overlap_add, pad, windows

POINTS = {
    1: (),
    2: (0,),
    3: (1, -1),
    4: (0, 1, -1),
    5: (3 / 8, -3 / 8, 5 / 4, -5 / 4),
    6: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2),
    7: (3 / 8, -3 / 8, 3 / 4, -3 / 4, 2, -2),
    8: (0, 1 / 2, -1 / 2, 1, -1, 2, -2),
}
"""By their count, which includes infinity. These fractions magnify rounding errors least."""


class Plan(NamedTuple):
    """Each is (point, row, column)."""

    inputs: np.ndarray
    kernel: np.ndarray
    outputs: np.ndarray


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def conv(x: jax.Array, kernel: jax.Array, padding: Padding, tile: int) -> jax.Array:
    """`tile` is the side of the outputs that are computed together."""
    return _forward(x, kernel, padding, tile)[0]


def _forward(
    x: jax.Array, kernel: jax.Array, padding: Padding, tile: int
) -> tuple[jax.Array, tuple]:
    plan = _plan(kernel.shape[:2], tile)
    height, width = output_size(x.shape[1:3], kernel.shape[:2], 1, padding)
    (top, bottom), (left, right) = padding
    padded = pad(x, ((top, bottom + -height % tile), (left, right + -width % tile)))
    values = _evaluate_tiles(padded, plan.inputs, tile)
    filters = product(plan.kernel, kernel, 2)
    tiles = product(plan.outputs.transpose(1, 2, 0), _multiply(values, filters), 1)
    _, _, batch, down, across, _ = tiles.shape
    y = tiles.transpose(2, 3, 0, 4, 1, 5).reshape(batch, down * tile, across * tile, -1)
    return y[:, :height, :width], (x, kernel, values, filters)


def _backward(
    padding: Padding, tile: int, saved: tuple, dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel, values, filters = saved
    plan = _plan(kernel.shape[:2], tile)
    _, batch, down, across, _ = values.shape
    dy = pad(dy, ((0, down * tile - dy.shape[1]), (0, across * tile - dy.shape[2])))
    tiles = dy.reshape(batch, down, tile, across, tile, -1).transpose(2, 4, 0, 1, 3, 5)
    d_values, d_filters = _multiply_gradients(values, filters, product(plan.outputs, tiles, 2))
    d_tiles = product(plan.inputs.transpose(1, 2, 0), d_values, 1)

    def block(rows: slice, columns: slice) -> jax.Array:
        return d_tiles[rows, columns].transpose(2, 3, 0, 4, 1, 5)

    dx = overlap_add(block, d_tiles.shape[:2], tile, padding, x.shape[1:3])
    return dx, product(plan.kernel.transpose(1, 2, 0), d_filters, 1)


conv.defvjp(_forward, _backward)


@no_fusion(2)
def _evaluate_tiles(x: jax.Array, matrix: np.ndarray, tile: int) -> jax.Array:
    """(point, batch, tile row, tile column, channel)."""
    return product(matrix, windows(x, matrix.shape[1:], tile).transpose(3, 4, 0, 1, 2, 5), 2)


@no_fusion()
def _multiply(values: jax.Array, filters: jax.Array) -> jax.Array:
    return jnp.einsum("pnhwc,pck->pnhwk", values, filters)


@no_fusion()
def _multiply_gradients(
    values: jax.Array, filters: jax.Array, d_multiplyed: jax.Array
) -> tuple[jax.Array, jax.Array]:
    rows, d_rows = (a.reshape(len(a), -1, a.shape[-1]) for a in (values, d_multiplyed))
    d_values = jnp.einsum("ptk,pck->ptc", d_rows, filters).reshape(values.shape)
    return d_values, jnp.einsum("ptc,ptk->pck", rows, d_rows)


@functools.cache
def _plan(window: Size, tile: int) -> Plan:
    both = zip(one_axis(window[0], tile), one_axis(window[1], tile), strict=True)
    matrices = (np.einsum("pi,qj->pqij", rows, columns) for rows, columns in both)
    return Plan(*(m.reshape(-1, *m.shape[2:]).astype(np.float32) for m in matrices))


def one_axis(taps: int, tile: int) -> Plan:
    count = tile + taps - 1

    def powers(terms: int) -> np.ndarray:
        finite = np.vander(np.array(POINTS[count], float), terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    return Plan(np.linalg.inv(powers(count)).T.round(12), powers(taps), powers(tile))
