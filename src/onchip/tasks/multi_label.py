"""Classification with any number of labels for each image, none included."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from onchip.core.augmentation import Augmentation
from onchip.runs.model import ModelCard
from onchip.runs.scores import Z_95, Interval
from onchip.runtime.label_space import MultiLabelSpace, sigmoid
from onchip.tasks.base import (
    EvalResult,
    Outputs,
    Suspects,
    Task,
    bisect_temperature,
    class_scores,
    join,
)

if TYPE_CHECKING:  # Scoring an ONNX file must not import it.
    import jax

THRESHOLDS = np.arange(1, 100) / 100
SHARED_THRESHOLD_IMAGES = 10
"""A label's own best threshold and the best for all labels count alike at this many images."""
MAX_RESAMPLES, MIN_RESAMPLES, RESAMPLED_VALUES = 1000, 30, 20_000_000


class MultiLabel(Task):
    """A sigmoid and a threshold for each label, scored by mean average precision."""

    space: MultiLabelSpace
    metric, step_metric = "map", "label_accuracy"
    guess, int8_metric = "guessing at random", ("map", "mAP")
    whole_image = always_calibrate = True

    @staticmethod
    def adapt(augment: Augmentation) -> Augmentation:
        return dataclasses.replace(augment, crop_area=None, zoom=0.0, shift=0, erase=0.0)

    def targets(self, labels: np.ndarray) -> np.ndarray:
        return (labels == 1).astype(np.float32)

    def losses(self, logits: jax.Array, labels: jax.Array, smoothing: float) -> jax.Array:
        return self.soft_losses(logits, labels * (1 - smoothing) + smoothing / 2)

    def soft_losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        from jax import nn

        # A sum, so that a recipe's l2 acts on each label alike, however many there are.
        return (nn.softplus(logits) - targets * logits).sum(-1)

    def step_scores(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        return ((logits > 0) == (labels == 1)).mean(-1)

    def evaluate(self, batches: Iterable[Outputs]) -> EvalResult:
        logits, labels, valid = join(batches)
        probabilities, scaled = self.space.activate(logits), logits / self.card.temperature
        predicted = (probabilities >= self.space.cutoffs).astype(np.int8)
        with np.errstate(invalid="ignore"):  # Callers check the loss for NaN.
            losses = (np.logaddexp(0, scaled) - (labels == 1) * scaled).sum(-1)
        result = EvalResult(
            labels, predicted, probabilities, losses, valid, valid & (labels[:, 0] >= 0), {}
        )
        # A label that no image has cannot be scored, and is left out of the means.
        present = [row for row in self._per_label(result) if row["count"]]
        keys = {
            "map": "average_precision",
            "precision": "precision",
            "recall": "recall",
            "f1": "f1",
        }
        for name, key in keys.items():
            result.metrics[name] = sum(row[key] or 0 for row in present) / max(1, len(present))
        return result

    def _per_label(self, result: EvalResult) -> list[dict[str, Any]]:
        true, predicted = result.labels[result.scored] == 1, result.predicted[result.scored] == 1
        counts = np.stack([true & predicted, true, predicted], -1).sum(0).tolist()
        once = np.ones((1, len(true)))
        precisions = average_precisions(result.confidence[result.scored], true, once)[0]
        return [
            dataclasses.asdict(label)
            | class_scores(*row)
            | {"average_precision": float(ap) if row[1] else None, "threshold": round(float(t), 4)}
            for label, row, ap, t in zip(
                self.card.classes, counts, precisions, self.space.cutoffs, strict=True
            )
        ]

    def calibrate(self, batches: Iterable[Outputs]) -> ModelCard:
        logits, labels, valid = join(batches)
        logits, true = logits[valid].astype(np.float64), labels[valid] == 1
        doubt = 1 / (true.size + 2)  # Platt's softened targets.
        wanted = (np.where(true, 1 - doubt, doubt) * logits).sum()
        temperature = bisect_temperature(lambda t: (sigmoid(logits / t) * logits).sum() > wanted)
        thresholds = best_thresholds(sigmoid(logits / temperature), true)
        return dataclasses.replace(
            self.card, temperature=temperature, thresholds=tuple(thresholds.tolist())
        )

    def interval(self, result: EvalResult) -> Interval:
        """From the spread of mAP over bootstrap samples of the images."""
        true, score = result.labels[result.scored] == 1, result.metrics["map"]
        if not true.any():
            return {"low": 0.0, "high": 1.0}
        resamples = min(MAX_RESAMPLES, max(MIN_RESAMPLES, RESAMPLED_VALUES // true.size))
        # Continuous weights (the Bayesian bootstrap) never lose a rare label's only image.
        weights = np.random.default_rng(0).exponential(size=(resamples, len(true)))
        precisions = average_precisions(result.confidence[result.scored], true, weights)
        spread = np.nanmean(precisions, -1).std(ddof=1)
        # A perfect ranking of a few images has no spread. Wilson's bound covers that case.
        low = min(score - Z_95 * spread, score / (1 + Z_95**2 / true.sum()))
        return {"low": max(0.0, float(low)), "high": min(1.0, float(score + Z_95 * spread))}

    def image_scores(self, result: EvalResult) -> None:
        return None

    def baseline(self, result: EvalResult) -> float:
        """The expected mAP of a random ranking. Among few images it exceeds a label's share."""
        counts, images = self.space.counts(result.labels[result.scored]), result.count
        if images < 2 or not counts.any():
            return self.best_score
        others = (counts[counts > 0].mean() - 1) / (images - 1)
        return float(others + (1 - others) * np.mean(1 / np.arange(1, images + 1)))

    def details(self, result: EvalResult) -> dict[str, Any]:
        return {"per_class": self._per_label(result)}

    def suspects(
        self, activated: np.ndarray, labels: np.ndarray, fold: np.ndarray
    ) -> tuple[Suspects, np.ndarray]:
        """By the thresholds of confident learning (Northcutt, Jiang and Chuang, 2021).

        A label is suspect if it is predicted no more than on the average image without it, and a
        missing one if it is predicted more than on the average image with it.
        """
        has = labels == 1
        with_it, without = ((activated * m).sum(0) / np.maximum(m.sum(0), 1) for m in (has, ~has))
        learnt = with_it > without
        wrong = learnt & np.where(
            has, activated < np.minimum(without, 0.5), activated > with_it.clip(0.5)
        )
        rows = np.flatnonzero(wrong.any(1))
        # A rare label is always unlikely, so each chance is set against the label's usual ones.
        scaled = np.where(
            has,
            1 - activated / np.maximum(with_it, 1e-9),
            (activated - without) / (1 - without + 1e-9),
        )
        scores = (scaled * wrong)[rows].max(1)
        return Suspects(rows, (has ^ wrong)[rows].astype(np.int8), scores), np.zeros(
            len(rows), bool
        )

    def report(self, result: EvalResult, train_labels: np.ndarray) -> dict[str, Any]:
        return {
            "per_label": self._per_label(result),
            "trained_on": self.space.counts(train_labels).tolist(),
        }

    def caption(self, result: EvalResult, row: int) -> dict[str, Any]:
        label, predicted = (self.space.phrase(x[row]) for x in (result.labels, result.predicted))
        return {"label": label, "predicted": predicted, "confidence": None}

    def certainties(self, result: EvalResult) -> np.ndarray:
        return self.space.certainty(result.confidence)

    def heat_directions(self, result: EvalResult, rows: np.ndarray) -> np.ndarray:
        labels = result.labels[rows]
        errors = np.abs(result.confidence[rows] - labels) * (result.predicted[rows] != labels)
        return (errors.argmax(-1)[:, None] == np.arange(labels.shape[1])).astype(np.float32)


def average_precisions(scores: np.ndarray, true: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The mean of the precision at each image that has a label. Tied scores share a rank.

    Args:
        scores: (images, labels).
        true: (images, labels), boolean.
        weights: (samples, images): how much each image counts in each sample.

    Returns:
        (samples, labels), with NaN for a label that no image has.
    """
    found = np.full((len(weights), true.shape[1]), np.nan)
    for label in np.flatnonzero(true.any(0)):
        order = np.argsort(-scores[:, label], kind="stable")
        descending, hits, ranked = -scores[order, label], true[order, label], weights[:, order]
        last_tied = np.searchsorted(descending, descending[hits], "right") - 1
        precision = (ranked * hits).cumsum(1)[:, last_tied] / ranked.cumsum(1)[:, last_tied]
        found[:, label] = (precision * ranked[:, hits]).sum(1) / ranked[:, hits].sum(1)
    return found


def best_thresholds(probabilities: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Each label's threshold of highest F1, moved towards the shared one if it has few images."""
    actual = true.sum(0)
    chosen = (probabilities >= threshold for threshold in THRESHOLDS)
    f1 = np.stack([2 * (c & true).sum(0) / np.maximum(1, c.sum(0) + actual) for c in chosen])

    def middle_of_best(scores: np.ndarray) -> float:
        return float(np.median(THRESHOLDS[scores == scores.max()]))

    own, shared = np.array([middle_of_best(column) for column in f1.T]), middle_of_best(f1.sum(1))
    return shared + (own - shared) * actual / (actual + SHARED_THRESHOLD_IMAGES)
