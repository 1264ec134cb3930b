"""What `eval` and `predict` share: a saved model, the images to show it, and its answers."""

import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from onchip.core.errors import InputError
from onchip.core.files import cache_root
from onchip.core.notes import note, warn
from onchip.core.progress import progress
from onchip.core.text import first_few
from onchip.data.dataset import SPLITS, Dataset, Problem, is_labelled
from onchip.data.prepare import prepare
from onchip.data.sources import open_data
from onchip.data.store import Store
from onchip.hardware.chips import describe
from onchip.hardware.target import Target
from onchip.inference.evaluate import Evaluator
from onchip.models.keras.assume import KerasHints
from onchip.models.loading import LoadedModel, load_model, network_builder
from onchip.ops.context import Compute
from onchip.runs.model import Model
from onchip.tasks import EvalResult, Outputs, task_of
from onchip.tasks.single_label import log_softmax


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inference:
    model: Model
    dataset: Dataset
    split: str
    store: Store
    answers: EvalResult
    """Its labels count in the model's classes; the store's count in the data's."""
    unknown: list[str]
    """Classes of these images that the model does not have."""
    trained_on: int
    skipped: list[Problem]
    device: dict[str, Any]
    logits: list[np.ndarray] | None

    @property
    def readable(self) -> np.ndarray:
        return np.flatnonzero(self.answers.valid)

    def predictions(self) -> list[dict[str, Any]]:
        """An entry for each readable image, as `predict` returns them."""
        task, entries = task_of(self.model.card), []
        for row in self.readable:
            entry = {"path": self.store.path(row), **task.prediction(self.answers, row)}
            if entry["truth"] is None and (label := self.store.labels[row]) >= 0:
                entry["truth"] = self.dataset.classes[label].name  # A class that the model lacks.
            entries.append(entry)
        return entries

    def common(self) -> dict[str, Any]:
        return {
            "split": self.split,
            "trained_on": self.trained_on,
            "unknown_classes": self.unknown,
            "skipped": [dataclasses.asdict(problem) for problem in self.skipped],
            "device": self.device,
        }


def infer(
    run: Any,
    images: Any,
    target: Target,
    *,
    module: Any,
    classes: Any,
    strict: bool,
    cache: str | os.PathLike[str] | None,
    split: str | None,
    scoring: bool,
    limit: int | None = None,
    hints: KerasHints,
    keep_logits: bool = False,
) -> Inference:
    # A fault in RUN is found before the data is fetched, unless the model needs the data's classes.
    data = functools.cache(lambda: open_data(images, classes=classes, cache=cache_root(cache)))
    hints = dataclasses.replace(
        hints, data=data, data_classes=classes, purpose="score" if scoring else "run"
    )
    saved = load_model(run, hints)
    card = saved.model.card
    if not card.classes:
        raise InputError(
            f"{run} is a backbone, which has features but no classes.",
            f"Give it some first: onchip train DATA --model {run}",
        )
    dataset = data()
    found = _split_to_read(dataset, split, scoring)
    prepared = prepare(
        dataset,
        card.preprocess,
        training=False,
        only=[found],
        strict=strict,
        cache=cache,
    )
    if found not in prepared.stores:
        raise _nothing_readable(prepared.skipped)
    split, store = _select(saved, prepared.stores[found], found, split, scoring)
    store = store.take(np.arange(len(store))[:limit])
    positions = dataset.match(card.classes)
    unknown = _unknown_classes(dataset, store, positions, saved.model, scoring)
    logits: list[np.ndarray] | None = [] if keep_logits else None
    answers, device = evaluate_model(saved.model, module, store, positions, target, logits)
    if not answers.valid.any():
        raise _nothing_readable(prepared.skipped)
    trained_on = int(np.isin(store.ids(), saved.run.splits()["train"]).sum()) if saved.run else 0
    if trained_on and scoring:
        warn(f"The model was trained on {trained_on:,} of these {len(store):,} images.")
    return Inference(
        model=saved.model,
        dataset=dataset,
        split=split,
        store=store,
        answers=answers,
        unknown=unknown,
        trained_on=trained_on,
        skipped=list(dict.fromkeys(prepared.skipped)),  # Padding reads the last file again.
        device=device,
        logits=logits,
    )


def _nothing_readable(skipped: list[Problem]) -> InputError:
    names = first_few([problem.path for problem in skipped])
    return InputError(f"None of the images could be read: {names}.", "Give image files that open.")


