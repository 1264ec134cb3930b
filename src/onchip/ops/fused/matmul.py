"""A matrix product with LayerNorm before it, and bias, GELU, scaling and a residual after it.

A task computes a block of the result. It copies a panel of the right matrix into its thread's
scratch memory, and multiplies strips of the left matrix with it while the next panel is prefetched.
Weights therefore need no preparation, and may change at every step. Each sum is taken in one order,
so the result does not depend on the number of cores.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from onchip.ops.fused import functions
from onchip.ops.fused.cpus import Cpu
from onchip.ops.fused.ir import Code, Flag, Int, Pointer, Vector
from onchip.ops.fused.layout import Cut
from onchip.ops.fused.products import Matrix, add_term
from onchip.ops.fused.runtime import CACHE_LINE, Kernel

STRIP = 6
"""Rows whose sums are in registers at once."""
UNROLL = 4
MAX_DEPTH, MAX_ROWS, MAX_SUMS = 384, 216, 84_000
"""A block of the left matrix, two panels and the partial sums then fit in 1 MB of L2 cache."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def dense(x: jax.Array, kernel: jax.Array, cpu: Cpu) -> jax.Array:
    """x @ kernel, with gradients. `x` may have any number of leading axes."""
    (y,) = matmul(cpu, x.reshape(-1, x.shape[-1]), kernel)
    return y.reshape(*x.shape[:-1], -1)


