"""Reading a run folder."""

import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from onchip.runs import formats, model
from onchip.runs.model import Model
from onchip.runs.record import RunRecord, checked_record, checked_row
from onchip.runtime.errors import InputError, NewerFormat
from onchip.runtime.notes import warn
from onchip.storage.bucket import is_address
from onchip.storage.remote import local_copy

RECORD = "run.json"
MODEL = "model.safetensors"
CARD = "model.json"
METRICS = "metrics.jsonl"
SPLITS = "splits.safetensors"
SEEN = "seen.safetensors"
OUT_OF_FOLD = "out_of_fold.safetensors"
SCORES = "scores.safetensors"
CHECKPOINTS = "checkpoints"
LEASES = ".lease"
ENTRIES = (
    RECORD,
    MODEL,
    CARD,
    METRICS,
    SPLITS,
    SEEN,
    OUT_OF_FOLD,
    SCORES,
    CHECKPOINTS,
    "report.html",
    "report.json",
    "tensorboard",
)
"""All that a run puts in its folder. Anything else there is the user's."""
CHECKPOINT_NAME = re.compile(r"step-[0-9]{10}\.safetensors")
_OF_TRAINING = {CHECKPOINTS, LEASES}


def local_run(name: str | os.PathLike[str]) -> Path:
    """RUN as a path. From an address it is copied to the cache first, without its checkpoints."""
    if is_address(name):
        return local_copy(name, wanted=lambda file: _OF_TRAINING.isdisjoint(file.split("/")))
    return Path(name).expanduser()


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The training state after `step` steps, and before any evaluation at that step."""

    step: int
    header: dict[str, Any]
    tensors: formats.Tensors


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path
    address: str | None = None
    """Where the run lives, if `path` is only a copy."""

    @property
    def location(self) -> str:
        """What the user calls this run."""
        return self.address or str(self.path)

    def holds_run(self) -> bool:
        return os.path.isfile(self.path / RECORD)  # noqa: PTH113 (Path's raises on a long name)

    def record(self) -> RunRecord:
        return checked_record(self._bytes(RECORD), self._shown(RECORD))

    def as_result(self, record: RunRecord) -> dict[str, Any]:
        """`record` as `train` returns it: what `run.json` holds, and where that is."""
        return formats.parse_json(formats.dump_json({**record, "path": self.location}))

    def model(self) -> Model:
        if not (self.path / MODEL).is_file() and (status := self.record()["status"]) != "finished":
            raise InputError(
                f"The run in {self.location} has no model: its status is {status}.",
                "Finish it by repeating its train command with --resume.",
            )
        return model.read_model(self.path / MODEL)

    def splits(self) -> formats.Tensors:
        """The identities of the images in each split."""
        ids = formats.read_tensors(self.path / SPLITS)[1]
        if "train" not in ids:
            raise InputError(f"{self._shown(SPLITS)} holds no splits.", formats.RESTORE)
        return ids

    def seen(self) -> formats.Tensors | None:
        """What `data/seen.py` stored of the images trained or chosen on, if the run has that."""
        return formats.read_tensors(self.path / SEEN)[1] if (self.path / SEEN).is_file() else None

    def scores(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The ids of the images that the result is over, and each one's score.

        A score is 1 or 0 for accuracy, and the absolute error for a number. None for several
        labels, for an unfinished run, and for one that was trained before scores were stored.
        """
        if not (self.path / SCORES).is_file():
            return None
        stored = formats.read_tensors(self.path / SCORES)[1]
        if stored.keys() != {"ids", "scores"}:
            raise InputError(f"{self._shown(SCORES)} holds no scores.", formats.RESTORE)
        return stored["ids"], stored["scores"]

    def metrics(self) -> Iterator[dict[str, Any]]:
        """The rows that are whole. Damaged ones are named."""
        lines = self._bytes(METRICS).split(b"\n") if (self.path / METRICS).exists() else []
        damaged = []
        for number, line in enumerate(lines, start=1):
            try:
                yield checked_row(line)
            except ValueError:
                if line.strip() and number < len(lines):  # A kill can cut the last line short.
                    damaged.append(number)
        if damaged:
            others = f" and {len(damaged) - 1:,} more" if damaged[1:] else ""
            warn(f"{self._shown(METRICS)} is damaged: left out line {damaged[0]:,}{others}.")

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        stored = (self.path / CHECKPOINTS).glob("*")
        return sorted(path for path in stored if CHECKPOINT_NAME.fullmatch(path.name))

    def newest_checkpoint(self) -> Checkpoint | None:
        """The newest one that is whole. Damaged ones are named."""
        for path in reversed(self.checkpoints()):
            try:
                header, state = formats.read_tensors(path)
                if "step" not in header:
                    raise InputError(f"{path} is not a checkpoint.")
            except NewerFormat:
                raise
            except InputError as error:
                cause = error.cause.replace(str(self.path), self.location)
                warn(f"{cause} Going back to an earlier state.")
            else:
                return Checkpoint(header["step"], header, state)
        return None

    def _shown(self, name: str) -> str:
        return f"{self.address}/{name}" if self.address else str(self.path / name)

    def _bytes(self, name: str) -> bytes:
        try:
            return (self.path / name).read_bytes()
        except OSError as error:
            raise InputError(
                f"{self._shown(name)} cannot be read: {error.strerror}.", formats.RESTORE
            ) from None
