"""Reads runs and benchmark results from any machine into rows of one shape, for `compare`."""

import dataclasses
import json
import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from onchip.benchmarking import results
from onchip.benchmarking.significance import RunScore
from onchip.core.validation import convert
from onchip.runs import formats
from onchip.runs.folder import METRICS, RECORD, RunFolder, local_run
from onchip.runs.record import MAIN_METRICS, Amount, Positive, checked_record
from onchip.runs.scores import main_metric
from onchip.runtime.errors import InputError, NewerFormat
from onchip.training import receipt

MAX_BYTES = 64 << 20
EXPECTED = "Give run folders, their run.json files, or files that `onchip bench` wrote."

Spread = dict[str, Any]
"""`median`, `low` and `high`. `high` is None if some seeds missed the target."""

_PLATFORM_WORDS = re.compile(r"(?<![a-z])(cpu|gpu|tpu)(?![a-z])")
_OPTIMISATION = ("optimizer", "schedule", "loss", "ema_decay", "start_share", "epochs", "steps")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToTarget:
    """The time and cost of reaching an accuracy. They are None if it was missed."""

    accuracy: float
    split: str
    cold_s: Spread | None = None
    warm_s: Spread | None = None
    usd: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry:
    """A run, or one row of a benchmark result."""

    name: str
    recipe: str
    platform: str
    device: str
    """From the receipt, never from a file's name."""
    device_count: int
    precision: str
    receipt: str
    batch_size: int
    images_per_s: Spread | None
    usd_per_hour: float | None
    work: dict[str, tuple[str, str]]
    """Each thing that must be equal for speeds to be comparable: its value and a description."""
    to_target: ToTarget | None = None
    score: RunScore | None = None
    total_s: float | None = None
    total_usd: float | None = None

    @property
    def target_accuracy(self) -> float | None:
        return self.to_target.accuracy if self.to_target else None


@dataclasses.dataclass(frozen=True)
class Measurements:
    """What one argument of `compare` holds."""

    entries: list[Entry]
    notes: list[str]


def load(given: str | os.PathLike[str]) -> tuple[dict[str, Any], RunFolder | None]:
    """Read and check a run folder, a `run.json` file or a benchmark result.

    Returns:
        The record or the result, and the run's folder if the record is in one.
    """
    name, path = os.fspath(given), local_run(given)
    if os.path.isdir(path):  # noqa: PTH112 (Path's raises on an overlong name)
        if not RunFolder(path).holds_run():
            inside = sorted(path.glob(f"*/{RECORD}"))
            fix = f"Name the runs in it, such as {inside[0].parent}." if inside else EXPECTED
            raise InputError(f"{name} holds no run.", fix)
        path /= RECORD
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.", EXPECTED) from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{name} is over 64 MiB, too large for a result.", EXPECTED)
    try:
        document = formats.load_json(raw, name)
    except NewerFormat:
        raise
    except InputError as error:
        raise InputError(error.cause, EXPECTED) from None
    if document.get("kind") == results.KIND:
        return results.checked_result(document, name), None
    if "receipt" not in document:
        raise InputError(f"{name} is neither a run nor a result of `bench`.", EXPECTED)
    record = dict(checked_record(raw, name))
    in_folder = path.name == RECORD and (path.parent / METRICS).is_file()
    return record, RunFolder(path.parent) if in_folder else None


def from_result(name: str, document: dict[str, Any]) -> Measurements:
    """The measured rows of the benchmark result `document`, which the user calls `name`."""
    entries, notes = [], [f"{name}: {note}" for note in document.get("notes", ())]
    for row in document["results"]:
        if not row["measured"]:
            what = f"{row['recipe'] or 'training'} on the {row['platform'].upper()}"
            notes.append(f"{name} did not measure {what}. {row['reason']}")
            continue
        speeds, to_target = None, None
        if ms := row.get("ms_per_step"):
            speeds = [1000 * row["batch_size"] / ms[end] for end in ("high", "low")]
        if timed := row.get("to_target"):
            speeds = [seed["images_per_s"] for seed in row["seeds"] if seed["images_per_s"]]
            times = {key: timed[key] for key in ("split", "cold_s", "warm_s")}
            to_target = ToTarget(accuracy=row["target_accuracy"], usd=timed["cold_usd"], **times)
        usd = document["price"] and document["price"]["usd_per_hour"]
        entries.append(_entry(name, row, speeds, usd_per_hour=usd, to_target=to_target))
    return Measurements(entries, notes + _misleading_name(name, entries))


def from_run(
    name: str, record: dict[str, Any], folder: RunFolder | None, target: float | None
) -> Measurements:
    """A run's entry.

    Args:
        name: What the user calls the run.
        record: Its `run.json`.
        folder: Its folder, if the record is in one.
        target: An accuracy, to which the time is read from the run's metrics.

    Returns:
        One entry, or none if the run has taken no step, and notes for the user.
    """
    if record["receipt"] is None:
        return Measurements([], [f"{name} is left out: it has not taken a training step yet."])
    stretches, notes, to_target = record["receipt"]["stretches"], [], None
    main = receipt.main_stretch(stretches)
    if record["status"] != "finished":
        notes.append(f"{name} has not finished: it is {record['status']}.")
    if len(used := dict.fromkeys(map(_hardware, stretches))) > 1:
        notes.append(f"{name} ran on {' and on '.join(used)}. Its speed is on {_hardware(main)}.")
    if target and MAIN_METRICS[record["task"]] != "accuracy":
        notes.append(f"{name} has no time to the target, because it is not scored by accuracy.")
    elif target and folder:
        to_target = _to_target(name, record, folder, target)
    elif target:
        notes.append(f"{name} has no time to the target without its folder's {METRICS}.")
    entry = _entry(
        name,
        record,
        main["images_per_s_range"],
        usd_per_hour=main["usd_per_hour"],
        to_target=to_target,
        score=_score(name, record, folder) if record["result"] else None,
        total_s=record["timing"]["total_s"],
        total_usd=record["cost"] and record["cost"]["usd"],
    )
    return Measurements([entry], notes + _misleading_name(name, [entry]))


