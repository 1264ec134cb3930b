"""`onchip.predict`."""

import os
from pathlib import Path
from typing import Any

from onchip.core.errors import InputError
from onchip.core.files import write_whole
from onchip.core.notes import say
from onchip.core.text import to_csv
from onchip.core.validation import require
from onchip.hardware.select import select
from onchip.storage.destination import destination

COLUMNS = ("path", "label", "confidence", "id", "truth", "correct")


def predict(
    run: Any,
    *images: Any,
    split: str | None = None,
    limit: int | None = None,
    plot: str | os.PathLike[str] | None = None,
    csv: str | os.PathLike[str] | None = None,
    device: str = "auto",
    devices: int | None = None,
    precision: str = "auto",
    classes: Any = None,
    strict: bool = False,
    model: Any = None,
    pixels: str | None = None,
    model_classes: Any = None,
    model_config: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Name the class of each image. `images` are files and folders, or one DATA, or an array.

    A prediction's `truth` and `correct` are None when the image's class is not known.
    `model` is for a run of your own Flax module. `pixels`, `model_classes` and `model_config`
    say what a Keras file does not.
    """
    if not images:
        raise InputError("There is nothing to predict.", "Give image files, a folder or DATA.")
    require(limit is None or limit >= 1, "--limit", limit, "at least 1")
    given = (run, classes, model_classes, *images)
    plot = destination(plot, given, images) if plot else None
    csv = destination(csv, given, () if _is_our_table(csv) else images) if csv else None
    if plot:
        from onchip.reporting import grid

        grid.check_format(plot)
    data = images[0] if len(images) == 1 else list(images)
    target = select(device, count=devices, precision=precision)
    from onchip.inference.predictor import infer
    from onchip.models.keras.assume import KerasHints

    hints = KerasHints(pixels=pixels, classes=model_classes, config=model_config)
    # Each image is read once, so a cache would only cost time.
    found = infer(
        run,
        data,
        target,
        module=model,
        classes=classes,
        strict=strict,
        cache="off",
        split=split,
        scoring=False,
        limit=limit,
        hints=hints,
    )
    rows, predictions = found.readable, found.predictions()
    if csv:
        write_whole(csv, to_csv(COLUMNS, ([p[column] for column in COLUMNS] for p in predictions)))
        say(f"Wrote {csv}.")
    if plot:
        pages = grid.draw(plot, predictions, lambda shown: found.store.read(rows[shown]).pixels)
        say(f"Drew {', '.join(map(str, pages))}.")
    return {"predictions": predictions, **found.common()}


def _is_our_table(name: str | os.PathLike[str]) -> bool:
    """An earlier table of predictions may be replaced even among the data; its labels may not."""
    try:
        with Path(name).expanduser().open("rb") as file:
            return ",".join(COLUMNS).encode() in file.read(100)
    except OSError:
        return False
