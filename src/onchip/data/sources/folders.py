"""Images sorted into folders: one for each class, and perhaps one for each split above those."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from onchip.core import notes
from onchip.core.errors import InputError
from onchip.core.images import ImageClass
from onchip.core.text import first_few
from onchip.data import decode
from onchip.data.dataset import Dataset, Problem, sort_classes
from onchip.data.examples import UNLABELLED, Examples, Files, text_id
from onchip.data.folder import Folder, Tree
from onchip.data.sources import layout


@dataclasses.dataclass(frozen=True)
class Album:
    """The images directly in one folder."""

    folder: Folder
    images: np.ndarray
    below: tuple[str, ...]
    """The part of the folder's path that is not yet explained."""

    def descend(self) -> "Album":
        return Album(self.folder, self.images, self.below[1:])


def albums_of(tree: Tree, *, quiet: bool = False) -> list[Album]:
    """The folders that hold images. A name decides if it can, else the first bytes do."""
    albums, unsupported = [], []
    for folder in tree:
        images = []
        for index, name in enumerate(folder.listing()):
            ending = layout.suffix(name)
            if ending in layout.IMAGE_SUFFIXES:
                images.append(index)
            elif ending in layout.UNSUPPORTED_SUFFIXES:
                unsupported.append(folder.path(index))
            elif ending not in layout.OTHER_SUFFIXES and decode.SIGNATURE.match(folder.head(index)):
                images.append(index)
        if images:
            albums.append(Album(folder, np.array(images, np.int32), folder.parts))
    if unsupported and not quiet:
        notes.note(f"Passing over files in formats that are not read: {first_few(unsupported, 3)}.")
    return albums


def files_of(albums: Sequence[Album], labels: Sequence[int] | None = None) -> Files:
    """All images of `albums`, with a label for each album."""
    counts = [len(album.images) for album in albums]
    which = np.repeat(np.arange(len(albums), dtype=np.int32), counts)
    places = np.stack([which, np.concatenate([album.images for album in albums])], axis=1)
    each = np.array([UNLABELLED] * len(albums) if labels is None else labels, np.int32)
    return Files([album.folder for album in albums], places, each[which])


def by_split(albums: Sequence[Album]) -> tuple[dict[str, list[Album]], list[Album]]:
    """The albums of each split, from below its folder, and those that belong to no split."""
    homes: dict[tuple[str, ...], dict[str, str]] = collections.defaultdict(dict)
    for album in albums:
        for depth, name in enumerate(album.below):
            if split := layout.split_named(name):
                homes[album.below[:depth]][name] = split
                break
    depth = min(map(len, homes), default=0)
    tops = [home for home in homes if len(home) == depth]
    inside = [a for a in albums if a.below[:depth] in tops and len(a.below) > depth]
    inside = [a for a in inside if a.below[depth] in homes[a.below[:depth]]]
    chosen = {id(album) for album in inside}
    outside = [album for album in albums if id(album) not in chosen]
    if not _are_splits(inside, outside, depth):
        return {"train": list(albums)}, []
    splits: dict[str, list[Album]] = collections.defaultdict(list)
    for album in inside:
        home, name, rest = album.below[:depth], album.below[depth], album.below[depth + 1 :]
        # With `cats/train` beside `dogs/train`, the classes lie above the splits.
        splits[homes[home][name]].append(
            dataclasses.replace(album, below=(*home, *rest) if len(tops) > 1 else rest)
        )
    return splits, outside


def _are_splits(inside: list[Album], outside: list[Album], depth: int) -> bool:
    """A folder called `train` beside `bus` and `car` is a class."""
    kinds = {layout.split_named(album.below[depth]) for album in inside}
    others = [album for album in outside if len(album.below) > depth]
    if len(kinds) > 1 and "train" in kinds:
        return True
    if not others:
        return bool(kinds)
    homes = {album.below[:depth] for album in inside}
    nested = len({a.below[depth + 1] for a in inside if len(a.below) > depth + 1}) > 1
    flat = all(len(album.below) == depth + 1 for album in others)
    beside = {album.below[depth] for album in others if album.below[:depth] in homes}
    return nested and flat and len(beside) == 1


