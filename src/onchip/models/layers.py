"""Flax layers over the tuned operations. Weights stay float32; arithmetic follows the input's type.

Neighbouring pixels are so alike that a first convolution otherwise spends its early steps on that.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from onchip import ops
from onchip.core.errors import InputError
from onchip.models.initializers import (
    Initializer,
    ParamSpec,
    glorot_uniform,
    ones,
    truncated_normal,
    zeros,
)
from onchip.ops.context import ForwardContext
from onchip.runs.model import ModelCard, Weights


class Conv(nnx.Module):
    def __init__(
        self,
        inputs: int,
        filters: int,
        size: tuple[int, int],
        *,
        stride: int = 1,
        padding: ops.Padding = ops.NO_PADDING,
        kernel: Initializer = glorot_uniform,
        bias: Initializer | None = zeros,
    ) -> None:
        self.stride, self.padding = stride, padding
        self.kernel = weight((*size, inputs, filters), kernel)
        self.bias = weight((filters,), bias) if bias else None

    def __call__(self, x: jax.Array, run: ForwardContext) -> jax.Array:
        y = ops.conv(x, self.kernel[...].astype(x.dtype), self.stride, self.padding, run)
        return self._add_bias(y)

    def pooled(self, x: jax.Array, side: int, run: ForwardContext) -> jax.Array:
        """The layer at stride 1, then max pooling. The bias comes last, on fewer values."""
        assert self.stride == 1
        kernel = self.kernel[...].astype(x.dtype)
        return self._add_bias(ops.conv_pool(x, kernel, self.padding, side, run))

    def _add_bias(self, y: jax.Array) -> jax.Array:
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class Dense(nnx.Module):
    def __init__(
        self,
        inputs: int,
        units: int,
        *,
        kernel: Initializer = glorot_uniform,
        bias: Initializer = zeros,
    ) -> None:
        self.kernel = weight((inputs, units), kernel)
        self.bias = weight((units,), bias)

    def __call__(self, x: jax.Array, run: ForwardContext) -> jax.Array:
        return ops.dense(x, self.kernel[...].astype(x.dtype), run) + self.bias[...].astype(x.dtype)


class BatchNorm(nnx.Module):
    """Normalises over the global batch.

    `seen` is the share of the moving average that real batches have filled: 0 when fresh, 1 in
    loaded weights. Dividing by it keeps the starting values out of the statistics, so they are
    right from the first step.
    """

    def __init__(
        self,
        channels: int,
        *,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        scale: Initializer = ones,
    ) -> None:
        self.momentum, self.epsilon = momentum, epsilon
        self.scale = weight((channels,), scale)
        self.bias = weight((channels,), zeros)
        self.mean = statistic((channels,), zeros)
        self.variance = statistic((channels,), ones)
        self.seen = statistic((), zeros)

    def __call__(self, x: jax.Array, run: ForwardContext) -> jax.Array:
        scale, bias = self.scale[...], self.bias[...]
        if not run.train:
            gain = scale * jax.lax.rsqrt(self.variance[...] + self.epsilon)
            return ((x.astype(jnp.float32) - self.mean[...]) * gain + bias).astype(x.dtype)
        y, mean, variance = ops.batch_norm(x, scale, bias, self.epsilon, run)
        seen = self.momentum * self.seen[...] + (1 - self.momentum)
        share = (1 - self.momentum) / seen
        self.seen.set_value(seen)
        self.mean.set_value(self.mean[...] + share * (mean - self.mean[...]))
        self.variance.set_value(self.variance[...] + share * (variance - self.variance[...]))
        return y


def weight(shape: tuple[int, ...], draw: Initializer) -> nnx.Variable:
    return nnx.Param(ParamSpec(shape, draw))


def statistic(shape: tuple[int, ...], draw: Initializer) -> nnx.Variable:
    return nnx.BatchStat(ParamSpec(shape, draw))


class ConvNorm(nnx.Module):
    """A convolution without a bias, then BatchNorm."""

    def __init__(
        self,
        inputs: int,
        filters: int,
        size: tuple[int, int],
        *,
        stride: int = 1,
        same: bool = True,
        kernel: Initializer,
        scale: Initializer = ones,
        momentum: float,
        epsilon: float,
    ) -> None:
        rows, columns = (side // 2 if same else 0 for side in size)
        padding: ops.Padding = ((rows, rows), (columns, columns))
        self.conv = Conv(
            inputs, filters, size, stride=stride, padding=padding, kernel=kernel, bias=None
        )
        self.norm = BatchNorm(filters, momentum=momentum, epsilon=epsilon, scale=scale)

    def __call__(self, x: jax.Array, run: ForwardContext) -> jax.Array:
        return self.norm(self.conv(x, run), run)


class Backbone(nnx.Module):
    """A network that ends in a dense classifier, or has no outputs if its card has no classes."""

    def __init__(self, card: ModelCard, features: int) -> None:
        self.classifier_name = "classifier" if card.classes else None
        if card.classes:
            self.classifier = Dense(features, card.outputs, kernel=truncated_normal(0.01))

    def classify(self, features: jax.Array, run: ForwardContext) -> jax.Array:
        run.extras["features"] = features
        return self.classifier(features, run) if self.classifier_name else features[:, :0]


def require_side(card: ModelCard, smallest: int, what: str) -> None:
    height, width, _ = card.preprocess.shape
    if min(height, width) < smallest:
        raise InputError(
            f"{what} needs images of at least {smallest} pixels a side, not {width}x{height}.",
            f"Use --image-size {smallest} or more.",
        )


KERNEL = "whiten1.kernel"
FLOOR = 5e-4
"""Added to each direction's variance, so that directions of mere noise are not blown up."""


class Whiten(nnx.Module):
    """Each direction comes with its negative, so that the activation after it loses nothing."""

    def __init__(self, channels: int, size: int, stride: int) -> None:
        self.stride, self.filters = stride, 2 * size * size * channels
        self.kernel = statistic((size, size, channels, self.filters), glorot_uniform)

    def __call__(self, x: jax.Array, run: ForwardContext) -> jax.Array:
        return ops.conv(x, self.kernel[...].astype(x.dtype), self.stride, ops.NO_PADDING, run)


def fit_whitening(state: Weights, sample: Callable[[], np.ndarray]) -> Weights:
    """`state` with its whitening kernel, if it has one, fitted to a sample of normalised images."""
    if KERNEL not in state:
        return state
    shape = state[KERNEL].shape
    windows = np.lib.stride_tricks.sliding_window_view(sample(), shape[:2], axis=(1, 2))
    patches = np.moveaxis(windows, 3, -1).reshape(-1, shape[-1] // 2).astype(np.float64)
    variances, directions = np.linalg.eigh(patches.T @ patches / len(patches))
    scaled = directions / np.sqrt(np.maximum(variances, 0) + FLOOR)
    return state | {KERNEL: np.hstack([scaled, -scaled]).reshape(shape).astype(np.float32)}
