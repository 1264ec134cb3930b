"""The part of `train` that needs JAX: start or resume a run, and see it to its end."""

import dataclasses
import datetime
import platform
from typing import Any

import flax
import jax
import numpy as np
import optax

import onchip
from onchip.benchmarking.prices import Rental
from onchip.config import Inputs, recipe_file
from onchip.core import notes
from onchip.distributed.group import ProcessGroup
from onchip.hardware.chips import describe
from onchip.hardware.target import Target
from onchip.models.loading import FLAX
from onchip.recipes.resolve import Flags
from onchip.reporting.progress import progress
from onchip.runs.folder import Checkpoint, Record
from onchip.runs.writer import RunWriter
from onchip.training.agreement import SharedSignals
from onchip.training.assemble import Assembly, assemble
from onchip.training.clock import Clock
from onchip.training.fit import Variables
from onchip.training.parent import IMPORTED, hand_back, reopened
from onchip.training.resume import check_same_data
from onchip.training.run import Run
from onchip.training.teamwork import check_same_job, shared_start
from onchip.training.watchers import Watchers

SPLITS = ("train", "val", "test")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conditions:
    """What may differ from one stretch of a run to the next."""

    team: ProcessGroup
    clock: Clock
    signals: SharedSignals
    remarks: list[str]
    accumulate: int
    checkpoint_every: float
    rental: Rental
    profile: bool


def run_stretch(
    inputs: Inputs,
    flags: Flags,
    target: Target,
    writer: RunWriter,
    earlier: Record | None,
    given: Conditions,
) -> Record:
    team, clock = given.team, given.clock
    price = given.rental.here(hosts=team.count)
    parts = assemble(inputs, flags, target, clock, accumulate=given.accumulate, earlier=earlier)
    job = parts.job
    record = earlier or _first_record(parts, flags)
    settings = job.recipe, job.card, job.max_steps, job.accumulate, target.precision
    check_same_job(team, {"data": parts.prepared.fingerprint, "settings": settings})
    if earlier and team.leads:
        check_same_data(writer, earlier, parts)
    start = shared_start(
        team, _start(parts, writer, bool(earlier), inputs, flags) if team.leads else None
    )
    _announce(parts, writer)
    trained_on = _image_ids(parts)
    watchers = Watchers(job, writer, record, clock, profile=given.profile) if team.leads else None
    with given.signals.held(), progress() as listener:
        given.signals.defer()
        run = Run(
            job,
            start,
            writer,
            record,
            team=team,
            clock=clock,
            signals=given.signals,
            listeners=[listener, watchers.listen] if watchers else [],
            checkpoint_every=given.checkpoint_every,
            remarks=given.remarks,
            skipped=parts.prepared.skipped,
            price=dataclasses.asdict(price) if price else None,
        )
        writer.write_splits(trained_on)
        outcome = watchers.complete(run) if watchers else run.complete()
    if job.card.architecture == FLAX:
        from onchip.models.custom import write_back

        write_back(inputs.model, outcome.model.params, outcome.model.state)
    hand_back(inputs.model, outcome.model, parts.parent)
    return record


def _start(
    parts: Assembly, writer: RunWriter, resuming: bool, inputs: Inputs, flags: Flags
) -> Variables | Checkpoint:
    if resuming and (checkpoint := writer.newest_checkpoint()):
        notes.say(f"Resuming {writer.location} from step {checkpoint.step:,}.")
        return checkpoint
    if resuming and parts.start and parts.parent and parts.parent.imported:
        again = reopened(inputs, flags, parts.dataset, parts.job.card, parts.job.recipe.seed)
        parts = dataclasses.replace(parts, start=again)
    if parts.start:
        parts.job.network.check_fit(parts.start.params, parts.start.state)
        return parts.start.params, parts.start.state
    return parts.job.first_weights()


def _first_record(parts: Assembly, flags: Flags) -> Record:
    job, parent = parts.job, parts.parent
    libraries = {library.__name__: library.__version__ for library in (onchip, jax, flax, optax)}
    return {
        "status": "running",
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "recipe": parts.recipe_name,
        "result": None,
        "steps": 0,
        "timing": None,
        "receipt": None,
        "data": _data_record(parts),
        "classes": [label.name for label in job.card.classes],
        "model": {
            "architecture": job.card.architecture,
            "input": list(job.card.preprocess.shape),
            "parameters": sum(shape.size for shape in job.network.shapes[0].values()),
        },
        IMPORTED: dataclasses.asdict(parent.model.card) if parent and parent.imported else None,
        "notes": [],
        "arguments": dataclasses.asdict(flags),
        "recipe_file": recipe_file(parts.recipe_name),
        "settings": dataclasses.asdict(job.recipe),
        "versions": libraries | {"python": platform.python_version()},
    }


def _data_record(parts: Assembly) -> dict[str, Any]:
    return {
        "source": parts.dataset.source,
        "format": parts.dataset.format,
        **{split: len(parts.job.stores.get(split, ())) for split in SPLITS},
        "skipped": [],
        "fingerprint": parts.prepared.fingerprint,
    }


def _image_ids(parts: Assembly) -> dict[str, np.ndarray]:
    """Which image is in which split. `train` also has what the starting weights trained on."""
    ids = {split: parts.prepared.stores[split].ids() for split in parts.job.stores}
    if parts.start and parts.parent and parts.parent.run:
        inherited = parts.parent.run.splits()["train"]
        split = parts.job.result_split
        if seen := int(np.isin(ids[split], inherited).sum()):
            notes.warn(
                f"{parts.parent.run.path} was trained on {seen:,} of the {len(ids[split]):,} "
                f"{split} images, so the result will look better than it is."
            )
        ids["train"] = np.union1d(ids["train"], inherited)
    return ids


def _announce(parts: Assembly, writer: RunWriter) -> None:
    job, target = parts.job, parts.job.target
    counts = ", ".join(f"{len(job.stores[s]):,} {s}" for s in SPLITS if s in job.stores)
    notes.say(f"Data: {parts.dataset.source}, {len(job.card.classes):,} classes; {counts}.")
    notes.say(
        f"Training {parts.recipe_name} on {len(target.devices)} x {describe(target.devices[0])} "
        f"in {target.precision}, into {writer.location}."
    )
