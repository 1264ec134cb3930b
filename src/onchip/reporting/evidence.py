"""What the report shows of a model's answers, kept in `report.json` so that it needs no data."""

from typing import Any

import numpy as np

from onchip.data.store import Store
from onchip.pipeline.setup import RunSetup
from onchip.reporting import pictures
from onchip.reporting.visualizer import Visualizer
from onchip.runs.model import Model
from onchip.runtime import notes
from onchip.tasks import EvalResult, task_of

SAMPLES = 24
MISTAKE_COUNTS = (12, 8, 4)


def gather(
    setup: RunSetup,
    model: Model,
    result: EvalResult,
    visualizer: Visualizer,
    seconds: float,
    suspects: list[dict[str, Any]],
) -> dict[str, Any]:
    """The content of `report.json`, for a run that has taken `seconds`."""
    task, train, scored = (
        task_of(model.card),
        setup.stores["train"],
        setup.stores[setup.result_split],
    )

    def cards(rows: np.ndarray) -> list[dict[str, Any]]:
        pixels = scored.read(rows).pixels if len(rows) else ()
        return [
            {
                "path": scored.path(row),
                **task.caption(result, row),
                "image": _url(image),
                "heat": None,
            }
            for row, image in zip(rows, pixels, strict=True)
        ]

    affordable = visualizer.affordable(seconds)
    shown = next((count for count in MISTAKE_COUNTS if count <= affordable), MISTAKE_COUNTS[-1])
    worst = task.mistakes(result)[:shown]
    if mistakes := cards(worst):
        directions = task.heat_directions(result, worst)
        _add_heat_maps(mistakes, visualizer, model, scored.take(worst), directions)
    return {
        "split": setup.shown(setup.result_split),
        **task.report(result, train.labels),
        "also_in_train": 0 if scored is train else int(np.isin(scored.ids(), train.ids()).sum()),
        "samples": cards(_spread(np.flatnonzero(result.scored), result.labels)),
        "mistakes": mistakes,
        "suspects": [
            {
                **suspect,
                "image": _url(
                    setup.plain_stores[suspect["split"]].read(np.array([suspect["row"]])).pixels[0]
                ),
            }
            for suspect in suspects
        ],
        "heat": "gradient" if visualizer.by_gradient else "activation map",
    }


def _url(pixels: np.ndarray) -> str:
    return pictures.data_url(pictures.thumbnail(pixels))


def _spread(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Rows evenly spaced through the sorted labels, whatever the model answered."""
    by_label = rows[np.lexsort(labels[rows].reshape(len(rows), -1).T)]
    return by_label[np.linspace(0, len(rows) - 1, min(SAMPLES, len(rows)), dtype=int)]


def _add_heat_maps(
    cards: list[dict[str, Any]],
    visualizer: Visualizer,
    model: Model,
    images: Store,
    directions: np.ndarray,
) -> None:
    try:
        heat = visualizer.heat_maps(model, images, directions)
    except Exception as error:  # A user's own module may have no gradient, or no CPU kernel.
        notes.warn(f"The report has no heat maps: {type(error).__name__}: {error!s:.200}")
        return
    pixels = images.read(np.arange(len(images))).pixels
    for card, image, values in zip(cards, pixels, heat, strict=True):
        card["heat"] = pictures.data_url(pictures.with_heat(image, values))
