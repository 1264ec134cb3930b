"""Scores and their 95% confidence intervals, written with no more digits than those support."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypedDict

from onchip.core.text import number

if TYPE_CHECKING:  # The command line imports this module, and `--help` should not wait for NumPy.
    import numpy as np

Z_95 = 1.959964
METRIC_NAMES = {
    "auroc": "AUROC",
    "false_alarms": "false alarms",
    "accuracy": "accuracy",
    "map": "mAP",
    "mae": "MAE",
}
"""What people call the main scores. Of several, the first is a result's main one."""
SPELT_OUT = {
    "auroc": "area under the ROC curve (AUROC)",
    "map": "mean average precision (mAP)",
    "mae": "mean absolute error (MAE)",
}
_PERCENTAGES = ("accuracy", "label_accuracy", "false_alarms")


class Interval(TypedDict):
    low: float
    high: float


def wilson_interval(share: float, count: int) -> Interval:
    """Wilson's interval for a `share` of `count` independent trials."""
    pull = Z_95**2 / max(1, count)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    low, high = ((share + pull / 2 + sign * half) / (1 + pull) for sign in (-1, 1))
    return {"low": min(share, max(0.0, low)), "high": max(share, min(1.0, high))}


def mean_interval(values: "np.ndarray") -> Interval:
    """The interval for the mean of values that are not negative, such as absolute errors.

    Those are skewed, so it is a t interval for the logarithm of their mean.
    """
    from scipy.special import stdtrit

    count, mean = len(values), float(values.sum(dtype=float)) / max(1, len(values))
    if mean == 0:
        return {"low": 0.0, "high": 0.0}
    relative = float(values.std(ddof=1, dtype=float)) / mean if count > 1 else 1.0
    factor = math.exp(stdtrit(max(1, count - 1), 0.975) * relative / math.sqrt(count))
    return {"low": mean / factor, "high": mean * factor}


def main_metric(scores: Mapping[str, Any]) -> str:
    """Which key of `scores` is the main one."""
    return next(name for name in METRIC_NAMES if name in scores)


def format_score(name: str, value: float, interval: Interval | None = None) -> str:
    """A score, down to the first digit in which half the width of `interval` shows."""
    half = (interval["high"] - interval["low"]) / 2 if interval else 0
    decimals = -math.floor(math.log10(half)) if half > 0 else None
    if name in _PERCENTAGES:
        return f"{value:.{min(2, max(0, (4 if decimals is None else decimals) - 2))}%}"
    if name.endswith("mae"):
        return (
            number(value, 3)
            if decimals is None
            else f"{round(value, decimals) + 0:,.{max(0, decimals)}f}"
        )
    return f"{value:.{min(4, max(2, 3 if decimals is None else decimals))}f}"


def format_loss(loss: float) -> str:
    return f"{loss:.4f}" if loss < 1e4 else f"{loss:.3g}"


def format_interval(name: str, interval: Interval) -> str:
    low, high = (format_score(name, end, interval) for end in (interval["low"], interval["high"]))
    return f"{low} to {high}"


def score_line(scores: Mapping[str, Any], interval: Interval | None = None) -> str:
    """The main score with its interval, and the others that belong beside it.

    Args:
        scores: A task's metrics, or a run's result.
        interval: That of the main score. By default the one that `scores` holds or implies.

    Returns:
        Such as "77% accuracy (95% interval 62% to 87%)".
    """
    name, interval = main_metric(scores), interval or scores.get("interval")
    if not interval and name == "accuracy" and "count" in scores:
        interval = wilson_interval(scores[name], scores["count"])
    line = f"{format_score(name, scores[name], interval)} {METRIC_NAMES[name]}"
    beside = [f"95% interval {format_interval(name, interval)}"] if interval else []
    if name == "auroc":
        beside.append(f"finds {scores['found']:.0%} with {scores['false_alarms']:.0%} false alarms")
    if "pixel_auroc" in scores:
        beside.append(f"pixel AUROC {scores['pixel_auroc']:.3f}")
    if "f1" in scores:
        beside.append(f"mean F1 {scores['f1']:.2f}")
    if "r2" in scores:
        beside.append(f"R2 {scores['r2']:.2f}")
    if "baseline_mae" in scores:
        beside.append(
            f"guessing the mean gives {format_score(name, scores['baseline_mae'], interval)}"
        )
    return f"{line} ({'; '.join(beside)})" if beside else line
