"""Chooses the images of DATA that `eval` and `predict` run a model on, and runs it on them."""

import collections
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onchip.core.files import cache_or_none, cache_root
from onchip.core.progress import progress
from onchip.core.text import first_few
from onchip.data import anomalies
from onchip.data.dataset import SPLITS, Dataset, Problem, is_labelled
from onchip.data.decoding import parse_bands
from onchip.data.examples import Files
from onchip.data.fixes import apply_stored_fixes
from onchip.data.remembered import Remembered
from onchip.data.seen import Seen
from onchip.data.signatures import NO_GROUPS, Signatures, require_column, with_thumbnails
from onchip.data.skipped import Skipped
from onchip.data.sources import open_data
from onchip.data.store import BuiltStore, Rows, Store, build_store, streamed_store
from onchip.inference.images import as_dataset
from onchip.inference.source import ModelSource
from onchip.runs.model import Model, ModelCard
from onchip.runs.out_of_fold import OutOfFold
from onchip.runtime.errors import InputError
from onchip.runtime.forward import Forward, ModelOutputs
from onchip.runtime.label_space import LabelSpace
from onchip.runtime.labels import has_label
from onchip.runtime.notes import note, warn
from onchip.runtime.prediction import Prediction
from onchip.runtime.predictor import Predictor, require_classes
from onchip.runtime.preprocess import Preprocess
from onchip.runtime.threads import prefetch


class Batch(NamedTuple):
    """Some of the selected images, all readable, and a model's outputs for them."""

    rows: np.ndarray
    pixels: Any
    """As the model saw them. None in a batch that is kept."""
    labels: np.ndarray
    """In the model's classes."""
    trained: np.ndarray
    """Which of them the model has seen, as `Selection.seen_ids` says."""
    outputs: ModelOutputs


