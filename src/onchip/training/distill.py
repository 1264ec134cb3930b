"""The images that a distillation trains on: labelled and unlabelled, less any that are held out."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from onchip.config import TrainConfig
from onchip.core.files import cache_or_none, cache_root
from onchip.core.text import first_few
from onchip.data.examples import Examples
from onchip.data.prepare import Prepared
from onchip.data.scan import OtherSizes
from onchip.data.seen import Seen
from onchip.data.signatures import Signatures, with_thumbnails
from onchip.data.skipped import Skipped
from onchip.data.sources import open_unlabelled
from onchip.data.store import BuiltStore, Store, build_store
from onchip.models.loading import (
    LoadedModel,
    load_model,
    network_builder,
    refuse_patch_memory,
    with_classes,
)
from onchip.runs.model import Model
from onchip.runs.record import RunRecord
from onchip.runtime import notes
from onchip.runtime.errors import InputError
from onchip.runtime.label_space import LabelSpace
from onchip.runtime.preprocess import Preprocess


@dataclasses.dataclass(frozen=True, kw_only=True)
class Distillation:
    """A teacher, and the student's training images: the labelled ones, then the unlabelled.

    In `train` and `plain_train` an image's label is its row, by which the objective finds the
    teacher's answer.
    """

    teacher: Model
    """With the data's classes."""
    train: Store
    plain_train: Store
    teacher_stores: dict[str, Store]
    """`train` and the split that the result is over, at the teacher's input size."""
    unlabelled: Signatures
    record: dict[str, Any]
    """The start of `teacher` in the run's record."""


def load_teacher(config: TrainConfig, earlier: RunRecord | None) -> LoadedModel | None:
    """The model that --teacher names in `config`, as the `earlier` stretch had it, or None."""
    if config.teacher is None:
        return None
    before = earlier["teacher"] if earlier else None
    teacher = load_model(config.teacher, revision=before.get("revision") if before else None)
    refuse_patch_memory(teacher, config.teacher)
    if not teacher.model.card.classes:
        raise InputError(
            f"The teacher {config.teacher} has features but no classes.",
            f"Train it first with `onchip train DATA --model {config.teacher}`, and give that run.",
        )
    # This refuses a Flax module, which only its owner can build.
    network_builder(teacher.model.card, None)
    return teacher


def with_teachers_task(config: TrainConfig, teacher: LoadedModel) -> TrainConfig:
    """`config` with the task of the `teacher`."""
    task = teacher.model.card.task
    if config.task not in (None, task):
        raise InputError(
            f"The teacher was trained for --task {task}, not {config.task}.", "Leave out --task."
        )
    return dataclasses.replace(config, task=task)


def build_distillation(
    teacher: LoadedModel,
    data: Prepared,
    preprocess: Preprocess,
    crops: bool,
    config: TrainConfig,
    trained: np.ndarray | None = None,
    rest: Examples | None = None,
) -> Distillation:
    """Add the unlabelled images, less those related to any that either model holds out.

    Args:
        teacher: The teacher as it was stored.
        data: The labelled images, decoded for the student.
        preprocess: The student's.
        crops: Whether `data` holds whole training images, for random crops.
        config: The user's settings.
        trained: For a resumed run, the ids of the images that it began to train on.
        rest: The data's own images that are still unlabelled.

    Returns:
        The distillation.
    """
    model = reading_like(_for_classes(teacher.model, data, config), preprocess)
    cache = cache_or_none(config.cache)
    unlabelled = None
    if config.unlabelled is not None:
        root = cache_root(config.cache)
        unlabelled = open_unlabelled(config.unlabelled, encoding=config.encoding, cache=root)
    extra = list(unlabelled.splits.values()) if unlabelled else []
    if rest is not None:
        extra.append(dataclasses.replace(rest, labels=LabelSpace.of("single").missing(len(rest))))
    total = sum(map(len, (*extra, *data.stores.values())))
    skipped = Skipped(total, strict=config.strict, training=True)
    skipped.add(unlabelled.problems if unlabelled else [])

    labelled = data.stores["train"]
    height, width, _ = labelled.shape
    whole = dataclasses.replace(
        preprocess, height=height, width=width, fit="squash", crop_fraction=1.0
    )

    def build(examples: Any, rows: np.ndarray, size: Preprocess, first: bool) -> BuiltStore:
        """The `first` size fills the caches from which the later ones are read."""
        others = OtherSizes(((preprocess, whole) if crops else (preprocess,)) if first else (size,))
        built = build_store(
            examples, rows, size, cache=cache, skipped=skipped, thumbnails=first, others=others
        )
        skipped.add(built.problems)
        return built

    def decode(store: Store, size: Preprocess = model.card.preprocess) -> Store:
        built = build(store.examples, store.rows, size, first=False)
        return dataclasses.replace(built.store, identify=store.identify)

    parts = [build(e, np.arange(len(e)), model.card.preprocess, first=True) for e in extra]
    more, signatures, left_out = _usable(parts, data, teacher, preprocess, config, trained)
    plain_more = [decode(part, preprocess) for part in more]
    train = _concatenate([labelled, *([decode(p, whole) for p in more] if crops else plain_more)])
    result_split = "test" if "test" in data.stores else "val"
    teacher_stores = {
        "train": _concatenate([decode(labelled), *more]),
        result_split: decode(data.stores[result_split]),
    }
    data.skipped.extend(skipped.problems)
    if left_out:
        notes.note(f"Not training on {left_out:,} images that are held out, or related to such.")
    if extra:
        notes.say(f"Unlabelled: {len(signatures):,} images that are not among the labelled ones.")
    return Distillation(
        teacher=model,
        train=train,
        plain_train=_concatenate([data.plain_train(), *plain_more]),
        teacher_stores=teacher_stores,
        unlabelled=signatures,
        record={
            "run": config.arguments["teacher"],
            "fingerprint": _fingerprint(model, train),
            "unlabelled": len(signatures),
            "left_out": left_out,
        },
    )


