"""The int8 versions of an ONNX model, made with ONNX Runtime's quantiser."""

import contextlib
import logging
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime import quantization

from onchip.exporting import quantize
from onchip.exporting.interface import OUTPUT_SCOPE
from onchip.exporting.quantize import Candidate, Quantization
from onchip.runtime.onnx_file import INPUT

WEIGHTED = ("Conv", "Gemm", "MatMul")
BETWEEN_LAYERS = ("Add", "Relu", "Clip", "MaxPool", "Concat")
PROBED_AT_ONCE = 4
MAX_COMPENSATED_INPUTS = 4096
CPU = ["CPUExecutionProvider"]


def candidates(content: bytes, job: Quantization) -> Iterator[Candidate]:
    """Convolutional networks get fixed ranges. Others, as ONNX Runtime advises, do not."""
    with tempfile.TemporaryDirectory() as folder:
        path, model = Path(folder, "model.onnx"), onnx.load_from_string(content)
        sizes = _sizes(model)
        convolutions = sum(sizes[n.name] for n in _layers(model) if n.op_type == "Conv")
        static = convolutions > sum(sizes.values()) / 4
        model = _fold(content, path) if convolutions else model
        sizes = _sizes(model)
        large = quantize.large_layers(sizes, quantize.FLOAT16_SHARES[0])
        ranked = _by_sensitivity(model, job.calibration)
        counts = {int(share * len(ranked)) for share in quantize.FLOAT_LAYER_SHARES if ranked}
        for count in sorted(counts):
            with _no_logging():
                _quantize(model, path, ranked[:count], job.calibration if static else None)
            made = _compress_weights(onnx.load(path), large, {})
            yield Candidate.integer(made, len(ranked) - count, len(sizes), static)
    moments = _second_moments(model, large, job.calibration)
    for share in quantize.FLOAT16_SHARES:
        large = quantize.large_layers(sizes, share)
        yield Candidate.weights_only(
            _compress_weights(_copy(model), large, moments), len(large), len(sizes)
        )


