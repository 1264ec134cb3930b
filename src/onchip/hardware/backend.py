"""Start JAX on one platform, and turn the failures that it only logs into errors."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator

import jax
import numpy as np

from onchip import _jax_compat
from onchip.hardware.autotuning import with_gpu_flags
from onchip.hardware.target import Platform


class StartError(Exception):
    """JAX could not start the platform. The argument is the first thing that went wrong."""


@dataclasses.dataclass
class _State:
    cpu_only: bool = False
    plugins_skipped: bool = False
    # Plugins load once in a process, so a second attempt would not see their errors again.
    logged: list[str] = dataclasses.field(default_factory=list)


_state = _State()


def prepare(platform: Platform, cpu_count: int | None) -> None:
    """Make the settings that JAX reads when it starts, unless it already has."""
    if platform != "cpu" and _state.cpu_only and not jax.distributed.is_initialized():
        _reset_backends()
    if _jax_compat.jax_is_live():
        return
    # With named platforms JAX raises if one fails, and starts no other accelerator.
    names = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}
    jax.config.update("jax_platforms", names[platform])
    if platform == "gpu":
        os.environ["XLA_FLAGS"] = with_gpu_flags(os.environ.get("XLA_FLAGS", ""))
    if platform == "cpu":
        _state.cpu_only = True
        # Even so JAX would load each plugin, which takes time and, if it is broken, can crash.
        _state.plugins_skipped |= not _jax_compat.set_plugins_loaded(True)
        jax.config.update("jax_platform_name", "")
        if cpu_count:
            jax.config.update("jax_num_cpu_devices", cpu_count)


def _reset_backends() -> None:
    """Undo an earlier start on the CPU alone, as when a notebook moves on to its accelerator."""
    from jax.extend.backend import clear_backends

    clear_backends()
    if _state.plugins_skipped:
        _jax_compat.set_plugins_loaded(False)
    _state.cpu_only = _state.plugins_skipped = False


def start(platform: Platform, gpu_share: float = 1.0) -> list[jax.Device]:
    """The devices of every host. `gpu_share` is how much of the GPUs' memory is still free."""
    try:
        with _capturing_log(), _memory_fraction(gpu_share):
            devices = jax.devices(platform)
            if platform != "cpu":
                # A driver that is too old for the compiler shows only when a kernel is launched.
                here = jax.device_put(np.float32(1), jax.local_devices(backend=platform)[0])
                (here + here).block_until_ready()
    except (RuntimeError, AssertionError, ValueError) as error:
        raise StartError(shorten([*_state.logged, str(error) or repr(error)][0])) from error
    return devices


def shorten(message: str) -> str:
    text = " ".join(message.partition(" (set JAX_PLATFORMS=")[0].split())
    return text if len(text) <= 400 else text[:400] + "..."


@contextlib.contextmanager
def _capturing_log() -> Iterator[None]:
    def keep(record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        error = record.exc_info[1] if record.exc_info else None
        _state.logged.append(f"{type(error).__name__}: {error}" if error else record.getMessage())
        return False

    _jax_compat.backend_logger().addFilter(keep)
    try:
        yield
    finally:
        _jax_compat.backend_logger().removeFilter(keep)


@contextlib.contextmanager
def _memory_fraction(share: float) -> Iterator[None]:
    """JAX reserves three quarters of a GPU's memory, even when another process holds half."""
    name = "XLA_PYTHON_CLIENT_MEM_FRACTION"
    if share >= 0.8 or name in os.environ or "XLA_CLIENT_MEM_FRACTION" in os.environ:
        yield
        return
    os.environ[name] = f"{0.75 * share:.3f}"
    try:
        yield
    finally:
        del os.environ[name]
