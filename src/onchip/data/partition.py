"""Decides which images train, which choose among epochs, and which are scored.

No group lies in two splits, and the scored split has nothing that an earlier model has seen.
"""

import dataclasses
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from onchip.core.text import first_few
from onchip.data import split
from onchip.data.dataset import SPLITS
from onchip.data.look_alikes import with_look_alikes
from onchip.data.seen import Seen
from onchip.data.signatures import NO_GROUPS, Signatures
from onchip.data.store import Store
from onchip.runtime import notes
from onchip.runtime.errors import InputError
from onchip.runtime.label_space import LabelSpace

TRAIN, VAL, TEST, LEFT_OUT = 0, 1, 2, -1
SHARE_BESIDE_TEST = 0.1
SCORED_SHARE = 0.55
"""Of a validation split that also chooses. It is over half, so that an odd image is scored."""
LEAST_UNSEEN = 30
"""With a test split, val is cut from images that an earlier model has not seen if there are this
many, or as many as val is to have."""
COSTLY, RUINOUS = 0.1, 0.8
"""Shares of a class's training images. Rather than leave out more than the first, fewer held-out
images are left out if that is possible; rather than the second, the groups are divided anew."""


class Part(NamedTuple):
    """The images of one split of a run."""

    source: str
    """The split of the data that they come from."""
    rows: np.ndarray
    groups: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wanted:
    share: float
    """Of train, to validate on. 0 if there is a validation split, or none is needed."""
    pick: Literal["stratified", "first"]
    chooses: bool
    """Whether the validation images decide something that the score depends on."""
    seed: int
    group_by: str | None


def partition(
    stores: Mapping[str, Store],
    signatures: Mapping[str, Signatures],
    features: Mapping[str, np.ndarray] | None,
    space: LabelSpace,
    seen: Seen,
    wanted: Wanted,
) -> dict[str, Part]:
    """Divide the data, and say what was found and left out.

    Args:
        stores: The data's own splits, train first.
        signatures: Of each of those.
        features: A pretrained network's, of each of those.
        space: What the labels mean.
        seen: By the starting weights and the teacher.
        wanted: The settings.

    Returns:
        Train, and val, test or both.
    """
    groups, trained, used = seen.relate(signatures, features, wanted.group_by)
    if found := groups.describe():
        switch = "" if wanted.group_by == NO_GROUPS else " --group-by none turns this off."
        notes.note(f"{found} Each group stays on one side of the split.{switch}")
    if groups.too_few:
        notes.warn(
            f"Most classes have a single source, so {groups.too_few[0]} are on both sides of the "
            "split, and the score may be too high. Add images from other sources."
        )
    images = _Images(stores, np.concatenate(list(groups.numbers.values())), space, wanted.seed)
    untrained, fresh = ~np.isin(images.groups, trained), ~np.isin(images.groups, used)
    scored = TEST if "test" in stores else VAL
    divides_val, share = wanted.chooses and scored == VAL, wanted.share
    scorable = images.part == (scored if SPLITS[scored] in stores else TRAIN)
    if not fresh[scorable].any() and untrained[scorable].any():
        # A released run may have chosen on all its held-out images, and must stay usable.
        notes.warn(
            f"{' or '.join(seen.runs)} chose its epoch or thresholds on all the images that can be "
            "scored, so the score may be a little high. Add new images, or train that run again."
        )
        fresh = untrained
    usable = untrained if divides_val else fresh
    if SPLITS[scored] in stores:
        _require_unseen(fresh[images.part == scored], seen)
        why = f"because {' or '.join(seen.runs)} has seen them or others of their groups"
        images.leave_out((images.part == scored) & ~usable, why)
    if wanted.group_by == NO_GROUPS:
        images.warn_of_copies()
    else:
        if wanted.chooses and images.has(VAL) and images.has(TEST):
            images.leave_out_shared(VAL, images.part == TEST)
            share = 0 if images.has(VAL) else SHARE_BESIDE_TEST
        images.separate_train(scored)
    if share:
        train = images.part == TRAIN
        if scored == VAL:
            _require_unseen(fresh, seen)
            if features and wanted.group_by != NO_GROUPS:
                images.join_look_alikes(features["train"], train & usable, share)
        elif usable[train].sum() < min(LEAST_UNSEEN, share * train.sum()):
            usable = np.ones_like(usable)  # They are not scored.
        images.cut_val(share, wanted.pick, usable)
    if divides_val:
        _require_unseen(fresh[images.part == VAL], seen)
        images.divide_val(fresh)
    return images.parts()


