"""The training step: one jitted program, built from a target and shapes alone."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from onchip.hardware.target import Target
from onchip.models.network import Network
from onchip.recipes.recipe import Phase
from onchip.runs.model import Weights
from onchip.training.losses import cross_entropy, to_logits
from onchip.training.optim import transformation
from onchip.training.state import State, matching

LOSS_SCALE_DOUBLES_IN = 2000


class DeviceBatch(NamedTuple):
    values: Any
    """A flat row an example: a TPU would pad an image's small last axes many times over."""
    labels: Any
    aspects: Any


class StepInputs(NamedTuple):
    """What the steps from `first` on need, already on the device."""

    first: Any
    rates: Any
    rows: Any
    """(steps, batch) row numbers into `examples`, or None when `examples` is the one batch."""
    examples: DeviceBatch
    class_weights: Any


class StepMetrics(NamedTuple):
    """The columns that a dispatch returns, a row a step."""

    loss: Any
    correct: Any
    counted: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step:
    phase: Phase
    network: Network
    target: Target
    example_shape: tuple[int, ...]
    to_inputs: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
    """(stored examples, aspects, key) -> what the network takes."""
    accumulate: int = 1

    def lower(self, state: State, window: StepInputs, length: int) -> jax.stages.Lowered:
        """A dispatch of `length` steps, for arguments or their shapes. It consumes the state."""

        def train(state: State, window: StepInputs) -> tuple[State, jax.Array]:
            if length == 1:
                state, report = self._one(state, window)
                return state, report[None]
            return jax.lax.scan(lambda s, _: self._one(s, window), state, length=length)

        everywhere = self.target.replicated
        shapes = jax.tree.map(lambda x: shape_of(x, everywhere), state)
        return jax.jit(train, donate_argnums=0, out_shardings=everywhere).lower(shapes, window)

    def _one(self, state: State, window: StepInputs) -> tuple[State, jax.Array]:
        at = state.step - window.first
        batch = window.examples
        if window.rows is not None:
            batch = jax.tree.map(lambda column: _take(column, window.rows[at]), batch)
            batch = jax.lax.with_sharding_constraint(batch, self.target.batched)
        key = jax.random.fold_in(
            jax.random.wrap_key_data(state.key, impl="threefry2x32"), state.step
        )
        augment_key, network_key = jax.random.split(key)
        values = batch.values.reshape(-1, *self.example_shape)
        inputs = self.to_inputs(values, batch.aspects, augment_key)

        # A streamed file that turns out unreadable has a negative label, and no weight.
        shares = (batch.labels >= 0) / jnp.maximum(1, (batch.labels >= 0).sum())
        if window.class_weights is not None:
            shares *= window.class_weights[batch.labels]
        names = matching(state.params, self.phase.trainable, "trainable")
        trainable = {name: state.params[name] for name in names}
        gradients, statistics, report = self._gradients(
            trainable, state, (inputs, batch.labels, shares), network_key
        )
        updated = self._update(state, trainable, gradients, statistics, window.rates[at])
        return updated._replace(step=state.step + 1), jnp.stack(report)

    def _gradients(
        self, trainable: Weights, state: State, batch: tuple[jax.Array, ...], key: jax.Array
    ) -> tuple[Weights, Weights, StepMetrics]:
        scale = state.loss_scale if self.target.precision == "float16" else 1.0

        def scaled_loss(trainable: Weights, statistics: Weights, part: Any, key: Any) -> Any:
            loss, statistics, report = self._loss(state.params | trainable, statistics, part, key)
            return loss * scale, (statistics, report)

        differentiate = jax.grad(scaled_loss, has_aux=True)
        if self.accumulate == 1:
            total, (statistics, report) = differentiate(trainable, state.statistics, batch, key)
        else:

            def add(carry: tuple[Weights, Weights], piece: Any) -> Any:
                gradients, (statistics, report) = differentiate(trainable, carry[1], *piece)
                return (jax.tree.map(jnp.add, carry[0], gradients), statistics), report

            pieces = jax.tree.map(self._split, batch), jax.random.split(key, self.accumulate)
            start = jax.tree.map(jnp.zeros_like, trainable), state.statistics
            (total, statistics), reports = jax.lax.scan(add, start, pieces)
            report = jax.tree.map(jnp.sum, reports)
        return jax.tree.map(lambda g: g / scale, total), statistics, report

    def _split(self, column: jax.Array) -> jax.Array:
        """Into `accumulate` parts of every n-th example, so that none leaves its device."""
        parts = column.reshape(-1, self.accumulate, *column.shape[1:]).swapaxes(0, 1)
        return jax.lax.with_sharding_constraint(parts, by_step(self.target))

    def _loss(
        self, params: Weights, statistics: Weights, batch: tuple[jax.Array, ...], key: jax.Array
    ) -> tuple[jax.Array, Weights, StepMetrics]:
        inputs, labels, shares = batch
        settings = self.phase.loss

        def mean_loss(logits: jax.Array) -> jax.Array:
            return (shares * cross_entropy(logits, labels, settings.label_smoothing)).sum()

        outputs, extras, statistics = self.network.apply(params, statistics, inputs, key, True)
        logits = to_logits(outputs, self.network.head)
        loss = mean_loss(logits)
        correct = (logits.argmax(-1) == labels).sum(dtype=jnp.float32)
        report = StepMetrics(loss, correct, (labels >= 0).sum(dtype=jnp.float32))
        if settings.auxiliary and "auxiliary" in extras:
            loss += settings.auxiliary * mean_loss(
                to_logits(extras["auxiliary"], self.network.head)
            )
        return loss + extras.get("penalty", 0.0) / self.accumulate, statistics, report

    def _update(
        self, state: State, trainable: Weights, gradients: Weights, statistics: Weights, rate: Any
    ) -> State:
        if l2 := self.phase.loss.l2:
            # The gradient of l2 * sum(w**2) / 2, without the pass that would sum the squares.
            names = matching(trainable, self.phase.loss.l2_on, "l2_on")
            gradients = gradients | {name: gradients[name] + l2 * trainable[name] for name in names}
        rule = transformation(self.phase.optimizer, rate, state.updates)
        changes, optimizer = rule.update(gradients, state.optimizer, trainable)
        params = state.params | optax.apply_updates(trainable, changes)
        average = state.average
        if average is not None:
            decay = jnp.minimum(self.phase.average, (1 + state.updates) / (10 + state.updates))
            average = optax.incremental_update((params, statistics), average, 1 - decay)
        updated = state._replace(
            updates=state.updates + 1,
            params=params,
            statistics=statistics,
            optimizer=optimizer,
            average=average,
        )
        if self.target.precision != "float16":
            return updated
        return _unless_overflowed(updated, state, gradients)


def _unless_overflowed(updated: State, state: State, gradients: Weights) -> State:
    """Skip an update whose float16 gradients overflowed and halve the scale, or else raise it."""
    finite = jnp.stack([jnp.isfinite(g).all() for g in gradients.values()]).all()
    kept = jax.tree.map(lambda new, old: jnp.where(finite, new, old), updated, state)
    scale = state.loss_scale * jnp.where(finite, math.pow(2, 1 / LOSS_SCALE_DOUBLES_IN), 0.5)
    return kept._replace(loss_scale=jnp.clip(scale, 1, 2.0**24))


def _take(column: jax.Array, rows: jax.Array) -> jax.Array:
    return column.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def by_step(target: Target) -> NamedSharding:
    """For (steps, batch, ...) arrays."""
    return NamedSharding(target.mesh, PartitionSpec(None, "batch"))


def shape_of(array: Any, sharding: jax.sharding.Sharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
