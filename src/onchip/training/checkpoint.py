"""Writes checkpoints from a thread, on a timer: a spot machine may vanish without a signal."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from onchip.core.notes import warn
from onchip.runs import formats
from onchip.runs.folder import Checkpoint


class Saver:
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
        self.wait()  # Raises what the last write could not get past.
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
