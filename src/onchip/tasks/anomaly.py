"""Telling anomalies from good images, after learning only from good ones."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from onchip.data.anomalies import Masks
from onchip.runs.model import ModelCard
from onchip.runs.scores import Z_95, Interval, wilson_interval
from onchip.runtime import heatmaps, notes
from onchip.runtime.preprocess import Preprocess
from onchip.tasks.base import EvalResult, Outputs, join
from onchip.tasks.single_label import SingleLabel

LEVELS = 4096


class Anomaly(SingleLabel):
    """Scored by AUROC if there are both kinds of image, and otherwise by the share flagged."""

    whole_image = True

    def evaluate(self, batches: Iterable[Outputs]) -> EvalResult:
        logits, labels, valid = join(batches)
        result = super().evaluate([Outputs(np.arange(len(labels)), labels, logits, valid)])
        gaps = logits[:, 1] - logits[:, 0]
        good, bad = (gaps[result.scored & (labels == label)] for label in (0, 1))
        metrics = {}
        if len(good) and len(bad):
            values = np.unique(gaps, return_inverse=True)[0]
            counts = (
                np.bincount(values.searchsorted(x), minlength=len(values)) for x in (good, bad)
            )
            metrics["auroc"] = auroc(*counts)
        for name, own in (("false_alarms", good), ("found", bad)):
            metrics |= {name: float((own > 0).mean())} if len(own) else {}
        return dataclasses.replace(result, metrics=metrics | result.metrics)

    def calibrate(self, batches: Iterable[Outputs]) -> ModelCard:
        return self.card

    def interval(self, result: EvalResult) -> Interval:
        good, bad = self.space.counts(result.labels[result.scored]).tolist()
        if good and bad:
            return auroc_interval(result.metrics["auroc"], good, bad)
        return wilson_interval(result.metrics["false_alarms" if good else "accuracy"], good + bad)

    def image_scores(self, result: EvalResult) -> None:  # type: ignore[override]
        return None

    def compare_with_guessing(self, result: EvalResult, has_learning_rate: bool) -> None:
        if "auroc" in result.metrics and self.interval(result)["low"] <= 0.5:
            notes.warn(
                f"An AUROC of {result.metrics['auroc']:.2f} on {result.count:,} images is not "
                "clearly better than chance level, which is 0.5. If the defects are small, crop "
                "the images to the part, or raise --image-size."
            )

    def rare_classes(self, result: EvalResult) -> list[str]:
        return super().rare_classes(result) if "auroc" in result.metrics else []


def auroc(good: np.ndarray, bad: np.ndarray) -> float:
    """The area under the ROC curve, from how many `good` and `bad` have each score, ascending."""
    good, bad = good / good.sum(), bad / bad.sum()
    return min(1.0, float(bad @ (np.cumsum(good) - good / 2)))


def auroc_interval(area: float, good: int, bad: int) -> Interval:
    """Newcombe's score interval (2006), which keeps a width at an `area` of 1."""
    true = np.linspace(0, 1, 10_001)
    others = ((good + bad) / 2 - 1) * ((1 - true) / (2 - true) + true / (1 + true))
    variance = true * (1 - true) * (1 + others) / (good * bad)
    inside = [area, *true[(true - area) ** 2 <= Z_95**2 * variance].tolist()]
    return {"low": min(inside), "high": max(inside)}


class PixelScores:
    """Counts the heat of pixels inside and outside the masks, in a fixed amount of memory.

    Args:
        masks: Those of the data, if it has any.
        preprocess: The model's. Pixels are compared at the size of its input.
    """

    def __init__(self, masks: Masks | None, preprocess: Preprocess) -> None:
        self._masks, self._preprocess = masks, preprocess
        self._counts = np.zeros((2, LEVELS), np.int64)

    def add(self, path: str, label: int, grid: np.ndarray) -> None:
        """Count the image at `path` with its heat map `grid`. An anomaly needs a mask for that."""
        if not self._masks or label < 0:
            return
        size = self._preprocess.shape[:2]
        mask = self._masks.of(path, self._preprocess) if label else np.zeros(size, bool)
        if mask is not None:
            heat = heatmaps.enlarged(heatmaps.smoothed(grid), (size[1], size[0])).clip(0)
            levels = (heat / (1 + heat) * (LEVELS - 1)).astype(int) + LEVELS * mask
            self._counts += np.bincount(levels.ravel(), minlength=2 * LEVELS).reshape(2, -1)

    def metrics(self) -> dict[str, float]:
        """`pixel_auroc`, if any mask marked a pixel."""
        return {"pixel_auroc": auroc(*self._counts)} if self._counts.any(1).all() else {}
