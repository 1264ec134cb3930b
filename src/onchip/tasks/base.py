"""The interface of a task, and the values that pass through it."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from onchip.core.augmentation import Augmentation
from onchip.runs.model import ModelCard
from onchip.runs.scores import METRIC_NAMES, Interval, format_score
from onchip.runtime import notes

if TYPE_CHECKING:  # Scoring an ONNX file must not import it.
    import jax

ENOUGH_IMAGES = 10
"""With fewer scored images, a class's recall is uncertain by more than 25 points either way."""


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
    """Shaped like `labels`."""
    confidence: np.ndarray
    """Shaped like `labels`: the probability of the predicted class, or of each label. For a
    number it is 1."""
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


class Suspects(NamedTuple):
    """Labels that are probably wrong."""

    rows: np.ndarray
    suggested: np.ndarray
    """A label for each of `rows`."""
    scores: np.ndarray
    """From 0 to 1. They order the list, and are not the chance that a label is wrong."""


class Task(abc.ABC):
    """The loss, the metrics, the calibration and the report's figures.

    The card's `LabelSpace`, which is `space`, describes the labels and gives the answers.
    """

    metric: ClassVar[str]
    """The key in `EvalResult.metrics` of the main score."""
    step_metric: ClassVar[str]
    """The name of the mean of `step_scores`, which is logged during training."""
    best_score: ClassVar[float] = 1.0
    """The main score of a perfect model."""
    guess: ClassVar[str]
    """How `baseline` is reached, as the subject of a sentence."""
    int8_metric: ClassVar[tuple[str, str]]
    """The key and the name of the metric whose loss --int8 limits. Its best value is 1."""
    whole_image: ClassVar[bool] = False
    """Whether a crop could remove what the label is about."""
    always_calibrate: ClassVar[bool] = False
    """Whether answers depend on `calibrate`, so that it runs whatever the recipe says."""
    squared_scale: ClassVar[float] = 0.0
    """What a least-squares fit multiplies `targets` by to give logits. 0 if it cannot give any."""
    tune_l2: ClassVar[bool] = False
    """Whether a classifier on features needs its penalty chosen from the data."""

    def __init__(self, card: ModelCard) -> None:
        self.card, self.space = card, card.label_space

    # Before training

    @staticmethod
    def adapt(augment: Augmentation) -> Augmentation:
        """A built-in recipe's augmentation, without the changes that could falsify a label."""
        return augment

    def fit_card(self, labels: np.ndarray) -> ModelCard:
        """The card, with whatever it takes from the training labels."""
        return dataclasses.replace(self.card, **self.space.scale_of(labels))

    def balance(self, labels: np.ndarray) -> np.ndarray | None:
        """From all training labels, a weight for each class that makes the classes count alike."""
        return None

    @abc.abstractmethod
    def targets(self, labels: np.ndarray) -> np.ndarray:
        """Labels as (images, outputs): what `space.activate` would give for a perfect model."""

    def for_device(self, values: np.ndarray) -> np.ndarray:
        """Labels or `targets` as the training step takes them, in at most 32 bits."""
        return values

    # On the device, inside the training step. Labels and targets are as `for_device` gives them.

    @abc.abstractmethod
    def losses(self, logits: jax.Array, labels: jax.Array, smoothing: float) -> jax.Array:
        """The training loss of each example."""

    @abc.abstractmethod
    def soft_losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        """The loss of each example against any targets, such as a teacher's answers."""

    def labels_for_loss(self, labels: jax.Array) -> jax.Array:
        """The labels as a user's `loss=` function gets them: on the scale of the outputs."""
        return labels

    @abc.abstractmethod
    def step_scores(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        """A cheap score for each example."""

    # Scoring

    @abc.abstractmethod
    def evaluate(self, batches: Iterable[Outputs]) -> EvalResult:
        """Turn logits into answers, and score them."""

    def rank(self, score: float, loss: float) -> tuple[float, ...]:
        """A sort key from the main score and the loss. The best epoch has the largest."""
        return score, -loss

    def calibrate(self, batches: Iterable[Outputs]) -> ModelCard:
        """The card, with its confidences and thresholds fitted to these validation outputs."""
        return self.card

    @abc.abstractmethod
    def interval(self, result: EvalResult) -> Interval:
        """The 95% confidence interval of the main score."""

    @abc.abstractmethod
    def image_scores(self, result: EvalResult) -> np.ndarray | None:
        """A value for each image whose mean is the main score, if there is such a value."""

    @abc.abstractmethod
    def baseline(self, result: EvalResult) -> float:
        """The main score that these images allow without looking at them."""

    def beats_chance(self, result: EvalResult) -> bool:
        """Whether a sharper test than the interval shows that the answers depend on the images."""
        return False

    def compare_with_guessing(self, result: EvalResult, has_learning_rate: bool) -> None:
        """Warn if a run's `result` shows that it learnt little, or note that it cannot tell."""
        score, baseline = result.metrics[self.metric], self.baseline(result)
        if self.best_score in (score, baseline) or self.beats_chance(result):
            return
        interval = self.interval(result)
        # Each as a share of the way from guessing to a perfect model.
        least, gain, most = sorted(
            (value - baseline) / (self.best_score - baseline)
            for value in (interval["low"], score, interval["high"])
        )
        if least > 0:
            return
        ours, theirs = (format_score(self.metric, value, interval) for value in (score, baseline))
        ours = f"An {METRIC_NAMES[self.metric]} of {ours}"
        if gain > 0 and most > 0.5:
            notes.note(
                f"{ours} may or may not be better than {self.guess}, which gives {theirs}: "
                f"{result.count:,} scored images are too few to tell."
            )
            return
        notes.warn(
            f"{ours} on {result.count:,} images is {'not clearly' if gain > 0 else 'no'} better "
            f"than chance level: {self.guess} gives {theirs}. Check that the labels belong to "
            f"the images, then try more images{' or a lower --lr' * has_learning_rate}."
        )

    def rare_classes(self, result: EvalResult) -> list[str]:
        """The classes with too few scored images to judge, each with its count."""
        counts = self.space.counts(result.labels[result.scored]).tolist()
        pairs = sorted(zip(counts, self.space.names, strict=True))
        return [f"{name} ({count})" for count, name in pairs if count < ENOUGH_IMAGES]

    def details(self, result: EvalResult) -> dict[str, Any]:
        """What `eval` reports beside the metrics."""
        return {}

    # Wrong labels, by cross-validation. `fold` has each image's fold, from 0.

    @abc.abstractmethod
    def suspects(
        self, activated: np.ndarray, labels: np.ndarray, fold: np.ndarray
    ) -> tuple[Suspects, np.ndarray]:
        """The labels that out-of-fold answers dispute, and a mask of those not to train on."""

    def checkable(self, labels: np.ndarray, fold: np.ndarray) -> np.ndarray:
        """Which of `labels` cross-validation can judge."""
        return np.ones(len(labels), bool)

    # The report

    @abc.abstractmethod
    def report(self, result: EvalResult, train_labels: np.ndarray) -> dict[str, Any]:
        """The tables and points of `report.json`."""

    @abc.abstractmethod
    def caption(self, result: EvalResult, row: int) -> dict[str, Any]:
        """`label`, `predicted` and `confidence` of one of the report's images."""

    def mistakes(self, result: EvalResult) -> np.ndarray:
        """The rows that were answered wrongly, the worst first."""
        differs = (result.labels != result.predicted).reshape(len(result.labels), -1).any(-1)
        rows = np.flatnonzero(result.scored & differs)
        return rows[np.argsort(-result.losses[rows], kind="stable")]

    def certainties(self, result: EvalResult) -> np.ndarray | None:
        """`space.certainty` of each answer, or None if answers are not right or wrong."""
        return None

    @abc.abstractmethod
    def heat_directions(self, result: EvalResult, rows: np.ndarray) -> np.ndarray:
        """(rows, outputs): the weighted sum of logits that a mistake's heat map explains."""


def join(batches: Iterable[Outputs]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The values, labels and validity of all batches."""
    columns = zip(*((b.values, b.labels, b.valid) for b in batches), strict=True)
    values, labels, valid = map(np.concatenate, columns)
    return values, labels, valid


def bisect_temperature(too_confident: Callable[[float], bool]) -> float:
    """The temperature of least loss, by the sign of its slope. The loss has one minimum."""
    low, high = 0.05, 20.0
    for _ in range(20):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if too_confident(middle) else (low, middle)
    return math.sqrt(low * high)


def class_scores(right: int, actual: int, predicted: int) -> dict[str, Any]:
    """Count, precision, recall and F1 of one class. A figure whose divisor is zero is None."""
    return {
        "count": actual,
        "precision": right / predicted if predicted else None,
        "recall": right / actual if actual else None,
        "f1": 2 * right / (actual + predicted) if actual + predicted else None,
    }
