"""The arithmetic of a kernel, on values that are in registers or in a core's own cache."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onchip.ops.fused.cpus import Cpu
from onchip.ops.fused.ir import Flag, Index, Pointer, Vector

Grid = list[list[Vector]]
MOST_ROWS = 12


class Matrix(NamedTuple):
    start: Pointer
    rows: int
    columns: int
    row_step: int
    column_step: int = 1

    def at(self, row: Index, column: Index) -> Pointer:
        return self.start + row * self.row_step + column * self.column_step

    def block(self, row: Index, column: Index, rows: int, columns: int) -> "Matrix":
        return self._replace(start=self.at(row, column), rows=rows, columns=columns)

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.start, self.columns, self.rows, self.column_step, self.row_step)


def multiply(
    cpu: Cpu, left: Matrix, right: Matrix, sums: Matrix, skip: Index, fresh: Flag, zeros: Pointer
) -> None:
    """Add left @ right, without its first `skip` terms, to `sums`, or to `zeros` if `fresh`."""
    code = sums.start.code
    for column, span in code.chunks(sums.columns, cpu.lanes * cpu.registers // 8):
        parts = [(at, min(cpu.lanes, span - at)) for at in range(0, span, cpu.lanes)]
        # The sums, a row of `right` and one value of `left` must all stay in registers.
        most = min(MOST_ROWS, (cpu.registers - 2) // len(parts) - 1)
        for row, count in code.chunks(sums.rows, most):
            corner = sums.at(row, column)
            rows = [corner + i * sums.row_step for i in range(count)]
            sources = [fresh.choose(zeros, own) for own in rows]
            before = [(source + at).load(width) for source in sources for at, width in parts]
            strip = left._replace(start=left.at(row, 0), rows=count)
            panel = right._replace(start=right.at(0, column))
            step = functools.partial(add_term, strip, panel, parts)
            after = code.fold(skip, left.columns, before, step)
            for (own, (at, _)), value in zip(itertools.product(rows, parts), after, strict=True):
                (own + at).store(value)


def add_term(
    left: Matrix, right: Matrix, parts: list[tuple[int, int]], term: Index, sums: list[Vector]
) -> list[Vector]:
    across, down = right.at(term, 0), left.at(0, term)
    vectors = [(across + at).load(width) for at, width in parts]
    results, before, widths = [], iter(sums), sorted({width for _, width in parts})
    for row in range(left.rows):
        spread = {width: (down + row * left.row_step).broadcast(width) for width in widths}
        results += [next(before).plus_product(spread[vector.width], vector) for vector in vectors]
    return results


def transform(down: np.ndarray, grid: Grid, across: np.ndarray) -> Grid:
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