@dataclasses.dataclass(frozen=True, kw_only=True)
class Selection:
    model: Model
    dataset: Dataset
    split: str
    store: Store
    """Its labels are in the data's classes."""
    positions: np.ndarray
    """Each of the data's classes among the model's, or -1."""
    unknown_classes: list[str]
    """Classes of these images that the model does not have."""
    seen_ids: np.ndarray
    """Sorted: of the images that the model was trained or chosen on, and of their copies and
    groups among these. Empty if the model came without its run."""
    out_of_fold: OutOfFold | None
    """Answers that `eval` scores in place of the model's own for its training images."""
    skipped: list[Problem]
    """Grows while the images are read."""

    def run(self, forward: Forward, limit: int | None = None) -> Iterator[Batch]:
        """Yield outputs for the first `limit` readable images, holding only a few batches."""
        wanted = min(limit or len(self.store), len(self.store))
        size = forward.batch_size_for(wanted)
        # One batch stays under way on the devices while the caller handles the previous one.
        running: collections.deque[tuple[np.ndarray, np.ndarray, Any]]
        running = collections.deque()
        with progress("Running the model", wanted) as advance:
            for rows, pixels in self._readable(wanted, size):
                running.append((rows, pixels, forward.start(pixels, size)))
                if len(running) > 1:
                    yield self._finish(forward, *running.popleft())
                advance(len(rows))
            if not running:
                raise _nothing_readable(self.skipped)
            yield self._finish(forward, *running.popleft())

    def predictions(self, predictor: Predictor, batch: Batch, top: int) -> list[Prediction]:
        """An entry for each image of `batch`, as `predict` returns them."""
        entries = predictor.answers(batch.outputs, top, batch.labels)
        for entry, row in zip(entries, batch.rows, strict=True):
            entry["path"], label = self.store.path(row), self.store.labels[row]
            if entry["truth"] is None and self.dataset.label_space.exclusive and label >= 0:
                entry["truth"] = self.dataset.classes[label].name  # A class that the model lacks.
        return entries

    def summary(self) -> dict[str, Any]:
        """The keys about the images that the results of `eval` and `predict` share."""
        return {
            "task": self.model.card.task,
            "split": self.split,
            "unknown_classes": self.unknown_classes,
            "skipped": [dataclasses.asdict(problem) for problem in self.skipped],
        }

    def _readable(self, wanted: int, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Rows and their pixels. Unreadable files are made up for, and no more files are read."""

        def read(rows: np.ndarray) -> tuple[np.ndarray, Rows]:
            return rows, self.store.read(rows)

        start = 0
        while wanted and start < len(self.store):
            end = min(start + wanted, len(self.store))
            parts = (np.arange(first, min(first + size, end)) for first in range(start, end, size))
            with prefetch(read, parts) as futures:
                for future in futures:
                    rows, (pixels, _, _, valid) = future.result()
                    wanted -= int(valid.sum())
                    if valid.any():
                        yield (rows, pixels) if valid.all() else (rows[valid], pixels[valid])
            start = end

    def _finish(
        self, forward: Forward, rows: np.ndarray, pixels: np.ndarray, started: Any
    ) -> Batch:
        images, trained = self.store.take(rows), np.zeros(len(rows), bool)
        if len(self.seen_ids):
            ids = images.ids()
            trained = self.seen_ids.take(self.seen_ids.searchsorted(ids), mode="clip") == ids
        labels = self.model.card.label_space.relabel(images.labels, self.positions)
        return Batch(rows, pixels, labels, trained, forward.fetch(started, len(rows)))


def select_images(
    source: ModelSource,
    data: Any,
    *,
    scoring: bool,
    split: str | None,
    classes: Any,
    label: str | None,
    strict: bool,
    cache: str | os.PathLike[str] | None,
    encoding: str | None = None,
    bands: str | Sequence[int] | None = None,
    group_by: str | None = None,
    limit: int | None = None,
) -> Selection:
    """Load a model, and index the images to run it on.

    Args:
        source: RUN, as the user gave it.
        data: DATA, or a list of images.
        scoring: Whether labels are required, and the images that the model has seen left out.
            If not, files are decoded as they are needed, since each is needed only once.
        split: The split that the user asked for.
        classes: Names for the data's numbered classes. By default the run's.
        label: The column of labels. By default the run's, if the data has it.
        strict: Refuse unreadable files.
        cache: The cache folder, or "off".
        encoding: Of the data's text files. By default the run's.
        bands: As for `train`, like `group_by`. By default the run's.
        limit: How many of the images will be run, if not all.

    Returns:
        The model and the images.
    """

    @functools.cache
    def dataset_for(task: Any, trained_label: str | None, trained_encoding: str | None) -> Dataset:
        if in_memory := as_dataset(data):
            return _without_labels(in_memory, task)
        return open_data(
            data,
            classes=classes,
            task=task,
            label=label or trained_label,
            label_required=bool(label),
            labels_optional=not (scoring or label or split or classes is not None),
            encoding=encoding or trained_encoding,
            cache=cache_root(cache),
        )

    # A fault in RUN is found before the data is fetched, unless a Keras file needs its classes.
    model, run = source.load(
        lambda: dataset_for("single", None, None),
        data_classes=classes,
        purpose="score" if scoring else "run",
    )
    card = with_bands(model, bands).card
    require_classes(card.label_space, source.run)
    if scoring and source.export and not run:
        note(
            f"{source.run} is not in its run's folder, so the images that it was trained on are "
            "not known, and none are left out."
        )
    remembered = Remembered.of(run, card.classes)
    dataset = remembered.name_classes(dataset_for(card.task, remembered.label, remembered.encoding))
    if remembered.fixes:
        dataset = apply_stored_fixes(dataset, remembered.fixes, drop=scoring)
    if card.task == "anomaly":
        dataset = anomalies.for_task(dataset, card.classes[0])
    require_column(dataset, group_by)
    stored = run.splits() if run else {}
    # An export is scored on its own answers, which quantising may have changed.
    held_out = scoring and split != "train"
    out_of_fold = OutOfFold.of_run(run) if held_out and not source.export else None
    if out_of_fold:
        stored["val"] = out_of_fold.ids
    found = _split_to_read(dataset, split, scoring, split in stored)
    examples = dataset.splits[found]
    skipped = Skipped(len(examples) + len(dataset.problems), strict=strict, training=False)
    skipped.add(dataset.problems)
    if isinstance(examples, Files) and not scoring:
        built = BuiltStore(streamed_store(examples, card.preprocess, skipped))
    else:
        root, rows = cache_or_none(cache), np.arange(len(examples))
        built = build_store(
            examples, rows, card.preprocess, cache=root, skipped=skipped, thumbnails=bool(stored)
        )
        skipped.add(built.problems)
    name, rows = _rows_of_split(built.store, found, split, stored)
    store, seen = built.store.take(rows), Seen.of_run(run) if run else Seen()
    seen_ids, group_by = seen.ids, group_by or remembered.group_by
    if stored and group_by != NO_GROUPS and has_label(store.labels[:limit]).any():
        facts = None if built.facts is None else built.facts[rows]
        first = BuiltStore(store.take(np.arange(len(store))[:limit]), facts)
        scored = stored.get("test", stored.get("val", ()))
        related = _related(first, dataset.label_space, card.preprocess, seen, scored, group_by)
        seen_ids = np.concatenate([seen_ids, related])
    if out_of_fold and (own := np.isin(store.ids(), out_of_fold.ids)).any():
        note(f"{own.sum():,} of these are training images, whose cross-validated answers count.")
        name, seen_ids = "val", np.setdiff1d(seen_ids, out_of_fold.ids)
    if held_out:
        name, store = _without_seen(store, name, split, seen_ids, stored)
    positions = dataset.match(card.classes)
    return Selection(
        model=dataclasses.replace(model, card=card),
        dataset=dataset,
        split=name,
        store=store,
        positions=positions,
        unknown_classes=_unknown_classes(dataset, store, positions, card, scoring),
        seen_ids=np.unique(seen_ids),
        out_of_fold=out_of_fold,
        skipped=skipped.problems,
    )


def with_bands(model: Model, bands: str | Sequence[int] | None) -> Model:
    """`model`, reading these `bands` if any are given."""
    if bands is None:
        return model
    preprocess = dataclasses.replace(model.card.preprocess, bands=parse_bands(bands))
    return dataclasses.replace(model, card=dataclasses.replace(model.card, preprocess=preprocess))


def _without_labels(dataset: Dataset, task: Any) -> Dataset:
    splits: Any = {
        name: dataclasses.replace(examples, labels=LabelSpace.of(task).missing(len(examples)))
        for name, examples in dataset.splits.items()
    }
    return dataclasses.replace(dataset, task=task, classes=(), splits=splits)


def _nothing_readable(skipped: list[Problem]) -> InputError:
    names = first_few([problem.path for problem in skipped])
    return InputError(f"None of the images could be read: {names}.", "Give image files that open.")


def _split_to_read(dataset: Dataset, split: str | None, scoring: bool, in_run: bool) -> str:
    usable = [s for s in SPLITS if s in dataset.splits]
    if scoring:
        usable = [s for s in usable if is_labelled(dataset.splits[s])]
    if not usable:
        raise InputError(
            f"The images in {dataset.source} have no labels to score against.",
            "Add a folder for each class or a table of labels, or use `onchip predict`.",
        )
    if split is None or split in usable:
        return split or usable[-1]
    if in_run and (before := [s for s in SPLITS[: SPLITS.index(split)] if s in usable]):
        return before[-1]  # The run may have cut that split from this one.
    raise InputError(
        f"{dataset.source} has no {'labelled ' * scoring}split {split!r}.",
        f"Choose from: {', '.join(usable)}.",
    )


def _rows_of_split(
    store: Store, found: str, split: str | None, stored: Mapping[str, np.ndarray]
) -> tuple[str, np.ndarray]:
    """Tell the run's own splits apart, where the data holds several of them as one."""
    rows = np.arange(len(store))
    if split == found == "train" and stored:
        held = [ids for name, ids in stored.items() if name != "train"]
        trained = np.isin(ids := store.ids(), stored["train"])
        return split, rows[
            trained | ~np.isin(ids, np.concatenate([ids[:0], *held]))
        ] if trained.any() else rows
    if split in (None, found):
        return found, rows
    if not (own := np.isin(store.ids(), stored.get(str(split), []))).any():
        raise InputError(
            f"This data has no {split} split, and none of its images were in the run's.",
            "Leave out --split.",
        )
    return str(split), rows[own]


def _related(
    images: BuiltStore,
    space: LabelSpace,
    preprocess: Preprocess,
    seen: Seen,
    scored: Any,
    group_by: str | None,
) -> np.ndarray:
    """The ids of the `images` that share a group with one that the model has seen.

    The run has already compared those that it `scored`, and with more to go by.
    """
    store, ids = images.store, images.store.ids()
    if not (new := ~np.isin(ids, seen.ids) & ~np.isin(ids, scored)).any():
        return ids[new]
    described = Signatures.of(
        store, with_thumbnails(store, images.facts, preprocess), space, group_by
    )
    groups, _, used = seen.relate({"new": described.take(new)}, None, group_by)
    return ids[new][np.isin(groups.numbers["new"], used)]


def _without_seen(
    store: Store,
    name: str,
    split: str | None,
    seen_ids: np.ndarray,
    stored: Mapping[str, np.ndarray],
) -> tuple[str, Store]:
    """The images to score, and the name of their split. If all were seen, all are kept."""
    seen = np.isin(store.ids(), seen_ids)
    if seen.all():
        return name, store
    if not seen.any():
        return "all" if name == "train" else name, store
    note(
        f"Leaving out the {seen.sum():,} images that the model was trained or chosen on, or that "
        "are copies of those or in one group with them."
    )
    store = store.take(np.flatnonzero(~seen))
    cut_test = split is None and np.isin(store.ids(), stored.get("test", [])).any()
    return "test" if cut_test else "val" if name == "train" else name, store


def _unknown_classes(
    dataset: Dataset, store: Store, positions: np.ndarray, card: ModelCard, scoring: bool
) -> list[str]:
    if not dataset.classes:
        return []
    present = np.flatnonzero(dataset.label_space.counts(store.labels))
    unknown = [dataset.classes[label].name for label in present if positions[label] < 0]
    if scoring and unknown and len(unknown) == len(present):
        raise InputError(
            f"The model knows none of these classes: {first_few(unknown)}.",
            f"Name them after its own: {first_few([c.id for c in card.classes])}.",
        )
    if unknown:
        warn(
            f"The model does not know these classes, so they are not scored: {first_few(unknown)}."
        )
    return unknown
