"""Tells images that are unlike any that a model trained on, by their features.

The measure is the cosine distance to the nearest training image. Confidence does not work for
this: a classifier is often sure of an image that belongs to none of its classes.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onchip.runs.model import Reference

MAX_BYTES = 1_900_000
PASS_SHARE = 0.95
"""Of images like the held-out ones, this share is expected not to be called unknown."""
_ROWS_AT_ONCE = 1024


def capacity(features: int) -> int:
    """How many training images a reference can hold, for this many features an image."""
    return max(1, MAX_BYTES // features)


def build_reference(train: np.ndarray, held_out: np.ndarray) -> Reference:
    """Store training features, and set the threshold.

    Args:
        train: The features of at most `capacity` training images.
        held_out: The features of images that the model did not train on.

    Returns:
        The reference.
    """
    scale = 127 / np.maximum(np.abs(train).max(-1, keepdims=True), 1e-30)
    rows = np.round(train * scale).astype(np.int8)
    found = np.sort(Detector(Reference(rows, 0.0)).distances(held_out))
    # The conformal rank: with it the expected share holds for new images, however few these are.
    rank = min(len(found), math.ceil(PASS_SHARE * (len(found) + 1)))
    return Reference(rows, float(found[rank - 1]) + 1e-4)


class Detector:
    """Measures features on the host. It converts the reference once, so keep it between calls."""

    def __init__(self, reference: Reference) -> None:
        self._reference, self._rows = reference, _unit(reference.features.astype(np.float32), np)

    def distances(self, features: np.ndarray) -> np.ndarray:
        """For each row of `features`, the cosine distance to the nearest training image."""
        unit = _unit(features.astype(np.float32), np)
        parts = np.array_split(unit, max(1, len(unit) // _ROWS_AT_ONCE))
        return 1 - np.concatenate([(part @ self._rows.T).max(-1) for part in parts])

    def flags(self, features: np.ndarray) -> list[bool]:
        """For each row of `features`, whether the image is unknown."""
        return (self.distances(features) > self._reference.threshold).tolist()


def distances(reference: Reference, features: jax.Array) -> jax.Array:
    """`Detector.distances` in JAX, for a compiled program or an export."""
    rows = _unit(reference.features.astype(np.float32), np)
    return 1 - (_unit(features.astype(np.float32), jnp) @ rows.T).max(-1)


def _unit(rows: Any, xp: Any) -> Any:
    return rows / xp.sqrt((rows * rows).sum(-1, keepdims=True) + 1e-20)
