"""Tells whether images differ, as a group, from those that a model was trained on.

Each measure is compared with the training images' by a rank test. A difference counts only if it is
both unlikely by chance and large, since among many images even a slight one is significant.
"""

import collections
import math
import random
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

LEAST_IMAGES, KEPT_IMAGES = 20, 2000
FALSE_ALARMS = 0.01
"""The chance that any test finds a difference among independent images of the same kind."""
LEAST_SHIFT = 0.2
"""How far from a half the chance must be that a new image's measure exceeds a training image's."""
LEAST_SHARE_CHANGE = 0.2
WORDS = {
    "brightness": ("darker", "brighter"),
    "contrast": ("lower in contrast", "higher in contrast"),
    "sharpness": ("blurrier", "sharper or noisier"),
    "saturation": ("less colourful", "more colourful"),
    "distance": (None, "unfamiliar in content"),
    "value": ("lower in predicted value", "higher in predicted value"),
}
LOOKS = ("brightness", "contrast", "sharpness", "saturation")


class Baseline(TypedDict):
    """What a model stores of its training images."""

    measures: dict[str, list[float]]
    """Samples, by the keys of `WORDS`."""
    answers: int
    labels: dict[str, int]
    """How many of that many answers had each label."""


class Drift(TypedDict):
    detected: bool | None
    """None if the images are too few to tell, or the model stores no baseline."""
    count: int
    """How many images were compared."""
    differences: list[str]
    """Such as "darker"."""


def looks(pixels: np.ndarray) -> dict[str, float]:
    """The `LOOKS` of a model's uint8 input. Only the first changes with the exposure."""
    planes = np.ascontiguousarray(pixels.transpose(2, 0, 1))
    grey = planes.mean(0, dtype=np.float32)
    mean, spread = float(grey.mean()), float(grey.std())
    edges = sum(float(np.abs(np.diff(grey, axis=axis)).sum()) for axis in (0, 1)) / grey.size
    colour = float((planes.max(0) - planes.min(0)).mean(dtype=np.float32))
    values = mean, spread / (mean + 1e-3), edges / (spread + 1e-3), colour / (mean + 1e-3)
    return dict(zip(LOOKS, values, strict=True))


def labels_of(answer: Mapping[str, Any]) -> list[str]:
    """The names of the classes in an `answer` of any task."""
    return [answer["label"]] if "label" in answer else answer.get("labels", [])


class Monitor:
    """Collects a bounded number of images, and compares them with the training images.

    Args:
        baseline: The model's, if it has one.
        recent: Keep only this many of the latest images, instead of a sample of all.
    """

    def __init__(self, baseline: Baseline | None, recent: int | None = None) -> None:
        self._baseline, self._seen, self._random = baseline, 0, random.Random(0)
        self._kept: collections.deque[tuple[dict[str, Any], list[str]]]
        self._kept = collections.deque(maxlen=recent)

    def add(self, pixels: np.ndarray, prediction: Mapping[str, Any]) -> None:
        """Count an image, given as the model's input, with its `prediction`."""
        self._seen += 1
        full = len(self._kept) == KEPT_IMAGES
        place = self._random.randrange(self._seen) if full else 0
        if not self._baseline or place >= KEPT_IMAGES:
            return
        measures = looks(pixels) | {key: prediction.get(key) for key in ("distance", "value")}
        if full:
            del self._kept[place]
        self._kept.append((measures, labels_of(prediction)))

    def report(self) -> Drift:
        """Whether and how the images so far differ."""
        kept, baseline = self._kept.copy(), self._baseline
        if not baseline or len(kept) < LEAST_IMAGES:
            return {"detected": None, "count": len(kept), "differences": []}
        found, chance = [], FALSE_ALARMS / (len(baseline["measures"]) + 2)
        for key, before in baseline["measures"].items():
            now = [measures[key] for measures, _ in kept if measures[key] is not None]
            if now and before and (side := _shifted(before, now, chance)):
                found.append(WORDS[key][side > 0])
            elif key == "distance" and now and before and _some_far(before, now, chance):
                found.append("partly unfamiliar in content")
        counts = collections.Counter(name for _, names in kept for name in set(names))
        found.append(_other_shares(baseline, counts, len(kept), chance))
        differences = [words for words in found if words]
        return {"detected": bool(differences), "count": len(kept), "differences": differences}


def describe(drift: Drift) -> str:
    """A sentence on a `drift` that was detected."""
    return (
        f"These images differ from the training images: {'; '.join(drift['differences'])}. "
        "The model may do worse on them than its score says."
    )


def _shifted(before: Sequence[float], now: Sequence[float], chance: float) -> int:
    """-1 or 1 if `now` is lower or higher by the Mann-Whitney test, and otherwise 0."""
    ordered, m, n = np.sort(before), len(before), len(now)
    values = np.array([rounded(value) for value in now])
    ranks = np.searchsorted(ordered, values) + np.searchsorted(ordered, values, side="right")
    shift = ranks.mean() / (2 * m) - 0.5
    error = math.sqrt((m + n + 1) / (12 * m * n))
    return int(np.sign(shift)) if abs(shift) > max(LEAST_SHIFT, _z(chance) * error) else 0


def _some_far(before: Sequence[float], now: Sequence[float], chance: float) -> bool:
    """Whether many more of `now` than a twentieth lie beyond all but a twentieth of `before`."""
    share = float(np.mean(np.array(now) > np.quantile(before, 0.95)))
    return share > 0.05 and _change(0.05, len(before), share, len(now)) > _z(chance)


def rounded(value: float) -> float:
    """`value` to the digits that a baseline stores."""
    return float(f"{value:.12g}" if abs(value) > 1000 else f"{value:.5g}")


def _other_shares(
    baseline: Baseline, counts: Mapping[str, int], images: int, chance: float
) -> str | None:
    """Names the class whose share changed most, if any did."""
    total, changes = baseline["answers"], []
    for name, stored in baseline["labels"].items():
        before, now = stored / total, counts.get(name, 0) / images
        if (score := _change(before, total, now, images)) > _z(chance / len(baseline["labels"])):
            changes.append((score, f"other class shares ({name} {now:.0%}, from {before:.0%})"))
    return max(changes)[1] if changes else None


def _change(before: float, total: int, now: float, images: int) -> float:
    """The standard errors between two shares of so many images, or 0 if they differ little."""
    # The arcsine gives all shares the same variance.
    old, new = (
        math.asin(math.sqrt((share * n + 3 / 8) / (n + 3 / 4)))
        for share, n in ((before, total), (now, images))
    )
    is_large = abs(now - before) > LEAST_SHARE_CHANGE
    return is_large * 2 * abs(new - old) / math.sqrt(1 / total + 1 / images)


def _z(chance: float) -> float:
    return statistics.NormalDist().inv_cdf(1 - chance / 2)
