"""`onchip.review`."""

import dataclasses
import functools
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from onchip.config import PathLike
from onchip.core.files import cache_or_none, cache_root, write_whole
from onchip.core.text import command_line
from onchip.data import anomalies
from onchip.data.dataset import Dataset, is_labelled
from onchip.data.examples import text_id
from onchip.data.fixes import apply_fixes
from onchip.data.seen import Seen
from onchip.data.signatures import require_column
from onchip.data.sources import open_data
from onchip.hardware.select import check_device, select
from onchip.results import ReviewResult
from onchip.runs.model import ModelCard
from onchip.runs.scores import score_line
from onchip.runtime import notes
from onchip.runtime.errors import InputError
from onchip.runtime.label_space import LabelSpace
from onchip.storage.bucket import is_address

if TYPE_CHECKING:
    from onchip.labelling.findings import Findings
    from onchip.labelling.images import Images
    from onchip.models.loading import LoadedModel

DEFAULT_PAGE = "review.html"
MAX_LABELS = 200_000_000
"""Images times classes. A probability of each is held in memory."""
SLOW_LABELS = 5_000_000
"""From about this many, cross-validation takes minutes on two cores."""


def review(
    data: Any,
    *,
    out: PathLike | None = None,
    task: str | None = None,
    label: str | None = None,
    encoding: str | None = None,
    bands: str | Sequence[int] | None = None,
    fixes: PathLike | None = None,
    group_by: str | None = None,
    classes: Any = None,
    model: PathLike | None = None,
    image_size: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    strict: bool = False,
    cache: PathLike | None = None,
) -> ReviewResult:
    """Find likely wrong labels, outliers and near-duplicates, and write a page to decide on them.

    Args:
        data: Labelled images, in any form that `train` takes. They are never changed.
        out: The page to write. By default `review.html`.
        task: `single`, `multi`, `number` or `anomaly`. By default it is inferred from the labels.
        label: The column that holds the labels.
        encoding: Of tables and lists that are not in Unicode, such as `cp1251`.
        bands: Which bands of a TIFF to show as red, green and blue, counted from 1.
        fixes: A file that the page saved. It is applied first, and its images are not listed again.
        group_by: As for `train`. Each group stays in one fold.
        classes: Names for numbered classes: a list, or a file of them.
        model: Pretrained weights that give the features. By default those that `train` uses.
        image_size: The side of that model's input, in pixels.
        device: `auto`, `cpu`, `gpu` or `tpu`.
        precision: `auto`, `bfloat16`, `float16` or `float32`.
        strict: Refuse unreadable images instead of leaving them out with a warning.
        cache: A folder for decoded images and features, or `off`.

    Returns:
        The cross-validated `accuracy` (or `map`, or `mae`) with its `interval`, `learning_curve`
        and `advice`; the lists `suspects`, `outliers` and `duplicates`; and the path of the `page`.

    Raises:
        InputError: The data, a file or an argument cannot be used.
        HardwareError: The device cannot be used.
    """
    check_device(device)
    page = _page_path(out)
    dataset = open_data(
        data, classes=classes, task=task, label=label, encoding=encoding, cache=cache_root(cache)
    )
    dataset, applied = anomalies.resolved(
        dataset, task, lambda data: apply_fixes(data, fixes, encoding=encoding)
    )
    task = "anomaly" if dataset.task == "anomaly" else task
    dataset = _labelled(dataset)
    require_column(dataset, group_by)
    target = select(device, precision=precision)
    from onchip.features.backbone import load_backbone, load_patch_backbone
    from onchip.labelling.findings import find
    from onchip.labelling.images import load_images, patch_distances
    from onchip.labelling.page import review_page
    from onchip.tasks import task_of

    name, backbone = load_backbone(
        dataset, target.platform, os.fspath(model) if model else None, image_size, bands
    )
    images, work, skipped = load_images(
        dataset,
        backbone.model,
        target,
        cache=cache_or_none(cache),
        strict=strict,
        fastest=precision == "auto",
    )
    _warn_if_learnt(name, backbone, images)
    space, earlier = dataset.label_space, applied["lines"] if applied else []
    card = ModelCard(
        architecture=backbone.model.card.architecture,
        preprocess=backbone.model.card.preprocess,
        classes=dataset.classes,
        task=dataset.task,
    )
    fitted = task_of(task_of(card).fit_card(images.labels))
    of_patches = None
    if task == "anomaly":
        patches = load_patch_backbone(dataset, backbone.model, name if model else None, image_size)
        of_patches = functools.partial(
            patch_distances, images, patches, target, cache_or_none(cache), precision == "auto"
        )
    decided = {line["path"] for line in earlier}
    found = find(fitted, images, group_by=group_by, decided=decided, of_patches=of_patches)
    scores = found.scores
    flags = {"--task": task, "--label": label, "--group-by": group_by, "--encoding": encoding}
    flags["--bands"] = ",".join(map(str, card.preprocess.bands or ())) if bands else None
    flags["--classes"] = os.fspath(classes) if isinstance(classes, str | os.PathLike) else None
    flags["--fixes"] = "fixes.csv"
    named = isinstance(data, str | os.PathLike)
    words = [os.fspath(data) if named else "DATA"]
    words += [word for flag, value in flags.items() if value for word in (flag, value)]
    place = dataset.source if is_address(dataset.source) else Path(dataset.source).absolute()
    identity = (str(place), label) if named else images.ids.tolist()
    score = f"Cross-validated on {scores['count']:,} images: {score_line(scores)}."
    content = review_page(
        images,
        found,
        space,
        source=dataset.source,
        storage_key=f"onchip-review-1-{text_id(repr(identity)):016x}",
        summary=[score, " ".join(scores["advice"])],
        command=command_line(["onchip", "train", *words]),
        earlier=earlier,
    )
    write_whole(page, content)
    return cast(
        ReviewResult,
        {
            "source": dataset.source,
            "task": dataset.task,
            "classes": space.names,
            **scores,
            **_lists(images, found, space),
            "features": {"model": name, "cached": work.cached, "computed": work.computed},
            "fixes": applied,
            "skipped": [dataclasses.asdict(problem) for problem in skipped],
            "page": str(page),
        },
    )


