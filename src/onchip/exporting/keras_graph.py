"""Any model as a graph of Keras layers with its weights, from raw pixels to probabilities."""

from typing import Any

import numpy as np

from onchip.core.errors import InputError
from onchip.models.architectures import inception, resnet, stack
from onchip.models.architectures import stack as specs
from onchip.models.keras import KERAS
from onchip.models.keras.graph import INPUT, Graph, from_options
from onchip.runs.model import Model, Weights

NORM = {"gamma": "scale", "beta": "bias", "moving_mean": "mean", "moving_variance": "variance"}


def only_onnx(what: str) -> InputError:
    return InputError(f"onchip cannot write {what} as Keras layers.", "Export it --to onnx.")


def drawn(model: Model) -> tuple[Graph, Weights]:
    card, d = model.card, _Drawing(model.params | model.state)
    if card.architecture == "stack":
        features = _stack(d, stack.Stack(card), card.preprocess.shape)
    elif card.architecture in resnet.LAYOUTS:
        features = _resnet(d, resnet.ResNet(card))
    elif card.architecture == "inception_v3":
        features = _inception(d, inception.InceptionV3(card))
    else:
        raise only_onnx(f"the architecture {card.architecture!r}")
    d.dense("classifier", features)
    d.graph.classifier = d.graph.calls[-1].layer
    return d.graph, d.weights


