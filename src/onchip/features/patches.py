"""Builds a memory of good images' patches, and scores each image without its own."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from onchip.data.store import Store
from onchip.features.embed import Embedder
from onchip.models.architectures import patch_memory, vit
from onchip.runs.model import Model, Weights
from onchip.runtime.errors import InputError

MAX_IMAGES = 256
"""Whose patches may be stored. Further good images only help to set the threshold."""
MAX_PATCHES, LENGTH = 12_288, 256
"""12.6 MB in float32. They also bound the time for a frame."""
AXES_SAMPLE, CHOOSING_LENGTH = 16_384, 48
OUTLIER_SPREADS, MAX_OUTLIER_SHARE = 3.5, 0.1
FAR = 1e6
FALSE_ALARMS = 0.05
"""The share of new good images that is flagged, unless the user says otherwise."""

_project, _nearest = jax.jit(patch_memory.project), jax.jit(patch_memory.nearest)


class Patches(NamedTuple):
    """Of one image."""

    points: np.ndarray
    outside: np.ndarray


@dataclasses.dataclass(frozen=True)
class Memory:
    weights: Weights
    """For `patch_memory.with_memory`, but for the threshold."""
    groups: np.ndarray
    """Of the image that each stored patch came from."""

    @functools.cached_property
    def _on_device(self) -> Weights:
        return jax.device_put(self.weights)

    def patches_of(self, units: np.ndarray) -> Patches:
        """An image's patches as they are compared, from their `units`."""
        names = "centre", "axes"
        return Patches(
            *map(np.asarray, _project(np.float32(units), *map(self._on_device.get, names)))
        )

    def distances(self, patches: Patches, group: int = -1) -> np.ndarray:
        """Of each of `patches` from the nearest stored one that is not of this `group`."""
        penalties = np.float32(FAR) * (self.groups == group)
        return (
            np.asarray(_nearest(patches.points, self._on_device["patches"], penalties))
            + patches.outside
        )

    def without(self, groups: np.ndarray) -> "Memory":
        """The memory without the patches of these `groups`."""
        kept = ~np.isin(self.groups, groups)
        return Memory(self.weights | {"patches": self.weights["patches"][kept]}, self.groups[kept])


class Scored(NamedTuple):
    """Arrays with a row for each image of a store."""

    distances: np.ndarray
    """NaN for an unreadable file."""
    features: np.ndarray
    """The mean of its patches."""


