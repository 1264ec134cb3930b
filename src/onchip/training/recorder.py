"""Keeps a run's folder up to date while it trains: the record, the metrics and checkpoints."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Mapping
from typing import Any

from onchip.core.notes import warn
from onchip.runs.folder import Checkpoint, Record
from onchip.runs.writer import RunWriter
from onchip.training import receipt
from onchip.training.callbacks import Evaluated, Event, PhaseStarted, Trained
from onchip.training.clock import Clock
from onchip.training.receipt import Attempt


class RunRecorder:
    def __init__(
        self,
        run: RunWriter,
        record: Record,
        step: int,
        clock: Clock,
        describe: Callable[[], Attempt | None],
        price: Mapping[str, Any] | None = None,
    ) -> None:
        """`describe` gives this process's stretch so far, or None before any device has worked.

        `price` holds the `usd_per_hour` of this process's machines, and its `source`.
        """
        self.run, self.record = run, record
        self._clock, self._describe = clock, describe
        self._first_step = self._step = step
        self._price = {
            "usd_per_hour": price["usd_per_hour"] if price else None,
            "price_source": price["source"] if price else None,
        }
        self._false_starts: list[Attempt] = record.get("false_starts", [])
        self._earlier = _earlier_stretches(run, record)
        self._earlier_seconds = _seconds([*self._false_starts, *self._earlier])
        self._phase: PhaseStarted | None = None
        self._marks: list[receipt.Mark] = []
        self._lock = threading.Lock()
        self._announced = self._warned = False
        run.cut_metrics(step)
        self.update(status="running")

    def listen(self, event: Event) -> None:
        if isinstance(event, PhaseStarted):
            self._phase, self._marks = event, []
        if not isinstance(event, Trained | Evaluated):
            return
        self._step = event.step
        own = _seconds([{"seconds": self._clock.spent()}])
        so_far = {key: round(self._earlier_seconds[key] + own[key], 4) for key in own}
        row = {"split": "train", **dataclasses.asdict(event)}
        if isinstance(event, Trained):
            row["seconds"] = so_far["seconds"]
            self._marks.append((own["stepping_s"], event.step))
        else:
            row |= so_far
        try:
            self.run.append_metrics(row)
            if not self._announced:
                self._announced = True
                self.update()
        except OSError as error:
            if not self._warned:
                warn(f"Metrics from step {event.step:,} on may be missing: {error.strerror}.")
            self._warned = True

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._step = max(self._step, checkpoint.step)
        if not self._announced:  # Or a kill could leave saved steps that no stretch accounts for.
            self._announced = True
            self.update()
        self.run.write_checkpoint(checkpoint)
        with contextlib.suppress(OSError):  # The checkpoint is safe; the next update tries again.
            self.update()

    def update(self, **changes: Any) -> None:
        with self._lock:
            stretches, false_starts = list(self._earlier), list(self._false_starts)
            own = {"seconds": self._clock.spent(), **self._price}
            if current := self._describe():
                steps = {"first_step": self._first_step, "last_step": self._step}
                stretches.append(current | steps | own | {"images_per_s_range": self._range()})
            else:
                false_starts.append(own)  # No device has worked yet, but the rent is due.
            paid = [*false_starts, *stretches]
            self.record |= {
                "steps": self._step,
                **changes,
                "timing": receipt.timing(paid),
                "receipt": receipt.receipt(stretches) if stretches else None,
                "cost": receipt.cost(paid),
                "false_starts": false_starts,
            }
            self.run.write_record(self.record)

    def _range(self) -> list[float] | None:
        """The slowest and the fastest images/s, but for outliers."""
        phase, blocks = self._phase, receipt.seconds_per_step(self._marks[:])
        if phase is None or phase.inputs != "pixels" or len(blocks) < 2:
            return None
        seconds = receipt.spread(blocks)
        return [phase.batch_size / seconds["high"], phase.batch_size / seconds["low"]]


def _seconds(stretches: list[Attempt]) -> dict[str, float]:
    """What an evaluation's row needs for a time to that accuracy."""
    spent = [one["seconds"] for one in stretches]
    return {
        "seconds": sum(sum(one.values()) for one in spent),
        "stepping_s": sum(one["steps"] + one["waiting"] for one in spent),
        "evaluation_s": sum(one["evaluation"] for one in spent),
    }


def _earlier_stretches(run: RunWriter, record: Record) -> list[Attempt]:
    """A process that was killed worked on after its last record, and the metrics show how long."""
    stretches: list[Attempt] = (record["receipt"] or {}).get("stretches", [])
    rows = list(run.metrics())
    if stretches and rows:
        recorded = _seconds([*record.get("false_starts", []), *stretches])["seconds"]
        if (unrecorded := rows[-1]["seconds"] - recorded) > 0:
            stretches[-1]["seconds"]["steps"] += unrecorded
            stretches[-1]["last_step"] = rows[-1]["step"]
    return stretches