class _Drawing:
    """Adds Keras layers by the dotted path of onchip's. A repeated path shares its layer."""

    def __init__(self, source: Weights) -> None:
        self.graph, self.source = Graph(), source
        self.weights: Weights = {}
        self._names: dict[str, str] = {}

    def layer(self, kind: str, path: str, x: str, arrays: Weights, **config: Any) -> str:
        if path not in self._names:
            self._names[path] = name = self.graph.define(kind, path, **config)
            self.weights |= {f"{name}.{leaf}": array for leaf, array in arrays.items()}
        return self.graph.call(self._names[path], x)

    def plain(self, kind: str, *inputs: str, **config: Any) -> str:
        return self.graph.add(kind, kind.lower(), *inputs, **config)

    def dense(self, path: str, x: str) -> str:
        arrays = {leaf: self.source[f"{path}.{leaf}"] for leaf in ("kernel", "bias")}
        return self.layer("Dense", path, x, arrays, units=len(arrays["bias"]))

    def conv(self, path: str, conv: Any, x: str) -> str:
        names = {leaf: f"{path}.{leaf}" for leaf in ("kernel", "bias")}
        arrays = {leaf: self.source[name] for leaf, name in names.items() if name in self.source}
        *size, _, filters = arrays["kernel"].shape
        padding = getattr(conv, "padding", 0)
        same = conv.stride == 1 and padding == tuple(((n - 1) // 2, n // 2) for n in size)
        if np.any(padding) and not same:
            x = self.plain("ZeroPadding2D", x, padding=padding)
        config = {"filters": filters, "kernel_size": size, "strides": [conv.stride] * 2}
        config |= {"padding": "same" if same else "valid", "use_bias": "bias" in arrays}
        return self.layer("Conv2D", path, x, arrays, trainable="whiten" not in path, **config)

    def norm(self, path: str, norm: Any, x: str) -> str:
        arrays = {leaf: self.source[f"{path}.{own}"] for leaf, own in NORM.items()}
        config = {"momentum": norm.momentum, "epsilon": norm.epsilon}
        return self.layer("BatchNormalization", path, x, arrays, **config)

    def unit(self, path: str, unit: Any, x: str, activation: str = "relu") -> str:
        x = self.norm(f"{path}.norm", unit.norm, self.conv(f"{path}.conv", unit.conv, x))
        return self.activate(x, activation)

    def pool(self, x: str, side: int, stride: int, kind: str = "Max") -> str:
        config = {"pool_size": [side] * 2, "strides": [stride] * 2}
        return x if side == 1 else self.plain(f"{kind}Pooling2D", x, **config)

    def activate(self, x: str, name: str) -> str:
        if name != "gelu":
            return x if name == "none" else self.plain("Activation", x, activation=name)
        # Keras's GELU is exact. The stack's is the tanh form: x * sigmoid(a * x + b * x**3).
        a = 2 * (2 / np.pi) ** 0.5
        factor = self.plain("Rescaling", self.plain("Multiply", x, x), scale=0.044715 * a, offset=a)
        return self.plain(
            "Multiply", x, self.activate(self.plain("Multiply", x, factor), "sigmoid")
        )


def _stack(d: _Drawing, module: stack.Stack, shape: tuple[int, ...]) -> str:
    features = []
    for x in _views(d, module.views, shape):
        flat = False
        for path, spec in module.steps:
            if isinstance(spec, specs.DenseSpec) and not flat:
                x = d.plain("Flatten", x)
            x = _step(d, path, spec, getattr(module, path), x)
            flat |= isinstance(spec, specs.DenseSpec | specs.GlobalPoolSpec)
        features.append(x if flat else d.plain("Flatten", x))
    return d.plain("Average", *features) if len(features) > 1 else features[0]


def _step(d: _Drawing, path: str, spec: Any, layer: Any, x: str) -> str:
    match spec:
        case specs.DropoutSpec():
            return d.layer("Dropout", path, x, {}, rate=spec.rate)
        case specs.GlobalPoolSpec():
            return d.plain(f"Global{'Max' if spec.kind == 'max' else 'Average'}Pooling2D", x)
        case specs.ConvSpec():
            return d.pool(d.activate(d.conv(path, layer, x), spec.activation), spec.pool, spec.pool)
        case specs.BlockSpec():
            x = d.pool(d.conv(f"{path}.conv", layer.conv, x), spec.pool, spec.pool)
            x = d.norm(f"{path}.norm", layer.norm, x)
        case specs.WhitenSpec():
            x = d.conv(path, layer, x)
        case specs.BatchNormSpec():
            x = d.norm(path, layer, x)
        case specs.DenseSpec():
            x = d.dense(path, x)
        case _:
            raise only_onnx(f"the layer {path}")
    return d.activate(x, spec.activation)


def _views(d: _Drawing, kinds: tuple[str, ...], shape: tuple[int, ...]) -> list[str]:
    """Keras has no layer that mirrors or shifts, so a frozen Dense moves the rows and columns."""

    def moved(path: str, x: str, dims: list[int], sources: np.ndarray) -> str:
        kernel = np.eye(len(sources), dtype=np.float32)[:, sources]
        config = {"units": len(sources), "use_bias": False, "trainable": False}
        x = d.layer("Dense", path, d.plain("Permute", x, dims=dims), {"kernel": kernel}, **config)
        return d.plain("Permute", x, dims=dims)

    views, rows, columns = [INPUT], [3, 2, 1], [1, 3, 2]
    for name, step in (("down", -1), ("up", 1)) if "shift" in kinds else ():
        down, across = (np.clip(np.arange(side) + step, 0, side - 1) for side in shape[:2])
        x = moved(f"rows_{name}", INPUT, rows, down)
        views.append(moved(f"columns_{name}", x, columns, across))
    if "mirror" in kinds:
        views += [moved("mirror", view, columns, np.arange(shape[1])[::-1]) for view in views]
    return views


def _resnet(d: _Drawing, module: resnet.ResNet) -> str:
    # After the ReLU nothing is below 0, so padding with zeros leaves each maximum as it is.
    x = d.pool(d.plain("ZeroPadding2D", d.unit("stem", module.stem, INPUT), padding=1), 3, 2)
    for s, stage in enumerate(module.stages):
        for b, block in enumerate(stage):
            path, shortcut = f"stages.{s}.{b}", x
            if block.shortcut is not None:
                shortcut = d.unit(f"{path}.shortcut", block.shortcut, x, "none")
            for u, unit in enumerate(block.units):
                x = d.unit(
                    f"{path}.units.{u}", unit, x, "relu" if u + 1 < len(block.units) else "none"
                )
            x = d.activate(d.plain("Add", x, shortcut), "relu")
    return d.plain("GlobalAveragePooling2D", x)


def _inception(d: _Drawing, module: inception.InceptionV3) -> str:
    x = INPUT
    for number, unit in enumerate(module.stem):
        x = d.unit(f"stem.{number}", unit, x)
        x = d.pool(x, 3, 2) if number in (2, 4) else x
    for number, block in enumerate(module.blocks):
        ends: list[str] = []
        for b, branch in enumerate(block.branches):
            y, last = x, len(branch) - (2 if block.forked and len(branch) > 1 else 1)
            for u, unit in enumerate(branch):
                result = d.unit(f"blocks.{number}.branches.{b}.{u}", unit, y)
                y, ends = (result, ends) if u < last else (y, [*ends, result])
        if block.pooled is None:
            ends.append(d.pool(x, 3, 2))
        else:
            average = d.pool(d.plain("ZeroPadding2D", x, padding=1), 3, 1, "Average")
            ends.append(d.unit(f"blocks.{number}.pooled", block.pooled, average))
        x = d.plain("Concatenate", *ends)
    x = d.plain("GlobalAveragePooling2D", x)
    return d.plain("Dropout", x, rate=module.dropout) if module.dropout else x


def describe(model: Model) -> tuple[Graph, Weights]:
    card = model.card
    if card.architecture == KERAS:
        graph, weights = from_options(card.options, card.outputs), model.params | model.state
    else:
        graph, weights = drawn(model)
    mean, std = np.array(card.preprocess.mean), np.array(card.preprocess.std)
    if mean.any() or (std != 1).any():
        scale, offset = ((x.tolist() if x.size > 1 else x.item()) for x in (1 / std, -mean / std))
        graph.prepend("Rescaling", "onchip_pixels", scale=scale, offset=offset)
    if card.temperature != 1:
        if card.head == "softmax":
            raise only_onnx("a calibrated model that has a softmax inside it")
        graph.add("Rescaling", "temperature", graph.calls[-1].output, scale=1 / card.temperature)
        if graph.classifier:  # Its weights can do the dividing, which keeps it the last layer.
            del graph.layers[graph.calls[-1].layer]
            graph.calls = graph.calls[:-1]
            own = [f"{graph.classifier}.{leaf}" for leaf in ("kernel", "bias")]
            weights |= {name: weights[name] / np.float32(card.temperature) for name in own}
    squashing = "sigmoid" if card.head == "sigmoid" else "softmax"
    if graph.classifier:
        graph.change(graph.classifier, activation=squashing)
    elif card.head != "softmax":
        graph.add("Activation", "probabilities", graph.calls[-1].output, activation=squashing)
    return graph, weights