class PatchScorer:
    """Runs a ViT over images, for their patches.

    Args:
        backbone: As `patch_memory.backbone_of` returns it.
        embedder: One for its `feature_map`.
    """

    def __init__(self, backbone: Model, embedder: Embedder) -> None:
        self._backbone, self._embedder = backbone, embedder
        options = vit.options_of(backbone.card)
        self._width, self._length = options.width, options.width * len(options.parts)
        self.grid = [side // options.patch for side in backbone.card.preprocess.shape[:2]]

    def fit(self, store: Store, groups: np.ndarray) -> tuple[Memory, Scored, np.ndarray]:
        """Store patches of the good images of `store`, and score each image without its group.

        Args:
            store: Images with the label 0 if they are good.
            groups: A number for each.

        Returns:
            The memory; the scores; and a mask of the good images that were left out as outliers.
        """
        good = np.flatnonzero(store.labels == 0)
        sample = np.sort(good[np.argsort(store.ids()[good], kind="stable")[:MAX_IMAGES]])
        scored, held = self._empty(store), {}
        for row, units, features in self._units(store.take(sample)):
            held[sample[row]], scored.features[sample[row]] = units.astype(np.float16), features
        if len(set(groups[list(held)])) < 2:
            raise InputError(
                "No good image can be held out to set the threshold: all of them are one group.",
                "Add images of other good parts, or give --group-by none.",
            )
        basis = Memory(_principal_axes(list(held.values())), groups[:0])
        patches = {row: basis.patches_of(held.pop(row)) for row in list(held)}
        memory = _selected(basis, list(patches.values()), groups[list(patches)])

        def score_sample() -> None:
            for row, own in patches.items():
                scored.distances[row] = _of_image(memory.distances(own, groups[row]))

        score_sample()
        suspect = np.unique(groups[_outliers(scored.distances)])
        if len(suspect) and len(set(memory.groups) - set(suspect)) > 1:
            memory = memory.without(suspect)
            score_sample()
        if len(rest := np.setdiff1d(np.arange(len(store)), sample)):
            others = self.score(memory, store.take(rest), groups[rest])
            scored.distances[rest], scored.features[rest] = others
        return memory, scored, _outliers(np.where(store.labels == 0, scored.distances, np.nan))

    def score(
        self,
        memory: Memory,
        store: Store,
        groups: np.ndarray | None = None,
        on_map: Callable[[int, np.ndarray], None] = lambda row, grid: None,
    ) -> Scored:
        """Score the images of `store`, each without its own among `groups` if those are given.

        `on_map` gets each image's row and the distances of its patches.
        """
        scored = self._empty(store)
        for row, units, features in self._units(store):
            distances = memory.distances(
                memory.patches_of(units), -1 if groups is None else groups[row]
            )
            scored.distances[row], scored.features[row] = _of_image(distances), features
            on_map(row, distances.reshape(self.grid))
        return scored

    def _empty(self, store: Store) -> Scored:
        return Scored(
            np.full(len(store), np.nan, np.float32),
            np.zeros((len(store), self._length), np.float32),
        )

    def _units(self, store: Store) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        weights = self._backbone.params, self._backbone.state
        for rows, values, valid in self._embedder.batches(weights, store):
            if not np.isfinite(values).all():
                raise InputError(
                    "The network's features are not finite.", "Try --precision float32."
                )
            for row, flat in zip(rows[valid].tolist(), values[valid], strict=True):
                grid = flat.reshape(-1, self._length)
                yield row, patch_memory.unit_patches(grid, self._width), grid.mean(0)


def threshold(distances: np.ndarray, share: float) -> float:
    """The distance that a new good image exceeds with a chance of at most `share`.

    Too few `distances` for that give their largest.
    """
    rank = min(len(distances), math.ceil((1 - share) * (len(distances) + 1) - 1e-9))
    return float(np.sort(distances)[rank - 1]) * (1 + 1e-4) + 1e-6


def _of_image(distances: np.ndarray) -> float:
    return float(patch_memory.image_distance(distances[None])[0])


def _principal_axes(images: list[np.ndarray]) -> Weights:
    stride = math.ceil(sum(map(len, images)) / AXES_SAMPLE)
    sample = np.concatenate(
        [units[n % stride :: stride] for n, units in enumerate(images)], dtype=np.float32
    )
    sample -= (centre := sample.mean(0))
    axes = np.linalg.eigh(sample.T @ sample)[1][:, ::-1][:, :LENGTH]
    return {"centre": centre, "axes": np.ascontiguousarray(axes)}


def _selected(basis: Memory, images: list[Patches], groups: np.ndarray) -> Memory:
    """Each image in turn adds its share: the patches farthest from those stored so far."""
    share = min(len(images[0].points), MAX_PATCHES // len(images))
    stored = np.zeros((share * len(images), images[0].points.shape[1]), np.float32)
    for number, (points, _) in enumerate(images):
        own, before = points[:, :CHOOSING_LENGTH], stored[: number * share, :CHOOSING_LENGTH]
        lengths = (own * own).sum(1)
        within = lengths[:, None] + lengths - 2 * own @ own.T
        gaps = lengths + (-2 * own @ before.T + (before * before).sum(1)).min(1, initial=FAR)
        for place in range(number * share, (number + 1) * share):
            stored[place] = points[farthest := gaps.argmax()]
            gaps = np.minimum(gaps, within[farthest])
    return Memory(basis.weights | {"patches": stored}, groups.repeat(share))


def _outliers(distances: np.ndarray) -> np.ndarray:
    """A mask of the few that lie far above the others. NaN takes no part."""
    logs = np.log(np.maximum(distances, 1e-12))
    middle, upper = np.nanquantile(logs, [0.5, 0.75])
    spread = max(np.nanmedian(np.abs(logs - middle)), upper - middle, 0.03) / 0.6745
    return logs > max(
        middle + OUTLIER_SPREADS * spread, np.nanquantile(logs, 1 - MAX_OUTLIER_SHARE)
    )