def restore(
    stores: Mapping[str, Store], stored: Mapping[str, np.ndarray]
) -> dict[str, tuple[str, np.ndarray]]:
    """Find the splits that a run began with.

    Args:
        stores: The data's own splits, unchanged since.
        stored: The ids in each of the run's splits.

    Returns:
        For each of the run's splits, the data's split that it comes from and its rows there.
    """
    ids, parts = {name: store.ids() for name, store in stores.items()}, {}
    moved = {name: np.zeros(len(store), bool) for name, store in stores.items()}
    for position, name in reversed(list(enumerate(SPLITS))):
        if name not in stored:
            continue
        # A stored train split may list more images, such as a distillation's unlabelled ones.
        own, earlier = stored[name], [s for s in SPLITS[position:0:-1] if s in ids]
        source = next((s for s in earlier if np.isin(own, ids[s]).all()), "train")
        if name != "train" and np.array_equal(ids[source][: len(own)], own):
            rows = np.arange(len(own))  # The first images, whose copies may be in train.
        else:
            rows = np.flatnonzero(np.isin(ids[source], own) & ~moved[source])
        moved[source][rows] = True
        parts[name] = source, rows
    return dict(reversed(parts.items()))


def _require_unseen(fresh: np.ndarray, seen: Seen) -> None:
    if not fresh.any():
        raise InputError(
            f"No image is left to score: {' or '.join(seen.runs)} has seen every one that could "
            "be held out, or another of its group.",
            "Add new images, give --val PATH with new ones, or train that run again with the same "
            "data and --group-by as this one.",
        )


