"""The processors that kernels are written for."""

import dataclasses
import functools
import importlib.util
import os
import platform
import sys

from onchip.hardware import host


@dataclasses.dataclass(frozen=True)
class Cpu:
    flags: tuple[str, ...]
    lanes: int
    """Floats in a vector register."""
    registers: int
    cores: int = 1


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
    suited = (cpu for cpu in (AVX512, AVX2) if host.cpu_flags().issuperset(cpu.flags))
    return tuple(dataclasses.replace(cpu, cores=host.usable_cores()) for cpu in suited)
