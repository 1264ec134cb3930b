"""The processors that kernels can be generated for."""

import dataclasses
import functools
import importlib.util
import os
import platform
import sys
from typing import Literal

from onchip.hardware import host
from onchip.ops.fused import ffi
from onchip.runtime import notes

Precision = Literal["float32", "bfloat16", "int8"]

_VNNI = {16: "avx512_vnni", 8: "avx_vnni"}
"""By lanes, as Linux names them. LLVM leaves out the underscore."""


@dataclasses.dataclass(frozen=True)
class Cpu:
    flags: tuple[str, ...]
    lanes: int
    """Floats in a vector register."""
    registers: int
    cores: int = 1
    precision: Precision = "float32"
    """What the matrix products round their matrices to."""

    @property
    def bfloat16(self) -> bool:
        return self.precision == "bfloat16"

    @property
    def vnni(self) -> bool:
        """Whether one instruction multiplies integers and adds them to a sum."""
        return any(flag.endswith("vnni") for flag in self.flags)

    def with_precision(self, precision: Precision) -> "Cpu":
        """With the instructions that bfloat16 needs, or with VNNI for int8 if this host has it."""
        vnni = [flag.replace("_", "") for flag in host.cpu_flags() & {_VNNI[self.lanes]}]
        more = {"float32": [], "bfloat16": ["avx512bf16"], "int8": vnni}[precision]
        return dataclasses.replace(self, flags=(*self.flags, *more), precision=precision)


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
