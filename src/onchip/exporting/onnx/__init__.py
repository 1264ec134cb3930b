"""Writes a model as ONNX by translating the operations that JAX traces, and runs the file."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from onchip.core.errors import InputError
from onchip.core.extras import optional
from onchip.data.augment import to_input
from onchip.models.network import Network, to_logits
from onchip.runs.model import Model

MAX_BYTES = 2_000_000_000
"""A protocol buffer holds no more."""


def write(model: Model, network: Network, metadata: bytes, path: Path) -> None:
    """`network` must be built with `Compute(plain=True)`."""
    onnx, card = optional("onnx"), model.card
    optional("onnxruntime")
    from onchip.exporting.onnx.translate import translate

    if sum(weight.nbytes for weight in (model.params | model.state).values()) > MAX_BYTES:
        raise InputError("This model is over 2 GB, which one ONNX file cannot hold.")

    def forward(weights: Any, pixels: jax.Array) -> jax.Array:
        params, state = weights
        outputs = network.apply(params, state, to_input(pixels, card.preprocess), None, False)[0]
        logits = to_logits(outputs, card.head)
        return logits if card.temperature == 1 else logits / card.temperature

    proto = translate(forward, (model.params, model.state), card.preprocess.shape)
    names = json.dumps([c.name for c in card.classes])
    onnx.helper.set_model_props(proto, {"classes": names, "onchip": metadata.decode()})
    content = proto.SerializeToString()
    onnx.checker.check_model(content, full_check=True)
    path.write_bytes(content)


def load(path: Path) -> tuple[Callable[[np.ndarray], np.ndarray], str]:
    """The file as a function of pixels, and the runtime's name."""
    runtime = optional("onnxruntime")
    session = runtime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return lambda pixels: session.run(None, {"pixels": pixels})[
        0
    ], f"ONNX Runtime {runtime.__version__}"
