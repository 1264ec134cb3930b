"""The linear head on frozen features: the one fit that is both cross-validated and saved.

It minimises the task's mean loss plus `l2 * sum(kernel**2) / 2`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from onchip.core.progress import progress
from onchip.features import lbfgs
from onchip.features.folds import Folds
from onchip.runtime.label_space import LabelSpace
from onchip.tasks import EvalResult, Outputs, Task, task_of

TOLERANCE, FOLD_TOLERANCE = 1e-3, 5e-3
"""A fit that is only scored may stop sooner."""
CURVATURE = 0.1
"""A typical second derivative of the loss by a logit. It affects only the speed of solving."""
MAX_WEIGHTS = 20_000_000
"""Fits are solved side by side up to this many weights, counting the solver's history."""
BLOCK_LOGITS = 2_000_000
"""The gradient is summed over blocks of images, so its memory does not grow with their number."""
BLOCK_IMAGES = 4096
"""So many are rotated at a time, which spares copies of all the features."""
MAX_AXES, SOME_AXES = 2048, 256
"""With more features and more images than the first, only so many principal axes are found."""

Transform = Callable[[np.ndarray], np.ndarray]
LossGradient = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""(logits, labels) -> the derivative of each image's loss by its logits."""


@dataclasses.dataclass(frozen=True)
class HeadLoss:
    """What a fit minimises, apart from its penalty. By default, the task's loss on the labels."""

    balance: bool = True
    """Weight the classes so that they count alike."""
    gradient: LossGradient | None = None
    """Of another loss than the task's own."""
    squared: bool = False
    """Minimise the squared error instead, which has a closed form. Few labels do better with it."""


