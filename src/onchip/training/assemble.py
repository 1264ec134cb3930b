"""From the arguments of `train` to a job: the recipe, the data, and the model to start from."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from onchip.config import IN_MEMORY, Inputs
from onchip.core.errors import InputError
from onchip.core.images import ImageClass, Preprocess
from onchip.core.notes import note, say
from onchip.core.validation import from_dict
from onchip.data.dataset import Dataset
from onchip.data.prepare import Prepared, prepare
from onchip.data.sources import open_data
from onchip.hardware.target import Target
from onchip.models.keras import KERAS
from onchip.models.loading import FLAX, LoadedModel, load_model, network_builder, with_classes
from onchip.recipes import load, resolve
from onchip.recipes.recipe import Input, ModelChoice, Recipe
from onchip.recipes.resolve import Flags
from onchip.runs.folder import Record
from onchip.runs.model import Model, ModelCard
from onchip.training.clock import Clock
from onchip.training.job import TrainSetup
from onchip.training.parent import open_parent


@dataclasses.dataclass(frozen=True, kw_only=True)
class Assembly:
    recipe_name: str
    job: TrainSetup
    dataset: Dataset
    prepared: Prepared
    start: Model | None
    """The weights to start from, fitted to the data's classes. None to draw fresh ones."""
    parent: LoadedModel | None


def assemble(
    inputs: Inputs,
    flags: Flags,
    target: Target,
    clock: Clock,
    *,
    accumulate: int = 1,
    earlier: Record | None = None,
    prepare: Callable[..., Prepared] = prepare,
) -> Assembly:
    """`earlier` is the record of the run being resumed, whose choices are made again as stored."""

    @functools.cache
    def data() -> Dataset:
        with clock.doing("data"):
            return _open(inputs.data, inputs)

    parent, dataset = open_parent(inputs, flags, data, earlier), data()
    if earlier:
        name, recipe = earlier["recipe"], from_dict(Recipe, earlier["settings"], "run.json")
        target = _devices_that_divide(target, recipe, accumulate)
    else:
        name = flags.recipe or _choose(dataset, flags, parent, target)
        recipe = _settle(load.load(name), flags, parent, target, accumulate)
    if recipe.model.pretrained and not parent:
        parent = load_model(recipe.model.pretrained)
    inherited = parent.model.card.preprocess if parent else None
    preprocess = resolve.preprocess_for(recipe.input, dataset.image_shape, inherited)
    with clock.doing("data"):
        prepared = _prepare(prepare, dataset, preprocess, recipe, inputs, flags)
        on_features = any(phase.inputs == "features" for phase in recipe.phase)
        plain_train = prepared.plain_train() if on_features else None
    card, start = _model(recipe, prepared.classes, preprocess, parent)
    job = TrainSetup(
        recipe=recipe,
        card=card,
        network_for=network_builder(card, inputs.model),
        stores=prepared.stores,
        plain_train=plain_train,
        target=target,
        max_steps=flags.max_steps,
        accumulate=accumulate,
    )
    return Assembly(
        recipe_name=name,
        job=job,
        dataset=dataset,
        prepared=prepared,
        start=None if flags.from_scratch else start,
        parent=parent,
    )


def _open(data: Any, inputs: Inputs) -> Dataset:
    if isinstance(data, Dataset):
        return data
    return open_data(data, classes=inputs.classes, cache=inputs.cache_folder)


def _choose(dataset: Dataset, flags: Flags, parent: LoadedModel | None, target: Target) -> str:
    name, reason = resolve.choose(dataset, flags, target.platform)
    # The recipes for small images are tuned to their own layers, and a module may need its size.
    own_size = flags.model == IN_MEMORY and dataset.image_shape
    if flags.model and (name != "photos-scratch" or own_size):
        name, reason = "any-model", "--model brings layers of its own"
    if parent and not flags.from_scratch:
        name, reason = "finetune", "training starts from existing weights"
        if parent.run and (own := parent.run.record()["recipe"]) in load.names():
            name, reason = own, f"{parent.run.path} was trained with it"
    if parent and (parent.recipe or parent.model.card.architecture == KERAS):
        name, reason = parent.recipe or KERAS, "the model came from Keras"
    say(f"Recipe: {name}, because {reason}.")
    return name


