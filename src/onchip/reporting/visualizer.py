"""A model's activations, and heat maps of where in an image its answer came from.

One small program serves both. It runs on this host's CPU from host copies of the weights, so it
takes no accelerator's memory and needs no other host. A run that only fits a head on a ViT
gets its heat maps as it got its features, through the cache, on one of its devices.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onchip.core.files import cache_or_none
from onchip.data.augment import to_input
from onchip.data.store import Store
from onchip.features.embed import Embedder
from onchip.models.network import Network, to_logits
from onchip.ops.context import Compute
from onchip.pipeline.setup import RunSetup
from onchip.runs.model import Model, Variables

BATCH, HEAVY_BATCH, HEAVY_FLOPS = 12, 2, 1e9
"""Images a pass, for networks below and above so many operations an image."""
PLAIN_FLOPS = 1e8
"""Above so many operations an image, plain gradients take longer to run than others to compile."""
POOLED = ("resnet", "inception", "vit", "ensemble", "mobilenet", "efficientnet", "convnext")
"""Architectures whose classifier can be applied to each position of the last feature map."""
# The arithmetic that heat maps may take: a third of a second of a small CPU, and 1% of the run.
FREE_FLOPS, FLOPS_A_SECOND = 3e10, 1e9
HEAT_BATCH, SECONDS_A_BATCH = 8, 30
"""The embedder makes so many heat maps, and as many again for each so many seconds of the run."""


@dataclasses.dataclass(frozen=True)
class Activations:
    activations: dict[str, np.ndarray]
    heat: np.ndarray
    """[images, rows, columns]: how much each position raised the weighted logits."""


class Visualizer:
    def __init__(self, setup: RunSetup) -> None:
        self._setup = setup
        self.by_gradient = not setup.card.architecture.startswith(POOLED)

    @property
    def batch(self) -> int:
        return BATCH if self._setup.forward_flops < HEAVY_FLOPS else HEAVY_BATCH

    @property
    def _uses_embedder(self) -> bool:
        setup = self._setup
        return setup.card.architecture in ("vit", "ensemble") and bool(
            setup.parts or not setup.schedules
        )

    def affordable(self, seconds: float) -> float:
        """How many heat maps are worth their time, in a run that has taken `seconds`."""
        if self._uses_embedder:
            return HEAT_BATCH * (1 + seconds // SECONDS_A_BATCH)
        return (FREE_FLOPS + FLOPS_A_SECOND * seconds) / max(1, self._setup.forward_flops)

    def heat_maps(self, model: Model, images: Store, directions: np.ndarray) -> np.ndarray:
        """`Activations.heat` for any number of images."""
        setup, weights = self._setup, (model.params, model.state)
        if self._uses_embedder:
            fastest, cache = setup.config.precision == "auto", cache_or_none(setup.config.cache)
            options: Any = {"cache": cache, "output": "feature_map", "fastest": fastest}
            device = next(d for d in setup.target.devices if d.process_index == jax.process_index())
            target = dataclasses.replace(setup.target, devices=(device,))
            maps = Embedder(model.card, target, HEAT_BATCH, **options)(weights, images)
            kernel = weights[0][f"{setup.network.classifier}.kernel"]
            heat = np.einsum(
                "npf,nf->np",
                maps.values.reshape(len(images), -1, len(kernel)),
                directions[:, -kernel.shape[1] :] @ kernel.T,  # A sigmoid has only the last logit.
            )
            height, width, _ = setup.card.preprocess.shape
            return heat.reshape(len(images), math.isqrt(heat.shape[1] * height // width), -1)
        pixels = images.read(np.arange(len(images))).pixels
        parts = (slice(start, start + self.batch) for start in range(0, len(pixels), self.batch))
        return np.concatenate([self.run(weights, pixels[p], directions[p]).heat for p in parts])

    def run(self, weights: Variables, pixels: np.ndarray, directions: np.ndarray) -> Activations:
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
    setup: RunSetup,
    by_gradient: bool,
    weights: Variables,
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
