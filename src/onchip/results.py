"""The types of what the commands return, so that an editor and a type checker know their keys."""

from typing import Any, NotRequired, TypedDict

from onchip.runs.record import (
    CurvePoint,
    HardwareRecord,
    ModelRecord,
    Receipt,
    ResultRecord,
    RunFacts,
    Scores,
    Settings,
    SkippedFile,
)
from onchip.runtime.classes import TaskName
from onchip.runtime.drift import Drift
from onchip.runtime.prediction import Prediction

Label = str | list[str] | float
"""A class, several classes or a number, by the task."""


class TrainResult(RunFacts):
    format: int
    path: str
    result: ResultRecord
    receipt: Receipt


class Device(TypedDict):
    platform: str
    name: str
    count: int
    precision: str


class ScoresWithLoss(Scores):
    loss: float


class _OnImages(TypedDict):
    task: TaskName
    split: str
    trained_on: int
    unknown_classes: list[str]
    skipped: list[SkippedFile]
    device: Device


class PredictResult(_OnImages):
    predictions: list[Prediction]
    """With `on_prediction` it is None."""
    count: int
    decimals: int | None
    scores: ScoresWithLoss | None
    sorted: dict[str, int] | None
    drift: Drift


class ClassScores(TypedDict):
    id: str
    name: str
    count: int
    precision: float | None
    recall: float | None
    f1: float | None
    average_precision: NotRequired[float | None]
    threshold: NotRequired[float]


class EvalResult(_OnImages, ScoresWithLoss):
    per_class: NotRequired[list[ClassScores]]
    confusion: NotRequired[list[list[int]]]
    against: dict[str, Any] | None


class Agreement(TypedDict):
    count: int
    same: int
    largest_difference: float
    differing: list[str]
    refused: list[str]


class BeforeAndAfter(TypedDict):
    before: float
    after: float


class Int8Score(BeforeAndAfter):
    metric: str
    count: int


class Int8(TypedDict):
    method: str
    bytes: BeforeAndAfter
    milliseconds: BeforeAndAfter


class ExportResult(TypedDict):
    path: str
    to: str
    bytes: int
    runtime: str
    largest_difference: float
    agreement: Agreement | None
    input: list[int | None]
    outputs: list[str]
    classes: list[str]
    usage: str
    accuracy: NotRequired[Int8Score]
    int8: NotRequired[Int8]


class CheckResult(TypedDict):
    source: str
    data_format: str
    task: TaskName
    reading: list[str]
    images: dict[str, int]
    classes: list[str]
    counts: dict[str, dict[str, int]]
    unlabelled: dict[str, int]
    repeats: int
    problems: list[SkippedFile]
    without_labels: NotRequired[dict[str, int]]
    values: NotRequired[dict[str, dict[str, float]]]


class ReviewedImage(TypedDict):
    path: str
    split: str
    label: Label


class Suspect(ReviewedImage):
    suggested: Label
    score: float


class Outlier(ReviewedImage):
    distance: float


class FeatureWork(TypedDict):
    model: str
    cached: int
    computed: int


class ReviewResult(Scores):
    source: str
    task: TaskName
    classes: list[str]
    folds: int
    learning_curve: list[CurvePoint]
    advice: list[str]
    suspects: list[Suspect]
    outliers: list[Outlier]
    duplicates: list[list[ReviewedImage]]
    features: FeatureWork
    fixes: dict[str, Any] | None
    skipped: list[SkippedFile]
    page: str


class Match(TypedDict):
    path: str
    similarity: float


class SimilarResult(TypedDict):
    matches: list[Match]
    features: FeatureWork
    skipped: list[SkippedFile]


class ReportResult(TypedDict):
    report: str
    status: str


class RecipeText(TypedDict):
    name: str
    summary: str
    toml: str


class RecipeResult(TypedDict):
    recipes: list[RecipeText]


class CacheKind(TypedDict):
    kind: str
    description: str
    entries: int
    bytes: int
    in_use_bytes: int


class CacheResult(TypedDict):
    path: str
    bytes: int
    limit_bytes: int
    removed_bytes: int
    kinds: list[CacheKind]


class CheckedDevice(TypedDict):
    platform: str
    id: int | None
    name: str
    uuid: str | None
    cores: int | None
    memory_bytes: int | None
    compute_capability: float | str | None
    driver: str | None
    precision: str | None
    relative_error: float | None
    check: str | None


class DoctorResult(TypedDict):
    platform: str
    usable: bool
    devices: list[CheckedDevice]
    findings: list[dict[str, str]]
    system: str
    versions: dict[str, str]
    environment: dict[str, str]


class PlanResult(TypedDict):
    target: str
    recipe: str
    task: TaskName
    compiled: bool
    fits: bool
    memory_bytes: int | None
    memory_limit_bytes: int
    device_kind: str
    chips: int
    devices: int
    hosts: int
    precision: str
    batch_size: int
    accumulate: int
    steps: int
    data: dict[str, int]
    largest_batch: int | None
    too_large_batch: int | None
    accumulate_to_fit: int | None
    time_lower_bound_s: float | None
    cost_lower_bound: dict[str, dict[str, Any] | None]
    notes: list[str]


class BenchReceipt(HardwareRecord):
    seconds: dict[str, float]
    bottleneck: str


class BenchRow(TypedDict, total=False):
    """One that was not `measured` has only what was asked for, and the `reason`."""

    recipe: str | None
    platform: str
    devices: int | None
    batch_size: int | None
    measured: bool
    reason: str | None
    images_per_s: float
    ms_per_step: dict[str, float]
    usd_per_million_images: float | None
    model: ModelRecord
    settings: Settings
    data: dict[str, Any] | None
    receipt: BenchReceipt
    steps: int
    compile_s: float
    compile_cached: bool
    peak_memory_bytes: int | None
    share_of_peak: float | None
    joules_per_image: float | None
    samples_ms: list[float]
    target_accuracy: float | None
    to_target: dict[str, Any] | None
    seeds: list[dict[str, Any]]


class BenchResult(TypedDict):
    format: int
    kind: str
    path: str
    started: str
    machine: dict[str, Any]
    versions: dict[str, str]
    budget_s: float
    elapsed_s: float
    price: dict[str, Any] | None
    notes: list[str]
    results: list[BenchRow]


class ComparedGroup(TypedDict):
    title: str
    target_accuracy: float | None
    verdict: str
    fastest: str | None
    cheapest: str | None
    same_work: bool
    differences: list[str]
    warnings: list[str]
    rows: list[dict[str, Any]]


class ScoreTest(TypedDict):
    best: str
    other: str
    metric: str
    difference: float
    test: str | None
    paired: bool
    p_value: float | None
    distinguishable: bool
    verdict: str


class CompareResult(TypedDict):
    format: int
    kind: str
    verdict: str
    groups: list[ComparedGroup]
    scores: list[ScoreTest]
    notes: list[str]
    written: list[str]
