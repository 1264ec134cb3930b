"""Writes a model as ONNX by translating the operations that JAX traces, and runs the file."""

import json
from collections.abc import Iterator
from typing import Any

import jax

from onchip.exporting.interface import INNER_VALUES, Function, Runner
from onchip.exporting.quantize import Candidate, Quantization
from onchip.runs.formats import dump_json
from onchip.runs.model import Model, ModelCard
from onchip.runtime.errors import InputError
from onchip.runtime.extras import optional
from onchip.runtime.onnx_file import INPUT

MAX_BYTES = 2_000_000_000
"""A protocol buffer holds no more."""


def convert(model: Model, function: Function) -> bytes:
    """The model without metadata. `function` must be built with `Compute(plain=True)`."""
    optional("onnx"), optional("onnxruntime")
    from onchip.exporting.onnx.translate import translate

    variables = model.params, model.state
    if sum(weight.nbytes for weight in jax.tree.leaves(variables)) > MAX_BYTES:
        raise InputError("This model is over 2 GB, which one ONNX file cannot hold.")
    return translate(function, variables, model.card.preprocess.shape).SerializeToString()


def int8_candidates(content: bytes, job: Quantization) -> Iterator[Candidate]:
    from onchip.exporting.onnx.int8 import candidates

    return candidates(content, job)


def add_metadata(content: bytes, card: ModelCard, metadata: dict[str, Any]) -> bytes:
    """The finished file, whose inner values are no longer outputs."""
    from onchip.exporting.onnx.int8 import with_int8_reference

    onnx, names = optional("onnx"), json.dumps([c.name for c in card.classes])
    proto = onnx.load_from_string(content)
    with_int8_reference(proto)
    inner = [output for output in proto.graph.output if output.name in INNER_VALUES]
    metadata = metadata | {"inner_values": [output.name for output in inner]}
    for output in inner:
        proto.graph.output.remove(output)
    text = dump_json(metadata, indent=None).decode()
    onnx.helper.set_model_props(proto, {"classes": names, "onchip": text})
    return _checked(proto)


def with_resizing(content: bytes, card: ModelCard) -> tuple[bytes, bytes]:
    """The model for images of any size, and a copy that also outputs the resized image."""
    from onchip.exporting.onnx.resize import RESIZED, add_resizing

    proto = optional("onnx").load_from_string(content)
    add_resizing(proto, card.preprocess)
    content = _checked(proto)
    proto.graph.output.add(name=RESIZED)
    return content, proto.SerializeToString()


def _checked(proto: Any) -> bytes:
    content = proto.SerializeToString()
    optional("onnx").checker.check_model(content, full_check=True)
    return content


def load(content: bytes) -> Runner:
    runtime = optional("onnxruntime")
    options = runtime.SessionOptions()
    # Several sessions are open at once, and one's idle threads must not take the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return Runner(lambda x: session.run(None, {INPUT: x}), f"ONNX Runtime {runtime.__version__}")
