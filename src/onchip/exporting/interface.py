"""What every export takes, gives and stores, whatever its format."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from onchip.data.augment import to_input
from onchip.models.network import Network, to_logits
from onchip.runs.model import Model, Variables
from onchip.runtime.errors import InputError
from onchip.runtime.label_space import AnomalySpace, LabelSpace
from onchip.runtime.onnx_file import DISTANCE, FEATURES, HEATMAP, REFER, SCORE, UNKNOWN

OUTPUT_SCOPE = "onchip_outputs"
"""The JAX name scope of all that follows the logits. It gets no integer arithmetic."""
INNER_VALUES = (FEATURES,)
"""An ONNX file computes these, but does not list them among its outputs."""

Function = Callable[[Variables, jax.Array], dict[str, jax.Array]]
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Runner:
    """A file that is open in its runtime."""

    run: Callable[[np.ndarray], list[np.ndarray]]
    """From a batch of pixels to the outputs, ordered as by `in_order`."""
    runtime: str


def export_function(
    model: Model, network: Network, with_unknown: bool, inner: bool = False
) -> Function:
    """What an export computes, from pixels between 0 and 255 to its outputs by name.

    With `inner`, they include the `INNER_VALUES` and the heat map, if `network` has them.
    """
    card, space, reference = model.card, model.card.label_space, model.reference
    if with_unknown and reference is None:
        raise InputError(
            "This model stores no training features, so it cannot tell unknown images.",
            "Train it again with validation images, or leave out --unknown.",
        )

    def function(variables: Variables, pixels: jax.Array) -> dict[str, jax.Array]:
        values, extras, _ = network.apply(
            *variables, to_input(pixels, card.preprocess), None, False
        )
        with jax.named_scope(OUTPUT_SCOPE):
            logits = to_logits(values, card.head)
            outputs = {space.output_name: _activate(space, logits)}
            if with_unknown and reference:
                distance = reference.distances(extras["features"].astype(np.float32))
                outputs |= {UNKNOWN: distance > reference.threshold, DISTANCE: distance}
            if space.refers:
                referred = space.referred(outputs[space.output_name])
                outputs[REFER] = referred | outputs[UNKNOWN] if with_unknown else referred
            if isinstance(space, AnomalySpace):
                outputs[SCORE] = space.scores(logits)
        if inner and HEATMAP in extras:
            outputs[HEATMAP] = extras[HEATMAP]
        if inner and "features" in extras:
            outputs[FEATURES] = extras["features"].astype(np.float32)
        return outputs

    return function


def _activate(space: LabelSpace, logits: jax.Array) -> jax.Array:
    """`space.activate`, less `space.offset`, in operations that the converters know."""
    if space.activation == "linear":
        return logits * space.value_std + (space.value_mean - space.offset)
    return getattr(jax.nn, space.activation)(logits / space.temperature)


def output_names(space: LabelSpace, with_unknown: bool, heatmap: bool = False) -> list[str]:
    """The outputs of an export, in order. With `heatmap`, an anomaly model's end with that."""
    of_anomalies = [SCORE, *[HEATMAP] * heatmap] * isinstance(space, AnomalySpace)
    return [
        space.output_name,
        *[UNKNOWN, DISTANCE] * with_unknown,
        *[REFER] * space.refers,
        *of_anomalies,
    ]


def in_order(outputs: Mapping[str, T]) -> dict[str, T]:
    """The main output first, and the inner values last."""
    names = UNKNOWN, DISTANCE, REFER, SCORE, HEATMAP, *INNER_VALUES
    places = {name: place for place, name in enumerate(names)}
    return dict(sorted(outputs.items(), key=lambda pair: places.get(pair[0], -1)))


def metadata(model: Model, with_unknown: bool) -> dict[str, Any]:
    """What an export of any format stores as JSON."""
    card = model.card
    # The scaling of pixels is inside the export.
    preprocess = dataclasses.replace(card.preprocess, mean=(0.0,), std=(1.0,))
    values: dict[str, Any] = {
        "classes": list(map(dataclasses.asdict, card.classes)),
        "preprocess": dataclasses.asdict(preprocess),
        **card.label_space.metadata(),
    }
    if with_unknown and model.reference:
        values["unknown_threshold"] = model.reference.threshold
    return values
