"""A run's phase on features: fits the classifier, and cross-validates that same fit."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from onchip.data.batches import to_device
from onchip.data.look_alikes import with_look_alikes
from onchip.data.signatures import NO_GROUPS
from onchip.distributed.sync import broadcast_start
from onchip.features.choice import ChosenHead
from onchip.features.cross_validation import assess
from onchip.features.embed import Features
from onchip.features.head import Labelled, LinearHead, choose_l2
from onchip.features.linear import HeadLoss, LinearProblem, LossGradient
from onchip.pipeline.setup import RunSetup
from onchip.recipes.recipe import HeadPhase, Loss
from onchip.runs.model import Model, ModelCard, Variables
from onchip.runs.out_of_fold import OutOfFold
from onchip.runtime import notes
from onchip.runtime.errors import InputError
from onchip.tasks import Outputs
from onchip.training.context import TrainContext
from onchip.training.objective import Objective
from onchip.training.receipt import Speed

Layer = tuple[np.ndarray, np.ndarray]
"""A kernel for all the computed features, with a column for each class, and its bias."""


@dataclasses.dataclass(frozen=True)
class Head:
    """A fitted classifier, and the features of the run's images."""

    setup: RunSetup
    context: TrainContext
    split_features: Mapping[str, Features]
    fitted: LinearHead
    """On the labelled training images."""
    head_for: Callable[[Labelled], LinearHead]
    """Gives the same kind of head for other images."""
    layer: Layer
    card: ModelCard
    """If no phase follows, of a network that computes only the features that are read."""
    variables: Variables
    """That whole network's."""

    def logits(self, split: str) -> Iterator[Outputs]:
        """The outputs for one `split`. Those for train are out of fold."""
        setup, (values, valid) = self.setup, self.split_features[split]
        self.context.use.start(setup.target)
        logits = _dense(*to_device((values, *self.layer), setup.target.replicated))
        self.context.use.devices |= logits.sharding.device_set
        labels, answers = setup.stores[split].labels, np.array(logits)
        if split == "train" and self.fitted.folds.count > 1:
            answers[np.flatnonzero(valid[: len(labels)])] = self.fitted.all_out_of_fold
        rows = np.arange(len(labels))
        yield Outputs(rows, labels, answers[rows], valid[rows])

    def features(self, split: str, rows: np.ndarray) -> np.ndarray:
        """The features that distances use, of the readable images among `rows` of a `split`."""
        values, valid = self.split_features[split]
        return values[rows[valid[rows]], : self.feature_count]

    @property
    def feature_count(self) -> int:
        return int(self.fitted.images.features.shape[1])

    def cross_validate(self) -> dict[str, Any] | None:
        """`cross_validation` of the record. The data's own val and test take no part."""
        setup = self.setup
        images, places = _labelled(setup, self.split_features, "train", *setup.data.cut)
        if found := assess(self.head_for(images) if setup.data.cut else self.fitted):
            for suspect in found["suspects"]:
                split, suspect["row"] = places[suspect["row"]]
                suspect |= {"split": split, "path": setup.stores[split].path(suspect["row"])}
        return found

    def cautious_logits(self) -> Iterator[Outputs]:
        """Like `logits` for train, but every image's nearest is in its fold, however far it is.

        This tends to understate the accuracy, which is the safe side for a limit.
        """
        (images, _), (train,) = (
            _labelled(self.setup, self.split_features, "train"),
            self.logits("train"),
        )
        usual = images.features[:, : self.feature_count]
        joined = with_look_alikes(usual, images.labels, images.groups, images.ids, every=True)
        if (
            head := self.head_for(Labelled(images.features, images.labels, images.ids, joined))
        ).folds.count > 1:
            train.values[np.flatnonzero(train.valid)] = head.all_out_of_fold
        yield train

    def out_of_fold(self) -> OutOfFold:
        """What the run keeps in place of held-out images."""
        ids, held = self.fitted.images.ids, self.fitted.folds.fold == 0
        layer = self.fitted.fit_without_first_fold()
        card, (params, _) = _with_layer(self.setup, self.variables, layer)
        classifier = {name: params[name] for name in _weight_names(self.setup)}
        return OutOfFold(ids, self.fitted.all_out_of_fold, ids[held], classifier, card.options)


