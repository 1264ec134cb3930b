"""Chooses an int8 version of an export, and measures it against the float one in their runtime.

Each format offers candidates, from the most quantised to the most exact, and the first that keeps
the held-out score is taken. A small held-out set could pass a noisy file by luck, so a candidate
with integer arithmetic must also stay close to the float file's logits on training images.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from onchip.core.progress import progress
from onchip.data.skipped import Skipped
from onchip.data.store import Store, streamed_store
from onchip.exporting.interface import Runner
from onchip.inference.selection import Selection
from onchip.runs.model import ModelCard
from onchip.runtime.errors import InputError, OnchipError
from onchip.runtime.notes import note, say
from onchip.tasks import EvalResult, Outputs, task_of

CALIBRATION_IMAGES, TRIAL_IMAGES, MIN_IMAGES = 64, 24, 4
FLOAT_LAYER_SHARES = (0, 0.3)
"""For integer arithmetic: the share of the layers that is left in float, in each candidate."""
FLOAT16_SHARES = (0.2, 0.4)
"""For float arithmetic: the share of the weights that is stored as float16, in each candidate."""
BATCH = 8
TIMED_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class Candidate:
    content: bytes
    method: str
    """What is quantised, in words."""
    integer_arithmetic: bool

    @classmethod
    def integer(cls, content: bytes, layers: int, total: int, calibrated: bool) -> "Candidate":
        how = "calibrated on training images" if calibrated else "scaled for each image"
        return cls(content, f"int8 arithmetic in {layers} of {total} layers, {how}", True)

    @classmethod
    def weights_only(cls, content: bytes, layers: int, total: int) -> "Candidate":
        return cls(
            content, f"int8 weights in {layers} of {total} layers, and float arithmetic", False
        )


def large_layers(sizes: Mapping[str, int], float16_share: float) -> set[str]:
    """All but the smallest layers, which lose most by int8 weights and save least."""
    names = sorted(sizes, key=sizes.__getitem__)
    small = np.cumsum([sizes[name] for name in names]) <= float16_share * sum(sizes.values())
    return set(names[small.sum() :])


@dataclasses.dataclass(frozen=True)
class Quantization:
    """The images that a model is quantised with, and how much worse it may get."""

    card: ModelCard
    calibration: np.ndarray
    """Pixels that set the range of each activation."""
    trial: np.ndarray
    """Other pixels, on which a candidate's logits are compared with the float model's."""
    held_out: Store
    labels: np.ndarray
    """Of `held_out`, in the model's classes."""
    max_loss: float
    """In points: hundredths of the score."""

    @classmethod
    def of(cls, selection: Selection, max_loss: float) -> "Quantization":
        """Take training images from the data set that `selection` holds the held-out ones of."""
        card, held_out = selection.model.card, selection.store
        if selection.split == "train" or np.isin(held_out.ids(), selection.seen_ids).all():
            raise InputError(
                "The model trained on all of --data, so nothing is left to score on.",
                "Give data that also has images it did not train on.",
            )
        pixels = _training_pixels(selection)
        if len(pixels) < MIN_IMAGES:
            count = min(CALIBRATION_IMAGES + TRIAL_IMAGES, len(held_out) // 4)
            if count < MIN_IMAGES:
                raise InputError(
                    f"--data has {len(held_out):,} images, too few to calibrate and to score on.",
                    "Give the data that the model was trained on.",
                )
            note(f"--data has no training images. {count:,} others calibrate, and are not scored.")
            rows = np.random.default_rng(0).permutation(len(held_out))
            pixels, held_out = (
                _readable(held_out, rows[:count]),
                held_out.take(np.sort(rows[count:])),
            )
        trials = min(TRIAL_IMAGES, len(pixels) // 2)
        labels = card.label_space.relabel(held_out.labels, selection.positions)
        return cls(card, pixels[trials:], pixels[:trials], held_out, labels, max_loss)

    @property
    def max_error(self) -> float:
        """The limit of `error`. Noise of this share of the variance costs R2 `max_loss` points."""
        return self.max_loss / 100

    def error(self, wanted: np.ndarray, found: np.ndarray) -> float:
        """The mean squared error of logits, as a share of their variance between images."""
        error = float(np.mean((found - wanted) ** 2)) / max(float(wanted.var(0).mean()), 1e-12)
        return error if math.isfinite(error) else math.inf

    def logits(self, runner: Runner, pixels: np.ndarray) -> np.ndarray:
        """One image at a time, because a file may scale activations by the whole batch."""
        outputs = [runner.run(image[None])[0] for image in pixels.astype(np.float32)]
        return self.card.label_space.logits_of(np.concatenate(outputs))

    def score(self, runner: Runner, what: str) -> EvalResult:
        def batches() -> Iterator[Outputs]:
            with progress(f"Scoring the {what} file", len(self.held_out)) as advance:
                for start in range(0, len(self.held_out), BATCH):
                    rows = np.arange(start, min(start + BATCH, len(self.held_out)))
                    read = self.held_out.read(rows)
                    yield Outputs(
                        rows, self.labels[rows], self.logits(runner, read.pixels), read.valid
                    )
                    advance(len(rows))

        return task_of(self.card).evaluate(batches())


def _training_pixels(selection: Selection) -> np.ndarray:
    """A random sample of the train split, without the held-out images."""
    examples, held_out = selection.dataset.splits.get("train"), selection.store
    if examples is None:
        return np.zeros(0)
    rng, count = np.random.default_rng(0), CALIBRATION_IMAGES + TRIAL_IMAGES
    rows = np.arange(len(examples))
    rows = np.setdiff1d(rows, held_out.rows) if examples is held_out.examples else rows
    skipped = Skipped(len(examples), strict=False, training=False)
    store = streamed_store(examples, selection.model.card.preprocess, skipped)
    return _readable(store, rng.permutation(rows)[:count]) if len(rows) else np.zeros(0)


def _readable(store: Store, rows: np.ndarray) -> np.ndarray:
    read = store.read(rows)
    return read.pixels[read.valid]


def choose(
    job: Quantization,
    content: bytes,
    candidates: Iterable[Candidate],
    load: Callable[[bytes], Runner],
) -> tuple[bytes, dict[str, Any]]:
    """Find the first candidate that is good enough, or raise.

    Args:
        job: The images and the limit.
        content: The float file.
        candidates: Its int8 versions.
        load: Opens a file in its runtime.

    Returns:
        The chosen file, and `accuracy` and `int8` for the result of `onchip.export`.
    """
    (metric, name), original = task_of(job.card).int8_metric, load(content)
    wanted, before = job.logits(original, job.trial), job.score(original, "float")
    losses = []
    for candidate in candidates:
        runner = load(candidate.content)
        if (
            candidate.integer_arithmetic
            and job.error(wanted, job.logits(runner, job.trial)) > job.max_error
        ):
            say(f"Not exact enough: {candidate.method}.")
            continue
        after = job.score(runner, "int8")
        scores = before.metrics[metric], after.metrics[metric]
        losses.append(round(100 * (scores[0] - scores[1]), 9))
        if losses[-1] <= job.max_loss:
            break
        say(f"Loses {losses[-1]:.1f} points of {name}: {candidate.method}.")
    else:
        raise OnchipError(
            f"The best int8 file loses {min(losses):.1f} points of {name} on "
            f"{before.count:,} held-out images, so it was not written.",
            f"Allow that with --max-loss {math.ceil(min(losses))}, or export without --int8.",
        )

    def pair(values: Iterable[Any]) -> dict[str, Any]:
        return dict(zip(("before", "after"), values, strict=True))

    return candidate.content, {
        "accuracy": {"metric": metric, **pair(scores), "count": before.count},
        "int8": {
            "method": candidate.method,
            "bytes": pair([len(content), len(candidate.content)]),
            "milliseconds": pair(
                _milliseconds([original, runner], job.trial[:1].astype(np.float32))
            ),
        },
    }


def _milliseconds(runners: list[Runner], image: np.ndarray) -> list[float]:
    """The median time of each for one image. They take turns, so that other load affects both."""
    times: list[list[float]] = []
    while len(times) < 5 or (len(times) < 50 and np.sum(times) < TIMED_SECONDS):
        times.append([])
        for runner in runners:
            start = time.perf_counter()
            runner.run(image)
            times[-1].append(time.perf_counter() - start)
    return (1000 * np.median(times, 0)).tolist()
