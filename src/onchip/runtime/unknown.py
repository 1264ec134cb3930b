"""Tells images that are unlike any that a model trained on, by their features.

The measure is the cosine distance to the nearest training image. Confidence does not work for
this: a classifier is often sure of an image that belongs to none of its classes.

A student's features crowd together, so that most images have a near neighbour. Its measure is the
share of an image's features that lies outside the principal axes of the training images'.
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

MAX_BYTES = 1_900_000
PASS_SHARE = 0.95
"""Of images like the held-out ones, this share is expected not to be called unknown."""
MAX_AXES = 256


@dataclasses.dataclass(frozen=True)
class Reference:
    """Features of training images, against which an image is measured."""

    features: np.ndarray
    """int8 (images, features). Only each row's direction matters. They may be fewer than a
    model's features, and are then its first ones."""
    threshold: float
    """An image is unknown if its distance is above this."""
    axes: bool = False
    """The rows are orthogonal axes, and not images."""

    def distances(self, features: Any) -> Any:
        """For each row of float32 `features`, its distance from the training images, from 0 to 2.

        It takes a NumPy array or a traced one, so that devices and exports run this code too.
        """
        cosines = _unit(features[:, : self._rows.shape[1]]) @ self._rows.T
        return 1 - ((cosines * cosines).sum(-1) if self.axes else cosines.max(-1))

    def distances_apart(self, features: np.ndarray, related: np.ndarray) -> np.ndarray:
        """Like `distances`, without the pairs of (image, stored image) that are `related`."""
        cosines = _unit(features[:, : self._rows.shape[1]].astype(np.float32)) @ self._rows.T
        return 1 - np.where(related, -1, cosines).max(-1)

    @functools.cached_property
    def _rows(self) -> np.ndarray:
        return _unit(self.features.astype(np.float32))


def capacity(features: int) -> int:
    """How many training images a reference can hold, for this many `features` an image."""
    return max(1, MAX_BYTES // features)


def build_reference(
    train: np.ndarray, held_out: np.ndarray, related: np.ndarray | None = None
) -> Reference:
    """Store training features, and set the threshold.

    Args:
        train: The features of at most `capacity` training images.
        held_out: The features of images that the model did not train on, unless there is `related`.
        related: (held out, train): the pairs not to compare, such as an image and itself.

    Returns:
        The reference.
    """
    rows = _as_int8(train)
    found = Reference(rows, 0.0).distances_apart(
        held_out, np.array(False) if related is None else related
    )
    return Reference(rows, _threshold(found))


def build_axes(train: np.ndarray, held_out: np.ndarray) -> Reference:
    """Like `build_reference`, but stores the principal axes of `train`."""
    count = max(1, min(MAX_AXES, min(train.shape) // 4))
    units = _unit(train.astype(np.float32))
    rows = _as_int8(np.linalg.eigh(units.T @ units)[1][:, -count:].T)
    found = Reference(rows, 0.0, axes=True).distances(held_out.astype(np.float32))
    return Reference(rows, _threshold(found), axes=True)


def _as_int8(rows: np.ndarray) -> np.ndarray:
    scale = 127 / np.maximum(np.abs(rows).max(-1, keepdims=True), 1e-30)
    return np.round(rows * scale).astype(np.int8, order="C")


def _threshold(distances: np.ndarray) -> float:
    """By the conformal rank, with which the expected share holds however few the images are."""
    rank = min(len(distances), math.ceil(PASS_SHARE * (len(distances) + 1)))
    return float(np.sort(distances)[rank - 1]) + 1e-4


def _unit(rows: Any) -> Any:
    return rows / rows.__array_namespace__().sqrt((rows * rows).sum(-1, keepdims=True) + 1e-20)
