"""Each tuned operation against the textbook `lax` one, in values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreeing import PLAIN, assert_agree, normal
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from onchip import ops
from onchip.ops import choose, fourier, patches, winograd
from onchip.ops.context import Compute, ForwardContext

CPU = ForwardContext(Compute(), train=True)
# Every example compiles a program, so there are few, and failures are not shrunk.
few = settings(max_examples=5, phases=[Phase.generate])


@st.composite
def convolutions(draw, windows, spare=0):
    """Images, a kernel and padding that leave at least 1 + spare rows and columns."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    window = windows[rng.integers(len(windows))]
    padding = tuple(tuple(int(p) for p in rng.integers(0, side, 2)) for side in window)
    least = [max(1, w - sum(p) + spare) for w, p in zip(window, padding, strict=True)]
    size = least + rng.integers(0, 12, 2)
    batch, inputs, filters = rng.choice([1, 2, 5]), rng.choice([1, 3, 8, 9]), rng.choice([1, 6])
    return normal(batch, *size, inputs), normal(*window, inputs, filters), padding


WINDOWS = [(1, 1), (2, 2), (3, 3), (5, 5), (4, 3), (1, 7), (7, 1)]


@pytest.mark.parametrize("stride", [1, 2, 3])
@few
@given(convolutions(WINDOWS))
@pytest.mark.slow
def test_patches(stride, case):
    *arrays, padding = case
    assert_agree(
        lambda x, k: patches.conv(x, k, stride, padding),
        lambda x, k: ops.conv(x, k, stride, padding, PLAIN),
        *arrays,
    )


@settings(few, max_examples=10)
@given(convolutions(WINDOWS))
@pytest.mark.slow
def test_fourier(case):
    *arrays, padding = case
    assert_agree(
        lambda x, k: fourier.conv(x, k, padding),
        lambda x, k: ops.conv(x, k, 1, padding, PLAIN),
        *arrays,
    )


@pytest.mark.parametrize(
    ("shape", "kernel", "stride", "padding"),
    [
        ((2, 15, 12, 3), (7, 7, 3, 8), 2, ((3, 3), (3, 3))),
        ((2, 6, 7, 9), (2, 3, 9, 8), 1, ((0, 1), (2, 0))),
        ((2, 6, 7, 8), (2, 2, 8, 8), 1, ((-1, 3), (0, 0))),
    ],
    ids=["long patches of few channels", "patches of the gradient", "cropped and overpadded"],
)
@pytest.mark.slow
def test_other_gradients_of_patches(shape, kernel, stride, padding):
    assert_agree(
        lambda x, k: patches.conv(x, k, stride, padding),
        lambda x, k: ops.conv(x, k, stride, padding, PLAIN),
        normal(*shape),
        normal(*kernel),
    )


@few
@given(convolutions([(3, 3), (5, 5), (4, 3)]), st.integers(2, 6))
@pytest.mark.slow
def test_winograd(case, tile):
    x, kernel, padding = case
    tile = min(tile, max(winograd.POINTS) + 1 - max(kernel.shape[:2]))
    assert_agree(
        lambda x, k: winograd.conv(x, k, padding, tile),
        lambda x, k: ops.conv(x, k, 1, padding, PLAIN),
        x,
        kernel,
        tolerance=1e-4,
    )


@pytest.mark.parametrize("count", winograd.POINTS)
def test_every_set_of_winograd_points(count):
    row, taps = normal(count), normal(min(3, count))
    plan = winograd.one_axis(len(taps), count + 1 - len(taps))
    found = plan.outputs.T @ (plan.inputs @ row * (plan.kernel @ taps))
    np.testing.assert_allclose(found, np.correlate(np.float64(row), taps), atol=1e-9)


def test_evaluation_takes_smaller_winograd_tiles():
    layer = (8, 73, 73, 80), (3, 3, 80, 192), 1, ops.NO_PADDING
    assert choose.convolution(*layer, CPU) == ("winograd", 6)
    assert choose.convolution(*layer, ForwardContext(Compute())) == ("winograd", 4)


@pytest.mark.slow
def test_pooling_after_the_fourier_method():
    x, kernel, padding = normal(16, 7, 9, 16), normal(5, 5, 16, 24), ((2, 2), (2, 2))
    assert choose.convolution(x.shape, kernel.shape, 1, padding, CPU).name == "fourier"
    assert_agree(
        lambda x, k: ops.conv_pool(x, k, padding, 2, CPU),
        lambda x, k: ops.conv_pool(x, k, padding, 2, PLAIN),
        x,
        kernel,
    )


@pytest.mark.parametrize("compute", [Compute("gpu"), Compute("tpu"), Compute(plain=True)])
def test_only_a_cpu_rewrites_convolutions(compute):
    shapes = (64, 14, 14, 32), (5, 5, 32, 64)
    assert choose.convolution(*shapes, 1, ops.NO_PADDING, ForwardContext(compute)).name == "lax"


