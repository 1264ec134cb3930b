"""What the report shows of a model's answers, kept in `report.json` so that it needs no data."""

from typing import TYPE_CHECKING, Any

import numpy as np

from onchip.core import notes
from onchip.reporting import pictures
from onchip.reporting.visualizer import Visualizer
from onchip.runs.model import Model
from onchip.tasks import EvalResult
from onchip.training.setup import TrainSetup

if TYPE_CHECKING:
    from onchip.data.store import Store

SAMPLES = 24
MISTAKES = (12, 8, 4)
# The arithmetic that heat maps may take: a third of a second of a small CPU, and 1% of the run.
FREE_FLOPS, FLOPS_A_SECOND = 3e10, 1e9


def gather(
    setup: TrainSetup, model: Model, answers: EvalResult, visualizer: Visualizer, seconds: float
) -> dict[str, Any]:
    """`seconds` is how long the run has taken."""
    stores: dict[str, Any] = dict(setup.stores)
    train, scored, classes = stores["train"], stores[setup.result_split], len(setup.card.classes)
    known = np.flatnonzero(answers.scored)
    pairs = answers.labels[known].astype(np.int64) * classes + answers.predicted[known]
    cells, counts = np.unique(pairs, return_counts=True)
    wrong = known[answers.labels[known] != answers.predicted[known]]
    affordable = (FREE_FLOPS + FLOPS_A_SECOND * seconds) / max(1, setup.forward_flops)
    shown = next((count for count in MISTAKES if count <= affordable), MISTAKES[-1])
    worst = wrong[np.argsort(-answers.losses[wrong], kind="stable")[:shown]]
    mistakes, pixels = _cards(scored, answers, worst)
    if mistakes:
        _add_heat(mistakes, visualizer, model, pixels, answers.predicted[worst])
    return {
        "split": setup.result_split,
        "confusion": np.stack([cells // classes, cells % classes, counts], -1).tolist(),
        "trained_on": np.bincount(train.labels, minlength=classes).tolist(),
        "also_in_train": int(np.isin(scored.ids(), train.ids()).sum()),
        "samples": _cards(scored, answers, _spread(known, answers.labels))[0],
        "mistakes": mistakes,
        "heat": "gradient" if visualizer.by_gradient else "activation map",
    }


def _spread(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Rows from all through the classes, chosen without a look at the answers."""
    by_class = rows[np.argsort(labels[rows], kind="stable")]
    return by_class[np.linspace(0, len(rows) - 1, min(SAMPLES, len(rows)), dtype=int)]


def _cards(
    store: "Store", answers: EvalResult, rows: np.ndarray
) -> tuple[list[dict[str, Any]], np.ndarray]:
    pixels: np.ndarray = store.read(rows).pixels if len(rows) else np.empty(0)
    cards = [
        {
            "path": store.path(row),
            "label": int(answers.labels[row]),
            "predicted": int(answers.predicted[row]),
            "confidence": float(answers.confidence[row]),
            "image": pictures.data_url(pictures.thumbnail(image)),
            "heat": None,
        }
        for row, image in zip(rows, pixels, strict=True)
    ]
    return cards, pixels


def _add_heat(
    cards: list[dict[str, Any]],
    visualizer: Visualizer,
    model: Model,
    pixels: np.ndarray,
    classes: np.ndarray,
) -> None:
    parts = (
        slice(start, start + visualizer.batch) for start in range(0, len(cards), visualizer.batch)
    )
    try:
        sights = [
            visualizer.look((model.params, model.state), pixels[p], classes[p]) for p in parts
        ]
    except Exception as error:  # A user's own module may have no gradient, or no CPU kernel.
        notes.warn(f"The report has no heat maps: {type(error).__name__}: {error!s:.200}")
        return
    heats = np.concatenate([sight.heat for sight in sights])
    for card, image, heat in zip(cards, pixels, heats, strict=True):
        card["heat"] = pictures.data_url(pictures.with_heat(image, heat))