class _Images:
    """The images of all splits in one sequence of rows, and the `part` that each is to play."""

    def __init__(
        self, stores: Mapping[str, Store], groups: np.ndarray, space: LabelSpace, seed: int
    ) -> None:
        self.stores, self.groups, self.space, self.seed = stores, groups, space, seed
        self.ids = np.concatenate([store.ids() for store in stores.values()])
        self.labels = np.concatenate([store.labels for store in stores.values()])
        self.rows = np.concatenate([np.arange(len(store)) for store in stores.values()])
        self.source = np.repeat(list(map(SPLITS.index, stores)), list(map(len, stores.values())))
        self.part = self.source.copy()
        self._cut_groups = groups.copy()
        """Equal for the images that a new split keeps together."""

    def has(self, part: int) -> bool:
        return bool((self.part == part).any())

    def parts(self) -> dict[str, Part]:
        found = {name: np.flatnonzero(self.part == part) for part, name in enumerate(SPLITS)}
        return {
            name: Part(SPLITS[self.source[rows[0]]], self.rows[rows], self.groups[rows])
            for name, rows in found.items()
            if len(rows)
        }

    def leave_out(self, mask: np.ndarray, why: str) -> None:
        for part in np.unique(self.part[mask]):
            own = self.part == part
            paths = first_few([self._path(row) for row in np.flatnonzero(mask & own)[:3]], 3)
            notes.warn(
                f"Leaving out {(mask & own).sum():,} of the {own.sum():,} {SPLITS[part]} images, "
                f"{why}. For example: {paths}."
            )
        self.part[mask] = LEFT_OUT

    def leave_out_shared(self, part: int, others: np.ndarray) -> None:
        shared = (self.part == part) & np.isin(self.groups, self.groups[others])
        where = np.unique(self.part[others & np.isin(self.groups, self.groups[shared])])
        names = " or ".join(SPLITS[other] for other in where)
        self.leave_out(shared, f"because {names} has copies of them or others of their groups")

    def separate_train(self, scored: int) -> None:
        """Take the groups that are held out away from train, unless a class cannot spare them."""
        trained_on = "because their groups are trained on, and their classes cannot spare them"
        shared, of_train, of_held = self._shared()
        cheaper = (of_held > 0) & (of_held < np.minimum(of_train, 0.5))
        costly = shared & (of_train > COSTLY) & cheaper
        self.leave_out(np.isin(self.groups, self.groups[costly]) & (self.part > TRAIN), trained_on)
        shared, of_train, _ = self._shared()
        contested = np.isin(self.groups, self.groups[shared & (of_train > RUINOUS)])
        if (contested := contested & (self.part != LEFT_OUT)).any():
            held = contested & (self.part > TRAIN)
            stays_held = self._stratified(contested, min(held.sum() / contested.sum(), 0.5))
            notes.warn("The given splits share so many groups that these are divided anew.")
            self.leave_out(held & ~stays_held, trained_on)
        if not self.has(scored) and SPLITS[scored] in self.stores:
            raise InputError(
                f"Every {SPLITS[scored]} image has a copy or another of its group in train, "
                "and the groups are too few to divide.",
                "Add images from other sources, or accept that with --group-by none.",
            )
        self.leave_out_shared(TRAIN, self.part > TRAIN)

    def _shared(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each image: whether its group is both in train and held out, and which share of its
        class is in such groups, in train and among the held-out images."""
        train, held = self.part == TRAIN, self.part > TRAIN
        shared = np.isin(self.groups, np.intersect1d(self.groups[train], self.groups[held]))
        classes = self.labels if self.space.exclusive else np.zeros(len(train), int)
        of_train, of_held = (
            np.bincount(classes, side & shared) / np.bincount(classes, side).clip(1)
            for side in (train, held)
        )
        return shared & train, of_train[classes], of_held[classes]

    def warn_of_copies(self) -> None:
        in_train = np.isin(self.ids, self.ids[self.part == TRAIN])
        for part in (VAL, TEST):
            if len(rows := np.flatnonzero(in_train & (self.part == part))):
                notes.warn(
                    f"Train has copies of {len(rows):,} of the {(self.part == part).sum():,} "
                    f"{SPLITS[part]} images, such as {self._path(rows[0])}, so their score may be "
                    "too high. `onchip check` lists them."
                )

    def join_look_alikes(self, features: np.ndarray, among: np.ndarray, share: float) -> None:
        """For a split of this `share`. `features` are of train, whose rows come first."""
        rows = np.flatnonzero(among)
        self._cut_groups[rows] = with_look_alikes(
            features[rows], self.labels[rows], self.groups[rows], self.ids[rows], largest=share
        )

    def cut_val(self, share: float, pick: str, eligible: np.ndarray) -> None:
        train, held = self.part == TRAIN, np.zeros(len(self.part), bool)
        if pick == "first" and self.space.exclusive and eligible[train].all():
            if (first := split.first(self.labels[train], self.groups[train], share)) is not None:
                held[train] = first
            else:
                notes.note(
                    "The first images do not cover the classes in whole groups, so validation "
                    "takes some of each class."
                )
        if not held.any():
            held = self._stratified(train, share, eligible)
        if not held.any():
            raise InputError(
                "Nothing can be held out to validate on: every class is a single image or group.",
                "Add different images to each class, or give --val PATH.",
            )
        total, validated = (self.space.counts(self.labels[mask]) for mask in (train, held))
        if lacking := np.flatnonzero((total > 0) & (validated == 0)).tolist():
            names = first_few([self.space.classes[label].name for label in lacking])
            notes.warn(f"Too few different images to validate these classes: {names}.")
        self.part[held] = VAL

    def divide_val(self, fresh: np.ndarray) -> None:
        """Keep about half of val to choose with, and make the rest a test split.

        The images that are not `fresh` chose for an earlier model, so they can only choose again.
        """
        val = self.part == VAL
        choosing, share = val & ~fresh, 1 - SCORED_SHARE / fresh[val].mean()
        if share > 0.25:
            choosing |= self._stratified(val & fresh, share)
        if choosing.any():
            self.part[val & ~choosing] = TEST
            notes.note(
                f"{choosing.sum():,} of the {val.sum():,} validation images choose the epoch or "
                f"the thresholds, so the score is over the other {(self.part == TEST).sum():,}, "
                "which are called test."
            )

    def _stratified(
        self, among: np.ndarray, share: float, eligible: np.ndarray | None = None
    ) -> np.ndarray:
        labels, mask = self.labels[among], np.zeros_like(among)
        strata = labels if labels.ndim == 2 else self.space.strata(labels, share)
        groups, ids = self._cut_groups[among], self.ids[among]
        allowed = None if eligible is None else eligible[among]
        mask[among] = split.stratified(strata, groups, ids, share, self.seed, allowed)
        return mask

    def _path(self, row: int) -> str:
        return self.stores[SPLITS[self.source[row]]].path(int(self.rows[row]))
