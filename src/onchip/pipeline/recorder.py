"""Keeps a run's folder up to date while it trains: the record, the metrics and checkpoints."""

import contextlib
import datetime
import platform
import threading
from collections.abc import Mapping, Sequence
from typing import Any, cast

import flax
import jax
import optax

import onchip
from onchip.core.clock import Clock
from onchip.core.validation import to_dict
from onchip.data.dataset import SPLITS
from onchip.pipeline.setup import RunSetup
from onchip.runs.folder import Checkpoint
from onchip.runs.record import ModelRecord, RunRecord
from onchip.runs.writer import RunWriter
from onchip.runtime.notes import warn
from onchip.training import receipt
from onchip.training.callbacks import Callback, EvalMetrics, PhaseInfo, TrainMetrics
from onchip.training.receipt import DeviceUse, Stretch
from onchip.training.setup import TrainSetup


def new_record(setup: RunSetup) -> RunRecord:
    """The record of a run that has not taken a step yet."""
    data, init_model = setup.data, setup.init_model
    imported = init_model.model.card if init_model and init_model.imported else None
    libraries = {library.__name__: library.__version__ for library in (onchip, jax, flax, optax)}
    train, val, test = (len(setup.stores.get(split, ())) for split in SPLITS)
    return {
        "task": setup.card.task,
        "status": "running",
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "recipe": setup.recipe_name,
        "result": None,
        "steps": 0,
        "timing": {"total_s": 0.0, "images_per_s": None},
        "receipt": None,
        "data": {
            "source": data.source,
            "format": data.format,
            "train": train,
            "val": val,
            "test": test,
            "skipped": [],
            "fingerprint": data.fingerprint,
            "reading": list(data.reading),
        },
        "classes": [label.name for label in setup.card.classes],
        "model": {**describe_model(setup), "revision": init_model.revision if init_model else None},
        "preprocess": to_dict(setup.card.preprocess),
        "imported": to_dict(imported) if imported else None,
        "fixes": setup.fixes,
        "teacher": cast(Any, setup.distillation.record) if setup.distillation else None,
        "cross_validation": None,
        "decision": None,
        "schedule_fixed": False,
        "false_starts": [],
        "cost": None,
        "error": None,
        "notes": [],
        "arguments": setup.config.arguments,
        "recipe_file": setup.config.recipe_file,
        "settings": to_dict(setup.recipe),
        "versions": libraries | {"python": platform.python_version()},
    }


def describe_model(setup: TrainSetup) -> ModelRecord:
    return {
        "architecture": setup.card.architecture,
        "input": setup.card.preprocess.shape,
        "parameters": sum(shape.size for shape in setup.network.shapes[0].values()),
    }


