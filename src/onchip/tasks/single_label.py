"""Classification with one label for each image."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from onchip.core.images import ImageClass
from onchip.runs.model import ModelCard
from onchip.tasks.base import EvalResult, Outputs, Task


class SingleLabel(Task):
    """A label is the position of a class in the model's card, and negative for an image without."""

    metric = step_metric = "accuracy"

    def losses(self, logits: jax.Array, labels: jax.Array, smoothing: float) -> jax.Array:
        classes = logits.shape[-1]
        targets = jax.nn.one_hot(labels, classes) * (1 - smoothing) + smoothing / classes
        return -(targets * jax.nn.log_softmax(logits)).sum(-1)

    def step_scores(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        return logits.argmax(-1) == labels

    def example_weights(self, balance: jax.Array, labels: jax.Array) -> jax.Array:
        return balance[labels]

    def balance(self, labels: np.ndarray) -> np.ndarray:
        counts = np.bincount(labels, minlength=len(self.card.classes))
        return (counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)).astype(np.float32)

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

    def rank(self, score: float, loss: float) -> tuple[float, ...]:
        return score, -loss

    def calibrate(self, batches: Iterable[Outputs]) -> ModelCard:
        kept = [(batch.values[batch.valid], batch.labels[batch.valid]) for batch in batches]
        logits, labels = map(np.concatenate, zip(*kept, strict=True))
        return dataclasses.replace(self.card, temperature=best_temperature(logits, labels))

    def warnings(self, result: EvalResult) -> list[str]:
        accuracy, count = result.metrics["accuracy"], max(1, result.count)
        chance = int(np.bincount(result.labels[result.scored], minlength=1).max()) / count
        if accuracy == 1 or accuracy > chance + 2 * math.sqrt(chance * (1 - chance) / count):
            return []
        return [
            f"An accuracy of {accuracy:.1%} on {result.count:,} images is at chance level: always "
            f"naming the commonest class gives {chance:.1%}. Check that the labels belong to the "
            "images, then try more --epochs or a lower --lr."
        ]

    def details(self, result: EvalResult) -> dict[str, Any]:
        """The confusion matrix has a row for each true class, among the classes that occur."""
        pairs = np.stack([result.labels, result.predicted])[:, result.scored]
        present, (true, predicted) = np.unique(pairs, return_inverse=True)
        size = len(present)
        confusion = np.bincount(true * size + predicted, minlength=size**2).reshape(size, size)
        classes = [self.card.classes[position] for position in present]
        return {"per_class": per_class(confusion, classes), "confusion": confusion.tolist()}

    def prediction(self, result: EvalResult, row: int) -> dict[str, Any]:
        classes, label, known = self.card.classes, result.labels[row], result.scored[row]
        predicted = classes[result.predicted[row]]
        return {
            "label": predicted.name,
            "confidence": float(result.confidence[row]),
            "id": predicted.id,
            "truth": classes[label].name if known else None,
            "correct": bool(label == result.predicted[row]) if known else None,
        }


def log_softmax(logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):  # Callers check the loss for NaN.
        shifted = logits - logits.max(-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def per_class(confusion: np.ndarray, classes: Sequence[ImageClass]) -> list[dict[str, Any]]:
    """Precision, recall and F1 of each class. A figure whose divisor is zero is None."""

    def ratio(part: int, whole: int) -> float | None:
        return part / whole if whole else None

    columns = np.diag(confusion).tolist(), confusion.sum(1).tolist(), confusion.sum(0).tolist()
    return [
        {
            "id": label.id,
            "name": label.name,
            "count": actual,
            "precision": ratio(right, claimed),
            "recall": ratio(right, actual),
            "f1": ratio(2 * right, actual + claimed),
        }
        for label, right, actual, claimed in zip(classes, *columns, strict=True)
    ]


def best_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """The divisor of the logits under which confidences best match how often they are right."""
    logits = logits.astype(np.float64)
    # Platt's softened targets: n right answers out of n do not justify certainty.
    doubt = 1 / (len(labels) + 2)
    true = logits[np.arange(len(labels)), labels]
    wanted = ((1 - doubt) * true + doubt * (logits.sum(-1) - true) / (logits.shape[1] - 1)).sum()
    # The loss is convex in 1 / temperature, so bisect on the sign of its slope.
    low, high = 0.05, 20.0
    for _ in range(20):
        middle = math.sqrt(low * high)
        too_sure = (np.exp(log_softmax(logits / middle)) * logits).sum() > wanted
        low, high = (middle, high) if too_sure else (low, middle)
    return math.sqrt(low * high)
