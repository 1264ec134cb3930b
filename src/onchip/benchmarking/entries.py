"""Runs and benchmark results from any machine, read into rows of one shape."""

import dataclasses
import json
import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from onchip.benchmarking import results, stored
from onchip.core.errors import InputError
from onchip.runs import formats
from onchip.runs.folder import METRICS, RECORD, RunFolder, local_run
from onchip.runs.record import checked_record
from onchip.training import receipt

MAX_BYTES = 64 << 20
Spread = dict[str, Any]
"""`median`, `low` and `high`. A `high` of None has no end: some seeds missed."""

_PLATFORM_WORDS = re.compile(r"(?<![a-z])(cpu|gpu|tpu)(?![a-z])")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToTarget:
    accuracy: float
    split: str
    cold_s: Spread | None = None
    """None for a miss."""
    warm_s: Spread | None = None
    usd: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry:
    name: str
    recipe: str
    platform: str
    device: str
    """From the receipt, never from a name."""
    device_count: int
    precision: str
    receipt: str
    batch_size: int
    images_per_s: Spread | None
    usd_per_hour: float | None
    work: dict[str, tuple[str, str]]
    """For each thing that must be equal for the work to be the same: its identity, and words."""
    to_target: ToTarget | None = None
    accuracy: float | None = None
    total_s: float | None = None
    total_usd: float | None = None

    @property
    def target_accuracy(self) -> float | None:
        return self.to_target.accuracy if self.to_target else None


@dataclasses.dataclass(frozen=True)
class Source:
    entries: list[Entry]
    notes: list[str]


def load(given: str | os.PathLike[str]) -> tuple[dict[str, Any], RunFolder | None]:
    """The checked document that `given` names, and its run folder if it is in one."""
    name, path = os.fspath(given), local_run(given)
    if os.path.isdir(path):  # noqa: PTH112 (Path's raises on an overlong name)
        if not RunFolder(path).holds_run():
            inside = sorted(path.glob(f"*/{RECORD}"))
            fix = f"Name the runs in it, such as {inside[0].parent}." if inside else stored.WANTED
            raise InputError(f"{name} holds no run.", fix)
        path /= RECORD
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.", stored.WANTED) from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{name} is over 64 MiB, too large for a result.", stored.WANTED)
    try:
        document = formats.load_json(raw, name)
    except formats.NewerFormat:
        raise
    except InputError as error:
        raise InputError(error.cause, stored.WANTED) from None
    if document.get("kind") == results.KIND:
        return stored.checked(stored.Result, document, name), None
    if "receipt" not in document:
        raise InputError(f"{name} is neither a run nor a result of `bench`.", stored.WANTED)
    record = stored.checked(stored.Run, dict(checked_record(raw, name)), name)
    whole = path.name == RECORD and (path.parent / METRICS).is_file()
    return record, RunFolder(path.parent) if whole else None


def from_result(name: str, document: dict[str, Any]) -> Source:
    entries, notes = [], [f"{name}: {note}" for note in document.get("notes", ())]
    for row in document["results"]:
        if not row["measured"]:
            what = f"{row['recipe'] or 'training'} on the {row['platform'].upper()}"
            notes.append(f"{name} did not measure {what}. {row['reason']}")
            continue
        ends, to_target = None, None
        if ms := row.get("ms_per_step"):
            ends = [1000 * row["batch_size"] / ms[end] for end in ("high", "low")]
        if race := row.get("to_target"):
            ends = [seed["images_per_s"] for seed in row["seeds"] if seed["images_per_s"]]
            times = {key: race[key] for key in ("split", "cold_s", "warm_s")}
            to_target = ToTarget(accuracy=row["target_accuracy"], usd=race["cold_usd"], **times)
        usd = document["price"] and document["price"]["usd_per_hour"]
        entries.append(_entry(name, row, ends, usd_per_hour=usd, to_target=to_target))
    return Source(entries, notes + _misnamed(name, entries))


