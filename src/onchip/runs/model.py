"""A trained model, its card, and the `model.safetensors` file that holds both."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

from onchip.core.errors import InputError
from onchip.core.images import ImageClass, Preprocess
from onchip.core.validation import from_dict, require
from onchip.runs import formats

Head = Literal["logits", "softmax", "sigmoid"]
"""What a network returns: a logit a class, a probability a class, or the logit of class 1 of 2."""

Weights = dict[str, Any]
"""float32 arrays by dotted name. Kernels are (height, width, in, out) or (in, out)."""

Variables = tuple[Weights, Weights]
"""A network's parameters and its batch statistics."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelCard:
    architecture: str
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Settings of the architecture, as JSON values."""
    head: Head = "logits"
    classes: tuple[ImageClass, ...]
    """Empty for a pretrained backbone that has no classifier yet."""
    preprocess: Preprocess
    temperature: float = 1.0
    """Logits are divided by this before they become confidences."""

    def __post_init__(self) -> None:
        count = len(self.classes)
        require(count != 1, "the number of classes", count, "at least 2")
        require(self.head != "sigmoid" or count == 2, "a sigmoid's class count", count, "2")
        require(self.temperature > 0, "temperature", self.temperature, "above 0")

    @property
    def outputs(self) -> int:
        return 1 if self.head == "sigmoid" else len(self.classes)


@dataclasses.dataclass(frozen=True)
class Model:
    card: ModelCard
    params: Weights
    """What the optimiser changes."""
    state: Weights
    """What the forward pass changes, such as BatchNorm statistics."""


def encode_model(model: Model) -> bytes:
    weights = formats.add_prefix("params", model.params) | formats.add_prefix("state", model.state)
    return formats.encode_tensors({"card": dataclasses.asdict(model.card)}, weights)


def read_model(path: Path) -> Model:
    header, weights = formats.read_tensors(path)
    if "card" not in header:
        raise InputError(f"{path} is not a model.", "Give a run folder or its model.safetensors.")
    card = from_dict(ModelCard, header["card"], str(path))
    return Model(
        card, formats.strip_prefix("params", weights), formats.strip_prefix("state", weights)
    )
