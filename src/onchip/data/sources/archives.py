"""Presents zip and tar files as the folders that they hold, including nested ones."""

import dataclasses
import os
from pathlib import Path

import numpy as np

from onchip.core.progress import progress
from onchip.core.text import first_few
from onchip.data.folder import Entry, Folder, Tree
from onchip.data.sources import layout, tars, zips
from onchip.data.sources.unpack import plain_head, unpacked
from onchip.runtime import notes
from onchip.runtime.errors import InputError
from onchip.runtime.threads import in_parallel

MAX_DEPTH = 3
IMAGENET_EXTRAS = ("ILSVRC2012_devkit", "ILSVRC2012_bbox")


def is_archive(folder: Folder, index: int) -> bool:
    head = plain_head(folder, index, tars.BLOCK)
    return head.startswith(zips.MAGIC) or tars.is_header(head)


def contents(folder: Folder, index: int, cache: Path | None) -> list[Folder]:
    """The folders in one archive, with `parts` that start at its top."""
    path, span = folder.path(index), unpacked(folder, index, cache)
    with span.open() as file:
        head = file.read(tars.BLOCK)
    if head.startswith(zips.MAGIC):
        found = zips.folders_of(span, path)
    elif tars.is_header(head) or head == bytes(tars.BLOCK):
        found = tars.folders_of(span, path, folder.stamp(index))
    else:
        raise InputError(f"{path} is neither a zip nor a tar file.", "Fetch or copy it again.")
    return [dataclasses.replace(f, shown=os.sep.join((path, *f.parts))) for f in found]  # noqa: PTH118


def expand(tree: Tree, cache: Path | None, depth: int = 0) -> list[Folder]:
    """`tree`, and the contents of those of its archives that are not there unpacked already."""
    wanted = _archives_to_open(tree)
    if wanted and depth >= MAX_DEPTH:
        folder, index = wanted[0]
        raise InputError(
            f"{folder.path(index)} lies within {MAX_DEPTH} archives, which is the limit.",
            "Unpack the outer ones yourself and give the folder.",
        )

    def opened(position: int) -> list[Folder]:
        return _in_place(*wanted[position], contents(*wanted[position], cache))

    inner: list[Folder] = []
    with progress(f"Listing {len(wanted):,} archives", len(wanted)) as advance:
        for folders in in_parallel(opened, np.arange(len(wanted)), most=1):
            inner += folders
            advance(1)
    return [*tree, *expand(inner, cache, depth + 1)] if inner else list(tree)


def _in_place(folder: Folder, index: int, inner: Tree) -> list[Folder]:
    """As a folder named after the archive, unless its only top folder has that name already."""
    stem = layout.ARCHIVE.sub("", folder.name(index))
    repeats = all(f.parts[:1] == (stem,) for f in inner)
    top = folder.parts if repeats else (*folder.parts, stem)
    return [dataclasses.replace(f, parts=(*top, *f.parts)) for f in inner]


def _archives_to_open(tree: Tree) -> list[Entry]:
    """Beside data, an archive is usually a copy of it, unless it is a split that is missing."""
    found = [(folder, index) for folder in tree for index in folder.matching(layout.ARCHIVE)]
    if not found:
        return []
    filled = [folder.parts for folder in tree if any(map(layout.is_data, folder.listing()))]
    above = {parts[:depth] for parts in filled for depth in range(len(parts) + 1)}
    splits = {layout.split_named(part) for parts in above for part in parts}
    wanted, skipped = [], []
    for folder, index in found:
        stem = layout.ARCHIVE.sub("", folder.name(index))
        missing = (split := layout.split_named(stem)) and split not in splits and splits != {None}
        if stem.startswith(IMAGENET_EXTRAS) or (*folder.parts, stem) in above:
            continue
        if folder.parts not in above or missing:
            wanted.append((folder, index))
        else:
            skipped.append(folder.path(index))
    if skipped:
        notes.note(f"Skipping archives that lie beside unpacked data: {first_few(skipped, 3)}.")
    return wanted
