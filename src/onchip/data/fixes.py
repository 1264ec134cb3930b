"""Applies a table of corrections and new labels to a data set. No file is changed.

path,action,label,was
cats/17.jpg,relabel,dogs,cats
cats/23.jpg,drop,,cats
new/8.jpg,relabel,foxes,
"""

import collections
import contextlib
import dataclasses
import difflib
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onchip.core.text import first_few
from onchip.data.dataset import Dataset
from onchip.data.examples import Arrays, Examples, content_id, text_id
from onchip.data.fixes_file import ACTIONS, Line, read_lines
from onchip.data.merging import with_all_images, with_more_classes, with_unlabelled_apart
from onchip.data.paths import PathIndex, Place, relative_path
from onchip.data.sources.values import with_task
from onchip.runtime import notes
from onchip.runtime.classes import ImageClass
from onchip.runtime.decode import Unreadable
from onchip.runtime.errors import InputError, suggest
from onchip.runtime.label_space import LabelSpace
from onchip.runtime.labels import has_label

Fixes = Mapping[str, Any]
"""What a run records of its fixes."""


class Fix(NamedTuple):
    action: str
    label: Any


def apply_fixes(
    dataset: Dataset,
    file: str | os.PathLike[str] | None,
    inherited: Sequence[Fixes] = (),
    encoding: str | None = None,
    kept_classes: Sequence[str] = (),
) -> tuple[Dataset, dict[str, Any] | None]:
    """Label and drop the images that a fixes file lists, and those that earlier runs fixed.

    Args:
        dataset: The data as it was opened.
        file: A CSV file with the columns `path`, `action` and `label`, and optionally `was`.
        inherited: The records of earlier runs' fixes. They hold where `file` says nothing.
        encoding: That of `file`.
        kept_classes: The names of classes that stay even if the fixes relabel all their images.

    Returns:
        The corrected data, and what a run records, or None if there are no fixes: the `file`, a
        `digest` of the changes, the counts `relabelled`, `dropped` and `kept`, how many of the
        first were `labelled` for the first time, the `new_classes`, every line that applied as
        `lines`, their images' `ids`, how many of them were `inherited`, and the paths that the
        data lacks as `not_found`.

    Raises:
        InputError: A line is invalid, or the file was made for other data.
    """
    lines = [] if file is None else list(read_lines(Path(file).expanduser(), encoding))
    if file is None and not inherited:
        return dataset, None
    given, dataset = dataset, with_all_images(dataset)
    for one in inherited:
        dataset = _with_stored_classes(dataset, one)
    dataset = with_classes_of(dataset, lines, check_spelling=True)
    own, not_found = ({}, []) if file is None else locate(dataset, file, lines)
    fixes = {place: fix for one in inherited for place, fix in _of_run(dataset, one).items()} | own
    if file is None and not fixes:
        return given, None
    name = inherited[-1]["file"] if file is None else os.fspath(file)
    record: dict[str, Any] = _record(dataset, name, fixes)
    record |= {
        "inherited": len(fixes) - len(own),
        "not_found": not_found,
        "labelled": sum(_is_first_label(dataset, *pair) for pair in fixes.items()),
        "new_classes": [c.name for c in dataset.classes if c not in given.classes],
    }
    earlier = f", {record['inherited']:,} of them as in the earlier run" * bool(record["inherited"])
    counts = {"labelled": record["labelled"]} if record["labelled"] else {}
    counts |= {done: record[done] for done in ACTIONS.values()}
    counts["relabelled"] -= record["labelled"]
    new = f" New classes: {first_few(record['new_classes'], 10)}." * bool(record["new_classes"])
    notes.note(f"{name}: {', '.join(f'{n:,} {d}' for d, n in counts.items())}{earlier}.{new}")
    if in_test := sum(split == "test" and fix.action != "keep" for (split, _), fix in own.items()):
        notes.warn(
            f"The fixes change {in_test:,} of the test images, so the result cannot be compared "
            "with one from before them."
        )
    fixed = with_unlabelled_apart(_fixed(dataset, fixes, drop=True))
    if not record["labelled"]:
        fixed = dataclasses.replace(fixed, problems=given.problems)
    return _without_emptied_classes(dataset, fixed, kept_classes), record


