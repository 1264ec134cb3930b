"""One thread's own memory, and the transforms that fill and empty it for a piece of work."""

from collections.abc import Iterator
from typing import NamedTuple

from onchip.ops.fused.cpus import Cpu
from onchip.ops.fused.images import Images, Pooled, store
from onchip.ops.fused.ir import Flag, Index, Int, Pointer
from onchip.ops.fused.layout import MOST_CHANNELS, Blocks, Layout, Shape
from onchip.ops.fused.products import Grid, Matrix, multiply, transform
from onchip.ops.fused.runtime import CACHE_LINE


class Stack(NamedTuple):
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


def floats_needed(layout: Layout, blocks: Blocks) -> int:
    return 2 * MOST_CHANNELS + layout.points * sum(Stack.step(*own) for own in _matrices(blocks))


class Piece:
    """For each point, outputs = inputs @ weights, and weights = inputs.T @ outputs for gradients.

    A `take` transforms a block of an array into one of those, and a `give` transforms it back.
    """

    def __init__(self, layout: Layout, blocks: Blocks, cpu: Cpu, memory: Pointer) -> None:
        self.layout, self.blocks, self.cpu, self.code = layout, blocks, cpu, memory.code
        self._zeros, self._waste = memory, memory + MOST_CHANNELS
        for at, width in self._vectors(MOST_CHANNELS):
            (self._zeros + at).store(self.code.floats(0, width))
        grid, free = tuple(len(axis.inputs) for axis in layout.axes), 2 * MOST_CHANNELS
        stacks = []
        for shape in _matrices(blocks):
            stacks.append(Stack(memory + free, grid, *shape))
            free += layout.points * Stack.step(*shape)
        self.inputs, self.weights, self.outputs = stacks

    def images(self, buffers: list[Pointer], shape: Shape) -> Images | Pooled:
        first, *winners = (Images(own, shape, self._zeros, self._waste) for own in buffers)
        return Pooled(first, *winners) if winners else first

    def features(self, block: Int) -> tuple[Int, Int, Index]:
        """The block's first line, where it starts in that, and how much of it is repeated."""
        line, part = divmod(block, self.blocks.line.blocks)
        return line, self.blocks.line.start(part), self.blocks.line.overlap(part)

    def take_inputs(self, x: Images | Pooled, tile: Int, line: Int, start: Int) -> None:
        layout, size = self.layout, self.blocks.line.size
        down, across = (axis.inputs for axis in layout.axes)
        pitch = layout.images[2] * layout.images[3]
        for row in self.code.range(0, self.blocks.tiles.size):
            read = x.reader(layout.inputs, tile + row, line * pitch + start)
            for number in range(self.blocks.lines):
                for at, width in self._vectors(size):
                    grid = transform(down, read(at + number * pitch, width), across)
                    self.inputs.store(row, at + number * size, grid)

    def take_weights(self, kernel: Pointer, feature: Int, filter: Int) -> None:
        down, across = (axis.kernel for axis in self.layout.axes)
        for row, at, width, taps in self._taps(kernel, feature, filter):
            grid = [[tap.load(width) for tap in line] for line in taps]
            self.weights.store(row, at, transform(down, grid, across))

    def give_weights(self, kernel: Pointer, feature: Int, filter: Int) -> None:
        down, across = (axis.kernel.T for axis in self.layout.axes)
        for row, at, width, taps in self._taps(kernel, feature, filter):
            store(taps, transform(down, self.weights.load(row, at, width), across))

    def take_outputs(self, y: Images | Pooled, tile: Int, filter: Int) -> None:
        down, across = (axis.outputs for axis in self.layout.axes)
        for row in self.code.range(0, self.blocks.tiles.size):
            read = y.reader(self.layout.outputs, tile + row, filter)
            for at, width in self._vectors(self.blocks.filters.size):
                self.outputs.store(row, at, transform(down, read(at, width), across))

    def give_outputs(self, y: Images | Pooled, tile: Int, filter: Int) -> None:
        down, across = (axis.outputs.T for axis in self.layout.axes)
        for row in self.code.range(0, self.blocks.tiles.size):
            write = y.writer(self.layout.outputs, tile + row, filter)
            for at, width in self._vectors(self.blocks.filters.size):
                write(at, transform(down, self.outputs.load(row, at, width), across))

    def add_to_outputs(self, skip: Index, fresh: Flag) -> None:
        for point in self.code.range(0, self.layout.points):
            matrices = self.inputs(point), self.weights(point), self.outputs(point)
            multiply(self.cpu, *matrices, skip, fresh, self._zeros)

    def add_to_weights(self, skip: Index, fresh: Flag) -> None:
        for point in self.code.range(0, self.layout.points):
            matrices = self.inputs(point).transposed, self.outputs(point), self.weights(point)
            multiply(self.cpu, *matrices, skip, fresh, self._zeros)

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
