"""The types of `run.json` and `metrics.jsonl`, which also check those files when they are read.

Keys that are not named here are accepted unchecked.
"""

from typing import Annotated, Any, Literal, NotRequired, TypedDict, cast

from msgspec import Meta

from onchip.core.validation import convert
from onchip.runs import formats
from onchip.runs.scores import METRIC_NAMES, Interval
from onchip.runtime.classes import TaskName
from onchip.runtime.errors import InputError, require

MAIN_METRICS = {"single": "accuracy", "multi": "map", "number": "mae", "anomaly": "false_alarms"}

Amount = Annotated[float, Meta(ge=0, le=1e15)]
Positive = Annotated[float, Meta(ge=1e-9, le=1e15)]
"""Within these limits, no ratio of two figures overflows."""
Count = Annotated[int, Meta(ge=0, le=10**15)]
Size = Annotated[int, Meta(ge=1, le=10**15)]


class Scores(TypedDict):
    """It has one of `accuracy`, `map` and `mae`, by the run's task. Anomalies add the last four."""

    accuracy: NotRequired[Annotated[float, Meta(ge=0, le=1)]]
    map: NotRequired[Amount]
    precision: NotRequired[float]
    recall: NotRequired[float]
    f1: NotRequired[float]
    mae: NotRequired[Annotated[float, Meta(ge=0)]]
    r2: NotRequired[float]
    baseline_mae: NotRequired[float]
    auroc: NotRequired[float]
    pixel_auroc: NotRequired[float]
    false_alarms: NotRequired[float]
    found: NotRequired[float]
    interval: Interval
    count: Size


class ResultRecord(Scores):
    split: str
    loss: float
    step: Count
    calibrated: bool


class Seconds(TypedDict):
    startup: float
    data: float
    compile: float
    waiting: float
    steps: float
    evaluation: float
    checkpoints: float
    saving: float
    reporting: float


class _Parts(TypedDict, total=False):
    """`Seconds`, summed over the processes."""

    startup_s: float
    data_s: float
    compile_s: float
    waiting_s: float
    steps_s: float
    evaluation_s: float
    checkpoints_s: float
    saving_s: float
    reporting_s: float


class Timing(_Parts):
    total_s: Amount
    images_per_s: Positive | None


class HardwareRecord(TypedDict):
    platform: str
    device_kind: str
    device_name: str
    device_count: Size
    device_ids: list[int]
    host_count: Count
    precision: str
    verdict: Literal["confirmed", "unwitnessed", "contradicted"]
    witness: str | None
    reason: str
    notes: list[str]
    images_per_s: Positive | None
    flops_per_s: float | None
    share_of_peak: float | None
    devices: list[dict[str, Any]]
    energy_j: float | None
    peak_memory_bytes: Count | None


class TimeAndPrice(TypedDict):
    seconds: Seconds
    usd_per_hour: Amount | None
    price_source: str | None


class Stretch(HardwareRecord, TimeAndPrice):
    first_step: Count
    last_step: Count
    images_per_s_range: tuple[Positive, Positive] | None


class Receipt(HardwareRecord):
    bottleneck: str
    images_per_s_range: NotRequired[tuple[float, float] | None]
    stretches: Annotated[list[Stretch], Meta(min_length=1)]
    """One for each process that has worked on the run."""


class Cost(TypedDict):
    usd: Amount | None
    usd_per_hour: Amount
    source: str
    prices: list[float]
    priced_usd: float
    unpriced_s: float


class SkippedFile(TypedDict):
    path: str
    kind: str
    message: str


class DataRecord(TypedDict):
    source: str
    format: str
    train: Count
    val: Count
    test: Count
    skipped: list[SkippedFile]
    fingerprint: str
    reading: list[str]


class ModelRecord(TypedDict):
    architecture: str
    input: tuple[Size, Size, Size]
    parameters: Count
    revision: NotRequired[str | None]
    """The hub commit of the weights that the run started from."""


class PhaseRecord(TypedDict):
    inputs: str
    batch_size: NotRequired[Size]
    skipped_steps: NotRequired[int]


class Settings(TypedDict):
    """A recipe, which is checked in full by whoever follows it."""

    seed: Count
    model: dict[str, Any]
    augment: dict[str, Any]
    phase: Annotated[list[PhaseRecord], Meta(min_length=1)]


class SizeAndSpeed(TypedDict):
    bytes: Count
    ms_per_frame: float


