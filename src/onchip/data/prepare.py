"""Make a data set ready for a model: decode it, leave out what cannot be read, and split it."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import xxhash

from onchip.core.augmentation import Augmentation
from onchip.core.files import cache_or_none
from onchip.core.text import first_few
from onchip.data.anomalies import Masks, for_task
from onchip.data.dataset import SPLITS, Dataset, Problem, is_labelled, sorted_classes
from onchip.data.groups import find_groups
from onchip.data.partition import SHARE_BESIDE_TEST, Part, Wanted, partition, restore
from onchip.data.scan import OtherSizes
from onchip.data.seen import Seen
from onchip.data.signatures import NO_GROUPS, Signatures, require_column
from onchip.data.skipped import Skipped
from onchip.data.sources.values import with_task
from onchip.data.store import BuiltStore, Store, build_store
from onchip.runtime import notes
from onchip.runtime.classes import ImageClass
from onchip.runtime.errors import InputError, require
from onchip.runtime.label_space import LabelSpace
from onchip.runtime.preprocess import MAX_SIDE, Preprocess

# Random crops come from a picture this much larger than the input: 320 pixels for 224.
CROP_MARGIN = 10 / 7
LEAST_GOOD_IMAGES = 4
SHARE_ALONE, MAX_DEFAULT_VAL = 0.2, 10_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prepared:
    label_space: LabelSpace
    stores: dict[str, Store]
    plain_train: Callable[[], Store]
    """The training images as the model sees them without augmentation. It may decode them."""
    skipped: list[Problem] = dataclasses.field(default_factory=list)
    """Grows while a streamed store meets unreadable files."""
    fingerprint: str = ""
    source: str = "synthetic"
    format: str = "arrays"
    reading: tuple[str, ...] = ()
    """As `Dataset.reading`."""
    groups: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """In training: a number for each row of each store, equal within a group."""
    signatures: dict[str, Signatures] = dataclasses.field(default_factory=dict)
    """In training: of each store's rows."""
    cut: tuple[str, ...] = ()
    """The splits that were cut from the data's train split."""
    masks: Masks | None = None

    @property
    def classes(self) -> tuple[ImageClass, ...]:
        return self.label_space.classes

    def at_size(
        self, preprocess: Preprocess, augment: Augmentation | None, cache: Path | None
    ) -> "Prepared":
        """The same splits for another network.

        Args:
            preprocess: Its input.
            augment: As for `prepare`.
            cache: The cache folder, if any.

        Returns:
            The data, decoded again.
        """
        train = self.stores["train"]
        plain = functools.cache(lambda: decoded_again(train, preprocess, cache))
        crops = _uncropped(preprocess, None) if augment and augment.crop_area else None
        stores = {"train": decoded_again(train, crops, cache) if crops else plain()}
        for name in [name for name in self.stores if name != "train"]:
            stores[name] = decoded_again(self.stores[name], preprocess, cache)
        return dataclasses.replace(self, stores=stores, plain_train=plain)

    def without_val(self) -> "Prepared":
        """The data with the val that was cut from train put back, for `at_size` to decode."""
        train, val = self.stores["train"], self.stores["val"]
        order = np.argsort(rows := np.concatenate([train.rows, val.rows]))
        both = dataclasses.replace(
            train, rows=rows, labels=np.concatenate([train.labels, val.labels])
        )
        groups = np.concatenate([self.groups["train"], self.groups["val"]])
        signatures = Signatures.join([self.signatures["train"], self.signatures["val"]])
        return dataclasses.replace(
            self,
            stores={"train": both.take(order), "test": self.stores["test"]},
            groups={"train": groups[order], "test": self.groups["test"]},
            signatures={"train": signatures.take(order), "test": self.signatures["test"]},
            cut=(),
        )

    @classmethod
    def of_stores(cls, classes: tuple[ImageClass, ...], stores: dict[str, Store]) -> "Prepared":
        """Synthetic data for a benchmark, which needs no decoding or splitting."""
        space = LabelSpace.of("single", classes)
        return cls(label_space=space, stores=stores, plain_train=lambda: stores["train"])


class StoredSplits(NamedTuple):
    """How a run that is being resumed divided its data."""

    fingerprint: str
    ids: Mapping[str, np.ndarray]
    groups: Mapping[str, np.ndarray]
    """As `Prepared.groups`. Empty if the run did not store them."""


