"""The compiled convolutions against `lax`, for each instruction set that this CPU has."""

import dataclasses
import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from agreeing import PLAIN, assert_agree, normal

from onchip import ops
from onchip.ops import choose, fused
from onchip.ops.context import Compute, ForwardContext
from onchip.ops.fused import convolution, cpus
from onchip.ops.fused.tiling import Layout
from onchip.ops.shapes import pad
from onchip.runtime import notes

pytestmark = [
    pytest.mark.skipif(not cpus.usable(), reason="needs Linux on x86-64 with AVX2"),
    pytest.mark.slow,
]
FUSED = ForwardContext(Compute(single_device=True), train=True)
SAME = (1, 1), (1, 1)
SEEDS = range(int(os.environ.get("ONCHIP_TEST_SHAPES", 5)))


@pytest.fixture(params=cpus.usable(), ids=lambda cpu: f"{cpu.lanes} lanes")
def cpu(request, monkeypatch):
    cpu = dataclasses.replace(request.param, cores=3)
    monkeypatch.setattr(cpus, "best", lambda: cpu)
    return cpu


def layer(seed, spare=0):
    """Counts are awkward on purpose: they leave part vectors, and blocks that overlap."""
    rng = np.random.default_rng(seed)
    window = rng.choice([(1, 1), (2, 2), (3, 3), (3, 3), (5, 5), (4, 3), (1, 7), (7, 1), (9, 9)])
    padding = tuple(tuple(int(p) for p in rng.integers(-1, side + 1, 2)) for side in window)
    least = [max(3, side - sum(p) + spare) for side, p in zip(window, padding, strict=True)]
    size = least + rng.integers(0, 14, 2)
    inputs, filters = rng.choice([1, 3, 8, 19, 70, 201]), rng.choice([1, 6, 24, 67, 131])
    return normal(rng.choice([1, 2, 7]), *size, inputs), normal(*window, inputs, filters), padding


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_convolution(cpu, seed):
    *arrays, padding = layer([seed, cpu.lanes])
    stride = (1, 2, 1, 1, 3)[seed % 5]
    # The reference is padded first: XLA's kernel gradient can be wrong for a negative padding.
    assert_agree(
        lambda x, k: ops.conv(x, k, stride, padding, FUSED),
        lambda x, k: ops.conv(pad(x, padding), k, stride, ops.NO_PADDING, PLAIN),
        *arrays,
        tolerance=1e-4,
    )


@pytest.mark.parametrize("seed", SEEDS[::2])
@pytest.mark.slow
def test_pooling_and_its_gradient(cpu, seed):
    x, kernel, padding = layer([seed, cpu.lanes, 1], spare=2)
    side = 3 if seed % 10 == 4 else 2
    # Rounding may reorder close values, so only a window with a clear maximum passes a gradient.
    y = np.asarray(ops.conv(x, kernel, 1, padding, PLAIN))
    batch, down, across, filters = len(y), y.shape[1] // side, y.shape[2] // side, y.shape[3]
    windows = y[:, : down * side, : across * side].reshape(batch, down, side, across, side, -1)
    ranked = np.sort(windows.transpose(0, 1, 3, 5, 2, 4).reshape(batch, down, across, filters, -1))
    clear = ranked[..., -1] - ranked[..., -2] > 2e-4 * np.abs(y).max()
    assert_agree(
        lambda x, k: ops.conv_pool(x, k, padding, side, FUSED) * clear,
        lambda x, k: ops.conv_pool(x, k, padding, side, PLAIN) * clear,
        x,
        kernel,
        tolerance=1e-4,
    )


@pytest.mark.parametrize("classes", [1, 7, 10, 16])
@pytest.mark.slow
def test_a_narrow_dense_layer(cpu, classes):
    x, kernel = normal(150, 401), normal(401, classes)
    assert choose.fused_dense_plan(x.shape, kernel.shape, FUSED)
    assert_agree(lambda x, k: ops.dense(x, k, FUSED), jax.numpy.matmul, x, kernel)


@pytest.mark.slow
def test_pooling_breaks_ties_as_lax_does_and_passes_nan_on(cpu):
    x, kernel = normal(2, 9, 8, 3).round(), np.sign(normal(3, 3, 3, 5))
    assert_agree(
        lambda x, k: ops.conv_pool(x, k, SAME, 2, FUSED),
        lambda x, k: ops.conv_pool(x, k, SAME, 2, PLAIN),
        x,
        kernel,
    )
    x[0, 0, 0], x[1, 4, 4] = np.nan, np.nan
    broken = np.isnan(ops.conv(x, kernel, 1, SAME, PLAIN))[:, :8].reshape(2, 4, 2, 4, 2, 5)
    assert (np.isnan(ops.conv_pool(x, kernel, SAME, 2, FUSED)) == broken.any((2, 4))).all()


