"""Autotuning on a GPU, and the compile cache."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from hardware.machines import Device

from onchip.hardware import autotuning, compile_cache
from onchip.hardware.autotuning import GPU_OPTIONS, LEVEL, compile_options, with_gpu_flags
from onchip.hardware.target import Target

H100 = Target("gpu", "bfloat16", (Device(device_kind="NVIDIA H100 80GB HBM3"),))


def test_the_users_own_flags_win():
    merged = with_gpu_flags("--xla_gpu_autotune_level=4 --other=1").split()
    assert [flag for flag in merged if "autotune_level" in flag] == ["--xla_gpu_autotune_level=4"]
    assert len(merged) == len(GPU_OPTIONS) + 1
    assert with_gpu_flags(with_gpu_flags("")) == with_gpu_flags("")
    assert with_gpu_flags("flags.txt") == "flags.txt"


@pytest.mark.slow
def test_this_xla_knows_the_flags_and_reads_them_after_its_import():
    """XLA aborts the process on a flag that it does not know."""
    code = "import jax, os, sys; os.environ['XLA_FLAGS'] = sys.argv[1]; jax.numpy.ones(1) + 1"

    def starts(flags):
        env = os.environ | {"JAX_PLATFORMS": "cpu"}
        run = subprocess.run([sys.executable, "-c", code, flags], env=env, capture_output=True)
        return run.returncode == 0

    assert starts(with_gpu_flags("")) and not starts("--xla_gpu_no_such_flag=1")


@pytest.mark.parametrize(
    ("flops", "convolves", "level"),
    [(1e12, True, 0), (1e14, True, 1), (1e14, False, 0), (1e16, False, 1)],
)
def test_only_a_long_run_is_autotuned(monkeypatch, flops, convolves, level):
    monkeypatch.setattr(autotuning, "_user_flags", "")
    assert compile_options(H100, flops, convolves) == GPU_OPTIONS | {LEVEL: level}
    monkeypatch.setattr(autotuning, "_user_flags", f"--{LEVEL}=4")
    assert LEVEL not in compile_options(H100, flops, convolves)


def test_an_option_that_xla_lacks_is_left_out_with_a_note(monkeypatch, capsys):
    monkeypatch.setitem(GPU_OPTIONS, "xla_gpu_no_such_option", True)
    as_gpu = Target("gpu", "float32", tuple(jax.devices("cpu")[:1]))
    lowered = jax.jit(lambda x: x + 1).lower(np.float32(0))
    assert autotuning.compile_program(lowered, as_gpu, flops=1)(np.float32(1)) == 2
    (note,) = capsys.readouterr().err.splitlines()
    assert "no option xla_gpu_no_such_option" in note


@pytest.mark.parametrize(("platform", "cached"), [("gpu", False), ("tpu", True)])
def test_gpu_hosts_all_compile_since_they_share_autotuning(monkeypatch, platform, cached):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    with compile_cache.paused():  # Restores the setting.
        jax.config.update("jax_enable_compilation_cache", True)
        compile_cache.enable(platform)
        assert jax.config.values["jax_enable_compilation_cache"] == cached
