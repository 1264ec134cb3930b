"""Computes a frozen network's features on every device and host, and reads them from the cache."""

import collections
import contextlib
import copy
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash

import onchip
from onchip.core.clock import Clock
from onchip.core.progress import progress, waiting
from onchip.data.batches import to_device
from onchip.data.store import Store
from onchip.distributed.group import ProcessGroup
from onchip.features.cache import FOLDER, FeatureCache, pixel_keys
from onchip.hardware.target import Target
from onchip.inference.evaluate import Evaluator
from onchip.models.architectures import ensemble
from onchip.models.loading import FLAX, network_builder
from onchip.models.network import Network, forward_flops
from onchip.models.registry import ARCHITECTURES
from onchip.ops.context import Compute
from onchip.runs.model import ModelCard, Variables

Output = Literal["features", "feature_map", "logits"]
"""The classifier's input, the same before pooling, or the classifier's output."""
_Parts = list[tuple[np.ndarray, np.ndarray]]
"""Pairs of rows and their values."""


class Features(NamedTuple):
    values: np.ndarray
    """float32, a flat row for each image."""
    valid: np.ndarray
    """False for a file that turned out to be unreadable."""


@dataclasses.dataclass
class Work:
    """What an embedder has done so far."""

    cached: int = 0
    """How many images it found in the cache."""
    computed: int = 0
    seconds: float = 0.0
    """Spent in the network, on the `computed` images."""
    devices: set[Any] = dataclasses.field(default_factory=set)


