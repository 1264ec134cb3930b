"""The training state as a checkpoint, and the thread that writes one on a timer.

The timer is what protects a run: a spot machine may vanish without a signal.
"""

import dataclasses
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from onchip.runs import formats
from onchip.runs.folder import Checkpoint
from onchip.runs.model import Variables
from onchip.runtime.errors import InputError
from onchip.runtime.notes import warn
from onchip.training.step import State


@dataclasses.dataclass(frozen=True)
class Best:
    """The best weights so far on the validation split."""

    step: int
    score: float
    loss: float
    variables: Variables


def encode(state: State, phase: int, best: Best | None) -> Checkpoint:
    """A checkpoint of `state`, which is on the host, in the phase with the index `phase`."""
    tensors = {_tensor_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}
    header: dict[str, Any] = {"phase": phase, "best": None}
    if best:
        header["best"] = {"step": best.step, "score": best.score, "loss": best.loss}
        tensors |= formats.add_prefix("best/params", best.variables[0])
        tensors |= formats.add_prefix("best/batch_stats", best.variables[1])
    return Checkpoint(int(state.step), header, tensors)


def restore_state(checkpoint: Checkpoint, template: State) -> State:
    """The stored state, which must have the structure and shapes of `template`."""

    def take(path: Any, leaf: np.ndarray) -> np.ndarray:
        found = checkpoint.tensors.get(name := _tensor_name(path))
        if found is None or found.shape != leaf.shape:
            raise InputError(
                f"The checkpoint does not fit this run: {name} should have shape "
                f"{leaf.shape}, and {'is missing' if found is None else f'has {found.shape}'}.",
                "Resume with the run's own checkpoints and model.",
            )
        return found

    return jax.tree.map_with_path(take, template)


def restore_variables(checkpoint: Checkpoint, prefix: str = "state") -> Variables:
    params = formats.strip_prefix(f"{prefix}/params", checkpoint.tensors)
    return params, formats.strip_prefix(f"{prefix}/batch_stats", checkpoint.tensors)


def restore_best(checkpoint: Checkpoint) -> Best | None:
    if not (best := checkpoint.header["best"]):
        return None
    return Best(best["step"], best["score"], best["loss"], restore_variables(checkpoint, "best"))


def muon_kernels(checkpoint: Checkpoint) -> frozenset[str]:
    """The kernels for which the checkpoint holds Muon's momentum."""
    names = (name for name in checkpoint.tensors if "/inner_states/muon/" in name)
    return frozenset(name.partition("/trace/")[2] for name in names)


def _tensor_name(path: Any) -> str:
    return f"state/{jax.tree_util.keystr(path, simple=True, separator='/')}"


class CheckpointWriter:
    def __init__(self, write: Callable[[Checkpoint], None], every: float, saved_step: int) -> None:
        self.saved_step = saved_step
        """The step that a resume would start from."""
        self._write, self._every = write, every
        self._last = time.monotonic()
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="onchip-checkpoint")
        self._writing: Future[None] | None = None
        self._warned = False

    def due(self) -> bool:
        if self._writing and not self._writing.done():
            return False
        self.wait()  # Raises the error of the last write, if it had one.
        return time.monotonic() - self._last >= self._every

    def save(self, checkpoint: Checkpoint) -> None:
        self.wait()
        self._last = time.monotonic()
        self._writing = self._pool.submit(self._store, checkpoint)

    def wait(self) -> None:
        if self._writing:
            self._writing.result()

    def close(self) -> None:
        self._pool.shutdown()

    def _store(self, checkpoint: Checkpoint) -> None:
        if checkpoint.step == self.saved_step or not formats.all_finite(checkpoint.tensors):
            return
        try:
            self._write(checkpoint)
        except OSError as error:
            # Training goes on: the space may be back by the next try, and nothing is lost so far.
            if not self._warned:
                warn(
                    f"The checkpoint of step {checkpoint.step:,} was not saved "
                    f"({error.strerror or error}). Until one is, a resume would "
                    f"start from step {self.saved_step:,}."
                )
            self._warned = True
        else:
            self.saved_step, self._warned = checkpoint.step, False
