"""Chooses which blocks of a ViT a head reads, and its penalty, for each data set.

Earlier blocks help on images that are unlike web photos, and harm others. The candidates are ranked
by the error of ridge regression on images that it leaves out, which has a closed form. A
cross-validation repeats the choice without each fold, so the choice does not flatter its score.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onchip.features.head import Labelled, LinearHead
from onchip.features.linear import HeadLoss, LinearProblem
from onchip.features.parts import Parts
from onchip.tasks import Task

PENALTIES = np.array([1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2])
"""For features whose mean square length is 1."""
MAX_SAMPLE = 500
"""The choice is made on at most this many images, so its time does not grow with the data."""
MAX_SQUARED = 2000
"""Up to this many images, a head minimises the squared error if its task allows that."""
OWN_LOSS_SHARE = 0.1
"""The task's own loss is flatter than the squared error, and needs this share of its penalty."""
LEAST_VARIANCE = 0.1
"""Added to each feature's variance before it is scaled by it, as a share of its part's mean."""


class Choice(NamedTuple):
    positions: tuple[int, ...]
    """Among the `Parts`."""
    l2: float


class ChosenHead(LinearHead):
    """A head that chooses its parts and its penalty.

    Args:
        task: Gives the loss and the scale of a number.
        images: What it is fitted on, with the features of `with_all_parts`.
        loss: What it minimises, unless that is the task's own loss and the images are few.
        parts: Of the features.
    """

    def __init__(self, task: Task, images: Labelled, loss: HeadLoss, parts: Parts) -> None:
        usual = parts.usual_features(images.features)
        super().__init__(task, images._replace(features=usual), loss, 0.0)
        self._features, self.parts = images.features, parts
        few = len(images.labels) <= MAX_SQUARED
        squared = bool(few and task.squared_scale and not loss.gradient)
        self._chosen_loss = dataclasses.replace(loss, squared=squared)
        self._sample = images.sample(task, MAX_SAMPLE)
        scales, products, sampled = [], [], images.features[self._sample]
        for position in range(len(parts.each)):
            sample = sampled[:, parts.columns([position])]
            variances = sample.var(0) + 1e-12
            weights = 1 / (variances + LEAST_VARIANCE * variances.mean())
            # This gives the part a mean square length of 1.
            scales.append(np.sqrt(weights / (weights @ variances)))
            scaled = (sample - sample.mean(0)) * scales[-1]
            products.append(scaled @ scaled.T)
        self._scales, self._products = scales, np.stack(products)
        self._problem_of = functools.lru_cache(maxsize=5 if few else 1)(self._new_problem)

    @functools.cached_property
    def choice(self) -> Choice:
        """Made on all the images."""
        return self._choose(np.ones(len(self._features), bool))

    def fit(self) -> tuple[np.ndarray, np.ndarray]:
        """The kernel for all the features, with zeros for those not chosen, and the bias."""
        return self._fit(self.choice, None)

    def fit_without_first_fold(self) -> tuple[np.ndarray, np.ndarray]:
        first = next(choice for choice, folds in self._fold_choices.items() if 0 in folds)
        return self._fit(first, self.folds.fold != 0)

    def left_out_error(self) -> float:
        """The choice's mean squared error on the sample, or infinity if it has too few groups."""
        errors = self._errors(np.ones(len(self._sample), bool))
        return math.inf if errors is None else float(errors.min()) / len(self._sample)

    def describe(self) -> str:
        """A sentence on what was chosen."""
        blocks = sorted({self.parts.each[position].block for position in self.choice.positions})
        named = f"block{'s' * (len(blocks) > 1)} {', '.join(map(str, blocks))}"
        return f"Cross-validation chose the features of {named}, and l2 = {self.choice.l2:g}."

    def _fit(self, choice: Choice, mask: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        positions, l2 = choice
        own, bias = self._problem_of(positions).fit(l2, mask)
        kernel = np.zeros((self._features.shape[1], len(bias)), np.float32)
        kernel[self.parts.columns(positions)] = own * self._scale(positions)[:, None]
        return kernel, bias

    def out_of_fold(self, masks: Sequence[np.ndarray | None]) -> np.ndarray:
        shape = len(masks), len(self._features), len(self.task.card.classes)
        logits = np.zeros(shape, np.float32)
        for (positions, l2), folds in sorted(self._fold_choices.items()):
            settings = [(l2, mask) for mask in masks]
            logits += self._problem_of(positions).out_of_fold(self.folds, settings, folds)
        return logits

    @functools.cached_property
    def _fold_choices(self) -> dict[Choice, list[int]]:
        choices = collections.defaultdict(list)
        for fold in range(self.folds.count):
            choices[self._choose(self.folds.fold != fold)].append(fold)
        return choices

    def _scale(self, positions: tuple[int, ...]) -> np.ndarray:
        pairs = zip(positions, self.parts.shares(positions).tolist(), strict=True)
        return np.concatenate([self._scales[position] * share**0.5 for position, share in pairs])

    def _new_problem(self, positions: tuple[int, ...]) -> LinearProblem:
        features = self._features.take(self.parts.columns(positions), axis=1)
        features *= self._scale(positions)
        return LinearProblem(self.task, features, self.images.labels, self._chosen_loss)

    def _errors(self, allowed: np.ndarray) -> np.ndarray | None:
        """Of each candidate and penalty, on the `allowed` images of the sample."""
        own = np.flatnonzero(allowed)
        rows = self._sample[own]
        if len(np.unique(groups := self.images.groups[rows])) < 3:
            return None
        targets = self.task.targets(self.images.labels[rows])
        targets = targets[:, targets.any(0)]
        products, errors = self._products[:, own][:, :, own], []
        for positions in self.parts.candidates():
            shares = self.parts.shares(positions).astype(np.float32)
            mean = np.tensordot(shares, products[list(positions)], 1)
            errors.append(_left_out_errors(mean, targets, groups))
        return np.stack(errors)

    def _choose(self, allowed: np.ndarray) -> Choice:
        """From the images of the sample that are `allowed`."""
        sampled, candidates = allowed[self._sample], self.parts.candidates()
        if (errors := self._errors(sampled)) is None:
            return Choice(candidates[0], float(np.median(PENALTIES)))
        best, penalty = np.unravel_index(errors.argmin(), errors.shape)
        # The loss is a mean, so the same prior is a smaller penalty on more images.
        l2 = PENALTIES[penalty] * sampled.sum() / allowed.sum()
        is_squared = self._chosen_loss.squared or not self.task.space.has_classes
        return Choice(candidates[best], float(f"{l2 * (1 if is_squared else OWN_LOSS_SHARE):.1g}"))


def _left_out_errors(products: np.ndarray, targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each of `PENALTIES`, the squared error of ridge regression on each group without it.

    Args:
        products: (images, images): the dot products of the features.
        targets: (images, outputs).
        groups: Equal for images that are left out together.

    Returns:
        The sums over all images.
    """
    count = len(targets)
    centred = products - products.mean(0) - products.mean(1, keepdims=True) + products.mean()
    values, vectors = np.linalg.eigh(centred.astype(np.float64))
    projected = vectors.T @ (targets - targets.mean(0))
    order = np.argsort(groups, kind="stable")
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    errors = np.zeros(len(PENALTIES))
    for position, l2 in enumerate(PENALTIES * count):
        left = l2 / (values.clip(0) + l2)  # The share of each component that the fit leaves.
        residuals = vectors @ (left[:, None] * projected)
        for size in np.unique(sizes):
            members = order[starts[sizes == size, None] + np.arange(size)]
            own = vectors[members]
            # These blocks of one minus the hat matrix turn a fit's residuals into left-out ones.
            blocks = (own * left) @ own.swapaxes(1, 2) - 1 / count
            errors[position] += (np.linalg.solve(blocks, residuals[members]) ** 2).sum()
    return errors
