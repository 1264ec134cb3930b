"""Runs a network over a whole set: fixed shapes, the last batch padded, each image counted once."""

import collections
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from onchip.data import batches
from onchip.data.augment import to_input
from onchip.data.batches import DeviceBatch
from onchip.data.store import Store
from onchip.hardware.autotuning import compile_program
from onchip.hardware.target import Target
from onchip.models.network import Network, to_logits
from onchip.runs.model import Variables
from onchip.runtime.preprocess import Preprocess
from onchip.runtime.threads import prefetch
from onchip.tasks import Outputs

# Input values in one device's batch: enough to keep it busy, few enough for a CPU's caches.
BATCH_VALUES = {"cpu": 400_000, "gpu": 8_000_000, "tpu": 8_000_000}


def batch_size_for(examples: int, shape: tuple[int, ...], target: Target) -> int:
    """A power of two a device, so that sets of different sizes share a compiled program."""
    devices = len(target.devices)
    room = max(8, min(4096, BATCH_VALUES[target.platform] // math.prod(shape)))
    enough = (math.ceil(examples / devices) - 1).bit_length()
    return devices << min(room.bit_length() - 1, enough)


class Evaluator:
    """A compiled forward pass over whole data sets.

    Args:
        network: The network to run.
        preprocess: The images' shape, and how to normalise them.
        target: The devices and the precision.
        images: The size of the largest set that it will be given, which decides the batch size.
        output: What `run` returns for each example: `logits`, or one of the network's extras.
        also: Names among the network's extras, such as `features`, that `run` can be asked for too.
    """

    def __init__(
        self,
        network: Network,
        preprocess: Preprocess,
        target: Target,
        images: int,
        output: str = "logits",
        also: tuple[str, ...] = (),
    ) -> None:
        self.target = target
        self.batch_size = batch_size_for(images, preprocess.shape, target)
        self.devices_used: set[Any] = set()
        """The devices that held its results."""
        self._kept: dict[int, tuple[Store, list[tuple[np.ndarray, DeviceBatch]]]] = {}

        def forward(variables: Variables, pixels: jax.Array, valid: jax.Array) -> Any:
            inputs = to_input(pixels.reshape(-1, *preprocess.shape), preprocess)
            outputs, extras, _ = network.apply(*variables, inputs, None, False)
            found = extras | {"logits": to_logits(outputs, network.head)}
            names = output, *(name for name in also if name in found)
            return {name: found[name].astype(np.float32) for name in names}, valid

        self._pack = network.pack
        packed = jax.eval_shape(self._pack, network.shapes[0]), network.shapes[1]
        variables = batches.shapes_of(packed, target.replicated)
        shape = self.batch_size, math.prod(preprocess.shape)
        pixels = jax.ShapeDtypeStruct(shape, np.uint8, sharding=target.batched)
        valid = jax.ShapeDtypeStruct(shape[:1], np.bool_, sharding=target.batched)
        program = jax.jit(forward, out_shardings=target.replicated)
        self._lowered = program.lower(variables, pixels, valid)
        self._compiled: Any = None
        self._output = output

    @property
    def feature_count(self) -> int | None:
        """How many features an image has, or None if this program gives none."""
        features = self._lowered.out_info[0].get("features")
        return None if features is None else math.prod(features.shape[1:])

    def compile(self, flops: float = math.inf) -> Any:
        """Compile it if it is not yet. `flops` is all the work that it will be given."""
        self._compiled = self._compiled or compile_program(self._lowered, self.target, flops)
        return self._compiled

    def keep(self, source: Store) -> None:
        """Hold a set that will be scored many times on the device, if it fits."""
        if batches.fits_on_device(source, self.target):
            self._kept[id(source)] = source, list(self._inputs(source))

    def pack(self, variables: Variables) -> Variables:
        """`variables` in the program's layout. Several calls of `run` can share the result."""
        return self._pack(variables[0]), variables[1]

    def run(
        self, variables: Variables, source: Store, output: str | None = None
    ) -> Iterator[Outputs]:
        """Yield the outputs for `source` in order. `variables` must be on the devices already."""
        self.compile()
        variables = self.pack(variables)
        running: collections.deque[tuple[np.ndarray, Any]] = collections.deque()
        for rows, examples in self._inputs(source):
            values, valid = self._compiled(variables, examples.values, examples.valid)
            running.append((rows, (values[output or self._output], valid)))
            if len(running) > 1:
                yield self._fetch(source, *running.popleft())
        for rows, results in running:
            yield self._fetch(source, rows, results)

    def _inputs(self, source: Store) -> Iterator[tuple[np.ndarray, DeviceBatch]]:
        if id(source) in self._kept:
            yield from self._kept[id(source)][1]
            return

        def put(start: int) -> tuple[np.ndarray, DeviceBatch]:
            rows = np.arange(start, min(start + self.batch_size, len(source)))
            padded = np.pad(rows, (0, self.batch_size - len(rows)), mode="edge")
            return rows, batches.put_batch(source, padded, self.target)

        with prefetch(put, range(0, len(source), self.batch_size)) as futures:
            for future in futures:
                yield future.result()

    def _fetch(self, source: Store, rows: np.ndarray, results: tuple[jax.Array, ...]) -> Outputs:
        self.devices_used |= results[0].sharding.device_set
        values, valid = (np.asarray(result)[: len(rows)] for result in results)
        return Outputs(rows, source.labels[rows], values, valid)
