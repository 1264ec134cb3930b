"""After the last phase: saves the model, with its calibration and reference, and scores it."""

from typing import Any

import numpy as np

from onchip.core.progress import waiting
from onchip.core.text import first_few
from onchip.pipeline.head import Head
from onchip.pipeline.phases import Layers, Trained
from onchip.pipeline.setup import RunSetup
from onchip.pipeline.teacher import compare_with_teacher
from onchip.runs.formats import all_finite
from onchip.runs.model import Model
from onchip.runs.scores import format_loss
from onchip.runs.writer import RunWriter
from onchip.runtime import notes, unknown
from onchip.runtime.unknown import Reference
from onchip.tasks import EvalResult, Outputs, task_of
from onchip.tasks.base import ENOUGH_IMAGES
from onchip.training.context import TrainContext
from onchip.training.history import History
from onchip.training.metrics import Diverged

MAX_REFERENCE_IMAGES, MAX_THRESHOLD_IMAGES = 4096, 512
REFERENCE_SHARE, MIN_REFERENCE_IMAGES = 0.02, 512
"""A reference that needs a forward pass has this share of the images trained on, or this many."""
DIVERGED_RATIO, PEAK_RATIO = 20, 1000
"""A run diverged if its loss ends at, or ever reaches, this many times an untrained model's."""


def save_and_score(
    setup: RunSetup, context: TrainContext, trained: Trained, history: History, run: RunWriter
) -> tuple[Model, dict[str, Any]]:
    """Write the model and each image's score, and tell the callbacks the result.

    Args:
        setup: What was trained.
        context: The hosts and the clock.
        trained: The weights.
        history: The evaluations so far, and the callbacks.
        run: The run's folder.

    Returns:
        The model, and the changes to the run's record.
    """
    weights, clock, card = trained.weights, context.clock, trained.weights.card
    lr = weights.lr if isinstance(weights, Layers) else None
    if not all_finite(weights.variables[0] | weights.variables[1]):
        raise Diverged("the weights were not finite", trained.step, lr)
    with clock.doing("evaluation"):
        if setup.recipe.validation.calibrate:
            card = task_of(card).calibrate(weights.logits(_calibration_split(setup, weights)))
        model = Model(card, *weights.variables, reference=_reference(setup, weights))
        if setup.parts and setup.schedules:
            model = setup.parts.pruned(model)
    with clock.doing("saving"):
        if isinstance(weights, Head) and setup.result_split == "train":
            weights.out_of_fold().write(run)
        run.write_model(model)
    assert history.latest
    task, (step, latest) = task_of(card), history.latest
    result = latest
    if (step, card, setup.monitored_split) != (trained.step, weights.card, setup.result_split):
        with clock.doing("evaluation"):
            result = task.evaluate(weights.logits(setup.result_split))
    if lr:
        _warn_if_diverged(model, latest, history.highest_loss, lr)
    _warn_of_problems(setup, model, result)
    if (scores := task.image_scores(result)) is not None:
        ids = setup.stores[setup.result_split].ids()
        run.write_scores(ids[result.scored], scores[result.scored])
    for callback in history.callbacks:
        callback._on_result(model, result)
    changes: dict[str, Any] = {"result": _summary(setup, model, result, trained.step)}
    if trained.teacher and context.group.is_main:
        with clock.doing("evaluation"), waiting("timing both models"):
            changes["teacher"] = compare_with_teacher(setup, trained.teacher, model)
    return model, changes


def _calibration_split(setup: RunSetup, weights: Head | Layers) -> str:
    """Thresholds change the score, so a head takes them from train if val is the scored split."""
    scored = setup.task.always_calibrate and setup.result_split == "val"
    return "train" if isinstance(weights, Head) and (scored or "val" not in setup.stores) else "val"


def _reference(setup: RunSetup, weights: Head | Layers) -> Reference | None:
    """Val and test both set the threshold, which does not affect any score."""
    if not weights.feature_count:
        return None
    wanted = min(MAX_REFERENCE_IMAGES, unknown.capacity(weights.feature_count))
    if isinstance(weights, Layers):
        share = int(REFERENCE_SHARE * weights.images)
        share = wanted if _is_student(setup, weights) else share
        wanted = min(wanted, max(MIN_REFERENCE_IMAGES, 4 * setup.card.outputs, share))
    if setup.result_split == "train":  # Each image is then compared with the other groups.
        labels, groups = setup.stores["train"].labels, setup.data.groups["train"]
        stored, asked = _spread(labels, wanted), _spread(labels, MAX_THRESHOLD_IMAGES)
        features = weights.features("train", stored), weights.features("train", asked)
        related = groups[asked, None] == groups[stored]
        readable = related.shape == (len(features[1]), len(features[0]))
        return unknown.build_reference(*features, related) if readable else None
    # A student's layers have also learnt from the unlabelled images, which follow the labelled.
    stores = setup.sources if _is_student(setup, weights) else setup.stores
    train, *held_out = (
        weights.features(
            name, _spread(s.labels, wanted if name == "train" else MAX_THRESHOLD_IMAGES)
        )
        for name, s in stores.items()
    )
    pair = train, np.concatenate(held_out)
    usable = all(len(values) and np.isfinite(values).all() for values in pair)
    build = unknown.build_axes if _is_student(setup, weights) else unknown.build_reference
    return build(*pair) if usable else None


def _is_student(setup: RunSetup, weights: Head | Layers) -> bool:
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


def _summary(setup: RunSetup, model: Model, result: EvalResult, step: int) -> dict[str, Any]:
    """The `result` of the run's record."""
    return {
        "split": setup.shown(setup.result_split),
        **result.metrics,
        "interval": task_of(model.card).interval(result),
        "loss": result.loss,
        "count": result.count,
        "step": step,
        "calibrated": model.card.label_space != setup.card.label_space,
    }


def _warn_if_diverged(model: Model, latest: EvalResult, highest_loss: float, lr: float) -> None:
    """`latest` is the last evaluation during training, and `highest_loss` the highest logged."""
    task = task_of(model.card)
    rows = np.flatnonzero(latest.scored)[:256]
    zeros = np.zeros((len(rows), len(model.card.classes)), np.float32)
    untrained = task.evaluate([Outputs(rows, latest.labels[rows], zeros, latest.valid[rows])]).loss
    if max(latest.loss / DIVERGED_RATIO, highest_loss / PEAK_RATIO) > max(untrained, 0.5):
        notes.warn(
            f"Training diverged: the loss reached {format_loss(max(latest.loss, highest_loss))}, "
            f"where a model that knows nothing has {untrained:.2g}. "
            f"The learning rate of {lr:g} is probably too high: lower --lr, or leave it out."
        )


def _warn_of_problems(setup: RunSetup, model: Model, result: EvalResult) -> None:
    """Say what makes `result` less than it seems."""
    task = task_of(model.card)
    task.compare_with_guessing(result, has_learning_rate=bool(setup.schedules))
    split = setup.shown(setup.result_split)
    if names := task.rare_classes(result):
        notes.note(
            f"These classes have under {ENOUGH_IMAGES} {split} images, too few to "
            f"judge the model on them: {first_few(names)}."
        )
    if model.card.thresholds and setup.result_split == "val" and setup.schedules:
        notes.note(
            "The thresholds were tuned on the same val images that are scored, so precision, "
            "recall and F1 are a little high. mAP does not depend on thresholds."
        )
