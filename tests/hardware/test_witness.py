"""The witnesses of the receipt: the real one of the CPU, and the others against stand-ins."""

import os
import sys
import time
from types import SimpleNamespace

import jax
import pytest
from hardware.machines import GIB, Card, Device, pynvml

from onchip.hardware import nvml
from onchip.hardware.monitors import gpu, monitor_for, tpu
from onchip.hardware.target import Target

ME, HOST_PID, STRANGER = os.getpid(), 4_000_001, 4_000_002


def hear(devices, steps, seconds=None, placed=None):
    """The testimony on `steps`, had they lasted `seconds`."""
    witness = monitor_for(Target(devices[0].platform, "float32", tuple(devices)))
    witness.start()
    steps()
    witness.stop()
    witness.seconds = seconds or witness.seconds
    return witness.report(placed or devices)


def test_the_cpu_is_confirmed_by_work_and_not_by_waiting(monkeypatch):
    def work():
        until = time.process_time() + 0.05
        while time.process_time() < until:
            pass

    cpu = jax.devices("cpu")[:1]
    testimony = hear(cpu, work, seconds=0.1)
    assert (testimony.verdict, testimony.witness) == ("confirmed", "process CPU time")
    assert testimony.devices[0]["cpu_s"] >= 0.05
    assert hear(cpu, lambda: None, seconds=60).verdict == "unwitnessed"


def test_results_on_another_device_contradict():
    testimony = hear([Device(platform="tpu")], lambda: None, placed=jax.devices("cpu")[:1])
    assert (testimony.verdict, testimony.witness) == ("contradicted", "placement")


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    def install(*cards, duty=(), **options):
        metric = SimpleNamespace(data=lambda: list(map(str, duty)))
        monitoring = SimpleNamespace(get_metric={"duty_cycle_pct": metric}.__getitem__)
        monkeypatch.setitem(sys.modules, "libtpu.sdk", SimpleNamespace(tpumonitoring=monitoring))
        monkeypatch.setitem(sys.modules, "pynvml", pynvml(*cards, **options))
        # CUDA's order is the reverse of NVML's here, as it may be on a real machine.
        monkeypatch.setattr(nvml, "cuda_uuid", lambda ordinal: cards[-1 - ordinal].uuid)

    monkeypatch.setattr(gpu, "_LAG_S", 0)
    monkeypatch.setattr(tpu, "open_files", lambda process: {"/dev/vfio/0", "/dev/vfio/vfio"})
    install()
    return install


# name: (before the steps, during them, seconds, verdict, words of the reason)
GPU_CASES = {
    "own process busy": (
        {"memory_by_pid": {ME: GIB, STRANGER: GIB}},
        {"percent": 90, "percent_by_pid": {ME: 60, STRANGER: 30}},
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
        {"memory_by_pid": {HOST_PID: GIB, STRANGER: GIB}},
        {"percent": 90, "percent_by_pid": {HOST_PID: 45, STRANGER: 45}},
        *(10, "unwitnessed", "cannot tell this process from others"),
    ),
    "a neighbour's work": (
        {"memory_by_pid": {ME: GIB, STRANGER: GIB}},
        {"percent": 90, "percent_by_pid": {STRANGER: 90}},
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
def test_nvml(stand_ins, name):
    before, during, seconds, verdict, words = GPU_CASES[name]
    stand_ins(card := Card(**before))
    testimony = hear([Device()], lambda: vars(card).update(during), seconds)
    assert (testimony.verdict, testimony.witness) == (verdict, "NVML")
    assert words in testimony.reason


def test_every_placed_gpu_must_work_and_is_found_by_its_uuid(stand_ins):
    idle, busy = (Card(uuid, memory_by_pid={ME: GIB}) for uuid in ("GPU-idle", "GPU-busy"))
    stand_ins(idle, busy)

    def steps():
        busy.percent_by_pid = {ME: 80}
        busy.energy_mj += 5000

    alone = hear([Device(0)], steps, 10)
    assert (alone.verdict, alone.energy_j, alone.peak_memory_bytes) == ("confirmed", 5.0, GIB)
    both = hear([Device(0), Device(1)], steps, 10)
    assert both.verdict == "unwitnessed"
    assert [one["verdict"] for one in both.devices] == ["confirmed", "unwitnessed"]


def test_without_nvml_the_reason_is_given(stand_ins):
    stand_ins(failure="NVML Shared Library Not Found")
    testimony = hear([Device()], lambda: None, 10)
    assert testimony.verdict == "unwitnessed"
    assert "Shared Library Not Found" in testimony.reason


@pytest.mark.parametrize(
    ("kind", "duty", "verdict", "words"),
    [
        ("TPU v5 lite", [55.5, 61.0], "confirmed", "2 chips up to 61% busy"),
        ("TPU v3", [40.0], "confirmed", "1 chip up to 40% busy"),
        ("TPU v5 lite", [55.5, 0.0], "unwitnessed", "work on 1 of 2 chips"),
        ("TPU v5 lite", [], "unwitnessed", "no duty cycle"),
    ],
)
def test_the_tpu_runtime(stand_ins, kind, duty, verdict, words):
    stand_ins(duty=duty)
    testimony = hear([Device(id, "tpu", kind) for id in range(2)], lambda: None, 10)
    assert testimony.verdict == verdict
    assert words in testimony.reason
    assert testimony.reason.endswith("this process holds /dev/vfio/0.")
