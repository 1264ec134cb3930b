"""Evidence, independent of JAX, of which hardware did the work.

A monitor samples the system's counters during the steps, and then judges the devices that held the
results: a CPU by process time, a GPU by NVML, and a TPU by its runtime's duty cycle.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from onchip.hardware import chips, host, nvml
from onchip.hardware.probe import open_files
from onchip.hardware.target import Target

if TYPE_CHECKING:
    import jax

Verdict = Literal["confirmed", "unwitnessed", "contradicted"]
WORST_FIRST: tuple[Verdict, ...] = ("contradicted", "unwitnessed", "confirmed")


@dataclasses.dataclass(frozen=True)
class UsageReport:
    verdict: Verdict
    witness: str
    """The name of the monitor."""
    reason: str
    devices: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    energy_j: float | None = None
    peak_memory_bytes: int | None = None


class DeviceMonitor:
    name: str

    def __init__(self, target: Target) -> None:
        self.target = target
        self.seconds = 0.0
        self._began: float | None = None

    def start(self) -> None:
        """Call just before the first compiled step."""
        self._begin()
        self._began = time.perf_counter()

    def stop(self) -> None:
        """Call once the last step has finished. After a very short run it may wait a second."""
        if self._began is not None:
            self.seconds, self._began = time.perf_counter() - self._began, None
            self._end()

    def report(self, placed: Sequence[jax.Device]) -> UsageReport:
        """The verdict on `placed`, this process's devices that held the step's results."""
        self.stop()
        if unexpected := [device for device in placed if device not in self.target.devices]:
            reason = (
                f"The step's results were on {chips.describe(unexpected[0])}, "
                f"not on the chosen {self.target.platform.upper()} devices."
            )
            return UsageReport("contradicted", "placement", reason)
        if not placed or not self.seconds:
            return UsageReport("unwitnessed", self.name, "No training step ran.")
        return self._judge(placed)

    def _begin(self) -> None:
        raise NotImplementedError

    def _end(self) -> None:
        raise NotImplementedError

    def _judge(self, placed: Sequence[jax.Device]) -> UsageReport:
        raise NotImplementedError


class SamplingMonitor(DeviceMonitor):
    """A monitor that reads counters from a thread."""

    interval_s: float

    def _begin(self) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(
            target=self._sample_until_stopped, name="onchip-monitor", daemon=True
        )
        self._thread.start()

    def _sample_until_stopped(self) -> None:
        # Often at first, for short runs; then rarely, to cost long ones nothing.
        wait = self.interval_s
        while not self._stopped.wait(wait):
            self._sample()
            wait = min(wait * 1.1, 1.0)

    def _end(self) -> None:
        self._stopped.set()
        self._thread.join()
        self._sample()

    def _sample(self) -> None:
        raise NotImplementedError


def peak_device_memory(placed: Sequence[jax.Device]) -> int | None:
    """The most that arrays took on any one device, as opposed to the pool that JAX reserves."""
    return max(chips.memory_stats(d).get("peak_bytes_in_use", 0) for d in placed) or None


def monitor_for(target: Target) -> DeviceMonitor:
    return {"cpu": CpuMonitor, "gpu": GpuMonitor, "tpu": TpuMonitor}[target.platform](target)


# CPU

_MIN_CPU_S = 0.001
_MIN_CORES = 0.02


class CpuMonitor(DeviceMonitor):
    name = "process CPU time"

    def _begin(self) -> None:
        self._before = time.process_time()

    def _end(self) -> None:
        self._cpu_s = time.process_time() - self._before

    def _judge(self, placed: Sequence[jax.Device]) -> UsageReport:
        busy, cores = self._cpu_s / self.seconds, host.usable_cores()
        charged = (
            f"The system charged this process {self._cpu_s:.2f} s of CPU time "
            f"in {self.seconds:.2f} s of training"
        )
        verdict: Verdict = "confirmed"
        reason = f"{charged} ({min(busy, cores):.1f} of {cores} cores busy)."
        if self._cpu_s < _MIN_CPU_S or busy < _MIN_CORES:
            verdict, reason = "unwitnessed", f"{charged}, too little to tell from waiting."
        evidence = {
            "name": host.cpu_name(),
            "cores": cores,
            "cpu_s": round(self._cpu_s, 3),
            "utilisation": round(min(busy / cores, 1.0), 3),
        }
        return UsageReport(verdict, self.name, reason, [evidence], None, host.peak_memory())


# GPU

# NVML reports utilisation over a past window of up to a second.
_LAG_S = 1.0
_MIN_SAMPLED_S = 3.0


@dataclasses.dataclass
class GpuSamples:
    """What NVML said of one GPU while the steps ran. Utilisation is in percent."""

    name: str
    uuid: str
    mig: bool = False
    idle_percent: int | None = None
    idle_w: float | None = None
    percents: list[int] = dataclasses.field(default_factory=list)
    process_percents: dict[int, list[int]] = dataclasses.field(default_factory=dict)
    process_memory: dict[int, int | None] = dataclasses.field(default_factory=dict)
    used_share: float | None = None
    energy_j: float | None = None

    def own_pid(self) -> int | None:
        """This process as NVML knows it, which from inside a container is by the host's number."""
        listed = self.process_memory.keys() | self.process_percents.keys()
        if os.getpid() in listed:
            return os.getpid()
        # This process has the GPU open, so if only one is listed, it is this one.
        return next(iter(self.process_memory)) if len(self.process_memory) == 1 else None


