"""From a `TrainConfig` to a `RunSetup`: opens the data and the model, and resolves the recipe."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onchip.config import IN_MEMORY, TrainConfig
from onchip.core.files import cache_or_none
from onchip.core.validation import from_dict
from onchip.data.dataset import Dataset, is_labelled
from onchip.data.decoding import choose_decoding
from onchip.data.prepare import StoredSplits, prepare
from onchip.data.seen import Seen
from onchip.data.signatures import Signatures
from onchip.data.store import BuiltStore, Store, build_store
from onchip.features.backbone import for_patches
from onchip.features.cross_validation import MAX_LABELS
from onchip.features.embed import Embedder
from onchip.features.parts import Parts, with_all_parts
from onchip.hardware.target import Target
from onchip.models.architectures import patch_memory
from onchip.models.keras import KERAS
from onchip.models.loading import FLAX, LoadedModel, load_model, with_options
from onchip.pipeline import anomalies
from onchip.pipeline.candidates import BASE, SMALL, searches_networks
from onchip.pipeline.data import Opened, open_for_run, open_split
from onchip.pipeline.decision import check_limits
from onchip.pipeline.init_model import (
    check_classes_kept,
    load_init_model,
    starting_model,
)
from onchip.pipeline.setup import RunSetup
from onchip.recipes import load, resolve
from onchip.recipes.recipe import HeadPhase, Input, ModelChoice, Phase, Recipe
from onchip.runs.model import ModelCard
from onchip.runs.out_of_fold import OutOfFold
from onchip.runs.record import RunRecord
from onchip.runtime.classes import TaskName
from onchip.runtime.errors import InputError
from onchip.runtime.notes import note, say
from onchip.runtime.preprocess import Preprocess
from onchip.tasks import TASKS
from onchip.training.context import TrainContext
from onchip.training.distill import (
    build_distillation,
    load_teacher,
    reading_like,
    with_teachers_task,
)

GENTLY_TUNED = ("mobilenet", "efficientnet", "convnext")
"""Architectures that the recipe `mobile` fine-tunes."""
IMAGES_TO_CHOOSE_AN_EPOCH = 2000
"""With fewer, val is so small that the last averaged weights are a better choice than its own."""


def build_setup(
    config: TrainConfig,
    target: Target,
    context: TrainContext | None = None,
    *,
    earlier: RunRecord | None = None,
    stored: StoredSplits | None = None,
    build: Callable[..., BuiltStore] = build_store,
    cache_features: bool = True,
) -> RunSetup:
    """Make every choice that precedes training.

    Args:
        config: The user's settings.
        target: The devices and the precision.
        context: The hosts, the clock and the device monitor.
        earlier: The record of the run being resumed, whose stored choices are used again.
        stored: That run's splits.
        build: Decodes a split. A dry run passes one that decodes nothing, and gets no features.
        cache_features: If False, features are computed even if the cache has them.

    Returns:
        The setup. Its target has fewer devices if a resumed run's batch does not divide over all.
    """
    context = context or TrainContext()
    clock = context.clock
    if teacher := load_teacher(config, earlier):
        config = with_teachers_task(config, teacher)

    @functools.cache
    def opened() -> Opened:
        with clock.doing("data"):
            return open_for_run(config, [teacher] if teacher else [], earlier)

    init_model = load_init_model(config, lambda: opened().dataset, earlier)
    parent = init_model if init_model and init_model.run and not config.from_scratch else None
    models = [model for model in (parent, teacher) if model]
    with clock.doing("data"):
        dataset, config, fixes = open_for_run(config, models, earlier) if parent else opened()
    if init_model and not (config.from_scratch or earlier):
        check_classes_kept(init_model, dataset, config)
    if earlier:
        name, recipe = earlier["recipe"], from_dict(Recipe, earlier["settings"], "run.json")
        target = _devices_that_divide(target, recipe, config.accumulate)
    else:
        name = config.recipe_name or _choose_recipe(dataset, config, init_model, target)
        recipe = _for_task(load.load(config.recipe or name), dataset, config)
        recipe = _resolve(recipe, config, init_model, target, resolve.count_images(dataset))
        recipe = _for_data(recipe, dataset, config, continues=parent is not None)
    check_limits(config, dataset.label_space)
    if of_patches := dataset.task == "anomaly":
        anomalies.check_settings(config, recipe)
    if recipe.model.pretrained and not init_model:
        revision = earlier["model"].get("revision") if earlier else None
        init_model = load_model(recipe.model.pretrained, revision=revision)
    if init_model:
        init_model = with_options(init_model, recipe.model.options)
    head = recipe.phase[0] if isinstance(recipe.phase[0], HeadPhase) else None
    parts = (
        Parts.of(init_model.model.card) if init_model and head and head.choose_features else None
    )
    if init_model and of_patches:
        init_model, parts = (
            dataclasses.replace(init_model, model=patch_memory.backbone_of(init_model.model)),
            None,
        )
    if init_model and parts:
        init_model = dataclasses.replace(init_model, model=with_all_parts(init_model.model))
        recipe = _with_fixed_head(recipe)
    with clock.doing("data"):
        preprocess = _preprocess(recipe, dataset, config, init_model, earlier)

    def embedder_for(card: ModelCard) -> Embedder:
        return Embedder(
            dataclasses.replace(card, preprocess=preprocess),
            target,
            max(map(len, dataset.splits.values())),
            cache=cache_or_none(config.cache) if cache_features else None,
            output="feature_map" if of_patches else "features",
            fastest=config.precision == "auto" and bool(parts or not recipe.pixel_phases),
            module=config.model,
            clock=clock,
            group=context.group,
            on_start=lambda: context.use.start(target),
        )

    # The starting weights can give features before the split, and so before the card is known.
    embedder = embedder_for(init_model.model.card) if init_model else None

    def features(store: Store) -> np.ndarray:
        assert embedder and init_model
        values, _ = embedder((init_model.model.params, init_model.model.state), store)
        return parts.usual_features(values) if parts else values

    # A run that was fitted on every image leaves none to score, unless the data has its own.
    scorable = _has_scorable(dataset, config)
    inherited = Seen.join([_seen_by(model, scorable) for model in models])
    if teacher and not scorable and (folds := OutOfFold.of_run(teacher.run)):
        teacher = dataclasses.replace(teacher, model=folds.without_first_fold(teacher.model))
    has_test = "test" in dataset.splits and is_labelled(dataset.splits["test"])
    chooses = _val_chooses(recipe, dataset.task, has_test)
    # Only a recipe that starts with a head needs these features anyway.
    frozen = init_model and init_model.model.params and head and not of_patches
    with clock.doing("data"):
        prepared = prepare(
            dataset,
            preprocess,
            **_validation(dataset, recipe, config),
            val_chooses=chooses,
            augment=recipe.augment if recipe.pixel_phases else None,
            seed=recipe.seed,
            group_by=config.group_by,
            features=features if frozen and build is build_store else None,
            teacher_size=reading_like(teacher.model, preprocess).card.preprocess
            if teacher
            else None,
            seen=inherited,
            stored=stored,
            strict=config.strict,
            cache=config.cache,
            build=build,
        )
        distillation = None
        if teacher:
            crops = bool(recipe.augment.crop_area and recipe.pixel_phases)
            trained = stored.ids["train"] if stored else None
            rest = dataset.unlabelled.get("train") if fixes and fixes["labelled"] else None
            distillation = build_distillation(
                teacher, prepared, preprocess, crops, config, trained, rest
            )
    if chooses and recipe.validation.keep_best and "test" not in prepared.stores and not earlier:
        note("The validation images are too few to also choose an epoch, so the last one is kept.")
        validation = dataclasses.replace(recipe.validation, keep_best=False)
        recipe = dataclasses.replace(recipe, validation=validation)
    own = prepared.signatures
    seen = Seen(
        Signatures.join([own["train"], *([distillation.unlabelled] if distillation else [])]),
        Signatures.join([own["val"]] if chooses and {"val", "test"} <= own.keys() else []),
    )
    card, start = starting_model(recipe, prepared, preprocess, init_model)
    setup = RunSetup(
        config=config,
        recipe_name=name,
        recipe=recipe,
        card=card,
        data=prepared,
        target=target,
        embedder=embedder or embedder_for(card),
        init_model=init_model,
        start=None if config.from_scratch else start,
        distillation=distillation,
        parts=parts,
        fixes=fixes,
        seen=Seen.join([seen, inherited]),
    )
    if recipe.head_phases:
        with clock.doing("data"):
            setup.plain_stores  # noqa: B018 (decodes them now, before the run's folder is written)
    return setup


def _preprocess(
    recipe: Recipe,
    dataset: Dataset,
    config: TrainConfig,
    init_model: LoadedModel | None,
    earlier: RunRecord | None,
) -> Preprocess:
    if earlier and earlier["preprocess"]:
        return from_dict(Preprocess, earlier["preprocess"], "run.json: preprocess")
    inherited = init_model.model.card.preprocess if init_model else None
    preprocess = resolve.preprocess_for(recipe.input, dataset.image_shape, inherited)
    if earlier:
        return preprocess
    if init_model and dataset.task == "anomaly":
        preprocess = for_patches(init_model.model, preprocess, dataset, recipe.input.size)
    preprocess, lines = choose_decoding(dataset, preprocess, config.bands)
    for line in lines:
        note(line)
    return preprocess


def _val_chooses(recipe: Recipe, task: TaskName, has_test: bool) -> bool:
    """Whether val picks an epoch or thresholds. A head's thresholds can do without it."""
    thresholds = recipe.validation.calibrate and TASKS[task].always_calibrate
    if recipe.pixel_phases:
        return recipe.validation.keep_best or thresholds
    return thresholds and has_test


