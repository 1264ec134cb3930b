"""What `label` shows next, and when to stop."""

import collections
import math
import threading
from typing import Any

import numpy as np

from onchip.data.duplicates import unit_vectors
from onchip.features import active
from onchip.labelling.choices import Choices
from onchip.labelling.photos import Photos
from onchip.labelling.suggestions import Suggestions
from onchip.models.pretrained.text_tower import TextTower
from onchip.runs.scores import wilson_interval
from onchip.runtime.errors import InputError
from onchip.runtime.labels import has_label

MAX_CANDIDATES = 1200
"""How many unlabelled images are compared with each other."""
RANDOM_EVERY, LATER_RANDOM_EVERY, FIRST_LABELS = 10, 3, 80
"""One question in so many is random, for the score: up to so many labels, and after them."""
LEAST_SAMPLE, ENOUGH_SAMPLE = 20, 400
GOOD, LEAST_GAIN = 0.9, 0.02
GROUP_SIZE, MAX_GROUPS = 24, 16

Photo = dict[str, Any]


class Session:
    """One `label` command. Hold `lock` around every use.

    Args:
        choices: The labels.
        photos: The features.
        words: The text tower of the network that gives the features, if there is one.
    """

    def __init__(self, choices: Choices, photos: Photos, words: TextTower | None) -> None:
        self.choices, self.photos, self.words = choices, photos, words
        self.lock = threading.RLock()
        self._key: Any = None

    @property
    def now(self) -> Suggestions:
        """Fitted again after any change."""
        if (key := (self.choices.version, int(self.photos.ready.sum()))) != self._key:
            self._now, self._key = Suggestions(self.choices, self.photos, self.words), key
            self._advice: dict[str, Any] | None = None
        return self._now

    def describe(self, rows: Any) -> list[Photo]:
        """What the page shows of each of `rows`."""
        now, choices, rows = self.now, self.choices, np.asarray(rows, int)
        suggested: dict[int, str | None] = {}
        new: set[int] = set()
        if now.can_suggest and len(ready := rows[self.photos.ready[rows]]):
            new = set(ready[now.nearest(ready) < now.familiar_cosine].tolist())
            suggested = dict(
                zip(ready.tolist(), map(now.text, now.decisions(now.scores(ready))), strict=True)
            )
        return [
            {
                "row": row,
                "path": choices.paths[row],
                "label": choices.text(row),
                "action": choices.actions.get(row, "skip" if row in choices.skipped else None),
                "suggested": suggested.get(row),
                "new": row in new,
            }
            for row in rows.tolist()
        ]

    def next(self, count: int, only_random: bool = False) -> list[Photo]:
        """The `count` most useful images to label, with some random ones for the score."""
        now, chosen = self.now, dict[int, None]()
        # Each step of a large set draws other candidates.
        skip = len(now.labelled) * 97 % len(now.open) if len(now.open) > MAX_CANDIDATES else 0
        candidates = np.roll(now.open, -skip)[: 0 if only_random else MAX_CANDIDATES]
        doubt = np.ones(len(candidates))
        if now.head and len(now.classes) > now.space.exclusive:
            doubt = 1 - active.margins(now.scores(candidates), now.space.exclusive)
        nearest = now.nearest(candidates)
        useful = iter(
            candidates[active.most_useful(now.units(candidates), nearest, doubt, count)].tolist()
        )
        random, done = iter(now.waiting[: 2 * count].tolist()), len(now.labelled)
        while len(chosen) < min(count, len(now.waiting)):
            number = done + len(chosen) + 1
            every = RANDOM_EVERY if number <= FIRST_LABELS else LATER_RANDOM_EVERY
            is_random = number % every == 0 and now.sample < ENOUGH_SAMPLE
            row = None if is_random else next(useful, None)
            chosen[next(random) if row is None else row] = None
        return self.describe(list(chosen))

    def groups(self) -> list[dict[str, Any]]:
        """Groups of similar unlabelled images: first those that resemble no class."""
        now, found = self.now, []
        rows = now.open[:MAX_CANDIDATES]
        count = min(MAX_GROUPS, math.ceil(math.sqrt(len(rows) / 2)))
        for members in active.similar_groups(now.units(rows), count):
            images = self.describe(rows[members[:GROUP_SIZE]])
            votes = collections.Counter(image["suggested"] for image in images)
            is_new = 2 * sum(image["new"] for image in images) > len(images)
            suggested = None if is_new else votes.most_common(1)[0][0]
            found.append({"images": images, "suggested": suggested, "new": is_new})
        return sorted(found, key=lambda group: not group["new"])

    def to_confirm(self, label: str | None, count: int) -> dict[str, Any]:
        """The suggested `labels`, and the `count` surest images of `label` or of the commonest."""
        now = self.now
        rows = now.open[: 10 * MAX_CANDIDATES * now.can_suggest]
        if not len(rows):
            return {"labels": [], "label": None, "images": []}
        scores = now.scores(rows)
        kinds, kind, sizes = np.unique(
            now.decisions(scores), axis=0, return_inverse=True, return_counts=True
        )
        texts = list(map(now.text, kinds))
        place = texts.index(label) if label in texts else int(sizes.argmax())
        own = np.flatnonzero(kind.ravel() == place)
        surest = own[np.argsort(-active.margins(scores[own], now.space.exclusive), kind="stable")]
        return {
            "labels": texts,
            "label": texts[place],
            "images": self.describe(rows[surest[:count]]),
        }

    def find(
        self, shown: str, label: str | None, text: str, like: int | None, by_words: bool
    ) -> np.ndarray:
        """The rows that the page lists.

        Args:
            shown: "all", "unlabelled", "dropped" or "skipped".
            label: Only images of this class.
            text: Only those whose path holds this, or with `by_words` those it describes first.
            like: Those that are most like this row first.
            by_words: Whether `text` is a description.

        Returns:
            The rows, in order.
        """
        choices, photos, space = self.choices, self.photos, self.choices.space
        masks = {"dropped": choices.with_action("drop"), "all": np.ones(len(choices), bool)}
        masks["skipped"] = np.isin(np.arange(len(choices)), list(choices.skipped))
        mask = masks.get(shown, ~has_label(choices.labels) & ~masks["dropped"])
        if label in space.names:
            position = space.names.index(label)
            mask &= (
                choices.labels == position if space.exclusive else choices.labels[:, position] == 1
            )
        if text and not by_words:
            mask &= np.array([text.casefold() in path.casefold() for path in choices.paths])
        if like is None and not (text and by_words):
            return np.flatnonzero(mask)
        rows = np.flatnonzero(mask & photos.ready)
        if like is not None:
            if not photos.ready[like]:
                raise InputError("That photo has no features yet.", "Try again in a moment.")
            cosines = (self.now.points @ (self.now.units(np.array([like]))[0] * self.now.weights))[
                rows
            ]
        elif not self.words:
            raise InputError("This model knows no words.", "Start again with a SigLIP as --model.")
        else:
            wanted, parts = self.words([text])[0], np.array_split(rows, 1 + len(rows) // 8192)
            cosines = np.concatenate(
                [unit_vectors(photos.usual[p].astype(np.float32)) @ wanted for p in parts if len(p)]
                or [rows]
            )
        return rows[np.argsort(-cosines, kind="stable")]

    def quality(self) -> dict[str, Any]:
        """The `estimate` of the suggestions' accuracy, or None, and a sentence of `advice`."""
        now = self.now
        self._advice = self._advice or _quality(now)
        return self._advice


def _quality(now: Suggestions) -> dict[str, Any]:
    if not now.head or np.count_nonzero(now.space.counts(now.labels)) <= now.space.exclusive:
        return {"estimate": None, "advice": "Name a few groups, to begin two or more classes."}
    if now.sample < LEAST_SAMPLE and len(now.waiting):
        needed = f"{LEAST_SAMPLE - now.sample} more random photos"
        return {"estimate": None, "advice": f"Keep labelling. A score needs {needed}."}
    if not now.sample:
        return {"estimate": None, "advice": "Nothing is left to label. Train now."}
    accuracy = now.accuracy()
    interval = wilson_interval(accuracy, now.sample)
    estimate = {"accuracy": accuracy, **interval, "count": now.sample}
    if not len(now.waiting):
        advice = "Nothing is left to label. Train now."
    elif interval["low"] >= GOOD:
        advice = "You can stop here, and train."
    elif accuracy >= GOOD or now.sample < 3 * LEAST_SAMPLE:
        advice = "Keep labelling. More random photos would make the score surer."
    elif accuracy - now.accuracy_with_half() < LEAST_GAIN:
        advice = "Half of the labels do almost as well, so you can stop. Check the wrong labels."
    else:
        advice = "Keep labelling: the score is still rising."
    return {"estimate": estimate, "advice": advice}
