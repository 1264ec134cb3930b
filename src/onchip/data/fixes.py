"""Applies a table of corrections, as the review page saves it, to a data set. No file is changed.

path,action,label,was
cats/17.jpg,relabel,dogs,cats
cats/23.jpg,drop,,cats
"""

import collections
import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onchip.core.text import FORMULA, first_few
from onchip.data.dataset import Dataset
from onchip.data.examples import Arrays, Examples, content_id, text_id
from onchip.data.sources import layout, tree
from onchip.data.sources.text import clean, read_text, rows_of
from onchip.runtime import notes
from onchip.runtime.decode import Unreadable
from onchip.runtime.errors import InputError, suggest
from onchip.runtime.label_space import LabelSpace, comparable
from onchip.runtime.labels import has_label

COLUMNS = ("path", "action", "label", "was")
ACTIONS = {"keep": "kept", "relabel": "relabelled", "drop": "dropped"}


Fixes = Mapping[str, Any]
"""What a run records of its fixes."""
_Place = tuple[str, int]
"""A split, and a row in it."""


class _Line(NamedTuple):
    where: str
    path: str
    action: str
    label: str
    was: str


class _Fix(NamedTuple):
    action: str
    label: Any


def apply_fixes(
    dataset: Dataset,
    file: str | os.PathLike[str] | None,
    inherited: Sequence[Fixes] = (),
    encoding: str | None = None,
) -> tuple[Dataset, dict[str, Any] | None]:
    """Relabel and drop the images that a fixes file lists, and those that earlier runs fixed.

    Args:
        dataset: The data as it was opened.
        file: A CSV file with the columns `path`, `action` and `label`, and optionally `was`.
        inherited: The records of earlier runs' fixes. They hold where `file` says nothing.
        encoding: That of `file`.

    Returns:
        The corrected data, and what a run records, or None if there are no fixes: the `file`, a
        `digest` of the changes, the counts `relabelled`, `dropped` and `kept`, every line that
        applied as `lines`, their images' `ids`, how many of them were `inherited`, and the paths
        that the data lacks as `not_found`.

    Raises:
        InputError: A line is invalid, or the file was made for other data.
    """
    own, not_found = ({}, []) if file is None else _of_file(dataset, file, encoding)
    fixes = {place: fix for one in inherited for place, fix in _of_run(dataset, one).items()} | own
    if file is None and not fixes:
        return dataset, None
    name = inherited[-1]["file"] if file is None else os.fspath(file)
    record = _record(dataset, name, fixes) | {
        "inherited": len(fixes) - len(own),
        "not_found": not_found,
    }
    earlier = f", {record['inherited']:,} of them as in the earlier run" * bool(record["inherited"])
    notes.note(f"{name}: {', '.join(f'{record[d]:,} {d}' for d in ACTIONS.values())}{earlier}.")
    if in_test := sum(split == "test" and fix.action != "keep" for (split, _), fix in own.items()):
        notes.warn(
            f"The fixes change {in_test:,} of the test images, so the result cannot be compared "
            "with one from before them."
        )
    return _fixed(dataset, fixes, drop=True), record


def apply_stored_fixes(dataset: Dataset, stored: Fixes, *, drop: bool) -> Dataset:
    """Correct whichever of a run's fixed images some data has, wherever it now lies.

    Args:
        dataset: Any data.
        stored: `fixes` of the run's record.
        drop: Whether the dropped images are taken out. If not, they only lose their labels.

    Returns:
        The corrected data.
    """
    fixes = _of_run(dataset, stored)
    counts = collections.Counter(fix.action for fix in fixes.values())
    if counts["relabel"] or counts["drop"]:
        notes.note(
            f"Applying the run's fixes from {stored['file']}: {counts['relabel']:,} relabelled, "
            f"{counts['drop']:,} dropped."
        )
    return _fixed(dataset, fixes, drop)


def _of_file(
    dataset: Dataset, file: str | os.PathLike[str], encoding: str | None
) -> tuple[dict[_Place, _Fix], list[str]]:
    """The fixes that a file makes, and the paths in it that the data lacks."""
    lines, space = list(_read_lines(Path(file).expanduser(), encoding)), dataset.label_space
    index = _PathIndex(dataset, [line.path for line in lines])
    fixes: dict[_Place, _Fix] = {}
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
        first = fixes.setdefault(place, _Fix(line.action, new))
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


def _of_run(dataset: Dataset, stored: Fixes) -> dict[_Place, _Fix]:
    """A stored fix holds for an image of the same name and content whose label has not changed.

    If the run stored no ids, the path must be the same instead.
    """
    lines, space, fixes = stored["lines"], dataset.label_space, {}
    index = _PathIndex(dataset, [line["path"] for line in lines])
    for line, id in zip(lines, stored.get("ids") or [None] * len(lines), strict=True):
        for image in index.named(line["path"]) if id else index.find(line["path"]):
            examples, row = dataset.splits[image.place[0]], image.place[1]
            old = examples.labels[row]
            if space.means(line["was"], old) and id in (None, _image_id(examples, row)):
                fixes[image.place] = _Fix("keep" if line["action"] == "keep" else "drop", old)
                # An image whose true class is not in this data stays dropped.
                with contextlib.suppress(InputError):
                    if line["action"] == "relabel":
                        fixes[image.place] = _Fix("relabel", space.parse(line["label"], ""))
    return fixes


