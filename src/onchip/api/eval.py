"""`onchip.eval`."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Any, cast

from onchip.data.anomalies import Masks
from onchip.hardware.select import select
from onchip.hardware.target import Target
from onchip.inference.scoring import compare_devices, score, summarise
from onchip.inference.selection import Batch, select_images
from onchip.inference.source import ModelSource
from onchip.results import EvalResult
from onchip.runtime.errors import InputError, require
from onchip.runtime.notes import warn
from onchip.tasks import task_of
from onchip.tasks.anomaly import PixelScores


def eval(
    run: Any,
    data: Any,
    *,
    split: str | None = None,
    label: str | None = None,
    encoding: str | None = None,
    bands: str | Sequence[int] | None = None,
    group_by: str | None = None,
    device: str = "auto",
    against: str | None = None,
    devices: int | None = None,
    precision: str = "auto",
    classes: Any = None,
    strict: bool = False,
    cache: str | os.PathLike[str] | None = None,
    model: Any = None,
    pixels: str | None = None,
    model_classes: Any = None,
    model_config: str | os.PathLike[str] | None = None,
) -> EvalResult:
    """Score a model on labelled data.

    Args:
        run: As for `load`, like `device`, `precision`, `model`, `pixels`, `model_classes` and
            `model_config`.
        data: A path, a built-in name, or arrays of images and labels.
        split: "train", "val" or "test". Images that the model has seen, their copies and
            their groups are left out, except from "train".
        label: The table's column of labels. By default the one that the run trained on.
        encoding: As for `train`, like `bands` and `group_by`. By default the run's.
        against: A second device, "cpu", "gpu" or "tpu", whose answers in float32 are compared.
        devices: How many devices to use, if not all.
        classes: Names for the data's numbered classes: a file, a list or a mapping.
        strict: Refuse unreadable files instead of leaving them out.
        cache: The folder for decoded images, or "off".

    Returns:
        The task's metrics (`accuracy`; `map`, `precision`, `recall` and `f1`; `mae` and `r2`; or
        `auroc`, `pixel_auroc`, `false_alarms` and `found`, as far as the images allow),
        the 95% `interval` of the first of them, `loss` and `count`. Classifiers add `per_class`.
        With one label an image, that and `confusion` (a row for each true class) cover the
        classes that occur as a label or a prediction, in the same order.
    """
    source = ModelSource(run, model, pixels, model_classes, model_config)
    target, other = _targets(source, device, against, devices, precision)
    selection = select_images(
        source,
        data,
        scoring=True,
        split=split,
        classes=classes,
        label=label,
        encoding=encoding,
        bands=bands,
        group_by=group_by,
        strict=strict,
        cache=cache,
    )
    # Scores do not depend on which images are unknown, so that is not computed.
    weights = dataclasses.replace(selection.model, reference=None)
    forward, task = source.predictor(weights, target).forward, task_of(weights.card)
    trained_on, kept, masks = 0, [], selection.dataset.masks
    pixel_scores = PixelScores(Masks(masks) if masks else None, weights.card.preprocess)

    def batches() -> Iterator[Batch]:
        nonlocal trained_on
        for batch in selection.run(forward):
            trained_on += int(batch.trained.sum())
            if batch.outputs.heatmap is not None:
                for row, own, grid in zip(
                    batch.rows, batch.labels, batch.outputs.heatmap, strict=True
                ):
                    if not selection.out_of_fold or own:  # Stored patches would match themselves.
                        pixel_scores.add(selection.store.path(row), own, grid)
            if other:
                kept.append(batch._replace(pixels=None))
            if selection.out_of_fold:
                ids = selection.store.take(batch.rows).ids()
                logits = selection.out_of_fold.answers_for(ids, batch.outputs.logits)
                batch = batch._replace(outputs=batch.outputs._replace(logits=logits))
            yield batch

    with _exact_products() if other else contextlib.nullcontext():
        result = score(task, batches())
        compared = other and compare_devices(
            selection, forward, kept, source.predictor(weights, other).forward
        )
    if result is None:
        raise InputError(
            "None of the readable images has a class that the model knows.",
            "Repair the files that were left out.",
        )
    if trained_on:
        warn(
            f"The model was trained on {trained_on:,} of these {len(selection.store):,} images, "
            "counting those that it was chosen on, copies and groups. The score is too high."
        )
    return cast(
        EvalResult,
        {
            **summarise(task, result),
            **pixel_scores.metrics(),
            **selection.summary(),
            "trained_on": trained_on,
            "device": forward.device,
            **task.details(result),
            "against": compared,
        },
    )


def _exact_products() -> Any:
    """Accelerators otherwise multiply float32 with fewer bits."""
    import jax

    return jax.default_matmul_precision("highest")


def _targets(
    source: ModelSource, device: str, against: str | None, count: int | None, precision: str
) -> tuple[Target | None, Target | None]:
    require(against in (None, "cpu", "gpu", "tpu"), "--against", against, "cpu, gpu or tpu")
    if against and source.export:
        raise source.not_for_exports("--against")
    # An accelerator starts first, because a start on the CPU alone leaves it out.
    other = select(against, precision="float32") if against in ("gpu", "tpu") else None
    target = source.target(device, count, precision)
    if against == "cpu":
        import jax

        other = Target("cpu", "float32", tuple(jax.local_devices(backend="cpu")))
    return target, other and Target(other.platform, "float32", other.devices[:1])
