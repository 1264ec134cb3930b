"""The TPU's witness: the runtime's duty cycle, and the device files that this process holds."""

from __future__ import annotations

import re
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

from onchip.hardware import chips
from onchip.hardware.host import ROOT
from onchip.hardware.monitors.base import SamplingMonitor, UsageReport, Verdict, peak_device_memory
from onchip.hardware.probe import open_files
from onchip.hardware.target import Target

if TYPE_CHECKING:
    import jax


def _duty_cycles() -> list[float]:
    """For each chip of this host, the percentage of the last few seconds that it computed."""
    try:
        from libtpu.sdk import tpumonitoring

        return [float(percent) for percent in tpumonitoring.get_metric("duty_cycle_pct").data()]
    except Exception:  # libtpu is closed and does not say what it raises.
        return []


def _held_devices() -> list[str]:
    files = open_files(ROOT / "proc/self")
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

    def _weigh(self, placed: Sequence[jax.Device]) -> UsageReport:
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
