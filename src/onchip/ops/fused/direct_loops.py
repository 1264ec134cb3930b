"""The inner loops of a direct convolution, dense or depthwise, over rows that are in cache."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onchip.ops.fused.cpus import Cpu
from onchip.ops.fused.ir import Code, Index, Int, Pointer, Vector
from onchip.ops.fused.matrices import Matrix, add_term

MAX_STRIP = 14
DEPTHWISE_STRIP = 7
"""Output pixels whose sums are in registers at once."""
SHORT_LOOP = 9


class Rows(NamedTuple):
    """Some rows of an image. Steps are in floats."""

    start: Pointer
    height: int
    width: int
    channels: int
    row_step: int
    pixel_step: int

    def at(self, row: Index, column: Index = 0, channel: Index = 0) -> Pointer:
        return self.start + row * self.row_step + column * self.pixel_step + channel

    def line(self, row: Index, first: int = 0, stride: int = 1) -> Matrix:
        """Every `stride`-th pixel of a row, as (pixels, channels)."""
        pixels = math.ceil((self.width - first) / stride)
        return Matrix(self.at(row, first), pixels, self.channels, stride * self.pixel_step)


class Taps(NamedTuple):
    """A grid of kernel positions. Position (i, j) meets the pixel i rows down and j across."""

    start: Pointer
    rows: int
    columns: int
    row_step: int
    column_step: int
    channel_step: int
    """From one source channel's weights to the next one's, in a dense kernel."""

    def at(self, row: Index, column: Index) -> Pointer:
        return self.start + row * self.row_step + column * self.column_step


def dense(cpu: Cpu, source: Rows, stride: int, taps: Taps, target: Matrix) -> None:
    """Set each pixel of `target` to the product of the taps with its window of `source`."""
    loops = [
        (taps.rows, source.row_step, taps.row_step),
        (taps.columns, source.pixel_step, taps.column_step),
        (source.channels, 1, taps.channel_step),
    ]
    if loops[1][1:] == (source.channels, source.channels * taps.channel_step):
        loops[1:] = [(taps.columns * source.channels, 1, taps.channel_step)]
    left = Matrix(source.start, target.rows, 1, stride * source.pixel_step)
    _multiply(cpu, left, taps.start, loops, target, add=False)


def dense_gradient(cpu: Cpu, x: Matrix, dy: Rows, sums: Taps) -> None:
    """Add each pixel of `x` times its window of `dy` to the taps' sums."""
    code = x.start.code
    for row in code.range(0, sums.rows):
        for column in code.range(0, sums.columns):
            target = Matrix(sums.at(row, column), x.columns, dy.channels, sums.channel_step)
            loops = [(x.rows, x.row_step, dy.pixel_step)]
            _multiply(cpu, x.transposed, dy.at(row, column), loops, target, add=True)


