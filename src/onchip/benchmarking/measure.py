"""Times the training loop: on random pixels for a while, or on data until an accuracy."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from onchip.benchmarking.trials import SUITE, Trial
from onchip.core.errors import InputError, OnchipError
from onchip.core.images import ImageClass, Preprocess
from onchip.data.prepare import CROP_MARGIN
from onchip.hardware import chips
from onchip.hardware.monitors import DeviceMonitor, monitor_for
from onchip.hardware.target import Target
from onchip.models.registry import build
from onchip.recipes import load, resolve
from onchip.recipes.recipe import Recipe
from onchip.runs.model import ModelCard
from onchip.training import receipt, state
from onchip.training.callbacks import Evaluated, Event, Listener, Trained
from onchip.training.checkpoint import Saver
from onchip.training.clock import Clock
from onchip.training.fit import Speed, Trainer, Variables
from onchip.training.flops import TRAINING_PASSES
from onchip.training.job import LONG_DISPATCH, TrainSetup
from onchip.training.loop import Loop, Surroundings
from onchip.training.metrics import Diverged
from onchip.training.signals import Signals

CLASSES = 10
SMALL_IMAGE, CIFAR_IMAGE = (28, 28, 1), (32, 32, 3)
"""For recipes that take their image size from the data."""
DATA_BYTES = 32 << 20
ENDLESS = LONG_DISPATCH * 10**7
GENTLE_RATE = 1e-4
"""Random labels must not make the loss diverge. Rates are data, so the program is the same."""


@dataclasses.dataclass(frozen=True)
class Noise:
    pixels: np.ndarray
    labels: np.ndarray
    kind: str = "memory"

    def __len__(self) -> int:
        return len(self.pixels)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pixels.shape[1:]

    def read(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.pixels[rows], self.labels[rows], np.ones(len(rows), np.float32)


def synthetic_job(trial: Trial, target: Target) -> tuple[TrainSetup, Variables]:
    """The job, which has one endless phase that never evaluates, and its first weights."""
    name = str(trial.recipe)
    recipe = resolve.share_evenly(_endless(load.load(name), trial), len(target.devices), 1)
    count = SUITE[name].classes if name in SUITE else CLASSES
    classes = tuple(ImageClass.of(str(number)) for number in range(count))
    usual = CIFAR_IMAGE if "cifar" in Path(name).name.lower() else SMALL_IMAGE
    card, weights = _model(recipe, classes, usual)
    job = TrainSetup(
        recipe=recipe,
        card=card,
        network_for=functools.partial(build, card),
        stores={"train": _noise(recipe, card.preprocess, count)},
        target=target,
    )
    return job, weights or job.first_weights()


def _endless(recipe: Recipe, trial: Trial) -> Recipe:
    """The last phase that trains on pixels, at the same image size on every device."""
    phases = [phase for phase in recipe.phase if phase.inputs == "pixels"]
    if not phases:
        raise InputError(
            f"Every phase of {trial.recipe} trains on stored features, so it has no step to time.",
            "Give DATA and --target-accuracy to time the whole recipe.",
        )
    last = phases[-1]
    phase = dataclasses.replace(
        last,
        epochs=None,
        steps=ENDLESS,
        evaluate_every=ENDLESS,
        batch_size=trial.batch_size or last.batch_size,
        schedule=dataclasses.replace(last.schedule, rate=GENTLE_RATE, for_batch=None, warmup=0.0),
    )
    size = trial.image_size or recipe.input.size
    wanted = dataclasses.replace(recipe.input, size=size, cpu_size=None)
    return dataclasses.replace(recipe, input=wanted, phase=(phase,))


def _model(
    recipe: Recipe, classes: tuple[ImageClass, ...], usual: resolve.ImageShape
) -> tuple[ModelCard, Variables | None]:
    choice = recipe.model
    if choice.pretrained:
        from onchip.models.pretrained import load_pretrained
        from onchip.models.registry import with_classes

        model = load_pretrained(choice.pretrained)
        preprocess = resolve.preprocess_for(recipe.input, None, model.card.preprocess)
        card = dataclasses.replace(model.card, preprocess=preprocess)
        model = with_classes(dataclasses.replace(model, card=card), classes, recipe.seed)
        return model.card, (model.params, model.state)
    if choice.architecture == "keras":
        raise InputError(
            "This recipe has no model of its own, so it has no step to time.",
            "Train your Keras model on each machine, and give the runs to `onchip compare`.",
        )
    small = (recipe.input.size or 0) <= resolve.SMALL_SIDE
    card = ModelCard(
        architecture=str(choice.architecture),
        options=choice.options,
        head=choice.two_class_head if len(classes) == 2 else "logits",
        classes=classes,
        preprocess=resolve.preprocess_for(recipe.input, usual if small else None, None),
    )
    return card, None


def _noise(recipe: Recipe, preprocess: Preprocess, classes: int) -> Noise:
    height, width, channels = preprocess.shape
    if recipe.augment.crop_area and max(height, width) > resolve.SMALL_SIDE:
        height, width = round(height * CROP_MARGIN), round(width * CROP_MARGIN)
    shape = height, width, channels
    count = max(2, DATA_BYTES // math.prod(shape))
    rng = np.random.default_rng(recipe.seed)
    pixels = rng.integers(0, 256, (count, *shape), np.uint8)
    return Noise(pixels, rng.integers(0, classes, count, np.int32))


Tell = Callable[[str], None]
"""Takes what the process is doing, for the report of a process that runs out of time."""

FLOPS_BETWEEN_MARKS = 2e9
"""Light steps are marked less often, so that marking does not slow them."""
ENOUGH_BLOCKS, FEWEST_BLOCKS = 3, 2
TIME_TO_REPORT_S = 1.5


class _Enough(BaseException):
    """Leaves the loop from a listener."""


def time_steps(
    job: TrainSetup,
    weights: Variables,
    clock: Clock,
    tell: Tell,
    *,
    seconds: float,
    deadline: float,
) -> dict[str, Any]:
    """Time the job's steps for `seconds`, or for as long as a spread needs, until `deadline`."""
    batch_size = job.recipe.phase[0].batch_size
    flops = job.forward_flops * TRAINING_PASSES
    marks: list[receipt.Mark] = []

    def listen(event: Event) -> None:
        if isinstance(event, Trained):
            marks.append((time.perf_counter(), event.step))
            if _enough(marks, seconds, deadline - time.time()):
                raise _Enough

    tell("compiling")
    with clock.doing("compile"):
        loop, cached = _compiled(job, weights, _surroundings(clock, listen), flops * batch_size)
    tell(f"taking steps, after {clock.spent()['compile']:.0f} s of compiling")
    witness = monitor_for(job.target)
    witness.start()
    with contextlib.suppress(_Enough):
        loop.run()
    with clock.doing("steps"):
        jax.block_until_ready(loop.state)
    witness.stop()
    if len(blocks := receipt.seconds_per_step(marks)) < FEWEST_BLOCKS:
        raise OnchipError(f"The budget ran out after {loop.step} steps, too few to time.")
    samples = [1000 * block for block in blocks]
    ms_per_step = receipt.spread(samples)
    speed = Speed(1000 * batch_size / ms_per_step["median"], flops)
    found = _describe(job, loop.around, witness, speed, loop.step)
    energy = found["receipt"].get("energy_j")
    return found | {
        "ms_per_step": ms_per_step,
        "samples_ms": samples,
        "compile_cached": cached,
        "joules_per_image": energy / (loop.step * batch_size) if energy else None,
    }


