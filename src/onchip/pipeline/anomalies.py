"""The phase of a run that learns from good images alone, by storing their patches."""

import dataclasses
import math
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from onchip.config import TrainConfig
from onchip.core.text import first_few
from onchip.distributed.sync import broadcast_start
from onchip.features import patches
from onchip.features.patches import PatchScorer, Scored
from onchip.models.architectures import patch_memory
from onchip.pipeline.head import count_work
from onchip.pipeline.setup import RunSetup
from onchip.recipes.recipe import Recipe
from onchip.runs.model import Model, ModelCard, Variables
from onchip.runs.out_of_fold import OutOfFold
from onchip.runtime import notes
from onchip.runtime.errors import InputError
from onchip.tasks import Outputs
from onchip.tasks.anomaly import PixelScores
from onchip.training.context import TrainContext

RECIPE = "anomaly"


def check_settings(config: TrainConfig, recipe: Recipe) -> None:
    """Refuse what in `config` or `recipe` a run without defects to learn from cannot follow."""
    names = "teacher", "fine_tune", "from_scratch", "max_missed", "loss"
    given = [f"--{name.replace('_', '-')}" for name in names if getattr(config, name)]
    if given or recipe.pixel_phases or not recipe.model.pretrained:
        raise InputError(
            f"With only good images to learn from, no layer is trained and no defect is known, so "
            f"{given[0] if given else 'this recipe or model'} does not apply.",
            "Leave it out. A classifier needs at least two classes, each in a folder of its own.",
        )


@dataclasses.dataclass(frozen=True)
class StoredPatches:
    """The fitted model, and its scores for the run's images. It stands in for a `Head`."""

    setup: RunSetup
    context: TrainContext
    scored: Mapping[str, Scored]
    """On the scale of the threshold. Those of train are without each image's group."""
    card: ModelCard
    variables: Variables
    metrics: dict[str, float]
    """Those of the result that need the heat maps."""

    def logits(self, split: str) -> Iterator[Outputs]:
        """The outputs for one `split`."""
        scores, labels = self.scored[split].distances, self.setup.stores[split].labels
        logits = patch_memory.logits_of(np.nan_to_num(scores, nan=1))
        yield Outputs(np.arange(len(labels)), labels, logits, ~np.isnan(scores))

    def features(self, split: str, rows: np.ndarray) -> np.ndarray:
        """Of the readable images among `rows` of a `split`."""
        distances, features = self.scored[split]
        return features[rows[~np.isnan(distances[rows])]]

    @property
    def feature_count(self) -> int:
        return int(self.scored["train"].features.shape[1])

    def out_of_fold(self) -> OutOfFold:
        """What the run keeps in place of held-out images."""
        (train,), ids = self.logits("train"), self.setup.stores["train"].ids()
        return OutOfFold(
            ids[train.valid], train.values[train.valid], ids[:0], {}, self.card.options
        )


def store_patches(setup: RunSetup, context: TrainContext, variables: Variables) -> StoredPatches:
    """Fit the memory and its threshold on train, and score the other splits.

    Args:
        setup: The run.
        context: The hosts, which all get host 0's memory, and the clock.
        variables: The ViT's weights.

    Returns:
        The model and its scores.
    """
    backbone, train = Model(setup.card, *variables), setup.stores["train"]
    scorer, pixels = (
        PatchScorer(backbone, setup.embedder),
        PixelScores(setup.data.masks, setup.card.preprocess),
    )
    with context.clock.doing("steps"), jax.default_device(setup.target.first_local.devices[0]):
        memory, own, outliers = scorer.fit(train, setup.data.groups["train"])
        good = (train.labels == 0) & ~outliers & ~np.isnan(own.distances)
        limit = patches.threshold(
            own.distances[good], share := setup.config.max_error or patches.FALSE_ALARMS
        )
        scored = {"train": own}
        for split, store in list(setup.stores.items())[1:]:

            def on_map(row: int, grid: np.ndarray, split: str = split) -> None:
                if split == setup.result_split:
                    pixels.add(
                        setup.stores[split].path(row), setup.stores[split].labels[row], grid / limit
                    )

            scored[split] = scorer.score(memory, store, on_map=on_map)
    count_work(setup, context, sum(map(len, setup.stores.values())))
    if outliers.any():
        paths = [
            train.path(row)
            for row in np.argsort(-np.where(outliers, own.distances, 0))[: outliers.sum()]
        ]
        notes.warn(
            f"{len(paths):,} of the good images are so unlike the others that they were not learnt "
            f"from: {first_few(paths)}. `onchip review` shows them."
        )
    if (count := int(good.sum())) < (needed := math.ceil(1 / share - 1 - 1e-9)):
        notes.warn(
            f"To flag only {100 * share:g}% of good images takes at least {needed:,} of them. With "
            f"these {count:,}, about {1 / (count + 1):.1%} will be flagged."
        )
    weights = memory.weights | {"threshold": np.array([limit], np.float32)}
    model = patch_memory.with_memory(backbone, broadcast_start(context.group, (weights, {}))[0])
    scaled = {name: one._replace(distances=one.distances / limit) for name, one in scored.items()}
    return StoredPatches(
        setup, context, scaled, model.card, (model.params, model.state), pixels.metrics()
    )
