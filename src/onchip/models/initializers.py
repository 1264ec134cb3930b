"""Initial weights, drawn with NumPy: nothing compiles, and a seed gives the same on any device."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

Shape = tuple[int, ...]
Initializer = Callable[[np.random.Generator, Shape], np.ndarray]


@dataclasses.dataclass(frozen=True)
class ParamSpec:
    """A weight that has not been drawn yet, so that building a network costs no memory."""

    shape: Shape
    draw: Initializer


def fans(shape: Shape) -> tuple[int, int]:
    """Inputs and outputs that meet at one unit of a (..., in, out) kernel."""
    field = math.prod(shape[:-2])
    return field * shape[-2], field * shape[-1]


def constant(value: float) -> Initializer:
    return lambda rng, shape: np.full(shape, value, np.float32)


def glorot_uniform(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """Keras's default."""
    limit = math.sqrt(6 / sum(fans(shape)))
    return rng.uniform(-limit, limit, shape)


def he_normal(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """Scaled by the fan-out, as ResNets are."""
    return rng.standard_normal(shape, np.float32) * math.sqrt(2 / fans(shape)[1])


def he_normal_depthwise(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """Each input of a depthwise kernel reaches only its own channel."""
    return rng.standard_normal(shape, np.float32) * math.sqrt(2 / math.prod(shape[:2]))


def identity(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """A small random kernel, in which the first filters each copy one input channel."""
    limit = fans(shape)[0] ** -0.5
    kernel, copies = rng.uniform(-limit, limit, shape), min(shape[-2:])
    kernel[..., :copies] = 0
    kernel[(shape[0] - 1) // 2, (shape[1] - 1) // 2, range(copies), range(copies)] = 1
    return kernel


def truncated_normal(sd: float) -> Initializer:
    """TensorFlow's: values past two deviations are drawn again, and nothing is rescaled."""

    def draw(rng: np.random.Generator, shape: Shape) -> np.ndarray:
        values = rng.standard_normal(shape, np.float32)
        while (outside := np.abs(values) > 2).any():
            values[outside] = rng.standard_normal(int(outside.sum()), np.float32)
        return values * sd

    return draw


zeros = constant(0)
ones = constant(1)
