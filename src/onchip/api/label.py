"""`onchip.label`."""

import contextlib
import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from onchip.config import PathLike
from onchip.core.files import cache_or_none, cache_root
from onchip.data.dataset import Dataset
from onchip.data.merging import with_all_images
from onchip.data.sources import open_data
from onchip.data.sources.names import names_from
from onchip.hardware.select import check_device, select
from onchip.labelling.choices import Choices
from onchip.labelling.commands import Commands
from onchip.runtime import notes, serving
from onchip.runtime.errors import InputError
from onchip.storage.destination import destination

if TYPE_CHECKING:
    from onchip.runtime.serving.server import Server

Key = Literal["url", "file", "task", "count"]


def label(
    data: Any,
    *,
    classes: Any = None,
    model: PathLike | None = None,
    out: PathLike = "labels.csv",
    port: int = 8001,
    host: str = "127.0.0.1",
    allow_host: str | Sequence[str] = (),
    task: str | None = None,
    label: str | None = None,
    encoding: str | None = None,
    bands: str | Sequence[int] | None = None,
    image_size: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    cache: PathLike | None = None,
) -> "Server[Key]":
    """Serve a page for labelling images from a background thread, and return once it answers.

    Args:
        data: Images in any form that `train` takes, with or without labels. They are never changed.
        classes: Classes to begin with: a list, names joined by commas, or a file. If the data's
            classes are numbers, these are their names, as for `train`.
        model: Pretrained weights for the features. With a SigLIP and the `text` extra, the names
            of the classes give the first suggestions, and the search box takes descriptions.
        out: The fixes file that holds the choices. If it exists, it is continued.
        port: As for `serve`, like `host` and `allow_host`.
        task: `single` or `multi`. By default it is inferred from the labels, or else `single`.
        label: As for `review`, like `encoding`, `bands`, `image_size`, `device`, `precision` and
            `cache`. `none` ignores the labels that folders or tables would give.

    Returns:
        A dict with `url`, `file`, `task` and the `count` of images. The server runs until its
        `stop()`, the end of a `with` block on it, or Python's exit.
    """
    check_device(device)
    hosts = [allow_host] if isinstance(allow_host, str) else allow_host
    with (
        serving.listening(host, port, hosts) as (listener, names),
        contextlib.ExitStack() as opened,
    ):
        reading: Any = {
            "task": task,
            "label": label,
            "encoding": encoding,
            "cache": cache_root(cache),
        }
        dataset = open_data(data, **reading)
        if numbered := classes is not None and _is_numbered(dataset):
            dataset = open_data(data, classes=classes, **reading)
        if not dataset.label_space.has_classes:
            raise InputError(
                f"The labels of {dataset.source} are numbers, and this page gives classes.",
                "To check numbers, use `onchip review`. To ignore them, add --label none.",
            )
        if Path(out).suffix.lower() != ".csv":
            raise InputError(f"{out} is not the name of a CSV file.", "End --out in .csv.")
        first = [] if numbered or classes is None else _names(classes, encoding)
        choices = Choices(with_all_images(dataset), destination(out, [data]), first)
        opened.callback(choices.close)
        target = select(device, precision=precision)
        from onchip.features.backbone import load_backbone
        from onchip.labelling.app import create_app
        from onchip.labelling.photos import Photos
        from onchip.labelling.session import Session
        from onchip.runtime.serving.server import Server

        given = os.fspath(model) if model else None
        name, backbone = load_backbone(choices.dataset, target.platform, given, image_size, bands)
        words = _text_tower(name)
        photos = Photos(choices, backbone.model, target, cache_or_none(cache), precision == "auto")
        opened.callback(photos.close)
        flags = {"--label": label, "--encoding": encoding}
        flags["--bands"] = ",".join(map(str, photos.preprocess.bands or ())) if bands else None
        flags["--classes"] = (
            os.fspath(classes) if numbered and isinstance(classes, str | os.PathLike) else None
        )
        flags["--task"] = task or (None if choices.space.exclusive else choices.space.task)
        commands = Commands(data, choices.file, flags, device, cache)
        opened.callback(commands.close)
        app = create_app(Session(choices, photos, words), commands)
        server = Server[Key](app, listener, names, "see and label the photos", lambda: kept.close())
        kept = opened.pop_all()
    for line in dataset.reading:
        notes.say(line)
    notes.say(f"Your choices are saved in {choices.file} as you make them.")
    server.update({"file": str(choices.file), "task": choices.space.task, "count": len(choices)})
    return server


def _is_numbered(dataset: Dataset) -> bool:
    return bool(dataset.classes) and all(c.name.isdigit() for c in dataset.classes)


def _names(classes: Any, encoding: str | None) -> list[str]:
    if isinstance(classes, str) and not os.path.isfile(classes):  # noqa: PTH113 (Path's raises on a long name)
        if Path(classes).suffix.lower() in (".txt", ".csv", ".json", ".yaml"):
            raise InputError(f"{classes} does not exist.", "Give a file, or names such as cat,dog.")
        return [name for name in classes.split(",") if name.strip()]
    found = names_from(classes, encoding)
    return list(found.listed or found.keyed.values())


def _text_tower(name: str) -> Any:
    from onchip.models.pretrained.text_tower import TextTower, has_text_tower

    if not has_text_tower(name):
        return None
    if importlib.util.find_spec("tokenizers"):
        return TextTower(name)
    notes.note("To get suggestions from the classes' names, install onchip's text extra.")
    return None
