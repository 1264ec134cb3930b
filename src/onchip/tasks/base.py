"""The interface of a task, and the values that pass through it."""

import abc
import dataclasses
from collections.abc import Iterable
from typing import Any, ClassVar

import jax
import numpy as np

from onchip.runs.model import ModelCard


@dataclasses.dataclass(frozen=True)
class Outputs:
    """A network's outputs for one batch of a data set, on the host and without padding."""

    rows: np.ndarray
    labels: np.ndarray
    values: np.ndarray
    """Logits, or features."""
    valid: np.ndarray
    """False for a file that turned out to be unreadable."""


@dataclasses.dataclass(frozen=True)
class EvalResult:
    """A model's answer for each image of a data set, and its scores over the set."""

    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    losses: np.ndarray
    valid: np.ndarray
    """Which images could be read."""
    scored: np.ndarray
    """Which images could be read and have a label. Only these count in the scores."""
    metrics: dict[str, float]

    @property
    def count(self) -> int:
        return int(self.scored.sum())

    @property
    def loss(self) -> float:
        return float(self.losses[self.scored].sum(dtype=np.float64)) / max(1, self.count)


class Task(abc.ABC):
    """The loss, the metrics, the choice of the best epoch, and how outputs become answers."""

    metric: ClassVar[str]
    """The key in `EvalResult.metrics` of the main score."""
    step_metric: ClassVar[str]
    """The name of the mean of `step_scores`, which is logged during training."""

    def __init__(self, card: ModelCard) -> None:
        self.card = card

    # On the device, inside the training step:

    @abc.abstractmethod
    def losses(self, logits: jax.Array, labels: jax.Array, smoothing: float) -> jax.Array:
        """The training loss of each example."""

    @abc.abstractmethod
    def step_scores(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        """A cheap score for each example."""

    @abc.abstractmethod
    def example_weights(self, balance: jax.Array, labels: jax.Array) -> jax.Array:
        """The weight of each example in the loss, given what `balance` returned."""

    # On the host:

    @abc.abstractmethod
    def balance(self, labels: np.ndarray) -> np.ndarray:
        """From all training labels, the weights that make rare and common labels count alike."""

    @abc.abstractmethod
    def evaluate(self, batches: Iterable[Outputs]) -> EvalResult:
        """Turn logits into answers, and score them."""

    @abc.abstractmethod
    def rank(self, score: float, loss: float) -> tuple[float, ...]:
        """A sort key from the main score and the loss. The best epoch has the largest."""

    @abc.abstractmethod
    def calibrate(self, batches: Iterable[Outputs]) -> ModelCard:
        """The model's card, with its confidences fitted to these validation outputs."""

    @abc.abstractmethod
    def warnings(self, result: EvalResult) -> list[str]:
        """What the user should be told about a run's final result."""

    @abc.abstractmethod
    def details(self, result: EvalResult) -> dict[str, Any]:
        """What `eval` reports beside the metrics."""

    @abc.abstractmethod
    def prediction(self, result: EvalResult, row: int) -> dict[str, Any]:
        """What `predict` reports for one image."""
