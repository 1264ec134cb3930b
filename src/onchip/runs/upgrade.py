"""Brings a file of any released format to today's, as it is read. No other module knows the old.

A step changes the parsed document in place. It runs before the document is checked, so it passes
over whatever is missing or has the wrong type, and leaves that for the check to name.
"""

import contextlib
import math
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from onchip.runs.scores import wilson_interval
from onchip.runtime.versions import FORMAT, refuse_newer

Table = dict[str, Any]
_OF_STEPS = (
    *("epochs", "steps", "min_steps", "batch_size", "shuffle", "evaluate_every", "log_every"),
    *("optimizer", "schedule", "ema_decay", "trainable", "frozen_statistics", "solve"),
)
"""Keys that a phase on features had while it was fitted step by step."""


def upgrade(document: Table, where: str, tensors: Table | None = None) -> None:
    """Change a stored document into today's format.

    Args:
        document: A JSON file, a safetensors header or a recipe, with its `format`.
        where: What messages call it.
        tensors: The tensors that belong to a header, by name.

    Raises:
        NewerFormat: A later release wrote it.
    """
    refuse_newer(stored := document["format"], where)
    if stored < 3:
        _to_3(document, tensors or {})
    document["format"] = FORMAT


def _to_3(document: Table, tensors: Table) -> None:
    """Each kind of file is known by a key that only it has. The other kinds did not change."""
    if "status" in document:
        _record(document)
    elif "results" in document:
        _benchmark(document)
    elif "best" in document:
        _checkpoint(document, tensors)
    elif "samples" in document:
        _fill(document, suspects=[])  # report.json
    elif "job" in document:
        _rename(document, hold="acquired", since="billing_since")  # tpu.json
    elif "phase" in document:
        _recipe(document)


def _recipe(recipe: Table) -> None:
    for phase in _tables(recipe, "phase"):
        _rename(phase, average="ema_decay")
        for optimizer in _tables(phase, "optimizer"):
            _rename(optimizer, shares="lr_multipliers")
        for schedule in _tables(phase, "schedule"):
            _rename(schedule, rate="lr", for_batch="base_batch_size")
        on_features = phase.get("inputs") == "features"
        for key in _OF_STEPS if on_features else ["solve"]:
            phase.pop(key, None)
        for loss in _tables(phase, "loss"):
            for key in ["l2_on", "auxiliary"] if on_features else ["tune_l2"]:
                loss.pop(key, None)


def _count_head_steps(record: Table) -> None:
    """A phase on features took steps, and the next phase's checkpoints are numbered after them."""
    for phase in _tables(record, "settings", "phase"):
        with contextlib.suppress(
            ArithmeticError, AttributeError, LookupError, TypeError, ValueError
        ):
            if phase["inputs"] == "features":
                images = record["data"]["train"] + (record["teacher"] or {}).get("unlabelled", 0)
                an_epoch = max(Fraction(1), Fraction(images, phase["batch_size"]))
                by_epochs = math.floor(Fraction(str(phase["epochs"] or 0)) * an_epoch)
                phase["skipped_steps"] = phase["steps"] or max(phase["min_steps"] or 1, by_epochs)


def _record(record: Table) -> None:
    _fill(record, task="single", schedule_fixed=False, false_starts=[], cost=None, error=None)
    _fill(record, fixes=None, cross_validation=None, teacher=None, preprocess=None)
    for wanted in _tables(record, "settings", "input") if record["task"] != "single" else ():
        # These tasks saw the whole picture even where their settings did not say so.
        wanted["fit"] = wanted.get("fit") or "squash"
        wanted["crop_fraction"] = wanted.get("crop_fraction") or 1.0
    _count_head_steps(record)
    for recipe in (*_tables(record, "settings"), *_tables(record, "recipe_file")):
        _recipe(recipe)
    for data in _tables(record, "data"):
        _fill(data, reading=[])
    for hardware in (*_tables(record, "receipt"), *_tables(record, "receipt", "stretches")):
        _fill(hardware, devices=[], energy_j=None, peak_memory_bytes=None)
    for result in _tables(record, "result"):
        _fill(result, calibrated=False)
        match result:
            case {"accuracy": int() | float() as share, "count": int(count)} if 0 <= share <= 1:
                _fill(result, interval=wilson_interval(share, min(count, 2**63)))


def _benchmark(result: Table) -> None:
    for settings in _tables(result, "results", "settings"):
        _recipe(settings)


def _checkpoint(header: Table, tensors: Table) -> None:
    for best in _tables(header, "best"):
        _rename(best, accuracy="score")
    for name in list(tensors):
        new = re.sub("^(state|best)/statistics/", r"\1/batch_stats/", name)
        tensors[re.sub("^state/average/", "state/ema/", new)] = tensors.pop(name)


def _tables(value: Any, *path: str) -> Iterator[Table]:
    """The tables under the keys `path`. A list stands for each of its items."""
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict):
            yield from _tables(item.get(path[0]), *path[1:]) if path else [item]


def _rename(table: Table, **new_names: str) -> None:
    """A key stays if its new name is there too, so that neither value is lost unnoticed."""
    for old, new in new_names.items():
        if old in table and new not in table:
            table[new] = table.pop(old)


def _fill(table: Table, **defaults: Any) -> None:
    for key, value in defaults.items():
        table.setdefault(key, value)
