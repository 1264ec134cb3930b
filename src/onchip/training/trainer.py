"""The training loop over pixels."""

import dataclasses
import functools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from onchip.core.progress import waiting
from onchip.data.batches import to_device, to_host
from onchip.hardware.autotuning import compile_program
from onchip.hardware.target import Target
from onchip.inference.evaluate import Evaluator
from onchip.models.network import TRAINING_PASSES
from onchip.runs.folder import Checkpoint
from onchip.runs.model import Variables
from onchip.runtime.threads import prefetch
from onchip.training import checkpoint
from onchip.training.callbacks import PhaseInfo
from onchip.training.checkpoint import CheckpointWriter
from onchip.training.context import TrainContext
from onchip.training.history import History
from onchip.training.loader import DeviceLoader
from onchip.training.metrics import MetricsBuffer
from onchip.training.receipt import Speed
from onchip.training.schedule import PhaseSchedule
from onchip.training.setup import PhaseSetup, TrainSetup
from onchip.training.signals import Stop
from onchip.training.step import State, StepInputs


@dataclasses.dataclass(frozen=True)
class CompiledPhase:
    """A phase that is ready to run."""

    source: PhaseSetup
    """What it was compiled from."""
    programs: dict[int, Any]
    """By the number of steps that each takes."""
    loader: DeviceLoader
    state: State
    """Its first, on the devices. Running a program uses it up."""

    @property
    def schedule(self) -> PhaseSchedule:
        return self.loader.schedule

    @property
    def evaluator(self) -> Evaluator:
        return self.source.evaluator


def compile_phase(
    phase: PhaseSetup, context: TrainContext, variables: Variables, resumed: Checkpoint | None
) -> CompiledPhase:
    """Compile a phase, and put its data and first state on the devices.

    Args:
        phase: What to compile.
        context: The clock.
        variables: The weights to start from.
        resumed: A checkpoint of this phase, to start from instead.

    Returns:
        The phase, ready to run.
    """
    setup, clock = phase.setup, context.clock
    state = phase.step.new_state(variables, setup.recipe.seed, phase.schedule.first)
    if resumed:
        state = checkpoint.restore_state(resumed, state)
    # Tracing holds Python's lock and compiling does not, so the programs compile side by side.
    pool = ThreadPoolExecutor(3, thread_name_prefix="onchip-compile")
    try:
        with clock.doing("compile"), waiting("compiling"):
            step_flops, evaluation_flops = phase.total_flops()
            steps = {
                n: pool.submit(compile_program, phase.lower(n), setup.target, step_flops)
                for n in phase.dispatch_lengths()
            }
            evaluator = pool.submit(phase.evaluator.compile, evaluation_flops)
            init = None if resumed else pool.submit(phase.step.lower_init().compile)
            with clock.doing("data"):
                phase.loader.load()
                phase.evaluator.keep(setup.stores[setup.monitored_split])
            evaluator.result()
            state = on_devices(state, setup.target, init.result() if init else None)
            programs = {length: program.result() for length, program in steps.items()}
            return CompiledPhase(phase, programs, phase.loader, state)
    finally:
        pool.shutdown(wait=False)


def on_devices(state: State, target: Target, init_optimizer: Any = None) -> State:
    """A copy of `state` on `target`. `init_optimizer`, if given, makes its optimiser state."""
    if init_optimizer:
        state = state._replace(optimizer=None)
    # Without the copy, a step on a CPU would write to the caller's arrays.
    state = to_device(jax.tree.map(np.array, state), target.replicated)
    return state._replace(optimizer=init_optimizer(state.params)) if init_optimizer else state


