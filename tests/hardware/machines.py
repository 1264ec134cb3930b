"""Machines written down as the probe would see them, and a fake for NVIDIA's library."""

import dataclasses
import time
from types import SimpleNamespace

from onchip.hardware.facts import Facts, Gpu

GIB = 2**30
JAX = {"jax": "0.10.2", "jaxlib": "0.10.2"}
CUDA12 = JAX | {"jax-cuda12-plugin": "0.10.2"}
CUDA13 = JAX | {"jax-cuda13-plugin": "0.10.2"}
LIBTPU = JAX | {"libtpu": "0.0.42"}


def card(name, capability, uuid="GPU-aaaa", **changes):
    return dataclasses.replace(Gpu(name, uuid, capability, 2560, 16 * GIB, 16 * GIB), **changes)


T4 = card("Tesla T4", 7.5)


def cpu_machine(**changes):
    return Facts(**{"packages": JAX} | changes)


def gpu_machine(*gpus, **changes):
    working = {
        "packages": CUDA12,
        "nvidia_cards": ("0x1eb8",),
        "nvidia_nodes": ("/dev/nvidia0", "/dev/nvidiactl"),
        "driver": "580.65.06",
        "gpus": gpus or (T4,),
    }
    return Facts(**working | changes)


def tpu_machine(**changes):
    working = {"packages": LIBTPU, "tpu_chips": ("v5e",), "tpu_nodes": ("/dev/vfio/0",)}
    return Facts(**working | changes)


@dataclasses.dataclass(frozen=True)
class Device:
    """Stands in for a `jax.Device`."""

    id: int = 0
    platform: str = "gpu"
    device_kind: str = "Tesla T4"
    compute_capability: str = "7.5"
    process_index: int = 0
    client = SimpleNamespace(process_index=lambda: 0)

    @property
    def local_hardware_id(self):
        return self.id

    def memory_stats(self):
        return {"peak_bytes_in_use": GIB, "bytes_limit": 12 * GIB}


class NVMLError(Exception):
    pass


@dataclasses.dataclass
class Card:
    """One GPU's counters, which a test changes as the imagined steps run."""

    uuid: str = "GPU-aaaa"
    percent: int = 0
    used: int = GIB
    reserved: int = GIB // 2
    energy_mj: int = 1000
    mig: bool = False
    memory_by_pid: dict = dataclasses.field(default_factory=dict)
    percent_by_pid: dict = dataclasses.field(default_factory=dict)


def pynvml(*cards, failure=None):
    """The calls of nvidia-ml-py that are used, failing where nvml.h says that they do."""

    def start():
        if failure:
            raise NVMLError(failure)

    def rates(card):
        if card.mig:
            raise NVMLError("Not Supported")
        return SimpleNamespace(gpu=card.percent)

    def memory(card, version=None):
        common = {"total": 16 * GIB, "free": 16 * GIB - card.reserved - card.used}
        if version:
            return SimpleNamespace(**common, used=card.used, reserved=card.reserved)
        return SimpleNamespace(**common, used=card.used + card.reserved)

    def samples(card, since):
        if card.mig or not card.percent_by_pid:
            raise NVMLError("Not Found")
        now = time.time_ns() // 1000 + 1
        busy = card.percent_by_pid.items()
        return [SimpleNamespace(pid=pid, smUtil=share, timeStamp=now) for pid, share in busy]

    return SimpleNamespace(
        NVMLError=NVMLError,
        nvmlInit=start,
        nvmlShutdown=lambda: None,
        nvmlSystemGetDriverVersion=lambda: "580.65.06",
        nvmlSystemGetProcessName=lambda pid: b"/usr/bin/python3",
        nvmlDeviceGetCount=lambda: len(cards),
        nvmlDeviceGetHandleByIndex=cards.__getitem__,
        nvmlDeviceGetName=lambda card: "Tesla T4",
        nvmlDeviceGetUUID=lambda card: card.uuid,
        nvmlDeviceGetCudaComputeCapability=lambda card: (7, 5),
        nvmlDeviceGetNumGpuCores=lambda card: 2560,
        nvmlDeviceGetMigMode=lambda card: [int(card.mig)] * 2,
        nvmlDeviceGetPowerUsage=lambda card: 20_000,
        nvmlDeviceGetTotalEnergyConsumption=lambda card: card.energy_mj,
        nvmlDeviceGetMemoryInfo=memory,
        nvmlMemory_v2=0x02000028,
        nvmlDeviceGetComputeRunningProcesses=lambda card: [
            SimpleNamespace(pid=pid, usedGpuMemory=held) for pid, held in card.memory_by_pid.items()
        ],
        nvmlDeviceGetUtilizationRates=rates,
        nvmlDeviceGetProcessUtilization=samples,
    )
