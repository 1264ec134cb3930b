"""Leaves out images that are not examples of their own: masks, and copies of other images."""

import collections
import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Sequence

import numpy as np

from onchip.core.text import first_few
from onchip.data.examples import Files, content_id, text_id
from onchip.data.folder import Folder
from onchip.data.sources import layout
from onchip.data.sources.folders import ImageFolder, count_images, files_of, same_content
from onchip.data.sources.rows import NO_SPLIT, PathColumns, Rows
from onchip.runtime import decode, notes

# These folder names mean masks even where no image has the same file name.
MASK_FOLDERS = layout.word_set("masks trimaps segmentations mattes")
MASK_WORDS = MASK_FOLDERS | layout.word_set(
    "mask trimap matte segmentation seg segs segmap superpixels gt groundtruth truth "
    "label labels annotation annotations"
)
MASK_HINT = re.compile(rb"mask|trimap|matte|seg|superpixel|gt|truth|label|annot")
# `no_mask` and `with_mask` are classes of faces.
QUALIFIERS = layout.word_set("no non not without with incorrect incorrectly")
FILES_SAMPLED = 6
MAX_MASK_COLOURS = 32
# Past the second number of files of one size, only those of one name are compared.
MAX_COMPARED, MAX_OF_ONE_SIZE = 200_000, 200


def apart_from_masks(folders: Sequence[ImageFolder]) -> tuple[list[ImageFolder], list[ImageFolder]]:
    """The images of `folders`, and their segmentation masks, which get a note.

    A mask is named as one, by its folder or its own name. That is not enough, since `mask` can be
    a class, so it must also belong to an image of the same name, or have a mask's few colours.
    """
    named = {f: _named_as_masks(f) for f in folders}
    if not any(mask.any() for mask in named.values()):
        return list(folders), []
    keys = {f: [_pairing_key(name) for name in f.names()] for f in folders}
    partners: dict[tuple[str, ...], list[ImageFolder]] = collections.defaultdict(list)
    for f in folders:
        for key in {key for key, is_mask in zip(keys[f], named[f], strict=True) if not is_mask}:
            partners[key].append(f)
    others = [(f.folder, f.images[~named[f]]) for f in folders if not named[f].all()]
    kept, skipped = [], []
    for f in folders:
        rows = np.flatnonzero(named[f])
        paired = [partners.get(keys[f][row], []) for row in rows.tolist()]
        if len(rows) and others and _are_masks(f, f.images[rows], paired, others[0]):
            skipped.append(dataclasses.replace(f, images=f.images[rows]))
            f = dataclasses.replace(f, images=f.images[~named[f]])
        kept += [f] * bool(len(f.images))
    if skipped:
        examples = [f.folder.path(f.images[0]) for f in skipped]
        notes.note(f"Skipping {count_images(skipped):,} masks, such as {first_few(examples, 2)}.")
    return kept, skipped


def _named_as_masks(f: ImageFolder) -> np.ndarray:
    # A folder higher up, as in `face masks/train/no/`, may be named after the whole data set.
    if any(_is_mask_name(part) for part in f.folder.parts[-1:]) or any(
        _is_mask_folder(part) for part in f.folder.parts[-3:-1]
    ):
        return np.ones(len(f.images), bool)
    if not MASK_HINT.search(f.folder.names.tobytes().lower()):
        return np.zeros(len(f.images), bool)
    return np.array([_is_mask_name(layout.stem(name)) for name in f.names()])


def _is_mask_name(name: str) -> bool:
    found = layout.words(name)
    return not (MASK_WORDS.isdisjoint(found) or layout.split_named(name)) and QUALIFIERS.isdisjoint(
        found
    )


def _is_mask_folder(name: str) -> bool:
    found = [w for w in layout.words(name) if w not in layout.SPLIT_WORDS and w != "ground"]
    return _is_mask_name(name) and MASK_WORDS.issuperset(found)


def _pairing_key(name: str) -> tuple[str, ...]:
    """What the names of an image and its masks share: `scan_7.jpg`, `scan_7_mask_2.png`."""
    found = layout.words(layout.stem(name))
    last = max((n for n, word in enumerate(found) if word in MASK_WORDS), default=0)
    if any(map(str.isdigit, found[:last])):
        found = found[:last]
    return tuple(w for w in found if w not in MASK_WORDS and w not in layout.CONTAINER_WORDS)


def _are_masks(
    f: ImageFolder,
    images: np.ndarray,
    partners: list[list[ImageFolder]],
    other: tuple[Folder, np.ndarray],
) -> bool:
    if 2 * sum(map(bool, partners)) <= len(partners):
        is_named = not MASK_FOLDERS.isdisjoint(layout.words(" ".join(f.folder.parts[-2:])))
        return is_named and _have_few_colours(f.folder, images) and not _have_few_colours(*other)
    if 2 * sum(f in found for found in partners) > len(partners):
        return True
    parts = f.folder.parts
    for partner in next(filter(None, partners)):
        # As `cats/images` and `cats/masks`.
        differing = set(partner.folder.parts) - set(parts)
        if differing and all(map(layout.is_container, differing)):
            return True
    return _have_few_colours(f.folder, images)


