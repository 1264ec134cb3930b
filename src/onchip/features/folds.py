"""Divides images into folds for cross-validation, and samples them for choosing settings."""

import dataclasses

import numpy as np

from onchip.runtime.label_space import LabelSpace

FOLDS = 5
SAMPLED_PER_CLASS = 10
"""An image that is left out of a sample can only be recognised by others of its class."""


@dataclasses.dataclass(frozen=True)
class Folds:
    """A division of images into folds that keeps each group whole."""

    fold: np.ndarray
    """The fold of each image, from 0."""
    position: np.ndarray
    """From 0 to 1, evenly spread within each class and fold, and equal within a group. The images
    under some value are a stratified sample."""

    @property
    def count(self) -> int:
        return int(self.fold.max()) + 1


def make_folds(
    space: LabelSpace, labels: np.ndarray, groups: np.ndarray, ids: np.ndarray, seed: int = 0
) -> Folds:
    """Up to `FOLDS` stratified folds, which depend on the images' content and not on their order.

    Args:
        space: What the labels mean.
        labels: Of every image.
        groups: A number for each image, equal for those that must share a fold.
        ids: A uint64 hash of each image.
        seed: Chooses among the possible divisions.

    Returns:
        The folds. There are fewer only if there are fewer groups.
    """
    strata = space.fold_strata(labels, FOLDS)
    odd = np.random.default_rng(seed).integers(2**64, dtype=np.uint64) | np.uint64(1)
    shuffled = np.argsort(ids * odd, kind="stable")
    _, first, member_of, sizes = np.unique(
        groups[shuffled], return_index=True, return_inverse=True, return_counts=True
    )
    stratum = strata[shuffled[first]]
    fold, taken = np.empty(len(sizes), int), np.zeros((strata.max() + 1, FOLDS), int).tolist()
    totals = [0] * FOLDS
    for group in np.lexsort((first, stratum, -sizes)).tolist():  # The largest groups first.
        own, size = taken[stratum[group]], int(sizes[group])
        fold[group] = chosen = min(zip(own, totals, range(FOLDS), strict=True))[2]
        own[chosen] += size
        totals[chosen] += size
    order = np.lexsort((first, fold, stratum))
    _, start, cell, count = np.unique(
        (stratum * FOLDS + fold)[order], return_index=True, return_inverse=True, return_counts=True
    )
    position = np.empty(len(sizes))
    # The offset differs between folds, so that a class with one image a fold is thinned too.
    position[order] = (np.arange(len(order)) - start[cell] + (fold[order] + 0.5) / FOLDS) / count[
        cell
    ]
    group_of = member_of[np.argsort(shuffled)]
    return Folds(fold[group_of], position[group_of])


def sample_rows(
    space: LabelSpace, labels: np.ndarray, groups: np.ndarray, ids: np.ndarray, count: int
) -> np.ndarray:
    """A stratified sample from as many groups as possible. Of many classes it takes only some.

    Args:
        space: What the labels mean.
        labels: Of every image.
        groups: A number for each image, equal for related ones.
        ids: A uint64 hash of each image.
        count: The size of the sample.

    Returns:
        That many rows, or all if there are no more, in ascending order.
    """
    rows = np.arange(len(labels))
    if len(rows) <= count:
        return rows
    if space.exclusive:
        rows = np.flatnonzero(np.isin(labels, _sampled_classes(labels, count)))
    labels, groups, ids = labels[rows], groups[rows], ids[rows]
    by_group, turn = np.lexsort((ids, groups)), np.empty(len(rows))
    turn[by_group] = np.arange(len(rows)) - np.searchsorted(groups[by_group], groups[by_group])
    order = np.lexsort((ids, make_folds(space, labels, groups, ids).position, turn))
    return np.sort(rows[order[:count]])


def _sampled_classes(labels: np.ndarray, count: int) -> np.ndarray:
    """Random classes that can fill a sample of `count`. Those with one image come last."""
    classes, sizes = np.unique(labels, return_counts=True)
    order = np.lexsort((np.random.default_rng(0).random(len(classes)), sizes == 1))
    given = np.cumsum(np.minimum(sizes[order], SAMPLED_PER_CLASS))
    return classes[order[: np.searchsorted(given, count) + 1]]