def reading_like(teacher: Model, student: Preprocess) -> Model:
    """`teacher`, reading bands and deep pixels as the `student` does if it never met any."""
    own = teacher.card.preprocess
    bands, ends = own.bands or student.bands, own.value_range or student.value_range
    if (bands, ends) == (own.bands, own.value_range):
        return teacher
    own = dataclasses.replace(own, decoding=student.decoding, bands=bands, value_range=ends)
    return dataclasses.replace(teacher, card=dataclasses.replace(teacher.card, preprocess=own))


def _for_classes(model: Model, data: Prepared, config: TrainConfig) -> Model:
    card, known = model.card, [label.id for label in model.card.classes]
    if not card.label_space.has_classes or known == [label.id for label in data.classes]:
        return model
    if new := [label.name for label in data.classes if label.id not in known]:
        raise InputError(
            f"The teacher {config.teacher} does not know these classes: {first_few(new)}.",
            "Train a teacher on this data first.",
        )
    notes.note(
        f"The data has {len(data.classes):,} of the teacher's {len(known):,} classes. "
        "The student learns only those."
    )
    model = dataclasses.replace(model, card=dataclasses.replace(card, thresholds=None))
    model = with_classes(model, data.classes)
    return dataclasses.replace(
        model, card=dataclasses.replace(model.card, temperature=card.temperature)
    )


def _usable(
    parts: Sequence[BuiltStore],
    data: Prepared,
    teacher: LoadedModel,
    preprocess: Preprocess,
    config: TrainConfig,
    trained: np.ndarray | None,
) -> tuple[list[Store], Signatures, int]:
    """The unlabelled images to train on, their signatures, and how many others are held out."""
    space = LabelSpace.of("single")
    images = Signatures.join(
        [
            Signatures.of(p.store, with_thumbnails(p.store, p.facts, preprocess), space)
            for p in parts
        ]
    )
    new = ~np.isin(images.ids, data.stores["train"].ids())  # A labelled one adds nothing.
    if trained is not None:
        kept = new & np.isin(images.ids, trained)
    else:
        stored = teacher.run.splits() if teacher.run else {}
        held = [own for name, own in data.signatures.items() if name != "train"]
        held += [Signatures.of_ids(ids) for name, ids in stored.items() if name != "train"]
        groups, forbidden, _ = Seen(Signatures.join(held)).relate(
            {"unlabelled": images, "labelled": data.signatures["train"]}, None, config.group_by
        )
        kept = new & ~np.isin(groups.numbers["unlabelled"], forbidden)
    masks = np.split(kept, np.cumsum([len(part.store) for part in parts]))
    stores = [
        p.store.take(np.flatnonzero(m)) for p, m in zip(parts, masks, strict=False) if m.any()
    ]
    return stores, images.take(kept), int((new & ~kept).sum())


def _concatenate(stores: Sequence[Store]) -> Store:
    """One store of all their images, labelled by row. `path` works for the first store's only."""
    starts = np.cumsum([0, *map(len, stores)])

    def load(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pixels = np.empty((len(rows), *stores[0].shape), np.uint8)
        aspects, owners = (
            np.empty(len(rows), np.float32),
            np.searchsorted(starts, rows, "right") - 1,
        )
        for owner in np.unique(owners):
            store, chosen = stores[owner], owners == owner
            pixels[chosen], aspects[chosen] = store.load(store.rows[rows[chosen] - starts[owner]])
        return pixels, aspects

    kinds, rows = {store.kind for store in stores}, np.arange(starts[-1], dtype=np.int32)
    return Store(
        kind="stream" if "stream" in kinds else "cache" if "cache" in kinds else "memory",
        shape=stores[0].shape,
        examples=stores[0].examples,
        rows=rows,
        labels=rows,
        load=load,
        identify=lambda rows: np.concatenate([store.ids() for store in stores])[rows],
    )


def _fingerprint(teacher: Model, train: Store) -> str:
    digest = xxhash.xxh3_128(train.ids().astype("<u8").tobytes())
    for _, weight in sorted(teacher.params.items()):
        digest.update(np.ascontiguousarray(weight).data)
    return digest.hexdigest()
