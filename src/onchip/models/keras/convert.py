"""Turns a parsed Keras model into one of onchip's: images in, logits out, and a card."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from onchip.core.validation import from_dict
from onchip.models.keras import KERAS, assume, layers, network
from onchip.models.keras.assume import KerasHints
from onchip.models.keras.graph import ONLY_IN_TRAINING, Graph, Layer, checked_config, unsupported
from onchip.models.keras.parse import ParsedModel, Shape
from onchip.runs.model import Head, Model, ModelCard, Weights
from onchip.runtime.classes import ImageClass, TaskName
from onchip.runtime.errors import InputError
from onchip.runtime.label_space import LabelSpace
from onchip.runtime.notes import note
from onchip.runtime.preprocess import Preprocess

BLUE_FIRST = "onchip_blue_first"
HEADS = ("softmax", "log_softmax", "sigmoid")
SHAPING = {"Identity", "Reshape", "Flatten", "Permute", "Resizing", "CenterCrop", "RandomCrop"}
KEEP_SCALE = ONLY_IN_TRAINING | SHAPING | {"ZeroPadding2D", "Cropping2D"}
"""Layers that leave the scale of the pixels as it is."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Metadata:
    """What an export stores beside its layers. See `exporting.interface.metadata`."""

    format: int
    classes: tuple[ImageClass, ...]
    preprocess: Preprocess
    task: TaskName = "single"
    thresholds: tuple[float, ...] | None = None
    value_mean: float = 0.0
    value_std: float = 1.0
    value_offset: float = 0.0


def convert(
    parsed: ParsedModel,
    weights_for: Callable[[dict[str, Any]], Weights] | None,
    hints: KerasHints,
    metadata: dict[str, Any] | None = None,
) -> Model:
    """`weights_for` gives values to the graph's variables; without it they are initialised."""
    graph = parsed.graph
    own = from_dict(Metadata, metadata, "The file's metadata") if metadata else None
    _clean_configs(graph, hints)
    activation = _remove_head(graph)
    preprocess, layout = assume.geometry(
        _resized_shape(graph, parsed.shape) or input_shape(graph, hints), hints
    )
    _adapt_input(graph, layout, preprocess)
    built, result = layers.build(graph, preprocess.shape)
    variables = layers.variables(built)
    _find_classifier(graph, result)
    data = hints.data() if hints.purpose == "train" else None
    task = data.task if data else own.task if own else "single"
    space = LabelSpace.of(task)
    own = own and (
        own if own.task == task else Metadata(format=1, classes=(), preprocess=own.preprocess)
    )
    head = _head(graph, result, activation) if space.exclusive else "logits"
    if not space.exclusive:
        _check_output(graph, result, activation, space, hints)
    if weights_for:
        weights = weights_for(variables)
    else:
        weights = layers.fresh_weights(graph, preprocess.shape, hints.seed)
    if own and not hints.pixels:
        preprocess = own.preprocess
    else:
        evidence = _scale_of_first_layer(graph, weights)
        if not evidence and hints.teachable_machine:
            evidence = "-1..1", "as Teachable Machine's models do"
            preprocess = dataclasses.replace(preprocess, fit="crop", interpolation="bicubic")
        if not evidence and (not weights_for or (hints.in_memory and _is_untrained(weights))):
            evidence = "0..1", "which suits untrained weights"
        mean, std = assume.scale(hints.pixels, evidence)
        preprocess = dataclasses.replace(preprocess, mean=mean, std=std)
    _fold_normalizations(graph, weights)
    params, state = network.split_weights(graph, variables, weights)
    if not params and hints.purpose == "train":
        raise InputError("Every layer of the Keras model is frozen.", "Pass --fine-tune.")
    if hints.pixels == "caffe":
        state |= _swap_to_bgr(graph)
    count = 2 if head == "sigmoid" else result[0]
    if data and not space.has_classes:
        classes = data.classes if count == 1 and not activation else ()  # Else a new last layer.
    elif own and own.classes and hints.classes is None:
        classes = own.classes
    else:
        classes = assume.classes(count, hints)
    card = ModelCard(
        architecture=KERAS,
        options=graph.options(),
        head=head,
        classes=classes,
        preprocess=preprocess,
        task=task,
        thresholds=own.thresholds if own else None,
    )
    if space.has_classes or not graph.classifier:
        return Model(card, params, state)
    # The file gives a number in the user's units, and onchip's networks give it standardised.
    if data:
        values = data.splits.get("train", next(iter(data.splits.values()))).labels
        scale = data.label_space.scale_of(values)
    else:
        assert own
        scale = {"value_mean": own.value_mean, "value_std": own.value_std}
    card = dataclasses.replace(card, **scale)
    # Keras starts a bias at zero. Such a layer is untrained, and best left to start at the mean.
    if params[f"{graph.classifier}.bias"].any() or not data:
        shift = (own.value_offset if own else 0) - card.value_mean
        params = scale_output(params, graph.classifier, 1 / card.value_std, shift / card.value_std)
    return Model(card, params, state)


