"""The probe, on folders laid out as /sys, /proc and /dev are."""

import os
import sys

import pytest
from hardware.machines import GIB, Card, pynvml

from onchip.hardware import chips, host
from onchip.hardware.diagnose import free_share
from onchip.hardware.facts import Gpu, Process
from onchip.hardware.probe import probe

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="lays out Linux's file names")


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def pci(address, vendor, device, **more):
    values = {"vendor": vendor, "device": device, "class": "0x030200", **more}
    return {f"sys/bus/pci/devices/{address}/{name}": value for name, value in values.items()}


def test_an_empty_machine_has_no_accelerator(tmp_path):
    facts = probe(tmp_path)
    assert not (facts.has_gpu or facts.has_tpu or facts.wsl)


def test_other_parts_of_the_same_vendors_are_not_accelerators(tmp_path):
    network = pci("0000:00:04.0", "0x1ae0", "0x0042")
    sound = pci("0000:01:00.1", "0x10de", "0x10f8", **{"class": "0x040300"})
    facts = probe(write_files(tmp_path, network | sound | {"dev/vfio/0": ""}))
    assert not (facts.has_gpu or facts.has_tpu)


def test_a_card_shows_without_a_driver(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", pynvml(failure="Driver Not Loaded"))
    facts = probe(
        write_files(tmp_path, pci("0000:00:1e.0", "0x10de", "0x1eb8") | {".dockerenv": ""})
    )
    assert (facts.has_gpu, facts.container, facts.gpus) == (True, True, ())
    assert facts.nvml_error == "Driver Not Loaded"


def test_the_driver_describes_its_cards_and_who_else_is_on_them(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", pynvml(Card(memory_by_pid={1: GIB, os.getpid(): 5})))
    version = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  580.65.06  Sun Jul 27 2025"
    facts = probe(
        write_files(tmp_path, {"dev/nvidiactl": "", "proc/driver/nvidia/version": version})
    )
    others = (Process(1, "python3", GIB),)
    memory = 16 * GIB, 14.5 * GIB, others, GIB / 2
    assert facts.gpus == (Gpu("Tesla T4", "GPU-aaaa", 7.5, 2560, *memory),)
    assert facts.driver == facts.kernel_driver == "580.65.06"


def test_the_drivers_own_reserve_does_not_make_a_card_busy(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", pynvml(Card(used=0, reserved=5 * GIB)))
    (gpu,) = probe(write_files(tmp_path, {"dev/nvidiactl": ""})).gpus
    assert free_share(gpu) == 1


def test_the_path_that_libtpu_sets_itself_is_not_the_users(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "libtpu", raising=False)
    monkeypatch.syspath_prepend(write_files(tmp_path, {"libtpu/__init__.py": ""}))
    for path, blamed in (("libtpu/libtpu.so", False), ("old/libtpu.so", True)):
        monkeypatch.setenv("TPU_LIBRARY_PATH", str(tmp_path / path))
        assert ("TPU_LIBRARY_PATH" in probe(tmp_path).env) == blamed


def test_wsl_is_recognised(tmp_path):
    release = {"proc/sys/kernel/osrelease": "5.15.167.4-microsoft-standard-WSL2"}
    assert probe(write_files(tmp_path, release)).wsl


def test_two_functions_of_one_address_are_one_v2_chip(tmp_path):
    for function in "01":
        write_files(
            tmp_path, pci(f"0000:00:04.{function}", "0x1ae0", "0x0027", subsystem_device="0x004e")
        )
    facts = probe(write_files(tmp_path, {"dev/accel0": ""}))
    assert (facts.tpu_chips, facts.tpu_nodes) == (("v2",), ("/dev/accel0",))


def test_the_holder_of_a_tpu_is_found_by_its_open_files(tmp_path):
    files = {"dev/vfio/3": "", "dev/vfio/4": "", "proc/1/comm": "python3", "proc/2/comm": "qemu"}
    write_files(tmp_path, pci("0000:00:04.0", "0x1ae0", "0x0063") | files)
    (tmp_path / "sys/bus/pci/devices/0000:00:04.0/iommu_group").symlink_to(tmp_path / "groups/3")
    for pid, node in ((1, "/dev/vfio/3"), (2, "/dev/vfio/4")):
        (tmp_path / f"proc/{pid}/fd").mkdir()
        (tmp_path / f"proc/{pid}/fd/7").symlink_to(node)
    facts = probe(tmp_path)
    assert (facts.tpu_chips, facts.tpu_holders) == (("v5e",), (Process(1, "python3"),))


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "50000 100000"}
        | {"sys/fs/cgroup/a/b/memory.max": "max", "sys/fs/cgroup/memory.max": 2**20},
        {"proc/self/cgroup": "2:cpu:/\n1:memory:/", "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 100}
        | {"sys/fs/cgroup/cpu/cpu.cfs_period_us": 100}
        | {"sys/fs/cgroup/memory/memory.limit_in_bytes": 2**20},
    ],
)
def test_a_containers_limits_apply(tmp_path, files):
    write_files(tmp_path, files)
    assert (host.usable_cores(tmp_path), host.usable_memory(tmp_path)) == (1, 2**20)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("TPU v5 lite", "v5e"),
        ("TPU v5", "v5p"),
        ("TPU v4 lite", None),
        ("NVIDIA L4", "L4"),
        ("NVIDIA L40S", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
    ],
)
def test_chips_match_by_whole_name(kind, name):
    assert getattr(chips.chip_for(kind), "name", None) == name