def _dense_backward(cpu: Cpu, saved: tuple, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    rows, d_rows = (own.reshape(-1, own.shape[-1]) for own in (x, dy))
    (dx,) = matmul(cpu, d_rows, kernel, transpose_right=True)
    (d_kernel,) = matmul(cpu, rows, d_rows, transpose_left=True)
    return dx.reshape(x.shape), d_kernel


dense.defvjp(lambda x, kernel, cpu: (dense(x, kernel, cpu), (x, kernel)), _dense_backward)


def matmul(
    cpu: Cpu,
    left: jax.Array,
    right: jax.Array,
    *,
    transpose_left: bool = False,
    transpose_right: bool = False,
    norm: tuple[jax.Array, jax.Array, float] | None = None,
    bias: jax.Array | None = None,
    gelu: bool = False,
    derivative: bool = False,
    factor: jax.Array | None = None,
    residual: jax.Array | None = None,
) -> Sequence[jax.Array]:
    """residual + factor * gelu(norm(left) @ right + bias), in float32. It has no gradient.

    Args:
        cpu: The processor to generate code for.
        left: (rows, depth), or (depth, rows) with `transpose_left`.
        right: (depth, columns), or (columns, depth) with `transpose_right`.
        transpose_left: See `left`.
        transpose_right: See `right`.
        norm: The scale, bias and epsilon of a LayerNorm of the rows. Not with `transpose_left`.
        bias: (columns,).
        gelu: Apply the exact GELU.
        derivative: Also return the GELU's derivative.
        factor: (columns,) or (rows, columns).
        residual: (rows, columns).

    Returns:
        A list of the result and, if asked for, the derivative.
    """
    rows, depth = left.shape[::-1] if transpose_left else left.shape
    columns = right.shape[0 if transpose_right else 1]
    scale, offset, epsilon = norm or (None, None, 0.0)
    optional = {"scale": scale, "offset": offset, "bias": bias, "residual": residual}
    optional["gain" if factor is not None and factor.ndim == 1 else "factor"] = factor
    given = {name: array for name, array in optional.items() if array is not None}
    transposes = transpose_left, transpose_right
    product = Product(rows, depth, columns, transposes, tuple(given), epsilon, gelu, derivative)
    return _kernel(product, cpu)(left, right, *given.values())


@dataclasses.dataclass(frozen=True)
class Product:
    rows: int
    depth: int
    columns: int
    transposes: tuple[bool, bool]
    optional: tuple[str, ...]
    """The names of the arguments that follow the two matrices."""
    epsilon: float
    gelu: bool
    derivative: bool

    @property
    def arguments(self) -> dict[str, tuple[int, ...]]:
        left, right = (self.rows, self.depth), (self.depth, self.columns)
        shapes = dict.fromkeys(("scale", "offset"), left[1:])
        shapes |= dict.fromkeys(("bias", "gain"), right[1:])
        return {
            "left": left[::-1] if self.transposes[0] else left,
            "right": right[::-1] if self.transposes[1] else right,
        } | {name: shapes.get(name, (self.rows, self.columns)) for name in self.optional}

    @property
    def results(self) -> dict[str, tuple[int, ...]]:
        names = ("result", "derivative")[: 1 + self.derivative]
        return dict.fromkeys(names, (self.rows, self.columns))

    @property
    def copies_left(self) -> bool:
        return self.transposes[0] or "scale" in self.optional

    def blocks(self, cpu: Cpu) -> tuple[Cut, Cut, Cut]:
        """The division of rows, depth and columns with the lowest estimated time."""
        depth, panel = Cut.evenly(self.depth, MAX_DEPTH, CACHE_LINE), panel_width(cpu)

        def cuts(total: int, most: int, unit: int) -> list[Cut]:
            sizes = range(unit, min(total, most) + unit, unit)
            return sorted({Cut.evenly(total, size, unit) for size in sizes})

        def time(blocks: tuple[Cut, Cut, Cut]) -> float:
            rows, _, columns = blocks
            # Copying a panel costs as much as 8 more rows, and reading rows as 30 more columns.
            task = (rows.size + 8) * (columns.size + 30 * (1 + self.copies_left))
            # Cores seldom finish together, which favours smaller tasks.
            return task * (math.ceil(rows.blocks * columns.blocks / cpu.cores) + 0.25)

        choices = [
            (rows, depth, columns)
            for rows in cuts(self.rows, MAX_ROWS, STRIP)
            for columns in cuts(self.columns, self.columns, panel)
            if depth.blocks == 1 or rows.size * columns.size <= MAX_SUMS
        ]
        return min(choices, key=time)


@functools.cache
def _kernel(product: Product, cpu: Cpu) -> Kernel:
    rows, depth, columns = product.blocks(cpu)
    panel_columns, several = panel_width(cpu), depth.blocks > 1
    scratch = [
        (depth.size, panel_columns),
        (rows.size, columns.size) if several else (STRIP, panel_columns),
        (rows.size * product.copies_left, depth.size if product.transposes[0] else product.depth),
    ]
    shapes = product.arguments | product.results

    def work(code: Code, task: Int, buffers: list[Pointer], memory: Pointer) -> None:
        # A vector is a matrix whose rows are all the same.
        arrays = {
            name: Matrix(start, shape[0], shape[-1], shape[1] if len(shape) == 2 else 0)
            for (name, shape), start in zip(shapes.items(), buffers, strict=True)
        }
        left, right = (
            arrays[name].transposed if transposed else arrays[name]
            for name, transposed in zip(("left", "right"), product.transposes, strict=True)
        )
        panel_memory, sums, left_copy = allocate(memory, scratch)
        row_block, column_block = divmod(task, columns.blocks)
        top, first = rows.start(row_block), columns.start(column_block)
        left = left.block(top, 0, rows.size, product.depth)
        right = right.block(0, first, product.depth, columns.size)
        if "scale" in arrays:
            _layer_norm(cpu, left, arrays["scale"], arrays["offset"], product.epsilon, left_copy)
            left = left_copy
        for start, terms in code.chunks(product.depth, depth.size):
            strips, end = left.block(0, start, rows.size, terms), code.integer(start) + terms
            if product.transposes[0]:
                strips = copy(cpu, strips, left_copy)
            more = end.below(product.depth)
            for column, width in code.chunks(columns.size, panel_columns):
                panel = copy(cpu, right.block(start, column, terms, width), panel_memory)
                beside = code.integer(column) + width
                below = right.at(more.choose(end, code.integer(0)), 0)
                following = beside.below(columns.size).choose(right.at(start, beside), below)
                upcoming = right._replace(start=following, rows=terms, columns=width)
                for row, count in code.chunks(rows.size, STRIP):
                    corner = (row, column) if several else (0, 0)
                    tile = sums.block(*corner, count, width)
                    tiles = {
                        name: matrix.block(top + row, first + column, count, width)
                        for name, matrix in arrays.items()
                        if name not in ("left", "right", "scale", "offset")
                    }
                    last = code.integer(product.depth - 1).below(end)
                    with code.when(last):
                        _prefetch_tiles([own for own in tiles.values() if own.row_step])
                    fresh = code.integer(start).below(1) if several else True
                    ahead = _prefetcher(upcoming, divmod(code.integer(row), STRIP)[0])
                    strip = strips.block(row, 0, count, terms)
                    multiply_strip(cpu, strip, panel, tile, fresh, ahead)
                    with code.when(last):
                        _finish(cpu, tile, tiles, product.gelu)

    return Kernel(
        title="matmul",
        cpu=cpu,
        arguments=[jax.ShapeDtypeStruct(s, np.float32) for s in product.arguments.values()],
        results=[jax.ShapeDtypeStruct(s, np.float32) for s in product.results.values()],
        work=work,
        pieces=rows.blocks * columns.blocks,
        memory=floats_needed(scratch),
    )


def _layer_norm(
    cpu: Cpu, x: Matrix, scale: Matrix, offset: Matrix, epsilon: float, result: Matrix
) -> None:
    code = x.start.code
    for row in code.range(0, x.rows):
        read, _ = functions.standardise(cpu, x.at(row, 0), x.columns, epsilon)
        for at, width in code.chunks(x.columns, cpu.lanes):
            gain, shift = (own.at(0, at).load(width) for own in (scale, offset))
            result.at(row, at).store(shift.plus_product(read(at, width), gain))


def _finish(cpu: Cpu, sums: Matrix, tiles: dict[str, Matrix], gelu: bool) -> None:
    """Turn a tile of sums into results. `tiles` has the matching tile of each array."""
    for row in sums.start.code.range(0, sums.rows):
        for at in range(0, sums.columns, cpu.lanes):
            width = min(cpu.lanes, sums.columns - at)
            places = {name: tile.at(row, at) for name, tile in tiles.items()}
            value = sums.at(row, at).load(width)
            if "bias" in places:
                value += places["bias"].load(width)
            if gelu:
                value, derivative = functions.gelu(value)
                if "derivative" in places:
                    places["derivative"].store(derivative)
            if factor := places.get("gain") or places.get("factor"):
                value *= factor.load(width)
            if "residual" in places:
                value += places["residual"].load(width)
            places["result"].store(value)


def _prefetch_tiles(tiles: list[Matrix]) -> None:
    for tile in tiles:
        for row in range(tile.rows):
            for column in range(0, tile.columns, CACHE_LINE):
                tile.at(row, column).prefetch()


def _prefetcher(panel: Matrix, strip: Int) -> Callable[[Int], None]:
    """Each strip fetches its share of the next panel, one line in every UNROLL terms."""
    stored = panel if panel.column_step == 1 else panel.transposed
    turn, line = divmod(strip, math.ceil(stored.columns / CACHE_LINE))
    first = stored.at(divmod(turn * (panel.rows // UNROLL), stored.rows)[1], line * CACHE_LINE)
    return lambda turn: (first + turn * stored.row_step).prefetch()


def panel_width(cpu: Cpu) -> int:
    """Registers hold STRIP rows of sums, one row of the panel and one value of the strip."""
    return (cpu.registers - 1) // (STRIP + 1) * cpu.lanes


def padded(count: int) -> int:
    return count + -count % CACHE_LINE


def floats_needed(shapes: Sequence[tuple[int, int]]) -> int:
    return sum(rows * padded(columns) for rows, columns in shapes)


def allocate(memory: Pointer, shapes: Sequence[tuple[int, int]]) -> list[Matrix]:
    """Matrices in scratch memory, with each row padded to whole cache lines."""
    return [
        Matrix(memory + floats_needed(shapes[:number]), rows, columns, padded(columns))
        for number, (rows, columns) in enumerate(shapes)
    ]


def copy(cpu: Cpu, source: Matrix, scratch: Matrix) -> Matrix:
    """Copy a matrix of either layout into a corner of `scratch`, padding its rows with zeros."""
    code, lanes = source.start.code, cpu.lanes
    if source.column_step == 1:
        for row in code.range(0, source.rows):
            for at in range(0, source.columns, lanes):
                value = source.at(row, at).load(min(lanes, source.columns - at))
                scratch.at(row, at).store(value.resized(lanes))
    else:
        for column, width in code.chunks(source.columns, lanes):
            for top, count in code.chunks(source.rows, lanes):
                corner = source.at(top, column)
                places = (corner + j * source.column_step for j in range(width))
                square = [place.load(count).resized(lanes) for place in places]
                square += [code.floats(0, lanes)] * (lanes - width)
                for i, value in enumerate(_transpose(square)[:count]):
                    (scratch.at(top, column) + i * scratch.row_step).store(value)
    return scratch.block(0, 0, source.rows, source.columns)


def _transpose(square: list[Vector]) -> list[Vector]:
    """Each round swaps one bit of the row's number with that bit of the lane's."""
    size = len(square)
    for bit in (1 << n for n in range(size.bit_length() - 1)):
        square = [
            square[row & ~bit].shuffle(
                square[row | bit],
                [(lane & ~bit | row & bit) + size * bool(lane & bit) for lane in range(size)],
            )
            for row in range(size)
        ]
    return square


def multiply_strip(
    cpu: Cpu,
    strip: Matrix,
    panel: Matrix,
    sums: Matrix,
    fresh: Flag | bool = True,
    prefetch: Callable[[Int], None] = lambda turn: None,
) -> None:
    """Add strip @ panel to `sums`, or replace them if `fresh`. `panel` and `sums` are padded."""
    code, lanes = sums.start.code, cpu.lanes
    parts = [(at, lanes) for at in range(0, panel.columns, lanes)]
    places = [sums.at(row, at) for row in range(strip.rows) for at, _ in parts]
    zero = code.floats(0, lanes)
    if isinstance(fresh, Flag):
        with code.when(fresh):
            for place in places:
                place.store(zero)
    totals = [zero if fresh is True else place.load(lanes) for place in places]

    def add_terms(turn: Int, totals: list[Vector]) -> list[Vector]:
        prefetch(turn)
        left, right = (
            strip.block(0, turn * UNROLL, strip.rows, 1),
            panel.block(turn * UNROLL, 0, 1, 1),
        )
        for term in range(UNROLL):
            totals = add_term(left, right, parts, term, totals)
        return totals

    turns, rest = divmod(strip.columns, UNROLL)
    totals = code.fold(0, turns, totals, add_terms)
    for term in range(strip.columns - rest, strip.columns):
        totals = add_term(strip, panel, parts, term, totals)
    for place, total in zip(places, totals, strict=True):
        place.store(total)


def multiply(
    cpu: Cpu, left: Matrix, right: Matrix, sums: Matrix, fresh: Flag | bool = True
) -> Matrix:
    """`multiply_strip` for whole matrices that are in cache. Returns the corner of `sums` used."""
    code = sums.start.code
    for column, width in code.chunks(right.columns, panel_width(cpu)):
        panel = right.block(0, column, right.rows, width)
        for row, count in code.chunks(left.rows, STRIP):
            strip = left.block(row, 0, count, left.columns)
            multiply_strip(cpu, strip, panel, sums.block(row, column, count, width), fresh)
    return sums.block(0, 0, left.rows, right.columns)