@few
@given(convolutions(WINDOWS, spare=1))
@pytest.mark.slow
def test_pooling_within_patches_breaks_ties_as_lax_does(case):
    x, kernel, padding = case
    assert_agree(
        lambda x, k: patches.conv_pool(x, k, padding, 2),
        lambda x, k: ops.conv_pool(x, k, padding, 2, PLAIN),
        x.round(),
        np.sign(kernel),
    )


POOLS = [
    ((1, 7, 8, 1), 2, 2, ops.NO_PADDING),
    ((3, 10, 11, 9), 3, 3, ((0, 1), (1, 0))),
    ((2, 8, 9, 8), 3, 2, ((1, 1), (1, 1))),
    ((2, 8, 7, 3), 3, 2, ops.NO_PADDING),
    ((2, 5, 6, 8), 3, 1, ((1, 1), (1, 1))),
    ((1, 17, 17, 8), 5, 3, ops.NO_PADDING),
    ((2, 7, 9, 8), 2, 3, ops.NO_PADDING),
    ((1, 13, 25, 2), 12, 12, ops.NO_PADDING),
]


@pytest.mark.parametrize(("shape", "window", "stride", "padding"), POOLS)
@pytest.mark.slow
def test_pooling_with_ties(shape, window, stride, padding):
    assert_agree(
        lambda x: ops.max_pool(x, window, stride, padding, CPU),
        lambda x: ops.max_pool(x, window, stride, padding, PLAIN),
        normal(*shape).round() - 2,
    )


@pytest.mark.parametrize("stride", [2, 1])
def test_max_pooling_passes_nan_on(stride):
    x = np.float32([[0, np.nan], [1, 2]]).reshape(1, 2, 2, 1)
    assert np.isnan(ops.max_pool(x, 2, stride, ops.NO_PADDING, CPU)).all()


@pytest.mark.parametrize("shape", [(1, 5, 4, 3), (6, 3, 7, 8), (9, 4)])
@pytest.mark.slow
def test_batch_norm(shape):
    arrays = 2 * normal(*shape) + 1, normal(shape[-1]), normal(shape[-1], seed=2)
    assert_agree(
        lambda *a: ops.batch_norm(*a, 1e-3, CPU)[0],
        lambda *a: ops.batch_norm(*a, 1e-3, PLAIN)[0],
        *arrays,
    )
    _, mean, variance = jax.jit(lambda *a: ops.batch_norm(*a, 1e-3, CPU))(*arrays)
    rows = arrays[0].reshape(-1, shape[-1])
    np.testing.assert_allclose([mean, variance], [rows.mean(0), rows.var(0)], rtol=1e-5)


def test_batch_norm_of_a_constant_is_finite():
    x = np.full((64, 7, 7, 2), 254.7, np.float32)
    y, _, variance = jax.jit(lambda x: ops.batch_norm(x, np.ones(2), np.zeros(2), 1e-5, CPU))(x)
    assert np.isfinite(y).all()
    assert (variance >= 0).all()


@pytest.mark.parametrize(("platform", "dtype"), [("gpu", "float16"), ("tpu", "bfloat16")])
@pytest.mark.slow
def test_half_precision(platform, dtype):
    def block(run):
        def apply(x, scale):
            x = ops.max_pool(x, 3, 2, ((1, 1), (1, 1)), run)
            x = ops.avg_pool(x, 2, 1, ops.NO_PADDING, run)
            return ops.batch_norm(x, scale, scale, 1e-3, run)[0]

        return apply

    # The squares of these values overflow float16.
    x = jnp.asarray(300 * normal(4, 9, 9, 8), dtype)
    tuned = ForwardContext(Compute(platform, dtype), train=True)
    assert_agree(block(tuned), block(PLAIN), x, normal(8), tolerance=0.03)


def dropped(shape, rate, seed=0, **compute):
    def twice(key):
        run = ForwardContext(Compute(**compute), True, key)
        return [ops.dropout(jnp.ones(shape), rate, run) for _ in range(2)]

    return np.asarray(jax.jit(twice)(jax.random.key(seed)))


@pytest.mark.parametrize("rate", [0.1, 0.5])
@pytest.mark.slow
def test_dropout_keeps_its_share_independently(rate):
    first, second = dropped((512, 512), rate)
    other_seed, _ = dropped((512, 512), rate, seed=1)
    np.testing.assert_allclose(np.unique(first), [0, 1 / (1 - rate)], rtol=1e-6)
    assert (first == 0).mean() == pytest.approx(rate, abs=0.004)
    shifted = [np.roll(first, shift) for shift in (1, 2, 64, 512, 2**13, 2**16)]
    for other in (second, other_seed, *shifted):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01


def test_dropout_masks_are_the_same_everywhere():
    wanted = dropped((4, 33), 0.25)
    for compute in ({"plain": True}, {"platform": "gpu"}, {"platform": "tpu"}):
        np.testing.assert_array_equal(dropped((4, 33), 0.25, **compute), wanted)


def test_dropout_leaves_evaluation_alone():
    x = jnp.ones(3)
    assert ops.dropout(x, 0.5, ForwardContext(Compute())) is x