def from_run(
    name: str, record: dict[str, Any], folder: RunFolder | None, target: float | None
) -> Source:
    if record["receipt"] is None:
        return Source([], [f"{name} is left out: no device has taken a step of it yet."])
    stretches, notes = record["receipt"]["stretches"], []
    speaker = receipt.main_attempt(stretches)
    if record["status"] != "finished":
        notes.append(f"{name} has not finished: it is {record['status']}.")
    if len(used := dict.fromkeys(map(_hardware, stretches))) > 1:
        notes.append(
            f"{name} ran on {' and on '.join(used)}. Its speed is on {_hardware(speaker)}."
        )
    if target is not None and folder is None:
        notes.append(f"{name} has no time to the target without its folder's {METRICS}.")
    entry = _entry(
        name,
        record,
        speaker.get("images_per_s_range"),
        usd_per_hour=speaker.get("usd_per_hour"),
        to_target=_to_target(name, record, folder, target) if folder and target else None,
        accuracy=record["result"] and record["result"]["accuracy"],
        total_s=record["timing"]["total_s"],
        total_usd=(record.get("cost") or {}).get("usd"),
    )
    return Source([entry], notes + _misnamed(name, [entry]))


def _entry(name: str, found: dict[str, Any], ends: list[float] | None, **more: Any) -> Entry:
    evidence, speed = found["receipt"], found["receipt"]["images_per_s"]
    speeds = [speed, *(ends or ())]
    return Entry(
        name=name,
        recipe=PureWindowsPath(found["recipe"]).name.removesuffix(".toml"),
        platform=evidence["platform"],
        device=evidence["device_name"],
        device_count=evidence["device_count"],
        precision=evidence["precision"],
        receipt=evidence["verdict"],
        batch_size=found["settings"]["phase"][-1]["batch_size"],
        images_per_s=speed and {"median": speed, "low": min(speeds), "high": max(speeds)},
        work=_work(found),
        **more,
    )


def _work(found: dict[str, Any]) -> dict[str, tuple[str, str]]:
    def identity(*values: Any) -> str:
        return json.dumps(values, sort_keys=True)

    model, settings, data = found["model"], found["settings"], found["data"]
    phases, precision = settings["phase"], found["receipt"]["precision"]
    shape, batch = "x".join(map(str, model["input"])), f"{phases[-1]['batch_size']:,}"
    size = f"{model['architecture']} with {model['parameters']:,} parameters on {shape}"
    trained = "the classifier alone" if phases[-1].get("inputs") == "features" else "the network"
    learning = [{key: phase.get(key) for key in stored.LEARNING} for phase in phases]
    return {
        "model": (identity(size, settings["model"].get("options")), size),
        "trained part": (identity(trained, phases[-1].get("trainable")), trained),
        "batch size": (batch, batch),
        "data": (data["fingerprint"], data["source"]) if data else ("", "synthetic"),
        "precision": (precision, precision),
        "augmentation": (identity(settings["augment"]), ""),
        "optimiser or schedule": (identity(learning), ""),
    }


def _to_target(name: str, record: dict[str, Any], folder: RunFolder, target: float) -> ToTarget:
    """By the clocks of `bench`: up to the first evaluation at the target, without evaluation."""
    scored = (row for row in folder.metrics() if row["split"] != "train")
    if (row := next((row for row in scored if row["accuracy"] >= target), None)) is None:
        return ToTarget(accuracy=target, split="val" if record["data"]["val"] else "test")
    row = stored.checked(stored.Evaluation, row, f"{name}: {METRICS}")
    cold, warm = max(row["seconds"] - row["evaluation_s"], row["stepping_s"]), row["stepping_s"]
    paid = [*record.get("false_starts", ()), *record["receipt"]["stretches"]]
    hourly = _mean_price(paid, row["seconds"])
    return ToTarget(
        accuracy=target,
        split=row["split"],
        cold_s=dict.fromkeys(("median", "low", "high"), cold),
        warm_s=dict.fromkeys(("median", "low", "high"), warm),
        usd=results.usd(cold, hourly),
    )


def _mean_price(stretches: list[receipt.Attempt], seconds: float) -> float | None:
    """Over the run's first `seconds`."""
    weighted, counted = 0.0, 0.0
    for one in stretches:
        if (part := min(sum(one["seconds"].values()), seconds - counted)) > 0:
            if one.get("usd_per_hour") is None:
                return None
            weighted, counted = weighted + part * one["usd_per_hour"], counted + part
    return weighted / counted if counted else None


def _hardware(stretch: receipt.Attempt) -> str:
    return f"{stretch['device_count']} x {stretch['device_name']}"


def _misnamed(name: str, entries: list[Entry]) -> list[str]:
    path = Path(name)
    own = path.parent.name if path.name == RECORD else path.name
    claimed = set(_PLATFORM_WORDS.findall(own.lower()))
    real = {entry.platform for entry in entries}
    if not claimed or not real or claimed & real:
        return []
    return [f"Despite its name, {name} ran on the {' and '.join(sorted(real)).upper()}."]
