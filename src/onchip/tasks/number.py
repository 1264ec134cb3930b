"""Regression: one number for each image."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from onchip.core.augmentation import Augmentation
from onchip.runs.scores import Interval, mean_interval
from onchip.runtime.label_space import NumberSpace
from onchip.tasks.base import EvalResult, Outputs, Suspects, Task, join

if TYPE_CHECKING:  # Scoring an ONNX file must not import it.
    import jax

MAX_POINTS = 2000
SPREADS = 3.0
"""A number is suspect if its error is this many standard deviations, estimated by the median."""


class Number(Task):
    """The network predicts the value in standard deviations from the training mean."""

    space: NumberSpace
    metric = step_metric = "mae"
    squared_scale = 1.0
    best_score, guess, int8_metric = 0.0, "always guessing the mean", ("r2", "R2")
    whole_image = tune_l2 = True

    @staticmethod
    def adapt(augment: Augmentation) -> Augmentation:
        return Augmentation()  # The number may be a size, a position, a direction or a colour.

    def targets(self, labels: np.ndarray) -> np.ndarray:
        return labels[:, None].astype(np.float64)

    def for_device(self, values: np.ndarray) -> np.ndarray:
        return self.space.centred(values)

    def losses(self, logits: jax.Array, labels: jax.Array, smoothing: float) -> jax.Array:
        return self.soft_losses(logits, labels[:, None])

    def soft_losses(self, logits: Any, targets: Any) -> Any:
        return (logits - self.labels_for_loss(targets))[:, 0] ** 2 / 2

    def labels_for_loss(self, labels: jax.Array) -> jax.Array:
        return labels / self.card.value_std

    def step_scores(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        return abs(logits[:, 0] * self.card.value_std - labels)

    def evaluate(self, batches: Iterable[Outputs]) -> EvalResult:
        logits, labels, valid = join(batches)
        scored, logits = valid & ~np.isnan(labels), logits.astype(np.float64)
        predicted, true = self.space.activate(logits)[:, 0], labels[scored].astype(np.float64)
        errors, count = predicted[scored] - true, max(1, len(true))
        variation = float(((true - true.sum() / count) ** 2).sum())
        metrics = {
            "mae": float(np.abs(errors).sum()) / count,
            "r2": 1 - float((errors**2).sum()) / variation if variation else 0.0,
            "baseline_mae": float(np.abs(true - self.card.value_mean).sum()) / count,
        }
        losses = self.soft_losses(logits, labels[:, None] - self.card.value_mean)
        return EvalResult(labels, predicted, np.ones(len(labels)), losses, valid, scored, metrics)

    def rank(self, score: float, loss: float) -> tuple[float, ...]:
        return -score, -loss

    def interval(self, result: EvalResult) -> Interval:
        return mean_interval(self.image_scores(result)[result.scored])

    def image_scores(self, result: EvalResult) -> np.ndarray:
        return np.abs(result.predicted - result.labels).astype(np.float32)

    def baseline(self, result: EvalResult) -> float:
        return result.metrics["baseline_mae"]

    def beats_chance(self, result: EvalResult) -> bool:
        """By a paired t test of each image's error against that of the mean."""
        from scipy.special import stdtrit

        gains = np.abs(result.labels - self.card.value_mean) - self.image_scores(result)
        gains, count = gains[result.scored], result.count
        if count < 2:
            return False
        return gains.mean() > stdtrit(count - 1, 0.975) * gains.std(ddof=1) / math.sqrt(count)

    def rare_classes(self, result: EvalResult) -> list[str]:
        return []

    def suspects(
        self, activated: np.ndarray, labels: np.ndarray, fold: np.ndarray
    ) -> tuple[Suspects, np.ndarray]:
        errors = np.abs(activated[:, 0] - labels)
        limit = SPREADS * 1.4826 * np.median(errors)
        rows = np.flatnonzero(errors > max(limit, 1e-4 * np.ptp(labels), 1e-30))
        rounded = activated[rows, 0].round(2 - int(np.floor(np.log10(labels.std() or 1))))
        usual = np.delete(labels, rows)  # A linear head's answers can lie beyond all the labels.
        return Suspects(
            rows, rounded.clip(usual.min(), usual.max()), errors[rows] / (errors[rows] + limit)
        ), np.ones(len(rows), bool)

    def report(self, result: EvalResult, train_labels: np.ndarray) -> dict[str, Any]:
        rows = np.flatnonzero(result.scored)
        rows = rows[:: max(1, math.ceil(len(rows) / MAX_POINTS))]
        points = np.stack([result.labels[rows], result.predicted[rows]], -1)
        return {"points": points.tolist(), "trained_on": [len(train_labels)]}

    def caption(self, result: EvalResult, row: int) -> dict[str, Any]:
        label, predicted = (self.space.rounded(x[row]) for x in (result.labels, result.predicted))
        return {"label": label, "predicted": predicted, "confidence": None}

    def heat_directions(self, result: EvalResult, rows: np.ndarray) -> np.ndarray:
        return np.sign(result.predicted - result.labels)[rows, None].astype(np.float32)
