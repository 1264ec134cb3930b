"""What a Keras file does not say: image size, pixel scale and class names. Guesses are printed."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any, Literal

from onchip.core.text import first_few
from onchip.data.dataset import Dataset
from onchip.data.sources.names import names_from, titled
from onchip.models.pretrained.source import unnamed_classes
from onchip.recipes.recipe import Input
from onchip.recipes.resolve import preprocess_for
from onchip.runtime.classes import ImageClass
from onchip.runtime.errors import InputError
from onchip.runtime.notes import note
from onchip.runtime.preprocess import Preprocess

Scale = tuple[tuple[float, ...], tuple[float, ...]]
Layout = Literal["image", "flat", "rows", "channels_first"]

SCALES: dict[str, Scale] = {
    "0..1": ((0.0,), (255.0,)),
    "0..255": ((0.0,), (1.0,)),
    "-1..1": ((127.5,), (127.5,)),
    "imagenet": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "caffe": ((123.68, 116.779, 103.939), (1.0,)),
}
"""Mean and standard deviation. `caffe` also puts blue first, which the graph does."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class KerasHints:
    """What the user said of a Keras model, and what it will be used on."""

    pixels: str | None = None
    classes: Any = None
    data_classes: Any = None
    """`--classes`, which names the outputs when the images have no classes for it to name."""
    config: str | os.PathLike[str] | None = None
    purpose: Literal["train", "score", "run"] = "run"
    data: Callable[[], Dataset | None] = lambda: None
    recipe: str | None = None
    size: int | None = None
    unfreeze: bool = False
    seed: int = 0
    in_memory: bool = False
    """The model is an object in Python, which gets the trained weights back."""
    teachable_machine: bool = False

    @property
    def given(self) -> list[str]:
        flags = {"--pixels": self.pixels, "--model-classes": self.classes}
        return [k for k, v in (flags | {"--model-config": self.config}).items() if v is not None]

    def image_shape(self) -> tuple[int, int, int] | None:
        return dataset.image_shape if (dataset := self.data()) else None


def geometry(shape: tuple[int | None, ...], hints: KerasHints) -> tuple[Preprocess, Layout]:
    """The images that make an input of `shape`, and how they are laid out in it."""
    layout: Layout = "image"
    if len(shape) == 1 and shape[0]:
        layout, shape = "flat", _unflattened(shape[0], hints)
    elif len(shape) == 2:
        layout, shape = "rows", (*shape, 1)
    elif len(shape) == 3 and shape[0] in (1, 3) and shape[2] not in (1, 3):
        layout, shape = "channels_first", (*shape[1:], shape[0])
    if len(shape) != 3 or shape[2] not in (1, 3):
        raise InputError(
            f"The model takes inputs of shape {shape}, which are not grey or RGB images.",
            "Give a model whose input is (height, width, 1 or 3), or such an image flattened.",
        )
    height, width, channels = shape
    if not (height and width):
        usual = preprocess_for(Input(size=hints.size), hints.image_shape(), None)
        height, width = height or usual.height, width or usual.width
        note(f"The model takes images of any size; it gets {width}x{height}.")
    return Preprocess(height=height, width=width, channels=1 if channels == 1 else 3), layout


