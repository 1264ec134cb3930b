"""Cross-validates a linear head: its score, and what would raise that score most."""

from typing import Any

import numpy as np

from onchip.core.text import number
from onchip.features.head import LinearHead
from onchip.features.linear import LinearProblem
from onchip.features.suspects import find_suspects
from onchip.runs.scores import METRIC_NAMES, Z_95
from onchip.tasks import EvalResult, Task

MIN_IMAGES = 10
MAX_LABELS = 200_000
"""Images times outputs. Beyond it `assess` would take over some seconds, and a validation set is
large enough by itself."""
TOP_SUSPECTS = 12
RESAMPLES = 40


def assess(head: LinearHead) -> dict[str, Any] | None:
    """Cross-validate a run's head, and look for wrong labels.

    Args:
        head: The images, and how they are fitted.

    Returns:
        What `cross_validate` does, with `suspect_count` and the first `suspects`, each with its
        `row`, `label`, `suggested` and `score`. None if the images are too few or too many.
    """
    labels, text = head.images.labels, head.task.space.format
    if len(labels) < MIN_IMAGES or len(labels) * max(len(head.task.card.classes), 4) > MAX_LABELS:
        return None
    if head.folds.count < 2:
        return None
    found = find_suspects(head.problem, head.images.folds(head.task))
    suspects = [
        {"row": int(row), "label": text(labels[row]), "suggested": text(new), "score": float(score)}
        for row, new, score in zip(*(part[:TOP_SUSPECTS] for part in found), strict=True)
    ]
    return cross_validate(head) | {
        "suspect_count": len(found.rows),
        "suspects": suspects,
    }


def cross_validate(head: LinearHead) -> dict[str, Any]:
    """The metrics of `head`, with `interval`, `count`, `folds`, `learning_curve` and `advice`."""
    problem, folds = head.problem, head.folds
    task, count, position = problem.task, len(problem.labels), folds.position
    # Both halves are fitted, because the advice rests on their mean.
    masks = [np.ones(count, bool), position < 0.5, position >= 0.5, position < 0.25]
    # A single group in each class cannot be halved.
    divisible = all(len(np.unique(folds.fold[mask])) > 1 for mask in masks)
    small = count * len(task.card.classes) <= 50 * MAX_LABELS
    masks = masks if divisible and small else masks[:1]
    logits = np.stack([head.all_out_of_fold, *(head.out_of_fold(masks[1:]) if masks[1:] else ())])
    whole, *parts = results = [problem.evaluate(one) for one in logits]
    curve = []
    for chosen in ([3], [1, 2], [0]) if parts else ([0],):
        images = np.mean([masks[i].sum() for i in chosen]) * (1 - 1 / folds.count)
        score = np.mean([results[i].metrics[task.metric] for i in chosen])
        curve.append({"images": round(images), "score": float(score)})
    advice = [_more_images(problem, logits[:3], results[:3])] if parts else []
    return {
        **whole.metrics,
        "interval": task.interval(whole),
        "count": count,
        "folds": folds.count,
        "learning_curve": curve,
        "advice": advice + _which_classes(task, whole),
    }


def _more_images(problem: LinearProblem, logits: np.ndarray, results: list[EvalResult]) -> str:
    """Compares the fits on all the images with those on each half, on the same held-out images."""
    task, count = problem.task, len(problem.labels)
    sign = 1 if task.rank(1, 0) > task.rank(0, 0) else -1

    def gain(whole: Any, first: Any, second: Any) -> Any:
        return sign * (whole - (first + second) / 2)

    measured = gain(*(result.metrics[task.metric] for result in results))
    if task.image_scores(results[0]) is None:
        samples = np.random.default_rng(0).integers(count, size=(RESAMPLES, min(count, 2000)))
        scores = (
            [problem.evaluate(one, rows).metrics[task.metric] for one in logits] for rows in samples
        )
        error = np.std([gain(*three) for three in scores]) * np.sqrt(samples.shape[1] / count)
    else:
        error = gain(*map(task.image_scores, results)).std() / np.sqrt(count)
    name = METRIC_NAMES[task.metric]
    if measured > Z_95 * error:
        change = f"{_amount(task, measured)} {'lower' if sign > 0 else 'higher'}"
        return f"More images should help: with half of these, the {name} is {change}."
    if (most := max(measured, 0) + Z_95 * error) == 0:
        return f"More images like these may not help: half of them give the same {name}."
    return (
        f"It is not clear that more images like these would help: with half of them, the {name} "
        f"is worse by at most {_amount(task, most)}."
    )


def _amount(task: Task, difference: float) -> str:
    if task.metric != "accuracy":
        return number(difference, 1)
    points = number(100 * difference, 1 if difference < 0.095 else 2)
    return f"{points} percentage point{'s' * (points != '1')}"


def _which_classes(task: Task, result: EvalResult) -> list[str]:
    """A new image removes most error in a class that is both weak and small."""
    weak = []
    for row in task.details(result).get("per_class", ()):
        if count := row["count"]:
            key, name = (
                ("average_precision", "AP") if "average_precision" in row else ("recall",) * 2
            )
            text = f"{row['name']} ({name} {row[key]:.0%} on {count:,})"
            weak.append(((1 - row[key]) / count, (1 - row[key]) * count, text))
    usual = np.median([worth for worth, _, _ in weak] or [0])
    # One mistake, or a need like that of the other classes, is no reason to name a class.
    named = [
        text for worth, wrong, text in sorted(weak)[::-1] if worth > 1.5 * usual and wrong > 1.5
    ]
    return [f"New images would do most for {', '.join(named[:3])}."] if named else []
