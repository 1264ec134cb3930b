"""Chooses a recipe, and applies the user's settings to it."""

import dataclasses
import math
from collections.abc import Mapping, Sized
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from onchip.recipes.recipe import HeadPhase, Input, Phase, Recipe
from onchip.runtime.classes import ImageClass
from onchip.runtime.errors import InputError
from onchip.runtime.notes import note
from onchip.runtime.preprocess import Preprocess

if TYPE_CHECKING:
    from onchip.config import TrainConfig

SMALL_SIDE, TINY_SIDE = 64, 27
FEW_IMAGES = 5000
"""Up to this many training images, frozen features at full size are the best use of the time."""
FINE_TUNING_IMAGES = 1000
"""With fewer training images, fine-tuning a ViT does no better than choosing its features."""
PHOTO_SIDE = 224
OWN_RECIPES = {
    "mnist": ("mnist-fast", "this is MNIST"),
    "fashion-mnist": ("fashion-fast", "this is Fashion-MNIST"),
    "sample": ("fashion-fast", "the sample is from Fashion-MNIST"),
}
CIFAR10_CLASSES = set("airplane automobile bird cat deer dog frog horse ship truck".split())  # noqa: SIM905

ImageShape = tuple[int, int, int]


class Data(Protocol):
    @property
    def builtin(self) -> str | None: ...
    @property
    def image_shape(self) -> ImageShape | None: ...
    @property
    def splits(self) -> Mapping[str, Sized]: ...
    @property
    def classes(self) -> tuple[ImageClass, ...]: ...


def choose(data: Data, config: "TrainConfig", platform: str) -> tuple[str, str]:
    """A built-in recipe for data that came without one or starting weights, and the reason."""
    image_shape, names = data.image_shape, {label.name for label in data.classes}
    pretrained, few = (
        not (config.from_scratch or config.model_name),
        count_images(data) <= FEW_IMAGES,
    )
    if image_shape == (32, 32, 3) and names == CIFAR10_CLASSES and not (pretrained and few):
        if platform == "cpu":
            return "cifar10-fast", "this is CIFAR-10"
        return "cifar10-94", "this is CIFAR-10, on an accelerator"
    if data.builtin in OWN_RECIPES:
        return OWN_RECIPES[data.builtin]
    if image_shape and (side := max(image_shape[:2])) <= SMALL_SIDE:
        if pretrained and side > TINY_SIDE and few:
            return "finetune", "the images are too few to learn from scratch"
        return "small-fast", f"the images are small ({image_shape[1]}x{image_shape[0]})"
    if not pretrained:
        return "photos-scratch", "these are photos, and the weights start untrained"
    return "finetune", "these are photos, on which pretrained weights do best"


def count_images(data: Data) -> int:
    """How many images `data` has to train on."""
    return len(data.splits.get("train") or max(data.splits.values(), key=len))


def apply_config(
    recipe: Recipe, config: "TrainConfig", platform: str, images: float = math.inf
) -> Recipe:
    """Write the user's settings into a recipe.

    Args:
        recipe: As it was written.
        config: The settings. Those about steps go to the last phase on pixels.
        platform: Where it will run.
        images: How many there are to train on.

    Returns:
        The recipe as this run will follow it.
    """
    recipe = replace(recipe, phase=tuple(_phases(recipe, config, platform, images)))
    changes: dict[str, Any] = {}
    if config.epochs is not None:
        changes |= {"epochs": config.epochs, "steps": None, "min_steps": None}
    if config.batch_size is not None:
        changes["batch_size"] = config.batch_size
    if recipe.pixel_phases:
        if config.lr is not None:
            schedule = recipe.pixel_phases[-1].schedule
            changes["schedule"] = replace(schedule, lr=config.lr, base_batch_size=None)
        recipe = recipe.with_last_pixel_phase(**changes)
    _explain_unused_flags(recipe, config)
    augment = recipe.augment
    if config.augment is not None:
        # A function replaces all of the recipe's augmentation.
        augment = augment.with_choice("none" if callable(config.augment) else config.augment)
    return replace(
        recipe,
        seed=recipe.seed if config.seed is None else config.seed,
        input=input_on(platform, recipe, images),
        augment=augment,
    )


