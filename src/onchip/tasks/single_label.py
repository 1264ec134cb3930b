"""Classification with one label for each image."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from onchip.runs.model import ModelCard
from onchip.runs.scores import Z_95, Interval, wilson_interval
from onchip.runtime.label_space import log_softmax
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


class SingleLabel(Task):
    """A softmax over the classes, scored by accuracy."""

    metric = step_metric = "accuracy"
    squared_scale = 10.0
    guess, int8_metric = "always naming the commonest class", ("accuracy", "accuracy")

    def balance(self, labels: np.ndarray) -> np.ndarray:
        counts = self.space.counts(labels)
        return (counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)).astype(np.float32)

    def targets(self, labels: np.ndarray) -> np.ndarray:
        return (labels[:, None] == np.arange(len(self.card.classes))).astype(np.float32)

    def losses(self, logits: jax.Array, labels: jax.Array, smoothing: float) -> jax.Array:
        from jax import nn

        classes = logits.shape[-1]
        targets = nn.one_hot(labels, classes) * (1 - smoothing) + smoothing / classes
        return self.soft_losses(logits, targets)

    def soft_losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        from jax import nn

        return -(targets * nn.log_softmax(logits)).sum(-1)

    def step_scores(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        return logits.argmax(-1) == labels

    def evaluate(self, batches: Iterable[Outputs]) -> EvalResult:
        columns = []
        for batch in batches:
            log_p = log_softmax(batch.values / self.card.temperature)
            losses = -log_p[np.arange(len(log_p)), np.maximum(batch.labels, 0)]
            confidence = np.exp(log_p.max(-1))
            columns.append((batch.labels, log_p.argmax(-1), confidence, losses, batch.valid))
        labels, predicted, confidence, losses, valid = map(
            np.concatenate, zip(*columns, strict=True)
        )
        scored = valid & (labels >= 0)
        accuracy = int((predicted == labels)[scored].sum()) / max(1, int(scored.sum()))
        metrics = {"accuracy": accuracy}
        return EvalResult(labels, predicted, confidence, losses, valid, scored, metrics)

    def calibrate(self, batches: Iterable[Outputs]) -> ModelCard:
        logits, labels, valid = join(batches)
        temperature = best_temperature(logits[valid], labels[valid])
        return dataclasses.replace(self.card, temperature=temperature)

    def interval(self, result: EvalResult) -> Interval:
        return wilson_interval(result.metrics["accuracy"], result.count)

    def image_scores(self, result: EvalResult) -> np.ndarray:
        return (result.predicted == result.labels).astype(np.float32)

    def baseline(self, result: EvalResult) -> float:
        return int(self.space.counts(result.labels[result.scored]).max()) / max(1, result.count)

    def beats_chance(self, result: EvalResult) -> bool:
        """By the test of Cohen's kappa. Finding a rare class can lower the accuracy."""
        count = max(1, result.count)
        true, predicted = (
            self.space.counts(classes[result.scored]) / count
            for classes in (result.labels, result.predicted)
        )
        expected = true @ predicted
        variance = (expected + expected**2 - (true * predicted) @ (true + predicted)) / count
        return result.metrics["accuracy"] > expected + Z_95 * math.sqrt(max(variance, 1e-12))

    def details(self, result: EvalResult) -> dict[str, Any]:
        """The confusion matrix has a row for each true class, among the classes that occur."""
        pairs = np.stack([result.labels, result.predicted])[:, result.scored]
        present, (true, predicted) = np.unique(pairs, return_inverse=True)
        size = len(present)
        confusion = np.bincount(true * size + predicted, minlength=size**2).reshape(size, size)
        counts = np.stack([np.diag(confusion), confusion.sum(1), confusion.sum(0)], -1).tolist()
        per_class = [
            dataclasses.asdict(self.card.classes[position]) | class_scores(*row)
            for position, row in zip(present, counts, strict=True)
        ]
        return {"per_class": per_class, "confusion": confusion.tolist()}

    def suspects(
        self, activated: np.ndarray, labels: np.ndarray, fold: np.ndarray
    ) -> tuple[Suspects, np.ndarray]:
        """Those for which another class is likelier, scored by how unlikely their own is."""
        rows = np.flatnonzero((activated.argmax(1) != labels) & self.checkable(labels, fold))
        own = activated[rows, labels[rows]]
        clear = own < 0.5 / activated.shape[1]
        # Without those, a small class could lose all its images, and then all would look wrong.
        sizes = np.bincount(labels)
        clear &= (2 * np.bincount(labels[rows[clear]], minlength=len(sizes)) < sizes)[labels[rows]]
        return Suspects(rows, activated[rows].argmax(1), 1 - own), clear

    def checkable(self, labels: np.ndarray, fold: np.ndarray) -> np.ndarray:
        """Those whose fit saw a fair part of their class."""
        cells = labels.astype(np.int64) * (fold.max() + 1) + fold
        return np.bincount(cells)[cells] <= 0.8 * np.bincount(labels)[labels]

    def report(self, result: EvalResult, train_labels: np.ndarray) -> dict[str, Any]:
        classes, scored = len(self.card.classes), result.scored
        pairs = result.labels[scored].astype(np.int64) * classes + result.predicted[scored]
        cells, counts = np.unique(pairs, return_counts=True)
        return {
            "confusion": np.stack([cells // classes, cells % classes, counts], -1).tolist(),
            "trained_on": self.space.counts(train_labels).tolist(),
        }

    def caption(self, result: EvalResult, row: int) -> dict[str, Any]:
        return {
            "label": int(result.labels[row]),
            "predicted": int(result.predicted[row]),
            "confidence": float(result.confidence[row]),
        }

    def certainties(self, result: EvalResult) -> np.ndarray:
        return result.confidence

    def heat_directions(self, result: EvalResult, rows: np.ndarray) -> np.ndarray:
        # Raising all logits alike changes no answer, so a class is measured against the others.
        predicted = self.targets(result.predicted[rows])
        return predicted - predicted.mean(-1, keepdims=True)


def best_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """The divisor of the logits under which confidences best match how often they are right."""
    logits = logits.astype(np.float64)
    # Platt's softened targets: n right answers out of n do not justify certainty.
    doubt = 1 / (len(labels) + 2)
    true = logits[np.arange(len(labels)), labels]
    wanted = ((1 - doubt) * true + doubt * (logits.sum(-1) - true) / (logits.shape[1] - 1)).sum()
    return bisect_temperature(lambda t: (np.exp(log_softmax(logits / t)) * logits).sum() > wanted)
