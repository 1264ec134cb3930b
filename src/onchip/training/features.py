"""Phases that fit only the classifier, on features that the frozen network computes once."""

import dataclasses
from typing import Any

import jax
import numpy as np

from onchip.core.errors import InputError
from onchip.inference.evaluate import Evaluator
from onchip.models.network import Network
from onchip.runs.model import Weights
from onchip.training.callbacks import Extracted, Listener
from onchip.training.job import Stage, TrainSetup
from onchip.training.loader import ExampleSource
from onchip.training.schedule import PhaseSchedule


@dataclasses.dataclass(frozen=True)
class Features:
    values: np.ndarray
    labels: np.ndarray
    kind: str = "features"

    def __len__(self) -> int:
        return len(self.values)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape[1:]

    def read(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.values[rows], self.labels[rows], np.ones(len(rows), np.float32)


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


def extractor_for(job: TrainSetup) -> Evaluator:
    classifier_of(job.network)
    largest = max(job.plain_stores.values(), key=len)
    return Evaluator(job.network, job.to_input, job.target, largest, "features")


def extract(
    job: TrainSetup, extractor: Evaluator, weights: tuple[Weights, Weights], emit: Listener
) -> dict[str, ExampleSource]:
    done, total = 0, sum(map(len, job.stores.values()))
    features: dict[str, ExampleSource] = {}
    for split, store in job.plain_stores.items():
        batches = []
        for batch in extractor.batches(weights, store):
            batches.append(batch)
            done += len(batch.rows)
            emit(Extracted(done=done, total=total))
        values = np.concatenate([batch.outputs for batch in batches])
        features[split] = Features(values, np.concatenate([batch.labels for batch in batches]))
    return features


def on_features(
    job: TrainSetup, course: PhaseSchedule, features: dict[str, ExampleSource]
) -> Stage:
    classifier = classifier_of(job.network)
    phase = dataclasses.replace(course.phase, trainable=(f"{classifier.classifier}.*",))
    course = dataclasses.replace(course, phase=phase)
    return Stage(job, course, classifier, features, lambda x, aspects, key: x, lambda x: x)
