"""How one convolution is cut into tiles, and into blocks that fit in a core's own cache."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from onchip.ops import winograd
from onchip.ops.fused.cpus import Cpu
from onchip.ops.fused.images import Tiling, Tilings
from onchip.ops.fused.ir import Index, Int
from onchip.ops.shapes import Padding, Size

Shape = tuple[int, ...]
MOST_CHANNELS = 192
STRIP = 6
"""The rows that the product of 64 columns keeps in registers."""


class Cut(NamedTuple):
    """Blocks of one size, which need one piece of code: the last overlaps the one before it."""

    total: int
    size: int

    @classmethod
    def evenly(cls, total: int, most: int, unit: int = 1) -> "Cut":
        share = math.ceil(total / math.ceil(total / most))
        return cls(total, min(total, share + -share % unit))

    @property
    def blocks(self) -> int:
        return math.ceil(self.total / self.size)

    def start(self, block: Int) -> Int:
        return (block * self.size).at_most(self.total - self.size)

    def overlap(self, block: Int) -> Index:
        return block * self.size - self.start(block) if self.total % self.size else 0


class Blocks(NamedTuple):
    tiles: Cut
    line: Cut
    lines: int
    """Taken together: 1, or all of them when they are short."""
    filters: Cut

    @property
    def features(self) -> int:
        return self.lines * self.line.size


@dataclasses.dataclass(frozen=True)
class Layout:
    """Each tile of the output comes from one matrix product for each of its points.

    With `tile`, those are Winograd's. Without, a point is an output pixel and the product is over
    its whole window, which is read in lines: a row of a window lies in one piece.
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
        """Sizes that need about 1 MB, and make the side that is summed over the shortest."""
        tiles, features, filters = (24, 64, 64) if gradient else (48, 32, 64)
        if self.points <= 4:
            tiles, features, filters = 144, MOST_CHANNELS, 128
        panels = Cut.evenly(self.filters, filters, cpu.lanes)
        a_core = math.ceil(self.tiles * panels.blocks / cpu.cores)
        return Blocks(
            Cut.evenly(self.tiles, min(tiles, max(a_core, 2 * STRIP)), STRIP),
            Cut.evenly(self.line, features, cpu.lanes),
            self.lines if self.lines * self.line <= features else 1,
            panels,
        )
