"""`onchip.load`."""

import dataclasses
import os
from typing import Any

from onchip.inference.source import ModelSource
from onchip.runtime.predictor import Predictor


def load(
    run: Any,
    *,
    device: str = "auto",
    precision: str = "auto",
    model: Any = None,
    pixels: str | None = None,
    model_classes: Any = None,
    model_config: str | os.PathLike[str] | None = None,
) -> Predictor:
    """Load a model onto one device and compile it, to predict many times.

    Args:
        run: A run folder, a model file, a Keras model or a pretrained model's name. An ONNX export
            or a bundle runs in ONNX Runtime, on the CPU.
        device: "auto", "cpu", "gpu" or "tpu". Of several devices, the first is used.
        precision: "auto", "float32", "bfloat16" or "float16".
        model: An instance of your own Flax module, if the run trained one.
        pixels: For a Keras file, the scale of its input, such as "0..1".
        model_classes: For a Keras file, the class of each output: a list or a file.
        model_config: For a Keras file of weights alone, its layers: a JSON file or a recipe.

    Returns:
        An object with `classes`, `predict(images, top=1)`, `explain(images)` and `embed(images)`.
    """
    source = ModelSource(run, model, pixels, model_classes, model_config)
    target = source.target(device, None, precision)
    first = target and dataclasses.replace(target, devices=target.devices[:1])
    predictor = source.predictor(source.load()[0], first)
    predictor.forward.warm_up(1)
    return predictor
