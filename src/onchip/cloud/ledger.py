"""`tpu.json` in a run's folder: what a repeated command needs to find its TPU and its bill."""

import dataclasses
import math
import time
from pathlib import Path
from typing import Literal

from onchip.cloud.node import Address, check_bucket, check_word
from onchip.cloud.vm.parcel import LEDGER
from onchip.core.files import write_whole
from onchip.core.validation import from_dict, require
from onchip.runs import formats

RESERVE_S = 300.0
"""Kept back from the limits, for saving, copying and deleting."""


@dataclasses.dataclass(kw_only=True)
class Ledger:
    job: str
    arguments: tuple[str, ...]
    address: Address
    type: str
    spot: bool
    may_create: bool
    bucket: str | None = None
    usd_per_hour: float | None
    hold: Literal["created", "started", "found"] | None = None
    """How this job came by the TPU. Written before the TPU is asked for, and None once let go."""
    attempt: int = 0
    unsaved: bool = False
    """The VM may hold work of which there is no checked copy."""
    since: float | None = None
    """When the stretch that is being billed began."""
    seconds: float = 0.0
    usd: float = 0.0

    def __post_init__(self) -> None:
        # These become paths on the VM and arguments of gcloud.
        require(self.job.isascii() and self.job.isalnum(), "job", self.job, "letters and digits")
        for part, value in dataclasses.asdict(self.address).items():
            check_word(part, value)
        check_bucket(self.bucket)

    @classmethod
    def read(cls, folder: Path) -> "Ledger | None":
        path = folder / LEDGER
        if not path.is_file():
            return None
        table = formats.load_json(path.read_bytes(), str(path))
        del table["format"]
        return from_dict(cls, table, str(path))

    def write(self, folder: Path) -> None:
        write_whole(folder / LEDGER, formats.dump_json(dataclasses.asdict(self)))

    def spent(self) -> tuple[float, float]:
        """Seconds and dollars. Time that nobody watched counts as billed."""
        running = 0.0 if self.since is None else max(0.0, time.time() - self.since)
        return self.seconds + running, self.usd + running * (self.usd_per_hour or 0) / 3600

    def meter(self, running: bool) -> None:
        self.seconds, self.usd = self.spent()
        self.since = time.time() if running else None

    def refund(self, seconds: float) -> None:
        """Take back time that was counted, in which the TPU turns out not to have run."""
        seconds = min(max(0.0, seconds), self.seconds)
        self.seconds -= seconds
        self.usd = max(0.0, self.usd - seconds * (self.usd_per_hour or 0) / 3600)


@dataclasses.dataclass(frozen=True)
class Limits:
    """Both cover the whole run, over all restarts and repeated commands."""

    max_hours: float
    max_cost: float | None

    def seconds_left(self, ledger: Ledger) -> float:
        """How long training may still go on."""
        return min(self._left(ledger).values()) - RESERVE_S

    def nearest(self, ledger: Ledger) -> str:
        left = self._left(ledger)
        return min(left, key=left.__getitem__)

    def _left(self, ledger: Ledger) -> dict[str, float]:
        seconds, usd = ledger.spent()
        left = {f"--max-hours {self.max_hours:g}": self.max_hours * 3600 - seconds}
        if self.max_cost is not None:
            rate = (ledger.usd_per_hour or 0) / 3600
            bought = (self.max_cost - usd) / rate if rate else math.inf
            left[f"--max-cost {self.max_cost:g}"] = bought
        return left
