"""Accuracy, loss, per-class figures and calibration, from logits on the host."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from onchip.core.images import ImageClass
from onchip.inference.evaluate import Batch


@dataclasses.dataclass(frozen=True)
class EvalResult:
    """A model's answer for each image of a set. Negative labels mark images without one."""

    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    losses: np.ndarray

    @property
    def count(self) -> int:
        return int((self.labels >= 0).sum())

    @property
    def accuracy(self) -> float:
        return int((self.predicted == self.labels).sum()) / max(1, self.count)

    @property
    def loss(self) -> float:
        return float(self.losses[self.labels >= 0].sum(dtype=np.float64)) / max(1, self.count)

    def confusion(self) -> tuple[np.ndarray, np.ndarray]:
        """The classes that occur, and counts by true class (rows) and predicted class (columns)."""
        pairs = np.stack([self.labels, self.predicted])[:, self.labels >= 0]
        classes, (true, predicted) = np.unique(pairs, return_inverse=True)
        size = len(classes)
        return classes, np.bincount(true * size + predicted, minlength=size**2).reshape(size, size)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):  # Callers check the loss for NaN.
        shifted = logits - logits.max(-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def answers(batches: Iterable[Batch], temperature: float = 1.0) -> EvalResult:
    columns = []
    for batch in batches:
        log_p = log_softmax(batch.outputs / temperature)
        losses = -log_p[np.arange(len(log_p)), np.maximum(batch.labels, 0)]
        columns.append((batch.labels, log_p.argmax(-1), np.exp(log_p.max(-1)), losses))
    return EvalResult(*map(np.concatenate, zip(*columns, strict=True)))


def per_class(confusion: np.ndarray, classes: Sequence[ImageClass]) -> list[dict[str, Any]]:
    """A figure whose divisor is zero is None."""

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


def chance_level(result: EvalResult) -> float | None:
    """What always naming the commonest class would score, if `result` is not clearly above it."""
    labels = result.labels[result.labels >= 0]
    chance = int(np.bincount(labels, minlength=1).max()) / max(1, len(labels))
    margin = 2 * math.sqrt(chance * (1 - chance) / max(1, len(labels)))
    return chance if result.accuracy <= chance + margin and result.accuracy < 1 else None


def best_temperature(batches: Iterable[Batch]) -> float:
    """The divisor of the logits under which confidences best match how often they are right."""
    logits, labels = map(
        np.concatenate, zip(*((b.outputs, b.labels) for b in batches), strict=True)
    )
    logits, labels = logits[labels >= 0].astype(np.float64), labels[labels >= 0]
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
