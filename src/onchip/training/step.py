"""The training step: one jitted program, built from a target and shapes alone."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

from onchip.data.batches import DeviceBatch, shapes_of
from onchip.hardware.fusion import sums_across_devices
from onchip.hardware.target import Target
from onchip.recipes.recipe import Phase
from onchip.runs.model import Variables, Weights
from onchip.training.objective import LossInputs, Objective, StepMetrics
from onchip.training.optim import matching, transformation

FIRST_LOSS_SCALE = 2.0**15
LOSS_SCALE_DOUBLES_IN = 2000


class State(NamedTuple):
    """Everything that a step changes."""

    step: Any
    updates: Any
    """How many updates this phase has applied: float16 skips those whose gradients overflow."""
    key: Any
    params: Weights
    batch_stats: Weights
    optimizer: Any
    ema: Variables | None
    loss_scale: Any

    @property
    def variables(self) -> Variables:
        """The weights to evaluate and save."""
        return self.ema or (self.params, self.batch_stats)


class StepInputs(NamedTuple):
    """What a block of consecutive steps needs, already on the device."""

    first_step: Any
    learning_rates: Any
    rows: Any
    """(steps, batch) row numbers into `examples`, or None when `examples` is the one batch."""
    examples: DeviceBatch
    constants: dict[str, Any]
    """The objective's."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainStep:
    phase: Phase
    objective: Objective
    target: Target
    to_inputs: Callable[[DeviceBatch, jax.Array], jax.Array]
    """(stored examples, random key) -> what the network takes."""
    muon_kernels: frozenset[str]
    accumulate: int = 1

    def new_state(self, variables: Variables, seed: int, step: int) -> State:
        """The state at the start of the phase, with only the shapes of the optimiser's state."""
        params, batch_stats = variables
        return State(
            step=np.int32(step),
            updates=np.int32(0),
            key=np.array([0, seed], np.uint32),
            params=params,
            batch_stats=batch_stats,
            optimizer=jax.eval_shape(self._init_optimizer, params),
            ema=variables if self.phase.ema_decay or self.phase.start_share else None,
            loss_scale=np.float32(FIRST_LOSS_SCALE),
        )

    def lower_init(self) -> jax.stages.Lowered:
        """The program that makes the optimiser's first state from the params."""
        replicated = self.target.replicated
        params = shapes_of(self.objective.network.shapes[0], replicated)
        return jax.jit(self._init_optimizer, out_shardings=replicated).lower(params)

    def lower(self, inputs: StepInputs, steps: int) -> jax.stages.Lowered:
        """The program that takes `steps` steps in one dispatch.

        It maps (state, inputs) to the new state and a row of `StepMetrics` for each step, and
        reuses the buffers of the state that it is given.
        """

        def train(state: State, inputs: StepInputs) -> tuple[State, jax.Array]:
            if steps == 1:
                state, metrics = self._step(state, inputs)
                return state, metrics[None]
            return jax.lax.scan(lambda s, _: self._step(s, inputs), state, length=steps)

        replicated = self.target.replicated
        state = shapes_of(self.new_state(self.objective.network.shapes, 0, 0), replicated)
        with sums_across_devices(len(self.target.devices) > 1):
            return jax.jit(train, donate_argnums=0, out_shardings=replicated).lower(state, inputs)

    def _trainable(self, params: Weights) -> Weights:
        return {name: params[name] for name in matching(params, self.phase.trainable, "trainable")}

    def _init_optimizer(self, params: Weights) -> Any:
        optimizer = transformation(self.phase.optimizer, 1.0, 0, self.muon_kernels)
        return optimizer.init(self._trainable(params))

    def _step(self, state: State, inputs: StepInputs) -> tuple[State, jax.Array]:
        at = state.step - inputs.first_step
        examples = inputs.examples
        if inputs.rows is not None:
            examples = jax.tree.map(lambda column: _take(column, inputs.rows[at]), examples)
            examples = jax.lax.with_sharding_constraint(examples, self.target.batched)
        key = jax.random.fold_in(
            jax.random.wrap_key_data(state.key, impl="threefry2x32"), state.step
        )
        augment_key, network_key = jax.random.split(key)
        batch = LossInputs(
            inputs=self.to_inputs(examples, augment_key),
            labels=examples.labels,
            valid=examples.valid,
            weights=self.objective.weights(inputs.constants, examples.labels, examples.valid),
        )
        gradients, batch_stats, metrics = self._gradients(
            state, inputs.constants, batch, network_key
        )
        updated = self._update(state, gradients, batch_stats, inputs.learning_rates[at])
        return updated._replace(step=state.step + 1), jnp.stack(metrics)

    def _gradients(
        self, state: State, constants: dict[str, Any], batch: LossInputs, key: jax.Array
    ) -> tuple[Weights, Weights, StepMetrics]:
        scale = state.loss_scale if self.target.precision == "float16" else 1.0

        def scaled_loss(trainable: Weights, batch_stats: Weights, part: Any, key: Any) -> Any:
            loss, batch_stats, metrics = self.objective.loss(
                state.params | trainable, batch_stats, constants, part, key, self.accumulate
            )
            return loss * scale, (batch_stats, metrics)

        trainable, gradient = self._trainable(state.params), jax.grad(scaled_loss, has_aux=True)
        if self.accumulate == 1:
            total, (batch_stats, metrics) = gradient(trainable, state.batch_stats, batch, key)
        else:

            def add(carry: Variables, part: Any) -> Any:
                gradients, (batch_stats, metrics) = gradient(trainable, carry[1], *part)
                return (jax.tree.map(jnp.add, carry[0], gradients), batch_stats), metrics

            parts = jax.tree.map(self._split, batch), jax.random.split(key, self.accumulate)
            start = jax.tree.map(jnp.zeros_like, trainable), state.batch_stats
            (total, batch_stats), metrics = jax.lax.scan(add, start, parts)
            metrics = jax.tree.map(jnp.sum, metrics)
        return jax.tree.map(lambda g: g / scale, total), batch_stats, metrics

    def _split(self, column: jax.Array) -> jax.Array:
        """Into `accumulate` parts of every n-th example, so that none leaves its device."""
        parts = column.reshape(-1, self.accumulate, *column.shape[1:]).swapaxes(0, 1)
        return jax.lax.with_sharding_constraint(parts, by_step(self.target))

    def _update(self, state: State, gradients: Weights, batch_stats: Weights, lr: Any) -> State:
        trainable = self._trainable(state.params)
        if l2 := self.phase.loss.l2:
            # The gradient of l2 * sum(w**2) / 2, without the pass that would sum the squares.
            names = matching(trainable, self.phase.loss.l2_on, "l2_on")
            gradients = gradients | {name: gradients[name] + l2 * trainable[name] for name in names}
        rule = transformation(self.phase.optimizer, lr, state.updates, self.muon_kernels)
        changes, optimizer = rule.update(gradients, state.optimizer, trainable)
        params = state.params | optax.apply_updates(trainable, changes)
        ema = state.ema
        if share := self.phase.start_share:
            # Following only a part of every change keeps the rest of the starting weights.
            ema = jax.tree.map(
                lambda mean, new, old: mean + (1 - share) * (new - old),
                ema,
                (params, batch_stats),
                (state.params, state.batch_stats),
            )
        elif ema is not None:
            decay = jnp.minimum(self.phase.ema_decay, (1 + state.updates) / (10 + state.updates))
            ema = optax.incremental_update((params, batch_stats), ema, 1 - decay)
        updated = state._replace(
            updates=state.updates + 1,
            params=params,
            batch_stats=batch_stats,
            optimizer=optimizer,
            ema=ema,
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
