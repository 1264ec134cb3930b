"""After the last step: the model to save, with its calibration and reference, and its result."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from onchip.core import notes
from onchip.core.text import first_few
from onchip.data.batches import ExampleSource, to_device
from onchip.data.skipped import Skipped
from onchip.data.store import build_store
from onchip.inference import unknown
from onchip.runs.model import Model, Reference, Variables
from onchip.runs.scores import format_loss
from onchip.tasks import EvalResult, Outputs, task_of
from onchip.tasks.base import ENOUGH_IMAGES, join
from onchip.training.features import Features
from onchip.training.setup import PhaseSetup, TrainSetup

MAX_REFERENCE_IMAGES, MAX_THRESHOLD_IMAGES = 4096, 512
REFERENCE_SHARE, MIN_REFERENCE_IMAGES = 0.02, 512
"""A reference that needs a forward pass has this share of the images trained on, or this many."""
DIVERGED_RATIO, PEAK_RATIO = 20, 1000
"""A run diverged if its loss ends at, or ever reaches, this many times an untrained model's."""


def outputs(phase: PhaseSetup, variables: Variables, split: str) -> Iterator[Outputs]:
    """The logits of one split, for weights on the host."""
    on_device = to_device(phase.own(variables), phase.setup.target.replicated)
    return phase.evaluator.run(on_device, phase.sources[split])


def final_model(phase: PhaseSetup, variables: Variables) -> Model:
    """The model to save: `variables`, calibrated if the recipe says so, with a reference."""
    setup, card = phase.setup, phase.setup.card
    if setup.recipe.validation.calibrate:
        card = setup.task.calibrate(outputs(phase, variables, "val"))
    return Model(card, *variables, reference=_reference(phase, variables))


def _reference(phase: PhaseSetup, variables: Variables) -> Reference | None:
    """Val and test both set the threshold, which does not affect any score."""
    setup, schedule, train = phase.setup, phase.schedule, phase.sources["train"]
    on_features = isinstance(train, Features)
    if not (count := train.shape[0] if on_features else phase.evaluator.feature_count):
        return None
    wanted = min(MAX_REFERENCE_IMAGES, unknown.capacity(count))
    if not on_features:
        trained = (schedule.last - schedule.first) * schedule.phase.batch_size
        share = int(REFERENCE_SHARE * trained)
        wanted = min(wanted, max(MIN_REFERENCE_IMAGES, 4 * setup.card.outputs, share))
    on_device = None if on_features else to_device(variables, setup.target.replicated)
    found = []
    for split, store in setup.stores.items():  # Train comes first.
        rows = _spread(store.labels, wanted if split == "train" else MAX_THRESHOLD_IMAGES)
        if on_device is None:
            values, _, _, valid = phase.sources[split].read(rows)
        else:
            sample = _plain_sample(setup, rows) if split == "train" else store.take(rows)
            values, _, valid = join(phase.evaluator.run(on_device, sample, "features"))
        found.append(values[valid].reshape(-1, count))
    pair = found[0], np.concatenate(found[1:])
    usable = all(len(values) and np.isfinite(values).all() for values in pair)
    return unknown.build_reference(*pair) if usable else None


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


def _plain_sample(setup: TrainSetup, rows: np.ndarray) -> ExampleSource:
    """Some training images as a prediction sees them, without decoding all the others again."""
    if any(phase.inputs == "features" for phase in setup.recipe.phase):
        return setup.plain_stores["train"].take(rows)
    sample = setup.stores["train"].take(rows)
    if not setup.recipe.augment.crop_area:
        return sample
    skipped = Skipped(2 * len(rows) + 1, strict=False, training=False)
    preprocess = setup.card.preprocess
    return build_store(sample.examples, sample.rows, preprocess, cache=None, skipped=skipped).store


def summary(setup: TrainSetup, model: Model, result: EvalResult, step: int) -> dict[str, Any]:
    """The `result` of the run's record."""
    return {
        "split": setup.result_split,
        **result.metrics,
        "interval": task_of(model.card).interval(result),
        "loss": result.loss,
        "count": result.count,
        "step": step,
        "calibrated": model.card != setup.card,
    }


def warn_of_problems(
    phase: PhaseSetup, model: Model, result: EvalResult, latest: EvalResult, highest_loss: float
) -> None:
    """Say what makes `result` less than it seems.

    `latest` is the last evaluation during training, and `highest_loss` the highest logged.
    """
    setup, task = phase.setup, task_of(model.card)
    rows = np.flatnonzero(latest.scored)[:256]
    zeros = np.zeros((len(rows), len(setup.card.classes)), np.float32)
    untrained = task.evaluate([Outputs(rows, latest.labels[rows], zeros, latest.valid[rows])]).loss
    if max(latest.loss / DIVERGED_RATIO, highest_loss / PEAK_RATIO) > max(untrained, 0.5):
        lr = phase.schedule.phase.schedule.lr
        notes.warn(
            f"Training diverged: the loss reached {format_loss(max(latest.loss, highest_loss))}, "
            f"where a model that knows nothing has {untrained:.2g}. "
            f"The learning rate of {lr:g} is probably too high: lower --lr, or leave it out."
        )
    for warning in task.warnings(result):
        notes.warn(warning)
    if names := task.rare_classes(result):
        notes.note(
            f"These classes have under {ENOUGH_IMAGES} {setup.result_split} images, too few to "
            f"judge the model on them: {first_few(names)}."
        )
    if model.card.thresholds and setup.result_split == "val":
        notes.note(
            "The thresholds were tuned on the same val images that are scored, so precision, "
            "recall and F1 are a little high. mAP does not depend on thresholds."
        )
