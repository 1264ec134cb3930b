"""Wrong labels, outliers and near-duplicates as both pages show them, up to the limits below."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from onchip.features.neighbours import nearest
from onchip.runtime.label_space import LabelSpace
from onchip.runtime.threads import in_parallel
from onchip.tasks import Suspects

MAX_SUSPECTS, MAX_OUTLIERS, MAX_GROUPS, MAX_IN_GROUP = 500, 100, 100, 8
SIMILAR = 3
"""How many similar images are shown for each of a suspect's two labels."""

Similar = list[tuple[str, list[int]]]
"""Sets of rows, each under a heading."""


class Lists(NamedTuple):
    suspects: Suspects
    outliers: np.ndarray
    duplicates: list[np.ndarray]


def listed(
    found: Lists,
    units: np.ndarray,
    labels: np.ndarray,
    space: LabelSpace,
    describe: Callable[[int, bool], dict[str, Any]],
) -> dict[str, Any]:
    """Arrange findings for `lists.js`.

    Args:
        found: Rows of the images.
        units: Each image's features, of length 1.
        labels: Each image's label.
        space: Writes those.
        describe: Gives the `path`, `split`, `label` and `picture` of a row. Its second argument
            says whether the image is shown large.

    Returns:
        That module's `Findings`.
    """
    suspects, outliers = found.suspects.rows[:MAX_SUSPECTS], found.outliers[:MAX_OUTLIERS]
    groups = [group[:MAX_IN_GROUP].tolist() for group in found.duplicates[:MAX_GROUPS]]
    beside_suspects = _similar_to_suspects(units, labels, found, space)
    beside_outliers = _most_similar(units, outliers)
    large = {*suspects.tolist(), *outliers.tolist(), *(row for group in groups for row in group)}
    small = {row for sets in beside_suspects + beside_outliers for _, rows in sets for row in rows}
    shown = np.array(sorted(large | small), int)
    described = in_parallel(lambda row: describe(row, row in large), shown)
    return {
        "task": "single" if space.exclusive else space.task,
        "classes": space.names,
        "images": dict(zip(shown.tolist(), described, strict=True)),
        "suspects": [
            {
                "row": row,
                "suggested": space.format(label),
                "score": float(score),
                "similar": similar,
            }
            for row, label, score, similar in zip(
                suspects.tolist(), *found.suspects[1:], beside_suspects, strict=False
            )
        ],
        "outliers": [
            {"row": row, "similar": similar}
            for row, similar in zip(outliers.tolist(), beside_outliers, strict=True)
        ],
        "duplicates": [
            {"rows": rows, "size": len(whole)}
            for rows, whole in zip(groups, found.duplicates, strict=False)
        ],
        "totals": {
            "suspects": len(found.suspects.rows),
            "outliers": len(found.outliers),
            "duplicates": len(found.duplicates),
        },
    }


def _most_similar(units: np.ndarray, rows: np.ndarray) -> list[Similar]:
    found = nearest(units, rows, np.arange(len(units)), 2 * SIMILAR)
    return [
        [("Most similar", near[np.isfinite(far)].tolist())]
        for near, far in zip(*found, strict=True)
    ]


def _similar_to_suspects(
    units: np.ndarray, labels: np.ndarray, found: Lists, space: LabelSpace
) -> list[Similar]:
    """With one label an image: the nearest images of its class, and of the suggested one."""
    rows = found.suspects.rows[:MAX_SUSPECTS]
    if not space.exclusive:
        return _most_similar(units, rows)
    trusted = np.ones(len(labels), bool)
    trusted[found.suspects.rows] = False
    similar: list[Similar] = [[] for _ in rows]
    for wanted in (labels[rows], found.suspects.suggested[:MAX_SUSPECTS]):
        for label in np.unique(wanted):
            asking, among = np.flatnonzero(wanted == label), (labels == label) & trusted
            among = among if among.any() else labels == label
            closest = nearest(units, rows[asking], np.flatnonzero(among), SIMILAR)
            for position, near, far in zip(asking, *closest, strict=True):
                similar[position].append((space.format(label), near[np.isfinite(far)].tolist()))
    return similar
