"""The pretrained network whose features `train` fits a head on, for commands that train nothing."""

import dataclasses
from collections.abc import Sequence

from onchip.data.dataset import Dataset
from onchip.data.decoding import choose_decoding
from onchip.features.parts import with_all_parts
from onchip.models.loading import LoadedModel, load_model, with_options
from onchip.models.registry import ARCHITECTURES
from onchip.recipes import load, resolve
from onchip.recipes.recipe import Input
from onchip.runtime.errors import InputError
from onchip.runtime.notes import note

RECIPE = "finetune"


def load_backbone(
    dataset: Dataset,
    platform: str,
    name: str | None = None,
    size: int | None = None,
    bands: str | Sequence[int] | None = None,
) -> tuple[str, LoadedModel]:
    """Load a network with the preprocessing that `train` gives it, so that they share features.

    Args:
        dataset: The images, which decide how deep and transparent ones are read.
        platform: Where it will run, which decides the usual size.
        name: A pretrained model or a run. By default the one that `train` uses for photos.
        size: The side of its input, if not the usual one.
        bands: The value of --bands.

    Returns:
        The model's name, and the model.
    """
    if name in ARCHITECTURES:
        raise InputError(
            f"--model {name} has no trained weights, so it gives no useful features.",
            "Leave out --model, or give a pretrained model's name.",
        )
    recipe = load.load(RECIPE)
    recipe = dataclasses.replace(recipe, phase=tuple(recipe.head_phases))
    wanted = Input() if name else resolve.input_on(platform, recipe, resolve.count_images(dataset))
    loaded = load_model(name or recipe.model.pretrained)
    loaded = with_options(loaded, {} if name else recipe.model.options)
    wanted = resolve.whole_picture(dataclasses.replace(wanted, size=size or wanted.size))
    preprocess = resolve.preprocess_for(wanted, None, loaded.model.card.preprocess)
    preprocess, lines = choose_decoding(dataset, preprocess, bands)
    for line in lines:
        note(line)
    card = dataclasses.replace(loaded.model.card, preprocess=preprocess)
    model = with_all_parts(dataclasses.replace(loaded.model, card=card))
    return str(name or recipe.model.pretrained), dataclasses.replace(loaded, model=model)
