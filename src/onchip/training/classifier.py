"""What a phase on frozen features computes on the host: its solution, and a cross-validation."""

import dataclasses
from typing import Any

import numpy as np

from onchip.core import notes
from onchip.distributed.group import ProcessGroup
from onchip.distributed.sync import broadcast_start
from onchip.runs.model import Variables
from onchip.training.cross_validation import assess
from onchip.training.linear import LinearProblem, choose_l2
from onchip.training.setup import PhaseSetup

MAX_SOLVED_LABELS, MAX_FEATURES = 1_000_000, 4096
"""Past this many images times outputs, the steps converge by themselves."""


@dataclasses.dataclass(frozen=True)
class _Labelled:
    """The readable, labelled images of some splits."""

    features: np.ndarray
    labels: np.ndarray
    ids: np.ndarray
    groups: np.ndarray | None
    places: list[tuple[str, int]]
    """The split and the row of each."""

    @classmethod
    def of(cls, phase: PhaseSetup, *splits: str) -> "_Labelled":
        data, parts, places = phase.setup.data, [], []
        for split in splits:
            store = data.stores[split]
            values, _, _, valid = phase.sources[split].read(np.arange(len(store)))
            ids = store.ids()
            groups = data.groups[split] if data.groups else ids
            parts.append([column[valid] for column in (values, store.labels, ids, groups)])
            places += [(split, row) for row in np.flatnonzero(valid).tolist()]
        features, labels, ids, groups = map(np.concatenate, zip(*parts, strict=True))
        return cls(features, labels, ids, groups, places)


def tune_l2(phase: PhaseSetup, group: ProcessGroup) -> None:
    """If the recipe asks for it, set the phase's l2 by cross-validation on the training images."""
    settings = phase.schedule.phase
    if not settings.loss.tune_l2 or phase.sources["train"].shape[0] > MAX_FEATURES:
        return
    train, l2 = _Labelled.of(phase, "train"), None
    if group.is_main and np.isfinite(train.features).all():
        columns = train.features, train.labels, train.ids, train.groups
        l2 = choose_l2(phase.setup.task, *columns, settings.loss.balance)
    if l2 := group.gather(l2)[0]:
        notes.say(f"Cross-validation on the training images chose l2 = {l2:g}.")
        settings = dataclasses.replace(settings, loss=dataclasses.replace(settings.loss, l2=l2))
        phase.schedule = dataclasses.replace(phase.schedule, phase=settings)


def solved(phase: PhaseSetup, variables: Variables, group: ProcessGroup) -> Variables:
    """`variables`, with the classifier at the minimum of its loss if the recipe asks for that."""
    setup, settings = phase.setup, phase.schedule.phase
    small = len(setup.stores["train"]) * setup.card.outputs <= MAX_SOLVED_LABELS
    small &= phase.sources["train"].shape[0] <= MAX_FEATURES
    if not (settings.solve and small and setup.card.head == "logits") or setup.config.loss:
        return variables
    train, layer = _Labelled.of(phase, "train"), phase.network.classifier
    weights: dict[str, np.ndarray] = {}
    if group.is_main and np.isfinite(train.features).all():
        problem = LinearProblem(setup.task, train.features, train.labels, settings.loss.balance)
        kernel, bias = problem.fit(settings.loss.l2)
        # The problem standardises a number by these labels, and a run that it continues did not.
        own, wanted = problem.task.card, setup.card
        scale = own.value_std / wanted.value_std
        bias = bias * scale + (own.value_mean - wanted.value_mean) / wanted.value_std
        weights = {f"{layer}.kernel": kernel * scale, f"{layer}.bias": bias}
    weights = {name: value.astype(np.float32) for name, value in weights.items()}
    return variables[0] | broadcast_start(group, (weights, {}))[0], variables[1]


def cross_validate(phase: PhaseSetup) -> dict[str, Any] | None:
    """`cross_validation` of the record, for a phase on features. Test images take no part."""
    setup, loss = phase.setup, phase.schedule.phase.loss
    if setup.distillation or setup.config.loss or setup.config.max_steps:
        return None  # The run's classifier is not the one that would be cross-validated.
    if phase.sources["train"].shape[0] > MAX_FEATURES:
        return None
    # A validation split of the data's own may differ from train, so it is not mixed in.
    images = _Labelled.of(phase, *(("train", "val") if setup.data.groups else ("train",)))
    columns = images.features, images.labels, images.ids, images.groups
    if found := assess(setup.task, *columns, l2=loss.l2, balance=loss.balance):
        for suspect in found["suspects"]:
            split, suspect["row"] = images.places[suspect["row"]]
            suspect |= {"split": split, "path": setup.stores[split].path(suspect["row"])}
    return found