def apply_stored_fixes(dataset: Dataset, stored: Fixes, *, drop: bool) -> Dataset:
    """Correct whichever of a run's fixed images some data has, wherever it now lies.

    Args:
        dataset: Any data.
        stored: `fixes` of the run's record.
        drop: Whether the dropped images are taken out. If not, they only lose their labels.

    Returns:
        The corrected data.
    """
    given = dataset
    dataset = _with_stored_classes(with_all_images(dataset) if drop else dataset, stored)
    if not (fixes := _of_run(dataset, stored)):
        return given
    counts = collections.Counter(fix.action for fix in fixes.values())
    if counts["relabel"] or counts["drop"]:
        notes.note(
            f"Applying the run's fixes from {stored['file']}: {counts['relabel']:,} relabelled, "
            f"{counts['drop']:,} dropped."
        )
    if not drop:
        return _fixed(dataset, fixes, drop)
    fixed = with_unlabelled_apart(_fixed(dataset, fixes, drop))
    return fixed if stored.get("labelled") else dataclasses.replace(fixed, problems=given.problems)


def with_classes_of(dataset: Dataset, lines: Sequence[Line], *, check_spelling: bool) -> Dataset:
    """Add the classes that only the `lines` name.

    Args:
        dataset: The data.
        lines: Of a fixes file.
        check_spelling: Refuse a class that only one line names, if it is spelt almost as one of
            the data's is.

    Returns:
        The data with those classes. Without any of its own, it has several labels if a line does.
    """
    relabelled = [line for line in lines if line.action == "relabel"]
    if (
        not dataset.classes
        and dataset.label_space.exclusive
        and any(";" in x.label for x in relabelled)
    ):
        notes.note("Task: several labels for each image, because the fixes join labels with `;`.")
        dataset = with_task(dataset, "multi")
    space, uses = dataset.label_space, collections.defaultdict[str, list[Line]](list)
    spellings: dict[str, str] = {}
    for line in relabelled:
        for name in space.new_names(line.label):
            uses[spellings.setdefault(name.casefold(), name)].append(line)
    for name, (line, *others) in uses.items():
        if check_spelling and not others and difflib.get_close_matches(name, space.names, 1):
            raise InputError(
                f"{line.where} has the label {name!r}, which is not a class of the data.",
                f"{suggest(name, space.names)} If it is a new class, give it a second image.",
            )
    return with_more_classes(dataset, list(map(ImageClass.of, uses))) if uses else dataset


def _with_stored_classes(dataset: Dataset, stored: Fixes) -> Dataset:
    """`dataset` with the classes that a run's fixes added, if it has an image that they label."""
    if not (new := stored.get("new_classes")) or not dataset.label_space.has_classes:
        return dataset
    names = [name for name in new if dataset.label_space.new_names(name)]
    wider = with_more_classes(dataset, list(map(ImageClass.of, names)))
    return wider if _of_run(wider, stored) else dataset


def _is_first_label(dataset: Dataset, place: Place, fix: Fix) -> bool:
    split, row = place
    return fix.action == "relabel" and not has_label(dataset.splits[split].labels[[row]])[0]


def _without_emptied_classes(before: Dataset, after: Dataset, kept: Sequence[str]) -> Dataset:
    """A class that the fixes rename or merge has no images left."""
    space = after.label_space
    if not space.has_classes or not space.classes:
        return after
    then, now = (sum(space.counts(e.labels) for e in d.splits.values()) for d in (before, after))
    stays = (np.asarray(now) > 0) | (np.asarray(then) == 0) | np.isin(space.names, kept)
    classes = list(itertools.compress(space.classes, stays))
    return (
        after
        if stays.all()
        else after.with_classes(classes, np.where(stays, stays.cumsum() - 1, -1))
    )


def locate(
    dataset: Dataset, file: str | os.PathLike[str], lines: Sequence[Line]
) -> tuple[dict[Place, Fix], list[str]]:
    """The fixes that the `lines` of a `file` make in `dataset`, and the paths that it lacks."""
    space = dataset.label_space
    index = PathIndex(dataset, [line.path for line in lines])
    fixes: dict[Place, Fix] = {}
    not_found = []
    for line in lines:
        if not (found := index.find(line.path)):
            not_found.append(line.path)
            continue
        if len(found) > 1:
            raise InputError(
                f"{line.where} names {line.path}, which could be {found[0].path} or "
                f"{found[1].path}.",
                "Give the path from the top of the data.",
            )
        split, row = place = found[0].place
        old = dataset.splits[split].labels[row]
        new = space.parse(line.label, line.where) if line.action == "relabel" else old
        _check_label_unchanged(line, space, old, new)
        first = fixes.setdefault(place, Fix(line.action, new))
        if first.action != line.action or not np.array_equal(first.label, new):
            raise InputError(
                f"{line.where} contradicts an earlier line about {line.path}.",
                "Delete one of them.",
            )
    if not_found and not fixes:
        raise InputError(
            f"{dataset.source} has none of the images in {file}, such as {not_found[0]}.",
            "Give the data that was reviewed.",
        )
    if not_found:
        notes.warn(f"{file} lists images that {dataset.source} lacks: {first_few(not_found)}.")
    return fixes, not_found