class RunRecorder(Callback):
    """Writes one stretch's progress into the run's folder.

    Args:
        run: The folder.
        record: The run's record, which is changed in place.
        step: The step that this stretch starts from.
        clock: This stretch's clock.
        use: Its hardware, which is filled in as devices work.
        price: The `usd_per_hour` of this stretch's machines and its `source`, if known.
    """

    def __init__(
        self,
        run: RunWriter,
        record: RunRecord,
        step: int,
        clock: Clock,
        use: DeviceUse,
        price: Mapping[str, Any] | None = None,
    ) -> None:
        self.run, self.record, self.use = run, record, use
        self._clock = clock
        self.first_step = self._step = step
        self._price = {
            "usd_per_hour": price["usd_per_hour"] if price else None,
            "price_source": price["source"] if price else None,
        }
        self._false_starts = [dict(one) for one in record["false_starts"]]
        self._earlier = _earlier_stretches(run, record)
        self._earlier_seconds = _seconds([*self._false_starts, *self._earlier])
        self._phase: PhaseInfo | None = None
        self._marks: list[receipt.Mark] = []
        self._lock = threading.Lock()
        self._stretch_recorded = self._warned = False
        run.cut_metrics(step)
        self.update(status="running")

    def seconds(self) -> float:
        """The time that the run has taken so far, over all its stretches."""
        return self._earlier_seconds["seconds"] + self._clock.total()

    def on_phase_start(self, phase: PhaseInfo) -> None:
        self._phase, self._marks = phase, []

    def on_log(self, log: TrainMetrics) -> None:
        self._log(log)

    def on_evaluation(self, scores: EvalMetrics) -> None:
        self._log(scores)

    def _log(self, now: TrainMetrics | EvalMetrics) -> None:
        """Append a row to `metrics.jsonl`."""
        self._step = now.step
        own = _seconds([{"seconds": self._clock.spent()}])
        so_far = {key: round(self._earlier_seconds[key] + own[key], 4) for key in own}
        row: dict[str, Any] = {"split": "train", "step": now.step, "epoch": now.epoch}
        row |= {"loss": now.loss, **now.metrics, "images_per_s": now.images_per_s}
        if isinstance(now, TrainMetrics):
            row |= {"rate": now.lr, "seconds": so_far["seconds"]}
            self._marks.append((own["stepping_s"], now.step))
        else:
            row |= {"split": now.split, **so_far}
        try:
            self.run.append_metrics(row)
            self._record_stretch()
        except OSError as error:
            if not self._warned:
                warn(f"Metrics from step {now.step:,} on may be missing: {error.strerror}.")
            self._warned = True

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._step = max(self._step, checkpoint.step)
        self._record_stretch()  # Or a kill could leave saved steps that no stretch accounts for.
        self.run.write_checkpoint(checkpoint)
        with contextlib.suppress(OSError):  # The checkpoint is safe; the next update tries again.
            self.update()

    def update(self, **changes: Any) -> None:
        """Write `run.json` with `changes`, and with the receipt, times and cost as they are now."""
        with self._lock:
            stretches, false_starts = list(self._earlier), list(self._false_starts)
            own = {"seconds": self._clock.spent(), **self._price}
            if current := self.use.describe():
                steps = {"first_step": self.first_step, "last_step": self._step}
                stretches.append(
                    current | steps | own | {"images_per_s_range": self._speed_range()}
                )
            else:
                false_starts.append(own)  # No device has worked yet, but the time is billed.
            billed = [*false_starts, *stretches]
            changes = {
                "steps": self._step,
                **changes,
                "timing": receipt.timing(billed),
                "receipt": receipt.receipt(stretches) if stretches else None,
                "cost": receipt.cost(billed),
                "false_starts": false_starts,
            }
            self.record.update(cast(RunRecord, changes))
            self.run.write_record(self.record)

    def _record_stretch(self) -> None:
        if not self._stretch_recorded:
            self._stretch_recorded = True
            self.update()

    def _speed_range(self) -> list[float] | None:
        """The slowest and the fastest images/s, without outliers."""
        phase, blocks = self._phase, receipt.seconds_per_step(self._marks[:])
        if phase is None or len(blocks) < 2:
            return None
        seconds = receipt.spread(blocks)
        return [phase.batch_size / seconds["high"], phase.batch_size / seconds["low"]]


def _seconds(stretches: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """What an evaluation's row needs for a time to that accuracy."""
    spent = [one["seconds"] for one in stretches]
    return {
        "seconds": sum(sum(one.values()) for one in spent),
        "stepping_s": sum(one["steps"] + one["waiting"] for one in spent),
        "evaluation_s": sum(one["evaluation"] for one in spent),
    }


def _earlier_stretches(run: RunWriter, record: RunRecord) -> list[Stretch]:
    """The recorded stretches, plus the time that a killed one ran after its last record."""
    stretches: list[Stretch] = (
        [dict(one) for one in record["receipt"]["stretches"]] if record["receipt"] else []
    )
    rows = list(run.metrics())
    if stretches and rows:
        recorded = _seconds([*record["false_starts"], *stretches])["seconds"]
        if (unrecorded := rows[-1]["seconds"] - recorded) > 0:
            stretches[-1]["seconds"]["steps"] += unrecorded
            stretches[-1]["last_step"] = rows[-1]["step"]
    return stretches
