"""Scores a model on selected images, and compares its answers on two devices."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from onchip.inference.selection import Batch, Selection
from onchip.runtime.forward import Forward
from onchip.runtime.labels import has_label
from onchip.runtime.notes import note
from onchip.tasks import EvalResult, Outputs, Task, task_of


def score(task: Task, batches: Iterable[Batch], *, unseen_only: bool = False) -> EvalResult | None:
    """Score the labelled images of all `batches`, or return None if there are none.

    With `unseen_only`, those that the model trained on are left out.
    """

    def labelled(batch: Batch) -> Outputs:
        keep = has_label(batch.labels) & ~(batch.trained & unseen_only)
        return Outputs(batch.rows[keep], batch.labels[keep], batch.outputs.logits[keep], keep[keep])

    outputs = (outputs for outputs in map(labelled, batches) if len(outputs.rows))
    first = next(outputs, None)
    return task.evaluate(itertools.chain([first], outputs)) if first else None


def summarise(task: Task, result: EvalResult) -> dict[str, Any]:
    """The task's metrics, the 95% interval of the main one, the loss and the count."""
    interval = task.interval(result)
    return {**result.metrics, "interval": interval, "loss": result.loss, "count": result.count}


def compare_devices(
    selection: Selection, ours: Forward, batches: list[Batch], theirs: Forward
) -> dict[str, Any]:
    """Run `theirs` on the same images, and report where it differs from `batches` of `ours`."""
    task, space = task_of(selection.model.card), selection.model.card.label_space
    other = [batch._replace(pixels=None) for batch in selection.run(theirs)]
    if theirs.device == ours.device:
        note("--against names the device that was used anyway, so it is compared with itself.")
    rows = np.concatenate([batch.rows for batch in batches])
    here, there = (np.concatenate([b.outputs.logits for b in side]) for side in (batches, other))
    differing = []
    for row, a, b in zip(rows, space.answers(here), space.answers(there), strict=True):
        if not space.same_decision(a, b):
            shown = [key for key in space.columns if key in a and key != "id"]
            differing.append(
                {"path": selection.store.path(row)}
                | {key: a[key] for key in shown}
                | {f"other_{key}": b[key] for key in shown}
            )
    result = score(task, other)
    return {
        "device": theirs.device,
        **(result.metrics if result else {}),
        "count": len(rows),
        "same": len(rows) - len(differing),
        "largest_difference": float(np.abs(space.activate(here) - space.activate(there)).max()),
        "differing": differing,
    }
