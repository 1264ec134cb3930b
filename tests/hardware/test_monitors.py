"""The receipt's monitors: the CPU's for real, and the others against fakes."""

import os
import sys
import time
from types import SimpleNamespace

import jax
import pytest
from hardware.machines import GIB, Card, Device, pynvml

from onchip.hardware import monitors, nvml
from onchip.hardware.target import Target

ME, HOST_PID, OTHER = os.getpid(), 4_000_001, 4_000_002


def report_on(devices, steps, seconds=None, placed=None):
    """The report on `steps`, had they lasted `seconds`."""
    monitor = monitors.monitor_for(Target(devices[0].platform, "float32", tuple(devices)))
    monitor.start()
    steps()
    monitor.stop()
    monitor.seconds = seconds or monitor.seconds
    return monitor.report(placed or devices)


def test_the_cpu_is_confirmed_by_work_and_not_by_waiting(monkeypatch):
    def work():
        until = time.process_time() + 0.05
        while time.process_time() < until:
            pass

    cpu = jax.devices("cpu")[:1]
    report = report_on(cpu, work, seconds=0.1)
    assert (report.verdict, report.witness) == ("confirmed", "process CPU time")
    assert report.devices[0]["cpu_s"] >= 0.05
    assert report_on(cpu, lambda: None, seconds=60).verdict == "unwitnessed"


def test_results_on_another_device_contradict():
    report = report_on([Device(platform="tpu")], lambda: None, placed=jax.devices("cpu")[:1])
    assert (report.verdict, report.witness) == ("contradicted", "placement")


@pytest.fixture(autouse=True)
def fake_libraries(monkeypatch):
    def install(*cards, duty=(), **options):
        metric = SimpleNamespace(data=lambda: list(map(str, duty)))
        monitoring = SimpleNamespace(get_metric={"duty_cycle_pct": metric}.__getitem__)
        monkeypatch.setitem(sys.modules, "libtpu.sdk", SimpleNamespace(tpumonitoring=monitoring))
        monkeypatch.setitem(sys.modules, "pynvml", pynvml(*cards, **options))
        # CUDA's order is the reverse of NVML's here, as it may be on a real machine.
        monkeypatch.setattr(nvml, "cuda_uuid", lambda ordinal: cards[-1 - ordinal].uuid)

    monkeypatch.setattr(monitors, "_LAG_S", 0)
    monkeypatch.setattr(monitors, "open_files", lambda process: {"/dev/vfio/0", "/dev/vfio/vfio"})
    install()
    return install


# name: (before the steps, during them, seconds, verdict, words of the reason)
GPU_CASES = {
    "own process busy": (
        {"memory_by_pid": {ME: GIB, OTHER: GIB}},
        {"percent": 90, "percent_by_pid": {ME: 60, OTHER: 30}},
        *(10, "confirmed", "60% busy with this process"),
    ),
    "container, the host's id": (
        {"memory_by_pid": {HOST_PID: GIB}},
        {"percent": 90, "percent_by_pid": {HOST_PID: 90}},
        *(10, "confirmed", "its only process"),
    ),
    "no figures by process": (
        {"memory_by_pid": {ME: None}},
        {"percent": 40},
        *(10, "confirmed", "from 0% to 40% busy"),
    ),
    "only the energy shows it": (
        {"memory_by_pid": {ME: GIB}},
        {"energy_mj": 601_000},
        *(10, "confirmed", "from 20 W to 60 W"),
    ),
    "container, two processes": (
        {"memory_by_pid": {HOST_PID: GIB, OTHER: GIB}},
        {"percent": 90, "percent_by_pid": {HOST_PID: 45, OTHER: 45}},
        *(10, "unwitnessed", "cannot tell this process from others"),
    ),
    "a neighbour's work": (
        {"memory_by_pid": {ME: GIB, OTHER: GIB}},
        {"percent": 90, "percent_by_pid": {OTHER: 90}},
        *(10, "unwitnessed", "cannot tell this process from others"),
    ),
    "no process listed": ({}, {"percent": 90}, 10, "unwitnessed", "does not show by which"),
    "as busy before": (
        {"memory_by_pid": {ME: GIB}, "percent": 30},
        {},
        *(10, "unwitnessed", "no busier"),
    ),
    "MIG": ({"mig": True, "memory_by_pid": {ME: GIB}}, {}, 10, "unwitnessed", "MIG"),
    "too short": ({"used": 0}, {}, 0.1, "unwitnessed", "too short to sample"),
    "reserved memory": ({"memory_by_pid": {ME: GIB}}, {}, 10, "unwitnessed", "memory reserved"),
    "idle and empty": ({"used": 0}, {}, 10, "contradicted", "idle and empty"),
}


@pytest.mark.parametrize("name", GPU_CASES)
def test_nvml(fake_libraries, name):
    before, during, seconds, verdict, words = GPU_CASES[name]
    fake_libraries(card := Card(**before))
    report = report_on([Device()], lambda: vars(card).update(during), seconds)
    assert (report.verdict, report.witness) == (verdict, "NVML")
    assert words in report.reason


def test_every_placed_gpu_must_work_and_is_found_by_its_uuid(fake_libraries):
    idle, busy = (Card(uuid, memory_by_pid={ME: GIB}) for uuid in ("GPU-idle", "GPU-busy"))
    fake_libraries(idle, busy)

    def steps():
        busy.percent_by_pid = {ME: 80}
        busy.energy_mj += 5000

    alone = report_on([Device(0)], steps, 10)
    assert (alone.verdict, alone.energy_j, alone.peak_memory_bytes) == ("confirmed", 5.0, GIB)
    both = report_on([Device(0), Device(1)], steps, 10)
    assert both.verdict == "unwitnessed"
    assert [one["verdict"] for one in both.devices] == ["confirmed", "unwitnessed"]


def test_without_nvml_the_reason_is_given(fake_libraries):
    fake_libraries(failure="NVML Shared Library Not Found")
    report = report_on([Device()], lambda: None, 10)
    assert report.verdict == "unwitnessed"
    assert "Shared Library Not Found" in report.reason


@pytest.mark.parametrize(
    ("kind", "duty", "verdict", "words"),
    [
        ("TPU v5 lite", [55.5, 61.0], "confirmed", "2 chips up to 61% busy"),
        ("TPU v3", [40.0], "confirmed", "1 chip up to 40% busy"),
        ("TPU v5 lite", [55.5, 0.0], "unwitnessed", "work on 1 of 2 chips"),
        ("TPU v5 lite", [], "unwitnessed", "no duty cycle"),
    ],
)
def test_the_tpu_runtime(fake_libraries, kind, duty, verdict, words):
    fake_libraries(duty=duty)
    report = report_on([Device(id, "tpu", kind) for id in range(2)], lambda: None, 10)
    assert report.verdict == verdict
    assert words in report.reason
    assert report.reason.endswith("this process holds /dev/vfio/0.")


@pytest.mark.slow
def test_a_tpu_sdk_that_crashes_on_import_does_not_end_the_run(tmp_path, monkeypatch):
    (tmp_path / "libtpu").mkdir()
    (tmp_path / "libtpu" / "__init__.py").touch()
    (tmp_path / "libtpu" / "sdk.py").write_text("import os; os.kill(os.getpid(), 9)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "libtpu.sdk")
    monkeypatch.delitem(sys.modules, "libtpu", raising=False)
    monitors._sdk_imports_safely.cache_clear()
    report = report_on([Device(0, "tpu", "TPU v5 lite")], lambda: None, 10)
    assert report.verdict == "unwitnessed" and "no duty cycle" in report.reason
