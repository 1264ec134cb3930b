"""Converts a model to one of the formats, and checks the result in that format's runtime."""

import dataclasses
from typing import Any

from onchip.exporting import interface, litert, onnx, quantize, verify
from onchip.models.loading import network_builder
from onchip.ops.context import Compute
from onchip.runs.formats import dump_json
from onchip.runs.model import Model


@dataclasses.dataclass(frozen=True)
class Export:
    content: bytes
    outputs: list[str]
    runner: interface.Runner
    checks: dict[str, Any]
    """What was measured, as keys of the result of `onchip.export`."""


def export_model(
    model: Model,
    module: Any,
    kind: str,
    *,
    any_size: bool,
    unknown: bool,
    int8: quantize.Quantization | None,
    run: str | None,
) -> Export:
    """Make a checked file.

    Args:
        model: The weights and their card.
        module: The user's Flax module, if the weights are for one.
        kind: "onnx", "tflite", "keras" or "h5".
        any_size: Put the resizing inside an ONNX file.
        unknown: Add the outputs that tell unknown images.
        int8: What to quantise an ONNX or LiteRT file with, if it is to be quantised.
        run: The checksum of the model's file, if it belongs to a run.

    Returns:
        The file's content, its outputs' names, the file in its runtime, and the checks' results.
    """
    card, build = model.card, network_builder(model.card, module)
    network = build(Compute())
    network.check_fit(model.params, model.state)
    reference = interface.export_function(model, network, unknown)
    metadata = interface.metadata(model, unknown)
    outputs = interface.output_names(card.label_space, unknown, heatmap=kind == "onnx")
    if kind in ("keras", "h5"):
        from onchip.exporting import keras

        write = keras.to_keras if kind == "keras" else keras.to_h5
        runner = keras.load(content := write(model, dump_json(metadata, indent=None)), f".{kind}")
        return Export(content, outputs[:1], runner, _check(model, reference, runner))
    writer, metadata = (
        onnx if kind == "onnx" else litert,
        metadata | {"run": run, "baseline": model.baseline},
    )
    function = interface.export_function(model, build(Compute(plain=True)), unknown, kind == "onnx")
    converted = writer.convert(model, function)
    content = writer.add_metadata(converted, card, metadata | {"precision": "float32"})
    checks = _check(model, reference, runner := writer.load(content))
    if int8:
        metadata |= {"precision": "int8"}
        candidates = (
            dataclasses.replace(c, content=writer.add_metadata(c.content, card, metadata))
            for c in writer.int8_candidates(converted, int8)
        )
        content, measured = quantize.choose(int8, content, candidates, writer.load)
        checks, runner = checks | measured, writer.load(content)
    if any_size:
        content, for_check = onnx.with_resizing(content, card)
        verify.compare_resizing(card, runner, onnx.load(for_check))
        runner = onnx.load(content)
    return Export(content, outputs, runner, checks)


def _check(model: Model, reference: interface.Function, runner: interface.Runner) -> dict[str, Any]:
    difference = verify.compare_with_model(model, reference, runner)
    return {"runtime": runner.runtime, "largest_difference": difference}
