"""Runs a teacher once over the images, and compares it with its student at the end."""

import dataclasses
import statistics
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from onchip.core.files import cache_or_none
from onchip.data.store import Store
from onchip.features.embed import Embedder
from onchip.hardware.target import Target
from onchip.inference.forward import JaxForward
from onchip.models.registry import ARCHITECTURES
from onchip.runs.model import Model
from onchip.runtime.errors import InputError
from onchip.tasks import EvalResult, Outputs, task_of
from onchip.training.context import TrainContext
from onchip.training.setup import TrainSetup

TIMED_FRAMES = 15
LABEL_SHARE = 0.5


@dataclasses.dataclass(frozen=True)
class TeacherOutputs:
    targets: np.ndarray
    """Its answer for each training image, averaged with the label where there is one."""
    result: EvalResult
    """On the images that the student's result is over."""


def ask_teacher(setup: TrainSetup, context: TrainContext) -> TeacherOutputs:
    """Compute the answers of the teacher of `setup`, on the hosts and the clock of `context`."""
    assert setup.distillation
    teacher, stores = setup.distillation.teacher, setup.distillation.teacher_stores
    # The teacher's own run may have left its features in the cache.
    built_in = teacher.card.architecture in ARCHITECTURES and teacher.card.head == "logits"
    embedder = Embedder(
        teacher.card,
        setup.target,
        max(map(len, stores.values())),
        cache=cache_or_none(setup.config.cache),
        output="features" if built_in else "logits",
        fastest=setup.config.precision == "auto",
        clock=context.clock,
        group=context.group,
        on_start=lambda: context.use.start(setup.target),
    )
    found = {name: embedder((teacher.params, teacher.state), s) for name, s in stores.items()}
    logits = {split: values for split, (values, _) in found.items()}
    if built_in:
        layer = embedder.network.classifier
        kernel, bias = (teacher.params[f"{layer}.{name}"] for name in ("kernel", "bias"))
        logits = {split: values @ kernel + bias for split, values in logits.items()}
    if not all(np.isfinite(values).all() for values in logits.values()):
        raise InputError("The teacher's outputs are not finite.", "Try --precision float32.")
    task, split = task_of(teacher.card), setup.result_split
    labels, targets = stores[split].labels, teacher.card.label_space.activate(logits["train"])
    result = task.evaluate(
        [Outputs(np.arange(len(labels)), labels, logits[split], found[split].valid)]
    )
    known = task.targets(setup.stores["train"].labels)
    targets[: len(known)] += LABEL_SHARE * (known - targets[: len(known)])
    return TeacherOutputs(targets, result)


def compare_with_teacher(
    setup: TrainSetup, outputs: TeacherOutputs, student: Model
) -> dict[str, Any]:
    """`teacher` in the record of a finished run."""
    assert setup.distillation
    teacher, result, split = setup.distillation.teacher, outputs.result, setup.result_split
    interval = task_of(teacher.card).interval(result)
    return {
        **setup.distillation.record,
        "result": {**result.metrics, "interval": interval, "count": result.count},
        **_size_and_speed(teacher, None, setup.distillation.teacher_stores[split], setup.target),
        "student": _size_and_speed(student, setup.config.model, setup.stores[split], setup.target),
    }


def _size_and_speed(model: Model, module: Any, store: Store, target: Target) -> Mapping[str, float]:
    """A model's size, and its time for one image that is decoded already, on one local device."""

    forward = JaxForward(model, target.first_local, module)
    frame, seconds = store.read(np.arange(1)).pixels, []
    for _ in range(TIMED_FRAMES):  # The median leaves out the first, which compiles.
        began = time.perf_counter()
        forward(frame)
        seconds.append(time.perf_counter() - began)
    size = sum(weight.nbytes for weight in (model.params | model.state).values())
    return {"bytes": size, "ms_per_frame": 1000 * statistics.median(seconds)}
