"""What the report shows of a model's answers, kept in `report.json` so that it needs no data."""

import dataclasses
from typing import Any

import numpy as np

from onchip.data.store import Store
from onchip.inference.attribution import has_attribution
from onchip.inference.forward import JaxForward
from onchip.pipeline.setup import RunSetup
from onchip.reporting import pictures
from onchip.runs.model import Model
from onchip.runtime import notes
from onchip.runtime.heatmaps import OCCLUSION_PASSES
from onchip.tasks import EvalResult, referral, task_of

SAMPLES = 24
MISTAKES, LEAST_HEAT_MAPS = 12, 4
# The arithmetic that heat maps may take: half a second of a small CPU, and 1% of the run.
FREE_FLOPS, FLOPS_A_SECOND = 5e10, 1e9


def gather(
    setup: RunSetup,
    model: Model,
    result: EvalResult,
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

    wrong, certainties = task.mistakes(result), task.certainties(result)
    worst, direct = wrong[:MISTAKES], has_attribution(model.card) or model.card.task == "anomaly"
    cost = max(1, setup.forward_flops) * (2 if direct else OCCLUSION_PASSES)
    mapped = worst[
        : max(LEAST_HEAT_MAPS * direct, int((FREE_FLOPS + FLOPS_A_SECOND * seconds) / cost))
    ]
    mistakes = cards(worst)
    if len(mapped):
        _add_heat_maps(
            mistakes, setup, model, scored.take(mapped), task.heat_directions(result, mapped)
        )
    automation = None
    if certainties is not None:
        is_wrong = np.isin(np.arange(len(certainties)), wrong)
        automation = referral.curve(certainties[result.scored], is_wrong[result.scored])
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
        "automation": automation,
    }


def _url(pixels: np.ndarray) -> str:
    return pictures.data_url(pictures.thumbnail(pixels))


def _spread(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Rows evenly spaced through the sorted labels, whatever the model answered."""
    by_label = rows[np.lexsort(labels[rows].reshape(len(rows), -1).T)]
    return by_label[np.linspace(0, len(rows) - 1, min(SAMPLES, len(rows)), dtype=int)]


def _add_heat_maps(
    cards: list[dict[str, Any]],
    setup: RunSetup,
    model: Model,
    images: Store,
    directions: np.ndarray,
) -> None:
    pixels = images.read(np.arange(len(images))).pixels
    target = setup.target.first_local
    try:
        forward = JaxForward(dataclasses.replace(model, reference=None), target, setup.config.model)
        heat = list(map(forward.predictor().heatmap, pixels, directions))
    except Exception as error:  # A user's own module may not run in this way.
        notes.warn(f"The report has no heat maps: {type(error).__name__}: {error!s:.200}")
        return
    for card, image, values in zip(cards, pixels, heat, strict=False):
        card["heat"] = pictures.data_url(pictures.with_heat(image, values))
