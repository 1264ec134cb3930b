"""All that a run has decided before it trains."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from onchip.data.seen import Seen
from onchip.data.store import Store
from onchip.features.embed import Embedder
from onchip.features.parts import Parts
from onchip.models.loading import LoadedModel
from onchip.training.setup import TrainSetup


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSetup(TrainSetup):
    """What the training loop needs, and what the run's head and record need besides."""

    recipe_name: str
    embedder: Embedder
    """Computes the features for a head."""
    seen: Seen
    """The images that the trained model will have seen."""
    parts: Parts | None = None
    """Of the features, if the head is to choose among them."""
    init_model: LoadedModel | None = None
    """The pretrained model or earlier run that `--model` names, as it was stored."""
    fixes: dict[str, Any] | None = None
    """What --fixes changed in the data."""

    @functools.cached_property
    def plain_stores(self) -> Mapping[str, Store]:
        """`sources`, with the training images at the input size instead of enlarged for crops."""
        train = self.distillation.plain_train if self.distillation else self.data.plain_train()
        return {**self.stores, "train": train}

    @property
    def continues_a_run(self) -> bool:
        return bool(self.start and self.init_model and self.init_model.run)
