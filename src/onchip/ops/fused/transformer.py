"""The two residual branches of a transformer block, and their gradients, on the fused kernels."""

import functools
from typing import NamedTuple

import jax

from onchip.ops.fused import attention, layer_norm
from onchip.ops.fused.cpus import Cpu
from onchip.ops.fused.matmul import matmul


class BranchWeights(NamedTuple):
    norm_scale: jax.Array
    norm_bias: jax.Array
    expand_kernel: jax.Array
    expand_bias: jax.Array
    project_kernel: jax.Array
    project_bias: jax.Array
    gain: jax.Array


class BranchConfig(NamedTuple):
    cpu: Cpu
    epsilon: float
    heads: int | None
    """Of the attention. None for the MLP, which applies GELU instead."""
    queries: int
    """How many of the first tokens get a result. All of them in the MLP."""


@functools.partial(jax.jit, static_argnums=2)
def branch(
    x: jax.Array, weights: BranchWeights, config: BranchConfig, residual: jax.Array | None = None
) -> jax.Array:
    """residual + gain * project(attention or GELU(expand(norm(x)))). The default residual is x.

    Arrays are (batch, token, channel). It is jitted so that all blocks are traced as one.
    """
    return _branch(x, x[:, : config.queries] if residual is None else residual, weights, config)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _branch(
    x: jax.Array, residual: jax.Array, weights: BranchWeights, config: BranchConfig
) -> jax.Array:
    return _forward(x, residual, weights, config, for_gradient=False)[0]


def _forward(
    x: jax.Array,
    residual: jax.Array,
    weights: BranchWeights,
    config: BranchConfig,
    for_gradient: bool = True,
) -> tuple[jax.Array, tuple]:
    (batch, _, width), cpu, is_mlp = x.shape, config.cpu, config.heads is None
    # The second of these is what the gradient needs: GELU's derivative, or attention's input.
    hidden, *saved = matmul(
        cpu,
        x.reshape(-1, width),
        weights.expand_kernel,
        norm=(weights.norm_scale, weights.norm_bias, config.epsilon),
        bias=weights.expand_bias,
        gelu=is_mlp,
        derivative=is_mlp and for_gradient,
    )
    if not is_mlp:
        saved = [hidden]
        (hidden,) = attention.forward(_attention(x, config), cpu)(hidden)
    (y,) = matmul(
        cpu,
        hidden,
        weights.project_kernel,
        bias=weights.project_bias,
        factor=weights.gain,
        residual=residual.reshape(-1, width),
    )
    return y.reshape(batch, -1, width), (x, weights, hidden, *saved)


def _backward(config: BranchConfig, kept: tuple, dy: jax.Array) -> tuple:
    x, weights, hidden, saved = kept
    width, cpu, is_mlp = x.shape[-1], config.cpu, config.heads is None
    d_rows = dy.reshape(-1, width)
    # Both are gradients for a gain of 1. They also give the gain's, without the branch's result.
    (d_kernel,), d_bias = matmul(cpu, hidden, d_rows, transpose_left=True), d_rows.sum(0)
    d_gain = (d_kernel * weights.project_kernel).sum(0) + d_bias * weights.project_bias
    (d_hidden,) = matmul(
        cpu,
        *(
            (d_rows * weights.gain, weights.project_kernel)
            if d_rows.size < weights.project_kernel.size
            else (d_rows, weights.project_kernel * weights.gain)
        ),
        transpose_right=True,
        factor=saved if is_mlp else None,
    )
    if not is_mlp:
        (d_hidden,) = attention.gradient(_attention(x, config), cpu)(saved, d_hidden)
    (d_normalised,) = matmul(cpu, d_hidden, weights.expand_kernel, transpose_right=True)
    norm = weights.norm_scale, weights.norm_bias, config.epsilon
    normalised, dx, *d_norm = layer_norm.gradient(cpu, x.reshape(-1, width), *norm, d_normalised)
    d_expand = *matmul(cpu, normalised, d_hidden, transpose_left=True), d_hidden.sum(0)
    d_project = d_kernel * weights.gain, d_bias * weights.gain
    return dx.reshape(x.shape), dy, BranchWeights._make([*d_norm, *d_expand, *d_project, d_gain])


_branch.defvjp(_forward, _backward)


def _attention(x: jax.Array, config: BranchConfig) -> attention.Attention:
    batch, tokens, width = x.shape
    assert config.heads
    return attention.Attention(batch, tokens, config.queries, config.heads, width // config.heads)
