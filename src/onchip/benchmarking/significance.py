"""Whether runs' scores differ by more than the choice of scored images could explain."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from onchip.runs.scores import METRIC_NAMES, Z_95, Interval, format_score

SIGNIFICANCE = 0.05
MIN_SHARED = 0.9
"""A paired test needs this share of each run's scored images to be among the other's."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunScore:
    """A finished run's result."""

    name: str
    metric: str
    value: float
    interval: Interval | None
    count: int
    split: str
    classes: tuple[str, ...]
    fingerprint: str
    per_image: tuple[np.ndarray, np.ndarray] | None
    """As `RunFolder.scores` returns them."""

    def __str__(self) -> str:
        return f"{self.name} ({format_score(self.metric, self.value, self.interval)})"


def compare_scores(scores: Sequence[RunScore]) -> tuple[list[dict[str, Any]], list[str]]:
    """Test the best run against each other one that has the same task and classes.

    Args:
        scores: The results of the runs.

    Returns:
        A row for each test, and notes on the runs that cannot be compared.
    """
    groups = defaultdict(list)
    for score in scores:
        groups[score.metric, frozenset(score.classes)].append(score)
    rows = []
    for (metric, _), runs in groups.items():
        best, *others = sorted(
            runs, key=lambda run: run.value, reverse=metric not in ("mae", "false_alarms")
        )
        # The best was picked after the fact, so Bonferroni's correction counts every pair.
        threshold = SIGNIFICANCE / max(1, math.comb(len(runs), 2))
        rows += [_row(best, other, threshold) for other in others]
    if len(groups) < 2:
        return rows, []
    what = "tasks" if len({metric for metric, _ in groups}) > 1 else "classes or labels"
    names = "; ".join(" and ".join(run.name for run in runs) for runs in groups.values())
    return rows, [f"Scores are not compared between runs with different {what}: {names}."]


def _row(best: RunScore, other: RunScore, threshold: float) -> dict[str, Any]:
    differences = _paired_differences(best, other)
    if differences is None:
        test, p_value = _unpaired_test(best, other)
        method = f"unpaired {test}"
    else:
        test, p_value = _paired_test(best.metric, differences)
        method = f"{test} on {len(differences):,} shared images"
    method += ", p < 0.001" if p_value < 0.001 else f", p = {p_value:.2g}"
    if threshold <= p_value < SIGNIFICANCE:
        method += f", and with this many runs it must be below {threshold:.2g}"
    metric, distinguishable = METRIC_NAMES[best.metric], p_value < threshold
    if distinguishable:
        verdict = f"{best} has a better {metric} than {other}: {method}."
    else:
        verdict = f"{best} and {other} cannot be told apart by {metric}: {method}."
    if differences is None and best.fingerprint != other.fingerprint:
        verdict += " They were not scored on the same images."
    return {
        "best": best.name,
        "other": other.name,
        "metric": best.metric,
        "difference": best.value - other.value,
        "test": test,
        "paired": differences is not None,
        "p_value": p_value,
        "distinguishable": distinguishable,
        "verdict": verdict,
    }


def _paired_differences(first: RunScore, second: RunScore) -> np.ndarray | None:
    """For each image that both scored, the difference. Copies of an image count once."""
    if first.per_image is None or second.per_image is None:
        return None
    (ids, scores), (other_ids, other_scores) = first.per_image, second.per_image
    shared, rows, other_rows = np.intersect1d(ids, other_ids, return_indices=True)
    if len(shared) < max(1, MIN_SHARED * max(len(np.unique(ids)), len(np.unique(other_ids)))):
        return None
    differences: np.ndarray = scores[rows].astype(np.float64) - other_scores[other_rows]
    return differences


def _paired_test(metric: str, differences: np.ndarray) -> tuple[str, float]:
    """The test's name, and its two-sided p-value."""
    from scipy import stats

    if metric == "accuracy":
        wins, disagreements = int((differences > 0).sum()), int(np.count_nonzero(differences))
        p_value = stats.binomtest(wins, disagreements).pvalue if disagreements else 1
        return "exact McNemar test", float(p_value)
    count, mean = len(differences), abs(differences.mean())
    error = differences.std(ddof=1) / math.sqrt(count) if count > 1 else math.inf
    t = mean / error if error else math.inf if mean else 0
    return "paired t-test", float(2 * stats.t.sf(t, max(1, count - 1)))


def _unpaired_test(first: RunScore, second: RunScore) -> tuple[str, float]:
    """The test's name, and its two-sided p-value."""
    from scipy import stats

    if first.metric == "accuracy":
        right = [(round(run.value * run.count), run.count) for run in (first, second)]
        table = [[correct, count - correct] for correct, count in right]
        return "Fisher's exact test", float(stats.fisher_exact(table).pvalue)
    # The intervals are asymmetric, so each error comes from the side that faces the other run.
    low, high = sorted((first, second), key=lambda run: run.value)
    up = low.interval["high"] - low.value if low.interval else math.inf
    down = high.value - high.interval["low"] if high.interval else math.inf
    gap, error = high.value - low.value, math.hypot(up, down) / Z_95
    z = gap / error if error else math.inf if gap else 0
    return "z-test", float(2 * stats.norm.sf(z))
