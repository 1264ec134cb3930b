"""The processors that kernels can be generated for."""

import dataclasses
import functools
import importlib.util
import os
import platform
import sys

from onchip.core import notes
from onchip.hardware import host
from onchip.ops.fused import ffi

_BFLOAT16 = "avx512bf16"


@dataclasses.dataclass(frozen=True)
class Cpu:
    flags: tuple[str, ...]
    lanes: int
    """Floats in a vector register."""
    registers: int
    cores: int = 1

    @property
    def bfloat16(self) -> bool:
        """Whether `matmul` rounds its matrices to bfloat16."""
        return _BFLOAT16 in self.flags

    def with_bfloat16(self) -> "Cpu":
        return dataclasses.replace(self, flags=(*self.flags, _BFLOAT16))


AVX2 = Cpu(("avx2", "fma", "bmi2"), 8, 16)
AVX512 = Cpu((*AVX2.flags, "avx512f", "avx512vl", "avx512bw", "avx512dq"), 16, 32)


def best() -> Cpu | None:
    return None if os.environ.get("ONCHIP_FUSED_KERNELS") == "0" else next(iter(usable()), None)


@functools.cache
def usable() -> tuple[Cpu, ...]:
    """The fastest first. Only Linux has been tested, so only there is llvmlite installed."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return ()
    if not importlib.util.find_spec("llvmlite"):
        return ()
    suited = [cpu for cpu in (AVX512, AVX2) if host.cpu_flags().issuperset(cpu.flags)]
    if suited and (reason := ffi.incompatibility()):
        notes.note(
            f"The fused CPU kernels are off, because {reason}. Slower ones in JAX run instead. "
            "Upgrade onchip, or install the version of JAX that it requires."
        )
        return ()
    return tuple(dataclasses.replace(cpu, cores=host.usable_cores()) for cpu in suited)
