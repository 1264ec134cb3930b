"""Runs a recipe's phases in order: fits a head, or trains layers."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from onchip.data.batches import to_device, to_host
from onchip.data.skipped import Skipped
from onchip.data.store import Store, build_store
from onchip.inference.evaluate import Evaluator
from onchip.pipeline.anomalies import StoredPatches, store_patches
from onchip.pipeline.head import Head, fit_head
from onchip.pipeline.setup import RunSetup
from onchip.pipeline.teacher import TeacherOutputs, ask_teacher
from onchip.recipes.recipe import HeadPhase
from onchip.runs.folder import Checkpoint
from onchip.runs.model import ModelCard, Variables
from onchip.runtime import notes
from onchip.tasks import Outputs
from onchip.tasks.base import join
from onchip.training import checkpoint
from onchip.training.budget import TimeBudget
from onchip.training.callbacks import PhaseInfo
from onchip.training.checkpoint import CheckpointWriter
from onchip.training.context import TrainContext
from onchip.training.history import History
from onchip.training.setup import PhaseSetup
from onchip.training.trainer import CompiledPhase, Trainer, compile_phase


@dataclasses.dataclass(frozen=True)
class Layers:
    """The weights that a phase on pixels gave. Like a `Head`, it gives their outputs."""

    setup: RunSetup
    evaluator: Evaluator
    variables: Variables
    images: int
    """How many the phase trained on, counting repeats."""
    lr: float

    @property
    def card(self) -> ModelCard:
        return self.setup.card

    def logits(self, split: str) -> Iterator[Outputs]:
        """The outputs for one `split`."""
        return self.run(self.setup.stores[split], "logits")

    def features(self, split: str, rows: np.ndarray) -> np.ndarray:
        """The features of the readable images among some `rows` of a `split`."""
        store = self.plain_sample(rows) if split == "train" else self.setup.stores[split].take(rows)
        values, _, valid = join(self.run(store, "features"))
        return values.reshape(len(valid), -1)[valid, : self.feature_count]

    @property
    def feature_count(self) -> int:
        parts = self.setup.parts
        return parts.usual_width if parts else self.evaluator.feature_count or 0

    def run(self, store: Store, output: str) -> Iterator[Outputs]:
        """The "logits" or the "features" of the images of `store`."""
        on_device = to_device(self.variables, self.setup.target.replicated)
        return self.evaluator.run(on_device, store, output)

    def plain_sample(self, rows: np.ndarray) -> Store:
        """Some training images as a prediction sees them, without decoding all the others again."""
        setup = self.setup
        if setup.recipe.head_phases:
            return setup.plain_stores["train"].take(rows)
        sample = setup.stores["train"].take(rows)
        if not setup.recipe.augment.crop_area:
            return sample
        skipped = Skipped(2 * len(rows) + 1, strict=False, training=False)
        preprocess = setup.card.preprocess
        return build_store(
            sample.examples, sample.rows, preprocess, cache=None, skipped=skipped
        ).store


Fitted = Head | Layers | StoredPatches


@dataclasses.dataclass(frozen=True)
class Trained:
    """The best weights of a run, or its last."""

    weights: Fitted
    step: int
    """Of those weights."""
    teacher: TeacherOutputs | None


def run_phases(
    setup: RunSetup,
    context: TrainContext,
    start: Variables | Checkpoint,
    history: History,
    checkpoints: CheckpointWriter,
    budget: TimeBudget | None = None,
    on_head: Callable[[Head], None] = lambda head: None,
) -> Trained:
    """Train to the end of the recipe, or until a callback stops the run.

    Args:
        setup: What to train.
        context: The hosts, signals, clock and device monitor.
        start: The initial weights, or the checkpoint to resume from.
        history: Is given the logs and the evaluations.
        checkpoints: Is given the states to save.
        budget: Fixes the length of the last phase on pixels, if that is still to be done.
        on_head: Is given the head that the first phase fits, if it fits one.

    Returns:
        The weights to save.
    """
    resumed, first, step = None, 0, 0
    if isinstance(start, Checkpoint):
        resumed, first, step = start, start.header["phase"], start.step
        history.best, start = checkpoint.restore_best(start), checkpoint.restore_variables(start)
    teacher = ask_teacher(setup, context) if setup.distillation else None
    targets = teacher.targets if teacher else None
    variables: Variables = start
    weights: Fitted
    for index, phase in list(enumerate(setup.phases))[first:]:
        if isinstance(phase, HeadPhase):
            weights = _fit(setup, context, history, phase, variables, targets, step)
            if index == 0 and isinstance(weights, Head):
                on_head(weights)
        else:
            own_budget = budget if phase is setup.schedules[-1] else None
            if own_budget and own_budget.leaves_out(phase):
                break
            muon = checkpoint.muon_kernels(resumed) if resumed else None
            bound = PhaseSetup(setup, phase, targets, muon)
            compiled = compile_phase(bound, context, variables, resumed)
            compiled = own_budget.fitted(compiled) if own_budget else compiled
            trainer = Trainer(setup, compiled, context, history, checkpoints)
            weights, step = _train(setup, trainer, compiled, history), trainer.step
        variables, resumed = weights.variables, None
        if history.stopped:
            break
    if history.stopped and setup.schedules and step < (last := setup.schedules[-1].last):
        notes.note(f"A callback stopped the run at step {step:,} of {last:,}.")
    if history.best:
        weights, step = (
            dataclasses.replace(weights, variables=history.best.variables),
            history.best.step,
        )
    return Trained(weights, step, teacher)


def _fit(
    setup: RunSetup,
    context: TrainContext,
    history: History,
    phase: HeadPhase,
    variables: Variables,
    targets: np.ndarray | None,
    step: int,
) -> Head | StoredPatches:
    images = len(setup.sources["train"])
    steps = {"step": step, "first_step": step, "last_step": step}
    history.start_phase(PhaseInfo(**steps, epochs=0, batch_size=images, inputs=phase.inputs))
    head = (
        store_patches(setup, context, variables)
        if setup.card.task == "anomaly"
        else fit_head(setup, context, phase, variables, targets)
    )
    history.best = None  # Its classifier belongs to other features than these.
    history.evaluate(head.logits(setup.monitored_split), lambda: head.variables, step, 0, None)
    return head


def _train(setup: RunSetup, trainer: Trainer, phase: CompiledPhase, history: History) -> Layers:
    trainer.run()
    if history.stopped and (history.latest is None or history.latest[0] != trainer.step):
        trainer.evaluate()
    schedule, variables = phase.schedule, to_host(trainer.state.variables)
    images = (schedule.last - schedule.first) * schedule.phase.batch_size
    return Layers(setup, phase.evaluator, variables, images, schedule.phase.schedule.lr)
