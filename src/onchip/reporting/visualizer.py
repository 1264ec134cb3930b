"""A model's activations, for TensorBoard.

The program runs on this host's CPU from host copies of the weights, so it takes no accelerator's
memory and needs no other host.
"""

import functools
from typing import Any

import jax
import numpy as np

from onchip.data.augment import to_input
from onchip.models.network import to_logits
from onchip.ops.context import Compute
from onchip.pipeline.setup import RunSetup
from onchip.runs.model import Variables

BATCH, HEAVY_BATCH, HEAVY_FLOPS = 12, 2, 1e9
"""Images a pass, for networks below and above so many operations an image."""


class Visualizer:
    def __init__(self, setup: RunSetup) -> None:
        self._setup = setup

    @property
    def batch(self) -> int:
        return BATCH if self._setup.forward_flops < HEAVY_FLOPS else HEAVY_BATCH

    def activations(self, weights: Variables, pixels: np.ndarray) -> dict[str, np.ndarray]:
        """By name, of the network with these `weights`, for one to `batch` images' `pixels`."""
        arguments = jax.device_put(
            (weights, pixels[np.arange(self.batch) % len(pixels)]), self._device()
        )
        return jax.tree.map(lambda x: np.asarray(x)[: len(pixels)], self._program(*arguments))

    def _device(self) -> jax.Device:
        try:
            return jax.local_devices(backend="cpu")[0]
        except RuntimeError:  # The user started JAX without its CPU backend.
            return jax.local_devices()[0]

    @functools.cached_property
    def _program(self) -> Any:
        network = self._setup.network_for(
            Compute(self._device().platform, plain=True, single_device=True)
        )

        def forward(weights: Variables, pixels: jax.Array) -> dict[str, jax.Array]:
            inputs = to_input(pixels, self._setup.card.preprocess)
            outputs, extras, _ = network.apply(*weights, inputs, None, False)
            seen = {name: extras[name] for name in ("feature_map", "features") if name in extras}
            return seen | {"logits": to_logits(outputs, network.head)}

        # Left unoptimised: for a few images, compiling is what takes the time.
        return jax.jit(forward, compiler_options={"xla_backend_optimization_level": 0})
