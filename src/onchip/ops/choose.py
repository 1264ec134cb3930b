"""Which algorithm runs for which shape and device. docs/cpu-kernels.md gives the reasons."""

import itertools
import math
from typing import Literal, NamedTuple

from onchip.ops import fourier, fused, pooling, winograd
from onchip.ops.activations import Activation
from onchip.ops.context import ForwardContext
from onchip.ops.fused import direct
from onchip.ops.shapes import FEW_CHANNELS, Padding, Size, output_size

Shape = tuple[int, ...]

MEMORY_COST = 30
"""Writing a value to memory and reading it back, in multiply-adds."""
MAX_FOURIER_SIDE = 40
MAX_DIRECT_SIDE = 7
NARROW_DENSE = 16
EVALUATION_POINTS = 6
"""Winograd's larger tiles are faster, but more than double the rounding error of the logits."""


class Algorithm(NamedTuple):
    name: Literal["lax", "patches", "fourier", "winograd"]
    tile: int = 0


def fused_plan(
    x: Shape, kernel: Shape, stride: int, padding: Padding, ctx: ForwardContext, pools: bool = False
) -> fused.Plan | None:
    """How to run a fused kernel, which beats every other algorithm wherever it can run."""
    most = max(winograd.POINTS)
    if not (cpu := ctx.compute.fused_cpu):
        return None
    if stride > 1 or max(kernel[:2]) >= most:
        return fused.Plan(cpu, None, None)
    size = output_size(x[1:3], kernel[:2], 1, padding)
    tile = _tile(x[0], size, kernel[:2], pools, most if ctx.train else EVALUATION_POINTS)
    gradient_tile = _tile(x[0], x[1:3], kernel[:2], pools, most)
    return fused.Plan(cpu, None if kernel[2] < FEW_CHANNELS else tile, gradient_tile, pools)


def direct_layer(
    x: Shape, kernel: Shape, stride: int, padding: Padding, activation: Activation
) -> direct.Layer | None:
    """The layer, if the direct kernels can compute it and it has more than one pixel an image."""
    layer = direct.Layer(x, kernel, stride, padding, activation)
    window, edges = kernel[:2], zip(kernel[:2], padding, strict=True)
    suits = (
        (kernel[2] == x[3] or kernel[2:] == (1, x[3]))
        and x[1] * x[2] > 1
        and stride <= min(2, *window)
        and all(min(edge) >= 0 and max(edge) < side <= MAX_DIRECT_SIDE for side, edge in edges)
        and output_size(x[1:3], window, stride, padding) == layer.result[1:3]
    )
    return layer if suits else None


def fused_dense_plan(x: Shape, kernel: Shape, ctx: ForwardContext) -> fused.Plan | None:
    """A narrow layer trains fastest as a 1x1 convolution, which splits its sums over cores."""
    cpu = ctx.compute.fused_cpu if ctx.train and len(x) == 2 else None
    return fused.Plan(cpu, None, None) if cpu and kernel[1] <= NARROW_DENSE else None


def _tile(batch: int, size: Size, window: Size, even: bool, most: int) -> Size:
    """Fitted to measurements: a point costs twice as much once a tile has 42 of them, and
    transforming the kernel as much as 8 tiles.
    """

    def cost(tile: Size) -> int:
        points = math.prod(side + taps - 1 for side, taps in zip(tile, window, strict=True))
        tiles = batch * math.ceil(size[0] / tile[0]) * math.ceil(size[1] / tile[1])
        return points * (tiles + 8) * (points + 42)

    step = 1 + even
    sides = (range(step, max(step, most + 1 - taps) + 1, step) for taps in window)
    return min(itertools.product(*sides), key=cost)


def convolution(
    x: Shape, kernel: Shape, stride: int, padding: Padding, ctx: ForwardContext
) -> Algorithm:
    """The cheapest in JAX, by an estimate from shapes alone so that a run can be repeated."""
    if not ctx.compute.tuned_for_cpu:
        return Algorithm("lax")
    rows, columns, inputs, filters = kernel
    if stride > 1 or inputs < FEW_CHANNELS or max(rows, columns) < 3 or min(map(min, padding)) < 0:
        return Algorithm("patches")
    batch, size = x[0], (x[1], x[2])
    height, width = output_size(size, (rows, columns), 1, padding)

    def transformed(terms: int, images: int, work_per_value: int) -> int:
        """Transforms of images and kernel, and a matrix product for each term."""
        pairs = inputs * filters
        per_image = pairs + (inputs + filters) * (work_per_value + 2 * MEMORY_COST)
        return terms * (images * per_image + pairs * (rows * columns + 2 * MEMORY_COST))

    copied = batch * height * width * rows * columns * inputs
    costs = {Algorithm("patches"): copied * (filters + MEMORY_COST)}
    if max(size) <= MAX_FOURIER_SIDE:
        down, across = fourier.period(size, padding)
        # A kernel of one row or column is transformed along itself alone.
        length, lines = (
            (across, down) if rows == 1 else (down, across) if columns == 1 else (down * across, 1)
        )
        costs[Algorithm("fourier")] = transformed(3 * length // 2, batch * lines, max(size))
    if min(rows, columns) >= 3:
        most = max(winograd.POINTS) if ctx.train else EVALUATION_POINTS
        for tile in range(2, most + 2 - max(rows, columns)):
            points = (tile + rows - 1) * (tile + columns - 1)
            tiles = batch * math.ceil(height / tile) * math.ceil(width / tile)
            costs[Algorithm("winograd", tile)] = transformed(points, tiles, points)
    return min(costs, key=costs.__getitem__)


def depthwise_by_slices(x: Shape, kernel: Shape, ctx: ForwardContext) -> bool:
    return (
        ctx.compute.tuned_for_cpu and kernel[2:] == (1, x[3]) and max(kernel[:2]) <= MAX_DIRECT_SIDE
    )


def pools_within_patches(kernel: Shape, side: int, ctx: ForwardContext) -> bool:
    return ctx.compute.tuned_for_cpu and kernel[2] < FEW_CHANNELS and side == 2


def pools_by_slices(window: int, ctx: ForwardContext) -> bool:
    """A TPU keeps `lax`, whose gradient its compiler has a kernel for."""
    return ctx.compute.platform != "tpu" and not ctx.compute.plain and window <= pooling.MAX_WINDOW
