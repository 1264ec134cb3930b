"""What a model says of one image, as a dict and as a table's columns."""

from collections.abc import Iterable, Mapping
from typing import Any, NotRequired, TypedDict


class RankedClass(TypedDict):
    label: str
    id: str
    confidence: float


class Prediction(TypedDict):
    """It has `label`, `id` and `confidence`, or `labels` and `confidences`, or `value`."""

    path: str | None
    time: NotRequired[float]
    """For a video's frame, its seconds from the first."""
    label: NotRequired[str]
    id: NotRequired[str]
    confidence: NotRequired[float]
    labels: NotRequired[list[str]]
    confidences: NotRequired[list[float]]
    value: NotRequired[float]
    score: NotRequired[float]
    """Of an anomaly model. Above 1, `label` is "anomaly"."""
    top: list[RankedClass]
    probabilities: dict[str, float]
    """Of every class, by name. Empty for a number."""
    unknown: bool | None
    """Whether the image is unlike the training images. None if the model cannot tell."""
    distance: float | None
    """From the training images, which decides `unknown`."""
    refer: bool
    """Whether a person should decide. Never, unless the model was trained with a limit."""
    heatmap: NotRequired[str]
    """The file that `--heatmaps` wrote."""
    truth: str | list[str] | float | None
    correct: bool | None
    error: NotRequired[float | None]


def as_columns(predictions: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Arrange predictions for `pandas.DataFrame`, with one plain value in each cell.

    Args:
        predictions: From `Predictor.predict`, or the `predictions` of `onchip.predict`.

    Returns:
        A list for each key. Lists of labels are joined by `;`. Each class has a column
        `probability_NAME`, which stand in for `probabilities`, `top` and `confidences`.
    """
    rows = [
        {
            key: ";".join(value) if isinstance(value, list) else value
            for key, value in prediction.items()
            if key not in ("probabilities", "top", "confidences")
        }
        | {f"probability_{name}": p for name, p in prediction["probabilities"].items()}
        for prediction in predictions
    ]
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: [row.get(key) for row in rows] for key in keys}
