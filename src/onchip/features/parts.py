"""The parts that make up the features of a ViT, or of an ensemble of them."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onchip.models.architectures import ensemble, vit
from onchip.models.architectures.ensemble import ENSEMBLE
from onchip.models.registry import with_classes
from onchip.runs.model import Model, ModelCard


class Part(NamedTuple):
    name: str
    """As the ViT's option `features` has it."""
    block: int
    width: int
    member: int = 0


class Parts(NamedTuple):
    """All that are worth computing, in the order of their columns."""

    each: tuple[Part, ...]
    usual: int
    """How many come first, from the last block. Distances between images use only those."""

    @classmethod
    def of(cls, card: ModelCard) -> "Parts | None":
        """Those of the network of `card`, or None if it is neither a ViT nor an ensemble."""
        if card.architecture not in ("vit", ENSEMBLE):
            return None
        each, counts = [], []
        for member, own in enumerate(ensemble.member_cards(card)):
            offered, options = vit.feature_parts(own), vit.options_of(own)
            last = f"{options.depth}.token", f"{options.depth}.mean"
            usual = ["embedding"] if "embedding" in offered else [n for n in last if n in offered]
            names = *usual, *(name for name in offered if name not in usual)
            each += [Part(n, options.locate(n)[0], options.width, member) for n in names]
            counts.append(len(usual))
        return cls(tuple(each), counts[0])

    @property
    def usual_width(self) -> int:
        return sum(part.width for part in self.each[: self.usual])

    def usual_features(self, features: np.ndarray) -> np.ndarray:
        """The first columns of `features`, which belong to the `usual` parts."""
        return features[:, : self.usual_width]

    def candidates(self) -> list[tuple[int, ...]]:
        """Positions: of the last block, the last two and so on, and of all blocks but the last."""
        later = [
            len({p.block for p in self.each if p.member == part.member and p.block > part.block})
            for part in self.each
        ]
        spans = [(0, most) for most in range(max(later) + 1)] + [(1, max(later))] * any(later)
        return [tuple(i for i, n in enumerate(later) if low <= n <= high) for low, high in spans]

    def shares(self, positions: Sequence[int]) -> np.ndarray:
        """Weights for the parts at `positions` that sum to 1, and give each member the same."""
        members = np.array([self.each[position].member for position in positions])
        return 1 / (np.bincount(members)[members] * len(set(members)))

    def columns(self, positions: Sequence[int]) -> np.ndarray:
        """The features that belong to the parts at these `positions`."""
        ends = np.cumsum([part.width for part in self.each])
        return np.concatenate([np.arange(ends[p] - self.each[p].width, ends[p]) for p in positions])

    def pruned(self, model: Model) -> Model:
        """`model`, which has all these parts, less those that nothing reads."""
        kernel, each = model.params["classifier.kernel"], self.each
        firsts = {next(i for i, p in enumerate(each) if p.member == part.member) for part in each}
        kept = [
            position
            for position in range(len(each))
            if position < self.usual or position in firsts or kernel[self.columns([position])].any()
        ]
        by_member = itertools.groupby((each[position] for position in kept), lambda p: p.member)
        changes = [{"features": [part.name for part in own]} for _, own in by_member]
        options = model.card.options | changes[0]
        if model.card.architecture == ENSEMBLE:
            pairs = zip(model.card.options["members"], changes, strict=True)
            members = [member | {"options": member["options"] | new} for member, new in pairs]
            options = model.card.options | {"members": members}
        return dataclasses.replace(
            model,
            card=dataclasses.replace(model.card, options=options),
            params=model.params | {"classifier.kernel": kernel[self.columns(kept)]},
        )


def with_all_parts(model: Model) -> Model:
    """`model` with all the features that a `ChosenHead` chooses from, if it has `Parts`."""
    if (parts := Parts.of(model.card)) is None:
        return model
    if model.card.architecture != ENSEMBLE:
        return vit.with_features(model, [part.name for part in parts.each])
    members = [
        with_all_parts(Model(card, ensemble.member_weights(model.params, position), {}))
        for position, card in enumerate(ensemble.member_cards(model.card))
    ]
    joined = ensemble.join(members)
    card = dataclasses.replace(joined.card, preprocess=model.card.preprocess, task=model.card.task)
    joined = dataclasses.replace(joined, card=card)
    return with_classes(joined, model.card.classes, seed=0)
