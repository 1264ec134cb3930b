"""Finds the folders that hold images, and reads classes, splits and groups from their names."""

import collections
import dataclasses
import importlib.util
import re
import sys
from collections.abc import Sequence

import numpy as np

from onchip.core.text import first_few
from onchip.data.dataset import SPLITS
from onchip.data.examples import Files
from onchip.data.folder import Folder, Tree
from onchip.data.sources import layout
from onchip.data.sources.columns import group_numbers
from onchip.data.sources.rows import PathColumns, files_in, objects, split_column
from onchip.runtime import decode, notes, video
from onchip.runtime.classes import ImageClass
from onchip.runtime.errors import InputError

GOOD = layout.word_set("good ok normal")
NUMBERED_CLASS = re.compile(
    r"(class|label|category|type|grade|stage|level|digit|species)[ _-]?\d+", re.IGNORECASE
)


@dataclasses.dataclass(frozen=True, eq=False)
class ImageFolder:
    """The images directly in one folder."""

    folder: Folder
    images: np.ndarray
    """Their positions in `folder`."""
    below: tuple[str, ...]
    """The part of the folder's path that has not been interpreted yet."""

    @property
    def split(self) -> str | None:
        return layout.split_of_path(self.below)

    def names(self) -> list[str]:
        listing = self.folder.listing()
        return [listing[index] for index in self.images.tolist()]

    def descend(self) -> "ImageFolder":
        return ImageFolder(self.folder, self.images, self.below[1:])


def find_image_folders(tree: Tree, *, quiet: bool = False) -> list[ImageFolder]:
    """The folders that hold images. A file's name decides if it can, else its first bytes do."""
    found, unsupported, videos = [], [], []
    suffixes = layout.IMAGE_SUFFIXES
    if not importlib.util.find_spec("pydicom"):
        dicom = {"dcm", "dicom"}
        present = {layout.suffix(name) for folder in tree for name in folder.listing()} & suffixes
        if present & dicom and present - dicom:
            notes.warn("DICOM files are skipped. To read them: pip install 'onchip[dicom]'")
            suffixes -= dicom
    for folder in tree:
        images = []
        for index, name in enumerate(folder.listing()):
            ending = layout.suffix(name)
            if ending in layout.IMAGE_SUFFIXES:
                images += [index] * (ending in suffixes)
            elif ending in layout.UNSUPPORTED_SUFFIXES:
                unsupported.append(folder.path(index))
            elif ending in video.SUFFIXES:
                videos.append(folder.path(index))
            elif ending not in layout.OTHER_SUFFIXES and decode.SIGNATURE.match(folder.head(index)):
                images.append(index)
        if images:
            found.append(ImageFolder(folder, np.array(images, np.int32), folder.parts))
    if unsupported and not quiet:
        notes.note(f"Skipping files in formats that are not read: {first_few(unsupported, 3)}.")
    if videos and not quiet:
        notes.note(f"Skipping videos, which `predict` takes by name: {first_few(videos, 3)}.")
    return found


def files_of(folders: Sequence[ImageFolder]) -> Files:
    """All images of `folders`, unlabelled."""
    return files_in([f.folder for f in folders], [f.images for f in folders])


def count_images(folders: Sequence[ImageFolder]) -> int:
    return sum(len(f.images) for f in folders)


def with_plain_split_names(folders: Sequence[ImageFolder]) -> list[ImageFolder]:
    """Read `cars_train` beside `cars_test` as splits: they differ only in a split's name."""
    siblings: dict[tuple[str, ...], set[str]] = collections.defaultdict(set)
    for f in folders:
        for depth, name in enumerate(f.below):
            siblings[f.below[:depth]].add(name)
    renamed: dict[tuple[str, ...], tuple[str, ...]] = {}
    for parent, names in siblings.items():
        if any(layout.split_named(name) == "train" for name in names):
            continue
        families: dict[str, dict[str, str]] = collections.defaultdict(dict)
        for name in names:
            if split := layout.split_mentioned(name):
                families["_".join(layout.other_words(name))][name] = split
        families = {
            rest: members
            for rest, members in families.items()
            if {"train"} < set(members.values()) or set(members.values()) == {"val", "test"}
        }
        for rest, members in families.items():
            for name, split in members.items():
                renamed[*parent, name] = (rest, split) if len(families) > 1 else (split,)

    def plain(parts: tuple[str, ...]) -> tuple[str, ...]:
        return sum((renamed.get(parts[: n + 1], (part,)) for n, part in enumerate(parts)), ())

    return [dataclasses.replace(f, below=plain(f.below)) for f in folders]