def _check_output(
    graph: Graph,
    result: tuple[int, ...],
    activation: str | None,
    space: LabelSpace,
    hints: KerasHints,
) -> None:
    """For several labels or a number. Only a file's last activation can be replaced."""
    task, wanted = space.task, space.activation if space.has_classes else None
    inside = any(_reaches_the_end(graph, name) for name in ("softmax", "sigmoid"))
    unscalable = not wanted and hints.purpose == "train" and not graph.classifier
    differs = activation not in (None, wanted)
    if inside or unscalable or (hints.in_memory and (differs or (not wanted and result != (1,)))):
        raise InputError(
            f"The last layer of the Keras model does not suit --task {task}.",
            'End it in Dense(LABELS, activation="sigmoid").' if wanted else "End it in Dense(1).",
        )
    if differs:
        note(f"The model's last {activation} does not suit --task {task}, and is removed.")


def scale_output(weights: Weights, classifier: str, scale: float, offset: float) -> Weights:
    """`weights` with the last Dense layer's result multiplied by `scale`, and `offset` added."""
    kernel, bias = f"{classifier}.kernel", f"{classifier}.bias"
    changed = {kernel: weights[kernel] * scale, bias: np.float64(scale) * weights[bias] + offset}
    return weights | {name: np.asarray(array, np.float32) for name, array in changed.items()}


def input_shape(graph: Graph, hints: KerasHints) -> tuple[int, ...]:
    """For a Sequential that has no input yet: the data's images, flat if it starts with Dense."""
    if (shape := hints.image_shape()) is None:
        raise InputError("The model does not say what size it takes.", "Start it with keras.Input.")
    flat = _first_layer(graph, ONLY_IN_TRAINING | {"Rescaling"})[1].kind == "Dense"
    return (int(np.prod(shape)),) if flat else shape


def _resized_shape(graph: Graph, shape: Shape | None) -> Shape | None:
    """A model that takes any size, and resizes it, is best given that size at once."""
    layer = _first_layer(graph, ONLY_IN_TRAINING | {"Rescaling"})[1]
    sides = layer.config.get("height"), layer.config.get("width")
    free = shape is not None and shape[:2] == (None, None) and layer.kind == "Resizing"
    return (*sides, *shape[2:]) if shape and free and set(map(type, sides)) == {int} else shape


def _first_layer(graph: Graph, passing: frozenset[str] | set[str]) -> tuple[str, Layer]:
    names = [call.layer for call in graph.calls]
    name = next((name for name in names if graph.layers[name].kind not in passing), names[0])
    return name, graph.layers[name]


def _clean_configs(graph: Graph, hints: KerasHints) -> None:
    constrained = False
    for name, layer in graph.layers.items():
        config = {key: value for key, value in layer.config.items() if "constraint" not in key}
        constrained |= any(layer.config[key] for key in layer.config.keys() - config.keys())
        # BatchNorm stays frozen, as Keras's own guide to fine-tuning advises.
        if hints.unfreeze and layer.kind != "BatchNormalization":
            config["trainable"] = True
        graph.layers[name] = layers.to_keras_3(name, Layer(layer.kind, config))
    if constrained and hints.purpose == "train":
        note("The model's weight constraints, such as MaxNorm, are not applied in training.")


