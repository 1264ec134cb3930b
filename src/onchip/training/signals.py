"""Turns SIGTERM and Ctrl-C into an exception, raised only where the run can be saved."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

from onchip.distributed.group import ProcessGroup

SYNC_EVERY_S = 0.5
"""How often several hosts tell each other of signals and requests to stop."""
UNWINDING_S = 1.0
"""Signals within this time of a `Stop` are repeats of it, as from a wrapper that forwards them."""


class Stop(BaseException):
    """A signal asked the run to end. Not an Exception, so that no library swallows it."""


class Signals:
    """A signal to any host stops all of them at one step, or the others would wait for it."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group, self._synchronised = group, False
        self._dispatches, self._synced_at, self._sync_after = 0, time.monotonic(), 1
        self.received: str | None = None
        self._holding = False
        self._raised = -math.inf

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {number: signal.signal(number, self._receive) for number in _stopping()}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    @contextlib.contextmanager
    def held(self, holding: bool = True) -> Iterator[None]:
        """Within the block a signal waits for `check`; `held(False)` lets it through again."""
        before, self._holding = self._holding, holding
        try:
            if not holding:
                self.check()
            yield
        finally:
            self._holding = before

    def synchronise(self) -> None:
        """From now on, a signal to one of several hosts takes effect only in `poll`."""
        self._synchronised = self._group.count > 1

    def check(self) -> None:
        if not self._synchronised:
            self._raise_if_received()

    def poll(self, wants_stop: bool) -> bool:
        """Call after each dispatch. Raises `Stop` on all hosts once any has had a signal.

        Args:
            wants_stop: Whether a callback on this host has asked for a stop.

        Returns:
            Whether to stop, which is the same on all hosts.
        """
        if not self._synchronised:
            self._raise_if_received()
            return wants_stop
        self._dispatches += 1
        if self._dispatches < self._sync_after:
            return False
        seconds_each = (time.monotonic() - self._synced_at) / self._dispatches
        gap = max(1, min(2 * self._dispatches, int(SYNC_EVERY_S / max(seconds_each, 1e-6))))
        signals, stops, gaps = zip(
            *self._group.gather([self.received, wants_stop, gap]), strict=True
        )
        self._dispatches, self._synced_at, self._sync_after = 0, time.monotonic(), gaps[0]
        if received := next(filter(None, signals), None):
            self.received, self._group.ending_together = received, True
            self._raise_if_received()
        return any(stops)

    def _raise_if_received(self) -> None:
        if self.received:
            self._raised = time.monotonic()
            raise Stop(self.received)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self.received = self.received or signal.Signals(number).name
        # A later signal raises again, because Python drops an exception that lands in a finaliser.
        if not self._holding and time.monotonic() - self._raised > UNWINDING_S:
            self.check()


def _stopping() -> list[signal.Signals]:
    names = ["SIGINT", "SIGTERM", "SIGBREAK"]
    # A closed terminal ends the run, unless `nohup` said otherwise.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        names.append("SIGHUP")
    return [getattr(signal, name) for name in names if hasattr(signal, name)]
