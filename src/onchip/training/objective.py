"""The loss of one batch, with the constants that it needs."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onchip.core.errors import InputError
from onchip.models.network import Network, to_logits
from onchip.recipes.recipe import Loss
from onchip.runs.model import Weights
from onchip.tasks import Task


class LossInputs(NamedTuple):
    """A batch, or the part of one that gradient accumulation takes at a time."""

    inputs: Any
    """What the network takes: augmented and normalised images, or features."""
    labels: Any
    valid: Any
    weights: Any
    """Each example's share of the whole batch's loss. An invalid example has none."""


class StepMetrics(NamedTuple):
    """Sums over one step's batch."""

    loss: Any
    score: Any
    count: Any


@dataclasses.dataclass(frozen=True)
class Objective:
    """Supervised training: the task's loss, or the user's, against the labels.

    A subclass can return more from `constants`, such as a teacher's weights. They reach the step as
    arguments, so they are not compiled into it.
    """

    task: Task
    network: Network
    settings: Loss
    loss_fn: Callable[[jax.Array, jax.Array], jax.Array] | None = None

    def constants(self, labels: np.ndarray) -> dict[str, Any]:
        """The arrays to keep on the devices for a phase that trains on `labels`."""
        balance = self.task.balance(labels) if self.settings.balance else None
        return {} if balance is None else {"balance": balance}

    def weights(self, constants: dict[str, Any], labels: jax.Array, valid: jax.Array) -> jax.Array:
        """Each example's share of the loss, for a whole batch."""
        weights = valid / jnp.maximum(1, valid.sum())
        if "balance" in constants:
            weights *= constants["balance"][labels]
        return weights

    def loss(
        self,
        params: Weights,
        batch_stats: Weights,
        constants: dict[str, Any],
        batch: LossInputs,
        key: jax.Array,
        parts: int,
    ) -> tuple[jax.Array, Weights, StepMetrics]:
        """Run the network on one of the `parts` parts of a batch.

        Returns:
            The loss to differentiate, the new batch statistics, and the metrics to log.
        """
        network = self.network
        outputs, extras, batch_stats = network.apply(params, batch_stats, batch.inputs, key, True)
        logits = to_logits(outputs, network.head)
        loss = self._weighted_loss(logits, batch)
        scores = jnp.where(batch.valid, self.task.step_scores(logits, batch.labels), False)
        metrics = StepMetrics(
            loss, scores.sum(dtype=jnp.float32), batch.valid.sum(dtype=jnp.float32)
        )
        if self.settings.auxiliary and "auxiliary" in extras:
            auxiliary = to_logits(extras["auxiliary"], network.head)
            loss += self.settings.auxiliary * self._weighted_loss(auxiliary, batch)
        return loss + extras.get("penalty", 0.0) / parts, batch_stats, metrics

    def _weighted_loss(self, logits: jax.Array, batch: LossInputs) -> jax.Array:
        if self.loss_fn is None:
            losses = self.task.losses(logits, batch.labels, self.settings.label_smoothing)
        else:
            labels = self.task.labels_for_loss(batch.labels)
            losses = call_user_function("loss", self.loss_fn, logits, labels, logits.shape[:1])
        return (batch.weights * losses).sum()


def call_user_function(
    name: str, function: Callable[..., Any], first: Any, second: Any, shape: tuple[int, ...]
) -> jax.Array:
    """Call the `loss=` or `augment=` function inside the step, and check the shape it returns."""
    try:
        result = function(first, second)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise InputError(
            f"The {name} function cannot be compiled: {str(error).splitlines()[0]}",
            "It is traced by jax.jit. Use jax.numpy instead of NumPy, and jnp.where instead of if.",
        ) from error
    if (found := getattr(result, "shape", type(result).__name__)) != shape:
        wanted = (
            "one loss for each example, not their mean" if name == "loss" else "the whole batch"
        )
        raise InputError(
            f"The {name} function returned {found}; expected an array of shape {shape}.",
            f"Return {wanted}.",
        )
    return jnp.asarray(result, jnp.float32)