def read_folders(folders: Sequence[ImageFolder], source: str, level: int | None) -> PathColumns:
    """Interpret the folders' names.

    Args:
        folders: All folders that hold images.
        source: Names the data in messages.
        level: Which level of folders holds the classes, counting from 1. By default it is inferred.

    Returns:
        The columns of `files_of(folders)`.
    """
    by_split = _by_split(folders)
    labels: dict[Folder, list[str]] = {}  # One for the whole folder, or one for each image.
    splits: dict[Folder, str] = {}
    groups: dict[Folder, str] = {}
    doubt = _doubt_of_folds(by_split, source) or (None if level else _products(by_split, source))
    origin, merges_folders, pending = "none", False, set[Folder]()
    for split in sorted(by_split, key=SPLITS.index):
        known, found = {id for ids in labels.values() for id in ids}, by_split[split]
        finder = _ClassFinder(source, known, None if known else level)
        inner = finder.class_folders(found)
        doubt, merges_folders = doubt or finder.doubt, merges_folders or bool(finder.groups)
        splits |= {f.folder: split for f in found if f.folder not in finder.skipped}
        names, pending = {f.below[0] for f in inner}, pending | finder.pending
        if len(names) == 1 and _holds_unlabelled(min(names), known, split):
            inner = []
        origin = origin if known else finder.origin(found=bool(inner))
        if not inner and all(layout.WNID.match(name) for f in found for name in f.names()):
            labels |= {f.folder: [sys.intern(name[:9]) for name in f.names()] for f in found}
            origin = origin if known else "the WordNet ids in the file names"
        for f in inner:
            labels[f.folder] = [ImageClass.of(f.below[0]).id]
            # By name alone: one specimen or patient may have a folder in several classes.
            groups[f.folder] = f.below[1] if f.below[1:] else finder.groups.get(f.folder, "")
    sizes = [len(f.images) for f in folders]
    label = [np.broadcast_to(objects(labels.get(f.folder, [""])), len(f.images)) for f in folders]
    group = objects(groups.get(f.folder, "") for f in folders).repeat(sizes)
    named = ", ".join(split for split in SPLITS if split in by_split)
    return PathColumns(
        label=np.concatenate(label),
        split=split_column(splits.get(f.folder) for f in folders).repeat(sizes),
        groups={"folder": group_numbers(group)} if any(groups.values()) else {},
        label_origin=origin,
        split_origin="none in the data" if named == "train" else f"the folders for {named}",
        is_pending=np.repeat([f.folder in pending for f in folders], sizes),
        merges_folders=merges_folders,
        doubt=doubt,
    )


def _by_split(folders: Sequence[ImageFolder]) -> dict[str, list[ImageFolder]]:
    """The folders of each split, from below the split's own. Those in no split are left out."""
    parents: dict[tuple[str, ...], dict[str, str]] = collections.defaultdict(dict)
    for f in folders:
        for depth, name in enumerate(f.below):
            if split := layout.split_named(name):
                parents[f.below[:depth]][name] = split
                break
    depth = min(map(len, parents), default=0)
    tops = {parent for parent in parents if len(parent) == depth}
    inside = [f for f in folders if f.below[:depth] in tops and len(f.below) > depth]
    inside = [f for f in inside if f.below[depth] in parents[f.below[:depth]]]
    chosen = set(inside)
    if not _are_splits(inside, [f for f in folders if f not in chosen], depth):
        return {"train": list(folders)}
    splits: dict[str, list[ImageFolder]] = collections.defaultdict(list)
    for f in inside:
        parent, name, rest = f.below[:depth], f.below[depth], f.below[depth + 1 :]
        # With `cats/train` beside `dogs/train`, the classes lie above the splits.
        below = (*parent, *rest) if len(tops) > 1 else rest
        splits[parents[parent][name]].append(dataclasses.replace(f, below=below))
    return splits


