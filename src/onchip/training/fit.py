"""Takes a job through its phases, then picks, calibrates, saves and scores the model."""

import dataclasses
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from onchip.hardware.monitors import DeviceMonitor
from onchip.runs import formats
from onchip.runs.folder import Checkpoint
from onchip.runs.model import Model, Weights
from onchip.training import features, scores, state
from onchip.training.callbacks import Evaluated, PhaseStarted, Weighed
from onchip.training.flops import TRAINING_PASSES
from onchip.training.job import Stage, TrainSetup
from onchip.training.loop import Loop, Surroundings
from onchip.training.metrics import Diverged
from onchip.training.schedule import PhaseSchedule
from onchip.training.scores import EvalResult
from onchip.training.state import State

Variables = tuple[Weights, Weights]


@dataclasses.dataclass(frozen=True)
class Best:
    step: int
    accuracy: float
    loss: float
    weights: Variables


@dataclasses.dataclass(frozen=True)
class Speed:
    """Of images through the whole network. Steps on stored features would flatter it."""

    images_per_s: float
    flops_per_image: int


@dataclasses.dataclass(frozen=True)
class Outcome:
    model: Model
    step: int
    """Where the model's weights are from."""
    answers: EvalResult


class Trainer:
    def __init__(self, job: TrainSetup, around: Surroundings, witness: DeviceMonitor) -> None:
        self.job, self.around, self.witness = job, around, witness
        self.speed: Speed | None = None
        self._best: Best | None = None
        self._latest: EvalResult | None = None
        self._watching = False

    def fit(self, start: Variables | Checkpoint, keep: Callable[[Model], None]) -> Outcome:
        """Train from weights or a checkpoint. `keep` gets the model before it is scored."""
        courses = self.job.courses
        resumed = start if isinstance(start, Checkpoint) else None
        weights = self._resume(start) if isinstance(start, Checkpoint) else start
        try:
            for index in range(resumed.header["phase"] if resumed else 0, len(courses)):
                stage = self._stage(courses[index], weights)
                weights = self._train(stage, index, weights, resumed)
                resumed = None
        finally:
            self.witness.stop()
        return self._finish(stage, weights, keep)

    def _resume(self, checkpoint: Checkpoint) -> Variables:
        def pair(prefix: str) -> Variables:
            stored = formats.strip_prefix(prefix, checkpoint.tensors)
            return formats.strip_prefix("params", stored), formats.strip_prefix(
                "statistics", stored
            )

        if best := checkpoint.header["best"]:
            self._best = Best(**best, weights=pair("best"))
        return pair("state")

    def _stage(self, course: PhaseSchedule, weights: Variables) -> Stage:
        job, clock = self.job, self.around.clock
        if course.phase.inputs == "pixels":
            return job.on_pixels(course)
        if self._best and self._best.step <= course.first:
            self._best = None  # Its classifier belongs to other features than these.
        with clock.doing("compile"):
            extractor = features.extractor_for(job)
            extractor.compile()
        self._watch()
        before = clock.stepping()
        with clock.doing("steps"):
            on_device = state.to_device(weights, job.target.replicated)
            extracted = features.extract(job, extractor, on_device, self.around.emit)
        images = sum(map(len, extracted.values()))
        self.speed = Speed(images / (clock.stepping() - before), job.forward_flops)
        self.around.placed.update(extractor.placed)
        return features.on_features(job, course, extracted)

    def _train(
        self, stage: Stage, index: int, weights: Variables, resumed: Checkpoint | None
    ) -> Variables:
        course, phase = stage.course, stage.course.phase
        first = state.fresh(phase, *weights, self.job.recipe.seed, course.first)
        if resumed:
            first = state.restore(first, formats.strip_prefix("state", resumed.tensors))
        loop = Loop(
            programs=self._compile(stage, first),
            feed=stage.feed,
            state=state.to_device(first, self.job.target.replicated),
            step=int(first.step),
            around=self.around,
            evaluate=lambda now, step: self._evaluate(stage, now, step),
            save=lambda now, step: self._save(index, now, step),
        )
        self.around.emit(
            PhaseStarted(
                step=loop.step,
                first_step=course.first,
                last_step=course.last,
                epochs=course.epoch(course.last),
                batch_size=phase.batch_size,
                inputs=phase.inputs,
            )
        )
        self._watch()
        try:
            loop.run()
        finally:
            if phase.inputs == "pixels" and (rate := loop.tally.images_per_s()):
                self.speed = Speed(rate, self.job.forward_flops * TRAINING_PASSES)
        return state.to_host(loop.state.weights)

    def _compile(self, stage: Stage, first: State) -> dict[int, Any]:
        """Tracing holds Python's lock and compiling does not, so the programs overlap."""
        pool = ThreadPoolExecutor(3, thread_name_prefix="onchip-compile")
        try:
            with self.around.clock.doing("compile"):
                steps = {
                    n: pool.submit(stage.lower(first, n).compile) for n in stage.dispatch_lengths()
                }
                evaluator = pool.submit(stage.evaluator.compile)
                with self.around.clock.doing("data"):
                    stage.feed.load()
                    stage.evaluator.keep(stage.sources[self.job.watched_split])
                evaluator.result()
                return {length: program.result() for length, program in steps.items()}
        finally:
            pool.shutdown(wait=False)

    def _watch(self) -> None:
        if not self._watching:
            self.witness.start()
        self._watching = True

    def _evaluate(self, stage: Stage, now: State, step: int) -> None:
        split, began = self.job.watched_split, time.perf_counter()
        with self.around.signals.held(False):
            found = scores.answers(stage.evaluator.batches(now.weights, stage.sources[split]))
        speed = found.count / (time.perf_counter() - began)
        if not math.isfinite(found.loss):
            raise Diverged(f"the {split} loss was {found.loss}", step, stage.course)
        self._latest, best = found, self._best
        self.around.placed.update(() if self.around.placed else stage.evaluator.placed)
        better = best is None or (found.accuracy, -found.loss) > (best.accuracy, -best.loss)
        if self.job.recipe.validation.keep_best and better:
            self._best = Best(step, found.accuracy, found.loss, state.to_host(now.weights))
        scored = {"loss": found.loss, "accuracy": found.accuracy, "images_per_s": speed}
        epoch = stage.course.epoch(step)
        self.around.emit(Evaluated(step=step, epoch=epoch, split=split, **scored))
        self.around.emit(Weighed(step=step, weights=lambda: state.to_host(now.weights)))

    def _save(self, phase: int, now: State, step: int) -> None:
        stored = formats.add_prefix("state", state.flatten(state.to_host(now)))
        header: dict[str, Any] = {"phase": phase, "best": None}
        if best := self._best:
            header["best"] = {"step": best.step, "accuracy": best.accuracy, "loss": best.loss}
            stored |= formats.add_prefix("best/params", best.weights[0])
            stored |= formats.add_prefix("best/statistics", best.weights[1])
        self.around.saver.save(Checkpoint(step, header, stored))

    def _finish(self, stage: Stage, weights: Variables, keep: Callable[[Model], None]) -> Outcome:
        job, clock = self.job, self.around.clock
        step, card = stage.course.last, job.card
        if self._best:
            step, weights = self._best.step, self._best.weights
        if not formats.all_finite(weights[0] | weights[1]):
            raise Diverged("the weights were not finite", step, stage.course)
        on_device = state.to_device(weights, job.target.replicated)

        def batches(split: str) -> Any:
            return stage.evaluator.batches(on_device, stage.sources[split])

        with clock.doing("evaluation"):
            if job.recipe.validation.calibrate:
                card = dataclasses.replace(
                    card, temperature=scores.best_temperature(batches("val"))
                )
            model = Model(card, *weights)
            with clock.doing("saving"):
                keep(model)
            unchanged = step == stage.course.last and card.temperature == 1
            if self._latest and unchanged and job.result_split == job.watched_split:
                return Outcome(model, step, self._latest)
            return Outcome(model, step, scores.answers(batches(job.result_split), card.temperature))
