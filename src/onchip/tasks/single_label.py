"""Classification with one label for each image."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from onchip.runs.model import ModelCard
from onchip.runs.scores import Interval, wilson_interval
from onchip.tasks.base import (
    Answer,
    EvalResult,
    Outputs,
    Task,
    bisect_temperature,
    class_scores,
    join,
)


class SingleLabel(Task):
    """A softmax over the classes, scored by accuracy."""

    metric = step_metric = "accuracy"
    columns = ("label", "confidence", "id", "truth", "correct")

    def balance(self, labels: np.ndarray) -> np.ndarray:
        counts = np.bincount(labels, minlength=len(self.card.classes))
        return (counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)).astype(np.float32)

    def targets(self, labels: np.ndarray) -> np.ndarray:
        return (labels[:, None] == np.arange(len(self.card.classes))).astype(np.float32)

    def losses(self, logits: jax.Array, labels: jax.Array, smoothing: float) -> jax.Array:
        classes = logits.shape[-1]
        targets = jax.nn.one_hot(labels, classes) * (1 - smoothing) + smoothing / classes
        return self.soft_losses(logits, targets)

    def soft_losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        return -(targets * jax.nn.log_softmax(logits)).sum(-1)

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

    def warnings(self, result: EvalResult) -> list[str]:
        accuracy, count = result.metrics["accuracy"], max(1, result.count)
        chance = int(np.bincount(result.labels[result.scored], minlength=1).max()) / count
        if accuracy == 1 or accuracy > chance + 2 * math.sqrt(chance * (1 - chance) / count):
            return []
        return [
            f"An accuracy of {accuracy:.0%} on {result.count:,} images is at chance level: always "
            f"naming the commonest class gives {chance:.0%}. Check that the labels belong to the "
            "images, then try more images or a lower --lr."
        ]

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

    def activate(self, logits: Any) -> Any:
        scaled = logits / self.card.temperature
        return (
            np.exp(log_softmax(scaled))
            if isinstance(scaled, np.ndarray)
            else jax.nn.softmax(scaled)
        )

    def answers(self, logits: np.ndarray, top: int = 1) -> list[Answer]:
        ranked = (self._top(row, top) for row in self.activate(logits))
        return [{**likeliest[0], "top": likeliest} for likeliest in ranked]

    def truth(self, answer: Answer, label: Any) -> dict[str, Any]:
        if label < 0:
            return {"truth": None, "correct": None}
        true = self.card.classes[label]
        return {"truth": true.name, "correct": true.id == answer["id"]}

    def describe(self, answer: Answer) -> str:
        return f"{answer['label']} {answer['confidence']:.0%}"

    def folders(self, answer: Answer) -> list[str]:
        return [answer["label"]]

    def report(self, result: EvalResult, train_labels: np.ndarray) -> dict[str, Any]:
        classes, scored = len(self.card.classes), result.scored
        pairs = result.labels[scored].astype(np.int64) * classes + result.predicted[scored]
        cells, counts = np.unique(pairs, return_counts=True)
        return {
            "confusion": np.stack([cells // classes, cells % classes, counts], -1).tolist(),
            "trained_on": np.bincount(train_labels, minlength=classes).tolist(),
        }

    def caption(self, result: EvalResult, row: int) -> dict[str, Any]:
        return {
            "label": int(result.labels[row]),
            "predicted": int(result.predicted[row]),
            "confidence": float(result.confidence[row]),
        }

    def heat_directions(self, result: EvalResult, rows: np.ndarray) -> np.ndarray:
        # Raising all logits alike changes no answer, so a class is measured against the others.
        predicted = self.targets(result.predicted[rows])
        return predicted - predicted.mean(-1, keepdims=True)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):  # Callers check the loss for NaN.
        shifted = logits - logits.max(-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def best_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """The divisor of the logits under which confidences best match how often they are right."""
    logits = logits.astype(np.float64)
    # Platt's softened targets: n right answers out of n do not justify certainty.
    doubt = 1 / (len(labels) + 2)
    true = logits[np.arange(len(labels)), labels]
    wanted = ((1 - doubt) * true + doubt * (logits.sum(-1) - true) / (logits.shape[1] - 1)).sum()
    return bisect_temperature(lambda t: (np.exp(log_softmax(logits / t)) * logits).sum() > wanted)