def _are_splits(inside: list[ImageFolder], outside: list[ImageFolder], depth: int) -> bool:
    """A folder called `train` beside `bus` and `car` is a class."""
    kinds = {layout.split_named(f.below[depth]) for f in inside}
    others = [f for f in outside if f.below[depth:] and not layout.is_unlabelled(f.below[depth])]
    if len(kinds) > 1 and "train" in kinds:
        return True
    if not others:
        return bool(kinds)
    parents = {f.below[:depth] for f in inside}
    nested = len({f.below[depth + 1] for f in inside if len(f.below) > depth + 1}) > 1
    flat = all(len(f.below) == depth + 1 for f in others)
    beside = {f.below[depth] for f in others if f.below[:depth] in parents}
    return nested and flat and len(beside) == 1


def _doubt_of_folds(by_split: dict[str, list[ImageFolder]], source: str) -> InputError | None:
    """Cross-validation folds each divide the same images, so merging them would test on train."""
    held = [f for split, found in by_split.items() if split != "train" for f in found]
    if len({f.below[:1] for f in held if len(f.below) > 1}) < 2:
        return None
    trained: dict[tuple[str, str], ImageFolder] = {}
    for f in by_split.get("train", ()):
        trained |= {(f.below[-1], name): f for name in f.names() if len(f.below) > 1}
    for f in (f for f in held if len(f.below) > 1):
        name = f.folder.name(f.images[0])
        if (other := trained.get((f.below[-1], name))) and other.below != f.below:
            twin = other.folder.listing().index(name)
            if same_content((f.folder, f.images[0]), (other.folder, twin)):
                return InputError(
                    f"{source} holds several divisions of the same images: "
                    f"{f.folder.path(f.images[0])} is also {other.folder.path(twin)}.",
                    "Give the folder of one fold as DATA.",
                )
    return None


def _products(by_split: dict[str, list[ImageFolder]], source: str) -> InputError | None:
    """As in MVTec AD, where each product has `train/good`, and its defects in `test`."""
    trained = [f.below for f in by_split.get("train", ())]
    products, kinds = {"/".join(below[:-1]) for below in trained}, {b[-1:] for b in trained}
    tested = {f.below[-1:] for f in by_split.get("test", ())}
    if len(products) < 2 or "" in products or len(kinds) > 1 or "".join(by_split) == "train":
        return None
    (kind,) = kinds.pop()
    has_defects = {(kind,)} < tested and not layout.may_be_group(kind)
    if not (kind.lower() in GOOD or has_defects) or all(map(layout.may_be_group, products)):
        return None
    return InputError(
        f"{source} holds several products, which are not classes: "
        f"{first_few(sorted(products), 20)}. Each has only {kind!r} images to train on.",
        f"Give the folder of one product as DATA, such as {min(products)}. To tell the products "
        "apart instead, give --label folder:1.",
    )


def same_content(first: tuple[Folder, int], second: tuple[Folder, int]) -> bool:
    try:
        same_size = first[0].stamp(first[1])[0] == second[0].stamp(second[1])[0]
        return same_size and first[0].read(first[1]) == second[0].read(second[1])
    except decode.Unreadable:
        return False


