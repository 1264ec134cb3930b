"""After the last phase: saves the model, with its calibration and reference, and scores it."""

from typing import Any

import numpy as np

from onchip.core.progress import waiting
from onchip.core.text import first_few
from onchip.pipeline.anomalies import StoredPatches
from onchip.pipeline.decision import with_referrals
from onchip.pipeline.head import Head
from onchip.pipeline.phases import Fitted, Layers, Trained
from onchip.pipeline.reference import Distances, drift_baseline
from onchip.pipeline.setup import RunSetup
from onchip.pipeline.teacher import compare_with_teacher
from onchip.runs.formats import all_finite
from onchip.runs.model import Model, ModelCard
from onchip.runs.scores import format_loss
from onchip.runs.writer import RunWriter
from onchip.runtime import notes
from onchip.tasks import EvalResult, Outputs, task_of
from onchip.tasks.base import ENOUGH_IMAGES
from onchip.training.context import TrainContext
from onchip.training.history import History
from onchip.training.metrics import Diverged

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
        distances, changes = Distances(setup, weights), dict[str, Any]()
        baseline = drift_baseline(setup, weights, card.label_space, distances)
        model = Model(card, *weights.variables, distances.reference, baseline)
        if setup.config.has_limits:
            model, changes["decision"] = with_referrals(setup, weights, model, distances)
        if setup.parts and setup.schedules:
            model = setup.parts.pruned(model)
    with clock.doing("saving"):
        if not isinstance(weights, Layers) and setup.result_split == "train":
            weights.out_of_fold().write(run)
        run.write_model(model)
    assert history.latest
    task, (step, latest) = task_of(card), history.latest
    result = latest
    if (step, card, setup.monitored_split) != (trained.step, weights.card, setup.result_split):
        with clock.doing("evaluation"):
            result = task.evaluate(weights.logits(setup.result_split))
    if isinstance(weights, StoredPatches):
        result.metrics.update(weights.metrics)
    if lr:
        _warn_if_diverged(model, latest, history.highest_loss, lr)
    _warn_of_problems(setup, model, result)
    if (scores := task.image_scores(result)) is not None:
        ids = setup.stores[setup.result_split].ids()
        run.write_scores(ids[result.scored], scores[result.scored])
    for callback in history.callbacks:
        callback._on_result(model, result)
    changes["result"] = _summary(setup, card, result, trained.step)
    if trained.teacher and context.group.is_main:
        with clock.doing("evaluation"), waiting("timing both models"):
            changes["teacher"] = compare_with_teacher(setup, trained.teacher, model)
    return model, changes


def _calibration_split(setup: RunSetup, weights: Fitted) -> str:
    """Thresholds change the score, so a head takes them from train if val is the scored split."""
    scored = setup.task.always_calibrate and setup.result_split == "val"
    return "train" if isinstance(weights, Head) and (scored or "val" not in setup.stores) else "val"


def _summary(setup: RunSetup, card: ModelCard, result: EvalResult, step: int) -> dict[str, Any]:
    """The `result` of the run's record."""
    return {
        "split": setup.shown(setup.result_split),
        **result.metrics,
        "interval": task_of(card).interval(result),
        "loss": result.loss,
        "count": result.count,
        "step": step,
        "calibrated": card.label_space != setup.card.label_space,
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
