"""ONNX Runtime, with all its graph optimisations, on PyTorch's export of the model."""

import io
import tempfile
from pathlib import Path

import onnxruntime
import torch

from benchmarks.cases import Case, normalised
from benchmarks.frameworks import Runner
from benchmarks.frameworks.torch_models import model_for
from onchip.hardware.host import usable_cores


def prepare(case: Case, variant: str, device: str, batch: int) -> Runner:
    recipe, file = case.settings(batch, device), io.BytesIO()
    images = normalised(case.examples(batch)[0], recipe).transpose(0, 3, 1, 2).copy()
    model = model_for(recipe, case.shape, case.classes).eval()
    # Opset 20 has GELU and LayerNorm as single operators.
    with torch.no_grad():
        example = (torch.from_numpy(images),)
        torch.onnx.export(model, example, file, input_names=["x"], opset_version=20, dynamo=False)
    exported = _quantised(file.getvalue()) if variant == "int8" else file.getvalue()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    # Its threads spin during a call, but must not take the next framework's cores after it.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(exported, options, ["CPUExecutionProvider"])

    def advance(steps: int) -> int:
        for _ in range(steps):
            session.run(None, {"x": images})
        return steps * batch

    return Runner(advance, {"precision": "int8" if variant == "int8" else "float32"})


def _quantised(exported: bytes) -> bytes:
    """With int8 matrix products, whose inputs are scaled as they arrive."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        quantize_dynamic(onnx.load_from_string(exported), path, op_types_to_quantize=["MatMul"])
        return path.read_bytes()