@dataclasses.dataclass
class _ClassFinder:
    """Descends through the folders of one split until it reaches the classes."""

    source: str
    known: set[str]
    """The classes of the splits that were read before."""
    level: int | None
    groups: dict[Folder, str] = dataclasses.field(default_factory=dict)
    """For each folder, the name of the grouping folder that it lies in."""
    skipped: set[Folder] = dataclasses.field(default_factory=set)
    pending: set[Folder] = dataclasses.field(default_factory=set)
    """The folders such as `unsorted`, where a class could be."""
    doubt: InputError | None = None

    def class_folders(self, folders: list[ImageFolder]) -> list[ImageFolder]:
        """Those of `folders` that lie in a class, which is then the first name of `below`."""
        while inner := [f for f in folders if f.below]:
            pending = {f.folder for f in inner if layout.is_unlabelled(f.below[0])}
            if pending and (len(pending) < len(inner) or not any(f.below[1:] for f in inner)):
                self.pending |= pending
                folders = [f for f in folders if f.folder not in pending]
                continue
            names = {ImageClass.of(f.below[0]).id for f in inner}
            deeper = [f for f in inner if len(f.below) > 1]
            if len(names) == 1 and not names & self.known:
                if count_images(folders) > 2 * count_images(inner):
                    return []
                if 2 * count_images(deeper) <= count_images(inner):
                    return inner
                folders = [f.descend() for f in inner]
            elif grouping := self._grouping(inner):
                self.groups |= {f.folder: f.below[0] for f in inner if f.below[0] in grouping}
                kept = [f for f in inner if f.folder not in self.skipped]
                folders = [f.descend() if f.below[0] in grouping else f for f in kept]
            else:
                return inner
        return []

    def origin(self, found: bool) -> str:
        groups = first_few(list(dict.fromkeys(self.groups.values())), 3)
        if found:
            return "the names of the folders" + (f" inside {groups}" if groups else "")
        return "none" + (f"; {groups} only group the images (or: --label folder:1)" * bool(groups))

    def _grouping(self, folders: list[ImageFolder]) -> set[str]:
        """Which of the uppermost folders are not classes."""
        inside: dict[str, set[str]] = {f.below[0]: set() for f in folders}
        anywhere: dict[str, set[str]] = {name: set() for name in inside}
        for f in folders:
            inside[f.below[0]].update(f.below[1:2])
            anywhere[f.below[0]].update(f.below[1:])
        upper = set(inside)
        if self.level:
            is_above, self.level = self.level > 1, max(self.level - 1, 1)
            return upper if is_above else set()
        if wrappers := _wrappers_of_siblings(anywhere):
            return wrappers
        if self.known:
            if any(ImageClass.of(name).id in self.known for name in upper):
                return set()
            if any(names & self.known for names in anywhere.values()):
                return upper
        if all(map(layout.is_group, upper)):
            return upper
        nested = [name for name in upper if inside[name]]
        if len(nested) == 1 and len(inside[nested[0]]) > 1 and layout.is_container(nested[0]):
            self.skipped |= {f.folder for f in folders if f.below[0] != nested[0]}
            return set(nested)
        if _share_subfolders(inside):
            return upper if self._lower_level_has_classes(inside) else set()
        parts = [name for name in inside if layout.is_group(name)]
        if len(parts) > 1 and 2 * len(parts) >= len(upper):
            self.doubt = InputError(
                f"In {self.source}, {first_few(parts, 3)} may be classes like "
                f"{min(upper - set(parts))}, or may only group the images.",
                "Give --label folder:1 if they are classes, or --label folder:2 for the folders "
                "inside them, or add a table of file and label.",
            )
        return set()

    def _lower_level_has_classes(self, inside: dict[str, set[str]]) -> bool:
        """Decide between `SITE/CLASS/` and `CLASS/SITE/`."""
        upper, lower = list(inside), sorted(set().union(*inside.values()))
        padded = all(re.fullmatch(r"0\d{2,}", name) for name in upper)
        if all(map(layout.may_be_group, lower)) or any(map(layout.is_container, lower)):
            return False
        if all(map(NUMBERED_CLASS.fullmatch, upper)):
            return False
        if all(map(layout.may_be_group, upper)) or all(map(NUMBERED_CLASS.fullmatch, lower)):
            return True
        if _are_numbered(lower) and not _are_numbered(upper):
            return False
        if padded and not _are_numbered(lower):
            return True
        self.doubt = InputError(
            f"The classes of {self.source} may be the folders {first_few(upper, 3)}, or the "
            f"folders {first_few(lower, 3)} inside them.",
            "Choose with --label folder:1 or --label folder:2, or give one of the outer folders "
            "as DATA.",
        )
        return False


def _wrappers_of_siblings(inside: dict[str, set[str]]) -> set[str]:
    """Folders that hold folders named like their own siblings, as `more/cats` beside `cats`."""
    shared = {name: (names & inside.keys()) - {name} for name, names in inside.items()}
    found = {name for name, names in shared.items() if len(names) > 1}
    return {
        name for name in found if not (shared[name] & found or _are_numbered([name, *shared[name]]))
    }


def _share_subfolders(inside: dict[str, set[str]]) -> bool:
    """Whether the same names recur in the folders, so that either level could be the classes."""
    lower = set().union(*inside.values())
    pairs = sum(map(len, inside.values()))
    if len(lower) < 2 or not all(inside.values()) or pairs < 1.5 * len(lower):
        return False
    return pairs > 0.6 * len(inside) * len(lower) or all(map(layout.may_be_group, inside))


def _are_numbered(names: Sequence[str]) -> bool:
    return len(set(map(layout.without_numbers, names))) == 1


def _holds_unlabelled(name: str, known: set[str], split: str) -> bool:
    """Whether a split's only folder, such as `test/images`, is not a class."""
    if ImageClass.of(name).id in known:
        return False
    generic = name.lower() in ("images", "imgs")
    return generic or bool(layout.split_named(name)) or (bool(known) and split == "test")