class Embedder:
    """Runs a network over images. It compiles the network only if the cache lacks some of them.

    Args:
        card: The network and its preprocessing.
        target: The devices and the precision.
        images: The most that it will be given at once, which decides the batch size.
        cache: The cache folder, or None to use none.
        output: What it gives. Only `logits` uses the classifier's weights.
        fastest: Use int8 where that is faster than the target's precision.
        module: The user's own Flax module, if the card is of one.
        clock: Counts its time.
        group: The hosts, all of which must make the same calls.
        on_start: Called after compiling, just before the devices start.
    """

    def __init__(
        self,
        card: ModelCard,
        target: Target,
        images: int,
        *,
        cache: Path | None,
        output: Output = "features",
        fastest: bool = False,
        module: Any = None,
        clock: Clock | None = None,
        group: ProcessGroup | None = None,
        on_start: Callable[[], None] = lambda: None,
    ) -> None:
        self.card, self.target, self.work = card, target, Work()
        self._images, self._cache, self._output, self._module = images, cache, output, module
        self._clock, self._group = clock or Clock(), group or ProcessGroup()
        self._on_start, self._fastest = on_start, fastest
        self._held: dict[Any, _Parts] = collections.defaultdict(list)
        """What it has returned, by the rows of a store's examples."""
        self._relatives: list[Embedder] = [self]

    def for_card(self, card: ModelCard) -> "Embedder":
        """One like this for the network of `card`. Asked again, it gives the same one."""
        for known in self._relatives:
            if _backbone(known.card) == _backbone(card):
                return known
        new = self._copy(card)
        self._relatives.append(new)
        return new

    def without_cache(self) -> "Embedder":
        """One like this that computes everything anew."""
        new = self._copy(self.card)
        new._cache, new._relatives = None, [new]
        return new

    def forget(self) -> None:
        """Free the features that it holds in memory."""
        for relative in self._relatives:
            relative._held.clear()

    def _copy(self, card: ModelCard) -> "Embedder":
        new = copy.copy(self)
        for computed in ("network", "evaluator"):
            vars(new).pop(computed, None)
        new.card, new.work, new._held = card, Work(), collections.defaultdict(list)
        return new

    @property
    def compute(self) -> Compute:
        fast = Compute.for_frozen_features(self.target, self.card.architecture)
        return fast if self._fastest else Compute.on(self.target)

    @functools.cached_property
    def network(self) -> Network:
        return network_builder(self.card, self._module)(self.compute)

    @functools.cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator(
            self.network, self.card.preprocess, self.target, self._images, self._output
        )

    def __call__(self, weights: Variables, store: Store) -> Features:
        """Give the features of some images.

        Args:
            weights: The network's, on the host.
            store: The images, decoded with the card's preprocessing.

        Returns:
            A row for each image.
        """
        if self.card.architecture == ensemble.ENSEMBLE and self._output == "features":
            return self._of_members(weights, store)
        with self._clock.doing("data"):
            key = self._key(weights)
            held = self._held[key, store.load]
            parts = _among(held, store.rows)
            missing = _without(np.arange(len(store)), parts)
            entry = self._entry(key, store) if len(missing) else None
            keys = np.zeros(len(store), np.uint64)
            if entry:
                keys[missing] = pixel_keys(store.take(missing))
                parts += [(missing[at], values) for at, values in entry.read(keys[missing])]
            absent = self._on_any_host(_without(missing, parts), len(store))
        self.work.cached += len(missing) - len(absent)
        valid = np.ones(len(store), bool)
        if len(absent):
            with contextlib.closing(entry) if entry else contextlib.nullcontext():
                for rows, values, sound in self.batches(weights, store.take(absent)):
                    parts.append((absent[rows], values))
                    valid[absent[rows]] = sound
                    if entry:
                        entry.add(keys[absent[rows[sound]]], values[sound])
        whole = np.empty((len(store), parts[0][1].shape[1] if parts else 0), np.float32)
        for rows, values in parts:
            whole[rows] = values
        if len(missing):
            held.append((np.where(valid, store.rows, -1), whole))
        return Features(whole, valid)

    def _of_members(self, weights: Variables, store: Store) -> Features:
        """Each member has its own entry in the cache, which serves any ensemble that it is in."""
        members = [self.for_card(card) for card in ensemble.member_cards(self.card)]
        found = [
            member((ensemble.member_weights(weights[0], position), {}), store)
            for position, member in enumerate(members)
        ]
        works = [member.work for member in members]
        computed = min(work.computed for work in works)
        seconds = sum(work.seconds * computed / max(1, work.computed) for work in works)
        devices = set().union(*(work.devices for work in works))
        self.work = Work(max(work.cached for work in works), computed, seconds, devices)
        return Features(np.hstack([values for values, _ in found]), found[0].valid)

    def batches(
        self, weights: Variables, store: Store
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield the rows, values and validity of each batch of `store`, without the cache."""
        with self._clock.doing("compile"), waiting("compiling"):
            evaluator = self.evaluator
            evaluator.compile(max(len(store), self._images) * self._flops_per_image())
        self._on_start()
        task = f"Computing {self._output.replace('_map', ' maps')}"
        with self._clock.doing("steps"), progress(task, len(store)) as advance:
            began, params = time.perf_counter(), dict(weights[0])
            for name, like in self.network.shapes[0].items():
                if self._output != "logits" and _in_classifier(name, self.network.classifier):
                    params[name] = np.zeros(like.shape, np.float32)  # It may have other classes.
            params = {name: params[name] for name in self.network.shapes[0]}
            variables = evaluator.pack(to_device((params, weights[1]), self.target.replicated))
            for batch in evaluator.run(variables, store):
                yield batch.rows, batch.values.reshape(len(batch.rows), -1), batch.valid
                advance(len(batch.rows))
        self.work.computed += len(store)
        self.work.seconds += time.perf_counter() - began
        self.work.devices |= evaluator.devices_used

    def _flops_per_image(self) -> float:
        """Decides how long a GPU's compiler tunes. Counting takes a second, so others skip it."""
        if self.target.platform != "gpu":
            return math.inf
        plain = network_builder(self.card, self._module)(Compute(plain=True))
        return forward_flops(plain, self.card.preprocess.shape)

    def _key(self, weights: Variables) -> str:
        """A hash of all that decides the values, apart from the pixels."""
        card, output, chip = self.card, self._output, self.target.devices[0].device_kind
        inputs = card.preprocess.shape, card.preprocess.mean, card.preprocess.std
        kind = {"features": False, "logits": card.head}.get(output, output)
        network = card.architecture, sorted(card.options.items()), kind
        settings = onchip.__version__, network, inputs, self.compute.precision, chip
        digest = xxhash.xxh3_64(ascii(settings).encode())
        skip_classifier = output != "logits" and card.architecture in ARCHITECTURES
        for name, weight in sorted((weights[0] | weights[1]).items()):
            if not (skip_classifier and name.startswith(("classifier.", "auxiliary."))):
                digest.update(f"{name}{weight.shape}".encode())
                digest.update(np.ascontiguousarray(weight).data)
        return digest.hexdigest()

    def _entry(self, key: str, store: Store) -> FeatureCache | None:
        # No key can describe the code of a user's module. On an accelerator, decoding a streamed
        # image to find its key takes as long as computing its features.
        slower = store.kind == "stream" and self.target.platform != "cpu"
        if self._cache is None or self.card.architecture == FLAX or slower:
            return None
        return FeatureCache(self._cache / FOLDER / key)

    def _on_any_host(self, rows: np.ndarray, count: int) -> np.ndarray:
        """Hosts run the network together, so all of them compute whatever one of them lacks."""
        lacking = np.zeros(count, bool)
        lacking[rows] = True
        for theirs in self._group.gather(np.packbits(lacking).tobytes().hex()):
            lacking |= (
                np.unpackbits(np.frombuffer(bytes.fromhex(theirs), np.uint8), count=count) > 0
            )
        return np.flatnonzero(lacking)


def _backbone(card: ModelCard) -> tuple[Any, ...]:
    return card.architecture, card.options, card.preprocess


def _in_classifier(name: str, classifier: str | None) -> bool:
    return name.rpartition(".")[0] in (classifier, f"auxiliary.{classifier}")


def _among(held: _Parts, wanted: np.ndarray) -> _Parts:
    """The positions in `wanted` of the rows that are held, with their values."""
    parts = []
    for rows, values in held:
        _, there, here = np.intersect1d(rows, wanted, return_indices=True)
        parts += [(here, values[there])] if len(here) else []
    return parts


def _without(rows: np.ndarray, parts: _Parts) -> np.ndarray:
    return np.setdiff1d(rows, np.concatenate([rows[:0], *(found for found, _ in parts)]))
