"""The features of the images in `label`, which a background thread computes in a random order."""

import dataclasses
import threading
import time
from pathlib import Path

import numpy as np
from PIL import Image

from onchip.data.examples import Arrays
from onchip.data.scan import THUMBNAIL_BYTES, thumbnail
from onchip.data.skipped import Skipped
from onchip.data.store import Store, build_store
from onchip.features import active
from onchip.features.embed import Embedder
from onchip.features.parts import Parts
from onchip.hardware.target import Target
from onchip.labelling.choices import Choices
from onchip.runs.model import Model
from onchip.runtime import decode, notes
from onchip.runtime.errors import InputError

FIRST_PART, LARGEST_PART, PART_SECONDS = 32, 8192, 10.0
"""Images are taken in parts, which double for as long as one takes under this time."""
SAMPLE = 1500
"""The projection is fitted again until it has seen this many images."""
READ_AT_ONCE = 256


class Photos:
    """Starts the thread. Every array has a row for each image, which holds once it is `ready`.

    Args:
        choices: The images and their order.
        model: The network.
        target: The devices and the precision.
        cache: The cache folder, or None to use none.
        fastest: Use int8 where that is faster than the target's precision.

    Attributes:
        points: From a `Projection`.
        usual: The features that distances are measured on, as float16.
        failure: Why the thread ended early, if it did.
    """

    def __init__(
        self, choices: Choices, model: Model, target: Target, cache: Path | None, fastest: bool
    ) -> None:
        count, self.preprocess = len(choices), model.card.preprocess
        self._choices, self._model, self._cache = choices, model, cache
        self._embedder = Embedder(model.card, target, FIRST_PART, cache=cache, fastest=fastest)
        self._parts, self._skipped = (
            Parts.of(model.card),
            Skipped(count + 1, strict=False, training=False),
        )
        self.ready, self.unreadable = np.zeros(count, bool), np.zeros(count, bool)
        self.points = np.zeros((count, active.LAST + active.EARLY), np.float32)
        self.usual, self.ids = np.zeros((count, 0), np.float16), np.zeros(count, np.uint64)
        self.thumbnails = np.zeros((count, THUMBNAIL_BYTES), np.uint8)
        self.failure: str | None = None
        self._sample: list[tuple[np.ndarray, np.ndarray]] = []
        self._stopping, self.started = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._work, name="onchip-features", daemon=True)
        self._thread.start()

    @property
    def finished(self) -> bool:
        return not self._thread.is_alive()

    def close(self) -> None:
        self._stopping.set()
        self._thread.join()

    def picture(self, row: int, side: int) -> Image.Image:
        """The whole image of a `row`, no larger than `side`. Raises `Unreadable`."""
        _, examples, row = self._choices.place(row)
        if isinstance(examples, Arrays):
            pixels = examples.pixels[row]
            image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
        else:
            size = dataclasses.replace(self.preprocess, height=side // 2, width=side // 2)
            image = decode.picture_of(examples.read(row), size).image
        image.thumbnail((side, side))
        return image

    def _work(self) -> None:
        left, size = self._choices.order, FIRST_PART
        try:
            while len(left) and not self._stopping.is_set():
                # Images that a person has just labelled go first, so that the head learns them.
                chosen = np.isin(left, list(self._choices.actions.copy()))
                left = (
                    left[np.argsort(~chosen, kind="stable")] if chosen.sum() < size // 2 else left
                )
                began, (rows, left) = time.monotonic(), np.split(left, [size])
                self._add(np.sort(rows))
                self.started.set()
                size = (
                    min(2 * size, LARGEST_PART) if time.monotonic() - began < PART_SECONDS else size
                )
        except Exception as error:
            self.failure = f"The features could not be computed: {error!s:.500}"
            notes.warn(self.failure)
        self.started.set()

    def _add(self, rows: np.ndarray) -> None:
        start, found = 0, []
        for examples in self._choices.dataset.splits.values():
            if len(own := rows[(rows >= start) & (rows < start + len(examples))] - start):
                built = build_store(
                    examples,
                    own,
                    self.preprocess,
                    cache=self._cache,
                    skipped=self._skipped,
                    thumbnails=True,
                )
                self._skipped.add(built.problems)
                if len(built.store):
                    found.append(self._features(built.store, start))
            start += len(examples)
        self._embedder.forget()
        readable = np.concatenate([rows[:0], *(own for own, _ in found)])
        self.unreadable[np.setdiff1d(rows, readable)] = True
        if not len(readable):
            return
        features = np.concatenate([values for _, values in found])
        if not np.isfinite(features).all():
            raise InputError("They are not finite.", "Try --precision float32.")
        usual = self._parts.usual_features(features) if self._parts else features
        if not self.usual.size:
            self.usual = np.zeros((len(self.ready), usual.shape[1]), np.float16)
        self.usual[readable] = usual.clip(-6e4, 6e4)
        if self.ready.sum() < SAMPLE:
            self._sample.append((readable, features))
            so_far, features = map(np.concatenate, zip(*self._sample, strict=True))
            self._project = active.Projection(
                features[:: len(features) // SAMPLE or 1], self._parts
            )
            points = np.zeros_like(self.points)  # A request may be reading the old ones.
            points[so_far] = self._project(features)
            self.points = points
        else:
            self._sample, self.points[readable] = [], self._project(features)
        self.ready[readable] = True

    def _features(self, store: Store, start: int) -> tuple[np.ndarray, np.ndarray]:
        values, valid = self._embedder((self._model.params, self._model.state), store)
        self.ids[start + store.rows] = store.ids()
        for part in np.array_split(np.arange(len(store)), 1 + len(store) // READ_AT_ONCE):
            for row, pixels in zip(store.rows[part], store.read(part).pixels, strict=True):
                image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
                self.thumbnails[start + row] = thumbnail(image)
        return start + store.rows[valid], values[valid]