@pytest.mark.slow
def test_results_do_not_depend_on_which_thread_was_first(cpu):
    def gradients(x, kernel):
        return jax.grad(lambda *a: (ops.conv_pool(*a, SAME, 2, FUSED) ** 2).sum(), (0, 1))(
            x, kernel
        )

    run, arrays = jax.jit(gradients), (normal(9, 22, 22, 19), normal(3, 3, 19, 67))
    assert len({b"".join(np.asarray(g).tobytes() for g in run(*arrays)) for _ in range(30)}) == 1


def test_a_kernel_refuses_arrays_that_it_was_not_written_for(cpu):
    layout = Layout((2, 8, 8, 8), (3, 3, 8, 8), 1, SAME, (8, 8), (4, 4))
    with pytest.raises(TypeError, match="takes"):
        convolution._convolution_kernel(layout, cpu)(normal(1, 8, 8, 8), normal(3, 3, 8, 8))


@pytest.mark.parametrize(
    "compute",
    [
        Compute(),
        Compute("gpu", single_device=True),
        Compute(dtype="bfloat16", single_device=True),
        Compute(plain=True, single_device=True),
    ],
)
def test_only_float32_on_one_cpu_device_is_fused(compute):
    assert (
        choose.fused_plan((8, 56, 56, 64), (3, 3, 64, 64), 1, SAME, ForwardContext(compute)) is None
    )


def test_the_environment_turns_fusing_off(monkeypatch):
    shapes = (8, 56, 56, 64), (3, 3, 64, 64), 1, SAME
    assert choose.fused_plan(*shapes, FUSED) == fused.Plan(cpus.usable()[0], (4, 4), (4, 4))
    monkeypatch.setenv("ONCHIP_FUSED_KERNELS", "0")
    assert choose.fused_plan(*shapes, FUSED) is None


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("API_MAJOR 0", "API_MAJOR 1", "version 1."),
        ("API_MINOR ", "API_MINOR 1", None),
        ("  XLA_FFI_Args args;", "  void* added;\n  XLA_FFI_Args args;", "not compatible"),
        ("(XLA_FFI_Future_Create);", "(XLA_FFI_Future_Make);", "not compatible"),
        (None, None, "lacks the header"),
    ],
)
def test_a_changed_xla_interface_turns_the_kernels_off(old, new, reason, tmp_path, monkeypatch):
    name = "xla/ffi/api/c_api.h"
    if old:
        header = Path(jax.ffi.include_dir(), name).read_text("utf-8")
        assert old in header
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(header.replace(old, new), "utf-8")
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))
    monkeypatch.setattr(cpus, "usable", functools.cache(cpus.usable.__wrapped__))
    with notes.collect() as said:
        plans = [
            choose.fused_plan((8, 56, 56, 64), (3, 3, 64, 64), 1, SAME, FUSED) for _ in range(2)
        ]
    assert (plans[0] is None) == bool(reason)
    assert [reason in line for line in said] == [True] * bool(reason)


@pytest.mark.slow
def test_a_damaged_cached_kernel_is_compiled_again_and_runs_without_a_thread_pool(tmp_path):
    script = """
import jax, numpy as np
from onchip.hardware.select import select
from onchip import ops
from onchip.ops.context import Compute, ForwardContext
run = ForwardContext(Compute.on(select("cpu", count=1)))
conv = jax.jit(lambda x, kernel: ops.conv(x, kernel, 1, ops.NO_PADDING, run).mean())
print(round(float(conv(np.ones((8, 20, 20, 8), "f"), np.ones((3, 3, 8, 8), "f")))))
"""

    def answer(flags):
        env = os.environ | {"ONCHIP_CACHE": str(tmp_path), "XLA_FLAGS": flags}
        return subprocess.check_output([sys.executable, "-c", script], env=env, text=True)

    assert answer("") == "72\n"
    (entry,) = tmp_path.rglob("onchip_convolution_*")
    whole = entry.read_bytes()
    entry.write_bytes(whole[:500] + bytes(len(whole) - 500))
    assert answer("--xla_cpu_multi_thread_eigen=false") == "72\n"
    assert entry.read_bytes() == whole
