"""What a recipe may say. docs/recipes.md describes each key."""

import dataclasses
from typing import Any, Literal

from onchip.core.augmentation import Augmentation
from onchip.runs.model import Head
from onchip.runtime.errors import InputError, require

MAX_BATCH = 65_536
MAX_STEPS = 1_000_000_000


def _require_fraction(name: str, value: float) -> None:
    require(0 <= value < 1, name, value, "at least 0 and under 1")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Optimizer:
    name: Literal["sgd", "rmsprop", "adam", "muon"]
    momentum: float = 0.0
    nesterov: bool = False
    decay: float = 0.9
    initial_scale: float = 0.0
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-7
    weight_decay: float = 0.0
    clip_norm: float | None = None
    lr_multipliers: dict[str, float] = dataclasses.field(default_factory=dict)
    layer_decay: float = 1.0

    def __post_init__(self) -> None:
        for name in ("momentum", "decay", "beta1", "beta2"):
            _require_fraction(name, getattr(self, name))
        for name in ("initial_scale", "weight_decay"):
            require(getattr(self, name) >= 0, name, getattr(self, name), "at least 0")
        require(0 < self.layer_decay <= 1, "layer_decay", self.layer_decay, "above 0, at most 1")
        require(self.epsilon > 0, "epsilon", self.epsilon, "above 0")
        for pattern, factor in self.lr_multipliers.items():
            require(factor >= 0, f"the multiplier of {pattern!r}", factor, "at least 0")
        if self.clip_norm is not None:
            require(self.clip_norm > 0, "clip_norm", self.clip_norm, "above 0")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    lr: float
    shape: Literal["constant", "staircase", "linear", "cosine"] = "constant"
    warmup: float = 0.0
    factor: float = 0.1
    every_epochs: float = 1.0
    base_batch_size: int | None = None

    def __post_init__(self) -> None:
        require(0 < self.lr < 1e38, "the learning rate", self.lr, "a number above 0")
        _require_fraction("warmup", self.warmup)
        require(0 < self.factor <= 1, "factor", self.factor, "above 0 and at most 1")
        require(self.every_epochs > 0, "every_epochs", self.every_epochs, "above 0")
        if self.base_batch_size is not None:
            require(self.base_batch_size > 0, "base_batch_size", self.base_batch_size, "above 0")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Loss:
    label_smoothing: float = 0.0
    l2: float = 0.0
    balance: bool = False

    def __post_init__(self) -> None:
        _require_fraction("label_smoothing", self.label_smoothing)
        require(self.l2 >= 0, "l2", self.l2, "at least 0")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loss(_Loss):
    l2_on: tuple[str, ...] = ("*.kernel",)
    auxiliary: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.auxiliary >= 0, "auxiliary", self.auxiliary, "at least 0")


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadLoss(_Loss):
    tune_l2: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadPhase:
    """Fits the classifier alone, on frozen features. It is solved, so it takes no steps."""

    inputs: Literal["features"] = "features"
    on_cpu: bool = True
    loss: HeadLoss = dataclasses.field(default_factory=HeadLoss)
    choose_features: bool = False
    """Choose a ViT's blocks and the penalty from the data. Later phases leave that head fixed."""
    all_images: bool = False
    """Hold out no images and cross-validate instead, if no other phase runs."""
    skipped_steps: int = 0
    """Step numbers to leave out. A run from format 1 or 2 spent them on this phase."""

    def __post_init__(self) -> None:
        steps = self.skipped_steps
        require(0 <= steps <= MAX_STEPS, "skipped_steps", steps, f"from 0 to {MAX_STEPS:,}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Phase:
    """Trains on pixels, step by step."""

    inputs: Literal["pixels"] = "pixels"
    trainable: tuple[str, ...] = ("*",)
    frozen_statistics: bool = False
    on_cpu: bool = True
    epochs: float | None = None
    steps: int | None = None
    min_steps: int | None = None
    batch_size: int
    shuffle: bool = True
    evaluate_every: int | None = None
    log_every: int | None = None
    ema_decay: float = 0.0
    start_share: float = 0.0
    optimizer: Optimizer
    schedule: Schedule
    loss: Loss = dataclasses.field(default_factory=Loss)

    def __post_init__(self) -> None:
        if (self.epochs is None) == (self.steps is None):
            raise InputError("a phase needs either epochs or steps.", "Give exactly one of them.")
        for name in ("epochs", "steps", "min_steps", "evaluate_every", "log_every"):
            if (value := getattr(self, name)) is not None:
                require(0 < value <= MAX_STEPS, name, value, f"above 0, up to {MAX_STEPS:,}")
        size = self.batch_size
        require(1 <= size <= MAX_BATCH, "the batch size", size, f"from 1 to {MAX_BATCH:,}")
        _require_fraction("ema_decay", self.ema_decay)
        _require_fraction("start_share", self.start_share)
        if self.ema_decay and self.start_share:
            raise InputError("ema_decay and start_share both average the weights.", "Give one.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelChoice:
    architecture: str | None = None
    pretrained: str | None = None
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    two_class_head: Head = "logits"

    def __post_init__(self) -> None:
        if (self.architecture is None) == (self.pretrained is None):
            raise InputError("give either architecture or pretrained, not both or neither.")
        head = self.two_class_head
        require(head != "softmax", "two_class_head", head, "'logits' or 'sigmoid'")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Input:
    """Unset values come from the weights that training starts from, or else from the data."""

    size: int | None = None
    cpu_size: int | None = None
    channels: Literal[1, 3] | None = None
    fit: Literal["squash", "crop"] | None = None
    crop_fraction: float | None = None
    interpolation: Literal["nearest", "bilinear", "bicubic"] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Validation:
    fraction: float | None = None
    pick: Literal["stratified", "first"] = "stratified"
    keep_best: bool = False
    calibrate: bool = False

    def __post_init__(self) -> None:
        if self.fraction is not None:
            require(0 < self.fraction < 1, "fraction", self.fraction, "between 0 and 1")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    summary: str = ""
    seed: int = 0
    model: ModelChoice
    input: Input = dataclasses.field(default_factory=Input)
    augment: Augmentation = dataclasses.field(default_factory=Augmentation)
    validation: Validation = dataclasses.field(default_factory=Validation)
    phase: tuple[HeadPhase | Phase, ...]

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**32, "the seed", self.seed, "from 0 to 4294967295")
        require(len(self.phase) > 0, "the number of phases", len(self.phase), "at least 1")

    @property
    def pixel_phases(self) -> list[Phase]:
        return [phase for phase in self.phase if isinstance(phase, Phase)]

    @property
    def head_phases(self) -> list[HeadPhase]:
        return [phase for phase in self.phase if isinstance(phase, HeadPhase)]

    def with_last_pixel_phase(self, **changes: Any) -> "Recipe":
        """This recipe with `changes` to the last of `pixel_phases`, which must not be empty."""
        last = self.pixel_phases[-1]
        phases = (dataclasses.replace(last, **changes) if p is last else p for p in self.phase)
        return dataclasses.replace(self, phase=tuple(phases))
