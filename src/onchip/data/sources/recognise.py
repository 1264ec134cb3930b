"""Tells the format of a path from what it holds, and calls the reader of that format."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onchip.core.text import first_few
from onchip.data.folder import Entry, Folder, Tree
from onchip.data.sources import (
    archives,
    array_files,
    cifar,
    idx,
    image_files,
    layout,
    parquet,
    pixel_tables,
    tfrecord,
    tree,
)
from onchip.data.sources.folders import ImageFolder, count_images, find_image_folders
from onchip.data.sources.rows import ReadOptions, Rows
from onchip.runtime import notes
from onchip.runtime.errors import InputError

# Fewer image files than this beside a packed data set are its illustrations.
MAX_ILLUSTRATIONS = 100
MAX_TEXT_FILES = 64
FORMATS = (
    "Give a folder, zip or tar with a folder for each class, a table of file and label, "
    "or Parquet, WebDataset, NumPy, HDF5, MATLAB, IDX, CIFAR or TFRecord files."
)


def read_path(path: Path, options: ReadOptions) -> Rows:
    """The rows of the file or folder at `path`."""
    cache, ending = options.cache, layout.suffix(path.name)
    if path.is_dir():
        files: Tree = archives.expand(tree.walk(path, cache), cache)
    else:
        files = [file := _file(path)]
        is_document = ending in layout.TABLE_SUFFIXES | layout.ARRAY_SUFFIXES
        if ending == "numbers":
            raise InputError(f"{path} is a Numbers file.", "Export it as CSV, and give that.")
        if layout.ARCHIVE.search(path.name) or (not is_document and archives.is_archive(file, 0)):
            files = archives.expand(archives.contents(file, 0, cache), cache, depth=1)
    folders = find_image_folders(files)
    count = count_images(folders)
    if count < MAX_ILLUSTRATIONS and (rows := _packed(files, folders, str(path), options)):
        if count:
            notes.note(f"Reading {rows.tables[0].format}, and skipping {count} image files.")
        return rows
    if folders and options.labels_ignored:
        return image_files.image_rows(folders, str(path))
    if folders:
        return image_files.read_images(folders, files, path, options)
    if path.is_file() and ending in layout.TABLE_SUFFIXES:
        return image_files.read_table_file(path, options)
    names = [name for _, _, name in tree.entries(files)]
    holds = f" It holds {first_few(names, 3)}." if names and names != [path.name] else ""
    raise InputError(f"There are no images in {path}.{holds}", FORMATS)


def read_paths(paths: list[Path], cache: Path | None) -> Rows:
    """The image files and folders at `paths`, in that order, without columns."""
    folders: list[ImageFolder] = []
    for path in paths:
        files = tree.walk(path, cache) if path.is_dir() else [_file(path)]
        inside = find_image_folders(archives.expand(files, cache))
        if not inside and path.is_file() and layout.suffix(path.name) not in layout.OTHER_SUFFIXES:
            inside = [ImageFolder(files[0], np.zeros(1, np.int32), ())]  # Reported as unreadable.
        if not inside:
            notes.note(f"Skipping {path}, which holds no images.")
        folders += inside
    if not folders:
        raise InputError(f"There are no images in {first_few([*map(str, paths)])}.", "Give some.")
    return image_files.image_rows(folders, "the images")


def _file(path: Path) -> Folder:
    if not path.is_file():
        state = "is not a file or a folder" if path.exists() else "does not exist"
        raise InputError(f"{path} {state}.", "Check the path.")
    return tree.single(path)


def _packed(
    files: Tree, folders: list[ImageFolder], source: str, options: ReadOptions
) -> Rows | None:
    """The rows of a format that has many images in a file, unless the image files are the data."""

    def ending_in(suffixes: Iterable[str]) -> list[Entry]:
        return [(f, n) for f, n, name in tree.entries(files) if layout.suffix(name) in suffixes]

    def outnumbering(groups: Iterable[Any], look: Callable[[Any], Sequence[Any]]) -> list[Any]:
        """What `look` finds, if it has more images than the folders. A model file has none."""
        found: list[Any] = []
        faults = []
        for group in groups:
            try:
                found += look(group)
            except InputError as error:
                faults.append(error)
        wins = bool(found) and (not folders or sum(f.images for f in found) > count_images(folders))
        for fault in sorted(faults, key=lambda fault: isinstance(fault, array_files.NoImages)):
            is_damaged = not isinstance(fault, array_files.NoImages)
            if (wins and is_damaged) or not (found or folders):
                raise fault
            if is_damaged:
                notes.note(f"Reading only the image files. {fault.cause}")
        return found if wins else []

    plain = (layout.IMAGE_SUFFIXES | layout.OTHER_SUFFIXES) - {"gz"}
    others: list[Entry] = [
        (folder, index)
        for folder, index, name in tree.entries(files)
        if layout.suffix(name) not in plain and not layout.ARCHIVE.search(name)
    ]
    if entries := [entry for entry in others if tfrecord.is_shard(*entry)]:
        return tfrecord.read_shards(entries, source, options)
    if entries := [entry for entry in others if idx.is_idx(*entry)]:
        return idx.read_idx(entries, source, options.cache)
    if entries := cifar.batches(files):
        return cifar.read_batches(entries, source)
    if found := outnumbering(ending_in({"parquet"}), lambda e: parquet.find_images(e, options)):
        return parquet.read_shards(found, source, options)
    texts = ending_in(layout.TEXT_SUFFIXES)[:MAX_TEXT_FILES]
    if found := outnumbering(texts, pixel_tables.find_pixels):
        return pixel_tables.read_pixel_tables(found, source, options)
    related = array_files.related_files(ending_in(layout.ARRAY_SUFFIXES), source, not folders)
    found = outnumbering(related, lambda files: array_files.find_parts(files, options, not folders))
    return array_files.read_parts(found, related, source, options) if found else None