def _score(name: str, record: dict[str, Any], folder: RunFolder | None) -> RunScore:
    result, metric = record["result"], main_metric(record["result"])
    return RunScore(
        name=name,
        metric=metric,
        value=result[metric],
        interval=result["interval"],
        count=int(result["count"]),
        split=result["split"],
        classes=tuple(record["classes"]),
        fingerprint=record["data"]["fingerprint"],
        per_image=folder.scores() if folder else None,
    )


def _entry(name: str, found: dict[str, Any], others: list[float] | None, **more: Any) -> Entry:
    """`found` is a run's record or a result's row, and `others` the range of its speeds."""
    hardware, speed = found["receipt"], found["receipt"]["images_per_s"]
    speeds = [speed, *(others or ())]
    return Entry(
        name=name,
        recipe=PureWindowsPath(found["recipe"]).name.removesuffix(".toml"),
        platform=hardware["platform"],
        device=hardware["device_name"],
        device_count=hardware["device_count"],
        precision=hardware["precision"],
        receipt=hardware["verdict"],
        batch_size=_batch_size(found),
        images_per_s=speed and {"median": speed, "low": min(speeds), "high": max(speeds)},
        work=_work(found),
        **more,
    )


def _batch_size(found: dict[str, Any]) -> int:
    """Of a benchmark's row, or of a run's last phase. A head is fitted on all images at once."""
    size = found.get("batch_size") or found["settings"]["phase"][-1].get("batch_size")
    return int(size or found["data"]["train"])


def _work(found: dict[str, Any]) -> dict[str, tuple[str, str]]:
    def key(*values: Any) -> str:
        return json.dumps(values, sort_keys=True)

    model, settings, data = found["model"], found["settings"], found["data"]
    phases, precision = settings["phase"], found["receipt"]["precision"]
    shape, batch = "x".join(map(str, model["input"])), f"{_batch_size(found):,}"
    size = f"{model['architecture']} with {model['parameters']:,} parameters on {shape}"
    trained = "the classifier alone" if phases[-1]["inputs"] == "features" else "the network"
    optimisation = [{name: phase.get(name) for name in _OPTIMISATION} for phase in phases]
    return {
        "model": (key(size, settings["model"].get("options")), size),
        "trained part": (key(trained, phases[-1].get("trainable")), trained),
        "batch size": (batch, batch),
        "data": (data["fingerprint"], data["source"]) if data else ("", "synthetic"),
        "precision": (precision, precision),
        "augmentation": (key(settings["augment"]), ""),
        "optimiser or schedule": (key(optimisation), ""),
    }


def _to_target(name: str, record: dict[str, Any], folder: RunFolder, target: float) -> ToTarget:
    """Timed as `bench` does: up to the first evaluation at the target, without evaluations."""
    scored = (row for row in folder.metrics() if row["split"] != "train")
    if (row := next((row for row in scored if row.get("accuracy", 0) >= target), None)) is None:
        return ToTarget(
            accuracy=target,
            split="test" if record["data"]["test"] and not record["data"]["val"] else "val",
        )
    where = f"{name}: {METRICS} is damaged"
    warm = convert(Positive, row.get("stepping_s"), f"{where}: stepping_s")
    evaluating = convert(Amount, row.get("evaluation_s"), f"{where}: evaluation_s")
    cold = max(row["seconds"] - evaluating, warm)
    stretches = [*record["false_starts"], *record["receipt"]["stretches"]]
    return ToTarget(
        accuracy=target,
        split=row["split"],
        cold_s=dict.fromkeys(("median", "low", "high"), cold),
        warm_s=dict.fromkeys(("median", "low", "high"), warm),
        usd=results.usd(cold, _mean_price(stretches, row["seconds"])),
    )


def _mean_price(stretches: list[receipt.Stretch], seconds: float) -> float | None:
    """The hourly price over the run's first `seconds`."""
    weighted, counted = 0.0, 0.0
    for stretch in stretches:
        if (part := min(sum(stretch["seconds"].values()), seconds - counted)) > 0:
            if stretch["usd_per_hour"] is None:
                return None
            weighted, counted = weighted + part * stretch["usd_per_hour"], counted + part
    return weighted / counted if counted else None


def _hardware(stretch: receipt.Stretch) -> str:
    return f"{stretch['device_count']} x {stretch['device_name']}"


def _misleading_name(name: str, entries: list[Entry]) -> list[str]:
    path = Path(name)
    own = path.parent.name if path.name == RECORD else path.name
    named = set(_PLATFORM_WORDS.findall(own.lower()))
    real = {entry.platform for entry in entries}
    if not named or not real or named & real:
        return []
    return [f"Despite its name, {name} ran on the {' and '.join(sorted(real)).upper()}."]
