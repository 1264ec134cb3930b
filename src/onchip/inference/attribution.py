"""What each part of an image adds to a network's answer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onchip.data.augment import to_input
from onchip.hardware.target import Target
from onchip.models.architectures import ensemble, vit
from onchip.models.loading import network_builder
from onchip.models.network import GATE, to_logits
from onchip.ops.context import Compute
from onchip.runs.model import Model, ModelCard, Variables

GATED = ("vit", ensemble.ENSEMBLE)
POOLED = ("resnet", "inception", "mobilenet", "efficientnet", "convnext")
"""Architectures whose classifier can be applied to each position of the last feature map."""


def has_attribution(card: ModelCard) -> bool:
    """Whether `attribution` knows the network of `card`."""
    return card.architecture.startswith(GATED + POOLED)


def attribution(model: Model, target: Target) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Make the function behind `Forward.attribute`.

    A ViT's map is the gradient times each patch's difference from the mean patch, at an inner
    block. A convolutional network's is its class activation map.

    Args:
        model: One that `has_attribution`.
        target: It runs on the first of these devices that belongs to this host.

    Returns:
        A function of one image's pixels and the logits' weights.
    """
    target, card = target.first_local, model.card
    network = network_builder(card, None)(Compute.on(target))
    height, width, _ = card.preprocess.shape

    def by_gate(weights: Variables, inputs: jax.Array, direction: jax.Array) -> jax.Array:
        def answer(gate: jax.Array) -> jax.Array:
            outputs, _, _ = network.apply(
                weights[0], weights[1] | {GATE: gate}, inputs, None, False
            )
            return to_logits(outputs, network.head)[0] @ direction

        patch = vit.options_of(ensemble.member_cards(card)[0]).patch
        gradient = jax.grad(answer)(jnp.ones((1, height, width, 1), jnp.float32))
        return gradient.reshape(height // patch, patch, -1, patch).sum((1, 3))

    def by_classifier(weights: Variables, inputs: jax.Array, direction: jax.Array) -> jax.Array:
        _, extras, _ = network.apply(*weights, inputs, None, False)
        kernel = to_logits(weights[0][f"{network.classifier}.kernel"], card.head)
        return extras["feature_map"][0].astype(jnp.float32) @ (kernel @ direction)

    @jax.jit
    def program(weights: Variables, pixels: jax.Array, direction: jax.Array) -> Any:
        method = by_gate if card.architecture in GATED else by_classifier
        return method(weights, to_input(pixels[None], card.preprocess), direction)

    weights = jax.device_put((model.params, model.state), target.devices[0])
    return lambda pixels, direction: np.asarray(program(weights, pixels, np.float32(direction)))