def _multiply(
    cpu: Cpu,
    left: Matrix,
    right: Pointer,
    loops: Sequence[tuple[int, int, int]],
    target: Matrix,
    add: bool,
) -> None:
    """A matrix product whose sum runs over nested loops of (count, left step, right step)."""
    code, lanes = right.code, cpu.lanes
    vectors = math.ceil(target.columns / lanes)
    panel = lanes * math.ceil(vectors / math.ceil(vectors / (cpu.registers // 8)))
    for column, span in code.chunks(target.columns, panel):
        parts = [(at, min(lanes, span - at)) for at in range(0, span, lanes)]
        most = min(MAX_STRIP, (cpu.registers - 2) // len(parts) - 1)
        for row, count in _even_chunks(code, target.rows, most):
            corner = target.at(row, column)
            places = [
                (corner + (i * target.row_step + at), width)
                for i in range(count)
                for at, width in parts
            ]
            sums = [place.load(width) if add else code.floats(0, width) for place, width in places]
            strip = left.block(row, 0, count, 1)
            sums = _add_terms(strip, right + column, parts, loops, sums)
            for (place, _), value in zip(places, sums, strict=True):
                place.store(value)


def _add_terms(
    left: Matrix,
    right: Pointer,
    parts: list[tuple[int, int]],
    loops: Sequence[tuple[int, int, int]],
    sums: list[Vector],
) -> list[Vector]:
    if not loops:
        return add_term(left, Matrix(right, 1, 1, 0), parts, 0, sums)
    (count, left_step, right_step), *inner = loops

    def turn(index: Index, sums: list[Vector]) -> list[Vector]:
        moved = left._replace(start=left.start + index * left_step)
        return _add_terms(moved, right + index * right_step, parts, inner, sums)

    if count == 1 or (count <= SHORT_LOOP and not inner):
        return functools.reduce(lambda sums, index: turn(index, sums), range(count), sums)
    return right.code.fold(0, count, sums, turn)


def depthwise(cpu: Cpu, source: Rows, stride: int, taps: Taps, target: Matrix) -> None:
    """`dense` for a kernel that keeps each channel to itself."""
    code = target.start.code
    for first, count in _even_chunks(code, target.rows, DEPTHWISE_STRIP):
        for channel, width in code.chunks(target.columns, cpu.lanes):
            window = source._replace(start=source.at(0, first * stride, channel))
            own = taps._replace(start=taps.start + channel)
            add_row = functools.partial(_add_depthwise_row, window, stride, own)
            sums = code.fold(0, taps.rows, [code.floats(0, width)] * count, add_row)
            corner = target.at(first, channel)
            for pixel, value in enumerate(sums):
                (corner + pixel * target.row_step).store(value)


def _add_depthwise_row(
    source: Rows, stride: int, taps: Taps, row: Int, sums: list[Vector]
) -> list[Vector]:
    """Each source pixel is loaded once, and added to every sum that it reaches."""
    width, line, kernel = sums[0].width, source.at(row), taps.at(row, 0)
    weights = [(kernel + j * taps.column_step).load(width) for j in range(taps.columns)]
    for column in range((len(sums) - 1) * stride + taps.columns):
        value = (line + column * source.pixel_step).load(width)
        for pixel, total in enumerate(sums):
            if 0 <= (j := column - pixel * stride) < taps.columns:
                sums[pixel] = total.plus_product(value, weights[j])
    return sums


def depthwise_gradient(cpu: Cpu, x: Matrix, dy: Rows, sums: Taps) -> None:
    """`dense_gradient` for a depthwise kernel."""
    code = x.start.code
    for channel, width in code.chunks(x.columns, cpu.lanes):
        for first, count in _even_chunks(code, sums.rows, max(1, 12 // sums.columns)):
            corner, grid = sums.at(first, 0) + channel, (range(count), range(sums.columns))
            cells = list(itertools.product(*grid))
            places = [corner + (i * sums.row_step + j * sums.column_step) for i, j in cells]
            offsets = [i * dy.row_step + j * dy.pixel_step for i, j in cells]
            window = dy._replace(start=dy.at(first, 0, channel))
            add = functools.partial(_add_pixel, x.block(0, channel, x.rows, width), window, offsets)
            totals = code.fold(0, x.rows, [place.load(width) for place in places], add)
            for place, total in zip(places, totals, strict=True):
                place.store(total)


def _add_pixel(
    x: Matrix, dy: Rows, offsets: list[int], pixel: Int, sums: list[Vector]
) -> list[Vector]:
    value, corner = x.at(pixel, 0).load(x.columns), dy.at(0, pixel)
    return [
        total.plus_product(value, (corner + offset).load(x.columns))
        for total, offset in zip(sums, offsets, strict=True)
    ]


def _even_chunks(code: Code, total: int, most: int) -> Iterator[tuple[Index, int]]:
    return code.chunks(total, math.ceil(total / math.ceil(total / most)))
