"""A trained model, its card, and the `model.safetensors` file that holds both."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, Literal

from onchip.core.validation import convert, from_dict
from onchip.runs import formats
from onchip.runtime.classes import ImageClass, TaskName
from onchip.runtime.drift import Baseline
from onchip.runtime.errors import InputError, require
from onchip.runtime.label_space import LabelSpace
from onchip.runtime.preprocess import Preprocess
from onchip.runtime.unknown import Reference as Reference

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
    task: TaskName = "single"
    """For a number, `classes` has one entry, which names it."""
    thresholds: tuple[float, ...] | None = None
    """For several labels: the probability from which each is predicted. By default 0.5."""
    value_mean: float = 0.0
    value_std: float = 1.0
    """A number is the network's output times `value_std`, plus `value_mean`."""
    refer_below: float | None = None
    """An answer of less certainty is referred to a person. None if no answer is."""
    refer_from: tuple[float, ...] | None = None
    """For each class, the probability from which an answer that lacks it is referred."""

    def __post_init__(self) -> None:
        count = len(self.classes)
        if self.label_space.exclusive:
            require(count != 1, "the number of classes", count, "at least 2")
        else:
            require(self.head == "logits", f"the head for --task {self.task}", self.head, "logits")
        require(self.label_space.has_classes or count <= 1, "a number's class count", count, "1")
        require(self.value_std > 0, "value_std", self.value_std, "above 0")
        if self.thresholds is not None:
            require(len(self.thresholds) == count, "thresholds", self.thresholds, "one a class")
        if self.refer_from is not None:
            require(len(self.refer_from) == count, "refer_from", self.refer_from, "one a class")
        require(self.task != "anomaly" or count in (0, 2), "the classes of anomalies", count, "2")
        require(self.head != "sigmoid" or count == 2, "a sigmoid's class count", count, "2")
        require(self.temperature > 0, "temperature", self.temperature, "above 0")

    @functools.cached_property
    def label_space(self) -> LabelSpace:
        return LabelSpace.of(
            self.task,
            self.classes,
            temperature=self.temperature,
            thresholds=self.thresholds,
            value_mean=self.value_mean,
            value_std=self.value_std,
            refer_below=self.refer_below,
            refer_from=self.refer_from,
        )

    def uncalibrated(self) -> "ModelCard":
        """The card without what was fitted to the answers of its present weights."""
        return dataclasses.replace(
            self, temperature=1.0, thresholds=None, refer_below=None, refer_from=None
        )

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
    reference: Reference | None = None
    """None if the model cannot tell unknown images."""
    baseline: Baseline | None = None
    """None if it cannot tell drift."""


def encode_model(model: Model) -> list[bytes | memoryview]:
    weights = formats.add_prefix("params", model.params) | formats.add_prefix("state", model.state)
    header: dict[str, Any] = {"card": dataclasses.asdict(model.card), "baseline": model.baseline}
    if reference := model.reference:
        header["unknown_threshold"] = reference.threshold
        weights["reference/axes" if reference.axes else "reference/features"] = reference.features
    return formats.encode_tensors(header, weights)


def read_model(path: Path) -> Model:
    header, weights = formats.read_tensors(path)
    if "card" not in header:
        raise InputError(f"{path} is not a model.", "Give a run folder or its model.safetensors.")
    card = from_dict(ModelCard, header["card"], str(path))
    params, state, stored = (
        formats.strip_prefix(p, weights) for p in ("params", "state", "reference")
    )
    reference, axes = None, "axes" in stored
    if stored:
        reference = Reference(
            stored["axes" if axes else "features"], header["unknown_threshold"], axes
        )
    baseline = convert(Baseline | None, header.get("baseline"), f"{path}: baseline")
    return Model(card, params, state, reference, baseline)
