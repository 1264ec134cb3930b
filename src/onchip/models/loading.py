"""Opens whatever the user gave as RUN: a run, a model file, a Keras model or a hub name."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from onchip.models import registry
from onchip.models.architectures import ensemble
from onchip.models.keras import KERAS, is_keras_model
from onchip.models.keras.assume import KerasHints
from onchip.models.keras.files import is_keras_file
from onchip.models.network import Network
from onchip.models.registry import build
from onchip.ops.context import Compute
from onchip.runs import folder
from onchip.runs.folder import RunFolder, local_run
from onchip.runs.model import Model, ModelCard, read_model
from onchip.runtime.classes import ImageClass
from onchip.runtime.errors import InputError
from onchip.storage.bucket import is_address

FLAX = "flax"
"""The architecture of a user's own module, which only their code can build."""


@dataclasses.dataclass(frozen=True)
class LoadedModel:
    model: Model
    run: RunFolder | None = None
    imported: bool = False
    """It was read from Keras, so its classes and preprocessing came from flags or defaults."""
    recipe: str | None = None
    """The recipe that supplied the layers for a weights-only file."""
    revision: str | None = None
    """The commit of a model from the hub."""


class ModelNotFound(InputError):
    """No file or folder has the given name, and it is not a pretrained model's."""


def network_builder(card: ModelCard, module: Any) -> Callable[[Compute], Network]:
    builder = _builder(card, module)

    def checked(compute: Compute) -> Network:
        if compute.blocks == "bfloat16":
            _check_bfloat16_blocks(card, compute)
        return builder(compute)

    return checked


def _check_bfloat16_blocks(card: ModelCard, compute: Compute) -> None:
    fix = "Pass --precision float32, or leave it out."
    if card.architecture not in registry.WITH_BLOCKS:
        raise InputError(
            f"A CPU has no fast bfloat16 for this architecture ({card.architecture}), "
            "only for ViT, DINOv2 and ConvNeXt.",
            fix,
        )
    if not compute.fused_cpu:
        raise InputError(
            "On a CPU, bfloat16 needs the fused kernels, which need llvmlite, a single device, "
            "and ONCHIP_FUSED_KERNELS not set to 0.",
            fix,
        )


def _builder(card: ModelCard, module: Any) -> Callable[[Compute], Network]:
    if card.architecture == KERAS:
        from onchip.models.keras.network import from_keras

        return functools.partial(from_keras, card)
    if card.architecture != FLAX:
        return functools.partial(build, card)
    if module is None or isinstance(module, str):
        raise InputError(
            "These weights belong to a Flax module of your own, which onchip cannot build.",
            "In Python, pass an instance of it as model=.",
        )
    from onchip.models.custom import from_flax

    return lambda compute: from_flax(module, card, compute)


def with_classes(model: Model, classes: Sequence[ImageClass], seed: int = 0) -> Model:
    return registry.with_classes(
        model, classes, seed, lambda card, compute: network_builder(card, None)(compute)
    )


def load_model(
    name: Any, hints: KerasHints | None = None, revision: str | None = None
) -> LoadedModel:
    """Open a model.

    Args:
        name: A run, a model file, a Keras model, or a pretrained model's name or folder. Several
            of the last, joined by `+`, make an ensemble.
        hints: The classes and preprocessing that a Keras model does not store.
        revision: For a model from the hub, the commit that a resumed run recorded.

    Returns:
        The model, and where it came from.

    Raises:
        ModelNotFound: If nothing has that name.
    """
    hints = hints or KerasHints()
    if is_keras_model(name):
        from onchip.models.keras.source import open_in_memory

        return LoadedModel(open_in_memory(name, hints), imported=True)
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise InputError(f"{name!r:.80} is not a run.", "Give a run folder or a model file.")
    path = local_run(name)
    if (
        path.name in (folder.MODEL, folder.CARD, folder.RECORD)
        and RunFolder(path.parent).holds_run()
    ):
        path = path.parent
    if is_keras_file(path):
        from onchip.models.keras.source import open_file

        model, recipe = open_file(path, hints)
        return LoadedModel(model, imported=True, recipe=recipe)
    saved = _open_own(name, path, revision)
    refuse_hints(hints, str(name))
    return saved


