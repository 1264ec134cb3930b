"""Labelling with few labels: compact features, a head that refits at once, and what to ask next."""

import numpy as np

from onchip.data.duplicates import unit_vectors
from onchip.features.choice import LEAST_VARIANCE
from onchip.features.parts import Parts

LAST, EARLY = 160, 128
"""How many components are kept of the last block's features, and of the earlier blocks'."""
PENALTIES = np.array([0.01, 0.03, 0.1, 0.3, 1.0])
"""For the sum of squared errors, on features of length 1."""
PRIOR_WEIGHTS = (1.0, 0.5, 0.0)
LEAST_TO_TUNE = 10
MAX_LEFT_OUT = 2000
"""The penalty is chosen on this many of the labelled images, the first."""
EARLY_SHARES = (0.15, 0.5, 0.85)
"""Of the variance, for the earlier blocks. The first suits photos, and the others textures."""
KERNEL_WIDTH = 0.3
"""The cosine distance at which one image covers another by 1 / e."""
BIAS = np.float32(0.3)
"""The constant input. It is small, so that a class's number of labels counts for little."""


class Projection:
    """Scales a network's features, and keeps their principal components.

    Args:
        sample: (images, features).
        parts: Of the features, if they are a ViT's.
    """

    def __init__(self, sample: np.ndarray, parts: Parts | None) -> None:
        self._mean, variances = sample.mean(0), sample.var(0) + 1e-12
        scale, is_early = np.ones_like(variances), np.zeros(len(variances), bool)
        for position, part in enumerate(parts.each) if parts else ():
            assert parts
            own = variances[columns := parts.columns([position])]
            weights = 1 / (own + LEAST_VARIANCE * own.mean())
            scale[columns] = np.sqrt(weights / (weights @ own))
            is_early[columns] = part.block < parts.each[0].block
        self._axes = [
            (scale * used)[:, None] * _principal_axes((sample - self._mean) * scale * used, count)
            for used, count in (
                (~is_early, LAST),
                (is_early if is_early.any() else ~is_early, EARLY),
            )
        ]

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """(images, `LAST` + `EARLY`) points, in which both parts have the length 1."""
        return np.hstack([unit_vectors((features - self._mean) @ axes) for axes in self._axes])


def _principal_axes(centred: np.ndarray, count: int) -> np.ndarray:
    """(features, count), with zeros for those that the images are too few to give."""
    values, mixes = np.linalg.eigh(centred @ centred.T)
    kept = np.flatnonzero(values > 1e-5 * values[-1].clip(0))[-count:]
    axes = centred.T @ (mixes[:, kept] / np.sqrt(values[kept]))
    return np.pad(axes, ((0, 0), (0, count - len(kept))))


def weights_for(early_share: float = EARLY_SHARES[0]) -> np.ndarray:
    """What points are multiplied by to get the length 1, with this share of earlier blocks."""
    return np.sqrt(np.repeat([1 - early_share, early_share], [LAST, EARLY])).astype(np.float32)


