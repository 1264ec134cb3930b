"""The model that `train` starts from, and the way back to a Keras model given in Python."""

import dataclasses
from collections.abc import Callable
from typing import Any

from onchip.config import IN_MEMORY, Inputs
from onchip.core.errors import InputError, suggest
from onchip.core.validation import from_dict
from onchip.data.dataset import Dataset
from onchip.models.keras import is_keras_model
from onchip.models.keras.assume import KerasHints
from onchip.models.loading import LoadedModel, load_model, refuse_hints, with_classes
from onchip.models.registry import ARCHITECTURES
from onchip.recipes.resolve import Flags
from onchip.runs.folder import Record
from onchip.runs.model import Model, ModelCard

IMPORTED = "imported"
"""The key in `run.json` of the card of a model as it came from Keras."""


def open_parent(
    inputs: Inputs, flags: Flags, data: Callable[[], Dataset], earlier: Record | None = None
) -> LoadedModel | None:
    """The weights that --model names, if it names any.

    A resumed run that came from Keras gets the card alone: its checkpoint has the weights.
    """
    if earlier and earlier.get(IMPORTED):
        card = from_dict(ModelCard, earlier[IMPORTED], f"run.json: {IMPORTED}")
        return LoadedModel(Model(card, {}, {}), imported=True)
    hints = KerasHints(
        pixels=flags.pixels,
        classes=flags.model_classes if inputs.model_classes is None else inputs.model_classes,
        config=flags.model_config,
        purpose="train",
        data=data,
        recipe=flags.recipe,
        size=flags.image_size,
        unfreeze=bool(flags.fine_tune or flags.from_scratch),
        seed=flags.seed or 0,
    )
    name = flags.model
    if is_keras_model(inputs.model):
        return load_model(inputs.model, hints)
    if name is None or name == IN_MEMORY or name in ARCHITECTURES:
        refuse_hints(hints, "this one")
        return None
    try:
        return load_model(name, hints)
    except InputError as error:
        if not name.replace("-", "_").isidentifier() or f"{name} does not exist" not in error.cause:
            raise
        raise InputError(f"There is no model {name!r}.", suggest(name, ARCHITECTURES)) from None


def reopened(inputs: Inputs, flags: Flags, dataset: Dataset, card: ModelCard, seed: int) -> Model:
    """The first weights again, for a run from Keras that was stopped before any checkpoint."""
    if (parent := open_parent(inputs, flags, lambda: dataset)) is None:
        raise InputError("The run has no checkpoint yet.", "Pass its Keras model again as model=.")
    fitted = dataclasses.replace(parent.model.card, preprocess=card.preprocess)
    return with_classes(dataclasses.replace(parent.model, card=fitted), card.classes, seed)


def hand_back(given: Any, trained: Model, parent: LoadedModel | None) -> None:
    """Leave a Keras model holding the trained weights, with its outputs in their own order."""
    if parent and is_keras_model(given):
        from onchip.models.keras.source import write_back

        write_back(given, with_classes(trained, parent.model.card.classes))
