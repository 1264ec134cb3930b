"""How long XLA may search for fast GPU kernels: briefly, or not at all when the run is short."""

import math
import os
from typing import Any

import jax

from onchip.hardware import chips
from onchip.hardware.target import Target
from onchip.runtime import notes

LEVEL = "xla_gpu_autotune_level"
# By default XLA compiles and verifies many candidates for each matrix product and fusion: over a
# minute even for LeNet. Level 1 times cuDNN's and cuBLAS's algorithms, and verifies none.
GPU_OPTIONS: dict[str, Any] = {
    LEVEL: 1,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_experimental_enable_fusion_autotuner": False,
}
AUTOTUNING_S = 15.0
"""An estimate of the least time that autotuning takes. LeNet compiles in 22 s on an H100."""
# Low estimates of the share of a GPU's peak that an untuned program reaches. With convolutions:
# LeNet's tuned 2.1% on an H100, over the factor of 14 that untuned convolutions lost there.
# Without: cuBLAS's own first choice, which is also what PyTorch uses.
UNTUNED_SHARE_OF_PEAK = {"convolutions": 0.0015, "matrix products": 0.05}
_UNLISTED_PEAK_FLOPS = 8e12

_user_flags = os.environ.get("XLA_FLAGS", "")


def with_gpu_flags(given: str) -> str:
    """The XLA_FLAGS `given`, and each of `GPU_OPTIONS` that it does not set."""
    added = [f"--{name}={str(value).lower()}" for name, value in _not_set_by(given).items()]
    return " ".join([*added, given]).strip()


def _not_set_by(flags: str) -> dict[str, Any]:
    if flags.strip() and not flags.lstrip().startswith("-"):  # The name of a file of flags.
        return {}
    return {name: value for name, value in GPU_OPTIONS.items() if f"--{name}" not in flags}


def compile_options(target: Target, flops: float, convolves: bool) -> dict[str, Any]:
    """XLA's options for a program that does `flops` of work in all, over every call and device.

    They repeat `GPU_OPTIONS`, since XLA_FLAGS has no effect once a notebook has started JAX.
    The user's own XLA_FLAGS take precedence.
    """
    if target.platform != "gpu":
        return {}
    options, chip = _not_set_by(_user_flags), chips.chip_for(target.devices[0].device_kind)
    peak = (chip and chip.peak_flops.get(target.precision)) or _UNLISTED_PEAK_FLOPS
    share = UNTUNED_SHARE_OF_PEAK["convolutions" if convolves else "matrix products"]
    if LEVEL in options and flops / (share * peak * len(target.devices)) < AUTOTUNING_S:
        options[LEVEL] = 0
    return options


def compile_program(
    lowered: jax.stages.Lowered, target: Target, flops: float = math.inf
) -> jax.stages.Compiled:
    """Compile a program, without autotuning if that would take longer than running untuned.

    Args:
        lowered: The program.
        target: The devices that it is for. Only a GPU is affected.
        flops: The work of all the calls that will be made to it. By default, unlimited.

    Returns:
        The compiled program.
    """
    if target.platform != "gpu":
        return lowered.compile()
    options = compile_options(target, flops, "stablehlo.convolution" in lowered.as_text())
    while True:
        try:
            return lowered.compile(options or None)
        except jax.errors.JaxRuntimeError as error:
            # XLA checks the options before it compiles, and names the first that it lacks.
            unknown = [name for name in options if f"compile option: '{name}'" in str(error)]
            if not unknown:
                raise
            notes.note(f"This XLA has no option {unknown[0]}, so compiling may take longer.")
            del options[unknown[0]]
