"""Converts a model to one of the formats, and checks the result in that format's runtime."""

import dataclasses
from typing import Any

from onchip.exporting import interface, litert, onnx, verify
from onchip.models.loading import network_builder
from onchip.ops.context import Compute
from onchip.runs.model import Model


@dataclasses.dataclass(frozen=True)
class Export:
    content: bytes
    outputs: list[str]
    checks: dict[str, Any]
    """What was measured, as keys of the result of `onchip.export`."""


def export_model(model: Model, module: Any, kind: str, *, any_size: bool, unknown: bool) -> Export:
    """Make a checked file.

    Args:
        model: The weights and their card.
        module: The user's Flax module, if the weights are for one.
        kind: "onnx", "tflite", "keras" or "h5".
        any_size: Put the resizing inside an ONNX file.
        unknown: Add the outputs that tell unknown images.

    Returns:
        The file's content, the names of its outputs, and the results of the checks.
    """
    card, build = model.card, network_builder(model.card, module)
    network = build(Compute())
    network.check_fit(model.params, model.state)
    reference = interface.export_function(model, network, unknown)
    metadata = interface.metadata(model, unknown)
    outputs = [
        interface.OUTPUTS[card.task].name,
        *(interface.UNKNOWN, interface.DISTANCE) * unknown,
    ]
    if kind in ("keras", "h5"):
        from onchip.exporting import keras

        content = (keras.to_keras if kind == "keras" else keras.to_h5)(model, metadata)
        runner = keras.load(content, f".{kind}")
    else:
        function = interface.export_function(model, build(Compute(plain=True)), unknown)
        writer = onnx if kind == "onnx" else litert
        content = writer.add_metadata(writer.convert(model, function), card, metadata)
        runner = writer.load(content)
    checks: dict[str, Any] = {"runtime": runner.runtime}
    checks["largest_difference"] = verify.compare_with_model(model, reference, runner)
    if any_size:
        content, for_check = onnx.with_resizing(content, card)
        verify.compare_resizing(card, runner, onnx.load(for_check))
    return Export(content, outputs, checks)