def _remove_head(graph: Graph) -> str | None:
    """Remove a last softmax or sigmoid, so that the loss is computed from exact logits."""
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


def _find_classifier(graph: Graph, result: tuple[int, ...]) -> None:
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


def _head(graph: Graph, result: tuple[int, ...], activation: str | None) -> Head:
    if result == (1,):
        if _reaches_the_end(graph, "sigmoid"):
            raise InputError("Other layers follow the model's sigmoid.", "Make it the last one.")
        if activation in ("softmax", "log_softmax"):
            raise InputError(
                "A softmax over one output is always 1.", "End the model in a sigmoid."
            )
        return "sigmoid"
    if activation == "sigmoid":
        note("The model's sigmoids are read as one softmax: the same answers, other confidences.")
    return "softmax" if not activation and _reaches_the_end(graph, "softmax") else "logits"


def _reaches_the_end(graph: Graph, activation: str) -> bool:
    """Whether it reaches the result through nothing but reshaping and averaging."""
    carrying = KEEP_SCALE | {"Average", "GlobalAveragePooling2D"}
    probabilities: set[str] = set()
    for call in graph.calls:
        layer = graph.layers[call.layer]
        made = activation in (layer.kind.lower(), layer.config.get("activation"))
        if made or (layer.kind in carrying and probabilities.issuperset(call.inputs)):
            probabilities.add(call.output)
    return graph.calls[-1].output in probabilities


def _adapt_input(graph: Graph, layout: assume.Layout, preprocess: Preprocess) -> None:
    if layout == "flat":
        graph.prepend("Flatten", "onchip_flatten")
    elif layout == "rows":
        graph.prepend("Reshape", "onchip_rows", target_shape=preprocess.shape[:2])
    elif layout == "channels_first":
        graph.prepend("Permute", "onchip_channels_first", dims=[3, 1, 2])


def _is_untrained(weights: Weights) -> bool:
    """Keras starts biases and the vectors of normalisation layers at 0 or 1."""
    vectors = [array for array in weights.values() if array.ndim == 1]
    return bool(vectors) and all(np.isin(vector, (0, 1)).all() for vector in vectors)


def _scale_of_first_layer(graph: Graph, weights: Weights) -> tuple[str, str] | None:
    name, layer = _first_layer(graph, KEEP_SCALE)
    if layer.kind == "Rescaling" and 0.003 < np.abs(layer.config["scale"]).max() < 0.1:
        return "0..255", "since it rescales them itself"
    means = (
        layer.config.get("mean"),
        weights.get(f"{name}.mean"),
        weights.get(f"{name}.moving_mean"),
    )
    if any(mean is not None and np.max(mean) > 2 for mean in means):
        return "0..255", "going by the mean that its first layer stores"
    return None


def _fold_normalizations(graph: Graph, weights: Weights) -> None:
    """Keras's Normalization keeps values outside its weights. A Rescaling computes the same."""
    for name, layer in graph.layers.items():
        if layer.kind != "Normalization":
            continue
        if layer.config.get("axis") not in (None, -1, 3, []) or layer.config.get("invert"):
            raise unsupported("a Normalization that is inverted or not over the channels")
        mean, variance = (
            np.asarray(weights.pop(f"{name}.{key}", layer.config.get(key)), float)
            for key in ("mean", "variance")
        )
        weights.pop(f"{name}.count", None)
        scale = 1 / np.maximum(np.sqrt(np.abs(variance)), 1e-7)
        settings = {"scale": scale.tolist(), "offset": (-mean * scale).tolist()}
        graph.layers[name] = Layer("Rescaling", checked_config("Rescaling", settings))


def _swap_to_bgr(graph: Graph) -> Weights:
    swap = np.eye(3, dtype=np.float32)[::-1]
    name = graph.prepend(
        "Conv2D",
        BLUE_FIRST,
        filters=3,
        kernel_size=1,
        use_bias=False,
        trainable=False,
        kernel_initializer={"class_name": "Constant", "config": {"value": swap.tolist()}},
    )
    return {f"{name}.kernel": swap[None, None].copy()}
