"""Spends `--minutes` on a pretrained ViT: on other networks, several at once, or more pixels."""

import dataclasses
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onchip.config import TrainConfig
from onchip.core.files import cache_or_none
from onchip.data.prepare import decoded_again
from onchip.data.seen import Seen
from onchip.data.store import Store
from onchip.features.choice import MAX_SAMPLE, ChosenHead
from onchip.features.embed import Embedder
from onchip.features.folds import sample_rows
from onchip.features.head import Labelled
from onchip.features.linear import HeadLoss
from onchip.features.parts import Parts, with_all_parts
from onchip.models.architectures import ensemble, vit
from onchip.models.loading import LoadedModel, joined, load_model, with_options
from onchip.models.pretrained.source import HubUnreachable
from onchip.pipeline.init_model import starting_model
from onchip.pipeline.setup import RunSetup
from onchip.recipes.recipe import ModelChoice
from onchip.runs.model import ModelCard
from onchip.runtime import notes
from onchip.training.context import TrainContext


class Network(NamedTuple):
    patch: int
    cost: float
    """Its time an image over the default network's, known before it is downloaded."""


SMALL, BASE = "facebook/dinov2-small", "facebook/dinov2-base"
NETWORKS = {
    SMALL: Network(14, 1.0),
    "google/siglip2-base-patch16-224": Network(16, 2.5),
    BASE: Network(14, 3.0),
}
LARGER_SIZES = (336, 448)
"""Multiples of both patch sizes."""
SIZE_EXPONENT = 2.3
"""Time grows with this power of the side: 2 for the layers, and more for attention."""
LEAST_GAIN = 0.01
"""A later candidate must lower the error by this share."""
RESERVED_SHARE = 0.15
"""Of the budget, for fitting, saving and reporting, and for an estimate that is too low."""
LEAST_EPOCHS = 3
TRAINING_COST = {"int8": 8.0}
"""The time to train on an image over that to compute its features, where it is not 3."""
TIMED_IMAGES = 16


