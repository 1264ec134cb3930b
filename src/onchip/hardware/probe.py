"""Read the facts of this machine from local evidence, without JAX and without the network."""

import contextlib
import importlib.util
import os
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from onchip._jax_compat import jax_is_live
from onchip.hardware import nvml
from onchip.hardware.facts import Facts, Process
from onchip.hardware.host import ROOT, read

_NVIDIA, _GOOGLE = "0x10de", "0x1ae0"
_TPUS = {
    "0x0027": "v3",
    "0x0056": "unnamed",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "7x",
    "0x007c": "8t",
    "0x0083": "8i",
}
_VARIABLES = (
    "COLAB_RELEASE_TAG",
    "COLAB_TPU_ADDR",
    "CUDA_VISIBLE_DEVICES",
    "JAX_BACKEND_TARGET",
    "JAX_PLATFORMS",
    "JAX_PLATFORM_NAME",
    "KAGGLE_KERNEL_RUN_TYPE",
    "KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS",
    "LD_LIBRARY_PATH",
    "TPU_LIBRARY_PATH",
    "TPU_NAME",
    "XRT_TPU_CONFIG",
)
_PACKAGES = ("jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "libtpu", "libtpu-nightly")


def probe(root: Path = ROOT, *, ask_driver: bool = True) -> Facts:
    pci = [(read(path / "vendor"), path) for path in sorted(root.glob("sys/bus/pci/devices/*"))]
    wsl = "microsoft" in read(root / "proc/sys/kernel/osrelease").lower()
    return Facts(
        system=sys.platform,
        wsl=wsl,
        container=any((root / mark).exists() for mark in (".dockerenv", "run/.containerenv"))
        or "KUBERNETES_SERVICE_HOST" in os.environ,
        env=_variables(),
        packages=_packages(),
        jax_live=jax_is_live(),
        **_nvidia(root, [path for vendor, path in pci if vendor == _NVIDIA], ask_driver),
        **_tpus(root, [path for vendor, path in pci if vendor == _GOOGLE]),
    )


def _variables() -> dict[str, str]:
    found = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    # Importing libtpu sets this one, for child processes too. The user did not set it.
    spec = importlib.util.find_spec("libtpu") if "TPU_LIBRARY_PATH" in found else None
    if spec and spec.origin and Path(spec.origin).parent == Path(found["TPU_LIBRARY_PATH"]).parent:
        del found["TPU_LIBRARY_PATH"]
    return found


def _packages() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _existing(root: Path, *patterns: str) -> tuple[str, ...]:
    paths = (path for pattern in patterns for path in sorted(root.glob(pattern)))
    return tuple(f"/{path.relative_to(root).as_posix()}" for path in paths)


def _nvidia(root: Path, functions: list[Path], ask_driver: bool) -> dict[str, Any]:
    # Class 03 is a display controller; the same vendor makes sound and network functions.
    cards = tuple(read(f / "device") for f in functions if read(f / "class").startswith("0x03"))
    nodes = _existing(root, "dev/nvidia[0-9]*", "dev/nvidiactl", "dev/dxg")
    found: dict[str, Any] = {"nvidia_cards": cards, "nvidia_nodes": nodes}
    if not ask_driver or not (cards or nodes or sys.platform == "win32"):
        return found
    if version := re.search(r"\d{3,}\.\d+(\.\d+)?", read(root / "proc/driver/nvidia/version")):
        found["kernel_driver"] = version[0]
    try:
        with nvml.session():
            found["driver"] = nvml.ask("SystemGetDriverVersion") or ""
            found["gpus"] = tuple(map(nvml.read_gpu, nvml.handles()))
    except nvml.Unavailable as error:
        found["nvml_error"] = str(error)
    # The driver makes its device files when first asked.
    found["nvidia_nodes"] = _existing(root, "dev/nvidia[0-9]*", "dev/nvidiactl", "dev/dxg")
    return found


def _tpus(root: Path, functions: list[Path]) -> dict[str, Any]:
    chips, groups = {}, []
    for function in functions:
        if generation := _TPUS.get(read(function / "device")):
            is_v2 = generation == "v3" and read(function / "subsystem_device") == "0x004e"
            # One chip can be several functions of one PCI address.
            chips[function.name.rpartition(".")[0]] = "v2" if is_v2 else generation
            groups.append(f"dev/vfio/{(function / 'iommu_group').resolve().name}")
    if not chips:
        return {}
    nodes = _existing(root, "dev/accel[0-9]*", *dict.fromkeys(groups))
    lock = root / "tmp/libtpu_lockfile"
    return {
        "tpu_chips": tuple(chips.values()),
        "tpu_nodes": nodes,
        "tpu_nodes_denied": not all(os.access(root / node[1:], os.W_OK) for node in nodes),
        "tpu_lock_denied": lock.exists() and not os.access(lock, os.W_OK),
        "tpu_holders": tuple(
            Process(int(process.name), read(process / "comm"))
            for process in root.glob("proc/[0-9]*")
            if int(process.name) != os.getpid() and open_files(process) & set(nodes)
        ),
    }


def open_files(process: Path) -> set[str]:
    """The files that the process at /proc/N holds open, as far as this user may see."""
    names = set()
    with contextlib.suppress(OSError):
        for link in (process / "fd").iterdir():
            with contextlib.suppress(OSError):
                names.add(link.readlink().as_posix())
    return names
