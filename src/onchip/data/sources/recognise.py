"""Tell the format of a path from what it holds."""

from pathlib import Path

import numpy as np

from onchip.core import notes
from onchip.core.errors import InputError
from onchip.core.text import first_few
from onchip.data.dataset import Dataset
from onchip.data.folder import Entry, Folder, Tree
from onchip.data.sources import (
    archives,
    arrays,
    builtin,
    cifar,
    idx,
    labelled,
    layout,
    shards,
    tree,
)
from onchip.data.sources.folders import Album, albums_of, files_of
from onchip.data.sources.options import ReadOptions
from onchip.data.sources.photos import from_photos

# Fewer image files than this beside a packed data set are its illustrations.
ILLUSTRATIONS = 100
SPREADSHEETS = ("xlsx", "xls", "xlsm", "ods", "numbers")
FORMATS = (
    "Give a folder, zip or tar with a folder for each class, a CSV table of file and label, "
    "or IDX, .npz, CIFAR or TFRecord files."
)


def open_path(path: Path, options: ReadOptions) -> Dataset:
    cache = options.cache
    if path.is_dir():
        found: Tree = archives.expanded(tree.walk(path, cache), cache)
    else:
        file = _file(path)
        if layout.suffix(path.name) in SPREADSHEETS:
            raise InputError(f"{path} is a spreadsheet.", "Save it as CSV, and give that.")
        if layout.suffix(path.name) == "npz":
            return builtin.recognised(arrays.from_npz(file, 0, options))
        found = [file]
        if layout.ARCHIVE.search(path.name) or archives.is_archive(file, 0):
            found = archives.expanded(archives.contents(file, 0, cache), cache, depth=1)
    albums = albums_of(found)
    count = sum(len(album.images) for album in albums)
    if count < ILLUSTRATIONS and (dataset := _packed(found, albums, str(path), options)):
        if count:
            notes.note(f"Reading {dataset.format}, and passing over {count} image files.")
        return builtin.recognised(dataset)
    is_table = path.is_file() and layout.suffix(path.name) in labelled.SUFFIXES
    if albums or is_table:
        dataset = (
            from_photos(albums, found, path, options)
            if albums
            else labelled.from_table_file(path, options)
        )
        labelled.warn_of_twins(dataset.classes)
        return dataset
    names = [name for _, _, name in tree.entries(found)]
    holds = f" It holds {first_few(names, 3)}." if names and names != [path.name] else ""
    raise InputError(f"There are no images in {path}.{holds}", FORMATS)


def open_images(paths: list[Path], cache: Path | None) -> Dataset:
    """Files and folders to predict, in the order given."""
    albums: list[Album] = []
    for path in paths:
        found = tree.walk(path, cache) if path.is_dir() else [_file(path)]
        inside = albums_of(archives.expanded(found, cache))
        if not inside and path.is_file() and layout.suffix(path.name) not in layout.OTHER_SUFFIXES:
            inside = [Album(found[0], np.zeros(1, np.int32), ())]  # To be named as unreadable.
        if not inside:
            notes.note(f"Passing over {path}, which holds no images.")
        albums += inside
    if not albums:
        raise InputError(
            f"There are no images in {first_few(list(map(str, paths)))}.", "Give some."
        )
    return Dataset(
        source="the images", format="images", classes=(), splits={"train": files_of(albums)}
    )


def _file(path: Path) -> Folder:
    if not path.is_file():
        state = "is not a file or a folder" if path.exists() else "does not exist"
        raise InputError(f"{path} {state}.", "Check the path.")
    return tree.single(path)


def _packed(found: Tree, albums: list[Album], source: str, options: ReadOptions) -> Dataset | None:
    """A data set in a format that has many images in a file."""
    plain = (layout.IMAGE_SUFFIXES | layout.OTHER_SUFFIXES) - {"gz"}
    others: list[Entry] = [
        (folder, index)
        for folder, index, name in tree.entries(found)
        if layout.suffix(name) not in plain and not layout.ARCHIVE.search(name)
    ]
    if entries := [entry for entry in others if shards.is_shard(*entry)]:
        return shards.from_shards(entries, source, options.cache)
    if entries := [entry for entry in others if idx.is_idx(*entry)]:
        return idx.from_idx(entries, source, options.cache)
    if entries := cifar.batches(found):
        return cifar.from_cifar(entries, source)
    entries = [(f, i) for f, i, name in tree.entries(found) if layout.suffix(name) == "npz"]
    if len(entries) > 1 and not albums:
        paths = first_few([folder.path(index) for folder, index in entries])
        raise InputError(
            f"{source} holds several .npz files: {paths}.", "Give one; and another as --val."
        )
    return arrays.from_npz(*entries[0], options) if len(entries) == 1 and len(albums) < 2 else None
