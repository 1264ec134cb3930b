"""Everything that a step changes, and its flat form in a checkpoint."""

import fnmatch
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from onchip.core.errors import InputError, suggest
from onchip.recipes.recipe import Phase
from onchip.runs.formats import Tensors
from onchip.runs.model import Weights
from onchip.training.optim import transformation

FIRST_LOSS_SCALE = 2.0**15


class State(NamedTuple):
    step: Any
    updates: Any
    """How many this phase has applied: float16 skips those whose gradients overflow."""
    key: Any
    params: Weights
    statistics: Weights
    optimizer: Any
    average: tuple[Weights, Weights] | None
    loss_scale: Any

    @property
    def weights(self) -> tuple[Weights, Weights]:
        """The params and statistics to evaluate and save."""
        return self.average or (self.params, self.statistics)


def matching(names: Iterable[str], patterns: Sequence[str], setting: str) -> list[str]:
    """The weight names that match any pattern. A pattern that matches nothing is a mistake."""
    names = list(names)
    for pattern in patterns:
        if not any(fnmatch.fnmatchcase(name, pattern) for name in names):
            raise InputError(f"{setting}: {pattern!r} matches no weight.", suggest(pattern, names))
    return [name for name in names if any(fnmatch.fnmatchcase(name, p) for p in patterns)]


def fresh(phase: Phase, params: Weights, statistics: Weights, seed: int, step: int) -> State:
    """The state at the start of a phase, in NumPy so that nothing compiles."""
    trainable = {name: params[name] for name in matching(params, phase.trainable, "trainable")}
    matching(params, list(phase.optimizer.shares), "shares")
    shapes = jax.eval_shape(lambda p: transformation(phase.optimizer, 1.0, 0).init(p), trainable)

    def start(path: Any, shape: jax.ShapeDtypeStruct) -> np.ndarray:
        mean_square = phase.optimizer.name == "rmsprop" and "nu" in _name(path).split("/")[:-1]
        return np.full(shape.shape, phase.optimizer.initial_scale * mean_square, shape.dtype)

    return State(
        step=np.int32(step),
        updates=np.int32(0),
        key=np.array([0, seed], np.uint32),
        params=params,
        statistics=statistics,
        optimizer=jax.tree.map_with_path(start, shapes),
        average=(params, statistics) if phase.average else None,
        loss_scale=np.float32(FIRST_LOSS_SCALE),
    )


def to_host(tree: Any) -> Any:
    """Copies, since the next step reuses the device's buffers."""
    for leaf in jax.tree.leaves(tree):
        leaf.copy_to_host_async()
    return jax.tree.map(np.array, tree)


def to_device(tree: Any, sharding: jax.sharding.Sharding) -> Any:
    """Copies too: a CPU would otherwise share the arrays' memory, and the step writes to it."""
    copies = jax.tree.map(np.array, tree)
    if sharding.is_fully_addressable:
        return jax.device_put(copies, sharding)
    return jax.make_array_from_process_local_data(sharding, copies)


def flatten(state: State) -> Tensors:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def restore(template: State, stored: Tensors) -> State:
    def take(path: Any, leaf: np.ndarray) -> np.ndarray:
        found = stored.get(_name(path))
        if found is None or found.shape != leaf.shape:
            raise InputError(
                f"The checkpoint does not fit this run: {_name(path)} should have shape "
                f"{leaf.shape}, and {'is missing' if found is None else f'has {found.shape}'}.",
                "Resume with the run's own checkpoints and model.",
            )
        return found

    return jax.tree.map_with_path(take, template)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