def _of_run(dataset: Dataset, stored: Fixes) -> dict[Place, Fix]:
    """A stored fix holds for an image of the same name and content whose label has not changed.

    If the run stored no ids, the path must be the same instead.
    """
    lines, space, fixes = stored["lines"], dataset.label_space, {}
    index = PathIndex(dataset, [line["path"] for line in lines])
    for line, id in zip(lines, stored.get("ids") or [None] * len(lines), strict=True):
        for image in index.named(line["path"]) if id else index.find(line["path"]):
            examples, row = dataset.splits[image.place[0]], image.place[1]
            old = examples.labels[row]
            # An image that had no label is known by its content alone, whatever its folder is now.
            unchanged = space.means(line["was"], old) or bool(
                id and not line["was"] and stored.get("labelled")
            )
            if unchanged and id in (None, _image_id(examples, row)):
                fixes[image.place] = Fix("keep" if line["action"] == "keep" else "drop", old)
                # An image whose true class is not in this data stays dropped.
                with contextlib.suppress(InputError):
                    if line["action"] == "relabel":
                        fixes[image.place] = Fix("relabel", space.parse(line["label"], ""))
    return fixes


def _image_id(examples: Examples, row: int) -> str:
    try:
        content = examples.pixels[row].data if isinstance(examples, Arrays) else examples.read(row)
    except Unreadable:  # It is named when the images are decoded.
        content = b""
    return f"{content_id(content):016x}"


def _check_label_unchanged(line: Line, space: LabelSpace, old: Any, new: Any) -> None:
    """The data may have been corrected as the line says, but not changed in another way."""
    if line.action == "keep" and line.label and not space.means(line.label, old):
        raise InputError(
            f"{line.where} says keep, but its label {line.label!r} is not the image's, "
            f"{space.text(old)!r}.",
            "Change the action to relabel, or delete the line.",
        )
    already = line.action == "relabel" and np.array_equal(old, new)
    if line.was and not already and not space.means(line.was, old):
        raise InputError(
            f"{line.where} says that {line.path} was {line.was!r}, "
            f"but the data says {space.text(old)!r}.",
            "Give the data and the --label that were reviewed, or delete the line.",
        )


def _fixed(dataset: Dataset, fixes: dict[Place, Fix], drop: bool) -> Dataset:
    splits, missing = dict(dataset.splits), dataset.label_space.missing(1)[0]
    for split in {split for split, _ in fixes}:
        labels = splits[split].labels.copy()
        own = {row: fix for (name, row), fix in fixes.items() if name == split}
        for row, fix in own.items():
            labels[row] = missing if fix.action == "drop" else fix.label
        splits[split] = dataclasses.replace(splits[split], labels=labels)
        if dropped := [row for row, fix in own.items() if drop and fix.action == "drop"]:
            splits[split] = splits[split].take(np.delete(np.arange(len(labels)), dropped))
    if not (splits := {split: examples for split, examples in splits.items() if len(examples)}):
        raise InputError(f"The fixes drop every image of {dataset.source}.", "Keep some.")
    return dataclasses.replace(dataset, splits=splits)


def _record(dataset: Dataset, file: str, fixes: dict[Place, Fix]) -> dict[str, Any]:
    text, places = dataset.label_space.text, sorted(fixes)
    lines = [
        {
            "path": relative_path(dataset.splits[split], split, row),
            "action": (fix := fixes[split, row]).action,
            "label": "" if fix.action == "drop" else text(fix.label),
            "was": text(dataset.splits[split].labels[row]),
        }
        for split, row in places
    ]
    changes = [
        (place, line["action"], line["label"])
        for place, line in zip(places, lines, strict=True)
        if line["action"] != "keep"
    ]
    counts = collections.Counter(line["action"] for line in lines)
    return {
        "file": file,
        "digest": f"{text_id(repr(changes)):016x}",
        **{done: counts[action] for action, done in ACTIONS.items()},
        "lines": lines,
        "ids": [_image_id(dataset.splits[split], row) for split, row in places],
    }