def fit_head(
    setup: RunSetup,
    context: TrainContext,
    phase: HeadPhase,
    variables: Variables,
    targets: np.ndarray | None,
) -> Head:
    """Compute the features of all the run's images, and fit the classifier on those of train.

    Args:
        setup: The run.
        context: The hosts, which all get host 0's classifier, and the clock.
        phase: The loss.
        variables: The network's weights.
        targets: In a distillation, what to learn for each training image.

    Returns:
        The head.
    """
    found, task = _embed(setup, context, variables), setup.task
    smoothing, l2 = phase.loss.label_smoothing, phase.loss.l2
    other_loss = (setup.config.loss or smoothing) and targets is None
    loss = HeadLoss(phase.loss.balance, _loss_gradient(setup, smoothing) if other_loss else None)
    train, _ = _labelled(setup, found, "train")
    if phase.loss.tune_l2 and not setup.parts and (chosen := choose_l2(task, train, loss)):
        l2 = chosen
        notes.say(f"Cross-validation on the training images chose l2 = {l2:g}.")

    def head_for(images: Labelled) -> LinearHead:
        if setup.parts:
            return ChosenHead(task, images, loss, setup.parts)
        return LinearHead(task, images, loss, l2)

    with context.clock.doing("steps"):
        fitted, (values, valid) = head_for(train), found["train"]
        if setup.result_split == "train" and fitted.folds.count < 2:
            raise InputError(
                "Nothing can be held out to validate on: all the images are one group.",
                "Add different images to each class, or give --val PATH.",
            )
        if targets is None:
            kernel, bias = fitted.fit()
        else:
            kernel, bias = LinearProblem(
                task, values[valid], train.labels, loss, targets[valid]
            ).fit(l2)
        own = {"kernel": kernel.astype(np.float32), "bias": bias.astype(np.float32)}
        shared, _ = broadcast_start(context.group, (own, {}))
    if isinstance(fitted, ChosenHead):
        notes.note(fitted.describe())
    layer = shared["kernel"], shared["bias"]
    network = _with_layer(setup, variables, layer, prune=not setup.schedules)
    return Head(setup, context, found, fitted, head_for, layer, *network)


def _with_layer(
    setup: RunSetup, variables: Variables, layer: Layer, prune: bool = True
) -> tuple[ModelCard, Variables]:
    """The network with this classifier, and if `prune` without the features that nothing reads."""
    card, (kernel, bias) = setup.card, layer
    if card.head == "sigmoid":  # Its one logit is the difference of two.
        kernel, bias = np.diff(kernel), np.diff(bias)
    weights = dict(zip(_weight_names(setup), (kernel, bias), strict=True))
    model = Model(card, variables[0] | weights, variables[1])
    if setup.parts and prune:
        model = setup.parts.pruned(model)
    return model.card, (model.params, model.state)


def _embed(setup: RunSetup, context: TrainContext, variables: Variables) -> dict[str, Features]:
    _weight_names(setup)  # Refuses a model without a classifier, before any work.
    found = {name: setup.embedder(variables, store) for name, store in setup.plain_stores.items()}
    count_work(setup, context, sum(len(valid) for _, valid in found.values()))
    if not all(np.isfinite(values).all() for values, _ in found.values()):
        raise InputError("The network's features are not finite.", "Try --precision float32.")
    return found


def count_work(setup: RunSetup, context: TrainContext, images: int) -> None:
    """Give the receipt in `context` what the embedder of `setup` did for this many `images`."""
    work = setup.embedder.work
    if work.cached and work.computed < images:
        notes.note(
            f"The features of {images - work.computed:,} of {images:,} images "
            "came from the cache, so the time and speed leave out that work."
        )
    if work.computed:
        context.use.speed = Speed(work.computed / work.seconds, setup.forward_flops)
        context.use.devices |= work.devices
    if not setup.schedules:
        context.use.precision = setup.embedder.compute.precision


def _weight_names(setup: RunSetup) -> tuple[str, str]:
    if (layer := setup.network.classifier) is None:
        raise InputError(
            "This recipe fits a classifier on features, and this model does not name one.",
            'Choose a recipe whose phases all have inputs = "pixels".',
        )
    return f"{layer}.kernel", f"{layer}.bias"


@jax.jit
def _dense(features: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    return jax.numpy.dot(features, kernel, precision="highest") + bias


def _loss_gradient(setup: RunSetup, smoothing: float) -> LossGradient:
    """Of the user's loss or of smoothed labels, on this host's first device."""
    settings = Loss(label_smoothing=smoothing)
    objective = Objective(setup.task, setup.network, settings, setup.config.loss)
    gradient = jax.jit(jax.grad(lambda logits, labels: objective.losses(logits, labels).sum()))
    return lambda logits, labels: np.asarray(gradient(logits, setup.task.for_device(labels)))


def _labelled(
    setup: RunSetup, found: Mapping[str, Features], *splits: str
) -> tuple[Labelled, list[tuple[str, int]]]:
    """The readable, labelled images of some splits, and the split and the row of each."""
    parts, places = [], []
    for split in splits:
        store = setup.stores[split]
        values, valid = (column[: len(store)] for column in found[split])
        ids, groups = store.ids(), setup.data.groups[split]
        parts.append([column[valid] for column in (values, store.labels, ids, groups)])
        places += [(split, row) for row in np.flatnonzero(valid).tolist()]
    values, labels, ids, groups = map(np.concatenate, zip(*parts, strict=True))
    return Labelled(values, labels, ids, groups, setup.config.group_by != NO_GROUPS), places
