"""What every witness does: watch the steps, then weigh its evidence against JAX's placement."""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from onchip.hardware import chips
from onchip.hardware.target import Target

if TYPE_CHECKING:
    import jax

Verdict = Literal["confirmed", "unwitnessed", "contradicted"]


@dataclasses.dataclass(frozen=True)
class UsageReport:
    verdict: Verdict
    witness: str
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
        if strays := [device for device in placed if device not in self.target.devices]:
            reason = (
                f"The step's results lay on {chips.describe(strays[0])}, "
                f"not on the chosen {self.target.platform.upper()} devices."
            )
            return UsageReport("contradicted", "placement", reason)
        if not placed or not self.seconds:
            return UsageReport("unwitnessed", self.name, "No training step ran.")
        return self._weigh(placed)

    def _begin(self) -> None:
        raise NotImplementedError

    def _end(self) -> None:
        raise NotImplementedError

    def _weigh(self, placed: Sequence[jax.Device]) -> UsageReport:
        raise NotImplementedError


class SamplingMonitor(DeviceMonitor):
    """A witness that reads counters from a thread."""

    interval_s: float

    def _begin(self) -> None:
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="onchip-witness", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        # Often at first, for short runs; then rarely, to stay out of the way of long ones.
        wait = self.interval_s
        while not self._over.wait(wait):
            self._sample()
            wait = min(wait * 1.1, 1.0)

    def _end(self) -> None:
        self._over.set()
        self._thread.join()
        self._sample()

    def _sample(self) -> None:
        raise NotImplementedError


def peak_device_memory(placed: Sequence[jax.Device]) -> int | None:
    """The most that arrays took on any one device, as opposed to the pool that JAX reserves."""
    return max(chips.memory_stats(d).get("peak_bytes_in_use", 0) for d in placed) or None
