"""A model's activations, and heat maps of where in an image its answer came from.

One small program serves both. It runs on this host's CPU from host copies of the weights, so it
takes no accelerator's memory and needs no other host.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onchip.data.augment import to_input
from onchip.models.network import Network, to_logits
from onchip.ops.context import Compute
from onchip.runs.model import Weights
from onchip.training.setup import TrainSetup

BATCH, HEAVY_BATCH, HEAVY_FLOPS = 12, 2, 1e9
"""Images a pass, for networks below and above so many operations an image."""
PLAIN_FLOPS = 1e8
"""Above so many operations an image, plain gradients take longer to run than others to compile."""
POOLED = ("resnet", "inception", "vit", "mobilenet", "efficientnet", "convnext")
"""Architectures whose classifier can be applied to each position of the last feature map."""


@dataclasses.dataclass(frozen=True)
class Activations:
    activations: dict[str, np.ndarray]
    heat: np.ndarray
    """[images, rows, columns]: how much each position raised the weighted logits."""


class Visualizer:
    def __init__(self, setup: TrainSetup) -> None:
        self._setup = setup
        self.by_gradient = not setup.card.architecture.startswith(POOLED)

    @property
    def batch(self) -> int:
        return BATCH if self._setup.forward_flops < HEAVY_FLOPS else HEAVY_BATCH

    def run(
        self, weights: tuple[Weights, Weights], pixels: np.ndarray, directions: np.ndarray
    ) -> Activations:
        """For one to `batch` images. Each has a direction, by which its logits are weighted."""
        count, rows = len(pixels), np.arange(self.batch) % len(pixels)
        arguments = weights, pixels[rows], directions[rows].astype(np.float32)
        arguments = jax.device_put(arguments, self._device())
        activations, heat = jax.tree.map(lambda x: np.asarray(x)[:count], self._program(*arguments))
        if self.by_gradient:
            # Gradient times input, with the picture's median shade as the input's zero.
            heat = (heat * (pixels - np.median(pixels, (1, 2), keepdims=True))).sum(-1)
        return Activations(activations, heat)

    def _device(self) -> jax.Device:
        try:
            return jax.local_devices(backend="cpu")[0]
        except RuntimeError:  # The user started JAX without its CPU backend.
            return jax.local_devices()[0]

    @functools.cached_property
    def _program(self) -> Any:
        # Left unoptimised: for a few images, compiling is what takes the time.
        tuned = self.by_gradient and self._setup.forward_flops > PLAIN_FLOPS
        compute = Compute(self._device().platform, plain=not tuned, single_device=True)
        forward = functools.partial(
            _activations_and_heat, self._setup.network_for(compute), self._setup, self.by_gradient
        )
        return jax.jit(forward, compiler_options={"xla_backend_optimization_level": 0})


def _activations_and_heat(
    network: Network,
    setup: TrainSetup,
    by_gradient: bool,
    weights: tuple[Weights, Weights],
    pixels: jax.Array,
    direction: jax.Array,
) -> tuple[dict[str, jax.Array], jax.Array]:
    def forward(inputs: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
        outputs, extras, _ = network.apply(*weights, inputs, None, False)
        logits = to_logits(outputs, network.head)
        seen = {name: extras[name] for name in ("feature_map", "features") if name in extras}
        return (logits * direction).sum(), seen | {"logits": logits}

    inputs = to_input(pixels, setup.card.preprocess)
    if by_gradient:
        gradient, seen = jax.grad(forward, has_aux=True)(inputs)
        return seen, gradient
    _, seen = forward(inputs)
    kernel = to_logits(weights[0][f"{network.classifier}.kernel"], network.head)
    return seen, jnp.einsum("nhwf,nf->nhw", seen["feature_map"], direction @ kernel.T)
