"""The gradients of LayerNorm, in one pass over memory."""

import functools
import math

import jax
import numpy as np

from onchip.ops.fused.cpus import Cpu
from onchip.ops.fused.functions import row_mean, standardise
from onchip.ops.fused.ir import Code, Index, Int, Pointer, Vector
from onchip.ops.fused.runtime import Kernel

MIN_TASK_ROWS, MAX_TASKS = 32, 64


def gradient(
    cpu: Cpu, x: jax.Array, scale: jax.Array, bias: jax.Array, epsilon: float, dy: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """LayerNorm's result for the rows of a matrix, then the gradients of x, scale and bias."""
    y, dx, sums = _kernel(len(x), len(scale), epsilon, cpu)(x, scale, bias, dy)
    d_scale, d_bias = sums.sum(0)
    return y, dx, d_scale, d_bias


@functools.cache
def _kernel(rows: int, columns: int, epsilon: float, cpu: Cpu) -> Kernel:
    """Each task has its own sums for the scale and the bias, which the caller adds."""
    task_rows = max(MIN_TASK_ROWS, math.ceil(rows / MAX_TASKS))
    tasks = math.ceil(rows / task_rows)

    def work(code: Code, task: Int, buffers: list[Pointer], memory: Pointer) -> None:
        x, scale, bias, dy, y, dx, sums = buffers
        sums += task * (2 * columns)
        for at, width in code.chunks(2 * columns, cpu.lanes):
            (sums + at).store(code.floats(0, width))
        for row in code.range(task * task_rows, ((task + 1) * task_rows).at_most(rows)):
            at_row = row * columns
            write_row(x + at_row, dy + at_row, y + at_row, dx + at_row, scale, bias, sums)

    def write_row(
        x: Pointer,
        dy: Pointer,
        y: Pointer,
        dx: Pointer,
        scale: Pointer,
        bias: Pointer,
        sums: Pointer,
    ) -> None:
        read, inverse = standardise(cpu, x, columns, epsilon)

        def scaled(at: Index, width: int) -> Vector:
            return (dy + at).load(width) * (scale + at).load(width)

        mean = row_mean(cpu, x, columns, scaled)
        slope = row_mean(cpu, x, columns, lambda at, width: scaled(at, width) * read(at, width))
        for at, width in x.code.chunks(columns, cpu.lanes):
            z, d_scale, d_bias = read(at, width), sums + at, sums + columns + at
            gain, shift, d_value = ((own + at).load(width) for own in (scale, bias, dy))
            (y + at).store(shift.plus_product(z, gain))
            centred = (d_value * gain - mean.resized(width)).plus_product(-z, slope.resized(width))
            (dx + at).store(centred * inverse.resized(width))
            d_scale.store(d_scale.load(width).plus_product(d_value, z))
            d_bias.store(d_bias.load(width) + d_value)

    matrix, vector, partial_sums = (
        jax.ShapeDtypeStruct(shape, np.float32)
        for shape in ((rows, columns), (columns,), (tasks, 2, columns))
    )
    return Kernel(
        title="layer_norm_gradient",
        cpu=cpu,
        arguments=[matrix, vector, vector, matrix],
        results=[matrix, matrix, partial_sums],
        work=work,
        tasks=tasks,
        memory=0,
    )
