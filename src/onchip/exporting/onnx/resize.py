"""Puts `decode.fit` in front of an ONNX model, so that it takes an image of any size."""

import math
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from onchip.exporting.onnx.builder import Builder, ints
from onchip.runtime.onnx_file import INPUT
from onchip.runtime.preprocess import Preprocess

RESIZED = "resized_pixels"
LUMA = np.array([[19595], [38470], [7471]], np.float32) / 65536
"""Pillow's weights of red, green and blue. Their sum with 8-bit values is exact in float32."""
FILTERS: dict[str, dict[str, Any]] = {
    "bilinear": {"mode": "linear"},
    "bicubic": {"mode": "cubic", "cubic_coeff_a": -0.5},
}


def add_resizing(model: onnx.ModelProto, preprocess: Preprocess) -> None:
    """Change the input of `model` to uint8 RGB of (1, height, width, 3)."""
    g, graph = Builder(batch=1, prefix="resize_"), model.graph
    x = INPUT
    if preprocess.channels == 1:
        grey = g.node("MatMul", g.node("Cast", x, to=TensorProto.FLOAT), LUMA)
        rounded = g.node("Floor", g.node("Add", grey, np.array(0.5, np.float32)))
        x = g.node("Cast", rounded, to=TensorProto.UINT8)
    size, kept = g.node("Shape", INPUT, start=1, end=3), ints(preprocess.shape[:2])
    resized = _resized_size(g, size, preprocess)
    # Round takes a half to the even number, as Python does.
    spare = g.node("Cast", g.node("Sub", resized, kept), to=TensorProto.FLOAT)
    start = g.node("Round", g.node("Mul", spare, np.array(0.5, np.float32)))
    start = g.node("Cast", start, to=TensorProto.INT64)
    if preprocess.interpolation == "nearest":
        x = _nearest(g, x, size, resized, start, kept)
    else:
        sizes = g.node("Concat", ints([1, preprocess.channels]), resized, axis=0)
        x = g.node("Transpose", x, perm=[0, 3, 1, 2])
        settings = FILTERS[preprocess.interpolation]
        x = g.node("Resize", x, "", "", sizes, antialias=1, exclude_outside=1, **settings)
        x = g.node("Slice", x, start, g.node("Add", start, kept), ints([2, 3]))
        x = g.node("Transpose", x, perm=[0, 2, 3, 1])
    # The reshape tells a runtime the size, which lets it plan the rest of the model.
    x = g.node("Reshape", x, ints([1, *preprocess.shape]))
    g.nodes.append(helper.make_node("Cast", [x], [RESIZED], RESIZED, to=TensorProto.FLOAT))
    for node in graph.node:
        node.input[:] = [RESIZED if name == INPUT else name for name in node.input]
    nodes = [*g.nodes, *graph.node]
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)
    graph.initializer.extend(g.constants)
    image = helper.make_tensor_value_info(INPUT, TensorProto.UINT8, [1, "height", "width", 3])
    graph.input[0].CopyFrom(image)
    for output in graph.output:
        output.type.tensor_type.shape.dim[0].dim_value = 1


def _resized_size(g: Builder, size: str, preprocess: Preprocess) -> str:
    """`decode.resized_size`, as height and width."""
    least = ints(math.floor(side / preprocess.crop_fraction) for side in preprocess.shape[:2])
    if preprocess.fit == "squash":
        return g.constant(least)
    # Each side at the scale that fits the other. That is too short for one of them.
    scaled = g.node("Div", g.node("Mul", size, least[::-1]), g.node("Gather", size, ints([1, 0])))
    return g.node("Max", scaled, least)


def _nearest(g: Builder, x: str, size: str, resized: str, start: str, kept: np.ndarray) -> str:
    """The pixel under each new pixel's centre, found in whole numbers."""
    for axis, count in enumerate(kept):
        old, new, first = (g.node("Gather", both, ints([axis])) for both in (size, resized, start))
        twice_centres = g.node("Add", g.node("Add", first, first), 2 * ints(range(count)) + 1)
        sources = g.node("Div", g.node("Mul", twice_centres, old), g.node("Add", new, new))
        x = g.node("Gather", x, sources, axis=axis + 1)
    return x
