"""Decide where image files get their classes: from their folders, or from tables among them."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from onchip.core import notes
from onchip.core.errors import InputError
from onchip.core.text import first_few
from onchip.data.dataset import Dataset, is_labelled, sort_classes
from onchip.data.examples import Files
from onchip.data.folder import Entry, Tree
from onchip.data.sources import imagenet, layout
from onchip.data.sources.finder import Finder, split_of
from onchip.data.sources.folders import Album, from_folders, note_outside
from onchip.data.sources.labelled import Tables, from_tables, split_of_table
from onchip.data.sources.options import ReadOptions
from onchip.data.sources.table import NamesNoImages, table_of
from onchip.data.sources.text import read_text, rows_of

TABLE = re.compile(r"\.(csv|tsv|tab|txt)$", re.IGNORECASE)
ABOUT_LABELS = re.compile(r"label|annot|truth|metadata|solution", re.IGNORECASE)
GUESSES = re.compile(r"submission|predict", re.IGNORECASE)
# More than this in one folder are sidecar files, one for each image.
MAX_TABLES = 12


def from_photos(albums: Sequence[Album], tree: Tree, path: Path, options: ReadOptions) -> Dataset:
    by_folder = from_folders(albums, str(path))
    if imagenet.is_imagenet(by_folder):
        note_outside(albums)
        return imagenet.completed(by_folder, tree, path, options.cache)
    entries = _table_files(tree)
    unsorted = len(np.unique(next(iter(by_folder.splits.values())).labels)) < 2
    if entries and (unsorted or any(map(_is_about_train, entries))):
        finder = Finder(albums)
        tables = _tables(entries, finder, options, required=unsorted)
        if tables and (unsorted or _overrule(tables, finder, by_folder, options)):
            return _by_tables(tables, finder, str(path), options)
    note_outside(albums)
    return _with_flat_splits(by_folder, entries, albums, options)


def _table_files(tree: Tree) -> list[Entry]:
    entries = []
    for folder in tree:
        names = {index: folder.name(index) for index in folder.matching(TABLE)}
        found = [
            index
            for index, name in names.items()
            if not GUESSES.search(name)
            and (layout.suffix(name) != "txt" or _is_named_for_labels(name))
        ]
        entries += [(folder, index) for index in found if len(found) <= MAX_TABLES]
    return entries


def _is_named_for_labels(name: str) -> bool:
    return bool(ABOUT_LABELS.search(name) or layout.split_mentioned(name))


def _is_about_train(entry: Entry) -> bool:
    folder, index = entry
    return _is_named_for_labels(folder.name(index)) and split_of_table(*entry) in (None, "train")


def _tables(
    entries: list[Entry], finder: Finder, options: ReadOptions, *, required: bool
) -> Tables:
    """Those that name these images, if any has labels. If `required`, a fault is an error."""
    tables = []
    for folder, index in entries:
        path = folder.path(index)
        try:
            table = table_of(rows_of(read_text(folder, index), path), path, finder, options)
        except NamesNoImages:
            continue
        except InputError as error:
            if required and (len(entries) == 1 or _is_named_for_labels(folder.name(index))):
                raise
            notes.note(f"Passing over a table. {error.cause}")
            continue
        if "confidence" not in table.columns:  # As `onchip predict --csv` writes.
            tables.append((table, split_of_table(folder, index)))
    return tables if any(any(table.labels) for table, _ in tables) else []


def _by_tables(tables: Tables, finder: Finder, source: str, options: ReadOptions) -> Dataset:
    notes.note(f"Reading labels from {first_few([t.path for t, _ in tables if any(t.labels)])}.")
    return from_tables(tables, finder, source, options, whole=True)


def _overrule(tables: Tables, finder: Finder, by_folder: Dataset, options: ReadOptions) -> bool:
    """Whether the folders are not classes but batches, such as `part_1` and `part_2`."""
    listed = from_tables(tables, finder, by_folder.source, options, whole=False)
    files = listed.splits.get("train")
    if not (isinstance(files, Files) and is_labelled(files)):
        return False
    if listed.task != "single":
        return True
    pairs = np.unique(np.stack([files.places[:, 0], files.labels]), axis=1)
    if len(np.unique(pairs[0])) == pairs.shape[1]:
        return False
    if (listed.match(by_folder.classes) < 0).all():
        return True
    notes.warn(
        f"{tables[0][0].path} disagrees with the folders, which give the classes. "
        "To go by the table, give it as DATA."
    )
    return False


def _with_flat_splits(
    dataset: Dataset, entries: list[Entry], albums: Sequence[Album], options: ReadOptions
) -> Dataset:
    """Class folders for training, and a table for the held-out images."""
    flat = {name for name, files in dataset.splits.items() if not is_labelled(files)}
    if not (flat and dataset.classes):
        return dataset
    entries = [entry for entry in entries if split_of_table(*entry) in (*flat, None)]
    albums = [album for album in albums if split_of(album.folder) in flat]
    if not (entries and albums):
        return dataset
    finder = Finder(albums)
    if not (tables := _tables(entries, finder, options, required=False)):
        return dataset
    listed = _by_tables(tables, finder, dataset.source, dataclasses.replace(options, task="single"))
    matches = listed.match(dataset.classes)
    if (matches < 0).all():
        names = first_few([c.name for c in listed.classes])
        notes.warn(
            f"The table's labels are not the class folders' names, so are not used: {names}."
        )
        return dataset
    kept = [c for c, match in zip(listed.classes, matches, strict=True) if match < 0]
    matches[matches < 0] = len(dataset.classes) + np.arange(len(kept))
    listed = listed.with_classes([*dataset.classes, *kept], matches)
    splits = dataset.splits | {name: listed.splits[name] for name in flat & listed.splits.keys()}
    problems = dataset.problems + listed.problems
    return sort_classes(
        dataclasses.replace(dataset, classes=listed.classes, splits=splits, problems=problems)
    )
