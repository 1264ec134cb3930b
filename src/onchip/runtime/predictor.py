"""A model that is loaded once and answers many times: what `onchip.load` returns."""

import numbers
from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np

from . import heatmaps
from .drift import Baseline
from .errors import InputError, require, shown
from .forward import Forward, ModelOutputs
from .images import DECODED_AT_ONCE, Input, inputs
from .label_space import LabelSpace
from .prediction import Prediction
from .preprocess import Preprocess
from .video import check_every

FRAMES_AT_ONCE = 8
"""Each is held at its full size until it is answered."""


class Predictor:
    """A loaded model. `classes`, `predict`, `explain` and `embed` are public, and thread-safe.

    An image is a path, the bytes of an image file, a Pillow image, or a uint8 array of (height,
    width) or (height, width, 1, 3 or 4) in RGB order. It can have any size. A model that was
    trained on deep pixels or on chosen bands also takes arrays of those.

    Args:
        forward: Runs the network.
        preprocess: How an image becomes its input.
        label_space: How its outputs become an answer.
        unknown_threshold: The distance above which an image is unknown, if the model can tell.
        baseline: What tells drift from the training images, if the model has it.
    """

    def __init__(
        self,
        forward: Forward,
        preprocess: Preprocess,
        label_space: LabelSpace,
        unknown_threshold: float | None = None,
        baseline: Baseline | None = None,
    ) -> None:
        self.forward, self.preprocess, self.label_space = forward, preprocess, label_space
        self.unknown_threshold, self.baseline = unknown_threshold, baseline

    @property
    def classes(self) -> list[str]:
        """The name of each class or label. For a number, the name of its column."""
        return [label.name for label in self.label_space.classes]

    def predict(self, images: Any, *, top: int = 1, every: float | None = None) -> list[Prediction]:
        """Predict one image or several.

        Args:
            images: An image, any iterable of images, or an array of them along its first axis.
                The path of a video stands for its frames.
            top: How many of the likeliest classes to list in each prediction's `top`.
            every: For a video or an animation, the seconds between the frames to take.

        Returns:
            A dict for each image, as in the `predictions` of `onchip.predict`.

        Raises:
            InputError: An image cannot be read. The message says which.
        """
        check_every(every)
        return [answer for _, answer in self.stream(inputs(images, self.preprocess, every), top)]

    def explain(self, images: Any) -> list[np.ndarray]:
        """Show where in each image the answer came from.

        Args:
            images: As for `predict`.

        Returns:
            A float32 array for each image, with its upright height and width. For anomalies it is
            on the scale of the score. Otherwise it runs from 0 to 1, and is highest where the
            image speaks most for the answer. A part that the model crops off has 0.
        """
        require_classes(self.label_space, "This model")
        return [
            heatmaps.of_picture(self.heatmap(image.pixels), image.size, self.preprocess)
            for image in inputs(images, self.preprocess)
        ]

    def heatmap(self, pixels: np.ndarray, direction: np.ndarray | None = None) -> np.ndarray:
        """A coarse map of one input, for its answer or for the logits weighted by `direction`."""
        if direction is None or self.label_space.task == "anomaly":
            if (outputs := self.forward(pixels[None])).heatmap is not None:
                return heatmaps.smoothed(outputs.heatmap[0])
            (direction,) = self.label_space.direction(outputs.logits)
        if (grid := self.forward.attribute(pixels, direction)) is None:
            grid = heatmaps.by_occlusion(self.forward, pixels, direction)
        grid = heatmaps.smoothed(np.nan_to_num(grid, posinf=0, neginf=0))
        grid = (grid - min(0, np.median(grid))).clip(0)
        return grid / max(float(grid.max()), 1e-30)

    def embed(self, images: Any) -> np.ndarray:
        """Compute the features from which the model's last layer predicts.

        Args:
            images: As for `predict`.

        Returns:
            A float32 array with one row for each image. The rows are not normalised.
        """
        batches = self._batches(inputs(images, self.preprocess))
        rows = [self.forward(pixels, True).features for _, pixels in batches]
        if not rows:  # A blank image gives the empty result its width.
            return self.embed(np.zeros((1, 1), np.uint8))[:0]
        if rows[0] is None:
            raise InputError(
                "This model does not expose its features.",
                "Use predict, or train a built-in or pretrained network.",
            )
        return np.concatenate(rows)

    def stream(self, images: Iterable[Input], top: int) -> Iterator[tuple[Input, Prediction]]:
        """Each of the decoded `images` with its prediction, which lists the `top` classes."""
        check_top(top)
        require_classes(self.label_space, "This model")
        for batch, pixels in self._batches(images):
            for image, answer in zip(batch, self.answers(self.forward(pixels), top), strict=True):
                answer["path"] = image.path
                if image.time is not None:
                    answer["time"] = image.time
                yield image, answer

    def answers(
        self, outputs: ModelOutputs, top: int, labels: np.ndarray | None = None
    ) -> list[Prediction]:
        """Predictions without their paths. `labels` are the true ones, in the model's classes."""
        space, count = self.label_space, len(outputs.logits)
        labels = space.missing(count) if labels is None else labels
        limit = self.unknown_threshold
        distances = [None] * count if limit is None else outputs.distance.tolist()
        flags = [None] * count if limit is None else (outputs.distance > limit).tolist()
        referred = np.zeros(count, bool)
        if space.refers:  # Its limits were not measured on unknown images.
            referred = space.referred(space.activate(outputs.logits)) | np.array(flags, bool)
        answers = space.answers(outputs.logits, top)
        rows = zip(answers, flags, distances, referred.tolist(), labels, strict=True)
        found = [
            {"path": None, **answer, "unknown": flag, "distance": distance, "refer": refer}
            | space.truth(answer, label)
            for answer, flag, distance, refer, label in rows
        ]
        return cast(list[Prediction], found)

    def __repr__(self) -> str:
        return f"<onchip model: {shown(self.classes) if self.classes else 'features only'}>"

    def __reduce__(self) -> Any:
        raise InputError(
            "A loaded model cannot be copied or sent to another process.",
            "Call onchip.load in each process. Threads can share one model.",
        )

    def _batches(self, images: Iterable[Input]) -> Iterator[tuple[list[Input], np.ndarray]]:
        batch: list[Input] = []
        for image in images:
            batch.append(image)
            most = FRAMES_AT_ONCE if image.frame else max(DECODED_AT_ONCE, self.forward.max_batch)
            if len(batch) >= most:
                yield batch, np.stack([member.pixels for member in batch])
                batch = []
        if batch:
            yield batch, np.stack([member.pixels for member in batch])


def check_top(top: int) -> None:
    """Refuse a `top` that is not a number of classes."""
    require(isinstance(top, numbers.Integral) and top >= 1, "--top", top, "a whole number from 1")


def require_classes(space: LabelSpace, name: Any) -> None:
    """Refuse the model called `name` if its `space` has nothing to answer with."""
    if not space.classes:
        raise InputError(
            f"{name} is a backbone, which has features but no classes.",
            "Train it first, with `onchip train DATA --model NAME`. For its features, use embed.",
        )
