"""Images whose classes come from tables of file and label."""

import collections
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onchip.core import notes
from onchip.core.errors import InputError
from onchip.core.images import ImageClass
from onchip.core.text import first_few
from onchip.data.dataset import Dataset, Problem
from onchip.data.examples import UNLABELLED, Files, text_id
from onchip.data.folder import Folder
from onchip.data.sources import archives, layout, tree
from onchip.data.sources.finder import Finder
from onchip.data.sources.folders import albums_of
from onchip.data.sources.options import ReadOptions
from onchip.data.sources.table import NamesNoImages, Table, table_of
from onchip.data.sources.text import Row, read_text, rows_of
from onchip.data.sources.values import RawSplit, Value, with_labels

FORMAT = "label table"
SUFFIXES = ("csv", "tsv", "tab", "txt")


Tables = Sequence[tuple[Table, str | None]]
"""Each with the split that its name or folder says it is for."""


class Listed(NamedTuple):
    label: Value
    table: Table
    position: int


def from_table_file(path: Path, options: ReadOptions) -> Dataset:
    """A table given as DATA. Its images are where it says, or anywhere below its own folder."""
    rows = rows_of(read_text(tree.single(path), 0), str(path))
    if rows and len(rows[-1][1]) > 500:
        raise InputError(
            f"{path} has {len(rows[-1][1]):,} columns, so it seems to hold pixels.",
            "Load it in Python and save it with numpy.savez(path, x_train=..., y_train=...).",
        )
    albums = albums_of(_folders_named(rows, path.parent), quiet=True) or albums_of(
        archives.expanded(tree.walk(path.parent, options.cache), options.cache), quiet=True
    )
    if not albums:
        raise NamesNoImages(
            f"{path} is not an image, and no images that it could list lie beside or below it.",
            "Give a folder or archive of images, or keep a table of file and label above them.",
        )
    finder = Finder(albums)
    table = table_of(rows, str(path), finder, options)
    return from_tables([(table, None)], finder, str(path), options, whole=False)


def _folders_named(rows: list[Row], home: Path) -> list[Folder]:
    """The folders that the cells spell out, which spares a search of all that lies below."""
    cells = (cell.replace("\\", "/") for _, cells in rows for cell in cells)
    named = {c.rpartition("/")[0] for c in cells if layout.suffix(c) in layout.IMAGE_SUFFIXES}
    for start in (home, home / os.pardir):
        # os.path, unlike pathlib, raises nothing on a name that is too long.
        places = {os.path.normpath(start / name) for name in named if os.path.isdir(start / name)}  # noqa: PTH112
        if places and "" not in named:
            return [tree.shallow(Path(place), home) for place in sorted(places)]
    return []


def split_of_table(folder: Folder, index: int) -> str | None:
    own = layout.split_named(folder.parts[-1]) if folder.parts else None
    return layout.split_mentioned(folder.name(index)) or own


def from_tables(
    tables: Tables, finder: Finder, source: str, options: ReadOptions, *, whole: bool
) -> Dataset:
    """With `whole`, the images that no table lists belong to DATA too."""
    listed, problems = _listed(tables, finder)
    splits = {}
    for split, rows in listed.items():
        rows = dict(sorted(rows.items()))
        places = [_where(entry) for entry in rows.values()]
        values = [entry.label for entry in rows.values()]
        splits[split] = RawSplit(_files(finder.files, rows), values, places.__getitem__)
    if whole:
        _add_unlisted(splits, listed, finder, {problem.path for problem in problems})
    if not splits:
        raise InputError(
            f"No row of {source} can be used: {problems[0].path}: {problems[0].message}.",
            "Give each image's path from the table's folder, and one label.",
        )
    dataset = Dataset(source=source, format=FORMAT, classes=(), splits={}, problems=tuple(problems))
    table = next((table for table, _ in tables if any(table.labels)), tables[0][0])
    return with_labels(dataset, splits, options.task, origin=table.path, column=table.heading)