def _settle(
    recipe: Recipe, flags: Flags, parent: LoadedModel | None, target: Target, accumulate: int
) -> Recipe:
    """The recipe with every flag and automatic choice written into it."""
    recipe = resolve.apply_flags(recipe, flags, target.platform)
    model, wanted = recipe.model, recipe.input
    if parent:
        model, wanted = ModelChoice(pretrained=flags.model), Input()
    elif flags.model and flags.model != model.architecture:
        model = ModelChoice(architecture=FLAX if flags.model == IN_MEMORY else flags.model)
    if (flags.from_scratch or not model.pretrained) and recipe.phase[0].inputs == "features":
        raise InputError(
            "This recipe fits a classifier on frozen features, which needs trained weights.",
            "Leave out --recipe to train from scratch, or give --model pretrained weights.",
        )
    if flags.image_size is not None:
        wanted = dataclasses.replace(wanted, size=flags.image_size)
    recipe = dataclasses.replace(recipe, model=model, input=wanted)
    return resolve.share_evenly(recipe, len(target.devices), accumulate)


def _devices_that_divide(target: Target, recipe: Recipe, accumulate: int) -> Target:
    """A resumed run keeps its batch size, so it may have to leave devices out."""
    sizes = [phase.batch_size for phase in recipe.phase]
    for count in range(len(target.devices), 0, -1):
        if all(size % (count * accumulate) == 0 for size in sizes):
            break
    else:
        raise InputError(
            f"--accumulate {accumulate} does not divide this run's batch size of {sizes[-1]}.",
            "Choose a number that does.",
        )
    if count == len(target.devices):
        return target
    if len({device.process_index for device in target.devices}) > 1:
        raise InputError(
            f"This run's batch size of {sizes[-1]} does not divide over all the hosts' devices.",
            "Resume with other --hosts or --devices.",
        )
    remark = (
        f"Only {count} of {len(target.devices)} devices are used, because this run's batch size "
        f"of {sizes[-1]} does not divide over more."
    )
    note(remark)
    return dataclasses.replace(
        target, devices=target.devices[:count], notes=(*target.notes, remark)
    )


def _prepare(
    prepare: Callable[..., Prepared],
    dataset: Dataset,
    preprocess: Preprocess,
    recipe: Recipe,
    inputs: Inputs,
    flags: Flags,
) -> Prepared:
    validation = recipe.validation
    val: Any = flags.val
    if isinstance(val, str):
        val = _open(val if inputs.val is None else inputs.val, inputs)
    own = val is None and "val" not in dataset.splits and validation.fraction is not None
    return prepare(
        dataset,
        preprocess,
        val=validation.fraction if own else val,
        pick=validation.pick if own else "stratified",
        need_val=validation.keep_best or validation.calibrate,
        augment=recipe.augment if any(p.inputs == "pixels" for p in recipe.phase) else None,
        seed=recipe.seed,
        group_by=flags.group_by,
        strict=inputs.strict,
        cache=inputs.cache,
    )


def _model(
    recipe: Recipe,
    classes: tuple[ImageClass, ...],
    preprocess: Preprocess,
    parent: LoadedModel | None,
) -> tuple[ModelCard, Model | None]:
    if parent:
        card = dataclasses.replace(parent.model.card, preprocess=preprocess, temperature=1.0)
        start = with_classes(dataclasses.replace(parent.model, card=card), classes, recipe.seed)
        return start.card, start
    choice = recipe.model
    card = ModelCard(
        architecture=str(choice.architecture),
        options=choice.options,
        head=choice.two_class_head if len(classes) == 2 else "logits",
        classes=classes,
        preprocess=preprocess,
    )
    return card, None
