"""What the hosts of a job must settle among themselves while it runs."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from onchip.distributed.group import ProcessGroup
from onchip.hardware.monitors import UsageReport
from onchip.training.signals import Signals

MEETING_EVERY_S = 0.5
WORST_FIRST = ("contradicted", "unwitnessed", "confirmed")


class SharedSignals(Signals):
    """A signal to any host stops all of them, at one step. Alone, it would strand the others."""

    def __init__(self, team: ProcessGroup) -> None:
        super().__init__()
        self._team, self._deferring = team, False
        self._steps, self._met, self._due = 0, time.monotonic(), 1

    def defer(self) -> None:
        self._deferring = self._team.count > 1

    def check(self) -> None:
        if not self._deferring:
            super().check()

    def after_dispatch(self) -> None:
        self._steps += 1
        if not self._deferring:
            return self.check()
        if self._steps < self._due:
            return None
        pace = (time.monotonic() - self._met) / self._steps
        due = max(1, min(2 * self._steps, int(MEETING_EVERY_S / max(pace, 1e-6))))
        said = self._team.gather([self.received, due])
        self._steps, self._met, self._due = 0, time.monotonic(), said[0][1]
        if received := next((name for name, _ in said if name), None):
            self.received, self._team.parting = received, True
            super().check()
        return None


def joint_testimony(team: ProcessGroup, own: UsageReport) -> UsageReport:
    """The job's verdict is the worst of its hosts'."""
    if team.count == 1:
        return own
    each = [UsageReport(**one) for one in team.gather(dataclasses.asdict(own))]
    host, worst = min(enumerate(each), key=lambda pair: WORST_FIRST.index(pair[1].verdict))
    all_agree = f"So on all {team.count} hosts. " * (worst.verdict == "confirmed")
    energies: Sequence[Any] = [one.energy_j for one in each]
    return dataclasses.replace(
        worst,
        reason=f"{all_agree}Host {host}: {worst.reason}",
        devices=[device for one in each for device in one.devices],
        energy_j=None if None in energies else sum(energies),
        peak_memory_bytes=max(one.peak_memory_bytes or 0 for one in each) or None,
    )