class LinearProblem:
    """Features and labels, prepared once for any number of fits.

    Args:
        task: Gives the loss and the scale of a number. `self.task` is it without calibration.
        features: float32 (images, features).
        labels: Of every image; or with `targets`, of the first ones.
        loss: What to minimise.
        targets: (images, outputs), as `Task.targets` gives them, to learn in place of the labels.
    """

    def __init__(
        self,
        task: Task,
        features: np.ndarray,
        labels: np.ndarray,
        loss: HeadLoss = HeadLoss(),
        targets: np.ndarray | None = None,
    ) -> None:
        self.task = task_of(dataclasses.replace(task.card, temperature=1.0, thresholds=None))
        self.labels, self._loss, self._targets = labels, loss, targets
        self._outputs = len(task.card.classes)
        self._activate = LabelSpace.of(task.card.task, task.card.classes).activate
        self._mean = features.mean(0)
        self._inputs, self._unrotate = _rotated(features, self._mean)
        self._variances = np.einsum("ni,ni->i", self._inputs, self._inputs) / len(features)

    @property
    def mean_square_length(self) -> float:
        """Of the features, less their mean. A penalty means the same only in proportion to it."""
        return float(self._variances[:-1].sum())

    def fit(self, l2: float, mask: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The kernel (features, outputs) and the bias with `l2`, on all images or on `mask`."""
        masks = np.ones((1, len(self._inputs)), bool) if mask is None else mask[None]
        with progress("Fitting the classifier", lbfgs.MAX_ITERATIONS) as advance:
            (solved,) = self._solve(masks, np.array([l2]), TOLERANCE, advance)
        kernel = self._unrotate(solved[:-1])
        return kernel, solved[-1] - self._mean @ kernel

    def out_of_fold(
        self,
        folds: Folds,
        settings: list[tuple[float, np.ndarray | None]],
        only: Sequence[int] = (),
    ) -> np.ndarray:
        """Give each image's logits from a fit that did not see its fold.

        Args:
            folds: At least two.
            settings: For each cross-validation, its l2 and a mask of the images that it may train
                on, or None for all.
            only: The folds whose logits are wanted, if not all. The others' are 0.

        Returns:
            (settings, images, outputs).
        """
        logits = np.zeros((len(settings), len(self.labels), self._outputs), np.float32)
        fits = list(itertools.product(range(len(settings)), only or range(folds.count)))
        size = self._outputs * 2 * lbfgs.HISTORY * len(self._variances)
        starts = range(0, len(fits), max(1, MAX_WEIGHTS // size))
        with progress("Cross-validating", len(starts) * lbfgs.MAX_ITERATIONS) as advance:
            for start in starts:
                some = fits[start : start + starts.step]
                masks = np.stack([folds.fold != fold for _, fold in some])
                for mask, (index, _) in zip(masks, some, strict=True):
                    mask &= True if settings[index][1] is None else settings[index][1]
                penalties = np.array([settings[index][0] for index, _ in some])
                solved = self._solve(masks, penalties, FOLD_TOLERANCE, advance)
                for (index, fold), kernel in zip(some, solved, strict=True):
                    held = folds.fold == fold
                    logits[index, held] = self._inputs[held] @ kernel
        return logits

    def evaluate(self, logits: np.ndarray, rows: np.ndarray | None = None) -> EvalResult:
        """Score the `logits` of all the images, on all of them or on `rows`."""
        rows = np.arange(len(logits)) if rows is None else rows
        outputs = Outputs(rows, self.labels[rows], logits[rows], np.ones(len(rows), bool))
        return self.task.evaluate([outputs])

    def _solve(
        self, masks: np.ndarray, l2: np.ndarray, tolerance: float, advance: Callable[[int], None]
    ) -> np.ndarray:
        """(fits, inputs, outputs): a fit to each row of `masks`, with that entry of `l2`."""
        if self._loss.squared:
            advance(lbfgs.MAX_ITERATIONS)
            return np.stack(list(map(self._least_squares, self._weights(masks), l2)))
        used, outputs, fits = np.flatnonzero(masks.any(0)), self._outputs, len(masks)
        inputs = self._inputs if len(used) == masks.shape[1] else self._inputs[used]
        weights = self._weights(masks)[:, used]
        penalty = np.repeat(l2[:, None], len(self._variances), 1).astype(np.float32)
        penalty[:, -1] = 0  # The bias.
        size = max(256, BLOCK_LOGITS // (outputs * fits))

        @functools.lru_cache(maxsize=8)
        def targets(start: int) -> np.ndarray:
            return self._standard_targets(used[start : start + size])

        def gradient_at(kernel: np.ndarray) -> np.ndarray:
            total, flat = penalty * kernel, kernel.reshape(outputs * fits, -1)
            for start in range(0, len(used), size):
                block = slice(start, start + size)
                logits = (flat @ inputs[block].T).reshape(outputs, -1).T
                if self._loss.gradient:
                    labels = np.concatenate([self.labels[used[block]]] * fits)
                    errors = self._loss.gradient(logits, labels).T.reshape(outputs, fits, -1)
                else:  # The derivative has this form for every task.
                    answers = self._activate(logits).T.astype(np.float32, copy=False)
                    errors = answers.reshape(outputs, fits, -1) - targets(start)
                errors = (errors * weights[:, block]).reshape(outputs * fits, -1)
                total += (errors @ inputs[block]).reshape(total.shape)
            return total

        inverse_hessian = 1 / (CURVATURE * self._variances + penalty + np.float32(1e-12))
        solved = lbfgs.minimise(gradient_at, inverse_hessian, outputs, tolerance, advance)
        return solved.transpose(1, 2, 0)

    def _least_squares(self, weights: np.ndarray, l2: float) -> np.ndarray:
        rows = np.flatnonzero(weights)
        share = weights[rows, None].astype(np.float64)
        both = (
            self._inputs[rows, :-1],
            self.task.squared_scale * self._standard_targets(rows)[:, 0].T,
        )
        means = [(share * values).sum(0) / share.sum() for values in both]
        x, y = (np.sqrt(share) * (values - mean) for values, mean in zip(both, means, strict=True))
        few = len(x) < x.shape[1]
        square = x @ x.T if few else x.T @ x
        square[np.diag_indices_from(square)] += l2
        kernel = x.T @ np.linalg.solve(square, y) if few else np.linalg.solve(square, x.T @ y)
        return np.vstack([kernel, means[1] - means[0] @ kernel]).astype(np.float32)

    def _standard_targets(self, rows: np.ndarray) -> np.ndarray:
        """(outputs, 1, rows), with a number in standard deviations from its mean."""
        card, given = self.task.card, self._targets
        targets = self.task.targets(self.labels[rows]) if given is None else given[rows]
        standard = (targets.T - card.value_mean) / card.value_std
        return np.ascontiguousarray(standard, np.float32)[:, None]

    def _weights(self, masks: np.ndarray) -> np.ndarray:
        weights = (masks / np.maximum(masks.sum(1, keepdims=True), 1)).astype(np.float32)
        if self._loss.balance and self._targets is None:
            for row, mask in zip(weights, masks, strict=True):
                if mask.any() and (by_class := self.task.balance(self.labels[mask])) is not None:
                    row *= by_class[self.labels]
        return weights


def _rotated(features: np.ndarray, mean: np.ndarray) -> tuple[np.ndarray, Transform]:
    """The centred features along their principal axes, where the Hessian is nearly diagonal.

    Returns:
        Those with a last column of ones, and what turns a kernel on them into one on `features`.
    """
    count, width = features.shape
    if count < width and count <= MAX_AXES:
        centred = features - mean
        lengths, mixes = _eigenvectors(centred @ centred.T)
        inputs = np.column_stack([mixes * lengths, np.ones(count, np.float32)])
        return inputs, lambda kernel: centred.T @ (mixes / lengths @ kernel)
    blocks = [slice(start, start + BLOCK_IMAGES) for start in range(0, count, BLOCK_IMAGES)]
    if whole := width <= MAX_AXES:
        parts = (features[block] - mean for block in blocks)
        _, axes = _eigenvectors(functools.reduce(np.add, (part.T @ part for part in parts)))
    else:  # The largest axes, from a sample, and beside them what they leave of the features.
        sample = features[:: count // (4 * SOME_AXES) or 1][: 8 * SOME_AXES] - mean
        lengths, mixes = _eigenvectors(sample @ sample.T)
        axes = sample.T @ (mixes / lengths)[:, -SOME_AXES:]
    rank = axes.shape[1]
    inputs = np.ones((count, rank + (0 if whole else width) + 1), axes.dtype)
    for block in blocks:
        centred = features[block] - mean
        inputs[block, :rank] = along = centred @ axes
        if not whole:
            inputs[block, rank:-1] = centred - along @ axes.T
    if whole:
        return inputs, lambda kernel: axes @ kernel
    return inputs, lambda k: axes @ (k[:rank] - axes.T @ k[rank:]) + k[rank:]


def _eigenvectors(square: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues' roots in ascending order and their vectors, less rounding errors."""
    values, vectors = np.linalg.eigh(square)
    used = values > 1e-6 * values[-1].clip(0)
    return np.sqrt(values[used]), vectors[:, used]
