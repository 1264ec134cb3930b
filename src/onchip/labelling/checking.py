"""Finds wrong labels, outliers and near-duplicates for `label`, while a person goes on choosing."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from onchip.data.duplicates import unit_vectors
from onchip.features import neighbours
from onchip.features.folds import make_folds
from onchip.features.linear import LinearProblem
from onchip.features.suspects import find_suspects
from onchip.labelling.findings import duplicate_groups
from onchip.labelling.lists import Lists, listed
from onchip.labelling.session import Session
from onchip.runs.model import ModelCard
from onchip.runtime.labels import has_label
from onchip.tasks import Suspects, task_of

LEAST_IMAGES, LEAST_LABELS = 4, 10


class Checker:
    """Checks the images of `session` that are ready. `picture` gives a row's address."""

    def __init__(self, session: Session, picture: Callable[[int], str]) -> None:
        self._session, self._picture = session, picture
        self._lock, self._rows = threading.Lock(), np.zeros(0, int)

    def findings(self) -> dict[str, Any] | None:
        """What `listed` returns, or None if the images are too few."""
        choices, photos = self._session.choices, self._session.photos
        with self._lock:
            rows = np.flatnonzero(photos.ready)
            if len(rows) < LEAST_IMAGES:
                return None
            if len(rows) != len(self._rows):
                usual = photos.usual[rows].astype(np.float32)
                nearest = neighbours.all_nearest(unit_vectors(usual))
                self._copies = neighbours.near_duplicates(
                    usual, photos.ids[rows], nearest, photos.thumbnails[rows]
                )
                self._outliers, _ = neighbours.outliers(
                    nearest, self._copies, np.full(len(rows), len(rows))
                )
                self._rows = rows
            with self._session.lock:
                now, actions = self._session.now, dict(choices.actions)
            space, labels, units = now.space, now.labels[rows], now.units(rows)
            settled = np.isin(rows, [row for row, action in actions.items() if action != "relabel"])
            suspects = self._suspects(space, labels, units, photos.ids[rows])
            splits = np.searchsorted(
                np.cumsum(list(map(len, choices.dataset.splits.values()))), rows, "right"
            )
            groups = duplicate_groups(self._copies, labels, splits)
            found = Lists(
                Suspects(*(part[~settled[suspects.rows]] for part in suspects)),
                self._outliers[~settled[self._outliers]],
                [group for group in groups if not settled[group].all()],
            )

        def describe(position: int, large: bool) -> dict[str, Any]:
            row = int(rows[position])
            return {
                "path": choices.paths[row],
                "split": choices.place(row)[0] if len(choices.dataset.splits) > 1 else "",
                "label": space.format(labels[position])
                if has_label(labels[[position]])[0]
                else None,
                "picture": self._picture(row),
                "choice": {"action": "drop", "label": ""} if actions.get(row) == "drop" else None,
            }

        return listed(found, units, labels, space, describe)

    def _suspects(
        self, space: Any, labels: np.ndarray, units: np.ndarray, ids: np.ndarray
    ) -> Suspects:
        known = np.flatnonzero(has_label(labels))
        none = Suspects(known[:0], labels[:0], np.zeros(0))
        if len(known) < LEAST_LABELS or np.count_nonzero(space.counts(labels)) <= space.exclusive:
            return none
        if (folds := make_folds(space, labels[known], self._copies[known], ids[known])).count < 2:
            return none
        preprocess = self._session.photos.preprocess
        card = ModelCard(
            architecture="", preprocess=preprocess, classes=space.classes, task=space.task
        )
        found = find_suspects(LinearProblem(task_of(card), units[known], labels[known]), folds)
        return found._replace(rows=known[found.rows])
