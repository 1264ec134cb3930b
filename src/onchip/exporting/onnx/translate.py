"""Walks a traced function: what is constant is computed now, and the rest becomes ONNX nodes."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import onnx
from onnx import helper

import onchip
from onchip.exporting.onnx.builder import INPUT, OUTPUT, Builder, Operand, Value, unsupported
from onchip.exporting.onnx.rules import RULES, cut

OPSET, IR_VERSION = 18, 8
PRIMES = (10_007, 10_009, 10_037, 10_039)
CALLS = {"jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}


def translate(
    forward: Callable[[Any, jax.Array], jax.Array], weights: Any, shape: tuple[int, ...]
) -> onnx.ModelProto:
    """`forward(weights, images)` gives logits; the model gives their softmax, for any batch size.

    It is traced at a fixed batch size, since code such as `len(x)` refuses a symbolic one.
    """
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(weights)]
    sizes = {size for leaf in leaves for size in leaf.shape if size}
    g = Builder(next(prime for prime in PRIMES if all(size % prime for size in sizes)))
    images = Value(INPUT, (g.batch, *shape), (0, 1, 2, 3))
    traced = jax.make_jaxpr(forward)(weights, jax.ShapeDtypeStruct(images.shape, jnp.float32))
    (logits,) = _walk(g, traced, [*leaves, images])
    g.nodes.append(helper.make_node("Softmax", [g.get(logits)], [OUTPUT], "Softmax", axis=-1))
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *sides])]
        for name, sides in ((INPUT, shape), (OUTPUT, logits.shape[1:]))
    ]
    return helper.make_model(
        helper.make_graph(g.nodes, "classifier", ends[0], ends[1], g.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="onchip",
        producer_version=onchip.__version__,
    )


def _walk(g: Builder, traced: Any, arguments: Sequence[Operand]) -> list[Operand]:
    jaxpr = getattr(traced, "jaxpr", traced)
    known = dict(zip(jaxpr.constvars, map(_constant, getattr(traced, "consts", ())), strict=True))
    known |= zip(jaxpr.invars, arguments, strict=True)

    def read(atom: Any) -> Operand:
        return np.asarray(atom.val, atom.aval.dtype) if _is_literal(atom) else known[atom]

    for equation in _needed(jaxpr):
        results = _equation(g, equation, [read(atom) for atom in equation.invars])
        known |= zip(equation.outvars, results, strict=True)
    return [read(atom) for atom in jaxpr.outvars]


def _is_literal(atom: Any) -> bool:
    return isinstance(atom, jax.extend.core.Literal)


def _constant(value: Any) -> Any:
    """Random keys have no NumPy form. Outside training they lead nowhere."""
    is_key = jnp.issubdtype(jnp.result_type(value), jax.dtypes.prng_key)
    return value if is_key else np.asarray(value, jnp.result_type(value))


def _needed(jaxpr: Any) -> list[Any]:
    """Without those that only make side results, such as the feature map."""
    wanted, needed = {atom for atom in jaxpr.outvars if not _is_literal(atom)}, []
    for equation in reversed(jaxpr.eqns):
        if wanted.intersection(equation.outvars):
            wanted.update(atom for atom in equation.invars if not _is_literal(atom))
            needed.append(equation)
    return needed[::-1]


def _equation(g: Builder, equation: Any, operands: list[Operand]) -> list[Operand]:
    name, params = equation.primitive.name, equation.params
    shapes = [tuple(variable.aval.shape) for variable in equation.outvars]
    if name in CALLS:
        return _walk(g, params["jaxpr" if "jaxpr" in params else "call_jaxpr"], operands)
    varies = any(isinstance(x, Value) for x in operands)
    if not varies and not any(map(g.is_batch, itertools.chain(*shapes))):
        results = equation.primitive.bind(*operands, **params)
        return list(map(_constant, results if equation.primitive.multiple_results else [results]))
    if name == "convert_element_type" and params["new_dtype"] == equation.invars[0].aval.dtype:
        return operands
    if name in ("split", "unstack") and isinstance(operands[0], Value):
        return _pieces(g, operands[0], params["axis"], shapes)
    if name not in RULES or (name == "select_n" and equation.invars[0].aval.dtype != bool):
        raise unsupported("a loop, as recurrent layers do" if name == "scan" else f"`lax.{name}`")
    settings = {key: value for key, value in params.items() if key != "shape"}
    return [_value(RULES[name](g, shapes[0], *operands, **settings), shapes[0])]


def _value(result: str | tuple[str, tuple[int, ...]], shape: tuple[int, ...]) -> Value:
    name, order = (result, tuple(range(len(shape)))) if isinstance(result, str) else result
    return Value(name, shape, order)


def _pieces(g: Builder, x: Value, axis: int, shapes: list[tuple[int, ...]]) -> list[Operand]:
    pieces: list[Operand] = []
    starts, ends = [0] * x.ndim, [0 if a == axis else size for a, size in enumerate(x.shape)]
    for shape in shapes:
        whole = len(shape) == x.ndim
        starts[axis], ends[axis] = ends[axis], ends[axis] + (shape[axis] if whole else 1)
        piece = _value(cut(g, x, starts, ends), tuple(np.subtract(ends, starts).tolist()))
        pieces.append(piece if whole else _value(g.reshape(g.get(piece), shape), shape))
    return pieces
