"""Opens a Keras file, or a Keras model given in Python."""

import dataclasses
import itertools
import json
import re
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from onchip.core.keras import load_keras
from onchip.data.sources.names import names_from
from onchip.models.keras import assume, files, graph, layers, weights
from onchip.models.keras.assume import KerasHints
from onchip.models.keras.convert import BLUE_FIRST, convert, input_shape, scale_output
from onchip.models.keras.files import KerasFile
from onchip.models.keras.parse import ParsedModel, is_model, parse
from onchip.models.pretrained.source import unnamed_classes
from onchip.models.registry import build
from onchip.ops.context import Compute
from onchip.recipes import load
from onchip.recipes.resolve import preprocess_for
from onchip.runs.model import Model, ModelCard, Weights
from onchip.runtime.errors import InputError
from onchip.runtime.notes import note, warn

MAX_JSON_FILES = 50
TEACHABLE_MACHINE_LABELS = "labels.txt"
USUAL_SHAPES = ((28, 28, 1), (32, 32, 3))

_trained_with: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
"""`--pixels` for the models in Python that onchip has trained."""


def open_file(path: Path, hints: KerasHints) -> tuple[Model, str | None]:
    """The model, and the recipe that gave it its layers, if one did."""
    stored = files.read(path)
    arrays = itertools.chain(*(stored.in_order or ()), *(stored.by_slot or {}).values())
    if not all(np.isfinite(array).all() for array in arrays):
        raise InputError(f"{path} has weights that are not finite.", "Use an earlier save of it.")
    if stored.config is None:
        return _open_weights(path, stored, hints)
    if hints.config is not None:
        raise InputError(f"{path} holds its own layers.", "Leave out --model-config.")
    parsed = _parse_file(stored, path)
    if not stored.metadata and _is_teachable_machine(path, parsed):
        hints = _teachable_machine_hints(path, hints)
    if stored.has_weights:
        return _convert_file(parsed, stored, hints), None
    if hints.purpose != "train":
        raise InputError(
            f"{path} describes a model, but holds no weights.",
            f"Give the weights file in its place, with --model-config {path}.",
        )
    note(f"{path} holds no weights, so training starts from fresh ones.")
    return convert(parsed, None, hints), None


def _is_teachable_machine(path: Path, parsed: ParsedModel) -> bool:
    """Its head is a nested model that ends in a Dense layer with no bias, named by TensorFlow.js.

    A model that has been rebuilt since is known by its name and the numbered labels.txt beside it.
    """
    last = parsed.graph.calls[-1].layer
    origin, labels = parsed.origins.get(last), path.with_name(TEACHABLE_MACHINE_LABELS)
    no_bias = parsed.graph.layers[last].config.get("use_bias") is False
    if no_bias and origin and origin.names[1:] and re.fullmatch(r"dense_Dense\d+", last):
        return True
    if path.name.lower() != "keras_model.h5" or not labels.is_file():
        return False
    return "0" in names_from(labels).keyed


def _teachable_machine_hints(path: Path, hints: KerasHints) -> KerasHints:
    labels, classes = path.with_name(TEACHABLE_MACHINE_LABELS), hints.classes
    if classes is None and hints.data_classes is None and labels.is_file():
        note(f"{path.name} is from Teachable Machine; taking its classes from {labels}.")
        classes = labels
    return dataclasses.replace(hints, classes=classes, teachable_machine=True)


def _parse_file(stored: KerasFile, path: Path) -> ParsedModel:
    if stored.version.startswith(("0.", "1.")):
        raise InputError(f"{path} is from Keras {stored.version}.", "Save it again with Keras 2.")
    parsed = parse(stored.config, str(path))
    settings = [value for layer in parsed.graph.layers.values() for value in layer.config.values()]
    if stored.version.startswith("2.") and "hard_sigmoid" in settings:
        raise graph.unsupported("Keras 2's hard_sigmoid, whose slope Keras 3 changed")
    return parsed


def _convert_file(parsed: ParsedModel, stored: KerasFile, hints: KerasHints) -> Model:
    def named(variables: dict) -> dict:
        return weights.for_graph(stored, parsed.origins, variables)

    return convert(parsed, named, hints, stored.metadata)


def _open_weights(path: Path, stored: KerasFile, hints: KerasHints) -> tuple[Model, str | None]:
    choice = None if hints.config is None else str(hints.config)
    if choice and choice.lower().endswith(tuple(files.SUFFIXES)):
        structure = Path(choice).expanduser()
        if not structure.is_file():
            raise InputError(f"{structure} does not exist.", "Give the file of model.to_json().")
        return _convert_file(_parse_file(files.read(structure), structure), stored, hints), None
    if choice:
        return _in_recipe(choice, stored, hints), choice
    if beside := _config_beside(path, stored, hints):
        note(f"{path.name} holds only weights; taking the layers from {beside}.")
        return _convert_file(_parse_file(files.read(beside), beside), stored, hints), None
    for name in filter(None, (hints.recipe, *load.names())):
        try:
            return _in_recipe(name, stored, hints), name
        except weights.WeightsMismatch:
            continue
    raise InputError(
        f"{path} holds only weights, which fit no JSON file beside it and no built-in recipe.",
        "Pass the file of model.to_json() as --model-config, or save the whole model.",
    )