def _has_scorable(dataset: Dataset, config: TrainConfig) -> bool:
    """Whether the user gave labelled images apart from the training ones."""
    given = (is_labelled(images) for name, images in dataset.splits.items() if name != "train")
    return not isinstance(config.val, float | None) or ("train" in dataset.splits and any(given))


def _for_data(recipe: Recipe, dataset: Dataset, config: TrainConfig, continues: bool) -> Recipe:
    """`recipe`, with `all_images` and `keep_best` only where the data allows them."""
    few = resolve.count_images(dataset) < IMAGES_TO_CHOOSE_AN_EPOCH
    if few and config.recipe_file is None and any(p.start_share for p in recipe.pixel_phases):
        validation = dataclasses.replace(recipe.validation, keep_best=False)
        recipe = dataclasses.replace(recipe, validation=validation)
    head = recipe.phase[0]
    if not isinstance(head, HeadPhase) or not head.all_images or dataset.task == "anomaly":
        return recipe
    labels = resolve.count_images(dataset) * max(len(dataset.classes), 4)
    own_val = config.val is not None or "val" in dataset.splits or recipe.validation.fraction
    # Thresholds that were set on the cross-validated answers would flatter their score, and so
    # would weights that have learnt from these images, or a network that was chosen on them.
    flattered = continues or TASKS[dataset.task].always_calibrate or config.minutes
    # A continued run's out-of-fold answers cannot set limits, for the same reason.
    own_val = own_val or (continues and config.has_limits)
    if own_val or labels > MAX_LABELS or (flattered and not _has_scorable(dataset, config)):
        return dataclasses.replace(recipe, phase=(dataclasses.replace(head, all_images=False),))
    return recipe


