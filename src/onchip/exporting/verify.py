"""Compares an export, in its own runtime, with the network that `predict` runs."""

from collections.abc import Callable

import jax
import numpy as np

from onchip.core.errors import OnchipError
from onchip.data.augment import to_input
from onchip.models.network import Network, to_logits
from onchip.runs.model import Model
from onchip.tasks.single_label import log_softmax

IMAGES = 6
TOLERANCE = 1e-3
"""Of a probability, and of its logarithm for each unit of the largest logit gap."""


def probes(shape: tuple[int, int, int]) -> np.ndarray:
    """Patches from coarse to fine, from dark to bright. Noise alone looks all alike to a model."""
    rng, images = np.random.default_rng(0), []
    for cells in (2 + 3 * number for number in range(IMAGES)):
        rows, columns = (np.arange(side) * cells // side for side in shape[:2])
        patches = rng.random((cells, cells, shape[2]))[rows][:, columns] ** rng.uniform(0.5, 4)
        images.append(np.rint(235 * patches + rng.uniform(0, 20, shape)))
    return np.array(images, np.float32)


def largest_difference(
    model: Model, network: Network, exported: Callable[[np.ndarray], np.ndarray], runtime: str
) -> float:
    """In a probability. It raises if the two disagree by more than rounding explains."""
    card, pixels = model.card, probes(model.card.preprocess.shape)

    def forward(params: dict, state: dict, pixels: jax.Array) -> jax.Array:
        outputs = network.apply(params, state, to_input(pixels, card.preprocess), None, False)[0]
        return to_logits(outputs, card.head) / card.temperature

    wanted = log_softmax(np.asarray(jax.jit(forward)(model.params, model.state, pixels), float))
    # Two sizes of batch, to show that the size is free.
    found = np.concatenate([exported(pixels[:1]), exported(pixels[1:])]).astype(float)
    wanted, gap = (
        wanted[:, -found.shape[1] :],
        max(1, -wanted.min()),
    )  # A sigmoid gives class 1 alone.
    difference = float(np.abs(found - np.exp(wanted)).max())
    # A confident model gives 0 and 1 whatever else is wrong, so small probabilities count too.
    logs = np.maximum(np.log(np.maximum(found, 1e-37)), -60) - np.maximum(wanted, -60)
    if not (difference <= TOLERANCE and np.abs(logs).max() <= TOLERANCE * gap):
        raise OnchipError(
            f"In {runtime} the export differs from the model, by {difference:.2g} in a probability "
            f"and {np.abs(logs).max():.2g} in its logarithm, so it was not written.",
            "Try another format with --to, and report this as a fault in onchip.",
        )
    return difference
