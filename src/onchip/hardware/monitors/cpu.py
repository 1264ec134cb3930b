"""The CPU's witness: the time that the operating system charged to this process."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from onchip.hardware import host
from onchip.hardware.monitors.base import DeviceMonitor, UsageReport, Verdict

if TYPE_CHECKING:
    import jax

_LEAST_CPU_S = 0.001
_LEAST_CORES = 0.02


class CpuMonitor(DeviceMonitor):
    name = "process CPU time"

    def _begin(self) -> None:
        self._before = time.process_time()

    def _end(self) -> None:
        self._cpu_s = time.process_time() - self._before

    def _weigh(self, placed: Sequence[jax.Device]) -> UsageReport:
        busy, cores = self._cpu_s / self.seconds, host.usable_cores()
        charged = (
            f"The system charged this process {self._cpu_s:.2f} s of CPU time "
            f"in {self.seconds:.2f} s of training"
        )
        verdict: Verdict = "confirmed"
        reason = f"{charged} ({min(busy, cores):.1f} of {cores} cores busy)."
        if self._cpu_s < _LEAST_CPU_S or busy < _LEAST_CORES:
            verdict, reason = "unwitnessed", f"{charged}, too little to tell from waiting."
        evidence = {
            "name": host.cpu_name(),
            "cores": cores,
            "cpu_s": round(self._cpu_s, 3),
            "utilisation": round(min(busy / cores, 1.0), 3),
        }
        return UsageReport(verdict, self.name, reason, [evidence], None, host.peak_memory())