def _split_to_read(dataset: Dataset, split: str | None, scoring: bool) -> str:
    usable = [s for s in SPLITS if s in dataset.splits]
    if scoring:
        usable = [s for s in usable if is_labelled(dataset.splits[s])]
    if not usable:
        raise InputError(
            f"The images in {dataset.source} have no labels to score against.",
            "Put each class in a folder of its own, or use `onchip predict`.",
        )
    if split is None or split in usable:
        return split or usable[-1]
    if split == "val" and "train" in usable:
        return "train"  # The run may have cut its validation images from it.
    raise InputError(
        f"{dataset.source} has no {'labelled ' * scoring}split {split!r}.",
        f"Choose from: {', '.join(usable)}.",
    )


def _select(
    saved: LoadedModel, store: Store, found: str, split: str | None, scoring: bool
) -> tuple[str, Store]:
    """Tell the run's own train and val apart, where the data holds them as one."""
    if found != "train" or (split is None and not scoring):
        return found, store
    stored, ids = saved.run.splits() if saved.run else {}, store.ids()
    trained, held = (np.isin(ids, stored.get(name, [])) for name in ("train", "val"))
    if split == "train":
        return "train", store.take(np.flatnonzero(trained | ~held)) if trained.any() else store
    if split == "val" and not held.any():
        raise InputError(
            "This data has no val split, and none of its images were in the run's.",
            "Leave out --split.",
        )
    if split == "val":
        return "val", store.take(np.flatnonzero(held))
    if trained.any() and not trained.all():
        note(f"Leaving out the {trained.sum():,} images it trained on; --split train has those.")
        return "val", store.take(np.flatnonzero(~trained))
    return "train" if trained.any() else "all", store


def _unknown_classes(
    dataset: Dataset, store: Store, positions: np.ndarray, model: Model, scoring: bool
) -> list[str]:
    present = np.unique(store.labels[store.labels >= 0])
    unknown = [dataset.classes[label].name for label in present if positions[label] < 0]
    if scoring and len(unknown) == len(present):
        raise InputError(
            f"The model knows none of these classes: {first_few(unknown)}.",
            f"Name the folders after its own: {first_few([c.id for c in model.card.classes])}.",
        )
    if unknown:
        warn(
            f"The model does not know these classes, so they are not scored: {first_few(unknown)}."
        )
    return unknown


def evaluate_model(
    model: Model,
    module: Any,
    store: Store,
    positions: np.ndarray,
    target: Target,
    logits: list[np.ndarray] | None = None,
) -> tuple[EvalResult, dict[str, Any]]:
    """The answers, and the devices that held them. Each batch's outputs are added to `logits`."""
    card = model.card
    network = network_builder(card, module)(Compute.on(target))
    network.check_fit(model.params, model.state)
    evaluator = Evaluator(network, card.preprocess, target, store)
    weights = jax.device_put((model.params, model.state), target.replicated)
    to_model_label = np.append(positions, -1)  # The label -1, of an image without one, stays.

    def batches() -> Iterator[Outputs]:
        with progress("Running the model", len(store)) as advance:
            for batch in evaluator.run(weights, store):
                advance(len(batch.rows))
                if logits is not None:
                    logits.append(batch.values)
                yield dataclasses.replace(batch, labels=to_model_label[batch.labels])

    answers = task_of(card).evaluate(batches())
    if not np.isfinite(answers.confidence).all():
        raise InputError("The model's outputs are not finite.", "Try --precision float32.")
    first = min(evaluator.devices_used, key=lambda device: device.id)
    return answers, {
        "platform": first.platform,
        "name": describe(first),
        "count": len(evaluator.devices_used),
        "precision": target.precision,
    }


def compare_devices(found: Inference, module: Any, other: Target) -> dict[str, Any]:
    card, rows = found.model.card, found.readable
    logits: list[np.ndarray] = []
    positions = found.dataset.match(card.classes)
    theirs, device = evaluate_model(found.model, module, found.store, positions, other, logits)
    if device == found.device:
        note("--against names the device that was used anyway, so it is compared with itself.")
    here, there = (
        np.exp(log_softmax(np.concatenate(batches or [])[rows] / card.temperature))
        for batches in (found.logits, logits)
    )
    ours = found.answers
    differing = rows[ours.predicted[rows] != theirs.predicted[rows]]
    return {
        "device": device,
        "accuracy": theirs.metrics["accuracy"],
        "count": len(rows),
        "same": len(rows) - len(differing),
        "largest_difference": float(np.abs(here - there).max()),
        "differing": [
            {
                "path": found.store.path(row),
                "label": card.classes[ours.predicted[row]].name,
                "confidence": float(ours.confidence[row]),
                "other_label": card.classes[theirs.predicted[row]].name,
                "other_confidence": float(theirs.confidence[row]),
            }
            for row in differing
        ],
    }