def prepare(
    dataset: Dataset,
    preprocess: Preprocess,
    *,
    val: Dataset | float | None = None,
    pick: Literal["stratified", "first"] = "stratified",
    need_val: bool | None = False,
    val_chooses: bool = False,
    training: bool = True,
    only: Sequence[str] | None = None,
    augment: Augmentation | None = None,
    seed: int = 0,
    group_by: str | None = None,
    features: Callable[[Store], np.ndarray] | None = None,
    teacher_size: Preprocess | None = None,
    seen: Seen | None = None,
    stored: StoredSplits | None = None,
    strict: bool = False,
    cache: str | os.PathLike[str] | None = None,
    build: Callable[..., BuiltStore] = build_store,
) -> Prepared:
    """Build a store for each split, with no group of related images in two of them.

    Args:
        dataset: The indexed data.
        preprocess: The size and channels of the model's input.
        val: Other data to validate on, or the share to cut from train if the data has no val.
        pick: Whether that share is stratified or is the first images.
        need_val: Cut a validation split even if there is a test split. None cuts only `val`.
        val_chooses: Whether val will decide something that the score depends on. Without a test
            split, half of val then becomes one.
        training: If False, the data's splits are kept as they are, unlabelled ones too.
        only: The splits to prepare. By default, all.
        augment: If it crops at random, the train store holds whole, larger pictures.
        seed: Chooses the validation images.
        group_by: A column or "folder" that names more groups, or "none" to look for no groups.
        features: Gives a pretrained network's float32 features of a store, which show more groups.
        teacher_size: Another size at which all the images will be needed.
        seen: The images of the starting weights and the teacher, which are not to be scored.
        stored: The splits to use instead of making any, if the data is still the same.
        strict: Refuse unreadable files instead of leaving them out.
        cache: The cache folder, or "off".
        build: Replaces `build_store`.

    Returns:
        The stores, the files that were left out, and a fingerprint of the data.
    """
    share = 0.0
    if training:
        dataset = _trainable(_with_val(dataset, val) if isinstance(val, Dataset) else dataset)
        require_column(dataset, group_by)
        share = _val_share(dataset, None if isinstance(val, Dataset) else val, need_val)
    splits = {name: dataset.splits[name] for name in _selected_splits(dataset, only)}
    total = sum(map(len, splits.values())) + len(dataset.problems)
    skipped = Skipped(total, strict=strict, training=training)
    skipped.add(dataset.problems)
    root = cache_or_none(cache)
    store_of = functools.partial(build, cache=root, skipped=skipped)
    fits = dict.fromkeys(splits, preprocess)
    if training and augment and augment.crop_area:
        fits["train"] = _uncropped(preprocess, dataset.image_shape)
    built = {}
    for name, examples in splits.items():
        sizes = tuple(s for s in (preprocess, teacher_size) if s and s != fits[name])
        others = OtherSizes(sizes, of_all=bool(features or teacher_size))
        rows = np.arange(len(examples))
        built[name] = store_of(examples, rows, fits[name], thumbnails=training, others=others)
    skipped.add([problem for one in built.values() for problem in one.problems])
    stores = {name: one.store for name, one in built.items() if len(one.store)}
    space, fingerprint = dataset.label_space, _fingerprint(dataset, stores, skipped.problems)

    def plain(source: str, part: Store) -> Store:
        if fits[source] == preprocess:
            return part
        refitted = store_of(part.examples, part.rows, preprocess).store
        return dataclasses.replace(refitted, identify=part.identify)

    whole = Prepared(
        label_space=space,
        stores=stores,
        plain_train=lambda: stores["train"],
        skipped=skipped.problems,
        fingerprint=fingerprint,
        source=dataset.source,
        format=dataset.format,
        reading=dataset.reading,
        masks=Masks(dataset.masks) if dataset.masks else None,
    )
    if not training:
        return whole
    _require_classes(dataset, built["train"].store.labels)
    stores = {name: stores[name] for name in SPLITS if name in stores}
    described = {n: Signatures.of(s, built[n].facts, space, group_by) for n, s in stores.items()}
    at_input_size: dict[str, Store] = {}
    if stored and stored.fingerprint == fingerprint:
        parts = _restored(stores, described, stored, group_by)
    else:
        if features and group_by != NO_GROUPS:
            at_input_size = {name: plain(name, store) for name, store in stores.items()}
        values = {name: features(store) for name, store in at_input_size.items() if features}
        wanted = Wanted(share=share, pick=pick, chooses=val_chooses, seed=seed, group_by=group_by)
        parts = partition(stores, described, values, space, seen or Seen(), wanted)

    def plain_part(name: str) -> Store:
        source, rows, _ = parts[name]
        if source in at_input_size:  # Its features are held by whatever computed them.
            return at_input_size[source].take(rows)
        return plain(source, stores[source].take(rows))

    train = stores["train"].take(parts["train"].rows)
    return dataclasses.replace(
        whole,
        stores={name: train if name == "train" else plain_part(name) for name in parts},
        plain_train=lambda: plain_part("train"),
        groups={name: part.groups for name, part in parts.items()},
        signatures={name: described[p.source].take(p.rows) for name, p in parts.items()},
        cut=tuple(name for name, p in parts.items() if p.source == "train" != name),
    )


