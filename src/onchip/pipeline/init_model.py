"""The model that a run starts from: loads it, and gives it the data's task and classes."""

import dataclasses
from collections.abc import Callable

from onchip.config import IN_MEMORY, TrainConfig
from onchip.core.text import first_few
from onchip.core.validation import from_dict
from onchip.data.dataset import Dataset
from onchip.data.prepare import Prepared
from onchip.models.keras import is_keras_model
from onchip.models.keras.assume import KerasHints
from onchip.models.loading import (
    LoadedModel,
    ModelNotFound,
    load_model,
    refuse_hints,
    refuse_patch_memory,
    with_classes,
)
from onchip.models.registry import ARCHITECTURES
from onchip.recipes.recipe import Recipe
from onchip.runs.model import Model, ModelCard
from onchip.runs.record import RunRecord
from onchip.runtime.errors import InputError, suggest
from onchip.runtime.notes import warn
from onchip.runtime.preprocess import Preprocess
from onchip.tasks import task_of


def load_init_model(
    config: TrainConfig, data: Callable[[], Dataset], earlier: RunRecord | None = None
) -> LoadedModel | None:
    """The weights that --model names, if it names any.

    A resumed run that came from Keras gets the card alone: its checkpoint has the weights.
    """
    if earlier and earlier["imported"]:
        card = from_dict(ModelCard, earlier["imported"], "run.json: imported")
        return LoadedModel(Model(card, {}, {}), imported=True)
    hints = KerasHints(
        pixels=config.pixels,
        classes=config.model_classes,
        config=config.model_config,
        purpose="train",
        data=data,
        recipe=config.recipe if isinstance(config.recipe, str) else None,
        size=config.image_size,
        unfreeze=bool(config.fine_tune or config.from_scratch),
        seed=config.seed or 0,
    )
    name = config.model_name
    if is_keras_model(config.model):
        return load_model(config.model, hints)
    if name is None or name == IN_MEMORY or name in ARCHITECTURES:
        refuse_hints(hints, "this one")
        return None
    try:
        return refuse_patch_memory(
            load_model(name, hints, earlier["model"].get("revision") if earlier else None), name
        )
    except ModelNotFound:
        if not name.replace("-", "_").isidentifier():
            raise
        raise InputError(f"There is no model {name!r}.", suggest(name, ARCHITECTURES)) from None


def starting_model(
    recipe: Recipe, data: Prepared, preprocess: Preprocess, init_model: LoadedModel | None
) -> tuple[ModelCard, Model | None]:
    """The run's card, and the weights to start from if there are any."""
    classes, labels = data.classes, data.stores["train"].labels
    task = data.label_space.task
    if not init_model:
        choice, two_classes = recipe.model, data.label_space.exclusive and len(classes) == 2
        card = ModelCard(
            architecture=str(choice.architecture),
            options=choice.options,
            head=choice.two_class_head if two_classes else "logits",
            classes=classes,
            preprocess=preprocess,
            task=task,
        )
        return task_of(card).fit_card(labels), None
    old = init_model.model
    card = dataclasses.replace(old.card.uncalibrated(), preprocess=preprocess)
    if card.task != task:  # Its classifier's outputs mean something else, so none is kept.
        head = card.head if card.head == "softmax" else "logits"
        card = dataclasses.replace(card, task=task, classes=(), head=head)
    start = with_classes(Model(card, old.params, old.state), classes, recipe.seed)
    if start.card.classes != card.classes:
        start = dataclasses.replace(start, card=task_of(start.card).fit_card(labels))
    return start.card, start


def check_classes_kept(init_model: LoadedModel, dataset: Dataset, config: TrainConfig) -> None:
    """Refuse to lose classes that the user trained earlier, unless --drop-classes allows it.

    Args:
        init_model: The starting weights.
        dataset: The data, whose classes the new model gets.
        config: The user's settings.
    """
    old, kept = init_model.model.card, {label.id for label in dataset.classes}
    dropped = [label.name for label in old.classes if label.id not in kept]
    if not (dropped and old.task == dataset.task and old.label_space.has_classes):
        return
    lost = (
        f"{len(dropped):,} of the {len(old.classes):,} classes of "
        f"{config.model_name or 'the given model'}, because the data has no images of them: "
        f"{first_few(dropped)}."
    )
    # Published weights are expected to lose their classes, and a Keras file may hold such weights.
    continued = init_model.run or str(config.model_name).endswith(".safetensors")
    if continued and not config.drop_classes:
        source = f" ({init_model.run.record()['data']['source']})" if init_model.run else ""
        raise InputError(
            f"The new model would forget {lost}",
            f"Add their images from the earlier data{source} to this data, or give --drop-classes.",
        )
    if continued or init_model.imported:
        warn(f"The new model will not know {lost}")
