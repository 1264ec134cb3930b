"""A linear head with all that decides its fit, so that what is saved is what is cross-validated."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onchip.data.look_alikes import with_look_alikes
from onchip.features.folds import Folds, make_folds, sample_rows
from onchip.features.linear import HeadLoss, LinearProblem
from onchip.tasks import Task

L2_SHARES = (2e-5, 8e-5, 3e-4, 1.2e-3, 5e-3, 2e-2)
"""The penalties that `choose_l2` tries, as shares of the features' mean square length."""
MAX_SEARCH_LABELS, MIN_SEARCH_IMAGES = 20_000, 1000
"""It searches on a sample with this many images times outputs, but no fewer images than this."""


class Labelled(NamedTuple):
    """Columns with a row for each image."""

    features: np.ndarray
    labels: np.ndarray
    ids: np.ndarray
    """A uint64 hash of each image."""
    groups: np.ndarray
    """Equal for images that must share a fold."""
    look_alikes: bool = False
    """Whether a head's cross-validation also holds each image's look-alike out with it."""

    def folds(self, task: Task) -> Folds:
        """Up to five folds, stratified as suits `task`."""
        return make_folds(task.card.label_space, self.labels, self.groups, self.ids)

    def sample(self, task: Task, count: int) -> np.ndarray:
        """The rows of at most `count` images, on which to choose settings for `task`."""
        return sample_rows(task.card.label_space, self.labels, self.groups, self.ids, count)


class LinearHead:
    """A head on all the features, with a given penalty.

    Args:
        task: Gives the loss and the scale of a number.
        images: What it is fitted on.
        loss: What it minimises.
        l2: Its penalty.
    """

    def __init__(self, task: Task, images: Labelled, loss: HeadLoss, l2: float) -> None:
        self.task, self.images, self._loss, self.l2 = task, images, loss, l2

    @functools.cached_property
    def folds(self) -> Folds:
        images = self.images
        if images.look_alikes:
            joined = with_look_alikes(images.features, images.labels, images.groups, images.ids)
            images = images._replace(groups=joined)
        return images.folds(self.task)

    @functools.cached_property
    def problem(self) -> LinearProblem:
        """Of the task's own kind of fit on the network's usual features."""
        return LinearProblem(self.task, self.images.features, self.images.labels, self._loss)

    def fit(self) -> tuple[np.ndarray, np.ndarray]:
        """The kernel (features, outputs) and the bias, from all the images."""
        return self.problem.fit(self.l2)

    def fit_without_first_fold(self) -> tuple[np.ndarray, np.ndarray]:
        """Like `fit`, for the head that gave the first fold its answers."""
        return self.problem.fit(self.l2, self.folds.fold != 0)

    @functools.cached_property
    def all_out_of_fold(self) -> np.ndarray:
        """(images, outputs): `out_of_fold` where every image may be trained on."""
        return self.out_of_fold([None])[0]

    def out_of_fold(self, masks: Sequence[np.ndarray | None]) -> np.ndarray:
        """Give each image's logits from a head that owes nothing to its fold.

        Args:
            masks: For each cross-validation, the images that it may train on, or None for all.

        Returns:
            (masks, images, outputs).
        """
        return np.concatenate([self.problem.out_of_fold(self.folds, [(self.l2, m)]) for m in masks])


def choose_l2(task: Task, images: Labelled, loss: HeadLoss) -> float | None:
    """Find the l2 penalty that cross-validates best.

    Args:
        task: Gives the score.
        images: The training images.
        loss: What the head minimises.

    Returns:
        The penalty, or None if the images are one group.
    """
    folds, count = images.folds(task), len(images.labels)
    most = max(MIN_SEARCH_IMAGES, MAX_SEARCH_LABELS // max(task.card.outputs, 4))
    rows = images.sample(task, most)
    if len(np.unique(folds.fold[rows])) < 2:
        return None
    problem = LinearProblem(task, images.features[rows], images.labels[rows], loss)
    tried = [float(f"{share * problem.mean_square_length:.2g}") for share in L2_SHARES]
    sample = Folds(folds.fold[rows], folds.position[rows])
    results = map(problem.evaluate, problem.out_of_fold(sample, [(l2, None) for l2 in tried]))
    ranks = [task.rank(result.metrics[task.metric], result.loss) for result in results]
    # The loss is a mean, so the same prior is a smaller penalty on more images.
    return float(f"{tried[ranks.index(max(ranks))] * len(rows) / count:.2g}")
