"""The parts of a transformer block in JAX, for CPUs without the fused kernels.

Each takes and returns what its fused kernel does. Their results are kept in memory: left alone,
XLA recomputes the whole residual stream for every reader, and transposes inside those loops.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from onchip.hardware.fusion import no_fusion
from onchip.ops.activations import GATES
from onchip.ops.fused.attention import Attention


def matmul(
    left: jax.Array,
    right: jax.Array,
    *,
    transpose_left: bool = False,
    transpose_right: bool = False,
    norm: tuple[jax.Array, jax.Array, float] | None = None,
    bias: jax.Array | None = None,
    gelu: bool = False,
    derivative: bool = False,
    factor: jax.Array | None = None,
    residual: jax.Array | None = None,
) -> Sequence[jax.Array]:
    """As `fused.matmul.matmul`, with a `right` matrix that this module's `pack` may have made."""
    if norm:
        left = _affine(*_standardise(left, norm[2]), *norm[:2])
    if right.ndim == 3:
        right, transpose_right = right[0], True
    y = _product(left, right, (int(not transpose_left), int(transpose_right)))
    if bias is None and factor is None and residual is None and not gelu:
        return [y]
    return _finish(gelu, derivative, y, bias, factor, residual)


@jax.jit
def pack(matrix: jax.Array) -> jax.Array:
    """A right matrix as (1, columns, depth), which XLA multiplies by about 8% faster."""
    return matrix.T[None]


@no_fusion(2)
def _product(left: jax.Array, right: jax.Array, axes: tuple[int, int]) -> jax.Array:
    return jnp.tensordot(left, right, axes)


@no_fusion(0, 1)
def _finish(
    gelu: bool,
    derivative: bool,
    y: jax.Array,
    bias: jax.Array | None,
    factor: jax.Array | None,
    residual: jax.Array | None,
) -> list[jax.Array]:
    y, slopes = y if bias is None else y + bias, []
    if derivative:
        slopes = [GATES["gelu"](y) + y * jnp.exp(-0.5 * y * y) * (2 * math.pi) ** -0.5]
    y = y * GATES["gelu"](y) if gelu else y
    y = y if factor is None else y * factor
    return [y if residual is None else y + residual, *slopes]


@no_fusion(1)
def _standardise(x: jax.Array, epsilon: float) -> tuple[jax.Array, jax.Array]:
    """The rows less their means, and one over their deviations."""
    centred = x - x.mean(1, keepdims=True)
    return centred, jax.lax.rsqrt(jnp.square(centred).mean(1, keepdims=True) + epsilon)


@no_fusion()
def _affine(centred: jax.Array, inverse: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    return centred * inverse * scale + bias


@no_fusion(3)
def layer_norm_gradient(
    x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float, dy: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """LayerNorm's result for the rows of a matrix, then the gradients of x, scale and bias."""
    centred, inverse = _standardise(x, epsilon)
    z = centred * inverse
    both = dy * z
    dx = dy * scale - (dy @ scale)[:, None] / len(scale) - z * (both @ scale)[:, None] / len(scale)
    return z * scale + bias, dx * inverse, both.sum(0), dy.sum(0)


def attention(shape: Attention, qkv: jax.Array) -> jax.Array:
    """Takes the queries, keys and values side by side."""
    queries, keys, values = _split_heads(shape, qkv, 3)
    weights, totals = _softmax_terms(queries[:, :, : shape.queries], keys)
    return _join_heads(shape.queries, _per_head(weights, values, "qk,kc->qc") / totals)


def attention_gradient(shape: Attention, qkv: jax.Array, dy: jax.Array) -> jax.Array:
    """Takes the argument of `attention` and the gradient of its result."""
    (queries, keys, values), (dy,) = _split_heads(shape, qkv, 3), _split_heads(shape, dy, 1)
    queries = queries[:, :, : shape.queries]
    weights, totals = _softmax_terms(queries, keys)
    dy /= totals
    d_weights = _per_head(dy, values, "qc,kc->qk")
    mean = (weights * d_weights).sum(-1, keepdims=True) / totals
    d_scores = weights * (d_weights - mean) * shape.channels**-0.5
    return _join_heads(
        shape.tokens,
        _per_head(d_scores, keys, "qk,kc->qc"),
        _per_head(d_scores, queries, "qk,qc->kc"),
        _per_head(weights, dy, "qk,qc->kc"),
    )


def _softmax_terms(queries: jax.Array, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The softmax's numerators and denominators. Dividing is cheaper after the next product."""
    scores = jnp.einsum("bhqc,bhkc->bhqk", queries, keys)
    weights = jnp.exp((scores - scores.max(-1, keepdims=True)) * keys.shape[-1] ** -0.5)
    return weights, weights.sum(-1, keepdims=True)


@no_fusion(2)
def _per_head(left: jax.Array, right: jax.Array, axes: str) -> jax.Array:
    return jnp.einsum("bh" + axes.replace(",", ",bh").replace(">", ">bh"), left, right)


@no_fusion(0, 2)
def _split_heads(shape: Attention, rows: jax.Array, parts: int) -> list[jax.Array]:
    """Each part of a matrix as (image, head, token, channel)."""
    cut = rows.reshape(shape.batch, -1, parts, shape.heads, shape.channels)
    return [cut[:, :, part].swapaxes(1, 2) for part in range(parts)]


def _join_heads(tokens: int, *parts: jax.Array) -> jax.Array:
    """The inverse of `_split_heads`. A part with fewer tokens is padded with zeros."""
    return _stack_heads(tokens, parts).reshape(len(parts[0]) * tokens, -1)


@no_fusion(0)
def _stack_heads(tokens: int, parts: Sequence[jax.Array]) -> jax.Array:
    padded = (jnp.pad(p, ((0, 0), (0, 0), (0, tokens - p.shape[2]), (0, 0))) for p in parts)
    return jnp.concatenate([part.swapaxes(1, 2) for part in padded], 2)
