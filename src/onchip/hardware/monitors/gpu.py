"""The GPU's witness: NVIDIA's driver, asked through NVML."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import statistics
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from onchip.hardware import nvml
from onchip.hardware.monitors.base import SamplingMonitor, UsageReport, Verdict, peak_device_memory
from onchip.hardware.target import Target

if TYPE_CHECKING:
    import jax

# NVML reports utilisation over a past window of up to a second.
_LAG_S = 1.0
_SURELY_SAMPLED_S = 3.0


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
        # This process has the GPU open, so a list of one can name nobody else.
        return next(iter(self.process_memory)) if len(self.process_memory) == 1 else None


def judge(record: GpuSamples, seconds: float) -> tuple[Verdict, str]:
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
    if seconds < _SURELY_SAMPLED_S:
        return "unwitnessed", f"caught no activity in {seconds:.2f} s, a run too short to sample"
    # Light work rounds to 0%, so idle counters contradict only beside an empty GPU.
    if not record.process_memory and record.used_share is not None and record.used_share < 0.01:
        return "contradicted", f"saw the {record.name} idle and empty for all {seconds:.0f} s"
    return "unwitnessed", f"saw memory reserved on the {record.name}, but under 1% activity"


def _rise(record: GpuSamples, seconds: float) -> str:
    """How the whole GPU rose above its idle level, if it did."""
    peak = max(record.percents, default=0)
    if record.idle_percent is not None and peak > record.idle_percent:
        return f"go from {record.idle_percent}% to {peak}% busy"
    # The energy counter moves in steps of about 0.1 s, which would swamp a shorter run.
    if record.energy_j and record.idle_w and seconds >= 1:
        watts = record.energy_j / seconds
        if watts > 1.25 * record.idle_w + 5:
            return f"go from {record.idle_w:.0f} W to {watts:.0f} W"
    return ""


class _Meter:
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
        energy_mj, memory = self._ask("TotalEnergyConsumption"), self._ask("MemoryInfo")
        if energy_mj and self._energy_mj and energy_mj > self._energy_mj:
            self.record.energy_j = (energy_mj - self._energy_mj) / 1000
        self.record.used_share = memory.used / memory.total if memory else None


class GpuMonitor(SamplingMonitor):
    name = "NVML"
    interval_s = 0.05

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._session = contextlib.ExitStack()
        self._meters: dict[int, _Meter] = {}
        self._trouble = "could not be matched to CUDA's devices"

    def _begin(self) -> None:
        try:
            self._session.enter_context(nvml.session())
        except nvml.Unavailable as error:
            self._trouble = f"is not available ({error})"
        else:
            handles = {nvml.ask("DeviceGetUUID", handle): handle for handle in nvml.handles()}
            for device in self.target.devices:
                if device.process_index != device.client.process_index():
                    continue
                uuid = nvml.cuda_uuid(device.local_hardware_id)
                uuid = next(iter(handles)) if len(handles) == 1 else uuid
                if uuid in handles:
                    self._meters[device.id] = _Meter(handles[uuid])
        super()._begin()

    def _sample(self) -> None:
        for meter in self._meters.values():
            meter.sample()

    def _end(self) -> None:
        with self._session:
            for meter in self._meters.values():
                meter.finish()
            super()._end()
            deadline = time.monotonic() + _LAG_S
            while self._awaits_counters() and time.monotonic() < deadline:
                time.sleep(self.interval_s)
                self._sample()

    def _awaits_counters(self) -> bool:
        verdicts = (judge(meter.record, self.seconds)[0] for meter in self._meters.values())
        return self.seconds < _SURELY_SAMPLED_S and any(v != "confirmed" for v in verdicts)

    def _weigh(self, placed: Sequence[jax.Device]) -> UsageReport:
        peak = peak_device_memory(placed)
        if any(device.id not in self._meters for device in placed):
            return UsageReport("unwitnessed", self.name, f"NVML {self._trouble}.", [], None, peak)
        records = [self._meters[device.id].record for device in placed]
        verdicts = [judge(record, self.seconds) for record in records]
        order = ("contradicted", "unwitnessed", "confirmed")
        verdict, clause = min(verdicts, key=lambda pair: order.index(pair[0]))
        if verdict == "confirmed" and len(records) > 1:
            clause += f", and work on each of the other {len(records) - 1}"
        evidence = [
            {"id": device.id, "verdict": own, **_evidence(record)}
            for device, record, (own, _) in zip(placed, records, verdicts, strict=True)
        ]
        energies = [record.energy_j for record in records if record.energy_j]
        energy_j = round(sum(energies), 1) if len(energies) == len(records) else None
        return UsageReport(verdict, self.name, f"NVML {clause}.", evidence, energy_j, peak)


def _evidence(record: GpuSamples) -> dict[str, Any]:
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
