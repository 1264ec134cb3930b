"""Read and write tiles of a batch of images, with padding and 2x2 max pooling on the way."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from onchip.ops.fused.ir import Flag, Index, Int, Pointer
from onchip.ops.fused.products import Grid

Reader = Callable[[Index, int], Grid]
"""Gives a vector for each pixel, from its first channel and its width."""
Writer = Callable[[Index, Grid], None]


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
    waste: Pointer
    """Written in its place."""

    def reader(self, tilings: Tilings, tile: Int, channel: Index) -> Reader:
        pixels = self._pixels(tilings, tile, channel, self.zeros)
        return lambda at, width: [[(pixel + at).load(width) for pixel in row] for row in pixels]

    def writer(self, tilings: Tilings, tile: Int, channel: Index) -> Writer:
        pixels = self._pixels(tilings, tile, channel, self.waste)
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
            return inside.choose(place, outside) if isinstance(inside, Flag) else place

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
    winners: Images

    def reader(self, tilings: Tilings, tile: Int, channel: Index) -> Reader:
        code, halved = tile.code, (tilings[0].halved(), tilings[1].halved())
        readers = [own.reader(halved, tile, channel) for own in (self.values, self.winners)]
        rows, columns = ([divmod(t.offset % 2 + i, 2) for i in range(t.size)] for t in tilings)

        def read(at: Index, width: int) -> Grid:
            values, winners = (own(at, width) for own in readers)
            return [
                [
                    winners[i][j]
                    .compare("icmp eq", code.bytes(2 * lower + right, width))
                    .choose(values[i][j], code.floats(0, width))
                    for j, right in columns
                ]
                for i, lower in rows
            ]

        return read

    def writer(self, tilings: Tilings, tile: Int, channel: Index) -> Writer:
        code, halved = tile.code, (tilings[0].halved(), tilings[1].halved())
        writers = [own.writer(halved, tile, channel) for own in (self.values, self.winners)]

        def write(at: Index, grid: Grid) -> None:
            values, winners = ([row[::2] for row in grid[::2]] for _ in range(2))
            for i, row in enumerate(values):
                for j, best in enumerate(row):
                    winner = code.bytes(0, best.width)
                    for number in (1, 2, 3):
                        value = grid[2 * i + number // 2][2 * j + number % 2]
                        # A NaN wins, and then keeps its place.
                        better = value.compare("fcmp ugt", best) & best.compare("fcmp ord", best)
                        best = better.choose(value, best)
                        winner = better.choose(code.bytes(number, best.width), winner)
                    values[i][j], winners[i][j] = best, winner
            for own, results in zip(writers, (values, winners), strict=True):
                own(at, results)

        return write
