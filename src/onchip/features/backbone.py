"""The pretrained network whose features `train` fits a head on, for commands that train nothing."""

import dataclasses
import math
from collections.abc import Sequence

from onchip.data.dataset import Dataset
from onchip.data.decoding import choose_decoding
from onchip.features.parts import with_all_parts
from onchip.models.architectures import patch_memory, vit
from onchip.models.loading import LoadedModel, load_model, refuse_patch_memory, with_options
from onchip.models.registry import ARCHITECTURES
from onchip.recipes import load, resolve
from onchip.recipes.recipe import Input
from onchip.runs.model import Model
from onchip.runtime.errors import InputError
from onchip.runtime.notes import note
from onchip.runtime.preprocess import Preprocess

RECIPE = "finetune"
PATCHES = 576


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
    loaded = refuse_patch_memory(load_model(name or recipe.model.pretrained), name)
    loaded = with_options(loaded, {} if name else recipe.model.options)
    wanted = resolve.whole_picture(dataclasses.replace(wanted, size=size or wanted.size))
    preprocess = resolve.preprocess_for(wanted, None, loaded.model.card.preprocess)
    preprocess, lines = choose_decoding(dataset, preprocess, bands)
    for line in lines:
        note(line)
    card = dataclasses.replace(loaded.model.card, preprocess=preprocess)
    model = with_all_parts(dataclasses.replace(loaded.model, card=card))
    return str(name or recipe.model.pretrained), dataclasses.replace(loaded, model=model)


def for_patches(
    model: Model, preprocess: Preprocess, dataset: Dataset, size: int | None
) -> Preprocess:
    """Reshape a ViT's input to the usual aspect ratio of some images.

    Args:
        model: The ViT.
        preprocess: How it reads them.
        dataset: The images.
        size: The side of a square of the same area. By default one of `PATCHES` patches.

    Returns:
        The new preprocessing.
    """
    patch, aspect = vit.options_of(model.card).patch, min(8.0, max(1 / 8, dataset.aspect))
    count = (size / patch) ** 2 if size else PATCHES
    rows = max(1, round(math.sqrt(count / aspect)))
    return dataclasses.replace(
        preprocess, height=rows * patch, width=max(1, round(count / rows)) * patch
    )


def load_patch_backbone(dataset: Dataset, like: Model, name: str | None, size: int | None) -> Model:
    """The network that `train` takes patches from, for `dataset`, decoding as `like` does.

    `name` and `size` are as for `load_backbone`.
    """
    recipe = load.load("anomaly")
    model = patch_memory.backbone_of(like if name else load_model(recipe.model.pretrained).model)
    card = dataclasses.replace(
        model.card, preprocess=for_patches(model, like.card.preprocess, dataset, size)
    )
    return dataclasses.replace(model, card=card)
