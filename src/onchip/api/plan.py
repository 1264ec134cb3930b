"""`onchip plan`: compile a run's step for a TPU that has not been rented."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from onchip.benchmarking import prices
from onchip.config import TrainConfig
from onchip.hardware import chips
from onchip.planning.tpu_topology import tpu_topology
from onchip.results import PlanResult
from onchip.runtime import notes
from onchip.runtime.errors import InputError

if TYPE_CHECKING:
    from onchip.pipeline.setup import RunSetup

PathLike = str | os.PathLike[str]


def plan(
    data: Any,
    *,
    target: str,
    recipe: PathLike | None = None,
    model: Any = None,
    val: Any = None,
    epochs: float | None = None,
    max_steps: int | None = None,
    batch_size: int | None = None,
    image_size: int | None = None,
    precision: str = "auto",
    fine_tune: bool | None = None,
    from_scratch: bool = False,
    augment: str | None = None,
    accumulate: int = 1,
    pixels: str | None = None,
    model_classes: Any = None,
    model_config: PathLike | None = None,
    search: bool = True,
    task: str | None = None,
    label: str | None = None,
    encoding: str | None = None,
    bands: str | Sequence[int] | None = None,
) -> PlanResult:
    """Compile the training step for a TPU slice, which need not exist.

    Args:
        data: As for `train`, but not a bucket address. At most a sample of its images is decoded.
        target: The slice, such as "v5e-8".
        search: Find the largest batch that fits, with a few more compiles.
        recipe, model, val, epochs, max_steps, batch_size, image_size, precision, fine_tune,
            from_scratch, augment, accumulate, pixels, model_classes, model_config, task, label,
            encoding, bands: As for `train`.

    Returns:
        Whether the step `compiled` and `fits`, its `memory_bytes` and the `memory_limit_bytes` of a
        chip, the `largest_batch`, `time_lower_bound_s`, `cost_lower_bound`, and the slice's and the
        run's sizes.
    """
    settings = {name: value for name, value in locals().items() if name not in ("target", "search")}
    wanted = prices.tpu_slice(str(target))
    if wanted is None:
        raise InputError(
            f"--target {target!r} is not a TPU slice.",
            "Give a generation and a size, such as v5e-1, v5e-8, v6e-4, v2-8, v3-8, v4-8 or v5p-8.",
        )
    config = TrainConfig(**settings)
    offers = {kind: prices.lookup(target, spot=kind == "spot") for kind in ("on_demand", "spot")}
    with notes.collect() as messages:
        devices = tpu_topology(wanted.generation, wanted.chips, precision)
        from onchip.hardware import compile_cache
        from onchip.planning.dry_run import dry_run

        setup = dry_run(config, devices)
        with compile_cache.paused():
            found = _estimate(setup, wanted.chips, search)
    seconds = found["time_lower_bound_s"]
    return cast(
        PlanResult,
        {
            "target": target,
            "recipe": setup.recipe_name,
            "task": setup.card.task,
            **found,
            "cost_lower_bound": {kind: _cost(seconds, price) for kind, price in offers.items()},
            "notes": messages,
        },
    )


def _estimate(setup: "RunSetup", chip_count: int, search: bool) -> dict[str, Any]:
    from onchip.planning.dry_run import estimate_run
    from onchip.training.memory import BatchSizeFinder

    target, limit = setup.target, chips.memory_bytes(setup.target)
    per_chip = len(target.devices) // chip_count
    finder = BatchSizeFinder(setup, limit) if setup.schedules else None
    estimate = estimate_run(setup, finder)
    fits = estimate.memory.within(limit)
    largest = too_large = parts = None
    if search and finder:
        largest, too_large = finder.largest_batch()
        parts = finder.accumulate_to_fit(largest) if largest and not fits else None
    return {
        "compiled": estimate.memory.compiled,
        "fits": fits,
        "memory_bytes": estimate.memory.bytes and estimate.memory.bytes * per_chip,
        "memory_limit_bytes": limit * per_chip,
        "device_kind": target.devices[0].device_kind,
        "chips": chip_count,
        "devices": len(target.devices),
        "hosts": len({device.process_index for device in target.devices}),
        "precision": target.precision,
        "batch_size": (finder or setup.embedder.evaluator).batch_size,
        "accumulate": setup.config.accumulate,
        "steps": setup.schedules[-1].last if finder else 0,
        "data": {split: len(store) for split, store in setup.stores.items()},
        "largest_batch": largest,
        "too_large_batch": too_large,
        "accumulate_to_fit": parts,
        "time_lower_bound_s": estimate.time_lower_bound_s,
    }


def _cost(seconds: float | None, price: prices.Price | None) -> dict[str, Any] | None:
    if seconds is None or price is None:
        return None
    hourly = price.usd_per_hour
    return {"usd": seconds / 3600 * hourly, "usd_per_hour": hourly, "source": price.source}