def joined(members: Sequence[LoadedModel]) -> LoadedModel:
    """The ensemble of some pretrained `members`, or the only one."""
    if len(members) == 1:
        return members[0]
    revision = "+".join(member.revision or "" for member in members)
    return LoadedModel(ensemble.join([member.model for member in members]), revision=revision)


def refuse_patch_memory(loaded: LoadedModel, name: Any) -> LoadedModel:
    """`loaded`, which the user calls `name`, if other training can build on it."""
    if loaded.model.card.task == "anomaly":
        raise InputError(
            f"{name} stores good images' patches, and has no trained layers to build on.",
            "Train again on all the images: onchip train DATA MORE_DATA",
        )
    return loaded


def with_options(loaded: LoadedModel, options: dict[str, Any]) -> LoadedModel:
    """`loaded` with a recipe's options for its architecture."""
    card = loaded.model.card
    card = dataclasses.replace(card, options=card.options | options)
    return dataclasses.replace(loaded, model=dataclasses.replace(loaded.model, card=card))


def write_back(given: Any, trained: Model, init_model: LoadedModel | None) -> None:
    """Leave the Flax module or Keras model that `train` was given holding the trained weights."""
    if trained.card.architecture == FLAX:
        from onchip.models import custom

        custom.write_back(given, trained.params, trained.state)
    elif init_model and is_keras_model(given):
        from onchip.models.keras import source

        # With its outputs in their own order.
        source.write_back(given, with_classes(trained, init_model.model.card.classes))


def refuse_hints(hints: KerasHints, what: str) -> None:
    if hints.given:
        raise InputError(
            f"{hints.given[0]} is for a model that comes straight from Keras, unlike {what}.",
            "Leave it out.",
        )


def _open_own(name: str | os.PathLike[str], path: Path, revision: str | None) -> LoadedModel:
    if RunFolder(path).holds_run():
        return LoadedModel(RunFolder(path).model(), RunFolder(path))
    if path.is_file():
        if path.suffix.lower() == ".onnx":
            raise InputError(
                "An ONNX file can only be used to predict, evaluate and serve.",
                "Give the run's folder.",
            )
        return LoadedModel(read_model(path))
    from onchip.models.pretrained import ModelFiles, is_pretrained, load_pretrained

    members = [] if path.exists() else os.fspath(name).split("+")
    if len(members) > 1 and all(map(is_pretrained, members)):
        commits = (revision or "").split("+")
        loaded = [
            load_model(member, revision=commit or None)
            for member, commit in itertools.zip_longest(members, commits[: len(members)])
        ]
        return joined(loaded)
    # `runs/7` has the form of a hub name, but beside a folder `runs` it is a mistyped path.
    mistyped = not path.exists() and len(path.parts) > 1 and path.parent.is_dir()
    mistyped |= is_address(name) or (not path.exists() and path.suffix in (".h5", ".keras"))
    if not mistyped and is_pretrained(os.fspath(name)):
        revision = ModelFiles(os.fspath(name), revision).revision
        return LoadedModel(load_pretrained(os.fspath(name), revision), revision=revision)
    if (path / folder.MODEL).is_file():
        return LoadedModel(read_model(path / folder.MODEL))
    inside = sorted(found.parent for found in path.glob(f"*/{folder.RECORD}"))
    raise (InputError if path.exists() else ModelNotFound)(
        f"{name} {'holds no run' if path.exists() else 'does not exist'}.",
        f"Did you mean {inside[-1]}?"
        if inside
        else "Give a run folder, a model file, or a pretrained name such as timm/resnet18.a1_in1k.",
    )
