"""Compares an export with `predict` on real files, all the way from the file to the answer."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from onchip.data.remembered import Remembered
from onchip.data.sources import open_data
from onchip.exporting.interface import Runner
from onchip.exporting.usage import preparing
from onchip.inference.outputs import as_file
from onchip.runs.folder import RunFolder
from onchip.runs.model import ModelCard
from onchip.runtime import decode, formats, notes
from onchip.runtime.errors import InputError
from onchip.runtime.forward import ModelOutputs
from onchip.runtime.onnx_file import DISTANCE, REFER
from onchip.runtime.predictor import Predictor

FILES = 32

Reader = Callable[[bytes], np.ndarray | None]
"""From a file's content to the export's input, or None if that way of reading refuses it."""


def real_files(run: RunFolder | None, data: Any, card: ModelCard) -> dict[str, bytes]:
    """Some files from all over `data`, or else the data of `run`, by their paths.

    Arrays become PNG files. A note says so if there are none.
    """
    given, remembered = data is not None, Remembered.of(run, card.classes)
    if not given and run:
        source = run.record()["data"]["source"]
        data = source if source == "sample" or Path(source).exists() else None  # No downloads.
    files: dict[str, bytes] = {}
    try:
        if data is not None:
            reading: Any = {"label": remembered.label, "encoding": remembered.encoding}
            dataset = open_data(
                data, task=card.task, label_required=False, labels_optional=True, **reading
            )
            for examples in dataset.splits.values():
                count = min(len(examples), FILES // len(dataset.splits))
                for row in np.linspace(0, len(examples) - 1, count, dtype=int).tolist():
                    try:
                        files[examples.path(row)] = as_file(examples, row)[1]
                    except decode.Unreadable as why:
                        notes.warn(f"Left out {examples.path(row)}: {why}.")
    except InputError:
        if given:
            raise
    if not files:
        notes.note(
            "The model's own images were not found. To check on real files, add --data DATA."
        )
    return files


def printed_reader(card: ModelCard, any_size: bool) -> Reader:
    """Reads a file with the lines that `export` prints. They hold nothing but onchip's own text."""
    code = compile("\n".join(preparing(card, any_size)), "<the printed code>", "exec")

    def read(content: bytes) -> np.ndarray | None:
        with tempfile.TemporaryDirectory() as folder, formats.ignore_warnings:
            (path := Path(folder, "image")).write_bytes(content)
            try:
                exec(code, scope := {"np": np, "path": path})
            except (OSError, ValueError):
                return None
        return np.asarray(scope["pixels"])

    return read


def runtime_reader(card: ModelCard) -> Reader:
    """Reads a file as a bundle does."""
    return lambda content: decode.pixels_of(content, card.preprocess)[None].astype(np.float32)


def compare(
    files: dict[str, bytes], model: Predictor, read: Reader, export: Runner, outputs: list[str]
) -> dict[str, Any] | None:
    """Answer `files` with the `model`, and with `read` and the `export`, which has `outputs`.

    Returns:
        `agreement` for the result of `onchip.export`, or None if no file is readable.
    """
    space, differing, refused, largest, count = model.label_space, [], [], 0.0, 0
    for path, content in files.items():
        try:
            wanted = model.forward(decode.pixels_of(content, model.preprocess)[None])
        except decode.Unreadable as why:
            notes.warn(f"Left out {path}: {why}.")
            continue
        if (pixels := read(content)) is None:
            refused.append(path)
            continue
        named = dict(zip(outputs, export.run(pixels), strict=False))
        main = named[space.output_name]
        if main.shape[1] < len(space.classes):  # Keras's sigmoid gives class 1 alone.
            main = np.hstack([1 - main, main])
        found = ModelOutputs(space.logits_of(main), None, named.get(DISTANCE, wanted.distance))
        ours, theirs = (model.answers(side, 1)[0] for side in (wanted, found))
        if REFER in named and DISTANCE in named:
            theirs["refer"] = bool(named[REFER][0])
        gap = float(np.abs(space.activate(found.logits) - space.activate(wanted.logits)).max())
        if not space.same_decision(ours, theirs) or any(
            ours.get(flag) != theirs.get(flag) for flag in ("unknown", "refer")
        ):
            differing.append(path)
        largest, count = max(largest, gap), count + 1
    result = {"count": count, "same": count - len(differing), "largest_difference": largest}
    return result | {"differing": differing, "refused": refused} if count or refused else None
