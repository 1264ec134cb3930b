"""The CPU and memory that this process may use, which in a container is less than the machine's."""

import functools
import math
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def read(path: Path) -> str:
    """The text of a system file; empty where it is missing or private."""
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""


@functools.cache
def _cpuinfo() -> dict[str, str]:
    first_core = read(ROOT / "proc/cpuinfo").split("\n\n")[0]
    pairs = (line.partition(":") for line in first_core.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


@functools.cache
def cpu_name() -> str:
    name = _cpuinfo().get("model name", "")
    try:
        if sys.platform == "darwin":
            query = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            name = subprocess.run(query, capture_output=True, text=True, check=False).stdout
        elif sys.platform == "win32":
            import winreg

            place = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, place) as key:
                name = winreg.QueryValueEx(key, "ProcessorNameString")[0]
    except OSError:
        pass
    return " ".join(name.split()) or f"{platform.machine()} CPU"


def cpu_flags() -> set[str]:
    """The instruction sets of an x86 CPU under Linux."""
    return set(_cpuinfo().get("flags", "").split())


def cpu_identity() -> str:
    """Differs between two CPUs unless code compiled for one also suits the other."""
    keys = ("flags", "Features", "cpu family", "model", "CPU part")
    return " ".join([platform.machine(), cpu_name(), *(_cpuinfo().get(key, "") for key in keys)])


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control groups and their parents: a limit on any of them applies."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount, inner = root / "sys/fs/cgroup" / controllers, Path(group.lstrip("/"))
        yield from (mount / folder for folder in (inner, *inner.parents))


def usable_cores(root: Path = ROOT) -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    for group in _cgroups(root, "cpu"):
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match " ".join(read(group / name) for name in files).split():
            case [quota, period] if quota.isdigit():
                limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def usable_memory(root: Path = ROOT) -> int:
    import psutil

    limits = [psutil.virtual_memory().total]
    for group in _cgroups(root, "memory"):
        texts = (read(group / name) for name in ("memory.max", "memory.limit_in_bytes"))
        limits += [int(text) for text in texts if text.isdigit()]
    return min(limits)


def peak_memory() -> int:
    """The most RAM this process has held."""
    # Linux's getrusage would count what the parent held when it started this process.
    for line in read(ROOT / "proc/self/status").splitlines():
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
