"""A convolution and its gradients, each in one pass over memory.

A task transforms a block of tiles into its thread's scratch memory, multiplies there, and writes
only finished values. No sum spans two tasks, so results do not depend on timing.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from onchip.ops import patches
from onchip.ops.fused.cpus import Cpu
from onchip.ops.fused.ir import Code, Flag, Index, Int, Pointer, Vector
from onchip.ops.fused.matrices import Matrix, Partition, accumulate
from onchip.ops.fused.runtime import CACHE_LINE, Kernel
from onchip.ops.fused.tiling import MAX_CHANNELS, Blocks, Grid, Images, Layout, Pooled, Shape, store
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
    y, *argmax = _convolution_kernel(layout, plan.cpu)(x, kernel)
    return y, (x, kernel, argmax)


def _backward(
    layout: Layout, plan: Plan, saved: tuple, dy: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel, argmax = saved
    (parts,) = _gradient_kernel(layout, plan.cpu)(x, dy, *argmax)
    d_kernel, size = functools.reduce(jax.lax.add, parts), x.shape[1:3]
    if plan.gradient_tile is None:
        return patches.image_gradient(dy, kernel, layout.stride, layout.padding, size), d_kernel
    flipped = kernel[::-1, ::-1].swapaxes(2, 3)
    (rows, columns), ((top, bottom), (left, right)) = kernel.shape[:2], layout.padding
    margins = (rows - 1 - top, rows - 1 - bottom), (columns - 1 - left, columns - 1 - right)
    back = Layout(dy.shape, flipped.shape, 1, margins, size, plan.gradient_tile)
    (dx,) = _convolution_kernel(back, plan.cpu, unpools=plan.pools)(dy, *argmax, flipped)
    return dx, d_kernel


_conv.defvjp(_forward, _backward)


@functools.cache
def _convolution_kernel(layout: Layout, cpu: Cpu, unpools: bool = False) -> Kernel:
    """Takes the images, their argmax if it `unpools`, and the kernel."""
    blocks = layout.blocks(cpu, gradient=False)

    def work(code: Code, number: Int, buffers: list[Pointer], memory: Pointer) -> None:
        space = _Workspace(layout, blocks, cpu, memory)
        x, kernel = space.images(buffers[: 1 + unpools], layout.images), buffers[1 + unpools]
        y = space.images(buffers[2 + unpools :], _output_shape(layout))
        tile_block, filter_block = divmod(number, blocks.filters.blocks)
        tile, filter = blocks.tiles.start(tile_block), blocks.filters.start(filter_block)
        for block in code.range(0, layout.lines // blocks.lines * blocks.line.blocks):
            line, start, repeated = space.features(block)
            space.load_inputs(x, tile, line, start)
            space.load_weights(kernel, line * layout.line + start, filter)
            space.add_to_outputs(repeated, fresh=block.below(1))
        space.store_outputs(y, tile, filter)

    return Kernel(
        title="convolution",
        cpu=cpu,
        arguments=[*_arrays(layout.images, unpools), *_arrays(layout.kernel)],
        results=_arrays(_output_shape(layout), layout.pools),
        work=work,
        tasks=blocks.tiles.blocks * blocks.filters.blocks,
        memory=_scratch_floats(layout, blocks),
    )


@functools.cache
def _gradient_kernel(layout: Layout, cpu: Cpu) -> Kernel:
    """Takes the images, and the output's gradient with any argmax.

    A kernel with too few blocks for the cores is summed in parts, which the caller adds.
    """
    blocks = layout.blocks(cpu, gradient=True)
    per_part = layout.lines // blocks.lines * blocks.line.blocks * blocks.filters.blocks
    wanted = math.ceil(2 * cpu.cores / per_part)
    parts = Partition(blocks.tiles.blocks, math.ceil(blocks.tiles.blocks / wanted))

    def work(code: Code, number: Int, buffers: list[Pointer], memory: Pointer) -> None:
        space = _Workspace(layout, blocks, cpu, memory)
        x = space.images(buffers[:1], layout.images)
        dy = space.images(buffers[1:-1], _output_shape(layout))
        part, rest = divmod(number, per_part)
        feature_block, filter_block = divmod(rest, blocks.filters.blocks)
        (line, start, _), filter = space.features(feature_block), blocks.filters.start(filter_block)
        first = part * parts.size
        for block in code.range(first, (first + parts.size).at_most(parts.total)):
            tile = blocks.tiles.start(block)
            space.load_inputs(x, tile, line, start)
            space.load_outputs(dy, tile, filter)
            space.add_to_weights(blocks.tiles.overlap(block), fresh=block.below(first + 1))
        kernel = buffers[-1] + part * math.prod(layout.kernel)
        space.store_weights(kernel, line * layout.line + start, filter)

    return Kernel(
        title="kernel_gradient",
        cpu=cpu,
        arguments=[*_arrays(layout.images), *_arrays(_output_shape(layout), layout.pools)],
        results=_arrays((parts.blocks, *layout.kernel)),
        work=work,
        tasks=parts.blocks * per_part,
        memory=_scratch_floats(layout, blocks),
    )


def _arrays(shape: Shape, pooled: bool = False) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, own) for own in (np.float32, np.int8)[: 1 + pooled]]


def _output_shape(layout: Layout) -> Shape:
    return layout.images[0], *(side >> layout.pools for side in layout.size), layout.filters


class _Stack(NamedTuple):
    """A matrix for each point. A line between them keeps them in different sets of the cache."""

    start: Pointer
    grid: Shape
    rows: int
    columns: int

    @staticmethod
    def step(rows: int, columns: int) -> int:
        return rows * columns + -(rows * columns) % CACHE_LINE + CACHE_LINE

    def __call__(self, point: Index) -> Matrix:
        start = self.start + point * self.step(self.rows, self.columns)
        return Matrix(start, self.rows, self.columns, self.columns)

    def _places(self, row: Index, column: Index) -> list[list[Pointer]]:
        first, step = self(0).at(row, column), self.step(self.rows, self.columns)
        down, across = self.grid
        return [[first + (i * across + j) * step for j in range(across)] for i in range(down)]

    def load(self, row: Index, column: Index, width: int) -> Grid:
        return [[place.load(width) for place in line] for line in self._places(row, column)]

    def store(self, row: Index, column: Index, grid: Grid) -> None:
        store(self._places(row, column), grid)


def _matrices(blocks: Blocks) -> list[tuple[int, int]]:
    tiles, features, filters = blocks.tiles.size, blocks.features, blocks.filters.size
    return [(tiles, features), (features, filters), (tiles, filters)]


def _scratch_floats(layout: Layout, blocks: Blocks) -> int:
    return 2 * MAX_CHANNELS + layout.points * sum(_Stack.step(*own) for own in _matrices(blocks))


class _Workspace:
    """For each point, outputs = inputs @ weights, and weights = inputs.T @ outputs for gradients.

    A `load` transforms a block of an array into one of those, and a `store` transforms it back.
    """

    def __init__(self, layout: Layout, blocks: Blocks, cpu: Cpu, memory: Pointer) -> None:
        self.layout, self.blocks, self.cpu, self.code = layout, blocks, cpu, memory.code
        self._zeros, self._discard = memory, memory + MAX_CHANNELS
        for at, width in self._vectors(MAX_CHANNELS):
            (self._zeros + at).store(self.code.floats(0, width))
        grid, free = tuple(len(axis.inputs) for axis in layout.axes), 2 * MAX_CHANNELS
        stacks = []
        for shape in _matrices(blocks):
            stacks.append(_Stack(memory + free, grid, *shape))
            free += layout.points * _Stack.step(*shape)
        self.inputs, self.weights, self.outputs = stacks

    def images(self, buffers: list[Pointer], shape: Shape) -> Images | Pooled:
        first, *argmax = (Images(own, shape, self._zeros, self._discard) for own in buffers)
        return Pooled(first, *argmax) if argmax else first

    def features(self, block: Int) -> tuple[Int, Int, Index]:
        """The block's first line, where it starts in that, and how much of it is repeated."""
        line, part = divmod(block, self.blocks.line.blocks)
        return line, self.blocks.line.start(part), self.blocks.line.overlap(part)

    def load_inputs(self, x: Images | Pooled, tile: Int, line: Int, start: Int) -> None:
        layout, size = self.layout, self.blocks.line.size
        down, across = (axis.inputs for axis in layout.axes)
        pitch = layout.images[2] * layout.images[3]
        for row in self.code.range(0, self.blocks.tiles.size):
            read = x.reader(layout.inputs, tile + row, line * pitch + start)
            for number in range(self.blocks.lines):
                for at, width in self._vectors(size):
                    grid = _transform(down, read(at + number * pitch, width), across)
                    self.inputs.store(row, at + number * size, grid)

    def load_weights(self, kernel: Pointer, feature: Int, filter: Int) -> None:
        down, across = (axis.kernel for axis in self.layout.axes)
        for row, at, width, taps in self._taps(kernel, feature, filter):
            grid = [[tap.load(width) for tap in line] for line in taps]
            self.weights.store(row, at, _transform(down, grid, across))

    def store_weights(self, kernel: Pointer, feature: Int, filter: Int) -> None:
        down, across = (axis.kernel.T for axis in self.layout.axes)
        for row, at, width, taps in self._taps(kernel, feature, filter):
            store(taps, _transform(down, self.weights.load(row, at, width), across))

    def load_outputs(self, y: Images | Pooled, tile: Int, filter: Int) -> None:
        down, across = (axis.outputs for axis in self.layout.axes)
        for row in self.code.range(0, self.blocks.tiles.size):
            read = y.reader(self.layout.outputs, tile + row, filter)
            for at, width in self._vectors(self.blocks.filters.size):
                self.outputs.store(row, at, _transform(down, read(at, width), across))

    def store_outputs(self, y: Images | Pooled, tile: Int, filter: Int) -> None:
        down, across = (axis.outputs.T for axis in self.layout.axes)
        for row in self.code.range(0, self.blocks.tiles.size):
            write = y.writer(self.layout.outputs, tile + row, filter)
            for at, width in self._vectors(self.blocks.filters.size):
                write(at, _transform(down, self.outputs.load(row, at, width), across))

    def add_to_outputs(self, skip: Index, fresh: Flag) -> None:
        for point in self.code.range(0, self.layout.points):
            matrices = self.inputs(point), self.weights(point), self.outputs(point)
            accumulate(self.cpu, *matrices, skip, fresh, self._zeros)

    def add_to_weights(self, skip: Index, fresh: Flag) -> None:
        for point in self.code.range(0, self.layout.points):
            matrices = self.inputs(point).transposed, self.outputs(point), self.weights(point)
            accumulate(self.cpu, *matrices, skip, fresh, self._zeros)

    def _taps(
        self, kernel: Pointer, feature: Int, filter: Int
    ) -> Iterator[tuple[Int, Index, int, list[list[Pointer]]]]:
        (rows, columns), filters = self.layout.taps, self.layout.filters
        step = self.layout.line * filters
        for row in self.code.range(0, self.blocks.features):
            for at, width in self._vectors(self.blocks.filters.size):
                first = kernel + ((feature + row) * filters + filter + at)
                taps = [
                    [first + (i * columns + j) * step for j in range(columns)] for i in range(rows)
                ]
                yield row, at, width, taps

    def _vectors(self, channels: int) -> Iterator[tuple[Index, int]]:
        return self.code.chunks(channels, self.cpu.lanes)