def _judge_gpu(record: GpuSamples, seconds: float) -> tuple[Verdict, str]:
    """The verdict on one GPU, and the clause that follows "NVML" in the reason."""
    if record.mig:
        return "unwitnessed", f"reports no activity for a MIG slice of the {record.name}"
    pid, peak = record.own_pid(), max(record.percents, default=0)
    if pid is not None:
        who = "this process" if pid == os.getpid() else "its only process"
        if own := max(record.process_percents.get(pid, ()), default=0):
            return "confirmed", f"saw the {record.name} up to {own}% busy with {who}"
        if record.process_memory.keys() == {pid} and (rise := _rise(record, seconds)):
            return "confirmed", f"saw the {record.name} {rise}, with no other process on it"
    if len(record.process_memory) > 1 and peak:
        return "unwitnessed", f"cannot tell this process from others on the {record.name}"
    if pid is None and peak:
        clause = f"saw the {record.name} up to {peak}% busy, but does not show by which process"
        return "unwitnessed", clause
    if not record.percents:
        return "unwitnessed", f"reports no utilisation for the {record.name}"
    if peak:
        return "unwitnessed", f"saw the {record.name} no busier than before the steps ({peak}%)"
    if seconds < _MIN_SAMPLED_S:
        return "unwitnessed", f"caught no activity in {seconds:.2f} s, a run too short to sample"
    # Light work rounds to 0%, so idle counters contradict only if the GPU is also empty.
    if not record.process_memory and record.used_share is not None and record.used_share < 0.01:
        return "contradicted", f"saw the {record.name} idle and empty for all {seconds:.0f} s"
    return "unwitnessed", f"saw memory reserved on the {record.name}, but under 1% activity"


def _rise(record: GpuSamples, seconds: float) -> str:
    """How the whole GPU rose above its idle level, if it did."""
    peak = max(record.percents, default=0)
    if record.idle_percent is not None and peak > record.idle_percent:
        return f"go from {record.idle_percent}% to {peak}% busy"
    # The energy counter moves in steps of about 0.1 s, too coarse for a shorter run.
    if record.energy_j and record.idle_w and seconds >= 1:
        watts = record.energy_j / seconds
        if watts > 1.25 * record.idle_w + 5:
            return f"go from {record.idle_w:.0f} W to {watts:.0f} W"
    return ""


