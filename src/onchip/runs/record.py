"""What `run.json` and `metrics.jsonl` must hold. Readers rely on it; other keys are let through."""

from typing import Any, Literal, NotRequired, TypedDict

from onchip.core.errors import InputError
from onchip.core.validation import convert, require
from onchip.runs import formats


class _Result(TypedDict):
    split: str
    accuracy: float
    loss: float
    count: int
    step: int


class _Seconds(TypedDict):
    startup: float
    data: float
    compile: float
    waiting: float
    steps: float
    evaluation: float
    checkpoints: float
    saving: float
    reporting: float


class _Timing(TypedDict):
    total_s: float
    images_per_s: float | None


class _Hardware(TypedDict):
    platform: str
    device_kind: str
    device_name: str
    device_count: int
    device_ids: list[int]
    host_count: int
    precision: str
    verdict: Literal["confirmed", "unwitnessed", "contradicted"]
    witness: str | None
    reason: str
    notes: list[str]
    images_per_s: float | None
    flops_per_s: float | None
    share_of_peak: float | None
    images_per_s_range: NotRequired[tuple[float, float] | None]
    devices: NotRequired[list[dict[str, Any]]]
    energy_j: NotRequired[float | None]
    peak_memory_bytes: NotRequired[int | None]


class _Spent(TypedDict):
    seconds: _Seconds
    usd_per_hour: NotRequired[float | None]
    price_source: NotRequired[str | None]


class _Stretch(_Hardware, _Spent):
    first_step: int
    last_step: int


class _Receipt(_Hardware):
    bottleneck: str
    stretches: list[_Stretch]


class _Cost(TypedDict):
    usd: float | None
    usd_per_hour: float
    source: str
    prices: list[float]
    priced_usd: float
    unpriced_s: float


class _Skipped(TypedDict):
    path: str
    kind: str
    message: str


class _Data(TypedDict):
    source: str
    format: str
    train: int
    val: int
    test: int
    skipped: list[_Skipped]
    fingerprint: str


class _Model(TypedDict):
    architecture: str
    input: tuple[int, int, int]
    parameters: int


class _Phase(TypedDict):
    inputs: str
    batch_size: int


class _Settings(TypedDict):
    """A recipe, which is checked in full by whoever follows it."""

    seed: int
    model: dict[str, Any]
    augment: dict[str, Any]
    phase: list[_Phase]


class _Record(TypedDict):
    status: Literal["running", "interrupted", "failed", "finished"]
    started: str
    recipe: str
    result: _Result | None
    steps: int
    timing: _Timing
    receipt: _Receipt | None
    data: _Data
    classes: list[str]
    model: _Model
    notes: list[str]
    arguments: dict[str, Any]
    settings: _Settings
    formats: dict[str, str]
    false_starts: NotRequired[list[_Spent]]
    cost: NotRequired[_Cost | None]
    recipe_file: NotRequired[dict[str, Any] | None]
    error: NotRequired[str | None]


class _Scored(TypedDict):
    split: Literal["train", "val", "test"]
    step: int
    epoch: float
    loss: float
    accuracy: float
    seconds: float


class _Trained(_Scored):
    rate: float
    images_per_s: float


def checked_record(raw: bytes, where: str) -> dict[str, Any]:
    record = formats.load_json(raw, where)
    try:
        convert(_Record, record, "it")
        _check_sense(record)
    except InputError as error:
        cause = error.cause.removeprefix("it: ")
        raise InputError(f"{where} is damaged: {cause}", formats.RESTORE) from None
    return record


def _check_sense(record: dict[str, Any]) -> None:
    """The values that readers divide by, index into or take for granted."""
    result, receipt, timing = record["result"], record["receipt"], record["timing"]
    for key in ("result", "receipt") if record["status"] == "finished" else ():
        require(record[key] is not None, f"a finished run's {key}", None, "a table")
    if result:
        require(0 <= result["accuracy"] <= 1, "the accuracy", result["accuracy"], "from 0 to 1")
        require(result["count"] > 0, "result: count", result["count"], "above 0")
    require(bool(record["settings"]["phase"]), "settings: phase", [], "a list of phases")
    classes = record["classes"]
    require(len(classes) >= 2, "classes", classes, "a list of at least two names")
    _check_durations({key: value for key, value in timing.items() if key != "images_per_s"})
    for spent in (*record.get("false_starts", ()), *(receipt["stretches"] if receipt else ())):
        _check_spent(spent)
    if not receipt:
        return
    if missing := {f"{activity}_s" for activity in _Seconds.__required_keys__} - timing.keys():
        raise InputError(f"timing lacks the key {min(missing)!r}.")
    require(timing["total_s"] > 0, "total_s", timing["total_s"], "above 0")
    require(bool(receipt["stretches"]), "stretches", [], "a list of at least one")
    for part in (receipt, *receipt["stretches"]):
        count = part["device_count"]
        require(0 < count == len(part["device_ids"]), "device_count", count, "that of device_ids")
        if part["images_per_s"]:
            require(part["flops_per_s"] is not None, "flops_per_s", None, "a number")


def _check_spent(spent: dict[str, Any]) -> None:
    _check_durations(spent["seconds"])
    require(sum(spent["seconds"].values()) > 0, "a stretch's seconds", 0, "above 0")
    if (price := spent.get("usd_per_hour")) is not None:
        require(0 <= price < 1e12, "usd_per_hour", price, "a price")
        convert(str, spent.get("price_source"), "price_source")


def _check_durations(durations: dict[str, Any]) -> None:
    for name, value in durations.items():
        require(0 <= convert(float, value, name) < 1e12, name, value, "a number of seconds")


def checked_row(line: bytes) -> dict[str, Any]:
    """One line of `metrics.jsonl`. Raises ValueError if it is damaged."""
    row = convert(_Scored, formats.parse_json(line), "the row")
    require(0 <= row["seconds"] < 1e12, "seconds", row["seconds"], "a number of seconds")
    return convert(_Trained, row, "the row") if row["split"] == "train" else row
