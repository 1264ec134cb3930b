"""Several vision transformers on the same image, with one classifier on all their features."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from onchip.core.validation import from_dict
from onchip.models.architectures import vit
from onchip.models.layers import Backbone
from onchip.ops.context import Compute, ForwardContext
from onchip.runs.model import Model, ModelCard, Weights
from onchip.runtime.errors import InputError, require

ENSEMBLE = "ensemble"
MAX_MEMBERS = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Member:
    options: dict[str, Any]
    """A ViT's."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    """How its weights expect pixels to be normalised."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    members: tuple[Member, ...] = ()
    tiles: bool = False
    """Turns that option on in every member."""

    def __post_init__(self) -> None:
        count = len(self.members)
        if not count:
            raise InputError("An ensemble needs members.", "Join pretrained ViTs: --model A+B.")
        require(count <= MAX_MEMBERS, "the number of members", count, f"at most {MAX_MEMBERS}")


def member_cards(card: ModelCard) -> list[ModelCard]:
    """The backbone of each member of the ensemble `card`. Any other card is its own only member."""
    if card.architecture != ENSEMBLE:
        return [card]
    options = from_dict(Options, card.options, "The model")
    return [
        ModelCard(
            architecture="vit",
            options=member.options | ({"tiles": True} if options.tiles else {}),
            classes=(),
            preprocess=dataclasses.replace(card.preprocess, mean=member.mean, std=member.std),
        )
        for member in options.members
    ]


def member_weights(weights: Weights, position: int) -> Weights:
    """Those of an ensemble's `weights` that belong to the member at `position`, by its names."""
    prefix = f"members.{position}."
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}


def join(models: Sequence[Model]) -> Model:
    """Make a backbone of several.

    Args:
        models: Vision transformers. Their classifiers are left out.

    Returns:
        The ensemble, which reads images as the first of them does.
    """
    for card in (model.card for model in models):
        holds = card.architecture == "vit" and card.preprocess.channels == 3
        require(holds, "each member of an ensemble", card.architecture, "a ViT for colour images")
    members = [
        {"options": c.options, "mean": list(c.preprocess.mean), "std": list(c.preprocess.std)}
        for c in (model.card for model in models)
    ]
    params = {
        f"members.{position}.{name}": weight
        for position, model in enumerate(models)
        for name, weight in model.params.items()
        if not name.startswith("classifier.")
    }
    preprocess, options = models[0].card.preprocess, {"members": members}
    card = ModelCard(architecture=ENSEMBLE, options=options, classes=(), preprocess=preprocess)
    return Model(card, params, {})


class Ensemble(Backbone):
    def __init__(self, card: ModelCard) -> None:
        cards = member_cards(card)
        self.members = nnx.List(map(vit.ViT, cards))
        self.inputs = tuple(own.preprocess for own in (card, *cards))
        width = sum(m.options.width * len(m.options.parts) for m in self.members)
        super().__init__(card, width)

    def __call__(self, x: jax.Array, ctx: ForwardContext) -> jax.Array:
        features, given = [], self.inputs[0]
        for member, own in zip(self.members, self.inputs[1:], strict=True):
            gain = np.divide(given.std, own.std).astype(x.dtype)
            shift = (np.subtract(given.mean, own.mean) / own.std).astype(x.dtype)
            member(x if own == given else x * gain + shift, ctx)
            features.append(ctx.extras["features"])
        return self.classify(jnp.concatenate(features, -1), ctx)

    def pack(self, params: Weights, compute: Compute) -> Weights:
        """`params` with each member's packed."""
        return dict(params) | {
            f"members.{position}.{name}": weight
            for position, member in enumerate(self.members)
            for name, weight in member.pack(member_weights(params, position), compute).items()
        }
