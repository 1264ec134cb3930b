"""Joins images: those of several data sets, and a data set's labelled and unlabelled ones."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from onchip.core.text import first_few
from onchip.data.dataset import SPLITS, Dataset, is_labelled, sorted_classes
from onchip.data.examples import Arrays, Examples, concatenate
from onchip.data.sources.values import with_task
from onchip.runtime import notes
from onchip.runtime.classes import ImageClass
from onchip.runtime.errors import InputError
from onchip.runtime.labels import has_label


def with_all_images(dataset: Dataset) -> Dataset:
    """`dataset` with its unlabelled images in their splits, after the labelled ones."""
    splits = {}
    for split in SPLITS:
        others = [own[split] for own in (dataset.unlabelled, dataset.left_out) if split in own]
        blank = [dataclasses.replace(e, labels=dataset.label_space.missing(len(e))) for e in others]
        if parts := [dataset.splits[split], *blank] if split in dataset.splits else blank:
            splits[split] = concatenate(parts)
    problems = tuple(problem for problem in dataset.problems if problem.kind != "unlabelled")
    return dataclasses.replace(
        dataset, splits=splits, unlabelled={}, left_out={}, problems=problems
    )


def with_unlabelled_apart(dataset: Dataset) -> Dataset:
    """The inverse of `with_all_images`: each split is labelled throughout, or not at all."""
    splits, unlabelled = dict(dataset.splits), {}
    for split, examples in dataset.splits.items():
        if 0 < (known := has_label(examples.labels)).sum() < len(known):
            splits[split] = examples.take(np.flatnonzero(known))
            unlabelled[split] = examples.take(np.flatnonzero(~known))
    return dataclasses.replace(dataset, splits=splits, unlabelled=unlabelled)


def with_more_classes(dataset: Dataset, classes: Sequence[ImageClass]) -> Dataset:
    """`dataset` with these `classes` as well, all in natural order."""
    joined, positions = sorted_classes([*dataset.classes, *classes])
    return dataset.with_classes(joined, positions[: len(dataset.classes)])


def merged(datasets: Sequence[Dataset]) -> Dataset:
    """One data set of the images of all `datasets`. Classes match by name. Splits stay apart."""
    if len(datasets) == 1:
        return datasets[0]
    _check_kinds(datasets)
    first = next((d for d in datasets if d.task != "single"), datasets[0])
    parts = [_for_task(dataset, first) for dataset in datasets]
    known: list[ImageClass] = []
    renamed = []
    for dataset in parts:
        own = _matched(dataset, known)
        renamed.append(own)
        known += [c for c in own if c not in known]
    classes, _ = sorted_classes(known)
    if first.label_space.has_classes and not first.label_space.exclusive:
        _warn_of_absent_labels(parts, renamed, classes)
    whole = []
    for dataset, own in zip(parts, renamed, strict=True):
        positions = np.array([classes.index(c) for c in own], np.int32)
        whole.append(with_all_images(_named_by_folder(dataset.with_classes(classes, positions))))
    splits: dict[str, Examples] = {
        split: concatenate(found)
        for split in SPLITS
        if (found := [dataset.splits[split] for dataset in whole if split in dataset.splits])
    }
    reading = [f"{d.source}: {line}" for d in parts for line in d.reading]
    problems = tuple(problem for dataset in parts for problem in dataset.problems)
    joined = dataclasses.replace(
        whole[0], splits=splits, reading=tuple(reading), problems=problems, builtin=None
    )
    return with_unlabelled_apart(joined)


def _check_kinds(datasets: Sequence[Dataset]) -> None:
    def kind(dataset: Dataset) -> str:
        examples = next(iter(dataset.splits.values()))
        return f"arrays of {examples.pixels.shape[1:]}" if isinstance(examples, Arrays) else "files"

    for dataset in datasets[1:]:
        if kind(dataset) != kind(datasets[0]):
            raise InputError(
                f"{datasets[0].source} holds {kind(datasets[0])}, but {dataset.source} holds "
                f"{kind(dataset)}.",
                "Give data of one kind.",
            )


def _for_task(dataset: Dataset, first: Dataset) -> Dataset:
    if dataset.task != first.task and not dataset.label_space.exclusive:
        raise InputError(
            f"{first.source} is read for --task {first.task}, "
            f"but {dataset.source} for --task {dataset.task}.",
            "Give --task, so that both are read alike.",
        )
    return with_task(dataset, first.task)


def _matched(dataset: Dataset, known: Sequence[ImageClass]) -> list[ImageClass]:
    """Each class of `dataset` as the `known` class that it is, or else as itself."""
    if not known:
        return list(dataset.classes)
    matches = zip(dataset.match(known), dataset.classes, strict=True)
    own = [known[position] if position >= 0 else c for position, c in matches]
    by_name = {c.name.casefold(): c for c in known}
    for c in own:
        if c not in known and (twin := by_name.get(c.name.casefold())):
            raise InputError(
                f"The class {twin.name!r} is spelt {c.name!r} in {dataset.source}.",
                "Give the two the same name.",
            )
    taken = {c.id for c in known}  # Two data sets may give one number to different names.
    return [ImageClass.of(c.name) if c not in known and c.id in taken else c for c in own]


def _named_by_folder(dataset: Dataset) -> Dataset:
    """A folder without labels that has a class's name holds that class. Any other is noted."""
    if dataset.labelled:
        return dataset
    space, name = dataset.label_space, Path(dataset.source).name
    if space.exclusive and name in space.names:
        notes.note(f"The images in {dataset.source} are taken to be of the class {name!r}.")
        label = space.names.index(name)
        splits: dict[str, Examples] = {
            split: dataclasses.replace(examples, labels=np.full(len(examples), label, np.int32))
            for split, examples in dataset.splits.items()
        }
        return dataclasses.replace(dataset, splits=splits)
    notes.warn(
        f"{dataset.source} has no labels, so only --fixes can give it any. If it is one new class, "
        "give the folder above it, or move it into a folder of its own and give that."
    )
    return dataset


def _warn_of_absent_labels(
    parts: Sequence[Dataset], own: Sequence[Sequence[ImageClass]], classes: Sequence[ImageClass]
) -> None:
    for dataset, present in zip(parts, own, strict=True):
        absent = [c.name for c in classes if c not in present]
        if absent and any(map(is_labelled, dataset.splits.values())):
            notes.warn(f"No image of {dataset.source} is taken to show {first_few(absent)}.")