def _page_path(out: PathLike | None) -> Path:
    """Checked first, so that no work is lost to a page that cannot be written."""
    if is_address(out):
        raise InputError("This command does not write to a bucket.", "Give --out a local file.")
    path = Path(DEFAULT_PAGE if out is None else out).expanduser()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"{path} cannot be the page's file.", "Give --out a file ending in .html.")
    if out is None and path.exists():
        with path.open("rb") as file:
            if b'content="onchip review"' not in file.read(1000):
                raise InputError(f"{path} exists, and is not a review page.", "Give --out a name.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}.", "Give --out a file that you can write."
        ) from None
    return path


def _labelled(dataset: Dataset) -> Dataset:
    splits = {name: examples for name, examples in dataset.splits.items() if is_labelled(examples)}
    if not splits:
        raise InputError(
            f"The images in {dataset.source} have no labels, so there are none to review.",
            "Put each class in a folder of its own, or give a CSV table of file and label.",
        )
    for name in sorted(dataset.splits.keys() - splits.keys()):
        notes.note(f"The {name} images have no labels, so they are not reviewed.")
    images, classes = sum(map(len, splits.values())), len(dataset.classes)
    if images * classes > MAX_LABELS:
        raise InputError(
            f"{images:,} images of {classes:,} classes are too many: the limit for their product "
            f"is {MAX_LABELS:,}.",
            "Review some of the classes at a time.",
        )
    if images * classes > SLOW_LABELS:
        notes.note(
            f"Cross-validating {images:,} images of {classes:,} classes takes minutes or more. "
            "To be quicker, review some of the classes at a time."
        )
    counts = sum(dataset.label_space.counts(examples.labels) for examples in splits.values())
    if images < 4 or (dataset.task == "single" and np.count_nonzero(counts) < 2):
        raise InputError(
            f"{dataset.source} has too little to compare: it needs two classes and four images.",
            "Put each class in a folder of its own, with several images.",
        )
    return dataclasses.replace(dataset, splits=splits)


def _warn_if_learnt(name: str, backbone: "LoadedModel", images: "Images") -> None:
    run = backbone.run
    tuned = run and any(phase["inputs"] == "pixels" for phase in run.record()["settings"]["phase"])
    if run and tuned and (seen := int(np.isin(images.ids, Seen.of_run(run).trained.ids).sum())):
        notes.warn(
            f"{name} was trained on {seen:,} of these images and may have learnt their wrong "
            "labels, so the score will look better than it is."
        )


def _lists(images: "Images", found: "Findings", space: LabelSpace) -> dict[str, Any]:
    def entry(row: int) -> dict[str, Any]:
        label = space.value(images.labels[row])
        return {"path": images.path(row), "split": images.locate(row)[0], "label": label}

    return {
        "suspects": [
            entry(row) | {"suggested": space.value(label), "score": float(score)}
            for row, label, score in zip(*found.lists.suspects, strict=True)
        ],
        "outliers": [
            entry(row) | {"distance": float(distance)}
            for row, distance in zip(found.lists.outliers, found.distances, strict=True)
        ],
        "duplicates": [list(map(entry, group)) for group in found.lists.duplicates],
    }
