"""`onchip.predict`."""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from onchip.inference.images import listed
from onchip.inference.outputs import (
    CsvWriter,
    Sorter,
    as_file,
    frame_as_file,
    write_heatmap,
    writing,
)
from onchip.inference.scoring import score, summarise
from onchip.inference.selection import Batch, Selection, select_images, with_bands
from onchip.inference.source import ModelSource
from onchip.results import PredictResult
from onchip.runtime import drift, video
from onchip.runtime.errors import InputError, require
from onchip.runtime.images import inputs, noting, path_of, refuse
from onchip.runtime.notes import note, say, warn
from onchip.runtime.prediction import Prediction
from onchip.runtime.predictor import check_top, require_classes
from onchip.storage.bucket import is_address
from onchip.storage.destination import destination
from onchip.tasks import task_of

# The start of a table that `predict` wrote, for any task.
OWN_HEADER = re.compile(rb"path,(label,confidence,id,truth,correct|[a-z,]+,truth,[a-z]+,unknown)\b")


def predict(
    run: Any,
    *images: Any,
    split: str | None = None,
    label: str | None = None,
    encoding: str | None = None,
    bands: str | Sequence[int] | None = None,
    group_by: str | None = None,
    limit: int | None = None,
    top: int = 1,
    every: float | None = None,
    plot: str | os.PathLike[str] | None = None,
    csv: str | os.PathLike[str] | None = None,
    sort: str | os.PathLike[str] | None = None,
    heatmaps: str | os.PathLike[str] | None = None,
    on_prediction: Callable[[Prediction], object] | None = None,
    device: str = "auto",
    devices: int | None = None,
    precision: str = "auto",
    classes: Any = None,
    strict: bool = False,
    model: Any = None,
    pixels: str | None = None,
    model_classes: Any = None,
    model_config: str | os.PathLike[str] | None = None,
) -> PredictResult:
    """Load a model and predict some images. To call a model repeatedly, use `load`.

    Args:
        run: As for `load`, like `device`, `precision`, `model`, `pixels`, `model_classes` and
            `model_config`.
        images: Files and folders, one DATA, or images in memory: bytes, Pillow images, arrays.
            They may come in any iterable. Videos are answered frame by frame, after the images.
        split: "train", "val" or "test". By default test, else val, else all.
        label: The table's column of true labels. By default the one that the run trained on.
        encoding: As for `train`, like `bands` and `group_by`. By default the run's.
        limit: Stop after this many images.
        top: How many of the likeliest classes to list for each image.
        every: For a video or an animation, the seconds between the frames to take.
        plot: A .png, .jpg, .webp, .pdf or .svg file in which to draw the images and predictions.
        csv: A file in which to write a table of the predictions.
        sort: A folder into which to copy the images, in a folder for each predicted class.
        heatmaps: A folder in which to draw, over each image, where its answer came from.
        on_prediction: Called with each prediction in turn. They are then not kept in memory, and
            the result's `predictions` is None.
        devices: How many devices to use, if not all.
        classes: Names for the data's numbered classes: a file, a list or a mapping.
        strict: Refuse unreadable files instead of leaving them out.

    Returns:
        `predictions`, with a dict for each image: `path`; `label`, `id` and `confidence`, or
        `labels` and `confidences`, or `value`; `top`; `probabilities`; `unknown` and `distance`;
        `refer`; an anomaly `score`; a frame's `time`; and `truth` and `correct`, which are None for
        an image without a label. `drift` says whether the images differ from the training images
        as a group. `count` is their number, and `trained_on` how many of them the model was
        trained or chosen on, with their labelled copies and groups. `scores` covers the other
        labelled images, or is None.
        `sorted` counts the images in each folder of `sort`. For a number, `decimals` says how many
        are worth showing.
    """
    if not images:
        raise InputError("There is nothing to predict.", "Give image files, a folder or DATA.")
    require(limit is None or limit >= 1, "--limit", limit, "at least 1")
    check_top(top)
    video.check_every(every)
    data = listed(images[0]) if len(images) == 1 else list(images)
    sources = data if isinstance(data, list | tuple) else [data]
    given = (run, classes, model_classes, *sources)
    plot = destination(plot, given, sources) if plot else None
    csv = destination(csv, given, () if _is_own_table(csv) else sources) if csv else None
    sort = _folder("--sort", sort, sources) if sort else None
    maps = _folder("--heatmaps", heatmaps, sources) if heatmaps else None
    if plot:
        from onchip.reporting.grid import GridWriter, check_format

        check_format(plot)
    source = ModelSource(run, model, pixels, model_classes, model_config)
    target, selection = source.target(device, devices, precision), None
    is_video = [bool((path := path_of(s)) and video.is_video(path, every)) for s in sources]
    videos = list(itertools.compress(sources, is_video))
    if every is not None and not videos:
        note("--every has no effect, because no video or animation is named.")
    if not videos or not all(is_video):
        selection = select_images(
            source,
            [s for s, skip in zip(sources, is_video, strict=True) if not skip] if videos else data,
            scoring=False,
            split=split,
            classes=classes,
            label=label,
            encoding=encoding,
            bands=bands,
            group_by=group_by,
            limit=limit,
            strict=strict,
            cache="off",
        )
    loaded = selection.model if selection else with_bands(source.load()[0], bands)
    require_classes(loaded.card.label_space, run)
    predictor, task = source.predictor(loaded, target), task_of(loaded.card)
    space, outputs = task.space, len(task.space.classes)
    if top > outputs:
        note(f"--top {top} is more than the model has outputs, which is {outputs:,}.")
    sorter = Sorter(sort, space) if sort else None
    grid = GridWriter(plot, space.describe) if plot else None
    table = CsvWriter(csv, space, min(top, outputs), bool(videos)) if csv else None
    kept: list[Prediction] = []
    count = trained_on = 0
    monitor = drift.Monitor(predictor.baseline)

    def add(prediction: Prediction, image: np.ndarray, file: Callable[[], Any]) -> None:
        nonlocal count
        count += 1
        if "time" not in prediction:  # A video's frames are too alike to count as a sample.
            monitor.add(image, prediction)
        if maps:
            prediction["heatmap"] = str(write_heatmap(maps, predictor, image, *file()))
        if sorter:
            sorter.add(prediction, *file())
        if grid:
            with writing(grid.path):
                grid.add(prediction, image)
        (on_prediction or kept.append)(prediction)

    def batches(selection: Selection) -> Iterator[Batch]:
        nonlocal trained_on
        examples, rows = selection.store.examples, selection.store.rows
        for batch in selection.run(predictor.forward, limit):
            predictions = selection.predictions(predictor, batch, top)
            trained_on += int(batch.trained.sum())
            if table:
                table.add(predictions)
            for prediction, row, image in zip(predictions, batch.rows, batch.pixels, strict=True):
                add(prediction, image, functools.partial(as_file, examples, int(rows[row])))
            yield batch

    damaged: list[dict[str, str]] = []
    with contextlib.closing(table) if table else contextlib.nullcontext():
        result = selection and score(task, batches(selection), unseen_only=True)
        frames = inputs(videos, predictor.preprocess, every, refuse if strict else noting(damaged))
        for frame, prediction in predictor.stream(
            itertools.islice(frames, limit and limit - count), top
        ):
            if table:
                table.add([prediction])
            add(prediction, frame.pixels, functools.partial(frame_as_file, frame))
        if not count:
            refuse(damaged[0]["path"], damaged[0]["message"])
        if table:
            table.finish()
            say(f"Wrote {csv}.")
    if grid:
        with writing(grid.path):
            say(f"Drew {', '.join(map(str, grid.finish()))}.")
    if sorter:
        say(f"Copied the images into {sort}.")
    if maps:
        say(f"Drew the heat maps in {maps}.")
    if (found := monitor.report())["detected"]:
        warn(drift.describe(found))
    about: dict[str, Any] = {
        "drift": found,
        "task": space.task,
        "split": "all",
        "unknown_classes": [],
        "skipped": [],
    }
    about |= selection.summary() if selection else {}
    return cast(
        PredictResult,
        {
            "predictions": None if on_prediction else kept,
            "count": count,
            "decimals": space.decimals,
            "scores": result and summarise(task, result),
            "sorted": sorter and dict(sorted(sorter.counts.items())),
            **about,
            "skipped": [*about["skipped"], *damaged],
            "trained_on": trained_on,
            "device": predictor.forward.device,
        },
    )


def _is_own_table(name: str | os.PathLike[str]) -> bool:
    """An earlier table of predictions may be replaced even among the data; its labels may not."""
    path = Path(name).expanduser()
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return bool(OWN_HEADER.search(file.read(100)))
    return False


def _folder(flag: str, name: str | os.PathLike[str], sources: Any) -> Path:
    path = Path(name).expanduser()
    if is_address(name) or (path.exists() and not path.is_dir()):
        raise InputError(f"{flag} {name} is not a folder on this machine.", "Give a new folder.")
    inputs = (Path(s).expanduser().resolve() for s in sources if isinstance(s, str | os.PathLike))
    if path.resolve() in inputs:
        raise InputError(
            f"{flag} {name} would mix the copies with the originals.", "Give another folder."
        )
    return path
