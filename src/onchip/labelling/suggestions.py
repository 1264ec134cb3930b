"""The head that `label` fits after every choice, and its score."""

import functools

import numpy as np

from onchip.data.duplicates import unit_vectors
from onchip.features import active
from onchip.labelling.choices import Choices
from onchip.labelling.photos import Photos
from onchip.models.pretrained.text_tower import TextTower
from onchip.runtime.label_space import log_softmax
from onchip.runtime.labels import has_label

MAX_FITTED, MAX_COMPARED = 10_000, 2000
"""How many labelled images a head is fitted on, and how many others are compared with."""
FAMILIAR_SHARE = 0.95
"""An image resembles no class if it is further from them than this share of labelled ones is."""
PROMPT = "a photo of {}."


class Suggestions:
    """The head for one state of the choices and the features, and all that follows from it.

    The score comes from a random sample: the longest start of `Choices.order` in which every image
    is labelled, dropped or skipped. That is unbiased however those images came to be asked.
    """

    def __init__(self, choices: Choices, photos: Photos, words: TextTower | None) -> None:
        self._choices, self._photos, self._words = choices, photos, words
        ready, self.points = photos.ready.copy(), photos.points
        self.space, self.labels, order = choices.space, choices.labels, choices.order
        known, aside = has_label(self.labels), choices.with_action("drop") | photos.unreadable
        aside[list(choices.skipped)] = True
        self.waiting = order[~(known | aside)[order]]
        """The images without a label, in the random order."""
        self.open, self.labelled = self.waiting[ready[self.waiting]], order[(known & ready)[order]]
        decided = order[: np.append((known | aside)[order], False).argmin()]
        self.sample = min(int((known & ready)[decided].sum()), active.MAX_LEFT_OUT)
        self.classes = np.array([position for position, _ in choices.in_use()], int)
        self.head = self._fit(self.labelled)
        self.weights = active.weights_for(*[self.head.early_share] if self.head else ())
        self.can_suggest = bool(self.head or self._names is not None)

    def _targets(self, rows: np.ndarray) -> np.ndarray:
        labels = self.labels[rows]
        found = labels[:, None] == self.classes if self.space.exclusive else labels[:, self.classes]
        return found.astype(np.float32)

    def _fit(self, rows: np.ndarray) -> active.QuickHead | None:
        if not len(rows) or not len(self.classes):
            return None
        if len(rows) > MAX_FITTED:  # The newest choices must count.
            chosen = np.isin(
                rest := rows[active.MAX_LEFT_OUT :], list(self._choices.actions)[-MAX_FITTED // 2 :]
            )
            rows = np.append(rows[: active.MAX_LEFT_OUT], rest[np.argsort(~chosen, kind="stable")])[
                :MAX_FITTED
            ]
        return active.QuickHead(self.points[rows], self._targets(rows), self._prior(rows))

    @functools.cached_property
    def _names(self) -> np.ndarray | None:
        """The embedding of each class's name, if words can choose among the classes."""
        if not (self._words and self.space.exclusive and len(self.classes) > 1):
            return None
        names = (self.space.names[position].replace("_", " ") for position in self.classes)
        return unit_vectors(self._words(list(map(PROMPT.format, names))))

    def _prior(self, rows: np.ndarray) -> np.ndarray | None:
        if self._names is None or not self._words or not self._photos.usual.size:
            return None
        cosines = unit_vectors(self._photos.usual[rows].astype(np.float32)) @ self._names.T
        return np.exp(log_softmax(self._words.scale * cosines))

    def scores(self, rows: np.ndarray) -> np.ndarray:
        """(rows, `classes`) for ready `rows`. It needs `can_suggest`."""
        prior = self._prior(rows) if not self.head or self.head.prior_weight else None
        if self.head:
            return self.head.scores(self.points[rows], prior)
        return np.zeros((len(rows), len(self.classes)), np.float32) if prior is None else prior

    def decisions(self, scores: np.ndarray) -> np.ndarray:
        """Rows like those of `_targets`, as booleans."""
        return (
            np.arange(scores.shape[1]) == scores.argmax(1)[:, None]
            if self.space.exclusive
            else scores > 0.5
        )

    def text(self, decision: np.ndarray) -> str:
        return ";".join(self.space.names[position] for position in self.classes[decision])

    def units(self, rows: np.ndarray) -> np.ndarray:
        return self.points[rows] * self.weights

    def nearest(self, rows: np.ndarray) -> np.ndarray:
        """The cosine of each of `rows` with the nearest labelled image."""
        return active.coverage(self.units(rows), self._compared)

    @functools.cached_property
    def _compared(self) -> np.ndarray:
        newest = np.intersect1d(list(self._choices.actions)[-MAX_COMPARED // 2 :], self.labelled)
        return self.units(
            np.union1d(self.labelled[: MAX_COMPARED - len(newest)], newest).astype(int)
        )

    @functools.cached_property
    def familiar_cosine(self) -> float:
        """Under this, an image resembles no class. It is -1 if the labels are too few to tell."""
        if len(points := self._compared) < active.LEAST_TO_TUNE:
            return -1.0
        cosines = points[:300] @ points.T
        np.fill_diagonal(cosines, -1)
        return float(np.quantile(cosines.max(1), 1 - FAMILIAR_SHARE))

    def accuracy(self) -> float:
        """The share of the random sample that is suggested rightly by a head without that image."""
        assert self.head
        rows = self.labelled[: self.sample]
        same = self.decisions(self.head.left_out[: self.sample]) == self._targets(rows).astype(bool)
        return float(same.all(1).mean())

    def accuracy_with_half(self) -> float:
        """`accuracy` for a head on half of the labels."""
        used, right = np.arange(len(self.labelled)) % 2 == 0, []
        for half in (used, ~used):
            head, (seen, unseen) = (
                self._fit(self.labelled[half]),
                (self.labelled[: self.sample][m[: self.sample]] for m in (half, ~half)),
            )
            assert head
            scores = np.vstack(
                [head.left_out[: len(seen)], head.scores(self.points[unseen], self._prior(unseen))]
            )
            right.append(
                (self.decisions(scores) == self._targets(np.append(seen, unseen)).astype(bool))
                .all(1)
                .mean()
            )
        return float(np.mean(right))
