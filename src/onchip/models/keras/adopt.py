"""Turns a parsed Keras model into one of onchip's: images in, logits out, and a card."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from onchip.core.errors import InputError
from onchip.core.images import ImageClass, Preprocess
from onchip.core.notes import note
from onchip.core.validation import from_dict
from onchip.models.keras import KERAS, assume, layers, network
from onchip.models.keras.assume import KerasHints
from onchip.models.keras.graph import ONLY_IN_TRAINING, Graph, Layer, checked, refusal
from onchip.models.keras.parse import Parsed, Shape
from onchip.runs.model import Head, Model, ModelCard, Weights

HEADS = ("softmax", "log_softmax", "sigmoid")
SHAPING = {"Identity", "Reshape", "Flatten", "Permute", "Resizing", "CenterCrop", "RandomCrop"}
PASSIVE = ONLY_IN_TRAINING | SHAPING | {"ZeroPadding2D", "Cropping2D"}
"""Layers that leave the scale of the pixels as it is."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Metadata:
    """What an export says of itself."""

    format: int
    classes: tuple[ImageClass, ...]
    preprocess: Preprocess


def adopt(
    parsed: Parsed,
    weights_for: Callable[[dict[str, Any]], Weights] | None,
    hints: KerasHints,
    metadata: dict[str, Any] | None = None,
) -> Model:
    """`weights_for` gives values to the graph's variables; without it they are drawn afresh."""
    graph = parsed.graph
    own = from_dict(Metadata, metadata, "The file's metadata") if metadata else None
    _tidy(graph, hints)
    squashing = _remove_head(graph)
    preprocess, layout = assume.geometry(
        _sized(graph, parsed.shape) or input_shape(graph, hints), hints
    )
    _take_images(graph, layout, preprocess)
    built, result = layers.build(graph, preprocess.shape)
    variables = layers.variables(built)
    head = _head(graph, result, squashing)
    if weights_for:
        weights = weights_for(variables)
    else:
        weights = layers.fresh_weights(graph, preprocess.shape, hints.seed)
    if own and not hints.pixels:
        preprocess = own.preprocess
    else:
        mean, std = assume.scale(hints.pixels, *_likely_scale(graph, weights))
        preprocess = dataclasses.replace(preprocess, mean=mean, std=std)
    _fold_normalizations(graph, weights)
    params, state = network.divided(graph, variables, weights)
    if not params and hints.purpose == "train":
        raise InputError("Every layer of the Keras model is frozen.", "Pass --fine-tune.")
    if hints.pixels == "caffe":
        state |= _put_blue_first(graph)
    count = 2 if head == "sigmoid" else result[0]
    card = ModelCard(
        architecture=KERAS,
        options=graph.options(),
        head=head,
        classes=own.classes if own and hints.classes is None else assume.classes(count, hints),
        preprocess=preprocess,
    )
    return Model(card, params, state)


def input_shape(graph: Graph, hints: KerasHints) -> tuple[int, ...]:
    """For a Sequential that has no input yet: the data's images, flat if it starts with Dense."""
    if (shape := hints.image_shape()) is None:
        raise InputError("The model does not say what size it takes.", "Start it with keras.Input.")
    flat = _first(graph, ONLY_IN_TRAINING | {"Rescaling"})[1].kind == "Dense"
    return (int(np.prod(shape)),) if flat else shape


def _sized(graph: Graph, shape: Shape | None) -> Shape | None:
    """A model that takes any size, and resizes it, is best given that size at once."""
    layer = _first(graph, ONLY_IN_TRAINING | {"Rescaling"})[1]
    sides = layer.config.get("height"), layer.config.get("width")
    free = shape is not None and shape[:2] == (None, None) and layer.kind == "Resizing"
    return (*sides, *shape[2:]) if shape and free and set(map(type, sides)) == {int} else shape


def _first(graph: Graph, passing: frozenset[str] | set[str]) -> tuple[str, Layer]:
    names = [call.layer for call in graph.calls]
    name = next((name for name in names if graph.layers[name].kind not in passing), names[0])
    return name, graph.layers[name]


def _tidy(graph: Graph, hints: KerasHints) -> None:
    constrained = False
    for name, layer in graph.layers.items():
        config = {key: value for key, value in layer.config.items() if "constraint" not in key}
        constrained |= any(layer.config[key] for key in layer.config.keys() - config.keys())
        # BatchNorm stays frozen, as Keras's own guide to fine-tuning advises.
        if hints.unfreeze and layer.kind != "BatchNormalization":
            config["trainable"] = True
        graph.layers[name] = layers.modernised(name, Layer(layer.kind, config))
    if constrained and hints.purpose == "train":
        note("The model's weight constraints, such as MaxNorm, are not applied in training.")