def _with_fixed_head(recipe: Recipe) -> Recipe:
    """A chosen head has weights of very different sizes, which no one learning rate suits."""
    phases = (
        dataclasses.replace(phase, trainable=("*", "!classifier.*"))
        if isinstance(phase, Phase) and phase.trainable == ("*",)
        else phase
        for phase in recipe.phase
    )
    return dataclasses.replace(recipe, phase=tuple(phases))


def _seen_by(model: LoadedModel, whole: bool) -> Seen:
    """Unless `whole`, what a run's head without its first fold has seen, if it has such a head."""
    if model.run is None:
        return Seen()
    record = model.run.record()
    recipe = from_dict(Recipe, record["settings"], "run.json")
    chose = _val_chooses(recipe, record["task"], has_test=True) and record["data"]["val"] > 0
    seen, folds = Seen.of_run(model.run, old_val_chose=chose), OutOfFold.of_run(model.run)
    return seen.without(folds.held_out) if folds and not whole else seen


def with_imported_weights(setup: RunSetup) -> RunSetup:
    """Read a Keras model again, for a resumed run that was stopped before its first checkpoint."""
    if not (setup.start and setup.init_model and setup.init_model.imported):
        return setup
    config, card = setup.config, setup.card
    if (loaded := load_init_model(config, lambda: open_split(config.data, config))) is None:
        raise InputError("The run has no checkpoint yet.", "Pass its Keras model again as model=.")
    return dataclasses.replace(
        setup, start=starting_model(setup.recipe, setup.data, card.preprocess, loaded)[1]
    )


def _choose_recipe(
    dataset: Dataset, config: TrainConfig, init_model: LoadedModel | None, target: Target
) -> str:
    if dataset.task == "anomaly":
        reason = "--task says so" if config.task else "all the training images are of one class"
        say(f"Recipe: {anomalies.RECIPE}, because {reason}.")
        return anomalies.RECIPE
    name, reason = resolve.choose(dataset, config, target.platform)
    # The recipes for small images are tuned to their own layers, and a module may need its size.
    own_size = config.model_name == IN_MEMORY and dataset.image_shape
    if config.model_name and (name != "photos-scratch" or own_size):
        name, reason = "any-model", "--model brings layers of its own"
    if init_model and not config.from_scratch:
        name, reason = "finetune", "training starts from existing weights"
        if init_model.model.card.architecture.startswith(GENTLY_TUNED):
            name = "mobile"
        if init_model.run and (own := init_model.run.record()["recipe"]) in load.names():
            name, reason = own, f"{init_model.run.path} was trained with it"
    if config.teacher and name in ("finetune", "mobile"):
        name, reason = "distill", "a pretrained model learns from a teacher"
    if init_model and (init_model.recipe or init_model.model.card.architecture == KERAS):
        name, reason = init_model.recipe or KERAS, "the model came from Keras"
    say(f"Recipe: {name}, because {reason}.")
    return name


