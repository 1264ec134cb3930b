"""A saved model's weights on the devices, and its forward pass compiled for a few batch sizes."""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from onchip.data.augment import to_input
from onchip.data.batches import shapes_of
from onchip.hardware.autotuning import compile_program
from onchip.hardware.chips import describe
from onchip.hardware.fork import refuse_forked_child
from onchip.hardware.target import Target
from onchip.inference.attribution import attribution, has_attribution
from onchip.inference.evaluate import batch_size_for
from onchip.models.loading import network_builder
from onchip.models.network import to_logits
from onchip.ops.context import Compute
from onchip.runs.model import Model, Variables
from onchip.runtime.errors import InputError
from onchip.runtime.forward import ModelOutputs
from onchip.runtime.predictor import Predictor

SIZE_RATIO = 8
"""Between one compiled batch size and the next. Each size takes seconds to compile, once."""
MIN_CPU_FILL = 0.75
"""A CPU pays for padding in full, so an emptier batch is run as smaller ones."""


class JaxForward:
    """A `Forward` on JAX's devices. Calls from several threads take turns.

    Args:
        model: The weights and their card.
        target: The devices and the precision.
        module: The user's own Flax module, if the weights belong to one.
    """

    def __init__(self, model: Model, target: Target, module: Any = None) -> None:
        self.card, self.target, self._model = model.card, target, model
        self._network = network_builder(model.card, module)(Compute.on(target))
        self._network.check_fit(model.params, model.state)
        self._reference = reference = model.reference
        # A program of its own, so that all runs of one network share the large one in the cache.
        self._distances = reference and jax.jit(lambda rows: reference.distances(rows))
        self._programs: dict[int, Any] = {}
        self._devices_used: set[Any] = set()
        self._lock = threading.Lock()
        self.max_batch = batch_size_for(2**31, model.card.preprocess.shape, target)
        powers = (len(target.devices) * SIZE_RATIO**n for n in range(5))
        self._sizes = [*(size for size in powers if size < self.max_batch), self.max_batch]

    @functools.cached_property
    def _variables(self) -> Variables:
        variables = self._network.pack(self._model.params), self._model.state
        return jax.device_put(variables, self.target.replicated)

    def predictor(self) -> Predictor:
        """The model, answering through this forward pass."""
        threshold = self._reference.threshold if self._reference else None
        return Predictor(
            self, self.card.preprocess, self.card.label_space, threshold, self._model.baseline
        )

    def __call__(self, pixels: np.ndarray, features: bool = False) -> ModelOutputs:
        """The outputs for any number of images, on the host."""
        refuse_forked_child()
        parts, start = [], 0
        with self._lock:
            while start < len(pixels):
                size = self._size_for(len(pixels) - start)
                batch = pixels[start : start + size]
                parts.append(self.fetch(self.start(batch, size), len(batch), features))
                start += size
        if len(parts) == 1:
            return parts[0]
        return jax.tree.map(lambda *columns: np.concatenate(columns), *parts)

    def attribute(self, pixels: np.ndarray, direction: np.ndarray) -> np.ndarray | None:
        """For one image, a grid of what each part adds to the logits weighted by `direction`."""
        refuse_forked_child()
        with self._lock:
            return self._attribution(pixels, direction) if has_attribution(self.card) else None

    @functools.cached_property
    def _attribution(self) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        return attribution(self._model, self.target)

    def batch_size_for(self, images: int) -> int:
        """A power of two a device, no larger than this many `images` need."""
        return batch_size_for(images, self.card.preprocess.shape, self.target)

    def start(self, pixels: np.ndarray, size: int) -> ModelOutputs:
        """Start on one batch, padded to `size`, without waiting for the devices."""
        # One flat row an image: a TPU would pad an image's small last axes many times over.
        rows = pixels.reshape(len(pixels), -1)
        if len(rows) < size:
            rows = np.pad(rows, ((0, size - len(rows)), (0, 0)), mode="edge")
        if size not in self._programs:
            self._programs[size] = self._compile(size)
        logits, features, heatmap = self._programs[size](self._variables, rows)
        return ModelOutputs(
            logits, features, self._distances and self._distances(features), heatmap
        )

    def fetch(self, started: ModelOutputs, count: int, features: bool = False) -> ModelOutputs:
        """Wait for what `start` returned, and keep its first `count` rows."""
        self._devices_used = self._devices_used or started.logits.sharding.device_set
        wanted = started if features else started._replace(features=None)
        outputs = ModelOutputs(*(None if x is None else np.asarray(x)[:count] for x in wanted))
        if not np.isfinite(outputs.logits).all():
            raise InputError(
                "The model's outputs are not finite.",
                "Its weights are damaged, or its training diverged. Train it again."
                if self.target.precision == "float32"
                else "Try --precision float32.",
            )
        return outputs

    def warm_up(self, images: int) -> int:
        """Compile and run every batch size up to this many images, and return the largest."""
        sizes = [size for size in self._sizes if size <= max(images, self._sizes[0])]
        for size in sizes:
            self(np.zeros((size, *self.card.preprocess.shape), np.uint8))
        return sizes[-1]

    @property
    def device(self) -> dict[str, Any]:
        """The devices that have held its results."""
        first = min(self._devices_used, key=lambda device: device.id)
        return {
            "platform": first.platform,
            "name": describe(first),
            "count": len(self._devices_used),
            "precision": self.target.precision,
        }

    def _size_for(self, images: int) -> int:
        """The batch size for the first of this many images."""
        larger = next((size for size in self._sizes if size >= images), self.max_batch)
        if self.target.platform != "cpu" or images >= MIN_CPU_FILL * larger:
            return larger
        return max((size for size in self._sizes if size <= images), default=larger)

    def _compile(self, size: int) -> Any:
        preprocess, target = self.card.preprocess, self.target

        def forward(variables: Variables, rows: jax.Array) -> tuple[Any, Any, Any]:
            inputs = to_input(rows.reshape(-1, *preprocess.shape), preprocess)
            outputs, extras, _ = self._network.apply(*variables, inputs, None, False)
            features = extras["features"].astype(np.float32) if "features" in extras else None
            return to_logits(outputs, self._network.head), features, extras.get("heatmap")

        shape = size, math.prod(preprocess.shape)
        rows = jax.ShapeDtypeStruct(shape, np.uint8, sharding=target.batched)
        variables = shapes_of(self._variables, target.replicated)
        lowered = jax.jit(forward, out_shardings=target.replicated).lower(variables, rows)
        return compile_program(lowered, target)
