"""Turns a traced function into an ONNX model that takes any batch size."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper

import onchip
from onchip.exporting.interface import OUTPUT_SCOPE, in_order
from onchip.exporting.onnx.builder import Builder, Operand, Value, unsupported
from onchip.exporting.onnx.rules import RULES, slice_of
from onchip.exporting.trace import Op, Tensor, trace
from onchip.runtime.onnx_file import INPUT

OPSET, IR_VERSION = 18, 8
PRIMES = (10_007, 10_009, 10_037, 10_039)


def translate(
    function: Callable[[Any, jax.Array], dict[str, jax.Array]], weights: Any, shape: tuple[int, ...]
) -> onnx.ModelProto:
    """Translate `function(weights, images)`, which returns its results by name.

    It is traced at a fixed batch size, since code such as `len(x)` refuses a symbolic one.
    """
    sizes = {size for leaf in jax.tree.leaves(weights) for size in np.shape(leaf) if size}
    g = Builder(next(prime for prime in PRIMES if all(size % prime for size in sizes)))
    program = trace(function, weights, (g.batch, *shape), RULES, g.is_batch)
    known: dict[Tensor, Operand] = {program.input: Value(INPUT, program.input.shape, (0, 1, 2, 3))}
    for op in program.ops:
        operands = [known[x] if isinstance(x, Tensor) else x for x in op.inputs]
        g.prefix = f"{OUTPUT_SCOPE}_" if OUTPUT_SCOPE in op.scope else ""
        known |= zip(op.outputs, _write(g, op, operands), strict=True)
    outputs = in_order(program.outputs)
    for name, tensor in outputs.items():
        g.nodes.append(helper.make_node("Identity", [g.get(known[tensor])], [name], name))
    start, *ends = (
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), ["batch", *x.shape[1:]]
        )
        for name, x in ({INPUT: program.input} | outputs).items()
    )
    return helper.make_model(
        helper.make_graph(g.nodes, "classifier", [start], ends, g.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="onchip",
        producer_version=onchip.__version__,
    )


def _write(g: Builder, op: Op, operands: list[Operand]) -> list[Operand]:
    name, shapes = op.name, [tensor.shape for tensor in op.outputs]
    if name in ("split", "unstack") and isinstance(operands[0], Value):
        return _split(g, operands[0], op.params["axis"], shapes)
    if name not in RULES or (name == "select_n" and op.inputs[0].dtype != bool):
        raise unsupported("a loop, as recurrent layers do" if name == "scan" else f"`lax.{name}`")
    settings = {key: value for key, value in op.params.items() if key != "shape"}
    return [_value(RULES[name](g, shapes[0], *operands, **settings), shapes[0])]


def _value(result: str | tuple[str, tuple[int, ...]], shape: tuple[int, ...]) -> Value:
    name, order = (result, tuple(range(len(shape)))) if isinstance(result, str) else result
    return Value(name, shape, order)


def _split(g: Builder, x: Value, axis: int, shapes: list[tuple[int, ...]]) -> list[Operand]:
    parts: list[Operand] = []
    starts, ends = [0] * x.ndim, [0 if a == axis else size for a, size in enumerate(x.shape)]
    for shape in shapes:
        keeps_axis = len(shape) == x.ndim
        starts[axis], ends[axis] = ends[axis], ends[axis] + (shape[axis] if keeps_axis else 1)
        part = _value(slice_of(g, x, starts, ends), tuple(np.subtract(ends, starts).tolist()))
        parts.append(part if keeps_axis else _value(g.reshape(g.get(part), shape), shape))
    return parts