def _have_few_colours(folder: Folder, images: np.ndarray) -> bool:
    votes = []
    for index in images[:: max(len(images) // FILES_SAMPLED, 1)].tolist():
        with contextlib.suppress(decode.Unreadable):
            image = decode.upright(decode.opened(folder.read(index)))
            greys = np.array(image.convert("L").histogram())
            # JPEG adds noise around black and white.
            is_binary = greys[24:-24].sum() < 0.05 * greys.sum()
            votes.append(bool(is_binary) or image.getcolors(MAX_MASK_COLOURS) is not None)
    return 2 * sum(votes) > len(votes)


def without_copied_trees(folders: Sequence[ImageFolder]) -> list[ImageFolder]:
    """Leave out any folder that only repeats two or more others, with a note."""
    originals: dict[tuple[object, ...], ImageFolder] = {}
    copies: dict[tuple[str, ...], list[ImageFolder]] = collections.defaultdict(list)
    sizes: collections.Counter[tuple[str, ...]] = collections.Counter()
    for f in sorted(folders, key=lambda f: len(f.below)):
        sizes.update(f.below[: depth + 1] for depth in range(len(f.below)))
        first_sizes = [f.folder.stamp(index)[0] for index in f.images[:3].tolist()]
        key = f.split, text_id("/".join(f.names())), *first_sizes
        original = originals.setdefault(key, f)
        if original is not f and _is_copy(f, original):
            for depth in range(1, len(f.below) + 1):
                rest = f.below[depth:]
                if original.below[len(original.below) - len(rest) :] == rest:
                    copies[f.below[:depth]].append(f)
    skipped: set[ImageFolder] = set()
    for top, found in sorted(copies.items()):
        if len(found) == sizes[top] > 1 and skipped.isdisjoint(found):
            skipped.update(found)
            notes.note(
                f"Skipping {'/'.join(top)}, a second copy of {count_images(found):,} images."
            )
    return [f for f in folders if f not in skipped]


def _is_copy(f: ImageFolder, original: ImageFolder) -> bool:
    """Compares the sizes of all files, and the bytes of a few."""
    pairs = list(zip(f.images.tolist(), original.images.tolist(), strict=True))
    return all(f.folder.stamp(a)[0] == original.folder.stamp(b)[0] for a, b in pairs) and all(
        same_content((f.folder, a), (original.folder, b))
        for a, b in pairs[:: max(len(pairs) // FILES_SAMPLED, 1)]
    )


def without_repeating_classes(
    folders: Sequence[ImageFolder], paths: PathColumns
) -> list[ImageFolder]:
    """Leave out folders such as `all` or `favourites`, which hold the other classes' images.

    Args:
        folders: All folders that hold images.
        paths: Their columns.

    Returns:
        The other folders, or all if the remaining classes would still share their images.
    """
    files, chosen = files_of(folders), np.flatnonzero(paths.in_first_split & (paths.label != ""))
    if len(paths.classes) < 2 or len(chosen) > MAX_COMPARED or paths.doubt:
        return list(folders)
    rows: dict[str, list[int]] = collections.defaultdict(list)
    for row in chosen.tolist():
        rows[paths.label[row]].append(row)
    twins = _classes_of_twins(files, chosen.tolist(), paths.label)
    repeated = {name for name in rows if rows[name][1:] and all(map(twins, rows[name]))}
    homes = {name: len(np.unique(files.places[rows[name], 0])) for name in rows}
    kept = set(rows)
    for name in sorted(rows, key=lambda n: (-len(rows[n]), homes[n], -len(n))) if repeated else ():
        others = kept - {name}
        only_repeats = name in repeated and all(twins(row) & others for row in rows[name])
        holds_all = all(name in twins(row) for other in others for row in rows[other])
        if (only_repeats or holds_all) and sum(map(homes.__getitem__, others)) > 1:
            kept = others
    left = [row for name in kept for row in rows[name]]
    if len(kept) == len(rows) or np.mean([bool(twins(row) & kept) for row in left]) > 0.1:
        return list(folders)
    dropped = rows.keys() - kept
    notes.note(
        f"Skipping {first_few(sorted(dropped))}: a folder that repeats the images of others is "
        "not a class. To make it one, give --label folder."
    )
    firsts = np.cumsum([0, *(len(f.images) for f in folders)])
    return [f for f, row in zip(folders, firsts, strict=False) if paths.label[row] not in dropped]


def _classes_of_twins(
    files: Files, rows: list[int], labels: np.ndarray
) -> Callable[[int], set[str]]:
    """A function that gives the other classes with a row's bytes, and reads few files to do so."""
    sizes = {row: folder.stamp(n)[0] for row in rows for folder, n in [files.locate(row)]}
    uses = collections.Counter(sizes.values())

    def key(row: int) -> tuple[int, str]:
        folder, index = files.locate(row)
        return sizes[row], folder.name(index) if uses[sizes[row]] > MAX_OF_ONE_SIZE else ""

    @functools.cache
    def content(row: int) -> int:
        try:
            return content_id(files.read(row))
        except decode.Unreadable:
            return row

    alike = collections.defaultdict(list)
    for row in rows:
        alike[key(row)].append(row)

    @functools.cache
    def twins(row: int) -> set[str]:
        others = (other for other in alike[key(row)] if labels[other] != labels[row])
        return {labels[other] for other in others if content(other) == content(row)}

    return twins


def copied_files(rows: Rows, labels: np.ndarray, splits: np.ndarray) -> list[int]:
    """The rows with the name and bytes of another of the same label and split, with a note."""
    files, copies = rows.images, []
    assert isinstance(files, Files)
    seen: dict[tuple[int, str, str, int], int] = {}
    for row in np.flatnonzero((splits != NO_SPLIT) & labels.astype(bool)).tolist():
        folder, index = files.locate(row)
        key = int(splits[row]), labels[row], folder.name(index), folder.stamp(index)[0]
        first = seen.setdefault(key, row)
        if first != row and same_content(files.locate(first), (folder, index)):
            copies.append(row)
    if copies:
        notes.note(f"Skipping {len(copies):,} second copies, such as {files.path(copies[0])}.")
    return copies