def _where(entry: Listed) -> str:
    return f"line {entry.table.lines[entry.position]} of {Path(entry.table.path).name}"


def _listed(tables: Tables, finder: Finder) -> tuple[dict[str, dict[int, Listed]], list[Problem]]:
    """For each split, its rows of `finder.files`. An image with two labels is left out."""
    found: dict[int, tuple[str | None, Listed]] = {}
    problems, disputed = [], {}
    for table, own_split in tables:
        for position, (cell, label) in enumerate(zip(table.files, table.labels, strict=True)):
            entry, split = Listed(label, table, position), table.splits[position] or own_split
            rows = finder.find(cell, split)
            if len(rows) != 1:
                problems.append(_not_found(cell, entry, [finder.files.path(row) for row in rows]))
                continue
            first_split, first = found.setdefault(rows[0], (split, entry))
            if label and first.label and label != first.label:
                message = f"{_where(first)} says {first.label!r}, but {_where(entry)} {label!r}"
                disputed[rows[0]] = Problem(finder.files.path(rows[0]), "conflict", message)
            # An image that is listed for training and for testing is only tested on.
            held = max(first_split, split, key=(None, "train", "val", "test").index)
            found[rows[0]] = held, first if first.label else entry
    listed: dict[str, dict[int, Listed]] = collections.defaultdict(dict)
    for row, (split, entry) in found.items():
        if row not in disputed:
            listed[split or finder.split(row) or "train"][row] = entry
    return listed, [*problems, *disputed.values()]


def _not_found(cell: str, entry: Listed, paths: list[str]) -> Problem:
    if paths:
        return Problem(cell, "ambiguous", f"{_where(entry)} could mean {first_few(paths, 3)}")
    if not cell:
        return Problem(_where(entry), "missing", "it names no file")
    return Problem(cell, "missing", f"{_where(entry)} names it, but there is no such image")


def _files(files: Files, rows: dict[int, Listed]) -> Files:
    entries = list(rows.values())
    labels = [UNLABELLED] * len(entries)
    columns = {}
    for name in dict.fromkeys(
        n for table in {id(e.table): e.table for e in entries}.values() for n in table.columns
    ):
        cells = (
            e.table.columns[name][e.position] if name in e.table.columns else "" for e in entries
        )
        # An image whose cell is empty stands alone.
        groups = (text_id(cell) if cell else row for row, cell in enumerate(cells))
        columns[name] = np.fromiter(groups, np.uint64, len(entries))
    places = files.places[list(rows)]
    homes = np.array([text_id(f.parts[-1] if f.parts else "") for f in files.folders], np.uint64)
    return Files(
        files.folders, places, np.array(labels, np.int32), {"folder": homes[places[:, 0]]} | columns
    )


def _add_unlisted(
    splits: dict[str, RawSplit],
    listed: dict[str, dict[int, Listed]],
    finder: Finder,
    named: set[str],
) -> None:
    """Images in the folder of a split that no table is about are that split, unlabelled."""
    rest: dict[str | None, list[int]] = collections.defaultdict(list)
    for row in sorted(set(range(len(finder.files))).difference(*listed.values())):
        if finder.files.path(row) not in named:
            split = finder.split(row)
            rest[None if split in splits else split].append(row)
    for split, rows in rest.items():
        if split:
            splits[split] = RawSplit(finder.files.take(np.array(rows)), None, str)
        else:
            paths = first_few([finder.files.path(row) for row in rows], 3)
            notes.note(f"Passing over {len(rows):,} images that no table lists: {paths}.")


def warn_of_twins(classes: Sequence[ImageClass]) -> None:
    spellings = collections.defaultdict(set)
    for c in classes:
        spellings[" ".join(c.id.casefold().split())].add(c.id)
    if twins := [" and ".join(map(repr, sorted(s))) for s in spellings.values() if len(s) > 1]:
        notes.warn(
            f"These classes differ only in case or spacing, and stay apart: {first_few(twins)}."
        )