def _transform(down: np.ndarray, grid: Grid, across: np.ndarray) -> Grid:
    """down @ grid @ across.T, where the two matrices are constants."""
    columns = [_apply(down, column) for column in zip(*grid, strict=True)]
    return [_apply(across, row) for row in zip(*columns, strict=True)]


def _apply(matrix: np.ndarray, vectors: Sequence[Vector]) -> list[Vector]:
    """Points come in pairs, p and -p, whose rows share their even and their odd terms."""
    results: list[Vector] = []
    while len(results) < len(matrix):
        row, *following = matrix[len(results) :]
        if following and row[::2].any() and row[1::2].any():
            mirrored = row * (-1) ** np.arange(len(row))
            plus, minus = (np.allclose(following[0], sign * mirrored) for sign in (1, -1))
            if plus or minus:
                even, odd = (_combine(row[at::2], vectors[at::2]) for at in (0, 1))
                results += [even + odd, even - odd if plus else odd - even]
                continue
        results.append(_combine(row, vectors))
    return results


def _combine(weights: np.ndarray, vectors: Sequence[Vector]) -> Vector:
    terms = [term for term in zip(weights.tolist(), vectors, strict=True) if term[0]]
    (weight, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    code = total.code
    if weight != 1:
        total = total * code.floats(weight, total.width)
    for weight, vector in others:
        total = total.plus_product(code.floats(weight, total.width), vector)
    return total