class View(NamedTuple):
    """How a network is shown an image."""

    side: int
    tiles: bool = False

    def __str__(self) -> str:
        return f"{self.side} pixels{' in tiles' * self.tiles}"

    def cost(self, plain: "View") -> float:
        """Its time over that of `plain`."""
        return (1 + 4 * self.tiles) * (self.side / (1 + self.tiles) / plain.side) ** SIZE_EXPONENT


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One or more networks with one view, and how they did on the sample."""

    names: tuple[str, ...]
    view: View
    model: LoadedModel
    embedder: Embedder
    error: float
    network_s: float
    """Seconds an image in the networks."""

    def __str__(self) -> str:
        return f"{'+'.join(self.names)} at {self.view}"

    def or_better(self, other: "Candidate | None") -> "Candidate":
        """`other` if its error is clearly lower, and else this one."""
        return other if other and other.error < self.error * (1 - LEAST_GAIN) else self


def searches_networks(config: TrainConfig) -> bool:
    """Whether `config` leaves the choice of the network to `--minutes`."""
    return bool(config.minutes and not (config.model_name or config.recipe_file or config.teacher))


def with_best_network(setup: RunSetup, context: TrainContext) -> RunSetup:
    """Find the best use of `--minutes`, if the run starts with a head that chooses its features.

    Candidates are compared on a sample of the training images. One is tried only if the features of
    all the run's images could then be computed in the time that is left. The best single network is
    fine-tuned if the recipe has such a phase and there is time for it. If not, the search goes on
    to ensembles and to more pixels.

    Args:
        setup: A new run, with the recipe's or the user's network.
        context: The clock and the hosts, all of which must make this call.

    Returns:
        `setup`, with the best candidate in its recipe, so that a resume does not search again.
    """
    config = setup.config
    fixed = not setup.parts or setup.continues_a_run or (config.model_name and config.image_size)
    asked = config.fine_tune or config.recipe_file
    if not config.minutes or (setup.schedules and (fixed or asked)):
        return setup
    if setup.card.task == "anomaly":
        notes.note(
            "--minutes has no effect on anomalies. --model and --image-size trade time for detail."
        )
        return setup
    if fixed:
        notes.note(
            "--minutes has no effect, because only the classifier is fitted, on features that "
            "are already chosen. --fine-tune trains the other layers too."
        )
        return setup
    search = _Search(setup, context)
    first = best = search.first
    singles = [first]
    for name in search.other_networks() if searches_networks(config) else ():
        if tried := search.attempt([name], first.view, best):
            singles.append(tried)
            best = best.or_better(tried)
    fine_tunes = bool(setup.schedules) and search.can_fine_tune(best)
    if not fine_tunes:
        for other in sorted(singles, key=lambda single: single.error):
            if other.names[0] not in best.names and math.isfinite(other.error):
                best = best.or_better(search.attempt(best.names + other.names, best.view, best))
        best = best if config.image_size else search.with_best_view(best)
    megabytes = sum(weight.nbytes for weight in best.model.model.params.values()) / 1e6
    notes.note(
        f"--minutes {'kept' if best is first else 'chose'} {best}"
        f"{', and fine-tunes it' * fine_tunes}. Its weights are {megabytes:,.0f} MB, and a "
        f"prediction takes {best.network_s / first.network_s:.1f} times as long as the first one's."
    )
    unchanged = best is first and fine_tunes == bool(setup.schedules)
    return setup if unchanged else _switched(setup, best, fine_tunes, context)


class _Search:
    def __init__(self, setup: RunSetup, context: TrainContext) -> None:
        assert setup.init_model
        self._setup, self._context = setup, context
        train, groups = setup.plain_stores["train"], setup.data.groups["train"]
        rows = sample_rows(setup.task.space, train.labels, groups, train.ids(), MAX_SAMPLE)
        name, view = str(setup.recipe.model.pretrained), View(setup.card.preprocess.height)
        self._samples, self._groups = {view.side: train.take(rows)}, groups[rows]
        self._models = {name: setup.init_model}
        self._seconds: dict[tuple[str, View], float] = {}
        """An image in each network, with each view that it was tried with."""
        self._decoding_s = 0.0
        self.first = self._try((name,), view)

    def other_networks(self) -> list[str]:
        """Those that are worth trying beside the first. An accelerator leaves out the smallest."""
        taken = (SMALL, *self.first.names)
        return [
            name
            for name, network in NETWORKS.items()
            if name not in taken and self.first.view.side % network.patch == 0
        ]

    def can_fine_tune(self, best: Candidate) -> bool:
        stores, cost = self._setup.stores, TRAINING_COST.get(best.embedder.compute.precision, 3)
        passes = cost * (LEAST_EPOCHS * len(stores["train"]) + self._images / 3) + self._images
        return self._has_time(passes * best.network_s, f"fine-tuning {best}")

    def with_best_view(self, best: Candidate) -> Candidate:
        """Views are tried on the first network, and only those that help it on the others."""
        first, helped = self.first, []
        side, cards = first.view.side, ensemble.member_cards(best.model.model.card)
        if any(vit.options_of(card).tiles for card in cards):
            return best
        unit = math.lcm(*(vit.options_of(card).patch for card in (*cards, *self._first_cards)))
        tiled = [View(2 * side, tiles=True)] if 2 * side <= max(LARGER_SIZES) else []
        for views in (tiled, [View(s) for s in LARGER_SIZES if s > side and s % unit == 0]):
            smaller = first
            for view in views:
                tried = self.attempt(first.names, view, best)
                if tried is None or smaller.or_better(tried) is smaller:
                    break
                helped.append(smaller := tried)
        helped.sort(key=lambda tried: tried.error)
        if best.names != first.names:
            larger = (self.attempt(best.names, tried.view, best) for tried in helped)
            best = best.or_better(next(filter(None, larger), None))
        return best.or_better(helped[0] if helped else None)

    def attempt(self, names: Sequence[str], view: View, best: Candidate) -> Candidate | None:
        """The networks `names` with `view`, or None if there is no time or they cannot be had."""
        described, count = f"{'+'.join(names)} at {view}", len(self._groups)
        seconds = {name: self._estimate(name, view) for name in names}
        trial = count * sum(s for name, s in seconds.items() if (name, view) not in self._seconds)
        # Without a cache, the sample's features are not found again among all the images.
        rest = self._images - count * (cache_or_none(self._setup.config.cache) is not None)
        # If it loses, the features of `best` are still to be computed.
        slower = max(sum(seconds.values()), best.network_s)
        decoding = self._images * self._decoding_s * (view.side != self.first.view.side)
        if not self._has_time(trial + rest * slower + decoding, described):
            return None
        problem = None
        for name in [name for name in names if name not in self._models]:
            try:
                loaded = load_model(name)
                self._models[name] = dataclasses.replace(loaded, model=with_all_parts(loaded.model))
            except HubUnreachable as error:
                problem = str(error).partition("\n")[0]
        if problem := next(filter(None, self._context.group.gather(problem)), None):
            notes.warn(f"{described} is not tried. {problem}")
            return None
        return self._try(tuple(names), view)

    @property
    def _images(self) -> int:
        return sum(map(len, self._setup.stores.values()))

    @property
    def _first_cards(self) -> list[ModelCard]:
        return ensemble.member_cards(self.first.model.model.card)

    def _has_time(self, needed: float, purpose: str) -> bool:
        budget = 60 * (self._setup.config.minutes or 0) * (1 - RESERVED_SHARE)
        fits = self._context.group.gather(bool(needed <= budget - self._context.clock.total()))[0]
        if not fits:
            notes.note(f"--minutes leaves too little time for {purpose}.")
        return bool(fits)

    def _estimate(self, name: str, view: View) -> float:
        first = self.first
        if known := self._seconds.get((name, view)):
            return known
        if plain := self._seconds.get((name, first.view)):
            return plain * view.cost(first.view)
        return first.network_s * NETWORKS[name].cost / NETWORKS[first.names[0]].cost

    def _try(self, names: tuple[str, ...], view: View) -> Candidate:
        setup, gather, sample = self._setup, self._context.group.gather, self._sample(view.side)
        members = [self._with_view(self._models[name], view) for name in names]
        for name, member in zip(names, members, strict=True):
            if (name, view) not in self._seconds:
                self._seconds[name, view] = gather(self._time(member, sample))[0]
        model = joined(members)
        embedder = setup.embedder.for_card(model.model.card)
        values, valid = embedder((model.model.params, model.model.state), sample)
        columns = values, sample.labels, sample.ids(), self._groups
        images, parts = Labelled(*(column[valid] for column in columns)), Parts.of(embedder.card)
        assert parts
        with self._context.clock.doing("steps"):
            error = gather(ChosenHead(setup.task, images, HeadLoss(), parts).left_out_error())[0]
        seconds = sum(self._seconds[name, view] for name in names)
        candidate = Candidate(names, view, model, embedder, error, seconds)
        if math.isfinite(error):
            notes.note(
                f"Tried {candidate}: a squared error of {error:.3g} on left-out images, "
                f"and {1000 * seconds:.0f} ms an image."
            )
        return candidate

    def _with_view(self, loaded: LoadedModel, view: View) -> LoadedModel:
        """All networks are given the same pixels, which each normalises in its own way."""
        own, side = loaded.model.card.preprocess, view.side
        preprocess = dataclasses.replace(self._setup.card.preprocess, mean=own.mean, std=own.std)
        if side != preprocess.height:
            preprocess = dataclasses.replace(preprocess, height=side, width=side)
        card = dataclasses.replace(loaded.model.card, preprocess=preprocess)
        loaded = dataclasses.replace(loaded, model=dataclasses.replace(loaded.model, card=card))
        return with_options(loaded, {"tiles": True} if view.tiles else {})

    def _sample(self, side: int) -> Store:
        if side not in self._samples:
            setup, began = self._setup, time.perf_counter()
            preprocess = dataclasses.replace(setup.card.preprocess, height=side, width=side)
            with self._context.clock.doing("data"):
                usual, cache = next(iter(self._samples.values())), cache_or_none(setup.config.cache)
                self._samples[side] = decoded_again(usual, preprocess, cache)
            seconds = (time.perf_counter() - began) / len(usual)
            self._decoding_s = self._context.group.gather(seconds)[0]
        return self._samples[side]

    def _time(self, loaded: LoadedModel, sample: Store) -> float:
        """Compute one network's features of `sample`, and give its seconds an image."""
        model, count = loaded.model, min(TIMED_IMAGES, len(sample))
        embedder = self._setup.embedder.for_card(model.card)
        embedder((model.params, model.state), sample)
        if embedder.work.computed < count:  # The cache had them.
            embedder = embedder.without_cache()
            embedder((model.params, model.state), sample.take(np.arange(count)))
        return embedder.work.seconds / embedder.work.computed