def _image_id(examples: Examples, row: int) -> str:
    try:
        content = examples.pixels[row].data if isinstance(examples, Arrays) else examples.read(row)
    except Unreadable:  # It is named when the images are decoded.
        content = b""
    return f"{content_id(content):016x}"


def _check_label_unchanged(line: _Line, space: LabelSpace, old: Any, new: Any) -> None:
    """The data may have been corrected as the line says, but not changed in another way."""
    if line.action == "keep" and line.label and not space.means(line.label, old):
        raise InputError(
            f"{line.where} says keep, but its label {line.label!r} is not the image's, "
            f"{space.format(old)!r}.",
            "Change the action to relabel, or delete the line.",
        )
    already = line.action == "relabel" and np.array_equal(old, new)
    if line.was and not already and not space.means(line.was, old):
        raise InputError(
            f"{line.where} says that {line.path} was {line.was!r}, "
            f"but the data says {space.format(old)!r}.",
            "Give the data and the --label that were reviewed, or delete the line.",
        )


def _fixed(dataset: Dataset, fixes: dict[_Place, _Fix], drop: bool) -> Dataset:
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


def _record(dataset: Dataset, file: str, fixes: dict[_Place, _Fix]) -> dict[str, Any]:
    text, places = dataset.label_space.format, sorted(fixes)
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


def _read_lines(path: Path, encoding: str | None) -> Iterator[_Line]:
    rows = iter(rows_of(read_text(tree.single(path), 0, encoding), str(path)))
    headings = ([cell.casefold() for cell in cells] for _, cells in rows)
    header = next((cells for cells in headings if {"path", "action"} <= set(cells)), None)
    if header is None or any(header.count(name) > 1 for name in COLUMNS):
        raise InputError(
            f"{path} has no header with the columns path and action, once each.",
            "Give the CSV file that the page of `onchip review` saves.",
        )
    for number, cells in rows:
        if [cell.casefold() for cell in cells] == header:  # Two files were joined.
            continue
        where, by_name = f"Line {number} of {path}", dict(zip(header, cells, strict=False))
        if len(cells) > len(header):
            raise InputError(
                f"{where} has {len(cells)} cells, and the header has {len(header)}.",
                "Put quotation marks around a cell that holds the separator.",
            )
        file, action, label, was = (_unescaped(by_name.get(name, "")) for name in COLUMNS)
        if action.casefold() not in ACTIONS:
            raise InputError(f"{where} has the action {action!r}.", suggest(action, ACTIONS))
        if not file:
            raise InputError(f"{where} has no path.", "Fill it in, or delete the line.")
        if action.casefold() == "relabel" and "label" not in header:
            raise InputError(f"{where} says relabel, but no column is named label.", "Add one.")
        yield _Line(where, file, action.casefold(), label, was)


def _unescaped(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running the cell as a formula."""
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell[1:]) else cell


# Paths


def relative_path(examples: Examples, split: str, row: int) -> str:
    """An image's path from the top of the data, which stays true when the data is moved."""
    if isinstance(examples, Arrays):
        return f"{split}/{examples.path(row).rpartition('/')[2]}"
    folder, index = examples.locate(row)
    return "/".join((*folder.parts, folder.name(index))).encode(errors="backslashreplace").decode()


def _parts(path: str) -> list[str]:
    parts = [clean(part) for part in re.split(r"[/\\]", comparable(path))]
    return [part for part in parts if part not in ("", ".")] or [""]


class _Image(NamedTuple):
    place: _Place
    path: str
    """From the top of the data."""
    parts: list[str]
    absolute_parts: list[str]


class _PathIndex:
    """Finds labelled images by a path that starts at, above or below the top of the data."""

    def __init__(self, dataset: Dataset, wanted: Sequence[str]) -> None:
        names = {_parts(path)[-1] for path in wanted}
        self._by_name = collections.defaultdict(list)
        for split, examples in dataset.splits.items():
            for row in np.flatnonzero(has_label(examples.labels)).tolist() if names else ():
                path = relative_path(examples, split, row)
                if (parts := _parts(path))[-1] in names:
                    whole = _parts(os.path.abspath(examples.path(row)))  # noqa: PTH100 (removes ..)
                    self._by_name[parts[-1]].append(_Image((split, row), path, parts, whole))

    def named(self, path: str) -> list[_Image]:
        """The images with the file name of `path`, in any folder."""
        return self._by_name[_parts(path)[-1]]

    def find(self, path: str) -> list[_Image]:
        """The images that `path` fits best."""
        wanted, images = _parts(path), self.named(path)
        return (
            [image for image in images if image.path == path]
            or [image for image in images if image.parts == wanted]
            or [image for image in images if image.absolute_parts[-len(wanted) :] == wanted]
            or [image for image in images if self._was_moved(wanted, image.parts)]
        )

    @staticmethod
    def _was_moved(wanted: list[str], parts: list[str]) -> bool:
        """Whether `wanted` is this image's path in a copy of the data, and not in another split."""
        above = wanted[: -len(parts)]
        return wanted[-len(parts) :] == parts and not (above and layout.split_named(above[-1]))