def _remove_head(graph: Graph) -> str | None:
    """Take off a last softmax or sigmoid, so that the loss is computed from exact logits."""
    last = graph.calls[-1]
    layer = graph.layers[last.layer]
    name = "softmax" if layer.kind == "Softmax" else layer.config.get("activation")
    if name not in HEADS or layer.kind in ("LSTM", "GRU", "SimpleRNN") or _is_shared(graph):
        return None
    if layer.kind in ("Softmax", "Activation") and len(graph.calls) > 1:
        graph.calls = graph.calls[:-1]
        del graph.layers[last.layer]
    else:
        graph.change(last.layer, activation="linear")
    return name


def _is_shared(graph: Graph) -> bool:
    return any(call.layer == graph.calls[-1].layer for call in graph.calls[:-1])


def _head(graph: Graph, result: tuple[int, ...], squashing: str | None) -> Head:
    if len(result) != 1:
        raise InputError(
            f"The model gives an output of shape {result}, not a score for each class.",
            "End it in GlobalAveragePooling2D or Flatten, then Dense.",
        )
    name = graph.calls[-1].layer
    layer = graph.layers[name]
    plain = (
        layer.config.get("use_bias", True) and layer.config.get("activation", "linear") == "linear"
    )
    if layer.kind == "Dense" and plain and layer.trainable and not _is_shared(graph):
        graph.classifier = name
    if result == (1,):
        if _reaches_the_end(graph, "sigmoid"):
            raise InputError("Other layers follow the model's sigmoid.", "Make it the last one.")
        if squashing in ("softmax", "log_softmax"):
            raise InputError(
                "A softmax over one output is always 1.", "End the model in a sigmoid."
            )
        return "sigmoid"
    if squashing == "sigmoid":
        note("The model's sigmoids are read as one softmax: the same answers, other confidences.")
    return "softmax" if not squashing and _reaches_the_end(graph, "softmax") else "logits"


def _reaches_the_end(graph: Graph, activation: str) -> bool:
    """Whether it reaches the result through nothing but reshaping and averaging."""
    carrying = PASSIVE | {"Average", "GlobalAveragePooling2D"}
    probabilities: set[str] = set()
    for call in graph.calls:
        layer = graph.layers[call.layer]
        made = activation in (layer.kind.lower(), layer.config.get("activation"))
        if made or (layer.kind in carrying and probabilities.issuperset(call.inputs)):
            probabilities.add(call.output)
    return graph.calls[-1].output in probabilities


def _take_images(graph: Graph, layout: assume.Layout, preprocess: Preprocess) -> None:
    if layout == "flat":
        graph.prepend("Flatten", "onchip_flatten")
    elif layout == "rows":
        graph.prepend("Reshape", "onchip_rows", target_shape=preprocess.shape[:2])
    elif layout == "channels_first":
        graph.prepend("Permute", "onchip_channels_first", dims=[3, 1, 2])


def _likely_scale(graph: Graph, weights: Weights) -> tuple[str, str]:
    name, layer = _first(graph, PASSIVE)
    if layer.kind == "Rescaling" and np.abs(layer.config["scale"]).max() < 0.1:
        return "0..255", "since it rescales them itself"
    means = (
        layer.config.get("mean"),
        weights.get(f"{name}.mean"),
        weights.get(f"{name}.moving_mean"),
    )
    if any(mean is not None and np.max(mean) > 2 for mean in means):
        return "0..255", "going by the mean that its first layer stores"
    return "0..1", "as most Keras scripts scale them"


def _fold_normalizations(graph: Graph, weights: Weights) -> None:
    """Keras's Normalization keeps values outside its weights. A Rescaling does the same sums."""
    for name, layer in graph.layers.items():
        if layer.kind != "Normalization":
            continue
        if layer.config.get("axis") not in (None, -1, 3, []) or layer.config.get("invert"):
            raise refusal("a Normalization that is inverted or not over the channels")
        mean, variance = (
            np.asarray(weights.pop(f"{name}.{key}", layer.config.get(key)), float)
            for key in ("mean", "variance")
        )
        weights.pop(f"{name}.count", None)
        scale = 1 / np.maximum(np.sqrt(np.abs(variance)), 1e-7)
        settings = {"scale": scale.tolist(), "offset": (-mean * scale).tolist()}
        graph.layers[name] = Layer("Rescaling", checked("Rescaling", settings))


def _put_blue_first(graph: Graph) -> Weights:
    swap = np.eye(3, dtype=np.float32)[::-1]
    name = graph.prepend(
        "Conv2D",
        "onchip_blue_first",
        filters=3,
        kernel_size=1,
        use_bias=False,
        trainable=False,
        kernel_initializer={"class_name": "Constant", "config": {"value": swap.tolist()}},
    )
    return {f"{name}.kernel": swap[None, None].copy()}
