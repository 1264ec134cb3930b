"""Writes a model as .tflite with LiteRT's converter, quantises it, and runs it in LiteRT."""

import functools
import io
import zipfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onchip.core.errors import InputError
from onchip.core.extras import optional
from onchip.exporting.interface import INPUT, Function, Runner, in_order
from onchip.exporting.trace import Op, Program, Tensor, trace
from onchip.runs.model import Model, ModelCard

SIGNATURE = "serving_default"
FIX = "Export it --to onnx."


def _gelu(x: jax.Array, approximate: str) -> jax.Array:
    return jax.nn.gelu(x, approximate=False)


# The converter knows these two by the names that PyTorch's exporter gives them.
FUSED = {
    "gelu": functools.partial(lax.composite(_gelu, "aten.gelu.default"), approximate="none"),
    "hard_swish": lax.composite(jax.nn.hard_swish, "aten.hardswish.default"),
}


def convert(model: Model, function: Function) -> bytes:
    """The model for one image at a time. `function` must be built with `Compute(plain=True)`."""
    optional("ai_edge_litert"), optional("litert_converter")
    from litert_converter.mlir import ir, passmanager
    from litert_converter.mlir._mlir_libs import converter_api_ext as converter

    shape = (1, *model.card.preprocess.shape)
    program = trace(function, (model.params, model.state), shape, FUSED)
    exporter = jax.export.export(jax.jit(functools.partial(_replay, program)), platforms=["cpu"])
    text = exporter(jax.ShapeDtypeStruct(shape, jnp.float32)).mlir_module()
    context = ir.Context()
    converter.prepare_mlir_context(context)
    try:
        with context, ir.Location.unknown():
            module, config = ir.Module.parse(text), converter.ConvertToTFLConfig()
            converter.set_signature(
                module.operation, SIGNATURE, [INPUT], [*in_order(program.outputs)]
            )
            converter.run_convert_to_tfl_passes(module, passmanager.PassManager(), config)
            return converter.export_flatbuffer_to_bytes(module.operation)
    except (ValueError, RuntimeError, ir.MLIRError) as error:
        reason = str(error).rpartition("error: ")[2].partition("\n")[0]
        raise InputError(f"LiteRT cannot convert this model: {reason:.300}.", FIX) from None


def _replay(program: Program, pixels: jax.Array) -> list[jax.Array]:
    known = {program.input: pixels}
    for op in program.ops:
        with jax.named_scope(op.scope or "model"):
            results = _run(op, [known[x] if isinstance(x, Tensor) else x for x in op.inputs])
        known |= zip(op.outputs, results, strict=True)
    return [known[tensor] for tensor in in_order(program.outputs).values()]


def _run(op: Op, inputs: list[Any]) -> list[Any]:
    if op.name in FUSED:
        return [FUSED[op.name](*inputs)]
    if op.name == "dot_general":
        x, kernel = inputs
        # The converter fails on a dense layer whose input has axes of size 1.
        if kernel.ndim == 2 and op.params["dimension_numbers"] == (((x.ndim - 1,), (0,)), ((), ())):
            return [(x.reshape(-1, len(kernel)) @ kernel).reshape(op.outputs[0].shape)]
    if op.name == "mul" and (constants := [x for x in inputs if isinstance(x, np.ndarray)]):
        # It also fails to fold a convolution's gain, unless that is broadcast from a vector.
        (x,), gain = (x for x in inputs if x is not constants[0]), constants[0]
        if gain.ndim and gain.size == gain.shape[-1] == x.shape[-1]:
            return [x * lax.broadcast_in_dim(gain.ravel(), x.shape, [x.ndim - 1])]
    results = op.primitive.bind(*inputs, **op.primitive.get_bind_params(op.params))
    return results if op.primitive.multiple_results else [results]


def add_metadata(content: bytes, card: ModelCard, metadata: bytes) -> bytes:
    """Append a zip archive, which is where LiteRT's tools keep the files that go with a model."""
    names = "".join(" ".join(c.name.splitlines()) + "\n" for c in card.classes)
    file = io.BytesIO(content)
    file.seek(0, io.SEEK_END)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo("labels.txt"), names)
        archive.writestr(zipfile.ZipInfo("onchip.json"), metadata)
    return file.getvalue()


def load(content: bytes) -> Runner:
    litert = optional("ai_edge_litert")
    from ai_edge_litert.interpreter import Interpreter

    try:
        interpreter = Interpreter(model_content=content)
        interpreter.allocate_tensors()
        signature = interpreter.get_signature_runner()
    except (ValueError, RuntimeError) as error:
        raise InputError(f"LiteRT cannot run this model: {str(error).strip():.300}", FIX) from None

    def run(pixels: np.ndarray) -> list[np.ndarray]:
        rows = [in_order(signature(**{INPUT: image[None]})).values() for image in pixels]
        return [np.concatenate(output) for output in zip(*rows, strict=True)]

    return Runner(run, f"LiteRT {litert.__version__}")