def _config_beside(path: Path, stored: KerasFile, hints: KerasHints) -> Path | None:
    stem, found = path.name.partition(".")[0], []
    for candidate in sorted(path.parent.glob("*.json"), key=lambda p: p.stem != stem)[
        :MAX_JSON_FILES
    ]:
        try:
            described = files.read(candidate)
        except InputError:
            continue
        if not is_model(described.config):
            continue
        if candidate.stem == stem:
            return candidate
        try:
            parsed = _parse_file(described, candidate)
            shape = parsed.shape or input_shape(parsed.graph, hints)
            built, _ = layers.build(parsed.graph, tuple(side or 224 for side in shape))
            weights.for_graph(stored, parsed.origins, layers.variables(built))
        except InputError as error:
            note(f"Skipping {candidate.name}: {error.cause}")
        else:
            found.append(candidate)
    if len(found) > 1:
        names = ", ".join(candidate.name for candidate in found)
        raise InputError(
            f"The weights in {path} fit each of {names}.", "Name one as --model-config."
        )
    return found[0] if found else None


def _in_recipe(name: str, stored: KerasFile, hints: KerasHints) -> Model:
    recipe, dense = load.load(name), weights.by_kind(stored)["dense"]
    if recipe.model.architecture != "stack" or not dense or hints.pixels == "caffe":
        raise weights.WeightsMismatch(
            f"only a stack of layers can load a file of weights, and {name} is not one"
        )
    outputs, failures = dense[-1][0].shape[1], []
    for shape in filter(None, (hints.image_shape(), *USUAL_SHAPES)):
        try:
            card = ModelCard(
                architecture="stack",
                options=recipe.model.options,
                head="sigmoid" if outputs == 1 else "logits",
                classes=unnamed_classes(max(outputs, 2)),
                preprocess=preprocess_for(recipe.input, shape, None),
            )
            params, state = weights.for_stack(stored, build(card, Compute()).shapes)
            break
        except InputError as error:
            failures.append(
                error
                if isinstance(error, weights.WeightsMismatch)
                else weights.WeightsMismatch(error.cause)
            )
    else:
        raise failures[0]
    note(f"The file holds only weights; taking the layers from the recipe {name}, which they fit.")
    # That the layers happen to fit says nothing of the pixels. That the user named the recipe does.
    evidence = (card.preprocess.mean, card.preprocess.std), "as that recipe does"
    named = name in (str(hints.config), hints.recipe)
    mean, std = assume.scale(hints.pixels, evidence if named else None)
    preprocess = dataclasses.replace(card.preprocess, mean=mean, std=std)
    classes = assume.classes(len(card.classes), hints)
    return Model(dataclasses.replace(card, preprocess=preprocess, classes=classes), params, state)


def open_in_memory(model: Any, hints: KerasHints) -> Model:
    parsed = _parsed(model)
    if parsed.shape is None:
        parsed.shape = input_shape(parsed.graph, hints)
        model.build((None, *parsed.shape))
    own = _variables(model, parsed)

    def values(variables: dict[str, Any]) -> Weights:
        return {name: np.array(own[name].numpy(), np.float32) for name in variables}

    pixels = hints.pixels or _trained_with.get(model)
    converted = convert(parsed, values, dataclasses.replace(hints, in_memory=True, pixels=pixels))
    data, count = hints.data(), len(converted.card.classes)
    if hints.purpose == "train" and data and len(data.classes) != count:
        raise InputError(
            f"The Keras model has {count:,} classes, and the data has {len(data.classes):,}.",
            f"End it in Dense({len(data.classes)}).",
        )
    return converted


def _parsed(model: Any) -> ParsedModel:
    if type(model).__module__.startswith("tf_keras"):
        raise InputError(
            "This is a Keras 2 model, which cannot run on JAX.",
            'Save it with model.save("model.h5"), and give that file as the model.',
        )
    try:
        config = json.loads(json.dumps(load_keras().saving.serialize_keras_object(model)))
    except (NotImplementedError, TypeError) as error:
        raise InputError(
            f"Keras cannot describe this model ({str(error).strip():.100}).",
            "Build it from Keras's own layers, as a Sequential or functional model.",
        ) from None
    return parse(config, "The Keras model", renumber=True)


def _variables(model: Any, parsed: ParsedModel) -> dict[str, Any]:
    found = {}
    for name, origin in parsed.origins.items():
        found[name] = model
        for step in origin.names:
            found[name] = found[name].get_layer(step)
    return layers.variables(found)


def write_back(model: Any, trained: Model) -> None:
    """`trained` has its classes in the order of the model's outputs."""
    parsed, card, values = _parsed(model), trained.card, trained.params | trained.state
    if classifier := card.options["classifier"]:
        values = scale_output(values, classifier, card.value_std, card.value_mean)
    if card.label_space.offset:
        step = np.spacing(np.float32(abs(card.value_mean)))
        warn(
            f"Your Keras model computes in float32, so its answers come in steps of {step:g}. "
            "The run keeps their precision: predict with onchip.load, or export it."
        )
    own = {
        name: variable
        for name, variable in _variables(model, parsed).items()
        if parsed.graph.layers[name.partition(".")[0]].kind != "Normalization"
    }
    if any(name not in values or values[name].shape != v.shape for name, v in own.items()):
        raise InputError(
            "The run is finished, but this Keras model is not the one that it began with.",
            "To get the trained one, export the run --to keras.",
        )
    for name, variable in own.items():
        variable.assign(values[name])
    parts = (",".join(map(str, part)) for part in (card.preprocess.mean, card.preprocess.std))
    _trained_with[model] = "caffe" if f"{BLUE_FIRST}.kernel" in values else "/".join(parts)