class _GpuSampler:
    """Fills the record of one GPU."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self.record = GpuSamples(self._ask("Name") or "GPU", self._ask("UUID") or "")
        self.record.mig = bool((self._ask("MigMode") or [0])[0])
        self.record.idle_percent = self._percent()
        self.record.idle_w = (self._ask("PowerUsage") or 0) / 1000 or None
        self._energy_mj = self._ask("TotalEnergyConsumption")
        self._since_us = time.time_ns() // 1000

    def _ask(self, query: str, *arguments: Any) -> Any:
        return nvml.ask(f"DeviceGet{query}", self._handle, *arguments)

    def _percent(self) -> int | None:
        rates = self._ask("UtilizationRates")
        return None if rates is None else rates.gpu

    def sample(self) -> None:
        record = self.record
        if (percent := self._percent()) is not None:
            record.percents.append(percent)
        for pid, held in nvml.processes(self._handle).items():
            record.process_memory[pid] = max(held or 0, record.process_memory.get(pid) or 0) or None
        since = self._since_us
        for sample in self._ask("ProcessUtilization", since) or ():
            # Drivers pad the answer with empty samples.
            if sample.pid and sample.timeStamp > since and sample.smUtil <= 100:
                record.process_percents.setdefault(sample.pid, []).append(sample.smUtil)
                self._since_us = max(self._since_us, sample.timeStamp)

    def finish(self) -> None:
        energy_mj, memory = self._ask("TotalEnergyConsumption"), nvml.memory_info(self._handle)
        if energy_mj and self._energy_mj and energy_mj > self._energy_mj:
            self.record.energy_j = (energy_mj - self._energy_mj) / 1000
        self.record.used_share = memory.used / memory.total if memory else None


class GpuMonitor(SamplingMonitor):
    name = "NVML"
    interval_s = 0.05

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._session = contextlib.ExitStack()
        self._samplers: dict[int, _GpuSampler] = {}
        self._unavailable = "could not be matched to CUDA's devices"

    def _begin(self) -> None:
        try:
            self._session.enter_context(nvml.session())
        except nvml.Unavailable as error:
            self._unavailable = f"is not available ({error})"
        else:
            handles = {nvml.ask("DeviceGetUUID", handle): handle for handle in nvml.handles()}
            for device in self.target.devices:
                if device.process_index != device.client.process_index():
                    continue
                uuid = nvml.cuda_uuid(device.local_hardware_id)
                uuid = next(iter(handles)) if len(handles) == 1 else uuid
                if uuid in handles:
                    self._samplers[device.id] = _GpuSampler(handles[uuid])
        super()._begin()

    def _sample(self) -> None:
        for sampler in self._samplers.values():
            sampler.sample()

    def _end(self) -> None:
        with self._session:
            for sampler in self._samplers.values():
                sampler.finish()
            super()._end()
            deadline = time.monotonic() + _LAG_S
            while self._awaits_counters() and time.monotonic() < deadline:
                time.sleep(self.interval_s)
                self._sample()

    def _awaits_counters(self) -> bool:
        verdicts = (
            _judge_gpu(sampler.record, self.seconds)[0] for sampler in self._samplers.values()
        )
        return self.seconds < _MIN_SAMPLED_S and any(v != "confirmed" for v in verdicts)

    def _judge(self, placed: Sequence[jax.Device]) -> UsageReport:
        peak = peak_device_memory(placed)
        if any(device.id not in self._samplers for device in placed):
            return UsageReport(
                "unwitnessed", self.name, f"NVML {self._unavailable}.", [], None, peak
            )
        records = [self._samplers[device.id].record for device in placed]
        verdicts = [_judge_gpu(record, self.seconds) for record in records]
        verdict, clause = min(verdicts, key=lambda pair: WORST_FIRST.index(pair[0]))
        if verdict == "confirmed" and len(records) > 1:
            clause += f", and work on each of the other {len(records) - 1}"
        evidence = [
            {"id": device.id, "verdict": own, **_gpu_evidence(record)}
            for device, record, (own, _) in zip(placed, records, verdicts, strict=True)
        ]
        energies = [record.energy_j for record in records if record.energy_j]
        energy_j = round(sum(energies), 1) if len(energies) == len(records) else None
        return UsageReport(verdict, self.name, f"NVML {clause}.", evidence, energy_j, peak)


def _gpu_evidence(record: GpuSamples) -> dict[str, Any]:
    def share(percents: Sequence[int]) -> float | None:
        return round(statistics.fmean(percents) / 100, 3) if percents else None

    pid = record.own_pid() or 0
    return {
        "name": record.name,
        "uuid": record.uuid,
        "utilisation": share(record.percents),
        "idle_utilisation": None if record.idle_percent is None else record.idle_percent / 100,
        "process_utilisation": share(record.process_percents.get(pid, ())),
        "process_memory_bytes": record.process_memory.get(pid),
        "processes": len(record.process_memory),
        "samples": len(record.percents),
        "energy_j": record.energy_j,
    }


# TPU


@functools.cache
def _sdk_imports_safely() -> bool:
    """With some versions of libtpu the import crashes the process, so a child tries it first."""
    command = [sys.executable, "-P", "-c", "from libtpu.sdk import tpumonitoring"]
    try:
        subprocess.run(command, capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return False
    return True


def _duty_cycles() -> list[float]:
    """For each chip of this host, the percentage of the last few seconds that it computed."""
    if "libtpu.sdk" not in sys.modules and not _sdk_imports_safely():
        return []
    try:
        from libtpu.sdk import tpumonitoring

        return [float(percent) for percent in tpumonitoring.get_metric("duty_cycle_pct").data()]
    except Exception:  # libtpu does not document what it raises.
        return []


def _held_devices() -> list[str]:
    files = open_files(host.ROOT / "proc/self")
    return sorted(name for name in files if re.fullmatch(r"/dev/(accel|vfio/)\d+", name))


class TpuMonitor(SamplingMonitor):
    name = "TPU runtime"
    interval_s = 1.0

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._percents: dict[int, list[float]] = {}

    def _sample(self) -> None:
        for chip, percent in enumerate(_duty_cycles()):
            self._percents.setdefault(chip, []).append(percent)

    def _judge(self, placed: Sequence[jax.Device]) -> UsageReport:
        chip = chips.chip_for(placed[0].device_kind)
        needed = -(-len(placed) // (chip.devices_per_chip if chip else 1))
        # The runtime does not say how it orders chips, so they are counted rather than matched.
        peaks = [peak for percents in self._percents.values() if (peak := max(percents))]
        held = _held_devices()
        holds = f"this process holds {', '.join(held) or 'no TPU device file'}"
        verdict: Verdict = "unwitnessed"
        if len(peaks) >= needed:
            verdict = "confirmed"
            seen = f"saw {len(peaks)} chip{'s' * (len(peaks) > 1)} up to {max(peaks):.0f}% busy"
        elif self._percents:
            seen = f"saw work on {len(peaks)} of {needed} chips in {self.seconds:.1f} s"
        else:
            seen = "gave no duty cycle, so activity is unknown"
        evidence = [
            {"chip": index, "utilisation": round(statistics.fmean(percents) / 100, 3)}
            for index, percents in self._percents.items()
        ]
        reason = f"The TPU runtime {seen}; {holds}."
        return UsageReport(verdict, self.name, reason, evidence, None, peak_device_memory(placed))