def _enough(marks: list[receipt.Mark], seconds: float, left: float) -> bool:
    if len(marks) < 2:
        return False
    # One more mark, and the dispatch that is under way by then, must end before the deadline.
    if left < 2 * (marks[-1][0] - marks[-2][0]) + TIME_TO_REPORT_S and len(marks) > 3:
        return marks[-1][0] - marks[1][0] > 5 * receipt.SHORTEST_BLOCK_S
    timed = marks[-1][0] - marks[0][0]
    return timed >= seconds and len(receipt.seconds_per_step(marks)) >= ENOUGH_BLOCKS


def _compiled(
    job: TrainSetup, weights: Variables, around: Surroundings, step_flops: int
) -> tuple[Loop, bool]:
    """The loop with the one program that it needs, and whether that came from the cache."""
    course = job.courses[0]
    length = max(job.on_pixels(course).dispatch_lengths())
    gap = length * max(1, min(100, int(FLOPS_BETWEEN_MARKS // max(1, step_flops))))
    phase = dataclasses.replace(course.phase, log_every=gap)
    stage = job.on_pixels(dataclasses.replace(course, phase=phase))
    first = state.fresh(phase, *weights, job.recipe.seed, 0)
    lowered, events = stage.lower(first, length), set()
    jax.monitoring.register_event_listener(lambda event, **_: events.add(event))
    program = lowered.compile()
    cached = "/jax/compilation_cache/cache_hits" in events
    _check_room(program, job)
    with around.clock.doing("data"):
        stage.feed.load()
        on_device = state.to_device(first, job.target.replicated)
    loop = Loop(
        programs={length: program},
        feed=stage.feed,
        state=on_device,
        step=0,
        around=around,
        evaluate=lambda *_: None,
        save=lambda *_: None,
    )
    return loop, cached


def _check_room(program: Any, job: TrainSetup) -> None:
    """An accelerator refuses a step that is too large. A CPU would swap, or lose other work."""
    if job.target.platform != "cpu" or (analysis := program.memory_analysis()) is None:
        return
    needed = analysis.temp_size_in_bytes + analysis.argument_size_in_bytes
    if needed > (room := chips.memory_bytes(job.target)):
        raise OnchipError(
            f"A step needs {needed / 1e9:.1f} GB of memory, and there are {room / 1e9:.1f}.",
            "Lower --batch-size.",
        )


def time_to_accuracy(
    job: TrainSetup, weights: Variables, clock: Clock, tell: Tell, accuracy: float
) -> dict[str, Any]:
    """Train until the first evaluation at `accuracy`. The clocks leave evaluation out."""
    outcome: dict[str, Any] = dict.fromkeys(("cold_s", "warm_s", "reason"))
    outcome |= {"reached": False, "accuracy": 0.0, "split": job.watched_split, "step": 0}

    def listen(event: Event) -> None:
        if not isinstance(event, Evaluated):
            return
        outcome.update(step=event.step, accuracy=max(outcome["accuracy"], event.accuracy))
        if event.accuracy >= accuracy:
            cold = clock.total() - clock.spent()["evaluation"]
            outcome.update(reached=True, cold_s=cold, warm_s=clock.stepping())
            raise _Enough
        tell(f"training, with at best {outcome['accuracy']:.2%} by step {event.step:,}")

    tell("compiling, or training up to the first evaluation")
    around = _surroundings(clock, listen)
    trainer = Trainer(job, around, monitor_for(job.target))
    try:
        trainer.fit(weights, lambda model: None)
    except _Enough:
        pass
    except Diverged as error:
        if not around.placed:
            raise
        outcome["reason"] = error.cause
    found = _describe(job, around, trainer.witness, trainer.speed, outcome["step"])
    return found | {"outcome": outcome}


def _surroundings(clock: Clock, listen: Listener) -> Surroundings:
    nowhere = Saver(lambda checkpoint: None, math.inf, 0)
    return Surroundings(clock=clock, signals=Signals(), saver=nowhere, emit=listen)


def _describe(
    job: TrainSetup, around: Surroundings, witness: DeviceMonitor, speed: Speed | None, steps: int
) -> dict[str, Any]:
    """The work and its receipt, under the keys that a run's record has for them."""
    placed = sorted(around.placed, key=lambda device: device.id)
    seconds = around.clock.spent()
    stretch = receipt.describe_attempt(job.target, placed, witness.testimony(placed), speed)
    # What held the steps back. Start-up and compiling would swamp any trial this short.
    stepping = {key: spent * (key in ("steps", "waiting")) for key, spent in seconds.items()}
    return {
        "batch_size": job.recipe.phase[-1].batch_size,
        "steps": steps,
        "images_per_s": stretch["images_per_s"],
        "compile_s": seconds["compile"],
        "peak_memory_bytes": stretch.get("peak_memory_bytes"),
        "share_of_peak": stretch["share_of_peak"],
        "receipt": stretch
        | {"seconds": seconds, "bottleneck": receipt.bottleneck(stretch | {"seconds": stepping})},
        "model": {
            "architecture": job.card.architecture,
            "input": list(job.card.preprocess.shape),
            "parameters": sum(shape.size for shape in job.network.shapes[0].values()),
        },
        "settings": dataclasses.asdict(job.recipe),
    }
