"""Refuses to resume a run on data other than its own, and says what differs."""

from collections.abc import Iterator

import numpy as np

from onchip.config import Inputs
from onchip.core.errors import InputError
from onchip.core.progress import first_few
from onchip.data.dataset import SPLITS
from onchip.hardware.target import Target
from onchip.recipes.resolve import Flags
from onchip.runs.folder import Record, RunFolder
from onchip.training.assemble import Assembly, assemble
from onchip.training.clock import Clock


def check_finished(
    run: RunFolder, record: Record, inputs: Inputs, flags: Flags, target: Target
) -> None:
    """Other data must not be answered with a finished run's result."""
    check_same_data(run, record, assemble(inputs, flags, target, Clock(0.0), earlier=record))


def check_same_data(run: RunFolder, record: Record, parts: Assembly) -> None:
    before = record["data"]
    changes = list(_class_changes(record["classes"], [c.name for c in parts.job.card.classes]))
    if before["fingerprint"] != parts.prepared.fingerprint:
        changes += [*_count_changes(before, parts), *_new_images(run, parts)]
        changes = changes or ["labels, file names or the unreadable files have changed"]
    if changes:
        raise InputError(
            f"Cannot resume on other data: {'; '.join(changes)}.",
            f"Give the data ({before['source']}) and the --classes that the run began with, "
            "or choose a new --out.",
        )


def _class_changes(before: list[str], now: list[str]) -> Iterator[str]:
    if gone := sorted(set(before) - set(now)):
        yield f"these classes are gone: {first_few(gone)}"
    if new := sorted(set(now) - set(before)):
        yield f"these classes are new: {first_few(new)}"
    if before != now and not (gone or new):
        yield "the classes are in another order"


def _count_changes(before: Record, parts: Assembly) -> Iterator[str]:
    for split in SPLITS:
        if before[split] != (count := len(parts.job.stores.get(split, ()))):
            yield f"{split} had {before[split]:,} images and has {count:,}"


def _new_images(run: RunFolder, parts: Assembly) -> Iterator[str]:
    try:
        known = np.concatenate(list(run.splits().values()))
    except InputError:
        return  # The run was killed before it stored them.
    paths = [
        store.path(row)
        for store in parts.prepared.stores.values()
        for row in np.flatnonzero(~np.isin(store.ids(), known)).tolist()
    ]
    if paths:
        yield f"these images are new or changed: {first_few(paths)}"