class TeacherRecord(TypedDict):
    """The optional keys are added when the run finishes."""

    run: str
    fingerprint: str
    unlabelled: Count
    left_out: Count
    revision: NotRequired[str | None]
    result: NotRequired[Scores]
    bytes: NotRequired[Count]
    ms_per_frame: NotRequired[float]
    student: NotRequired[SizeAndSpeed]


class CurvePoint(TypedDict):
    images: Count
    score: float


class CrossValidation(Scores):
    """Of a classifier on frozen features, over all images outside a test split."""

    folds: Count
    learning_curve: list[CurvePoint]
    advice: list[str]
    suspect_count: Count


class Decision(TypedDict):
    """What a run's limits do with the images of its result."""

    automated: float
    """The share that is not referred."""
    error: float | None
    """The share of those that is wrong."""
    missed: dict[str, float]
    count: Count
    unmet: list[str]
    """Which limits the images were too few to show, or the test images broke."""


class RunFacts(TypedDict):
    """What a run's record holds from its start."""

    task: TaskName
    status: Literal["running", "interrupted", "failed", "finished"]
    started: str
    recipe: str
    steps: Count
    timing: Timing
    data: DataRecord
    classes: list[str]
    model: ModelRecord
    preprocess: dict[str, Any] | None
    """The model card's. If None, it follows from `settings` and the starting weights."""
    notes: list[str]
    arguments: dict[str, Any]
    settings: Settings
    versions: dict[str, str]
    false_starts: list[TimeAndPrice]
    cost: Cost | None
    recipe_file: dict[str, Any] | None
    imported: dict[str, Any] | None
    """The card of a model as it came from Keras."""
    fixes: dict[str, Any] | None
    cross_validation: CrossValidation | None
    decision: NotRequired[Decision | None]
    teacher: TeacherRecord | None
    schedule_fixed: bool
    """Whether `settings` has the length that --minutes chose."""
    error: str | None


class RunRecord(RunFacts):
    result: ResultRecord | None
    receipt: Receipt | None


class MetricsRow(TypedDict):
    split: Literal["train", "val", "test"]
    step: Count
    epoch: float
    loss: float
    accuracy: NotRequired[float]
    label_accuracy: NotRequired[float]
    map: NotRequired[float]
    mae: NotRequired[float]
    seconds: Amount


class TrainingRow(MetricsRow):
    rate: float
    images_per_s: float


def checked_record(raw: bytes, where: str) -> RunRecord:
    """Parse and check the content of `run.json`. Error messages call it `where`."""
    record = formats.load_json(raw, where)
    try:
        convert(RunRecord, record)
        _check_together(record)
    except InputError as error:
        raise InputError(f"{where} is damaged: {error.cause}", formats.RESTORE) from None
    return cast(RunRecord, record)


def _check_together(record: dict[str, Any]) -> None:
    """The rules that span several keys."""
    result, receipt, timing = record["result"], record["receipt"], record["timing"]
    stretches, score = receipt["stretches"] if receipt else [], MAIN_METRICS[record["task"]]
    for key in ("result", "receipt") if record["status"] == "finished" else ():
        require(record[key] is not None, f"a finished run's {key}", None, "a table")
    score = "accuracy" if record["task"] == "anomaly" else score  # A test set may lack good images.
    require(not result or score in result, f"result: {score}", None, "a number")
    classes, least = record["classes"], 2 if record["task"] == "single" else 1
    require(len(classes) >= least, "classes", classes, f"a list of at least {least} names")
    for spent in (*record["false_starts"], *stretches):
        seconds = convert(dict[str, Amount], spent["seconds"], "seconds")
        require(sum(seconds.values()) > 0, "the sum of seconds", 0, "above 0")
        if spent["usd_per_hour"] is not None:
            convert(str, spent["price_source"], "price_source")
    if receipt:
        for key in (f"{activity}_s" for activity in Seconds.__annotations__):
            convert(Amount, timing.get(key), f"timing: {key}")
        convert(Positive, timing["total_s"], "timing: total_s")
    for part in (receipt, *stretches) if receipt else ():
        count = part["device_count"]
        require(count == len(part["device_ids"]), "device_count", count, "that of device_ids")
        if part["images_per_s"]:
            convert(float, part["flops_per_s"], "flops_per_s")


def checked_row(line: bytes) -> dict[str, Any]:
    """One line of `metrics.jsonl`. Raises ValueError if it is damaged."""
    row: dict[str, Any] = formats.parse_json(line)
    if convert(MetricsRow, row)["split"] == "train":
        convert(TrainingRow, row)
    require(not row.keys().isdisjoint({*METRIC_NAMES, "label_accuracy"}), "a score", None, "given")
    return row
