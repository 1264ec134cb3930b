"""NVIDIA's management library, which answers without CUDA or JAX."""

import contextlib
import ctypes
import os
import sys
import uuid
from collections.abc import Iterator
from typing import Any

from onchip.hardware.facts import Gpu, Process


class Unavailable(Exception):
    """NVML cannot start. The argument is its own reason."""


@contextlib.contextmanager
def session() -> Iterator[None]:
    try:
        import pynvml
    except ImportError as error:
        raise Unavailable("nvidia-ml-py is not installed") from error
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise Unavailable(str(error)) from error
    try:
        yield
    finally:
        ask("Shutdown")


def ask(query: str, *arguments: Any) -> Any:
    """The answer of `nvml<query>`, or None: which queries work depends on card, driver and host."""
    import pynvml

    try:
        answer = getattr(pynvml, f"nvml{query}")(*arguments)
    except (pynvml.NVMLError, AttributeError):
        return None
    return answer.decode(errors="replace") if isinstance(answer, bytes) else answer


def handles() -> list[Any]:
    found = (ask("DeviceGetHandleByIndex", i) for i in range(ask("DeviceGetCount") or 0))
    return [handle for handle in found if handle is not None]


def processes(handle: Any) -> dict[int, int | None]:
    """The memory of each process that computes on a GPU. In a container, ids may be the host's."""
    listed = ask("DeviceGetComputeRunningProcesses", handle) or ()
    return {process.pid: process.usedGpuMemory for process in listed}


def memory_info(handle: Any) -> Any:
    """Version 2 of the answer. Version 1 counts the driver's own reserve as `used`."""
    import pynvml

    return ask("DeviceGetMemoryInfo", handle, pynvml.nvmlMemory_v2)


def read_gpu(handle: Any) -> Gpu:
    capability = ask("DeviceGetCudaComputeCapability", handle)
    memory = memory_info(handle) or ask("DeviceGetMemoryInfo", handle)
    return Gpu(
        name=ask("DeviceGetName", handle) or "NVIDIA GPU",
        uuid=ask("DeviceGetUUID", handle) or "",
        capability=float("{}.{}".format(*capability)) if capability else None,
        cores=ask("DeviceGetNumGpuCores", handle),
        memory_bytes=memory.total if memory else None,
        free_bytes=memory.free if memory else None,
        reserved_bytes=getattr(memory, "reserved", 0),
        others=tuple(
            Process(pid, os.path.basename(ask("SystemGetProcessName", pid) or ""), held)  # noqa: PTH119
            for pid, held in processes(handle).items()
            if pid != os.getpid()
        ),
    )


def cuda_uuid(ordinal: int) -> str | None:
    """Which GPU CUDA means by a number. NVML numbers them differently, and hides none."""
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
        failed = (
            cuda.cuInit(0)
            or cuda.cuDeviceGet(ctypes.byref(device), ordinal)
            or cuda.cuDeviceGetUuid(raw, device)
        )
    except (OSError, AttributeError):
        return None
    return None if failed else f"GPU-{uuid.UUID(bytes=raw.raw)}"
