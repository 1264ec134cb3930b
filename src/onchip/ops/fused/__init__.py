"""Convolution by machine code that is written for each shape, when a program first needs it.

`kernels` says what the code does, in terms of `piece`, `images` and `products`, on the blocks of
a `layout`. `ir` is the notation, `handler` the way in from XLA, and `machine` the compiler.
"""

import functools
from typing import NamedTuple

import jax

from onchip.ops import patches
from onchip.ops.fused import kernels
from onchip.ops.fused.cpus import Cpu
from onchip.ops.fused.layout import Layout
from onchip.ops.shapes import NO_PADDING, Padding, Size, output_size, pad


class Plan(NamedTuple):
    cpu: Cpu
    tile: Size | None
    """Winograd's, which needs a stride of 1. Without one, whole windows are multiplied."""
    gradient_tile: Size | None
    """For the images' gradient. Without one XLA computes it, and nothing can be pooled."""
    pools: bool = False
    """Take the maximum of each 2x2 window of the result. Both tiles must then be even."""


def conv(x: jax.Array, kernel: jax.Array, stride: int, padding: Padding, plan: Plan) -> jax.Array:
    size = output_size(x.shape[1:3], kernel.shape[:2], stride, padding)
    if plan.pools:
        size = tuple(side - side % 2 for side in size)
    if plan.tile is None:
        x, padding = pad(x, padding), NO_PADDING
    layout = Layout(x.shape, kernel.shape, stride, padding, size, plan.tile, plan.pools)
    return _conv(x, kernel, layout, plan)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _conv(x: jax.Array, kernel: jax.Array, layout: Layout, plan: Plan) -> jax.Array:
    return _forward(x, kernel, layout, plan)[0]


def _forward(
    x: jax.Array, kernel: jax.Array, layout: Layout, plan: Plan
) -> tuple[jax.Array, tuple]:
    y, *winners = kernels.convolution(layout, plan.cpu)(x, kernel)
    return y, (x, kernel, winners)


def _backward(
    layout: Layout, plan: Plan, saved: tuple, dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel, winners = saved
    (parts,) = kernels.kernel_gradient(layout, plan.cpu)(x, dy, *winners)
    d_kernel, size = functools.reduce(jax.lax.add, parts), x.shape[1:3]
    if plan.gradient_tile is None:
        return patches.image_gradient(dy, kernel, layout.stride, layout.padding, size), d_kernel
    turned = kernel[::-1, ::-1].swapaxes(2, 3)
    (rows, columns), ((top, bottom), (left, right)) = kernel.shape[:2], layout.padding
    margins = (rows - 1 - top, rows - 1 - bottom), (columns - 1 - left, columns - 1 - right)
    back = Layout(dy.shape, turned.shape, 1, margins, size, plan.gradient_tile)
    (dx,) = kernels.convolution(back, plan.cpu, unpools=plan.pools)(dy, *winners, turned)
    return dx, d_kernel


_conv.defvjp(_forward, _backward)
