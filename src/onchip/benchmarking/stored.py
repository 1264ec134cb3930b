"""What `compare` relies on in a result file or a run's record. Other keys are let through."""

from typing import Any, Literal, NotRequired, TypedDict

from onchip.core.errors import InputError
from onchip.core.validation import convert, require

WANTED = "Give run folders, their run.json files, or files that `onchip bench` wrote."
LEARNING = ("optimizer", "schedule", "loss", "average", "epochs", "steps")
SMALLEST, LARGEST = 1e-9, 1e15
"""Within these, no ratio of two figures overflows."""

_POSITIVE = {
    *("images_per_s", "images_per_s_range", "median", "low", "high"),
    *("batch_size", "device_count", "target_accuracy", "stepping_s"),
}
_NOT_NEGATIVE = {"usd", "usd_per_hour", "cold_usd", "evaluation_s", "seconds"}


class _Spread(TypedDict):
    median: float
    low: float
    high: float


class _Times(TypedDict):
    median: float
    low: float
    high: float | None


class _ToTarget(TypedDict):
    split: str
    cold_s: _Times | None
    warm_s: _Times | None
    cold_usd: float | None


class _Seed(TypedDict):
    images_per_s: float | None


class _Phase(TypedDict):
    batch_size: int


class _Settings(TypedDict):
    model: dict[str, Any]
    augment: dict[str, Any]
    phase: list[_Phase]


class _Model(TypedDict):
    architecture: str
    input: list[int]
    parameters: int


class _Data(TypedDict):
    source: str
    fingerprint: str


class _Receipt(TypedDict):
    platform: Literal["cpu", "gpu", "tpu"]
    device_name: str
    device_count: int
    precision: str
    verdict: Literal["confirmed", "unwitnessed", "contradicted"]
    images_per_s: float | None


class _Row(TypedDict):
    recipe: str | None
    platform: str
    measured: bool
    reason: str | None


class _Measured(TypedDict):
    recipe: str
    batch_size: int
    model: _Model
    settings: _Settings
    data: _Data | None
    receipt: _Receipt


class _Timed(_Measured):
    ms_per_step: _Spread


class _Raced(_Measured):
    target_accuracy: float
    to_target: _ToTarget
    seeds: list[_Seed]
    ms_per_step: NotRequired[_Spread]


class _Price(TypedDict):
    usd_per_hour: float


class Result(TypedDict):
    price: _Price | None
    results: list[_Row]
    notes: NotRequired[list[str]]


class _Paid(TypedDict):
    seconds: dict[str, float]
    usd_per_hour: NotRequired[float | None]
    images_per_s_range: NotRequired[list[float] | None]


class _RunReceipt(_Receipt):
    stretches: list[_Paid]


class _Cost(TypedDict):
    usd: float | None


class Run(TypedDict):
    """Beyond what any reader of a run may rely on."""

    settings: _Settings
    receipt: _RunReceipt | None
    cost: NotRequired[_Cost | None]
    false_starts: NotRequired[list[_Paid]]


class Evaluation(TypedDict):
    stepping_s: float
    evaluation_s: float


def checked(kind: type, document: dict[str, Any], name: str) -> dict[str, Any]:
    try:
        document = convert(kind, document, "it")
        for number, row in enumerate(document["results"] if kind is Result else (), start=1):
            if row["measured"]:
                shape = _Timed if row.get("to_target") is None else _Raced
                row |= convert(shape, row, f"result {number}")
                require(bool(row["settings"]["phase"]), "phase", [], "a list of phases")
        _check_figures("", {key: document[key] for key in kind.__annotations__ if key in document})
    except InputError as error:
        cause = error.cause.removeprefix("it: ")
        raise InputError(f"{name} is damaged: {cause}", "Copy it again, whole.") from None
    except RecursionError:
        raise InputError(f"{name} is damaged: it is nested too deeply.", WANTED) from None
    return document


def _check_figures(key: str, value: Any) -> None:
    if isinstance(value, dict):
        for inner, item in value.items():
            if inner != "options":  # A model's own, under any names.
                _check_figures(key if key == "seconds" else inner, item)
    elif isinstance(value, list):
        for item in value:
            _check_figures(key, item)
    elif type(value) in (int, float) and key in _POSITIVE | _NOT_NEGATIVE:
        least, rule = (SMALLEST, "above 0") if key in _POSITIVE else (0, "0 or more")
        require(least <= value <= LARGEST, key, value, f"a figure that can be measured, {rule}")