def decoded_again(store: Store, preprocess: Preprocess, cache: Path | None) -> Store:
    """The images of `store`, all of which have been read before, with another `preprocess`."""
    skipped = Skipped(len(store), strict=True, training=True)
    built = build_store(store.examples, store.rows, preprocess, cache=cache, skipped=skipped)
    skipped.add(built.problems)
    return dataclasses.replace(built.store, identify=store.identify)


def _restored(
    stores: dict[str, Store],
    described: dict[str, Signatures],
    stored: StoredSplits,
    group_by: str | None,
) -> dict[str, Part]:
    rows = restore(stores, stored.ids)
    if not (groups := stored.groups):
        found = find_groups(described, None, group_by).numbers
        groups = {name: found[source][own] for name, (source, own) in rows.items()}
    return {name: Part(*place, groups[name]) for name, place in rows.items()}


def _selected_splits(dataset: Dataset, only: Sequence[str] | None) -> Sequence[str]:
    for name in only or ():
        if name not in dataset.splits:
            raise InputError(
                f"{dataset.source} has no {name!r} split.",
                f"Choose from: {', '.join(dataset.splits)}.",
            )
    return only or list(dataset.splits)


def _with_val(dataset: Dataset, val: Dataset) -> Dataset:
    """`dataset`, validated on the held-out split of `val`, or on all of it if it has none."""
    usable = [s for s in ("val", "test", "train") if s in val.splits and is_labelled(val.splits[s])]
    if not usable:
        raise InputError(f"{val.source} has no labels.", "Give --val a folder for each class.")
    if dataset.labelled and val.task != dataset.task:
        val = _for_task(val, dataset)
    if len(val.splits) > 1:
        notes.note(f"Validating on the {usable[0]} split of {val.source}.")
    if "val" in dataset.splits:
        notes.note(f"--val takes the place of the validation split of {dataset.source}.")
    matches = val.match(dataset.classes)
    if dataset.classes and (matches < 0).all():
        raise InputError(
            f"{val.source} has none of the classes of {dataset.source}: "
            f"it has {first_few([c.name for c in val.classes])}.",
            "Name the classes alike in both.",
        )
    theirs = [
        dataset.classes[m] if m >= 0 else c for m, c in zip(matches, val.classes, strict=True)
    ]
    classes, positions = sorted_classes([*dataset.classes, *theirs])
    val = val.with_classes(classes, positions[len(dataset.classes) :])
    dataset = dataset.with_classes(classes, positions[: len(dataset.classes)])
    splits = dataset.splits | {"val": val.splits[usable[0]]}
    return dataclasses.replace(dataset, splits=splits, problems=dataset.problems + val.problems)


def _for_task(val: Dataset, dataset: Dataset) -> Dataset:
    if not val.label_space.exclusive:
        raise InputError(
            f"{dataset.source} is read for --task {dataset.task}, "
            f"but {val.source} for --task {val.task}.",
            "Give --task, so that both are read alike.",
        )
    return (
        for_task(val, dataset.classes[0])
        if dataset.task == "anomaly"
        else with_task(val, dataset.task)
    )