def _unwrapped(albums: list[Album], known: set[str]) -> tuple[list[Album], list[Album]]:
    """The albums from below any folders that only wrap the classes, and images astray above."""
    astray: list[Album] = []
    while True:
        inner = [album for album in albums if album.below]
        names = {ImageClass.of(album.below[0]).id for album in inner}
        loose = [album for album in albums if not album.below]
        if not inner or (len(names) == 1 and not names & known and _count(loose) > _count(inner)):
            return [dataclasses.replace(album, below=()) for album in albums], astray
        astray += loose
        deeper = [album for album in inner if len(album.below) > 1]
        if len(names) > 1 or names & known or 2 * _count(deeper) <= _count(inner):
            return inner, astray
        albums = [album.descend() for album in inner]


def _count(albums: Sequence[Album]) -> int:
    return sum(len(album.images) for album in albums)


def note_outside(albums: Sequence[Album]) -> None:
    if outside := by_split(albums)[1]:
        shown = [album.folder.shown or "." for album in outside]
        notes.note(
            f"Passing over {_count(outside):,} images outside the splits: {first_few(shown, 3)}."
        )


def from_folders(albums: Sequence[Album], source: str) -> Dataset:
    found, _ = by_split(albums)
    classes: list[ImageClass] = []
    splits: dict[str, Examples] = {}
    problems: list[Problem] = []
    for split in sorted(found, key=lambda split: split != "train"):
        known = {c.id for c in classes}
        inner, astray = _unwrapped(found[split], known)
        names = [album.below[0] for album in inner if album.below]
        if not names or (len(set(names)) == 1 and _is_no_class(names[0], known, split)):
            splits[split] = _flat(found[split], classes)
            continue
        files = files_of(inner, range(len(classes), len(classes) + len(inner)))
        classes += map(ImageClass.of, names)
        splits[split] = dataclasses.replace(files, columns=_sub_folders(inner, files))
        problems += [
            Problem(album.folder.path(index), "unlabelled", "it lies in no class folder")
            for album in astray
            for index in album.images
        ]
    _refuse_case_clash(splits, classes)
    dataset = Dataset(source=source, format="image folders", classes=tuple(classes), splits=splits)
    return sort_classes(dataclasses.replace(dataset, problems=tuple(problems)))


def _is_no_class(name: str, known: set[str], split: str) -> bool:
    """Whether a split's only folder, such as `test/unknown`, merely holds its images."""
    if ImageClass.of(name).id in known:
        return False
    holds = name.lower() in ("images", "imgs", "unknown", "unlabelled", "unlabeled")
    return holds or bool(layout.split_named(name)) or (bool(known) and split == "test")


def _flat(albums: Sequence[Album], classes: list[ImageClass]) -> Files:
    """Unlabelled, unless every name starts with an ImageNet id; those join `classes`."""
    files = files_of(albums)
    ids = []
    for album in albums:
        for index in album.images:
            if not (found := layout.WNID.match(album.folder.name(index))):
                return files
            ids.append(found[0])
    distinct, labels = np.unique(ids, return_inverse=True)
    files = dataclasses.replace(files, labels=(labels + len(classes)).astype(np.int32))
    classes += map(ImageClass.of, distinct.tolist())
    return files


def _sub_folders(albums: Sequence[Album], files: Files) -> dict[str, np.ndarray]:
    """Groups for `--group-by folder`. An image directly in its class folder stands alone."""
    if all(len(album.below) < 2 for album in albums):
        return {}
    # By name alone: one specimen or patient may have a folder in several classes.
    each = [text_id(album.below[1]) if len(album.below) > 1 else 0 for album in albums]
    groups = np.array(each, np.uint64)[files.places[:, 0]]
    return {"folder": np.where(groups == 0, np.arange(len(files), dtype=np.uint64), groups)}


def _refuse_case_clash(splits: dict[str, Examples], classes: list[ImageClass]) -> None:
    """`train/cats` with `val/Cats` would score every cat as wrong."""
    used = {
        split: {classes[label].id for label in np.unique(examples.labels) if label >= 0}
        for split, examples in splits.items()
    }
    trained = used.get("train", set())
    folded = {id.casefold(): id for id in trained}
    for split, ids in used.items():
        for id in sorted(ids - trained):
            if twin := folded.get(id.casefold()):
                raise InputError(
                    f"The class {twin!r} of train is spelt {id!r} in {split}.",
                    "Give the two folders the same name.",
                )