def _copy(model: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.load_from_string(model.SerializeToString())


@contextlib.contextmanager
def _no_logging() -> Iterator[None]:
    """The quantiser logs advice to the root logger, which would then add a handler to itself."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, pixels: np.ndarray) -> None:
        self._inputs = ({INPUT: image[None].astype(np.float32)} for image in pixels)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)


def _quantize(
    model: onnx.ModelProto, path: Path, in_float: list[str], calibration: np.ndarray | None
) -> None:
    layers = {layer.name for layer in _layers(model)}
    excluded = in_float + [
        node.name
        for node in model.graph.node
        if node.name.startswith(OUTPUT_SCOPE)
        or (node.op_type in WEIGHTED and node.name not in layers)
    ]
    # With 8-bit weights, sums overflow on x86 processors that lack VNNI. These have 7 bits.
    settings = {"per_channel": True, "reduce_range": True, "nodes_to_exclude": excluded}
    if calibration is None:
        quantization.quantize_dynamic(_copy(model), path, ["MatMul"], **settings)
        return
    quantization.quantize_static(
        _copy(model),
        path,
        _Reader(calibration),
        op_types_to_quantize=[*WEIGHTED, *BETWEEN_LAYERS],
        activation_type=quantization.QuantType.QUInt8,
        **settings,
    )


def _inputs_of(
    model: onnx.ModelProto, layers: list[Any], pixels: np.ndarray
) -> Iterator[dict[str, np.ndarray]]:
    """For a few images at a time, each layer's input as (positions, channels)."""
    if not layers:
        return
    probe, names = _copy(model), list(dict.fromkeys(layer.input[0] for layer in layers))
    for name in names:
        probe.graph.output.add(name=name)
    session = onnxruntime.InferenceSession(probe.SerializeToString(), providers=CPU)
    for start in range(0, len(pixels), PROBED_AT_ONCE):
        batch = pixels[start : start + PROBED_AT_ONCE].astype(np.float32)
        values = dict(zip(names, session.run(names, {INPUT: batch}), strict=True))
        moved = (
            np.moveaxis(values[n.input[0]], 1 if n.op_type == "Conv" else -1, -1) for n in layers
        )
        yield {n.name: x.reshape(-1, x.shape[-1]) for n, x in zip(layers, moved, strict=True)}


def _by_sensitivity(model: onnx.ModelProto, pixels: np.ndarray) -> list[str]:
    """The layers, first those whose input has the widest range for its channels' usual spread."""
    layers = [layer for layer in _layers(model) if not layer.name.startswith(OUTPUT_SCOPE)]
    inputs = next(_inputs_of(model, layers, pixels), {})
    return sorted(inputs, key=lambda n: inputs[n].std(0).mean() / max(np.ptp(inputs[n]), 1e-30))


def _second_moments(
    model: onnx.ModelProto, names: set[str], pixels: np.ndarray
) -> dict[str, np.ndarray]:
    """`x.T @ x` of the input of each layer in `names` that is dense or a 1x1 convolution."""
    shapes = {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}

    def suits(layer: Any) -> bool:
        shape, convolution = shapes[layer.input[1]], layer.op_type == "Conv"
        grouped = any(a.name == "group" and a.i > 1 for a in layer.attribute)
        dense = not grouped and shape[2:] == ((1, 1) if convolution else ())
        return layer.name in names and dense and shape[convolution] <= MAX_COMPENSATED_INPUTS

    moments: dict[str, Any] = {}
    for inputs in _inputs_of(model, list(filter(suits, _layers(model))), pixels):
        for name, x in inputs.items():
            moments[name] = moments.get(name, 0) + x.T @ x
    return moments


def round_compensated(kernel: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Round an (inputs, outputs) kernel row by row, and let later rows make up for each error.

    This is GPTQ (Frantar et al., 2022). It works because a layer's inputs are correlated.
    """
    damping = (0.05 * np.diag(moments).mean() + 1e-30) * np.eye(len(moments))
    upper = np.linalg.cholesky(np.linalg.inv(moments + damping)).T
    shares = (upper / np.diag(upper)[:, None]).T.astype(np.float32)
    rounded, errors = np.empty(kernel.shape, np.int8), np.empty(kernel.shape, np.float32)
    for row in range(len(kernel)):
        wanted = kernel[row] - shares[row, :row] @ errors[:row]
        rounded[row] = np.clip(np.rint(wanted), -127, 127)
        errors[row] = wanted - rounded[row]
    return rounded


def _fold(content: bytes, path: Path) -> onnx.ModelProto:
    """The model with BatchNorm folded into its convolutions, in standard operators only."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(content, options, providers=CPU)
    model = onnx.load(path)
    standard = [opset for opset in model.opset_import if not opset.domain]
    del model.opset_import[:]
    model.opset_import.extend(standard)
    biases = {node.input[2] for node in model.graph.node if node.op_type == "Gemm"}
    for tensor in model.graph.initializer:
        if tensor.name in biases:
            del tensor.dims[:-1]  # The quantiser takes a vector only.
    return model


def _layers(model: onnx.ModelProto) -> list[Any]:
    """The nodes that multiply by a constant float kernel."""
    constants = {t.name for t in model.graph.initializer if t.data_type == t.FLOAT}
    return [n for n in model.graph.node if n.op_type in WEIGHTED and n.input[1] in constants]


def _sizes(model: onnx.ModelProto) -> dict[str, int]:
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    return {layer.name: sizes[layer.input[1]] for layer in _layers(model)}


def with_int8_reference(model: onnx.ModelProto) -> None:
    """Store the training images' features in `model` as int8, as the run does. Nothing is lost."""
    layers = [layer for layer in _layers(model) if layer.name.startswith(OUTPUT_SCOPE)]
    _store_kernels(model, layers, {layer.name for layer in layers}, {})


def _compress_weights(
    model: onnx.ModelProto, large: set[str], moments: dict[str, np.ndarray]
) -> bytes:
    layers = [layer for layer in _layers(model) if not layer.name.startswith(OUTPUT_SCOPE)]
    _store_kernels(model, layers, large, moments)
    return model.SerializeToString()


def _store_kernels(
    model: onnx.ModelProto, layers: list[Any], large: set[str], moments: dict[str, np.ndarray]
) -> None:
    """Store the kernels of float `layers` as int8 if they are in `large`, and otherwise as float16.

    A runtime computes Cast and Mul once, when it loads the file. It would run DequantizeLinear for
    every image.
    """
    graph, nodes = model.graph, []
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for name, layer in {layer.input[1]: layer for layer in layers}.items():
        kernel = numpy_helper.to_array(constants[name])
        inputs = tuple(range(1, kernel.ndim)) if layer.op_type == "Conv" else -2
        step = np.maximum(np.abs(kernel).max(inputs, keepdims=True), 1e-30) / np.float32(127)
        if layer.name not in large:
            stored = (kernel / step).astype(np.float16)
        elif layer.name not in moments:
            stored = np.rint(kernel / step).astype(np.int8)
        elif layer.op_type == "Conv":
            stored = round_compensated((kernel / step)[:, :, 0, 0].T, moments[layer.name]).T[
                ..., None, None
            ]
        else:
            stored = round_compensated(kernel / step, moments[layer.name])
        constants[name].CopyFrom(numpy_helper.from_array(stored, f"{name}_stored"))
        graph.initializer.append(numpy_helper.from_array(step, f"{name}_step"))
        cast = helper.make_node(
            "Cast", [f"{name}_stored"], [f"{name}_steps"], to=onnx.TensorProto.FLOAT
        )
        nodes += [cast, helper.make_node("Mul", [f"{name}_steps", f"{name}_step"], [name])]
    for node in reversed(nodes):
        graph.node.insert(0, node)
