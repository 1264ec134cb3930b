"""Writes a model as .tflite with LiteRT's converter, quantises it, and runs it in LiteRT."""

import contextlib
import functools
import io
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onchip.exporting import litert_converter, quantize
from onchip.exporting.interface import OUTPUT_SCOPE, Function, Runner, in_order
from onchip.exporting.litert_metadata import add_metadata as add_metadata
from onchip.exporting.quantize import Candidate, Quantization
from onchip.exporting.trace import Op, Program, Tensor, trace
from onchip.runs.model import Model
from onchip.runtime.errors import InputError
from onchip.runtime.extras import optional
from onchip.runtime.onnx_file import INPUT

SIGNATURE = "serving_default"
WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")


def _gelu(x: jax.Array, approximate: str) -> jax.Array:
    return jax.nn.gelu(x, approximate=False)


# The converter knows these two by the names that PyTorch's exporter gives them.
FUSED = {
    "gelu": functools.partial(lax.composite(_gelu, "aten.gelu.default"), approximate="none"),
    "hard_swish": lax.composite(jax.nn.hard_swish, "aten.hardswish.default"),
}


def convert(model: Model, function: Function) -> bytes:
    """The model for one image at a time. `function` must be built with `Compute(plain=True)`."""
    optional("ai_edge_litert")
    shape = (1, *model.card.preprocess.shape)
    program = trace(function, (model.params, model.state), shape, FUSED)
    exporter = jax.export.export(jax.jit(functools.partial(_replay, program)), platforms=["cpu"])
    text = exporter(jax.ShapeDtypeStruct(shape, jnp.float32)).mlir_module()
    return litert_converter.to_flatbuffer(text, SIGNATURE, INPUT, [*in_order(program.outputs)])


def _replay(program: Program, pixels: jax.Array) -> list[jax.Array]:
    known = {program.input: pixels}
    for op in program.ops:
        with jax.named_scope(OUTPUT_SCOPE if OUTPUT_SCOPE in op.scope else "model"):
            results = _run(op, [known[x] if isinstance(x, Tensor) else x for x in op.inputs])
        known |= zip(op.outputs, results, strict=True)
    # MediaPipe takes every output for a row of float scores.
    outputs = (known[tensor] for tensor in in_order(program.outputs).values())
    with jax.named_scope(OUTPUT_SCOPE):
        return [x if x.ndim == 2 else x.astype(jnp.float32)[:, None] for x in outputs]


def _run(op: Op, inputs: list[Any]) -> list[Any]:
    if op.name in FUSED:
        return [FUSED[op.name](*inputs)]
    if op.name == "dot_general":
        x, kernel = inputs
        dense = kernel.ndim == 2 and op.params["dimension_numbers"] == (
            ((x.ndim - 1,), (0,)),
            ((), ()),
        )
        if dense and x.ndim == 4:  # The converter fails on this product if the image is 1x1.
            axes = "NHWC", "HWIO", "NHWC"
            return [
                lax.conv_general_dilated(
                    x, kernel[None, None], (1, 1), "VALID", dimension_numbers=axes
                )
            ]
    if op.name == "mul" and (constants := [x for x in inputs if isinstance(x, np.ndarray)]):
        # It also fails to fold a convolution's gain, unless that is broadcast from a vector.
        (x,), gain = (x for x in inputs if x is not constants[0]), constants[0]
        if gain.ndim and gain.size == gain.shape[-1] == x.shape[-1]:
            return [x * lax.broadcast_in_dim(gain.ravel(), x.shape, [x.ndim - 1])]
    results = op.primitive.bind(*inputs, **op.primitive.get_bind_params(op.params))
    return results if op.primitive.multiple_results else [results]