def _unflattened(size: int, hints: KerasHints) -> tuple[int, int, int]:
    squares = [(math.isqrt(max(size, 0) // c),) * 2 + (c,) for c in (1, 3)]
    for shape in (hints.image_shape(), *squares):
        if shape and math.prod(shape) == size:
            return shape[0], shape[1], shape[2]
    raise InputError(
        f"The model takes {size:,} values, which neither these images nor a square one have.",
        "Give images of the size that it was trained on.",
    )


def scale(text: str | None, evidence: tuple[str | Scale, str] | None) -> Scale:
    """The mean and standard deviation of a model's pixels.

    Args:
        text: What the user gave as `--pixels`.
        evidence: The scale that the model itself points to, and why, if it points to one.

    Returns:
        The scale, from 0 to 255.
    """
    if text is None:
        if evidence is None:
            raise InputError(
                "Nothing in the Keras model says how its pixels were scaled, and a wrong scale "
                "gives wrong answers.",
                "Pass --pixels 0..1 if they were divided by 255, or 0..255 if they were not. For "
                "Keras's preprocess_input: -1..1 (MobileNet, Inception, Xception, ResNetV2), caffe "
                "(VGG, ResNet) or imagenet (DenseNet). Otherwise give MEAN/STD, such as 33.3/78.6.",
            )
        guess, why = evidence
        named = {value: name for name, value in SCALES.items()}
        scale = SCALES[guess] if isinstance(guess, str) else guess
        words = named.get(scale) or "/".join(",".join(f"{x:g}" for x in part) for part in scale)
        note(f"Assuming that the model takes pixels as {words}, {why}. If not, pass --pixels.")
        return scale
    if text in SCALES:
        return SCALES[text]
    try:
        mean, std = (tuple(map(float, part.split(","))) for part in text.split("/"))
    except ValueError:
        mean, std = (math.nan,), ()
    if not all(map(math.isfinite, mean + std)):
        raise InputError(
            f"--pixels cannot be {text!r}.",
            f"Choose from: {', '.join(SCALES)}, or give MEAN/STD on the scale of 0 to 255, "
            "such as 33.3/78.6.",
        )
    return mean, std


def classes(count: int, hints: KerasHints) -> tuple[ImageClass, ...]:
    """The class of each of `count` outputs."""
    dataset = hints.data()
    theirs = dataset.classes if dataset else ()
    given = hints.data_classes if hints.classes is None and not theirs else hints.classes
    if given is not None:
        source = given if isinstance(given, os.PathLike) else "--model-classes"
        return _named(read_names(given), str(source), count, theirs)
    if dataset and len(theirs) == count:
        folders = "folder" in dataset.format
        found = tuple(sorted(theirs, key=lambda c: c.id)) if folders else theirs
        why = "the folders sorted as text, as Keras sorts them" if folders else "the data's classes"
        names = first_few([c.name for c in found], 12)
        note(f"Assuming that the outputs are {why}: {names}. If not, pass --model-classes.")
        return found
    found = unnamed_classes(count)
    if hints.purpose == "score" and theirs and not {c.id for c in theirs} <= {c.id for c in found}:
        raise InputError(
            f"The model has {count:,} classes, the data has {len(theirs):,}, and a Keras file "
            "does not say which output is which.",
            "Name the outputs in order, as in --model-classes cat,dog,fox.",
        )
    if hints.purpose == "train":
        note(f"The model's last layer has {count:,} classes, and gets the data's {len(theirs):,}.")
        return found
    what = "numbered from 0" if found[-1].id.isdigit() else "ImageNet's classes"
    note(f"Assuming that the {count:,} outputs are {what}. --model-classes names them.")
    return found


def _named(
    names: list[str], source: str, count: int, theirs: tuple[ImageClass, ...]
) -> tuple[ImageClass, ...]:
    """A name that the data has, as an id or as what people read, stands for that class."""
    known = {c.name: c for c in theirs} | {c.id: c for c in theirs}
    found = tuple(known.get(c.id, c) for c in map(titled, names, names))
    if len(found) != count or len({c.id for c in found}) != count:
        raise InputError(
            f"The model has {count:,} classes, but {source} gives {len(names):,} names, "
            f"of which {len(set(found)):,} differ: {first_few(names)}.",
            "Give each output a name of its own, in order. A sigmoid has two: for 0, then for 1.",
        )
    return found


def read_names(given: Any) -> list[str]:
    """From anything that `--classes` takes, or from names with commas between them."""
    if isinstance(given, str) and "," in given and not os.path.exists(given):  # noqa: PTH110
        given = [name.strip() for name in given.split(",")]
    names = names_from(given)
    listed = [names.keyed.get(str(number), "") for number in range(len(names.keyed))]
    if not all(listed):
        raise InputError(f"{names.source} does not name each output from 0 on.", "Number them so.")
    return listed or list(names.listed)