class Trainer:
    """Takes one phase from its current step to its last, or until a callback stops it.

    Args:
        setup: What to train.
        phase: The compiled phase.
        context: The hosts, signals, clock and device monitor.
        history: Is given the logs and the evaluations.
        checkpoints: Is given the state when a checkpoint is due, at a signal, and at the end.
    """

    def __init__(
        self,
        setup: TrainSetup,
        phase: CompiledPhase,
        context: TrainContext,
        history: History,
        checkpoints: CheckpointWriter,
    ) -> None:
        self._setup, self._phase, self._context = setup, phase, context
        self._history, self._checkpoints = history, checkpoints
        self.state = phase.state
        self.step = int(phase.state.step)
        """How many steps have been dispatched, over the whole run."""
        self._not_run_yet = set(phase.programs)

    def run(self) -> None:
        """Take the steps. Afterwards `state` and `step` are the last ones."""
        setup, context, history = self._setup, self._context, self._history
        schedule, loader = self._phase.schedule, self._phase.loader
        longest = max(self._phase.programs)
        self._announce()
        context.use.start(setup.target)
        self._metrics = MetricsBuffer(schedule, self.step, context.clock, setup.task.step_metric)
        with (
            context.signals.held(),
            context.clock.doing("steps"),
            prefetch(loader.block, loader.block_starts(self.step)) as blocks,
        ):
            try:
                if schedule.evaluates_at(self.step):  # A checkpoint precedes its step's evaluation.
                    self.evaluate()
                block_end = next_evaluation = self.step
                while self.step < schedule.last and not history.stopped:
                    if self.step == block_end:
                        inputs = self._wait_for(next(blocks))
                        block_end = loader.block_starts(self.step).start + loader.block_steps
                    if self.step == next_evaluation:
                        next_evaluation = schedule.next_evaluation(self.step)
                    room = min(block_end, next_evaluation) - self.step
                    self._dispatch(inputs, longest if longest <= room else 1)
                    history.poll()
                    if self._checkpoints.due():
                        self._save_checkpoint()
                    if self.step == next_evaluation:
                        self.evaluate()
            except Stop:
                self._save_checkpoint()
                raise
            else:
                self._save_checkpoint()
            finally:
                if speed := self._metrics.images_per_s():
                    context.use.speed = Speed(speed, setup.forward_flops * TRAINING_PASSES)

    def evaluate(self) -> None:
        """Score the current weights on the monitored split."""
        self._flush_metrics()
        schedule, evaluator, use = self._phase.schedule, self._phase.evaluator, self._context.use
        variables = self.state.variables
        self._history.evaluate(
            evaluator.run(variables, self._setup.stores[self._setup.monitored_split]),
            functools.partial(to_host, variables),
            self.step,
            schedule.epoch(self.step),
            schedule.phase.schedule.lr,
        )
        use.devices = use.devices or set(evaluator.devices_used)

    def _announce(self) -> None:
        schedule = self._phase.schedule
        info = PhaseInfo(
            step=self.step,
            first_step=schedule.first,
            last_step=schedule.last,
            epochs=schedule.epoch(schedule.last),
            batch_size=schedule.phase.batch_size,
            inputs=schedule.phase.inputs,
        )
        self._history.start_phase(info)

    def _wait_for(self, block: Future[StepInputs]) -> StepInputs:
        if block.done():
            return block.result()
        self._flush_metrics()  # Only the time after the device has gone idle counts as waiting.
        with self._context.clock.doing("waiting"):
            return block.result()

    def _dispatch(self, inputs: StepInputs, steps: int) -> None:
        programs = self._phase.programs
        with jax.profiler.StepTraceAnnotation("train", step_num=self.step):
            self.state, metrics = programs[steps](self.state, inputs)
            self.step += steps
            self._metrics.add(metrics)
            if steps not in self._not_run_yet:
                self._flush_metrics(keep=1)
                return
            self._not_run_yet.remove(steps)
            self._context.use.devices |= metrics.sharding.device_set
            self._flush_metrics()
            if steps == max(programs):
                self._metrics.restart_timing()

    def _flush_metrics(self, keep: int = 0) -> None:
        for log in self._metrics.flush(keep):
            self._history.log(log)

    def _save_checkpoint(self) -> None:
        self._flush_metrics()
        with self._context.clock.doing("checkpoints"):
            state, index = to_host(self.state), self._phase.schedule.index
            self._checkpoints.save(checkpoint.encode(state, index, self._history.best))
