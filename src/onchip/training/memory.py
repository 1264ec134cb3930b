"""Estimates the memory that a step needs from the compiler, and finds batch sizes that fit."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from onchip.data import batches
from onchip.hardware import chips
from onchip.recipes.recipe import MAX_BATCH
from onchip.runtime import notes
from onchip.runtime.errors import OnchipError
from onchip.training.setup import PhaseSetup, TrainSetup

_UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


@dataclasses.dataclass(frozen=True)
class MemoryEstimate:
    compiled: bool
    """False where the compiler refused for lack of memory."""
    bytes: int | None
    """None where it refused without saying how much it wanted."""
    fixed_bytes: int = 0
    """The part that the step is given: weights, optimiser state and data."""
    flops: float | None = None
    """On one device, with the body of each loop counted once."""

    def within(self, room: float) -> bool:
        return self.compiled and self.bytes is not None and self.bytes <= room


def largest_estimate(estimates: Iterable[MemoryEstimate]) -> MemoryEstimate:
    return max(estimates, key=lambda one: (not one.compiled, one.bytes or 0))


def is_out_of_memory(failure: BaseException) -> bool:
    pattern = "RESOURCE_EXHAUSTED|out.of.memory|ALLOC_FAILED"
    from_jax = isinstance(failure, jax.errors.JaxRuntimeError | ValueError)
    return from_jax and re.search(pattern, str(failure), re.IGNORECASE) is not None


def estimate_phase(phase: PhaseSetup) -> MemoryEstimate:
    """Of a phase's step, with the validation images that stay on the device."""
    target, scored = phase.setup.target, phase.setup.stores[phase.setup.monitored_split]
    kept = 0
    if batches.fits_on_device(scored, target):
        kept = batches.size_in_bytes(scored) // len(target.devices)
    # Autotuning would run each convolution at full size, on a GPU that is short of memory.
    # Sharing it among hosts would wait for those that have not run out.
    untuned = {"xla_gpu_autotune_level": 0, "xla_gpu_shard_autotuning": False}
    options: Any = untuned if target.platform == "gpu" else None
    return estimate_program(lambda: phase.lower().compile(options), kept)


def estimate_program(compile: Callable[[], Any], other_bytes: int = 0) -> MemoryEstimate:
    """`other_bytes` is what else the device holds while the program runs."""
    try:
        program = compile()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not is_out_of_memory(error):
            raise
        wanted = requested_bytes(str(error))
        return MemoryEstimate(False, wanted and wanted + other_bytes)
    stats = program.memory_analysis()
    if stats is None:
        return MemoryEstimate(True, None)
    given = stats.argument_size_in_bytes
    summed = given + stats.output_size_in_bytes - stats.alias_size_in_bytes
    # Either figure can leave out the temporaries, depending on the compiler.
    need = max(summed + stats.temp_size_in_bytes, getattr(stats, "peak_memory_in_bytes", 0))
    need += stats.generated_code_size_in_bytes
    flops = (program.cost_analysis() or {}).get("flops")
    return MemoryEstimate(True, need + other_bytes, given + other_bytes, flops)


def requested_bytes(message: str) -> int | None:
    """From the TPU compiler's out-of-memory error, in its present wording or its older one."""
    size = r"(\d+(?:\.\d+)?)([BKMGT])(?:\) exceeds available HBM| of \S+ hbm)"
    found = re.search(size, message)
    return round(float(found[1]) * _UNITS[found[2]]) if found else None


