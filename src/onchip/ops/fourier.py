"""Stride-1 convolution of small images as matrix products, by way of a Fourier transform.

A product of two complex numbers is a sum of three real products, of their projections on lines
120 degrees apart. So every constant here is a cosine, and the channels are summed in one real
matrix product for each of about 1.5 terms a pixel, where a direct 5x5 convolution needs 25.

Inside, arrays are (height, width, batch, channel), which lets all products run without copies.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onchip.hardware.fusion import no_fusion
from onchip.ops.shapes import Padding, Size, output_size

ONE_PRODUCT_PIXELS = 64
"""Up to here both axes are transformed at once: the extra arithmetic costs less than a pass."""


class Term(NamedTuple):
    row: int
    column: int
    phase: float
    weight: float


def conv(x: jax.Array, kernel: jax.Array, padding: Padding) -> jax.Array:
    rows, columns = kernel.shape[:2]
    if columns == 1 and rows > 1:
        return conv(x.swapaxes(1, 2), kernel.swapaxes(0, 1), padding[::-1]).swapaxes(1, 2)
    if rows == 1 and x.shape[1] > 1 and padding[0] == (0, 0):
        # Rows are independent, so each is an image of its own.
        y = conv(x.reshape(-1, 1, *x.shape[2:]), kernel, padding)
        return y.reshape(*x.shape[:2], *y.shape[2:])
    return _conv(x.transpose(1, 2, 0, 3), kernel, padding).transpose(2, 0, 1, 3)


def period(size: Size, padding: Padding) -> Size:
    """The transform wraps around, so one margin of zeros pads both ends."""
    return size[0] + max(padding[0]), size[1] + max(padding[1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _conv(x: jax.Array, kernel: jax.Array, padding: Padding) -> jax.Array:
    return _forward(x, kernel, padding)[0]


def _forward(x: jax.Array, kernel: jax.Array, padding: Padding) -> tuple[jax.Array, tuple]:
    size, window = x.shape[:2], kernel.shape[:2]
    plan = _plan(size, window, padding)
    spectrum = _to_spectrum(x, plan.inputs)
    filters = jnp.tensordot(plan.kernel, kernel, 2)
    y = _from_spectrum(spectrum @ filters, plan.outputs)
    return y, (x, kernel, spectrum, filters)


def _backward(padding: Padding, saved: tuple, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel, spectrum, filters = saved
    plan = _plan(x.shape[:2], kernel.shape[:2], padding)
    d_spectrum = _to_spectrum(dy, plan.outputs)
    dx = _from_spectrum(jnp.einsum("tnk,tck->tnc", d_spectrum, filters), plan.inputs)
    d_filters = jnp.einsum("tnc,tnk->tck", spectrum, d_spectrum)
    return dx, jnp.tensordot(plan.kernel.transpose(1, 2, 0), d_filters, 1)


_conv.defvjp(_forward, _backward)

Transform = tuple[np.ndarray, ...]
"""One (term, row, column) matrix, or (group, 2, row) and then (group, term, 2, column)."""


class Plan(NamedTuple):
    inputs: Transform
    kernel: np.ndarray
    outputs: Transform


@no_fusion()
def _to_spectrum(x: jax.Array, transform: Transform) -> jax.Array:
    """(row, column, batch, channel) to (term, batch, channel)."""
    if len(transform) == 1:
        return jnp.tensordot(transform[0], x, 2)
    rows, columns = transform
    half = jnp.tensordot(rows, x, 1)
    spectrum = lax.dot_general(columns, half, (((2, 3), (1, 2)), ((0,), (0,))))
    return spectrum.reshape(-1, *x.shape[2:])


@no_fusion()
def _from_spectrum(spectrum: jax.Array, transform: Transform) -> jax.Array:
    """The transpose of `_to_spectrum`."""
    if len(transform) == 1:
        return jnp.tensordot(transform[0].transpose(1, 2, 0), spectrum, 1)
    rows, columns = transform
    grouped = spectrum.reshape(*columns.shape[:2], *spectrum.shape[1:])
    half = lax.dot_general(columns.transpose(0, 2, 3, 1), grouped, (((3,), (1,)), ((0,), (0,))))
    return jnp.tensordot(rows.transpose(2, 0, 1), half, 2)


@functools.cache
def _plan(size: Size, window: Size, padding: Padding) -> Plan:
    lengths = period(size, padding)
    groups = _groups(*lengths)
    at_once = size[0] * size[1] <= ONE_PRODUCT_PIXELS
    terms = [term for group in groups for term in group if term.weight or not at_once]
    taps = [np.arange(n) - before for n, (before, _) in zip(window, padding, strict=True)]
    weights = np.array([term.weight for term in terms]) / (lengths[0] * lengths[1])
    kernel = _cosines(terms, lengths, *taps) * weights[:, None, None]

    def transform(sides: Size, sign: int) -> Transform:
        rows, columns = (sign * np.arange(side) for side in sides)
        if at_once:
            return (_cosines(terms, lengths, rows, columns).astype(np.float32),)
        return _by_axis(groups, lengths, rows, columns)

    outputs = output_size(size, window, 1, padding)
    return Plan(transform(size, -1), kernel.astype(np.float32), transform(outputs, 1))


def _groups(height: int, width: int) -> list[list[Term]]:
    """Half of the spectrum, in equal groups that each need two rows of the first transform.

    These are a frequency's cosine and sine, or in the first group the two real frequencies.
    """

    def terms(row: int, column: int) -> list[Term]:
        if 2 * row % height == 0 and 2 * column % width == 0:
            return [Term(row, column, 0, 1)]
        return [Term(row, column, 2 * np.pi * third / 3, 8 / 3) for third in range(3)]

    real_rows = [0] if height % 2 else [0, height // 2]
    first = [t for row in real_rows for column in range(width // 2 + 1) for t in terms(row, column)]
    first += [Term(0, 0, 0, 0)] * (3 * width - len(first))
    others = range(1, (height + 1) // 2)
    return [first, *([t for column in range(width) for t in terms(row, column)] for row in others)]


def _cosines(terms: list[Term], lengths: Size, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    row, column, phase, _ = np.array(terms).T[:, :, None, None]
    turns = row * rows[:, None] / lengths[0] + column * columns / lengths[1]
    return np.cos(phase + 2 * np.pi * turns)


def _by_axis(
    groups: list[list[Term]], lengths: Size, rows: np.ndarray, columns: np.ndarray
) -> Transform:
    """`_cosines` in two factors, by cos(a + b) = cos(a) cos(b) - sin(a) sin(b)."""
    frequency, column, phase, _ = np.array(groups).transpose(2, 0, 1)[..., None]
    a = 2 * np.pi * np.arange(len(groups))[:, None] * rows / lengths[0]
    b = phase + 2 * np.pi * column * columns / lengths[1]
    first = np.stack([np.cos(a), np.sin(a)], axis=1)
    second = np.stack([np.cos(b), -np.sin(b)], axis=2)
    first[0, 1] = np.cos(np.pi * rows)
    second[0] = np.stack([np.cos(b[0]) * (frequency[0] == 0), np.cos(b[0]) * (frequency[0] > 0)], 1)
    return first.astype(np.float32), second.astype(np.float32)
