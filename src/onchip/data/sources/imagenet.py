"""ImageNet as it is downloaded: labels for its flat validation images, and names for its ids."""

import contextlib
import dataclasses
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from onchip.core.text import first_few
from onchip.data.dataset import SPLITS
from onchip.data.folder import Entry, Folder, Tree
from onchip.data.sources import archives, names, tree
from onchip.data.sources.folders import ImageFolder
from onchip.data.sources.layout import ARCHIVE, WNID
from onchip.data.sources.rows import PathColumns, ReadOptions, Rows, Table, Unused
from onchip.data.sources.text import read_text
from onchip.runtime import notes
from onchip.runtime.errors import InputError

VAL_NAME = re.compile(r"ILSVRC2012_val_(\d{8})")
KAGGLE, TINY = "LOC_val_solution.csv", "val_annotations.txt"
SYNSETS = "imagenet_2012_validation_synset_labels.txt"
GROUND_TRUTH, META = "ILSVRC2012_validation_ground_truth.txt", "meta.mat"
NAME_LISTS = ("LOC_synset_mapping.txt", "words.txt")
DEVKIT = "ILSVRC2012_devkit_t12"
# From Kaggle's ILSVRC/Data/CLS-LOC/val up to its tables.
LEVELS_ABOVE = 4


def is_imagenet(classes: Sequence[str], folders: Sequence[ImageFolder]) -> bool:
    if classes:
        return all(map(WNID.fullmatch, classes))
    return any(VAL_NAME.match(f.folder.name(f.images[0])) for f in folders)


def with_lists(
    rows: Rows, paths: PathColumns, found: Tree, path: Path, options: ReadOptions
) -> Rows:
    """`rows` with labels for flat validation images and names for the classes.

    They come from the lists in the folders `found`, or else from those above `path`.
    """
    lists, tables, unused = _lists(found, options.cache), [], []
    for number, split in enumerate(SPLITS):
        images = np.flatnonzero(paths.split == number)
        if not len(images) or any(paths.label[images]):
            continue
        if split == "val" or VAL_NAME.match(Path(rows.path(int(images[0]))).name):
            if not any(name in lists for name in (KAGGLE, TINY, SYNSETS, GROUND_TRUTH)):
                lists = _lists(list(_around(path, options.cache)), options.cache) | lists
            try:
                tables += _validation_table(rows, images, lists)
            except InputError as error:
                unused.append(Unused("the validation labels", error, is_needed=True))
    titles = {wnid: title for _, wnid, title in _synsets(lists[META])} if META in lists else {}
    for name in NAME_LISTS:
        if name in lists:
            titles = names.read_names(*lists[name]).keyed or titles
    titles = {wnid: names.short(title) for wnid, title in titles.items()}
    return dataclasses.replace(
        rows, tables=tables, unused=unused, titles=titles, file_names=lambda: None
    )


def _lists(found: Tree, cache: Path | None) -> dict[str, Entry]:
    known = [KAGGLE, TINY, SYNSETS, GROUND_TRUTH, META, *NAME_LISTS]
    lists: dict[str, Entry] = {}
    for folder in found:
        for index in np.flatnonzero(np.char.startswith(folder.names, DEVKIT.encode())).tolist():
            if ARCHIVE.search(folder.name(index)):
                lists |= _lists(archives.contents(folder, index, cache), cache)
        for index in np.flatnonzero(np.isin(folder.names, np.array(known, "S"))).tolist():
            lists[folder.name(index)] = folder, index
    return lists


def _around(path: Path, cache: Path | None) -> Iterator[Folder]:
    """Where the lists lie when only the images were given."""
    for parent in reversed(path.absolute().parents[:LEVELS_ABOVE]):
        for name in (KAGGLE, SYNSETS, *NAME_LISTS[:1], f"{DEVKIT}.tar.gz", DEVKIT):
            with contextlib.suppress(OSError):
                if (parent / name).is_file():
                    yield tree.single(parent / name)
                elif (parent / name).is_dir():
                    yield from tree.walk(parent / name, cache)


def _validation_table(rows: Rows, images: np.ndarray, lists: dict[str, Entry]) -> list[Table]:
    if not (listed := _validation_labels(lists)):
        notes.warn(
            f"The validation images have no labels. Put {DEVKIT}.tar.gz or {KAGGLE} beside them."
        )
        return []
    (folder, index), wnids = listed
    stems = [Path(rows.path(row)).name.partition(".")[0] for row in images.tolist()]
    if lacking := [stem for stem in stems if stem not in wnids]:
        raise InputError(
            f"{folder.path(index)} has no label for {first_few(lacking, 3)}.",
            "Fetch it again, and keep other images out of the validation folder.",
        )
    table = Table(
        path=folder.path(index),
        format="image folders",
        images=images,
        columns={"": [wnids[stem] for stem in stems]},
        label="",
        where=stems.__getitem__,
        splits=frozenset({"val"}),
    )
    return [table]


def _validation_labels(lists: dict[str, Entry]) -> tuple[Entry, dict[str, str]] | None:
    """The list to go by, and the class of each image, by its name without extension."""
    for name in (KAGGLE, TINY):
        if name in lists:
            rows = re.findall(r'^"?(\w+)[^,;\t\n]*[,;\t]"?(n\d{8})', read_text(*lists[name]), re.M)
            return lists[name], dict(rows)
    if SYNSETS in lists:
        entry, wnids = lists[SYNSETS], read_text(*lists[SYNSETS]).split()
    elif GROUND_TRUTH in lists and META in lists:
        # The devkit numbers the classes in an order of its own, not that of their ids.
        by_number = {str(number): wnid for number, wnid, _ in _synsets(lists[META])}
        entry = lists[GROUND_TRUTH]
        wnids = [by_number.get(word, "") for word in read_text(*entry).split()]
    else:
        return None
    return entry, {f"ILSVRC2012_val_{n:08}": w for n, w in enumerate(wnids, 1) if WNID.match(w)}


def _synsets(entry: Entry) -> list[tuple[int, str, str]]:
    from scipy.io import loadmat  # JAX depends on SciPy.

    folder, index = entry
    try:
        rows = loadmat(io.BytesIO(folder.read(index)), squeeze_me=True)["synsets"].ravel()
        return [(int(row[0]), str(row[1]), str(row[2])) for row in rows]
    except Exception as error:  # Its reader raises every kind of error on a damaged file.
        raise InputError(
            f"{folder.path(index)} is damaged ({error}).", "Fetch the devkit again."
        ) from None