def _switched(
    setup: RunSetup, best: Candidate, fine_tunes: bool, context: TrainContext
) -> RunSetup:
    """`setup` for the networks and the view of `best`."""
    preprocess, recipe, data, seen = (
        best.embedder.card.preprocess,
        setup.recipe,
        setup.data,
        setup.seen,
    )
    name = "+".join(best.names)
    model = recipe.model if name == recipe.model.pretrained else ModelChoice(pretrained=name)
    if best.view.tiles:
        model = dataclasses.replace(model, options=model.options | {"tiles": True})
    recipe = dataclasses.replace(
        recipe,
        model=model,
        input=dataclasses.replace(recipe.input, size=best.view.side),
        phase=recipe.phase if fine_tunes else recipe.phase[:1],
    )
    spare = data.cut == ("val",) and "test" in data.stores and setup.config.val is None
    if spare and setup.schedules and not fine_tunes:  # That val was only for the fine-tuning.
        data, seen = data.without_val(), Seen.join([seen, Seen(data.signatures["val"])])
    with context.clock.doing("data"):
        augment = recipe.augment if fine_tunes else None
        data = data.at_size(preprocess, augment, cache_or_none(setup.config.cache))
        data.plain_train()
    card, start = starting_model(recipe, data, preprocess, best.model)
    return dataclasses.replace(
        setup,
        recipe=recipe,
        card=card,
        data=data,
        embedder=best.embedder,
        init_model=best.model,
        start=start,
        parts=Parts.of(best.model.model.card),
        seen=seen,
    )
