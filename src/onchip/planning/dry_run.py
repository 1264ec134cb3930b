"""The setup that `train` would use, and its memory and time, without decoding or downloading."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NoReturn

import numpy as np

from onchip.config import TrainConfig
from onchip.core.files import cache_root
from onchip.data.dataset import Dataset
from onchip.data.examples import Arrays, Examples
from onchip.data.scan import fact_type
from onchip.data.sources import open_data
from onchip.data.sources.values import with_task
from onchip.data.store import MAX_MEMORY_BYTES, MAX_SCANNED, BuiltStore, Store
from onchip.hardware import chips
from onchip.hardware.target import Target
from onchip.models.network import TRAINING_PASSES
from onchip.models.pretrained import ModelFiles, hub_name, is_pretrained
from onchip.pipeline.prepare import build_setup
from onchip.pipeline.setup import RunSetup
from onchip.recipes import load, resolve
from onchip.runtime import notes
from onchip.runtime.classes import ImageClass
from onchip.runtime.errors import InputError
from onchip.runtime.preprocess import Preprocess
from onchip.storage.bucket import is_address
from onchip.training import memory
from onchip.training.memory import BatchSizeFinder, MemoryEstimate
from onchip.training.schedule import PhaseSchedule
from onchip.training.setup import TrainSetup

# The built-in data sets that would have to be downloaded: shape, classes, train and test counts.
BUILT_IN = {
    "mnist": ((28, 28, 1), 10, 60_000, 10_000),
    "fashion-mnist": ((28, 28, 1), 10, 60_000, 10_000),
    "cifar10": ((32, 32, 3), 10, 50_000, 10_000),
}
# A recipe is chosen by these.
_CIFAR10 = "airplane automobile bird cat deer dog frog horse ship truck"
_STORES = itertools.count()


def blank_dataset(
    name: str, shape: tuple[int, int, int], classes: int, train: int, test: int
) -> Dataset:
    """A data set of black images, which take no memory."""

    def split(count: int) -> Arrays:
        pixels = np.broadcast_to(np.uint8(0), (count, *shape))
        return Arrays(name, pixels, np.arange(count, dtype=np.int32) % classes)

    names = _CIFAR10.split() if name == "cifar10" else map(str, range(classes))
    return Dataset(
        source=name,
        format="blank",
        builtin=name if name in BUILT_IN else None,
        classes=tuple(ImageClass.of(str(number), text) for number, text in enumerate(names)),
        splits={"train": split(train), "test": split(test)},
    )


def empty_store(
    examples: Examples, rows: np.ndarray, preprocess: Preprocess, **_: Any
) -> BuiltStore:
    """The store that `build_store` would make if every image were readable."""
    kind: Literal["memory", "cache", "stream"] = "stream" if len(rows) > MAX_SCANNED else "cache"
    if isinstance(examples, Arrays):
        as_it_is = examples.pixels.shape[1:] == preprocess.shape and preprocess.crop_fraction == 1
        small = len(rows) * math.prod(preprocess.shape) <= MAX_MEMORY_BYTES
        kind = "memory" if as_it_is or small else "stream"
    first_id = np.uint64(next(_STORES) << 32)  # No two images may look like copies.
    store = Store(
        kind=kind,
        shape=preprocess.shape,
        examples=examples,
        rows=rows,
        labels=examples.labels[rows],
        load=_no_pixels,
        identify=lambda rows: rows.astype(np.uint64) + first_id,
    )
    return BuiltStore(store, np.zeros(len(rows), fact_type(False)))


def _no_pixels(rows: np.ndarray) -> NoReturn:
    raise AssertionError("a dry run has no pixels")


def dry_run(config: TrainConfig, target: Target) -> RunSetup:
    """What `build_setup` would return, with stores that hold no pixels."""
    dataset = _without_download(config.data)
    if not isinstance(dataset, Dataset):
        root = cache_root(config.cache)
        dataset = open_data(
            dataset, task=config.task, label=config.label, encoding=config.encoding, cache=root
        )
    elif config.label:
        raise InputError(f"{dataset.source} has no columns.", "Leave out --label.")
    elif config.task and config.task != dataset.task:
        dataset = with_task(dataset, config.task)
    config = dataclasses.replace(config, data=dataset, val=_without_download(config.val))
    recipe = config.recipe or resolve.choose(dataset, config, target.platform)[0]
    with _cached_only(config.model_name or load.load(recipe).model.pretrained):
        return build_setup(config, target, build=empty_store)


def _without_download(data: Any) -> Any:
    if isinstance(data, str) and is_address(data):
        raise InputError(
            f"{data} would have to be downloaded, and plan downloads nothing.",
            "Give a local copy. A part of it is enough to tell whether the step fits.",
        )
    if isinstance(data, str) and data in BUILT_IN:
        return blank_dataset(data, *BUILT_IN[data])
    return data


@contextlib.contextmanager
def _cached_only(weights: str | None) -> Iterator[None]:
    if not weights or Path(weights).expanduser().exists() or not is_pretrained(weights):
        yield
        return
    from huggingface_hub import constants

    weights = hub_name(weights)
    if not ModelFiles(weights).is_cached():
        raise InputError(
            f"The weights {weights} are not on this machine, and plan downloads nothing.",
            f"Fetch them once with `hf download {weights} --include '*.json' --include "
            "model.safetensors`, give their folder as --model, or pass --from-scratch.",
        )
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


@dataclasses.dataclass(frozen=True)
class RunEstimate:
    memory: MemoryEstimate
    """Of the most demanding program."""
    time_lower_bound_s: float | None
    """The matrix arithmetic at the chips' peak rate, which no run reaches."""


def estimate_run(setup: RunSetup, finder: BatchSizeFinder | None) -> RunEstimate:
    """The memory and time of `setup`. `finder` measures its phases on pixels, if it has any."""
    estimates, flops = [], 0.0
    if finder:
        estimates.append(finder.measure(finder.batch_size, setup.config.accumulate))
        flops += sum(_flops(setup, schedule, estimates[0]) for schedule in setup.schedules)
    if heads := len(setup.phases) - len(setup.schedules):
        notes.say("Compiling the network that computes features.")
        estimates.append(memory.estimate_program(setup.embedder.evaluator.compile))
        flops += heads * setup.forward_flops * sum(map(len, setup.stores.values()))
    chip = chips.chip_for(setup.target.devices[0].device_kind)
    peak = chip and chip.peak_flops[setup.target.precision] * len(setup.target.devices)
    return RunEstimate(memory.largest_estimate(estimates), flops / peak if peak else None)


def _flops(setup: TrainSetup, schedule: PhaseSchedule, need: MemoryEstimate) -> float:
    """The textbook count includes gradients that nobody needs, and the compiler's other work."""
    per_step: float = setup.forward_flops * TRAINING_PASSES * schedule.phase.batch_size
    if need.flops:
        per_step = min(per_step, need.flops * setup.config.accumulate * len(setup.target.devices))
    return per_step * (schedule.last - schedule.first)
