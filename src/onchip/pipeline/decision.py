"""Follows a run's --max-error and --max-missed: gives its model the rule for referrals."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from onchip.config import TrainConfig
from onchip.pipeline.head import Head
from onchip.pipeline.phases import Fitted
from onchip.pipeline.reference import Distances, answers_out_of_fold
from onchip.pipeline.setup import RunSetup
from onchip.runs.model import Model
from onchip.runs.record import Decision
from onchip.runtime import notes
from onchip.runtime.errors import InputError
from onchip.runtime.label_space import LabelSpace
from onchip.tasks import Outputs, referral, task_of
from onchip.tasks.base import join
from onchip.tasks.referral import Answers


def check_limits(config: TrainConfig, space: LabelSpace) -> None:
    """Refuse limits in `config` that the labels of `space` cannot have, before any work."""
    if config.has_limits and not space.has_classes:
        raise InputError(
            "--max-error and --max-missed limit wrong labels, and this model predicts a number.",
            "Leave them out.",
        )
    if space.task != "anomaly":
        referral.positions_of(space, config.max_missed or {})


def with_referrals(
    setup: RunSetup, weights: Fitted, model: Model, distances: Distances
) -> tuple[Model, Decision]:
    """Set the rule that keeps the run's limits. The labels of test only check it.

    Args:
        setup: The run.
        weights: Gives the answers.
        model: The calibrated model.
        distances: Tells the unknown images, which are always referred.

    Returns:
        The model with its rule, and what that does with the images of the result.
    """
    config, task, space = setup.config, task_of(model.card), model.card.label_space
    unmet: list[str] = []
    max_missed = referral.positions_of(space, config.max_missed or {})

    def answers(split: str, outputs: Iterable[Outputs]) -> tuple[Answers, np.ndarray]:
        logits, labels, valid = join(outputs)
        if split == "val":
            valid = valid & _unseen_val(setup)
        rows = np.flatnonzero(valid)
        unknown = np.zeros(len(rows), bool)
        if model.reference:
            unknown = distances.of(split, rows) > model.reference.threshold
        found = Answers(space.activate(logits[rows]), task.targets(labels[rows]) > 0, unknown)
        return found, setup.data.groups[split][rows]

    scored, _ = answers(setup.result_split, weights.logits(setup.result_split))
    if space.task != "anomaly":
        unseen = {"val": weights.logits("val")} if "val" in setup.stores else {}
        if isinstance(weights, Head) and answers_out_of_fold(setup, weights):
            unseen["train"] = weights.cautious_logits()
        if not unseen:
            raise InputError("No images are held out to set the limits on.", "Give --val 0.2.")
        parts, groups = zip(*(answers(*pair) for pair in unseen.items()), strict=True)
        # Images of one group tend to be right or wrong together, so only one of each counts.
        order = np.random.default_rng(0).permutation(sum(map(len, groups)))
        rows = order[np.unique(np.concatenate(groups)[order], return_index=True)[1]]
        apart = Answers(*(np.concatenate(column)[rows] for column in zip(*parts, strict=True)))
        space, unmet = referral.fit_rule(space, apart, config.max_error, max_missed)
        card = dataclasses.replace(
            model.card, refer_below=space.refer_below, refer_from=space.refer_from
        )
        model = dataclasses.replace(model, card=card)
        if setup.result_split == "test":
            unmet += referral.broken_limits(space, scored, config.max_error, max_missed)
    for reason in unmet:
        notes.warn(reason)
    found = referral.measure(space, scored, max_missed)
    return model, Decision(unmet=unmet, **found)  # type: ignore[typeddict-item]


def _unseen_val(setup: RunSetup) -> np.ndarray:
    """A mask of the val images whose groups neither a continued run nor a teacher has learnt."""
    groups = setup.data.groups["val"]
    return ~np.isin(groups, groups[np.isin(setup.stores["val"].ids(), setup.seen.trained.ids)])
