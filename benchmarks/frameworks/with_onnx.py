"""ONNX Runtime, with all its graph optimisations, on PyTorch's export of the model."""

import io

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
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    # Its threads spin during a call, but must not take the next framework's cores after it.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])

    def advance(steps: int) -> int:
        for _ in range(steps):
            session.run(None, {"x": images})
        return steps * batch

    return Runner(advance, {"precision": "float32"})
