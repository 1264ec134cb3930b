"""Dense and depthwise layers with their BatchNorm and activation, against `lax`."""

import dataclasses
import os

import jax.numpy as jnp
import numpy as np
import pytest
from agreeing import PLAIN, assert_agree, normal

from onchip import ops
from onchip.ops import choose
from onchip.ops.context import Compute, ForwardContext
from onchip.ops.fused import cpus

pytestmark = pytest.mark.slow
TUNED = ForwardContext(Compute(single_device=True), train=True)
SEEDS = range(int(os.environ.get("ONCHIP_TEST_SHAPES", 3)))
ACTIVATIONS = ["relu", "hard_swish", "silu", "none", "gelu"]


@pytest.fixture(params=[*cpus.usable(), None], ids=lambda cpu: f"{cpu and cpu.lanes} lanes")
def cpu(request, monkeypatch):
    cpu = request.param and dataclasses.replace(request.param, cores=3)
    monkeypatch.setattr(cpus, "best", lambda: cpu)
    return cpu


def layer(seed, lanes):
    """Odd sides and channel counts leave partial vectors, strips and stride cells."""
    rng = np.random.default_rng([seed, lanes])
    depthwise, side = [(1, 3), (1, 5), (0, 3), (0, 1), (1, 7), (1, 3), (1, 5)][
        (seed + lanes // 4) % 7
    ]
    stride = 1 if side == 1 else 2 - seed % 2
    size = [int(n) for n in rng.integers(2, 20, 2)]
    filters = int(rng.choice([5, 16, 24, 72, 160]))
    inputs = filters if depthwise else int(rng.choice([3, 16, 41]))
    # TensorFlow's padding, or PyTorch's.
    totals = [side - 1 - (n - 1) % stride for n in size] if rng.random() < 0.5 else [side - 1] * 2
    padding = tuple((total // 2, total - total // 2) for total in totals)
    x = normal(int(rng.choice([1, 3, 8])), *size, inputs)
    kernel = normal(side, side, 1 if depthwise else inputs, filters) / side
    settings = stride, padding, ACTIVATIONS[(seed + lanes) % 5]
    assert choose.direct_layer(x.shape, kernel.shape, *settings)
    return (x, kernel, normal(filters), normal(filters, seed=2)), settings


def away_from_kinks(function, arrays, settings):
    """Rounding may put a value on either side of a kink, so such values pass no gradient."""
    u = np.abs(function(*arrays, (*settings[:2], "none"), PLAIN))
    mask = (u > 1e-4) & (np.abs(u - 3) > 1e-4)
    return [
        lambda *given, ctx=ctx: function(*given, settings, ctx) * mask for ctx in (TUNED, PLAIN)
    ]


def affine(x, kernel, gain, offset, settings, ctx):
    return ops.conv_affine(x, kernel, gain, offset, *settings, ctx)


def normalised(x, kernel, scale, bias, settings, ctx):
    return ops.conv_batch_norm(x, kernel, scale, bias, 1e-3, *settings, ctx)[0]


@pytest.mark.parametrize("seed", SEEDS)
def test_values_and_gradients(cpu, seed):
    lanes = cpu.lanes if cpu else 0
    arrays, settings = layer(seed, lanes)
    function = (affine, normalised)[(seed // 2 + lanes // 8) % 2]
    assert_agree(*away_from_kinks(function, arrays, settings), *arrays, tolerance=1e-4)


def test_statistics_and_a_first_layer_whose_input_needs_no_gradient(cpu):
    x, settings = normal(2, 9, 8, 3) + 1, (1e-3, 2, ((1, 1), (1, 1)), "silu")
    weights = normal(3, 3, 3, 8), normal(8), normal(8, seed=1)
    tuned, plain = (ops.conv_batch_norm(x, *weights, *settings, ctx) for ctx in (TUNED, PLAIN))
    np.testing.assert_allclose(jnp.stack(tuned[1:]), jnp.stack(plain[1:]), rtol=1e-4, atol=1e-5)
    assert_agree(
        *(lambda *w, c=c: ops.conv_batch_norm(x, *w, *settings, c)[0] for c in (TUNED, PLAIN)),
        *weights,
        tolerance=1e-4,
    )


@pytest.mark.parametrize(("inputs", "filters"), [(2, 12), (1, 6), (1, 12)])
def test_grouped_convolution_is_one_convolution_for_each_group(inputs, filters):
    x, kernel, padding = normal(2, 35, 6, 6), normal(3, 2, inputs, filters), ((0, 1), (2, 0))

    def separately(x, kernel):
        pairs = zip(*(jnp.split(own, 6 // inputs, 3) for own in (x, kernel)), strict=True)
        return jnp.concatenate([ops.conv(*pair, 1, padding, PLAIN) for pair in pairs], 3)

    assert_agree(lambda *given: ops.conv(*given, 1, padding, TUNED), separately, x, kernel)
