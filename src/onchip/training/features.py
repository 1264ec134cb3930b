"""Phases that fit only the classifier, on features that the frozen network computes once."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from onchip.core.errors import InputError
from onchip.core.progress import progress
from onchip.data.store import Rows
from onchip.inference.evaluate import Evaluator
from onchip.models.network import Network
from onchip.runs.model import Variables, Weights
from onchip.training.schedule import PhaseSchedule
from onchip.training.setup import PhaseSetup, TrainSetup


@dataclasses.dataclass(frozen=True)
class Features:
    """The features of one split, as an `ExampleSource`."""

    values: np.ndarray
    labels: np.ndarray
    valid: np.ndarray
    kind: str = "features"

    def __len__(self) -> int:
        return len(self.values)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape[1:]

    def read(self, rows: np.ndarray) -> Rows:
        aspects = np.ones(len(rows), np.float32)
        return Rows(self.values[rows], self.labels[rows], aspects, self.valid[rows])


def classifier_of(network: Network) -> Network:
    """The network's last layer alone, in float32. It takes the whole network's weights."""
    if network.classifier is None:
        raise InputError(
            "This recipe fits a classifier on features, and this model does not name one.",
            'Choose a recipe whose phases all have inputs = "pixels".',
        )
    kernel, bias = f"{network.classifier}.kernel", f"{network.classifier}.bias"

    def apply(params: Weights, state: Weights, features: jax.Array, key: Any, train: bool) -> Any:
        return features @ params[kernel] + params[bias], {}, state

    return dataclasses.replace(network, apply=apply)


def extractor_for(setup: TrainSetup) -> Evaluator:
    classifier_of(setup.network)
    largest = max(setup.plain_stores.values(), key=len)
    return Evaluator(setup.network, setup.card.preprocess, setup.target, largest, "features")


def extract(setup: TrainSetup, extractor: Evaluator, variables: Variables) -> dict[str, Features]:
    """The features of every split. `variables` must be on the devices already."""
    features = {}
    with progress("Computing features", sum(map(len, setup.stores.values()))) as advance:
        for split, store in setup.plain_stores.items():
            columns = []
            for batch in extractor.run(variables, store):
                columns.append((batch.values, batch.labels, batch.valid))
                advance(len(batch.rows))
            values, labels, valid = map(np.concatenate, zip(*columns, strict=True))
            features[split] = Features(values, labels, valid)
    return features


def on_features(
    setup: TrainSetup, schedule: PhaseSchedule, features: Mapping[str, Features]
) -> PhaseSetup:
    classifier = classifier_of(setup.network)
    phase = dataclasses.replace(schedule.phase, trainable=(f"{classifier.classifier}.*",))
    return PhaseSetup(setup, dataclasses.replace(schedule, phase=phase), classifier, features, None)
