"""Chooses the examples of each batch, and brings them to the device ahead of the step."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

import jax
import numpy as np

from onchip.hardware.chips import memory_bytes
from onchip.hardware.target import Target
from onchip.training.schedule import PhaseSchedule
from onchip.training.step import DeviceBatch, StepInputs, by_step


class BatchSampler:
    """Epochs are laid end to end, so every batch is full and each epoch has every example once."""

    def __init__(self, examples: int, batch_size: int, seed: int, shuffle: bool) -> None:
        self.examples, self.batch_size, self.seed, self.shuffle = (
            examples,
            batch_size,
            seed,
            shuffle,
        )
        self._latest: tuple[range, np.ndarray] = (range(0), np.empty(0, np.int32))

    def rows(self, step: int, count: int) -> np.ndarray:
        """(count, batch size) row numbers for the steps from `step`."""
        start, stop = step * self.batch_size, (step + count) * self.batch_size
        needed = range(start // self.examples, (stop - 1) // self.examples + 1)
        epochs, order = self._latest
        if needed[0] not in epochs or needed[-1] not in epochs:
            epochs, order = self._latest = needed, self._epochs(needed)
        offset = epochs[0] * self.examples
        return order[start - offset : stop - offset].reshape(count, self.batch_size)

    def _epochs(self, epochs: range) -> np.ndarray:
        if not self.shuffle:
            return np.tile(np.arange(self.examples, dtype=np.int32), len(epochs))
        # Sorting by a hash, not drawing from a generator, keeps the order across NumPy releases
        # and shuffles the thousands of epochs of a tiny set in one go.
        salts = _mix(np.array(epochs, np.uint64) + np.uint64(self.seed << 32))
        rows = np.arange(self.examples, dtype=np.uint64)
        keys = (_mix(salts[:, None] + rows) & np.uint64(0xFFFFFFFF00000000)) | rows
        keys.sort(axis=1)
        return keys.astype(np.uint32).view(np.int32).ravel()


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64."""
    x = (x + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


T = TypeVar("T")
U = TypeVar("U")

PREFETCH = 3
RESIDENT_SHARE = 0.2
"""Of a device's memory, the most that one split may take."""
WINDOW_ROWS = 1 << 17
WINDOW_UNIT = 32


class ExampleSource(Protocol):
    """A store of pixels, or of the features computed from one."""

    @property
    def kind(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def labels(self) -> np.ndarray: ...
    def __len__(self) -> int: ...
    def read(self, rows: np.ndarray) -> Any: ...


def value_type(source: ExampleSource) -> np.dtype:
    return np.dtype(np.float32 if source.kind == "features" else np.uint8)


def fits_on_device(source: ExampleSource, target: Target) -> bool:
    """Whether to keep all of `source` on each device, and not bring it there batch by batch."""
    if source.kind == "stream" or not target.replicated.is_fully_addressable:
        return False
    if target.platform == "cpu":
        return source.kind != "cache"  # A memory map is already as near as it can be.
    size = len(source) * math.prod(source.shape) * value_type(source).itemsize
    return size <= RESIDENT_SHARE * memory_bytes(target)


def read(source: ExampleSource, rows: np.ndarray) -> DeviceBatch:
    values, labels, aspects = source.read(rows)
    return DeviceBatch(values.reshape(len(rows), -1), labels, aspects)


def put_batch(source: ExampleSource, rows: np.ndarray, target: Target) -> DeviceBatch:
    """A batch spread over the devices. Each host reads only the rows of its own."""
    sharding = target.batched
    shares: list[Any] = list(sharding.addressable_devices_indices_map(rows.shape).values())
    local = read(source, np.concatenate([rows[share] for share in sorted(shares)]))
    return jax.tree.map(lambda part: jax.make_array_from_process_local_data(sharding, part), local)


def batch_shapes(source: ExampleSource, count: int, sharding: jax.sharding.Sharding) -> DeviceBatch:
    width = math.prod(source.shape)
    return DeviceBatch(
        jax.ShapeDtypeStruct((count, width), value_type(source), sharding=sharding),
        jax.ShapeDtypeStruct((count,), np.int32, sharding=sharding),
        jax.ShapeDtypeStruct((count,), np.float32, sharding=sharding),
    )


@contextlib.contextmanager
def prefetch(work: Callable[[T], U], items: Iterable[T]) -> Iterator[Iterator[Future[U]]]:
    """Futures of `work` on each item in turn, with the next few always under way."""

    def futures() -> Iterator[Future[U]]:
        queue: collections.deque[Future[U]] = collections.deque()
        for item in items:
            queue.append(pool.submit(work, item))
            if len(queue) > PREFETCH:
                yield queue.popleft()
        yield from queue

    pool = ThreadPoolExecutor(2, thread_name_prefix="onchip-feed")
    try:
        yield futures()
    finally:
        pool.shutdown(cancel_futures=True)


class DeviceLoader:
    """Makes the windows of one phase. Their edges depend on step numbers alone."""

    def __init__(
        self, source: ExampleSource, course: PhaseSchedule, target: Target, seed: int, classes: int
    ) -> None:
        self.source, self.course, self.target = source, course, target
        self.batch_size = course.phase.batch_size
        self.order = BatchSampler(len(source), self.batch_size, seed, course.phase.shuffle)
        self.resident = fits_on_device(source, target)
        units = min(32, max(1, WINDOW_ROWS // self.batch_size // WINDOW_UNIT))
        self.length = units * WINDOW_UNIT if self.resident else 1
        self.class_weights = balanced(source.labels, classes) if course.phase.loss.balance else None
        self._examples: DeviceBatch | None = None

    def shapes(self) -> StepInputs:
        everywhere = self.target.replicated

        def shape(*sides: int, dtype: Any, on: Any = everywhere) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(sides, dtype, sharding=on)

        rows, examples = None, batch_shapes(self.source, self.batch_size, self.target.batched)
        if self.resident:
            rows = shape(self.length, self.batch_size, dtype=np.int32, on=by_step(self.target))
            examples = batch_shapes(self.source, len(self.source), everywhere)
        weights = self.class_weights
        return StepInputs(
            first=shape(dtype=np.int32),
            rates=shape(self.length, dtype=np.float32),
            rows=rows,
            examples=examples,
            class_weights=None if weights is None else shape(len(weights), dtype=np.float32),
        )

    def load(self) -> None:
        if self.resident:
            everything = read(self.source, np.arange(len(self.source)))
            self._examples = jax.device_put(everything, self.target.replicated)

    def starts(self, step: int) -> range:
        """Where the window that holds `step` starts, and each one after it."""
        return range(step - (step - self.course.first) % self.length, self.course.last, self.length)

    def window(self, first: int) -> StepInputs:
        rows = self.order.rows(first - self.course.first, self.length)
        small = np.int32(first), self.course.rates(first, self.length), self.class_weights
        start, rates, weights = jax.tree.map(self._replicate, small)
        if self._examples is None:
            return StepInputs(
                start, rates, None, put_batch(self.source, rows[0], self.target), weights
            )
        on_device = jax.device_put(rows, by_step(self.target))
        return StepInputs(start, rates, on_device, self._examples, weights)

    def _replicate(self, value: np.ndarray) -> jax.Array:
        return jax.make_array_from_process_local_data(self.target.replicated, np.asarray(value))


def balanced(labels: np.ndarray, classes: int) -> np.ndarray:
    """Loss weights under which every class that has examples counts the same. They average 1."""
    counts = np.bincount(labels[labels >= 0], minlength=classes)
    return (counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)).astype(np.float32)
