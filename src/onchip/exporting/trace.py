"""Traces a JAX function into a flat list of operations, which the ONNX and LiteRT writers read.

Calls are inlined, constants are computed, and unused results are dropped. JAX breaks activations,
softmax and layer normalisation into arithmetic. They are put back together here, because runtimes
run and quantise them better as one operation.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from scipy import special

CALLS = {"jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
IDENTITIES = {"stop_gradient", "copy", "name", "sharding_constraint"}
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "erf": special.erf, "erfc": special.erfc},
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
"""NumPy's form of some primitives on floats. JAX would compile a program for each shape."""

_FAR = np.geomspace(8, 1e6, 40)
SAMPLES = np.concatenate([np.linspace(-8, 8, 257), _FAR, -_FAR])
ACTIVATIONS = {
    "relu": np.maximum(SAMPLES, 0),
    "relu6": np.clip(SAMPLES, 0, 6),
    "hard_sigmoid": np.clip(SAMPLES / 6 + 0.5, 0, 1),
    "hard_swish": SAMPLES * np.clip(SAMPLES / 6 + 0.5, 0, 1),
    "gelu": SAMPLES * special.ndtr(SAMPLES),
}
"""Each library writes these differently, so they are recognised by their values at `SAMPLES`."""


@dataclasses.dataclass(eq=False)
class Tensor:
    """A value that is computed when the model runs. Constants are NumPy arrays."""

    shape: tuple[int, ...]
    dtype: Any
    op: "Op | None" = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass(eq=False)
class Op:
    name: str
    inputs: Sequence[Any]
    outputs: Sequence[Tensor]
    params: dict[str, Any]
    primitive: Any = None
    """None for a fused operation: one of `ACTIVATIONS`, `softmax` or `layer_norm`."""
    scope: str = ""
    """The `jax.named_scope`s around it."""


@dataclasses.dataclass(frozen=True)
class Program:
    input: Tensor
    ops: list[Op]
    outputs: dict[str, Tensor]


def trace(
    function: Callable[[Any, jax.Array], dict[str, jax.Array]],
    weights: Any,
    shape: tuple[int, ...],
    fuse: Collection[str],
    is_batch: Callable[[int], bool] = lambda size: False,
) -> Program:
    """Trace `function(weights, images)`.

    Args:
        function: It returns its results by name.
        weights: A tree of arrays, which become constants.
        shape: Of the float32 images, with the batch.
        fuse: The fused operations that the writer has.
        is_batch: Whether a size follows the batch. An array with such a size is no constant.

    Returns:
        The operations in running order.
    """
    images, tracer = Tensor(shape, np.float32), _Tracer(fuse, is_batch)
    example = jax.ShapeDtypeStruct(shape, jnp.float32)
    traced, names = jax.make_jaxpr(function, return_shape=True)(weights, example)
    results = tracer.walk(traced, [*map(np.asarray, jax.tree.leaves(weights)), images])
    wanted, needed = set(results), []
    for op in reversed(tracer.ops):
        if wanted.intersection(op.outputs):
            wanted.update(x for x in op.inputs if isinstance(x, Tensor))
            needed.append(op)
    return Program(images, needed[::-1], dict(zip(names, results, strict=True)))


class _Tracer:
    def __init__(self, fuse: Collection[str], is_batch: Callable[[int], bool]) -> None:
        self.fuse, self.is_batch = fuse, is_batch
        self.ops: list[Op] = []
        self._curves: dict[Tensor, dict[Tensor, np.ndarray]] = {}
        """A tensor's values at `SAMPLES`, for each tensor that it is an elementwise function of."""

    def walk(self, traced: Any, arguments: Sequence[Any], scope: str = "") -> list[Any]:
        jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
        known = dict(zip(jaxpr.constvars, map(_constant, constants), strict=True))
        known |= zip(jaxpr.invars, arguments, strict=True)

        def read(atom: Any) -> Any:
            literal = isinstance(atom, jax.extend.core.Literal)
            return np.asarray(atom.val, atom.aval.dtype) if literal else known[atom]

        for equation in jaxpr.eqns:
            inner = f"{scope}/{equation.source_info.name_stack}".strip("/")
            results = self._apply(equation, [read(atom) for atom in equation.invars], inner)
            known |= zip(equation.outvars, results, strict=True)
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, equation: Any, inputs: list[Any], scope: str) -> Sequence[Any]:
        primitive, params = equation.primitive, equation.params
        name, outputs = (
            primitive.name,
            [Tensor(v.aval.shape, v.aval.dtype) for v in equation.outvars],
        )
        if name in CALLS:
            return self.walk(params["jaxpr" if "jaxpr" in params else "call_jaxpr"], inputs, scope)
        if name in IDENTITIES or (
            name == "convert_element_type" and inputs[0].dtype == outputs[0].dtype
        ):
            return inputs
        op = Op(name, inputs, outputs, params, primitive)
        follows_batch = any(self.is_batch(size) for tensor in outputs for size in tensor.shape)
        if not follows_batch and not any(isinstance(x, Tensor) for x in inputs):
            return _compute(op)
        for fused in (self._activation(op), _softmax(op), _layer_norm(op)):
            op = fused if fused and fused.name in self.fuse else op
        for tensor in outputs:
            tensor.op = op
        op.scope = scope
        self.ops.append(op)
        return outputs

    def _activation(self, op: Op) -> Op | None:
        scalars = all(isinstance(x, Tensor) or x.size == 1 for x in op.inputs)
        if op.name not in ELEMENTWISE or not scalars or op.outputs[0].dtype != np.float32:
            return None
        tensors = [x for x in op.inputs if isinstance(x, Tensor)]
        given = {x: self._curves.get(x, {}) | {x: SAMPLES} for x in tensors}
        curves = self._curves[op.outputs[0]] = {}
        for source in given[tensors[0]] if tensors else ():
            if all(source in given[x] for x in tensors) and source.shape == op.outputs[0].shape:
                values = (
                    given[x][source] if isinstance(x, Tensor) else x.item() for x in op.inputs
                )
                with np.errstate(all="ignore"):
                    curves[source] = ELEMENTWISE[op.name](*values)
        for source, curve in curves.items():
            for name, wanted in ACTIVATIONS.items():
                if np.allclose(curve, wanted, 1e-6, 1e-6):
                    return Op(name, [source], op.outputs, {})
        return None


