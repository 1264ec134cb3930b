"""Everything that a review finds in a data set, given its features."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from onchip.core.text import first_few
from onchip.data.groups import find_groups
from onchip.data.signatures import NO_GROUPS, Signatures
from onchip.features import neighbours, patches
from onchip.features.backbone import RECIPE
from onchip.features.choice import ChosenHead
from onchip.features.cross_validation import cross_validate
from onchip.features.folds import Folds
from onchip.features.head import Labelled, LinearHead, choose_l2
from onchip.features.linear import HeadLoss
from onchip.features.suspects import Suspects, find_suspects
from onchip.labelling.images import Images
from onchip.labelling.lists import Lists
from onchip.models.architectures.patch_memory import logits_of
from onchip.recipes import load
from onchip.runtime import notes
from onchip.runtime.errors import InputError
from onchip.tasks import Outputs, Task


@dataclasses.dataclass(frozen=True)
class Findings:
    scores: dict[str, Any]
    """What `cross_validate` returns."""
    lists: Lists
    """Outliers come the most unusual first. Duplicates whose labels differ come first, and then
    those that span splits."""
    distances: np.ndarray
    """Of each outlier from its neighbours."""


def find(
    task: Task,
    images: Images,
    *,
    group_by: str | None,
    decided: set[str],
    of_patches: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]] | None = None,
) -> Findings:
    """Cross-validate the head of `train`, and look for wrong labels, outliers and near-duplicates.

    Args:
        task: What the labels mean.
        images: The images and their features.
        group_by: As for `train`. Each group stays in one fold.
        decided: The relative paths of images that are not to be listed again.
        of_patches: For anomalies: from the images' groups to their distances from the good images
            of other groups, and a mask of the good images that are outliers.

    Returns:
        The scores and the lists.
    """
    labels = images.labels
    single = task.card.label_space.exclusive
    class_sizes = np.bincount(labels)[labels] if single else np.full(len(labels), len(labels))
    nearest = neighbours.all_nearest(images.units)
    copies = neighbours.near_duplicates(
        images.usual_features, images.ids, nearest, images.thumbnails()
    )
    groups = _groups(task, images, group_by)
    if of_patches:
        scores, suspects = _of_anomalies(task, labels, *of_patches(groups), len(set(groups)))
    else:
        scores, suspects = _of_head(task, images, groups, group_by)
    outliers, distances = neighbours.outliers(nearest, copies, class_sizes)

    def undecided(rows: np.ndarray) -> np.ndarray:
        paths = map(images.relative_path, rows.tolist()) if decided else [""] * len(rows)
        return np.array([path not in decided for path in paths], bool)

    open_suspects, open_outliers = undecided(suspects.rows), undecided(outliers)
    splits = np.repeat(np.arange(len(images.stores)), list(map(len, images.stores.values())))
    lists = Lists(
        Suspects(*(part[open_suspects] for part in suspects)),
        outliers[open_outliers],
        [rows for rows in duplicate_groups(copies, labels, splits) if undecided(rows).any()],
    )
    return Findings(scores, lists, distances[open_outliers])


def _of_head(
    task: Task, images: Images, groups: np.ndarray, group_by: str | None
) -> tuple[dict[str, Any], Suspects]:
    columns = Labelled(
        images.features, labels := images.labels, images.ids, groups, group_by != NO_GROUPS
    )
    folds = columns.folds(task)
    _check_folds(task, labels, folds, group_by)
    settings = load.load(RECIPE).head_phases[0].loss
    loss = HeadLoss(settings.balance)
    head: LinearHead
    if images.parts:
        head = ChosenHead(task, columns, loss, images.parts)
    else:
        chosen = choose_l2(task, columns, loss) if task.tune_l2 else None
        head = LinearHead(task, columns, loss, chosen or settings.l2)
    return cross_validate(head), find_suspects(head.problem, folds)


def _of_anomalies(
    task: Task, labels: np.ndarray, distances: np.ndarray, outliers: np.ndarray, groups: int
) -> tuple[dict[str, Any], Suspects]:
    """The suspects are the good images that would be flagged, the farthest first."""
    scores = distances / patches.threshold(
        distances[(labels == 0) & ~outliers], patches.FALSE_ALARMS
    )
    rows = np.argsort(-scores, kind="stable")
    rows = rows[(labels[rows] == 0) & (scores[rows] > 1)]
    result = task.evaluate(
        [Outputs(np.arange(len(labels)), labels, logits_of(scores), ~np.isnan(scores))]
    )
    about = {"count": result.count, "folds": groups, "learning_curve": [], "advice": []}
    suspects = Suspects(rows, np.ones(len(rows), labels.dtype), 1 - 1 / scores[rows])
    return {**result.metrics, "interval": task.interval(result), **about}, suspects


def _groups(task: Task, images: Images, group_by: str | None) -> np.ndarray:
    """Those that `train` finds."""
    space, stores = task.card.label_space, images.stores
    described = {n: Signatures.of(s, images.facts[n], space, group_by) for n, s in stores.items()}
    features = np.split(images.usual_features, np.cumsum([len(store) for store in stores.values()]))
    # Good parts all look alike to a network, without being related.
    by_split = None if space.task == "anomaly" else dict(zip(stores, features, strict=False))
    groups = find_groups(described, by_split, group_by)
    if found := groups.describe():
        notes.note(f"{found} Each group stays in one fold.")
    return np.concatenate(list(groups.numbers.values()))


def _check_folds(task: Task, labels: np.ndarray, folds: Folds, group_by: str | None) -> None:
    unchecked = labels[~task.checkable(labels, folds.fold)]
    if folds.count < 2 or len(unchecked) == len(labels):
        raise InputError(
            "Nothing can be cross-validated: every class is a single image or group.",
            f"Add different images to each class{', or leave out --group-by' * bool(group_by)}.",
        )
    if len(unchecked):
        names = first_few([task.card.classes[label].name for label in np.unique(unchecked)])
        notes.warn(
            f"The labels of {len(unchecked):,} of the images cannot be checked, because their "
            f"classes have too few different images: {names}."
        )


def duplicate_groups(
    copies: np.ndarray, labels: np.ndarray, splits: np.ndarray
) -> list[np.ndarray]:
    """The rows that are joined in `copies`, ordered by their `labels` and `splits`."""
    rows = np.flatnonzero(np.bincount(copies)[copies] > 1)
    rows = rows[np.argsort(copies[rows], kind="stable")]
    groups = np.split(rows, np.flatnonzero(np.diff(copies[rows])) + 1) if len(rows) else []

    def harmless(group: np.ndarray) -> tuple[bool, bool]:
        same_label = bool((labels[group] == labels[group[0]]).all())
        return same_label, splits[group[0]] == splits[group[-1]]

    return sorted(groups, key=harmless)
