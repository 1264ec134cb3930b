"""Finds the problems of a data set by reading all of it, for `onchip check`."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onchip.core.text import first_few
from onchip.data.dataset import Dataset, Problem, is_labelled
from onchip.data.examples import Arrays, Examples
from onchip.data.groups import Groups, find_groups
from onchip.data.scan import blank_images, fact_type
from onchip.data.signatures import Signatures, require_column
from onchip.data.skipped import Skipped
from onchip.data.store import Store, streamed_store, survey
from onchip.runtime.labels import has_label
from onchip.runtime.preprocess import Preprocess

IMBALANCE = 5


class Audit(NamedTuple):
    problems: list[Problem]
    repeats: int
    """How many more images only repeat another of their split and class."""
    groups: str
    """A sentence about the groups of related images. Empty if there are none."""


def counts(dataset: Dataset) -> dict[str, np.ndarray]:
    """The images of each class, for each labelled split."""
    return {
        split: dataset.label_space.counts(examples.labels)
        for split, examples in dataset.splits.items()
        if is_labelled(examples)
    }


def audit(dataset: Dataset, preprocess: Preprocess, group_by: str | None = None) -> Audit:
    """Read every image.

    Args:
        dataset: The data.
        preprocess: How to decode it.
        group_by: As for `train`.

    Returns:
        What was found.
    """
    require_column(dataset, group_by)
    problems, stores, described = [*_of_classes(dataset), *dataset.problems], {}, {}
    for name, examples in dataset.splits.items():
        facts, unreadable = _facts(examples, preprocess)
        problems += [*unreadable, *blank_images(examples, facts)]
        problems += [
            Problem(examples.path(row), "several_frames", "only its first frame is used")
            for row in np.flatnonzero(facts["more_frames"]).tolist()
        ]
        whole = streamed_store(examples, preprocess, Skipped(0, strict=False, training=False))
        good = np.flatnonzero(facts["aspect"] > 0)
        stores[name] = dataclasses.replace(whole, identify=facts["id"].__getitem__).take(good)
        described[name] = Signatures.of(stores[name], facts[good], dataset.label_space, group_by)
    groups = find_groups(described, None, group_by)
    repeated, repeats = _duplicates(dataset, stores, groups)
    return Audit(problems + repeated, repeats, groups.describe())


def _facts(examples: Examples, preprocess: Preprocess) -> tuple[np.ndarray, list[Problem]]:
    if not isinstance(examples, Arrays):
        return survey(examples, np.arange(len(examples)), preprocess)
    facts = np.ones(len(examples), fact_type(False))
    facts["id"], facts["more_frames"] = examples.ids, False
    return facts, []


def _of_classes(dataset: Dataset) -> Iterator[Problem]:
    names, counted = dataset.label_space.names, counts(dataset)
    if dataset.task == "anomaly":
        return
    for split, row in counted.items():
        if absent := [name for name, count in zip(names, row, strict=True) if not count]:
            yield Problem(
                dataset.source, "missing_class", f"{split} has none of {first_few(absent)}"
            )
    train = counted.get("train", np.zeros(0, int))
    present = np.flatnonzero(train)
    if not dataset.label_space.exclusive and "train" in counted:
        labels = dataset.splits["train"].labels
        if (labels == labels[0]).all():
            yield Problem(dataset.source, "too_few_classes", "all training labels are the same")
        return
    if not counted or ("train" in counted and len(present) < 2):
        yield Problem(dataset.source, "too_few_classes", "training needs two classes or more")
        return
    if len(present) and train.max() >= IMBALANCE * train[present].min():
        most, least = train.argmax(), present[train[present].argmin()]
        message = (
            f"train has {train[most]:,} of {names[most]} but {train[least]:,} of {names[least]}"
        )
        yield Problem(dataset.source, "imbalance", message)


def _members(numbers: np.ndarray) -> list[list[int]]:
    """The rows of each group that has several."""
    groups = collections.defaultdict(list)
    for row in np.flatnonzero(np.bincount(numbers)[numbers] > 1).tolist():
        groups[numbers[row]].append(row)
    return list(groups.values())


def _duplicates(
    dataset: Dataset, stores: dict[str, Store], groups: Groups
) -> tuple[list[Problem], int]:
    space, splits = dataset.label_space, list(stores.items())
    sizes = [len(store) for store in stores.values()]
    which, starts = np.repeat(np.arange(len(splits)), sizes), np.cumsum([0, *sizes])
    ids = np.concatenate([store.ids() for store in stores.values()])
    written = np.concatenate([store.labels for store in stores.values()])
    # A number for each distinct class, set of labels or value, and -1 for none.
    distinct = np.unique(written, axis=0, return_inverse=True)[1].ravel() if written.size else -1
    labels = np.where(has_label(written), distinct, -1)

    def path(row: int) -> str:
        return splits[which[row]][1].path(row - starts[which[row]])

    def describe_copy(row: int, others: Sequence[int]) -> tuple[int, str]:
        other = next((o for o in others if ids[o] == ids[row]), others[0])
        verb = "is a copy of" if ids[other] == ids[row] else "looks the same as"
        return other, f"it {verb} {path(other)}"

    found, repeats, across = [], 0, {}
    for rows in _members(np.concatenate(list(groups.copies.values()))):
        firsts: dict[tuple[int, int], int] = {}
        for row in rows:
            classes = [
                o
                for o in firsts.values()
                if labels[o] != labels[row] and min(labels[o], labels[row]) >= 0
            ]
            others = [o for o in firsts.values() if which[o] != which[row]]
            if classes:
                other, text = describe_copy(row, classes)
                theirs, own = space.phrase(written[other]), space.phrase(written[row])
                message = f"{text}, which is {theirs}, not {own}"
                found.append(Problem(path(row), "duplicate_across_classes", message))
            if others:
                across[row] = describe_copy(row, others)
            repeats += bool(firsts) and not (classes or others)
            firsts.setdefault((which[row], labels[row]), row)
    for first, *rows in _members(np.concatenate(list(groups.numbers.values()))):
        for row in rows:
            if which[row] != which[first]:
                across.setdefault(row, (first, f"it is in one group with {path(first)}"))
    for row, (other, text) in sorted(across.items()):
        message = f"{text}, which is in {splits[which[other]][0]}"
        found.append(Problem(path(row), "duplicate_across_splits", message))
    return found, repeats
