"""An ONNX graph under construction, and the two things that it tracks: batch size and layout."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from onchip.runtime.errors import InputError
from onchip.runtime.onnx_file import INPUT

Order = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Value:
    """A tensor that depends on the input. Constants are NumPy arrays."""

    name: str
    shape: tuple[int, ...]
    """As JAX sees it."""
    order: Order
    """Which of JAX's axes each ONNX axis is. Images stay channels-first between convolutions."""

    @property
    def ndim(self) -> int:
        return len(self.shape)


Operand = Value | np.ndarray


def unsupported(what: str) -> InputError:
    return InputError(
        f"The model uses {what}, which onchip cannot write as ONNX.",
        "docs/export.md lists what it can. A model that came from Keras exports --to keras.",
    )


class Builder:
    def __init__(self, batch: int, prefix: str = "") -> None:
        """`batch` is a prime that divides no other size, so only the batch gives its multiples."""
        self.batch, self.prefix = batch, prefix
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._numbers = itertools.count()
        self._transposed: dict[tuple[str, Order], str] = {}

    def node(self, kind: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        name = f"{self.prefix}{kind}_{next(self._numbers)}"
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def constant(self, array: np.ndarray) -> str:
        name = f"{self.prefix}constant_{next(self._numbers)}"
        self.constants.append(numpy_helper.from_array(np.array(array, order="C"), name))
        return name

    def get(self, x: Operand, order: Sequence[int] | None = None) -> str:
        """The name of `x` with its axes in `order`; by default in JAX's."""
        order = tuple(range(x.ndim) if order is None or not x.ndim else order)
        if not isinstance(x, Value):
            if any(map(self.is_batch, x.shape)):
                raise unsupported("a constant whose size follows the batch")
            return self.constant(x.transpose(order))
        if order != x.order and (x.name, order) not in self._transposed:
            steps = [x.order.index(axis) for axis in order]
            self._transposed[x.name, order] = self.node("Transpose", x.name, perm=steps)
        return self._transposed.get((x.name, order), x.name)

    def is_batch(self, size: int) -> bool:
        return size > 0 and size % self.batch == 0

    def reshape(self, name: str, shape: Sequence[int]) -> str:
        if sum(map(self.is_batch, shape)) > 1:
            raise unsupported("an array that pairs each image with the others")
        return self.node("Reshape", name, ints(-1 if self.is_batch(n) else n for n in shape))

    def sizes(self, shape: Sequence[int]) -> str:
        """`shape` as a tensor, with the batch size that the input has when the model runs."""
        batch = self.node("Shape", INPUT, end=1)
        factors = ints(n // self.batch if self.is_batch(n) else 0 for n in shape)
        fixed = ints(0 if self.is_batch(n) else n for n in shape)
        return self.node("Add", self.node("Mul", batch, factors), fixed)


def ints(values: Any) -> np.ndarray:
    return np.array(list(values), np.int64)


def order_of(operands: Sequence[Operand], ndim: int) -> Order:
    """The layout of the largest operand that already has one."""
    values = [x for x in operands if isinstance(x, Value) and x.ndim == ndim]
    return (
        max(values, key=lambda x: np.prod(x.shape, dtype=float)).order
        if values
        else tuple(range(ndim))
    )
