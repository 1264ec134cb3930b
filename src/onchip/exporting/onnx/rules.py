"""How each traced operation is written in ONNX.

A rule takes the builder, the result's shape, the operands and the operation's parameters. It
returns the result's name, with its order of axes if that is not JAX's.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import helper

from onchip.exporting.onnx.builder import (
    Builder,
    Operand,
    Order,
    Value,
    ints,
    order_of,
    unsupported,
)

Shape = tuple[int, ...]
Ordered = tuple[str, Order]
Rule = Callable[..., str | Ordered]

ONE, END = np.array(1, np.float32), 2**62
SAME = {
    **{
        name: name.title()
        for name in ("add", "sub", "mul", "div", "min", "max", "pow", "neg", "abs")
    },
    **{name: name.title() for name in ("sign", "floor", "ceil", "and", "or", "not")},
    **{name: name.title() for name in ("exp", "log", "sqrt", "tanh", "erf", "sin", "cos")},
    **{"logistic": "Sigmoid", "eq": "Equal", "lt": "Less", "gt": "Greater"},
    **{"le": "LessOrEqual", "ge": "GreaterOrEqual", "relu": "Relu", "hard_swish": "HardSwish"},
}
COMPOSED: dict[str, Callable[..., str]] = {
    "rsqrt": lambda g, x: g.node("Reciprocal", g.node("Sqrt", x)),
    "square": lambda g, x: g.node("Mul", x, x),
    "expm1": lambda g, x: g.node("Sub", g.node("Exp", x), ONE),
    "log1p": lambda g, x: g.node("Log", g.node("Add", x, ONE)),
    "erfc": lambda g, x: g.node("Sub", ONE, g.node("Erf", x)),
    "ne": lambda g, x, y: g.node("Not", g.node("Equal", x, y)),
    "is_finite": lambda g, x: g.node("Less", g.node("Abs", x), np.array(np.inf, np.float32)),
    "clamp": lambda g, low, x, high: g.node("Min", g.node("Max", x, low), high),
    "relu6": lambda g, x: g.node("Clip", x, np.array(0, np.float32), np.array(6, np.float32)),
    "hard_sigmoid": lambda g, x: g.node("HardSigmoid", x, alpha=1 / 6, beta=0.5),
    "select_n": lambda g, which, no, yes: g.node("Where", which, yes, no),
    **{name: lambda g, *xs, kind=kind: g.node(kind, *xs) for name, kind in SAME.items()},
}


def _elementwise(
    write: Callable[..., str], g: Builder, shape: Shape, *xs: Operand, **_: Any
) -> Ordered:
    order = order_of(xs, len(shape))
    return write(g, *(g.get(x, order) for x in xs)), order


def _sub(g: Builder, shape: Shape, x: Operand, y: Operand, **_: Any) -> Ordered:
    """Runtimes fold the addition of a constant into a convolution, but not its subtraction."""
    if isinstance(y, Value):
        return _elementwise(COMPOSED["sub"], g, shape, x, y)
    return _elementwise(COMPOSED["add"], g, shape, x, np.asarray(-y))


def _gelu(g: Builder, x: str) -> str:
    """Opset 18 has no Gelu. This is the form that ONNX Runtime fuses into one."""
    erf = g.node("Erf", g.node("Div", x, np.array(math.sqrt(2), np.float32)))
    return g.node("Mul", g.node("Mul", x, g.node("Add", erf, ONE)), np.array(0.5, np.float32))


def _layer_norm(g: Builder, shape: Shape, x: Value, *weights: Any, epsilon: float) -> str:
    return g.node("LayerNormalization", g.get(x), *weights, axis=-1, epsilon=epsilon)


def _integer_pow(g: Builder, shape: Shape, x: Value, *, y: int) -> Ordered:
    return g.node("Pow", x.name, np.array(y, np.float32)), x.order


def _cast(g: Builder, shape: Shape, x: Value, *, new_dtype: Any, **_: Any) -> Ordered:
    return g.node("Cast", x.name, to=helper.np_dtype_to_tensor_dtype(np.dtype(new_dtype))), x.order


def _reshape(g: Builder, shape: Shape, /, x: Operand, dimensions: Any = None, **_: Any) -> str:
    return g.reshape(g.get(x, dimensions), shape)


def _transpose(g: Builder, shape: Shape, x: Value, *, permutation: Order) -> Ordered:
    return x.name, tuple(permutation.index(axis) for axis in x.order)


def _broadcast(g: Builder, shape: Shape, x: Operand, axes: Order) -> str | Ordered:
    if isinstance(x, Value) and x.ndim == 2 and shape == (x.shape[0], 1, 1, x.shape[1]):
        # A value for each channel. Convolutions leave the image that it will meet channels-first.
        return g.reshape(g.get(x), (*x.shape, 1, 1)), (0, 3, 1, 2)
    thin = [x.shape[axes.index(axis)] if axis in axes else 1 for axis in range(len(shape))]
    name = g.reshape(g.get(x), thin)
    return name if tuple(thin) == shape else g.node("Expand", name, g.sizes(shape))


def _concatenate(g: Builder, shape: Shape, *xs: Operand, dimension: int) -> Ordered:
    order = order_of(xs, len(shape))
    return g.node("Concat", *(g.get(x, order) for x in xs), axis=order.index(dimension)), order


def _stack(g: Builder, shape: Shape, *xs: Operand, axis: int) -> str:
    return g.node("Concat", *(g.node("Unsqueeze", g.get(x), ints([axis])) for x in xs), axis=axis)


def slice_of(g: Builder, x: Value, starts: Any, ends: Any, steps: Any = None) -> Ordered:
    steps = steps or [1] * x.ndim
    for size, start, end in zip(x.shape, starts, ends, strict=True):
        if g.is_batch(size) and (start, end) != (0, size):
            raise unsupported("a part of the batch")
    ends = [END if end == size else end for end, size in zip(ends, x.shape, strict=True)]
    axes = [x.order.index(axis) for axis in range(x.ndim)]
    return g.node("Slice", x.name, *map(ints, (starts, ends, axes, steps))), x.order


def _dynamic_slice(g: Builder, shape: Shape, x: Operand, *starts: Operand, **_: Any) -> Ordered:
    if not isinstance(x, Value) or any(isinstance(start, Value) for start in starts):
        raise unsupported("a slice whose place depends on the image")
    first = np.clip(np.array(starts), 0, np.subtract(x.shape, shape))
    return slice_of(g, x, first.tolist(), (first + shape).tolist())


def _gather(g: Builder, shape: Shape, x: Operand, indices: Operand, **p: Any) -> str:
    """Only of whole slices along one axis, as `jnp.take` and nearest-neighbour resizing do."""
    numbers = p["dimension_numbers"]
    axis, whole = numbers.start_index_map[0], list(p["slice_sizes"])
    whole[axis] = x.shape[axis]
    picked = indices.shape[:-1]
    offsets = tuple(i for i in range(len(shape)) if not axis <= i < axis + len(picked))
    simple = numbers.start_index_map == numbers.collapsed_slice_dims == (axis,)
    if not (simple and tuple(whole) == x.shape and numbers.offset_dims == offsets):
        raise unsupported("indexing along several axes at once")
    return g.node("Gather", g.get(x), g.reshape(g.get(indices), picked), axis=axis)


def _rev(g: Builder, shape: Shape, x: Value, *, dimensions: Order) -> Ordered:
    back, axes = [-1] * len(dimensions), [x.order.index(axis) for axis in dimensions]
    return g.node("Slice", x.name, *map(ints, (back, [-END] * len(axes), axes, back))), x.order


def _pad(g: Builder, shape: Shape, x: Operand, fill: Operand, *, padding_config: Any) -> Ordered:
    order = order_of([x], len(shape))
    before, after, between = zip(*(padding_config[axis] for axis in order), strict=True)
    if any(between):
        raise unsupported("padding between pixels")
    return g.node("Pad", g.get(x, order), ints(before + after), g.get(fill)), order


def _reduce(kind: str, g: Builder, shape: Shape, x: Value, *, axes: Order, **_: Any) -> Ordered:
    if any(g.is_batch(x.shape[axis]) for axis in axes):
        raise unsupported("a sum or maximum over the batch, outside training")
    kept = [axis for axis in x.order if axis not in axes]
    name = g.node(kind, x.name, ints(map(x.order.index, axes)), keepdims=0, noop_with_empty_axes=1)
    return name, tuple(sorted(kept).index(axis) for axis in kept)


def _pool(kind: str, g: Builder, shape: Shape, x: Value, **p: Any) -> Ordered:
    window, strides, padding = p["window_dimensions"], p["window_strides"], p["padding"]
    idle = [a for a in range(x.ndim) if (window[a], strides[a], *padding[a]) == (1, 1, 0, 0)]
    if x.ndim < 3 or len(idle) < 2 or max(*p["base_dilation"], *p["window_dilation"]) > 1:
        raise unsupported("pooling that is dilated or spans the channels")
    axes = [axis for axis in range(x.ndim) if axis not in (idle[0], idle[-1])]
    order, sides = (idle[0], idle[-1], *axes), [window[axis] for axis in axes]
    settings = {"kernel_shape": sides, "strides": [strides[axis] for axis in axes]}
    settings["pads"] = [padding[axis][end] for end in (0, 1) for axis in axes]
    if kind == "MaxPool":
        return g.node(kind, g.get(x, order), **settings), order
    mean = g.node(kind, g.get(x, order), count_include_pad=1, **settings)
    return g.node("Mul", mean, np.array(math.prod(sides), np.float32)), order


def _conv(g: Builder, shape: Shape, x: Operand, kernel: Operand, **p: Any) -> Ordered:
    if max(*p["lhs_dilation"], p["batch_group_count"]) > 1:
        raise unsupported("a transposed convolution")
    inputs, weights, outputs = p["dimension_numbers"]
    name = g.node(
        "Conv",
        g.get(x, inputs),
        g.get(kernel, weights),
        kernel_shape=[kernel.shape[axis] for axis in weights[2:]],
        strides=list(p["window_strides"]),
        pads=[int(edges[end]) for end in (0, 1) for edges in p["padding"]],
        dilations=list(p["rhs_dilation"]),
        group=p["feature_group_count"],
    )
    return name, tuple(outputs)


def _dot(
    g: Builder, shape: Shape, x: Operand, y: Operand, *, dimension_numbers: Any, **_: Any
) -> str:
    (x_sum, y_sum), (x_both, y_both) = (map(list, pair) for pair in dimension_numbers)
    x_own = [axis for axis in range(x.ndim) if axis not in x_sum + x_both]
    y_own = [axis for axis in range(y.ndim) if axis not in y_sum + y_both]
    left, right = g.get(x, x_both + x_own + x_sum), g.get(y, y_both + y_sum + y_own)
    if len(x_sum) == len(y_own) == 1 and (len(x_own) == 1 or not x_both):
        return g.node("MatMul", left, right)
    both, depth = [x.shape[a] for a in x_both], math.prod(x.shape[a] for a in x_sum)
    left = g.reshape(left, [*both, math.prod(x.shape[a] for a in x_own), depth])
    right = g.reshape(right, [*both, depth, math.prod(y.shape[a] for a in y_own)])
    return g.reshape(g.node("MatMul", left, right), shape)


RULES: dict[str, Rule] = {
    **{name: functools.partial(_elementwise, write) for name, write in COMPOSED.items()},
    "sub": _sub,
    "gelu": functools.partial(_elementwise, _gelu),
    "layer_norm": _layer_norm,
    "softmax": lambda g, shape, x: g.node("Softmax", g.get(x), axis=-1),
    "integer_pow": _integer_pow,
    "convert_element_type": _cast,
    "reshape": _reshape,
    "squeeze": lambda g, shape, x, **_: _reshape(g, shape, x),
    "transpose": _transpose,
    "broadcast_in_dim": lambda g, size, x, **p: _broadcast(g, size, x, p["broadcast_dimensions"]),
    "tile": lambda g, shape, x, reps: g.node("Tile", g.get(x), g.sizes(reps)),
    "concatenate": _concatenate,
    "stack": _stack,
    "slice": lambda g, shape, x, **p: slice_of(
        g, x, p["start_indices"], p["limit_indices"], p["strides"]
    ),
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "rev": _rev,
    "pad": _pad,
    "reduce_sum": functools.partial(_reduce, "ReduceSum"),
    "reduce_max": functools.partial(_reduce, "ReduceMax"),
    "reduce_min": functools.partial(_reduce, "ReduceMin"),
    "reduce_window_max": functools.partial(_pool, "MaxPool"),
    "reduce_window_sum": functools.partial(_pool, "AveragePool"),
    "conv_general_dilated": _conv,
    "dot_general": _dot,
}