class QuickHead:
    """Ridge regression, which gives each labelled image's left-out answer in closed form.

    Args:
        points: (labelled images, dimensions), from a `Projection`.
        targets: (labelled images, classes) of 0 and 1.
        prior: Like `targets`: probabilities that are known without labels, as from the names of
            the classes. The head learns what they miss, and drops them once they no longer help.

    Attributes:
        early_share: Of `EARLY_SHARES`, the one that did best, as `prior_weight` is of its own.
        left_out: The scores of the first `MAX_LEFT_OUT` images, each from a fit without it.
    """

    def __init__(
        self, points: np.ndarray, targets: np.ndarray, prior: np.ndarray | None = None
    ) -> None:
        inputs, weights = _with_constant(points), (0.0,) if prior is None else PRIOR_WEIGHTS
        prior = 0 * targets if prior is None else prior
        square, products = inputs.T @ inputs, (inputs.T @ targets, inputs.T @ prior)
        inputs, targets, prior = (values[:MAX_LEFT_OUT] for values in (inputs, targets, prior))
        tune, least = len(points) >= LEAST_TO_TUNE, np.inf
        for share in EARLY_SHARES[: None if tune else 1]:
            scale = np.append(weights_for(share), np.float32(1))
            values, axes = np.linalg.eigh(square * scale * scale[:, None])
            axes *= scale[:, None]
            rotated, (wanted, known) = inputs @ axes, (axes.T @ product for product in products)
            squares = rotated**2
            for penalty in PENALTIES if tune else PENALTIES[2:3]:
                inverse = 1 / (values.clip(0) + np.float32(penalty))
                leverage = (squares @ inverse).clip(0, 0.9999)[:, None]
                for weight in weights[: None if tune else 1]:
                    kernel = inverse[:, None] * (wanted - weight * known)
                    errors = (targets - weight * prior - rotated @ kernel) / (1 - leverage)
                    if (error := float((errors**2).sum())) < least:
                        least, self._kernel, self.prior_weight = error, axes @ kernel, weight
                        self.early_share, self.left_out = share, targets - errors

    def scores(self, points: np.ndarray, prior: np.ndarray | None = None) -> np.ndarray:
        """(images, classes) for these `points` and their `prior`: about 1 if a class applies."""
        scores = points @ self._kernel[:-1] + BIAS * self._kernel[-1]
        return scores if prior is None else scores + self.prior_weight * prior


def _with_constant(points: np.ndarray) -> np.ndarray:
    return np.column_stack([points, np.full(len(points), BIAS)])


def margins(scores: np.ndarray, exclusive: bool) -> np.ndarray:
    """From 0 to 1: how far each row of `scores` is from another answer."""
    if not exclusive:
        return 2 * np.abs(scores - 0.5).min(1, initial=0.5)
    second, first = np.partition(np.pad(scores, ((0, 0), (2, 0))), -2, axis=1)[:, -2:].T
    return (first - second).clip(0, 1)


def coverage(points: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    """The cosine of each of `points` with the nearest of the `labelled` points, or -1."""
    return (points @ labelled.T).max(1, initial=-1)


def most_useful(
    points: np.ndarray, nearest: np.ndarray, doubt: np.ndarray, count: int
) -> list[int]:
    """Choose images to label, by uncertainty herding (Bae, Oliveira and Sutherland, 2025).

    Each in turn most raises the coverage of all the images, weighted by their doubt.

    Args:
        points: The unlabelled images, of length 1.
        nearest: From `coverage`.
        doubt: From 0 to 1, for each of them.
        count: How many to choose.

    Returns:
        Their positions, the most useful first.
    """
    kernel = np.exp((points @ points.T - 1) / np.float32(KERNEL_WIDTH))
    covered = np.exp((nearest - 1) / np.float32(KERNEL_WIDTH))
    doubt, chosen = doubt.astype(np.float32) ** 3 + np.float32(1e-3), list[int]()
    gains = np.maximum(kernel - covered, 0) @ doubt
    while len(chosen) < min(count, len(points)):
        # Gains only fall, so only the leading one needs to be brought up to date.
        best = int(gains.argmax())
        gains[best] = np.maximum(kernel[best] - covered, 0) @ doubt
        if gains[best] >= gains.max():
            chosen.append(best)
            covered, gains[best] = np.maximum(covered, kernel[best]), -1
    return chosen


def similar_groups(points: np.ndarray, count: int) -> list[np.ndarray]:
    """Up to `count` groups by k-means, the largest first, each from its centre outwards."""
    if not len(points):
        return []
    even = np.ones(len(points), np.float32)
    centres = points[most_useful(points, -even, even, count)]
    for _ in range(8):
        members = (points @ centres.T).argmax(1)[:, None] == np.arange(len(centres))
        centres = unit_vectors(members.T.astype(np.float32) @ points)
    cosines = points @ centres.T
    groups = (np.flatnonzero(cosines.argmax(1) == number) for number in range(len(centres)))
    ordered = [rows[np.argsort(-cosines[rows, n], kind="stable")] for n, rows in enumerate(groups)]
    return sorted(filter(len, ordered), key=len, reverse=True)