def int8_candidates(content: bytes, job: Quantization) -> Iterator[Candidate]:
    """The int8 versions of a file, made with LiteRT's quantiser."""
    optional("litert_quantizer")
    sizes, kinds = _layers(content)
    large = quantize.large_layers(sizes, quantize.FLOAT16_SHARES[0])
    if (
        sum(size for name, size in sizes.items() if kinds[name] == "CONV_2D")
        > sum(sizes.values()) / 4
    ):
        yield Candidate.integer(
            _quantize(content, _static, job.calibration), len(sizes), len(sizes), True
        )
    made = _quantize(content, functools.partial(_large_layers, large, kinds, dynamic=True))
    yield Candidate.integer(made, len(large), len(sizes), False)
    for share in quantize.FLOAT16_SHARES:
        large = quantize.large_layers(sizes, share)
        made = _quantize(content, functools.partial(_large_layers, large, kinds, dynamic=False))
        yield Candidate.weights_only(made, len(large), len(sizes))


def _layers(content: bytes) -> tuple[dict[str, int], dict[str, str]]:
    """The size of the kernel and the operator of each layer, by the name of its result."""
    from litert_quantizer.utils import tfl_flatbuffer_utils as utils

    model, sizes, kinds = utils.read_model(bytearray(content)), {}, {}
    tensors = model.subgraphs[0].tensors
    for op in model.subgraphs[0].operators:
        kind = utils.TFL_OP_CODE_TO_NAME.get(model.operatorCodes[op.opcodeIndex].builtinCode)
        if kind in WEIGHTED and model.buffers[tensors[op.inputs[1]].buffer].data is not None:
            name = tensors[op.outputs[0]].name.decode()
            sizes[name], kinds[name] = int(np.prod(tensors[op.inputs[1]].shape)), kind
    return sizes, kinds


def _quantize(content: bytes, configure: Callable[[Any], None], calibration: Any = None) -> bytes:
    from litert_quantizer.quantizer import Quantizer

    configure(quantizer := Quantizer(bytearray(content)))
    images = [
        {INPUT: x[None].astype(np.float32)} for x in (() if calibration is None else calibration)
    ]
    # It has no setting that turns off all of its progress bars.
    with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
        ranges = quantizer.calibrate({SIGNATURE: images}, num_threads=1)
        return bytes(quantizer.quantize(ranges, enable_progress_report=False).quantized_model)


def _static(quantizer: Any) -> None:
    """All in integers but the input, the outputs, and a last layer that was fused with those."""
    ends = f"{OUTPUT_SCOPE}|{SIGNATURE}"
    quantizer.add_static_config(".*", "*", 8, 8)
    quantizer.update_quantization_recipe(ends, "*", algorithm_key="no_quantize")
    quantizer.add_dynamic_config(ends, "FULLY_CONNECTED", 8)


def _large_layers(large: set[str], kinds: dict[str, str], quantizer: Any, dynamic: bool) -> None:
    """The layers in `large` get int8 weights, and the others float16."""
    for kind in WEIGHTED:
        quantizer.add_weight_only_config(".*", kind, 16, algorithm_key="float_casting")
    add = quantizer.add_dynamic_config if dynamic else quantizer.add_weight_only_config
    for name in sorted(large):
        add(f"^{re.escape(name)};", kinds[name], 8)


def load(content: bytes) -> Runner:
    litert = optional("ai_edge_litert")
    from ai_edge_litert.interpreter import Interpreter

    try:
        interpreter = Interpreter(model_content=content)
        interpreter.allocate_tensors()
        signature = interpreter.get_signature_runner()
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"LiteRT cannot run this model: {str(error).strip():.300}", "Export it --to onnx."
        ) from None

    def run(pixels: np.ndarray) -> list[np.ndarray]:
        rows = [in_order(signature(**{INPUT: image[None]})).values() for image in pixels]
        main, *others = (np.concatenate(output) for output in zip(*rows, strict=True))
        return [main, *(output[:, 0] for output in others)]

    return Runner(run, f"LiteRT {litert.__version__}")
