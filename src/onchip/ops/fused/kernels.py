"""A convolution and its kernel gradient, each in one pass over memory.

A piece of work transforms a block of tiles into its thread's own memory, multiplies there, and
writes only finished values. No sum spans two pieces, so results do not depend on timing.
"""

import functools
import math

import jax
import numpy as np

from onchip.ops.fused.cpus import Cpu
from onchip.ops.fused.ir import Code, Int, Pointer
from onchip.ops.fused.layout import Cut, Layout, Shape
from onchip.ops.fused.piece import Piece, floats_needed
from onchip.ops.fused.runtime import Kernel


@functools.cache
def convolution(layout: Layout, cpu: Cpu, unpools: bool = False) -> Kernel:
    """Takes the images, their winners if it `unpools`, and the kernel."""
    blocks = layout.blocks(cpu, gradient=False)

    def work(code: Code, number: Int, buffers: list[Pointer], memory: Pointer) -> None:
        piece = Piece(layout, blocks, cpu, memory)
        x, kernel = piece.images(buffers[: 1 + unpools], layout.images), buffers[1 + unpools]
        y = piece.images(buffers[2 + unpools :], _output_shape(layout))
        tile_block, filter_block = divmod(number, blocks.filters.blocks)
        tile, filter = blocks.tiles.start(tile_block), blocks.filters.start(filter_block)
        for block in code.range(0, layout.lines // blocks.lines * blocks.line.blocks):
            line, start, repeated = piece.features(block)
            piece.take_inputs(x, tile, line, start)
            piece.take_weights(kernel, line * layout.line + start, filter)
            piece.add_to_outputs(repeated, fresh=block.below(1))
        piece.give_outputs(y, tile, filter)

    return Kernel(
        title="convolution",
        cpu=cpu,
        arguments=[*_arrays(layout.images, unpools), *_arrays(layout.kernel)],
        results=_arrays(_output_shape(layout), layout.pools),
        work=work,
        pieces=blocks.tiles.blocks * blocks.filters.blocks,
        memory=floats_needed(layout, blocks),
    )


@functools.cache
def kernel_gradient(layout: Layout, cpu: Cpu) -> Kernel:
    """Takes the images, and the output's gradient with any winners.

    A kernel with too few blocks for the cores is summed in parts, which the caller adds.
    """
    blocks = layout.blocks(cpu, gradient=True)
    a_part = layout.lines // blocks.lines * blocks.line.blocks * blocks.filters.blocks
    wanted = math.ceil(2 * cpu.cores / a_part)
    parts = Cut(blocks.tiles.blocks, math.ceil(blocks.tiles.blocks / wanted))

    def work(code: Code, number: Int, buffers: list[Pointer], memory: Pointer) -> None:
        piece = Piece(layout, blocks, cpu, memory)
        x = piece.images(buffers[:1], layout.images)
        dy = piece.images(buffers[1:-1], _output_shape(layout))
        part, rest = divmod(number, a_part)
        feature_block, filter_block = divmod(rest, blocks.filters.blocks)
        (line, start, _), filter = piece.features(feature_block), blocks.filters.start(filter_block)
        first = part * parts.size
        for block in code.range(first, (first + parts.size).at_most(parts.total)):
            tile = blocks.tiles.start(block)
            piece.take_inputs(x, tile, line, start)
            piece.take_outputs(dy, tile, filter)
            piece.add_to_weights(blocks.tiles.overlap(block), fresh=block.below(first + 1))
        kernel = buffers[-1] + part * math.prod(layout.kernel)
        piece.give_weights(kernel, line * layout.line + start, filter)

    return Kernel(
        title="kernel_gradient",
        cpu=cpu,
        arguments=[*_arrays(layout.images), *_arrays(_output_shape(layout), layout.pools)],
        results=_arrays((parts.blocks, *layout.kernel)),
        work=work,
        pieces=parts.blocks * a_part,
        memory=floats_needed(layout, blocks),
    )


def _arrays(shape: Shape, pooled: bool = False) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, own) for own in (np.float32, np.int8)[: 1 + pooled]]


def _output_shape(layout: Layout) -> Shape:
    return layout.images[0], *(side >> layout.pools for side in layout.size), layout.filters