def _constant(value: Any) -> Any:
    """Random keys have no NumPy form. Outside training they are not used."""
    is_key = jnp.issubdtype(jnp.result_type(value), jax.dtypes.prng_key)
    return value if is_key else np.asarray(value, jnp.result_type(value))


def _compute(op: Op) -> list[Any]:
    first = op.outputs[0] if op.outputs else None
    if first and first.dtype == np.float32 and op.name in ELEMENTWISE:
        with np.errstate(all="ignore"):
            return [np.asarray(ELEMENTWISE[op.name](*op.inputs), np.float32)]
    if first and op.name == "broadcast_in_dim" and op.inputs[0].size == np.prod(first.shape):
        return [op.inputs[0].reshape(first.shape)]
    results = op.primitive.bind(*op.inputs, **op.params)
    return list(map(_constant, results if op.primitive.multiple_results else [results]))


def _inputs(x: Any, *chain: str) -> Sequence[Any]:
    """The inputs of the last operation in `chain`, going back from `x` through first inputs.

    It gives a pair of None if other operations made `x`.
    """

    def back(inputs: Sequence[Any], name: str) -> Sequence[Any]:
        op = inputs[0].op if isinstance(inputs[0], Tensor) else None
        return op.inputs if op and op.name == name else (None, None)

    return functools.reduce(back, chain, [x])


def _reduced(x: Any, name: str) -> Any:
    """The tensor whose last axis the reduction `name` removed to give `x`, or None."""
    source = _inputs(x, name)[0]
    return source if source and tuple(x.op.params["axes"]) == (len(source.shape) - 1,) else None


def _unsqueezed(x: Any) -> Any:
    """The tensor that a last axis of size 1 was added to, to give `x`, or None."""
    source = _inputs(x, "broadcast_in_dim")[0]
    return source if isinstance(source, Tensor) and x.shape == (*source.shape, 1) else None


def _averaged(x: Any) -> Any:
    """The tensor that `x` is the `mean(-1, keepdims=True)` of, or None."""
    total, count = _inputs(x, "div")
    source = _reduced(_unsqueezed(total), "reduce_sum")
    return source if source and np.array_equal(count, source.shape[-1]) else None


def _softmax(op: Op) -> Op | None:
    """`jax.nn.softmax` over the last axis. It is the same whatever is subtracted from a row."""
    if op.name != "div" or _reduced(_unsqueezed(op.inputs[1]), "reduce_sum") is not op.inputs[0]:
        return None
    x, largest = _inputs(op.inputs[0], "exp", "sub")
    return Op("softmax", [x], op.outputs, {}) if _unsqueezed(largest) else None


def _layer_norm(op: Op) -> Op | None:
    """`centred * rsqrt(variance + epsilon) * scale + bias` over the last axis."""
    if op.name != "add":
        return None
    (normalised, scale), bias = _inputs(op.inputs[0], "mul"), op.inputs[1]
    centred, gain = _inputs(normalised, "mul")
    (x, mean), (variance, epsilon) = _inputs(centred, "sub"), _inputs(gain, "rsqrt", "add")
    if not isinstance(x, Tensor) or _averaged(mean) is not x:
        return None
    if _inputs(_averaged(variance), "square")[0] is not centred:
        return None
    row = (1,) * (len(x.shape) - 1) + x.shape[-1:]
    constants = zip((scale, bias, epsilon), (row, row, ()), strict=True)
    if not all(isinstance(c, np.ndarray) and c.shape == shape for c, shape in constants):
        return None
    return Op(
        "layer_norm", [x, scale.ravel(), bias.ravel()], op.outputs, {"epsilon": float(epsilon)}
    )