def input_on(platform: str, recipe: Recipe, images: float) -> Input:
    """The input of `recipe`, with the size that it has on `platform` for this many `images`."""
    wanted, whole = recipe.input, images <= FEW_IMAGES and _chooses_features(recipe)
    size = wanted.cpu_size if platform == "cpu" and wanted.cpu_size and not whole else wanted.size
    return replace(wanted, size=size, cpu_size=None)


def whole_picture(wanted: Input) -> Input:
    """`wanted`, without the centre crop of published weights, unless it asks for one itself."""
    if wanted.fit or wanted.crop_fraction:
        return wanted
    return replace(wanted, fit="squash", crop_fraction=1.0)


def _explain_unused_flags(recipe: Recipe, config: "TrainConfig") -> None:
    if config.fine_tune is False and not recipe.head_phases:
        note("--no-fine-tune has no effect: this recipe has no phase that fits only a classifier.")
    if recipe.pixel_phases:
        return
    if config.fine_tune:
        note("--fine-tune has no effect: this recipe has no phase that trains on pixels.")
    names = "epochs", "max_steps", "batch_size", "lr", "augment"
    given = [name for name in names if getattr(config, name) is not None]
    for name in given + ["accumulate"] * (config.accumulate > 1):
        note(
            f"--{name.replace('_', '-')} has no effect, because only the classifier is fitted, "
            "which takes no steps. --fine-tune trains the other layers too."
        )


def _chooses_features(recipe: Recipe) -> bool:
    return any(phase.choose_features for phase in recipe.head_phases)


def _phases(
    recipe: Recipe, config: "TrainConfig", platform: str, images: float
) -> list[HeadPhase | Phase]:
    few, everything = images < FINE_TUNING_IMAGES and _chooses_features(recipe), config.fine_tune
    if everything is None:
        everything = (platform != "cpu" or bool(config.minutes)) and not few
    phases = [phase for phase in recipe.phase if phase.on_cpu or everything]
    if not phases:
        raise InputError("Every phase of this recipe has on_cpu = false.", "Add --fine-tune.")
    if len(phases) < len(recipe.phase) and config.fine_tune is None and not few:
        note("On a CPU only the classifier is fitted. --fine-tune trains every layer, slowly.")
    if len(phases) == 1 and not config.teacher:
        return phases
    together: dict[str, Any] = {"all_images": False}
    if config.teacher:
        together["choose_features"] = False
    return [replace(p, **together) if isinstance(p, HeadPhase) else p for p in phases]


def round_batch_sizes(recipe: Recipe, devices: int, accumulate: int) -> Recipe:
    """Round each batch size to the nearest that divides over the devices and parts."""
    shares = devices * accumulate
    over = f"{devices} devices" if accumulate == 1 else f"{accumulate} parts on each device"

    def rounded(phase: Phase) -> Phase:
        size = max(1, (phase.batch_size + shares // 2) // shares) * shares
        if size != phase.batch_size:
            note(f"The batch size {phase.batch_size} became {size}, to divide over {over}.")
        return replace(phase, batch_size=size)

    phases = (rounded(phase) if isinstance(phase, Phase) else phase for phase in recipe.phase)
    return replace(recipe, phase=tuple(phases))


def preprocess_for(
    wanted: Input, image_shape: ImageShape | None, inherited: Preprocess | None
) -> Preprocess:
    """What the recipe says, over what the starting weights expect, over what the data is."""
    if inherited is None:
        height, width, channels = image_shape or (PHOTO_SIDE, PHOTO_SIDE, 3)
        if image_shape is None and wanted.size is None:
            note(
                f"The images have no common size, so they are resized to {width}x{height}. "
                "--image-size sets another."
            )
        if max(height, width) > PHOTO_SIDE:
            height = width = PHOTO_SIDE
        inherited = Preprocess(height=height, width=width, channels=1 if channels == 1 else 3)
    given = {key: value for key, value in dataclasses.asdict(wanted).items() if value is not None}
    if (size := given.pop("size", None)) is not None:
        given |= {"height": size, "width": size}
    return replace(inherited, **given)