def _trainable(dataset: Dataset) -> Dataset:
    if "train" not in dataset.splits and len(dataset.splits) == 1:
        ((name, examples),) = dataset.splits.items()
        notes.warn(f"{dataset.source} has only a {name} split, so training uses that.")
        dataset = dataclasses.replace(dataset, splits={"train": examples})
    if "train" not in dataset.splits:
        raise InputError(
            f"{dataset.source} has no training split, only {' and '.join(dataset.splits)}.",
            "Add one, or give the path of the images to train on.",
        )
    if not is_labelled(dataset.splits["train"]):
        raise InputError(
            f"The images in {dataset.source} have no labels, so there is nothing to learn."
            + "".join(f"\n  {line}" for line in dataset.reading),
            "Label them with `onchip label`, and give its file as --fixes. Or put each class in a "
            "folder of its own, or add a table of file and label.",
        )
    _require_classes(dataset, dataset.splits["train"].labels, warn=False)
    splits = {name: examples for name, examples in dataset.splits.items() if is_labelled(examples)}
    for name in sorted(dataset.splits.keys() - splits.keys()):
        notes.note(f"The {name} images have no labels, so they are not scored.")
    return dataclasses.replace(dataset, splits=splits)


def _require_classes(dataset: Dataset, labels: np.ndarray, warn: bool = True) -> None:
    space = dataset.label_space
    if not space.exclusive and len(labels) and (labels == labels[0]).all():
        raise InputError(
            f"All training images of {dataset.source} have the same "
            f"{space.noun}, so there is nothing to learn.",
            "Add images that differ, or choose another column with --label.",
        )
    counts = space.counts(labels)
    if dataset.task == "anomaly":
        if counts[0] < LEAST_GOOD_IMAGES:
            raise InputError(
                f"{dataset.source} has {counts[0]} training images of {dataset.classes[0].name!r}.",
                "A classifier needs at least two classes, each in a folder of its own. To find "
                f"anomalies, give at least {LEAST_GOOD_IMAGES} good images, and better 20 or more.",
            )
        return
    present = [c.name for c, count in zip(dataset.classes, counts, strict=True) if count]
    if len(present) < (2 if space.exclusive else 1):
        found = f"only the class {present[0]!r}" if present else "no class"
        raise InputError(
            f"{dataset.source} has training images of {found}.",
            "A classifier needs at least two classes; put each in a folder of its own.",
        )
    if warn and len(present) < len(counts):
        absent = [c.name for c, count in zip(dataset.classes, counts, strict=True) if not count]
        notes.warn(
            f"These classes have no training images, so cannot be learnt: {first_few(absent)}."
        )


def _val_share(dataset: Dataset, asked: float | None, need_val: bool | None) -> float:
    """How much of train to hold out."""
    if asked is not None:
        require(0 <= asked < 1, "The validation share", asked, "from 0 to below 1")
    if "val" in dataset.splits:
        if asked:
            notes.note(f"{dataset.source} has a validation split, so none is cut from train.")
        return 0.0
    if asked or need_val is None or ("test" in dataset.splits and not need_val):
        return asked or 0.0
    usual = SHARE_BESIDE_TEST if "test" in dataset.splits else SHARE_ALONE
    share = min(usual, MAX_DEFAULT_VAL / len(dataset.splits["train"]))
    notes.note(f"Holding out {100 * share:.2g}% of the training images to validate on.")
    return share


def _uncropped(preprocess: Preprocess, native: tuple[int, int, int] | None) -> Preprocess:
    """The preprocessing that keeps the whole picture, in enough detail for random crops."""
    height, width = (min(math.ceil(side * CROP_MARGIN), MAX_SIDE) for side in preprocess.shape[:2])
    if native:
        height, width = min(height, native[0]), min(width, native[1])
    return dataclasses.replace(
        preprocess, height=height, width=width, fit="squash", crop_fraction=1.0
    )


def _fingerprint(dataset: Dataset, stores: dict[str, Store], skipped: Sequence[Problem]) -> str:
    digest = xxhash.xxh3_128(repr([c.id for c in dataset.classes]).encode())
    for name, store in stores.items():
        digest.update(name.encode() + store.ids().astype("<u8").tobytes())
        digest.update(
            store.labels.astype("<f4" if store.labels.dtype.kind == "f" else "<i4").tobytes()
        )
    digest.update(ascii(sorted(Path(problem.path).name for problem in skipped)).encode())
    return digest.hexdigest()
