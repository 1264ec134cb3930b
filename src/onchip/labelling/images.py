"""The images of a data set in one sequence, with their features."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onchip.data.dataset import Dataset, Problem
from onchip.data.duplicates import unit_vectors
from onchip.data.paths import relative_path
from onchip.data.prepare import decoded_again
from onchip.data.scan import fact_type
from onchip.data.skipped import Skipped
from onchip.data.store import Store, build_store
from onchip.features.embed import Embedder, Work
from onchip.features.parts import Parts
from onchip.features.patches import PatchScorer
from onchip.hardware.target import Target
from onchip.runs.model import Model
from onchip.runtime.errors import InputError
from onchip.runtime.preprocess import Preprocess


@dataclasses.dataclass(frozen=True)
class Images:
    """The labelled images of all splits, numbered in one sequence of rows."""

    stores: Mapping[str, Store]
    facts: Mapping[str, np.ndarray | None]
    """Of each store's rows, with thumbnails, if the images are files that were decoded."""
    features: np.ndarray
    preprocess: Preprocess
    """By which they were decoded."""
    parts: Parts | None = None
    """Of the features, if a head can choose among them."""

    @property
    def usual_features(self) -> np.ndarray:
        """Those that distances between images are measured on."""
        return self.parts.usual_features(self.features) if self.parts else self.features

    @functools.cached_property
    def labels(self) -> np.ndarray:
        return np.concatenate([store.labels for store in self.stores.values()])

    @functools.cached_property
    def ids(self) -> np.ndarray:
        return np.concatenate([store.ids() for store in self.stores.values()])

    @functools.cached_property
    def units(self) -> np.ndarray:
        return unit_vectors(self.usual_features)

    def locate(self, row: int) -> tuple[str, Store, int]:
        """The split that holds a row, its store, and the row in that store."""
        for name, store in self.stores.items():
            if row < len(store):
                return name, store, row
            row -= len(store)
        raise IndexError(row)

    def path(self, row: int) -> str:
        _, store, row = self.locate(row)
        return store.path(row)

    def relative_path(self, row: int) -> str:
        name, store, row = self.locate(row)
        return relative_path(store.examples, name, int(store.rows[row]))

    def thumbnails(self) -> np.ndarray | None:
        found = [f for f in self.facts.values() if f is not None and f.dtype == fact_type(True)]
        whole = len(found) == len(self.stores)
        return np.concatenate([facts["thumbnail"] for facts in found]) if whole else None


def load_images(
    dataset: Dataset,
    model: Model,
    target: Target,
    *,
    cache: Path | None,
    strict: bool,
    fastest: bool,
) -> tuple[Images, Work, list[Problem]]:
    """Decode all the images of a data set, and compute their features.

    Args:
        dataset: The images.
        model: The network, with the preprocessing to use.
        target: The devices and the precision.
        cache: The cache folder, or None to use none.
        strict: Refuse unreadable files instead of leaving them out.
        fastest: Use int8 where that is faster than the target's precision.

    Returns:
        The readable images, how many features were cached and computed, and the files left out.
    """
    sizes = [len(examples) for examples in dataset.splits.values()]
    skipped = Skipped(sum(sizes) + len(dataset.problems), strict=strict, training=False)
    skipped.add(dataset.problems)
    options: Any = {"cache": cache, "skipped": skipped, "thumbnails": True}
    built = {
        name: build_store(examples, np.arange(len(examples)), model.card.preprocess, **options)
        for name, examples in dataset.splits.items()
    }
    skipped.add([problem for one in built.values() for problem in one.problems])
    embedder = Embedder(model.card, target, max(sizes), cache=cache, fastest=fastest)
    stores, facts, features = {}, {}, []
    for name, one in built.items():
        values, valid = embedder((model.params, model.state), one.store)
        if valid.any():
            stores[name] = one.store.take(np.flatnonzero(valid))
            facts[name] = None if one.facts is None else one.facts[valid]
            features.append(values[valid])
    if not features:
        raise InputError("None of the images could be read.", "Give image files that open.")
    if not all(np.isfinite(values).all() for values in features):
        raise InputError("The network's features are not finite.", "Try --precision float32.")
    images = Images(
        stores, facts, np.concatenate(features), model.card.preprocess, Parts.of(model.card)
    )
    return images, embedder.work, skipped.problems


def patch_distances(
    images: Images,
    model: Model,
    target: Target,
    cache: Path | None,
    fastest: bool,
    groups: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Score every image as `train` does for anomalies, by the good images of the first split.

    Args:
        images: With the label 0 if they are good.
        model: The network that gives patches.
        target: The devices and the precision.
        cache: The cache folder, or None to use none.
        fastest: Use int8 where that is faster than the target's precision.
        groups: Of each image, which is compared only with the others.

    Returns:
        The distances, and a mask of the first split's outliers.
    """
    stores = [decoded_again(s, model.card.preprocess, cache) for s in images.stores.values()]
    options: Any = {"cache": None, "output": "feature_map", "fastest": fastest}
    scorer = PatchScorer(model, Embedder(model.card, target, max(map(len, stores)), **options))
    first, *others = np.split(groups, np.cumsum([len(store) for store in stores])[:-1])
    memory, own, outliers = scorer.fit(stores[0], first)
    rest = [scorer.score(memory, *pair).distances for pair in zip(stores[1:], others, strict=True)]
    return np.concatenate([own.distances, *rest]), np.pad(outliers, (0, len(groups) - len(first)))