HEADROOM = 0.8
"""Advice leaves the rest for fragmentation, prefetched batches, and libraries' work space."""
MAX_COMPILES = 4
_SIZES_PER_DEVICE = sorted({1, *(factor << power for factor in (2, 3) for power in range(16))})
"""The examples per device to try: 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""


class BatchSizeFinder:
    """Measures a setup as `--batch-size` and `--accumulate` would change it, once for each pair."""

    def __init__(self, setup: TrainSetup, room: float) -> None:
        self.setup, self.room = setup, room
        self.batch_size = setup.recipe.pixel_phases[-1].batch_size
        self.tried: dict[tuple[int, int], MemoryEstimate] = {}

    def measure(self, batch_size: int, accumulate: int) -> MemoryEstimate:
        """Of the most demanding phase that trains on pixels."""
        if (batch_size, accumulate) not in self.tried:
            parts = f" in {accumulate} parts" * (accumulate > 1)
            notes.say(f"Compiling the step for a batch of {batch_size:,}{parts}.")
            recipe = self.setup.recipe.with_last_pixel_phase(batch_size=batch_size)
            config = dataclasses.replace(self.setup.config, accumulate=accumulate, recipe=None)
            setup = dataclasses.replace(self.setup, recipe=recipe, config=config)
            found = [estimate_phase(PhaseSetup(setup, schedule)) for schedule in setup.schedules]
            self.tried[batch_size, accumulate] = largest_estimate(found)
        return self.tried[batch_size, accumulate]

    def largest_batch(self, compiles: int = MAX_COMPILES) -> tuple[int | None, int | None]:
        """The largest batch that was found to fit, and the smallest that was found not to."""
        accumulate = self.setup.config.accumulate
        unit = len(self.setup.target.devices) * accumulate
        sizes = [unit * share for share in _SIZES_PER_DEVICE if unit * share <= MAX_BATCH]
        return search(
            lambda size: self.measure(size, accumulate), self.batch_size, sizes, self.room, compiles
        )

    def accumulate_to_fit(self, fitting_batch: int) -> int | None:
        """An `--accumulate` that divides the batch and fits, given a smaller batch that fits."""
        share = self.batch_size // len(self.setup.target.devices)
        least = self.batch_size * self.setup.config.accumulate / fitting_batch
        for _ in range(MAX_COMPILES):
            parts = next((n for n in range(math.ceil(least), share + 1) if share % n == 0), None)
            if parts is None or self.measure(self.batch_size, parts).within(self.room):
                return parts
            least = 2 * parts
        return None


def search(
    measure: Callable[[int], MemoryEstimate],
    start: int,
    sizes: Sequence[int],
    room: float,
    compiles: int,
) -> tuple[int | None, int | None]:
    """Search for the limit from `start`. It goes past `compiles` only until something fits."""
    tried = {start: measure(start)}
    while True:
        low = max((size for size, one in tried.items() if one.within(room)), default=0)
        high = min((size for size in tried if size > low), default=None)
        between = [size for size in sizes if low < size < (high or math.inf)]
        if not between or (low and len(tried) > compiles):
            return low or None, high
        guess = _crossing(tried, room) or math.inf
        if high and guess >= high:  # The compiler refused without a figure, or for other reasons.
            guess = math.sqrt(low * high) if low else high / 4
        size = max((size for size in between if size <= guess), default=between[0])
        tried[size] = measure(size)


def _crossing(tried: Mapping[int, MemoryEstimate], room: float) -> float | None:
    """Where the line through the two measurements nearest to `room` reaches it."""
    points = [(size, one.bytes) for size, one in tried.items() if one.bytes]
    points.sort(key=lambda point: abs(point[1] - room))
    points.append((0, max(one.fixed_bytes for one in tried.values())))
    if len(points) < 2:
        return None
    (x0, y0), (x1, y1) = points[:2]
    slope = (y1 - y0) / (x1 - x0)
    return x0 + (room - y0) / slope if slope > 0 else None


def _advice(batch_size: int, fitting: int | None, parts: int | None) -> str:
    if fitting is None:
        return "No batch size fits. Lower --image-size, or use a smaller model or a larger device."
    if parts is None:
        return f"Pass --batch-size {fitting}, which fits."
    return (
        f"Pass --accumulate {parts} to keep the batch of {batch_size:,} and take it in parts, "
        f"or --batch-size {fitting}. Both fit."
    )


def gibibytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def explain_out_of_memory(failure: BaseException, setup: TrainSetup) -> OnchipError | None:
    """A short error with settings that the compiler finds to fit; None for any other failure."""
    if isinstance(failure, MemoryError):
        return OnchipError(
            "The machine ran out of RAM.", "Lower --batch-size or --image-size, or free some."
        )
    if isinstance(failure, OnchipError) or not is_out_of_memory(failure):
        return None
    cause = f"The {setup.target.platform.upper()} ran out of memory"
    if not setup.schedules:
        return OnchipError(f"{cause}.", "Lower --image-size, or use a smaller model.")
    limit = chips.memory_bytes(setup.target)
    finder = BatchSizeFinder(setup, HEADROOM * limit)
    batch_size = finder.batch_size
    notes.say(f"{cause}. Looking for settings that fit.")
    try:
        need = finder.measure(batch_size, setup.config.accumulate)
        if need.bytes and need.within(finder.room):
            return OnchipError(
                f"{cause}, though the step needs only {gibibytes(need.bytes)} of "
                f"{gibibytes(limit)} on each device: something else holds the rest.",
                "End other jobs on it (`onchip doctor` names those on a GPU), restart a notebook "
                "that holds arrays, or lower --batch-size.",
            )
        fitting, _ = finder.largest_batch(compiles=0)
        parts = finder.accumulate_to_fit(fitting) if fitting else None
    except RuntimeError:  # Running out of memory can leave a device unable even to compile.
        return OnchipError(f"{cause}.", "Lower --batch-size, or raise --accumulate.")
    needs = f"{gibibytes(need.bytes)}, and has" if need.bytes else "more than its"
    return OnchipError(
        f"{cause}: at a batch of {batch_size:,} each device needs {needs} {gibibytes(limit)}.",
        _advice(batch_size, fitting, parts),
    )
