"""What a model stores of its training images, to tell unknown images and drift."""

import collections
import dataclasses
import functools

import numpy as np

from onchip.pipeline.anomalies import StoredPatches
from onchip.pipeline.head import Head
from onchip.pipeline.phases import Fitted, Layers
from onchip.pipeline.setup import RunSetup
from onchip.runtime import drift, unknown
from onchip.runtime.label_space import NEVER, LabelSpace
from onchip.runtime.unknown import Reference
from onchip.tasks.base import join

MAX_REFERENCE_IMAGES, MAX_THRESHOLD_IMAGES = 4096, 512
REFERENCE_SHARE, MIN_REFERENCE_IMAGES = 0.02, 512
"""A reference that needs a forward pass has this share of the images trained on, or this many."""
MAX_MEASURED_IMAGES, MAX_COUNTED_ANSWERS = 256, 2000
CHUNK = 4096


def answers_out_of_fold(setup: RunSetup, weights: Fitted) -> bool:
    """Whether `weights` answer each training image of `setup` without having learnt from it."""
    learnt = setup.continues_a_run or setup.distillation or setup.schedules
    folded = isinstance(weights, Head) and weights.fitted.folds.count > 1 and not learnt
    return folded or isinstance(weights, StoredPatches)


@dataclasses.dataclass(frozen=True)
class Distances:
    """Builds a run's reference, and measures the run's images against it."""

    setup: RunSetup
    weights: Fitted

    @functools.cached_property
    def reference(self) -> Reference | None:
        """Val and test both set the threshold, which does not affect any score."""
        setup, weights = self.setup, self.weights
        if not weights.feature_count:
            return None
        train = weights.features("train", self._stored)
        if setup.result_split == "train" or isinstance(weights, StoredPatches):
            # Each image is then compared with the other groups.
            asked = _spread(setup.stores["train"].labels, MAX_THRESHOLD_IMAGES)
            features, related = weights.features("train", asked), self._related(asked)
            if related.shape != (len(features), len(train)):
                return None
            found = unknown.build_reference(train, features, related)
            # An image that is unlike the good ones is an anomaly, and so not unknown.
            return (
                dataclasses.replace(found, threshold=NEVER)
                if isinstance(weights, StoredPatches)
                else found
            )
        held = [(name, store.labels) for name, store in setup.stores.items() if name != "train"]
        held_out = (
            weights.features(name, _spread(labels, MAX_THRESHOLD_IMAGES)) for name, labels in held
        )
        pair = train, np.concatenate(list(held_out))
        usable = all(len(values) and np.isfinite(values).all() for values in pair)
        build = unknown.build_axes if _is_student(setup, weights) else unknown.build_reference
        return build(*pair) if usable else None

    def of(self, split: str, rows: np.ndarray) -> np.ndarray:
        """For readable `rows` of a `split`. Training images are compared with the other groups."""
        reference, found = self.reference, []
        assert reference
        for part in np.split(rows, range(CHUNK, len(rows), CHUNK)):
            features = self.weights.features(split, part)
            if split == "train" and len(self._stored) == len(reference.features):
                found.append(reference.distances_apart(features, self._related(part)))
            else:
                found.append(reference.distances(features))
        return np.concatenate(found)

    @functools.cached_property
    def _stored(self) -> np.ndarray:
        setup, weights = self.setup, self.weights
        wanted = min(MAX_REFERENCE_IMAGES, unknown.capacity(weights.feature_count))
        if isinstance(weights, Layers):
            share = wanted if _is_student(setup, weights) else int(REFERENCE_SHARE * weights.images)
            wanted = min(wanted, max(MIN_REFERENCE_IMAGES, 4 * setup.card.outputs, share))
        # A student's layers have also learnt from the unlabelled images, which follow the labelled.
        stores = setup.sources if _is_student(setup, weights) else setup.stores
        return _spread(stores["train"].labels, wanted)

    def _related(self, rows: np.ndarray) -> np.ndarray:
        groups = self.setup.data.groups["train"]
        return groups[rows, None] == groups[self._stored]


def drift_baseline(
    setup: RunSetup, weights: Fitted, space: LabelSpace, distances: Distances
) -> drift.Baseline:
    """Measure how the training images look, and how the model answers images that are new to it.

    Args:
        setup: The run.
        weights: Gives the answers.
        space: The calibrated model's.
        distances: Of the run's images.

    Returns:
        The baseline.
    """
    rows = _sample(np.arange(len(setup.stores["train"])), MAX_MEASURED_IMAGES)
    train = (
        weights.plain_sample(rows)
        if isinstance(weights, Layers)
        else setup.plain_stores["train"].take(rows)
    )
    batches = (train.read(part) for part in np.array_split(np.arange(len(train)), 8) if len(part))
    looks = [drift.looks(image) for pixels, _, _, valid in batches for image in pixels[valid]]
    measures = {key: [one[key] for one in looks] for key in drift.LOOKS}
    split = "train" if answers_out_of_fold(setup, weights) else setup.monitored_split
    if isinstance(weights, Layers):  # Its answers take a forward pass, so only a sample is asked.
        rows = _sample(np.arange(len(setup.stores[split])), 2 * MAX_MEASURED_IMAGES)
        logits, _, valid = join(weights.run(setup.stores[split].take(rows), "logits"))
    else:
        logits, _, valid = join(weights.logits(split))
    chosen = _sample(np.flatnonzero(valid), MAX_COUNTED_ANSWERS)
    answers = space.answers(logits[chosen])
    # Training images are often nearer to each other than new ones are, so held-out ones are better.
    held = "train" if isinstance(weights, StoredPatches) else setup.result_split
    if distances.reference:
        rows = _sample(np.arange(len(setup.stores[held])), MAX_MEASURED_IMAGES)
        measures["distance"] = distances.of(held, rows).tolist()
    if not space.has_classes:
        measures["value"] = _sample(
            np.array([a["value"] for a in answers]), MAX_MEASURED_IMAGES
        ).tolist()
    counts = collections.Counter(
        name for answer in answers for name in set(drift.labels_of(answer))
    )
    return {
        "measures": {
            key: [drift.rounded(x) for x in values if np.isfinite(x)]
            for key, values in measures.items()
        },
        "answers": max(1, len(answers)),
        "labels": {c.name: counts[c.name] for c in space.classes if space.has_classes},
    }


def _sample(values: np.ndarray, count: int) -> np.ndarray:
    """At most `count` of `values`, in their order."""
    return values[np.sort(np.random.default_rng(0).permutation(len(values))[:count])]


def _is_student(setup: RunSetup, weights: Fitted) -> bool:
    return bool(setup.distillation and setup.recipe.head_phases and isinstance(weights, Layers))


def _spread(labels: np.ndarray, count: int) -> np.ndarray:
    """At most `count` rows in ascending order, among which every class has some if it can."""
    if len(labels) <= count:
        return np.arange(len(labels))
    keys = labels.argmax(-1) if labels.ndim == 2 else labels
    order = np.argsort(keys, kind="stable")
    _, first, sizes = np.unique(keys[order], return_index=True, return_counts=True)
    if len(first) > count:
        return np.sort(order[np.linspace(0, len(order) - 1, count, dtype=int)])
    # Each class in turn gives one more row, in an order that spans the class.
    rank = np.arange(len(order)) - np.repeat(first, sizes)
    shuffled = np.lexsort((rank * 0.6180339887 % 1, keys[order]))
    return np.sort(order[shuffled][np.argsort(rank, kind="stable")[:count]])
