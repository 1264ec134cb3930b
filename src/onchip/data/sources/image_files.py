"""Reads image files as rows, with the columns of their folders, names and the files around them."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from onchip.data.examples import text_id
from onchip.data.folder import Tree
from onchip.data.sources import archives, extra_images, imagenet, layout, tree
from onchip.data.sources.boxes import read_boxes
from onchip.data.sources.columns import is_metadata
from onchip.data.sources.file_names import read_file_names
from onchip.data.sources.folders import (
    ImageFolder,
    files_of,
    find_image_folders,
    read_folders,
    with_plain_split_names,
)
from onchip.data.sources.pixel_tables import MIN_PIXELS
from onchip.data.sources.rows import PathColumns, ReadOptions, Rows, Unused, split_column
from onchip.data.sources.sidecars import read_sidecars
from onchip.data.sources.table_files import read_tables
from onchip.data.sources.tables import find_tables, folders_named, match_given
from onchip.data.sources.text import read_text
from onchip.runtime import notes
from onchip.runtime.errors import InputError


def image_rows(folders: Sequence[ImageFolder], source: str) -> Rows:
    """The images of `folders` in `source`, with only the split and the name of each folder."""
    files = files_of(folders)
    names = np.array([text_id("".join(f.folder.parts[-1:])) for f in folders], np.uint64)
    # Beside `train`, a folder such as `test_ood` is a further split, though it is none of ours.
    mentioned = (() if f.split else layout.splits_mentioned(" ".join(f.below)) for f in folders)
    is_other = np.array([bool(splits) and "train" not in splits for splits in mentioned])
    has_train = any(f.split == "train" for f in folders)
    return Rows(
        source=source,
        images=files,
        split=split_column(f.split for f in folders)[files.places[:, 0]],
        split_origin="the folders",
        groups={"folder": names[files.places[:, 0]]},
        other_splits=np.flatnonzero(is_other[files.places[:, 0]] & has_train),
    )


def read_images(
    folders: Sequence[ImageFolder], files: Tree, path: Path, options: ReadOptions
) -> Rows:
    """Read a folder or archive of image files.

    Args:
        folders: Its folders that hold images.
        files: All its folders, in which tables are looked for.
        path: The path that the user gave.
        options: How to read.

    Returns:
        The images, without masks and second copies, and their columns.
    """
    folders, masks = extra_images.apart_from_masks(folders)
    folders = with_plain_split_names(extra_images.without_copied_trees(folders))
    rows = _with_columns(folders, files, path, options)
    is_listed = any(not is_metadata(*column) for t in rows.tables for column in t.columns.items())
    is_chosen = options.task == "multi" or options.label_from("folder") in (0, 1)
    if rows.folders and not (is_listed or is_chosen):
        kept = extra_images.without_repeating_classes(folders, rows.folders)
        rows = rows if len(kept) == len(folders) else _with_columns(kept, files, path, options)
    return dataclasses.replace(rows, masks=files_of(masks) if masks else None)


def _with_columns(
    folders: Sequence[ImageFolder], files: Tree, path: Path, options: ReadOptions
) -> Rows:
    source, level = str(path), options.label_from("folder")
    paths = read_folders(folders, source, level)
    if level is None or not options.label_required:
        paths = _without_predictions(paths, folders, files)
    field = options.label_from("filename")
    names = functools.partial(read_file_names, folders, paths, source, field)
    rows = dataclasses.replace(image_rows(folders, source), folders=paths, file_names=names)
    if imagenet.is_imagenet(paths.classes, folders) and not options.label:
        return imagenet.with_lists(rows, paths, files, path, options)
    tables, unused, copies = find_tables(files, folders, options)
    # Images that lie directly in class folders have their labels, whatever boxes they also have.
    in_containers = all(layout.is_container("".join(f.folder.parts[-1:])) for f in folders)
    has_classes = len(paths.classes) > 1 and not (paths.only_group or in_containers)
    try:
        if sidecars := read_sidecars(folders, options, with_txt=len(paths.classes) < 2):
            tables.append(sidecars)
            unused = [file for file in unused if not file.path.endswith(f"*.{sidecars.name}")]
        if options.label == "boxes" or not (has_classes or sidecars):
            tables += filter(None, [read_boxes(folders, files, path, options)])
    except InputError as error:
        is_needed = not any(table.columns for table in tables)
        unused.append(Unused("the file of each image", error, is_needed))
    return dataclasses.replace(rows, tables=tables, unused=unused, copies=copies)


def _without_predictions(
    paths: PathColumns, folders: Sequence[ImageFolder], files: Tree
) -> PathColumns:
    """Take the labels from the images that lie where `predict --sort` put them."""
    mark = layout.SORTED_LIST.encode()
    lists = [(f, f.listing().index(layout.SORTED_LIST)) for f in files if mark in f.names]
    if not lists:
        return paths
    copies = {
        (*f.parts, *line.split("/")) for f, n in lists for line in read_text(f, n).split("\n")
    }
    places = [(*f.folder.parts, name) for f in folders for name in f.names()]
    is_copy, names = np.array([place in copies for place in places]), {copy[-1] for copy in copies}
    label, listing = np.where(is_copy, "", paths.label), lists[0][0].path(lists[0][1])
    cause = f"A model, not a person, sorted {is_copy.sum():,} images into their folders."
    fix = f"Once you have checked them all, delete {listing} or give --label folder."
    paths = dataclasses.replace(paths, label=label, is_pending=is_copy | paths.is_pending)
    if not is_copy.any():
        return paths
    # The few that a person moved are the model's mistakes, and no data set by themselves.
    if all(place[-1] in names for place, id in zip(places, label, strict=True) if id):
        fix = f"Scores on a model's own predictions mean nothing. {fix}"
        return dataclasses.replace(paths, doubt=InputError(cause, fix))
    notes.note(f"{cause} They count as unlabelled. {fix}")
    return paths


def read_table_file(path: Path, options: ReadOptions) -> Rows:
    """Read a table given as DATA. Its images are where it says, or anywhere below its folder."""
    raws = read_tables(tree.single(path), 0, options.encoding)
    folders = find_image_folders(folders_named(raws, path.parent), quiet=True)
    if raws and not folders:
        around = archives.expand(tree.walk(path.parent, options.cache), options.cache)
        folders, _ = extra_images.apart_from_masks(find_image_folders(around, quiet=True))
    width = max((len(cells) for raw in raws for _, cells in raw.rows[:3]), default=0)
    if not folders and width >= MIN_PIXELS - 1:
        raise InputError(
            f"{path} has {width:,} columns, which do not make a square image and a label.",
            "Give each row the pixels of one grey or RGB square, directly below the header. Save "
            "images of other shapes with numpy.savez(path, x_train=..., y_train=...).",
        )
    if not folders:
        raise InputError(
            f"{path} is not an image, and lists no images that lie beside or below it.",
            "Give a folder or archive of images, or keep a table of file and label above them.",
        )
    folders = with_plain_split_names(folders)
    tables = match_given(raws, folders, options)
    return dataclasses.replace(image_rows(folders, str(path)), tables=tables, only_listed=True)
