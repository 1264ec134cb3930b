"""Runs a network over a whole set: fixed shapes, the last batch padded, each image counted once."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import numpy as np

from onchip.hardware.target import Target
from onchip.models.network import Network
from onchip.runs.model import Weights
from onchip.training import loader
from onchip.training.loader import ExampleSource
from onchip.training.losses import to_logits
from onchip.training.step import DeviceBatch, shape_of

# Input values in one device's batch: enough to keep it busy, few enough for a CPU's caches.
BATCH_VALUES = {"cpu": 400_000, "gpu": 8_000_000, "tpu": 8_000_000}


@dataclasses.dataclass(frozen=True)
class Batch:
    rows: np.ndarray
    labels: np.ndarray
    outputs: np.ndarray


def batch_size_for(examples: int, shape: tuple[int, ...], target: Target) -> int:
    """A power of two a device, so that sets of different sizes share a compiled program."""
    devices = len(target.devices)
    room = max(8, min(4096, BATCH_VALUES[target.platform] // math.prod(shape)))
    enough = (math.ceil(examples / devices) - 1).bit_length()
    return devices << min(room.bit_length() - 1, enough)


class Evaluator:
    def __init__(
        self,
        network: Network,
        to_inputs: Callable[[jax.Array], jax.Array],
        target: Target,
        largest: ExampleSource,
        output: Literal["logits", "features"] = "logits",
    ) -> None:
        self.target = target
        self.batch_size = batch_size_for(len(largest), largest.shape, target)
        self.placed: set[Any] = set()
        """The devices that held its results."""
        self._kept: dict[int, tuple[ExampleSource, list[tuple[np.ndarray, DeviceBatch]]]] = {}

        def forward(weights: tuple[Weights, Weights], batch: DeviceBatch) -> Any:
            inputs = to_inputs(batch.values.reshape(-1, *largest.shape))
            outputs, extras, _ = network.apply(*weights, inputs, None, False)
            if output == "features":
                return extras["features"].astype(np.float32), batch.labels
            return to_logits(outputs, network.head), batch.labels

        weights = jax.tree.map(lambda x: shape_of(x, target.replicated), network.shapes)
        batch = loader.batch_shapes(largest, self.batch_size, target.batched)
        self._lowered = jax.jit(forward, out_shardings=target.replicated).lower(weights, batch)
        self._compiled: Any = None

    def compile(self) -> Any:
        self._compiled = self._compiled or self._lowered.compile()
        return self._compiled

    def keep(self, source: ExampleSource) -> None:
        """Hold a set that will be scored many times on the device, if it fits."""
        if loader.fits_on_device(source, self.target):
            self._kept[id(source)] = source, list(self._inputs(source))

    def batches(self, weights: tuple[Weights, Weights], source: ExampleSource) -> Iterator[Batch]:
        """Outputs for `source` in order. `weights` must be on the devices already."""
        self.compile()
        running: collections.deque[tuple[np.ndarray, Any]] = collections.deque()
        for rows, examples in self._inputs(source):
            running.append((rows, self._compiled(weights, examples)))
            if len(running) > 1:
                yield self._fetch(*running.popleft())
        for rows, results in running:
            yield self._fetch(rows, results)

    def _inputs(self, source: ExampleSource) -> Iterator[tuple[np.ndarray, DeviceBatch]]:
        if id(source) in self._kept:
            yield from self._kept[id(source)][1]
            return

        def put(start: int) -> tuple[np.ndarray, DeviceBatch]:
            rows = np.arange(start, min(start + self.batch_size, len(source)))
            padded = np.pad(rows, (0, self.batch_size - len(rows)), mode="edge")
            return rows, loader.put_batch(source, padded, self.target)

        with loader.prefetch(put, range(0, len(source), self.batch_size)) as futures:
            for future in futures:
                yield future.result()

    def _fetch(self, rows: np.ndarray, results: tuple[jax.Array, jax.Array]) -> Batch:
        self.placed |= results[0].sharding.device_set
        outputs, labels = (np.asarray(result)[: len(rows)] for result in results)
        return Batch(rows, labels, outputs)
