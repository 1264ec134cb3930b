"""The division of a convolution into tiles and cache-sized blocks, and access to a tile.

Padding and 2x2 max pooling happen during those reads and writes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onchip.ops import winograd
from onchip.ops.fused.cpus import Cpu
from onchip.ops.fused.ir import Flag, Index, Int, Pointer, Vector
from onchip.ops.fused.matrices import STRIP, Partition
from onchip.ops.shapes import Padding, Size

Shape = tuple[int, ...]
Grid = list[list[Vector]]
Reader = Callable[[Index, int], Grid]
"""Gives a vector for each pixel, from its first channel and its width."""
Writer = Callable[[Index, Grid], None]

MAX_CHANNELS = 192


class Tiling(NamedTuple):
    """Along one axis, tile number n has `size` pixels from n * step + offset."""

    tiles: int
    step: int
    size: int
    offset: int = 0

    def halved(self) -> "Tiling":
        first, last = self.offset // 2, (self.offset + self.size - 1) // 2
        return Tiling(self.tiles, self.step // 2, last - first + 1, first)


Tilings = tuple[Tiling, Tiling]


@dataclasses.dataclass(frozen=True)
class Images:
    """Tiles are numbered through the batch, row by row."""

    start: Pointer
    shape: tuple[int, ...]
    zeros: Pointer
    """Read in place of a pixel that is outside."""
    discard: Pointer
    """Written in its place."""

    def reader(self, tilings: Tilings, tile: Int, channel: Index) -> Reader:
        pixels = self._pixels(tilings, tile, channel, self.zeros)
        return lambda at, width: [[(pixel + at).load(width) for pixel in row] for row in pixels]

    def writer(self, tilings: Tilings, tile: Int, channel: Index) -> Writer:
        pixels = self._pixels(tilings, tile, channel, self.discard)
        return lambda at, grid: store([[pixel + at for pixel in row] for row in pixels], grid)

    def _pixels(
        self, tilings: Tilings, tile: Int, channel: Index, outside: Pointer
    ) -> list[list[Pointer]]:
        (_, height, width, channels), (down, across) = self.shape, tilings
        above, column = divmod(tile, across.tiles)
        image, row = divmod(above, down.tiles)
        top, left = row * down.step + down.offset, column * across.step + across.offset
        corner = self.start + (((image * height + top) * width + left) * channels + channel)
        outside = outside.to(corner.element)

        def pixel(i: int, j: int, inside: Flag | bool) -> Pointer:
            place = corner + (i * width + j) * channels
            return inside.select(place, outside) if isinstance(inside, Flag) else place

        rows, columns = _inside(down, top, height), _inside(across, left, width)
        return [[pixel(i, j, a & b) for j, b in enumerate(columns)] for i, a in enumerate(rows)]


def store(places: list[list[Pointer]], grid: Grid) -> None:
    for row, values in zip(places, grid, strict=True):
        for place, value in zip(row, values, strict=True):
            place.store(value)


def _inside(tiling: Tiling, first: Int, side: int) -> list[Flag | bool]:
    """True where every tile has that pixel inside, which then needs no test."""
    last = (tiling.tiles - 1) * tiling.step
    return [
        0 <= tiling.offset + i < side - last or (first + i).below(side) for i in range(tiling.size)
    ]


@dataclasses.dataclass(frozen=True)
class Pooled:
    """Images of which memory holds one value for each 2x2 window, and which pixel it belongs to.

    Writing keeps the first maximum. Reading gives zeros for the other pixels, as a gradient needs.
    """

    values: Images
    argmax: Images

    def reader(self, tilings: Tilings, tile: Int, channel: Index) -> Reader:
        code, halved = tile.code, (tilings[0].halved(), tilings[1].halved())
        readers = [own.reader(halved, tile, channel) for own in (self.values, self.argmax)]
        rows, columns = ([divmod(t.offset % 2 + i, 2) for i in range(t.size)] for t in tilings)

        def read(at: Index, width: int) -> Grid:
            values, argmax = (own(at, width) for own in readers)
            return [
                [
                    argmax[i][j]
                    .compare("icmp eq", code.bytes(2 * lower + right, width))
                    .select(values[i][j], code.floats(0, width))
                    for j, right in columns
                ]
                for i, lower in rows
            ]

        return read

    def writer(self, tilings: Tilings, tile: Int, channel: Index) -> Writer:
        code, halved = tile.code, (tilings[0].halved(), tilings[1].halved())
        writers = [own.writer(halved, tile, channel) for own in (self.values, self.argmax)]

        def write(at: Index, grid: Grid) -> None:
            values, argmax = ([row[::2] for row in grid[::2]] for _ in range(2))
            for i, row in enumerate(values):
                for j, best in enumerate(row):
                    winner = code.bytes(0, best.width)
                    for number in (1, 2, 3):
                        value = grid[2 * i + number // 2][2 * j + number % 2]
                        # A NaN wins, and then keeps its place.
                        better = value.compare("fcmp ugt", best) & best.compare("fcmp ord", best)
                        best = better.select(value, best)
                        winner = better.select(code.bytes(number, best.width), winner)
                    values[i][j], argmax[i][j] = best, winner
            for own, results in zip(writers, (values, argmax), strict=True):
                own(at, results)

        return write


class Blocks(NamedTuple):
    tiles: Partition
    line: Partition
    lines: int
    """Taken together: 1, or all of them when they are short."""
    filters: Partition

    @property
    def features(self) -> int:
        return self.lines * self.line.size


@dataclasses.dataclass(frozen=True)
class Layout:
    """Each tile of the output comes from one matrix product for each of its points.

    With `tile`, those are Winograd's. Without, a point is an output pixel and the product is over
    its whole window, which is read in lines: a row of a window is contiguous.
    """

    images: Shape
    kernel: Shape
    stride: int
    padding: Padding
    """Only with `tile`: lines cannot be read across an edge."""
    size: Size
    """Of the output, before any pooling."""
    tile: Size | None = None
    pools: bool = False

    @property
    def sides(self) -> Size:
        return self.tile or ((2, 2) if self.pools else (1, 1))

    @property
    def lines(self) -> int:
        return 1 if self.tile else self.kernel[0]

    @property
    def line(self) -> int:
        return self.kernel[2] * (1 if self.tile else self.kernel[1])

    @property
    def filters(self) -> int:
        return self.kernel[3]

    @property
    def taps(self) -> Size:
        return self.kernel[:2] if self.tile else (1, 1)

    @functools.cached_property
    def axes(self) -> list[winograd.Plan]:
        if not self.tile:
            return [winograd.Plan(np.eye(n), np.ones((n, 1)), np.eye(n)) for n in self.sides]
        return [winograd.one_axis(*axis) for axis in zip(self.taps, self.tile, strict=True)]

    @property
    def points(self) -> int:
        return math.prod(len(axis.inputs) for axis in self.axes)

    @property
    def outputs(self) -> Tilings:
        down, across = (
            Tiling(math.ceil(side / n), n, n) for side, n in zip(self.size, self.sides, strict=True)
        )
        return down, across

    @property
    def inputs(self) -> Tilings:
        down, across = (
            Tiling(out.tiles, out.step * self.stride, len(axis.inputs), -before)
            for out, axis, (before, _) in zip(self.outputs, self.axes, self.padding, strict=True)
        )
        return down, across

    @property
    def tiles(self) -> int:
        return self.images[0] * self.outputs[0].tiles * self.outputs[1].tiles

    def blocks(self, cpu: Cpu, gradient: bool) -> Blocks:
        """Sizes that need about 1 MB, and keep the summed dimension the shortest."""
        tiles, features, filters = (24, 64, 64) if gradient else (48, 32, 64)
        if self.points <= 4:
            tiles, features, filters = 144, MAX_CHANNELS, 128
        panels = Partition.evenly(self.filters, filters, cpu.lanes)
        per_core = math.ceil(self.tiles * panels.blocks / cpu.cores)
        return Blocks(
            Partition.evenly(self.tiles, min(tiles, max(per_core, 2 * STRIP)), STRIP),
            Partition.evenly(self.line, features, cpu.lanes),
            self.lines if self.lines * self.line <= features else 1,
            panels,
        )