def _for_task(recipe: Recipe, dataset: Dataset, config: TrainConfig) -> Recipe:
    """Built-in recipes are written for one label an image. The user's own are followed as given."""
    task = TASKS[dataset.task]
    if task.always_calibrate:
        validation = dataclasses.replace(recipe.validation, calibrate=True)
        recipe = dataclasses.replace(recipe, validation=validation)
    if config.recipe_file is not None or not task.whole_image:
        return recipe
    whole = dataclasses.replace(recipe.input, fit="squash", crop_fraction=1.0)
    phases = tuple(
        dataclasses.replace(phase, loss=dataclasses.replace(phase.loss, tune_l2=True))
        if isinstance(phase, HeadPhase) and task.tune_l2
        else phase
        for phase in recipe.phase
    )
    return dataclasses.replace(
        recipe, input=whole, augment=task.adapt(recipe.augment), phase=phases
    )


def _resolve(
    recipe: Recipe, config: TrainConfig, init_model: LoadedModel | None, target: Target, images: int
) -> Recipe:
    """The recipe with every flag and automatic choice written into it."""
    full_size = recipe.input.size
    # Only a ViT's frozen features are known to match its fine-tuning on a small set.
    is_vit = not init_model or Parts.of(init_model.model.card)
    recipe = resolve.apply_config(recipe, config, target.platform, images if is_vit else math.inf)
    if config.loss and any(phase.loss.label_smoothing for phase in recipe.phase):
        note("The recipe's label_smoothing is not applied, because loss= replaces its loss.")
    model, wanted = recipe.model, recipe.input
    if init_model and not config.model_name == model.pretrained == "mobile":
        model, wanted = ModelChoice(pretrained=config.model_name), Input()
    elif not init_model and config.model_name not in (None, model.architecture):
        model = ModelChoice(
            architecture=FLAX if config.model_name == IN_MEMORY else config.model_name
        )
    elif searches_networks(config) and target.platform != "cpu" and model.pretrained == SMALL:
        model = dataclasses.replace(model, pretrained=BASE)
    if (config.from_scratch or not model.pretrained) and isinstance(recipe.phase[0], HeadPhase):
        raise InputError(
            "This recipe fits a classifier on frozen features, which needs trained weights.",
            "Leave out --recipe to train from scratch, or give --model pretrained weights.",
        )
    if config.image_size is not None:
        wanted = dataclasses.replace(wanted, size=config.image_size)
    elif wanted.size and full_size and wanted.size < full_size:
        note(
            f"On a CPU the model sees images at {wanted.size} pixels, not {full_size}, to save "
            f"time. If small details matter, add --image-size {full_size}."
        )
    recipe = dataclasses.replace(recipe, model=model, input=resolve.whole_picture(wanted))
    return resolve.round_batch_sizes(recipe, len(target.devices), config.accumulate)


def _devices_that_divide(target: Target, recipe: Recipe, accumulate: int) -> Target:
    """A resumed run keeps its batch size, so it may have to leave devices out."""
    sizes = [phase.batch_size for phase in recipe.pixel_phases]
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
    message = (
        f"Only {count} of {len(target.devices)} devices are used, because this run's batch size "
        f"of {sizes[-1]} does not divide over more."
    )
    note(message)
    return dataclasses.replace(
        target, devices=target.devices[:count], notes=(*target.notes, message)
    )


def _validation(dataset: Dataset, recipe: Recipe, config: TrainConfig) -> dict[str, Any]:
    """The arguments of `prepare` that say where the validation images come from."""
    validation, val = recipe.validation, config.val
    if not isinstance(val, float | None):
        val = open_split(val, config, dataset.task)
    all_images = any(phase.all_images for phase in recipe.head_phases)
    own = val is None and "val" not in dataset.splits and validation.fraction is not None
    return {
        "val": validation.fraction if own else val,
        "pick": validation.pick if own else "stratified",
        "need_val": None
        if all_images
        else validation.keep_best or validation.calibrate or config.has_limits,
    }
