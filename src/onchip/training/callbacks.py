"""What the loop tells its listeners. Progress bars and the metrics file are listeners."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

from onchip.runs.model import Model, Weights

if TYPE_CHECKING:
    from onchip.training.scores import EvalResult


@dataclasses.dataclass(frozen=True, kw_only=True)
class PhaseStarted:
    """The phase is compiled, and will go from `step` to `last_step`."""

    step: int
    first_step: int
    last_step: int
    epochs: float
    batch_size: int
    inputs: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trained:
    """Means over the steps since the last event of this kind, up to and including `step`."""

    step: int
    epoch: float
    loss: float
    accuracy: float
    rate: float
    images_per_s: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluated:
    step: int
    epoch: float
    split: str
    loss: float
    accuracy: float
    images_per_s: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Weighed:
    """Follows an evaluation. `weights` copies its params and state to this host, if called now."""

    step: int
    weights: Callable[[], tuple[Weights, Weights]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Extracted:
    """`done` of `total` images have been through a network that is not being trained."""

    done: int
    total: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Finished:
    """The model is saved, and gave these answers on the split that the result comes from."""

    model: Model
    answers: "EvalResult"


Event = PhaseStarted | Trained | Evaluated | Weighed | Extracted | Finished
Listener = Callable[[Event], None]
