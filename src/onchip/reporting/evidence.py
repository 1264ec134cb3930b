"""What the report shows of a model's answers, kept in `report.json` so that it needs no data."""

from typing import Any

import numpy as np

from onchip.core import notes
from onchip.reporting import pictures
from onchip.reporting.visualizer import Visualizer
from onchip.runs.formats import format_for
from onchip.runs.model import Model
from onchip.tasks import EvalResult, task_of
from onchip.training.setup import TrainSetup

SAMPLES = 24
MISTAKE_COUNTS = (12, 8, 4)
# The arithmetic that heat maps may take: a third of a second of a small CPU, and 1% of the run.
FREE_FLOPS, FLOPS_A_SECOND = 3e10, 1e9


def gather(
    setup: TrainSetup,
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

    affordable = (FREE_FLOPS + FLOPS_A_SECOND * seconds) / max(1, setup.forward_flops)
    shown = next((count for count in MISTAKE_COUNTS if count <= affordable), MISTAKE_COUNTS[-1])
    worst = task.mistakes(result)[:shown]
    if mistakes := cards(worst):
        directions = task.heat_directions(result, worst)
        _add_heat_maps(mistakes, visualizer, model, scored.read(worst).pixels, directions)
    return {
        "format": format_for(model.card.task),
        "split": setup.result_split,
        **task.report(result, train.labels),
        "also_in_train": int(np.isin(scored.ids(), train.ids()).sum()),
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
    pixels: np.ndarray,
    directions: np.ndarray,
) -> None:
    variables, size = (model.params, model.state), visualizer.batch
    parts = (slice(start, start + size) for start in range(0, len(cards), size))
    try:
        heat = [visualizer.run(variables, pixels[part], directions[part]).heat for part in parts]
    except Exception as error:  # A user's own module may have no gradient, or no CPU kernel.
        notes.warn(f"The report has no heat maps: {type(error).__name__}: {error!s:.200}")
        return
    for card, image, values in zip(cards, pixels, np.concatenate(heat), strict=True):
        card["heat"] = pictures.data_url(pictures.with_heat(image, values))
