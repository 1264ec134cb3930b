"""Ends this process with a clear message when another host is lost.

The main thread cannot: it is then waiting, for good, in an exchange of gradients.
"""

import contextlib
import itertools
import json
import threading
import time
from typing import Any

from onchip.core.errors import Interrupted, OnchipError
from onchip.core.shutdown import abort

BEAT_S = 0.5
SILENCE_S = 45.0
RESUME = "Repeat the command on every host with --resume, to go on from the last checkpoint."


def lost(who: str) -> Interrupted:
    return Interrupted(f"Lost {who}, so the job cannot go on.", RESUME)


class HeartbeatMonitor:
    """Every host beats into the coordinator's store. Host 0 listens, and announces a silence."""

    def __init__(self, store: Any, prefix: str, index: int, count: int) -> None:
        self._store, self._prefix, self._index, self._count = store, prefix, index, count
        self._over = threading.Event()
        self._heard: dict[int, tuple[str | None, float]] = {}
        self._answered = time.monotonic()
        self._threads = [
            threading.Thread(target=work, name="onchip-lookout", daemon=True)
            for work in (self._beat, self._wait)
        ]
        for thread in self._threads:
            thread.start()

    def announce(self, error: OnchipError) -> None:
        """Tell the others why the job ends, and stop looking out."""
        self._over.set()
        words = json.dumps([error.cause, error.fix, error.exit_status])
        with contextlib.suppress(RuntimeError):  # Only the first reason is kept.
            self._store.key_value_set(f"{self._prefix}/ended/why", words)

    def stop(self) -> None:
        self._over.set()
        for thread in self._threads:
            thread.join(5)

    def coordinator_closed(self) -> None:
        if not self._over.is_set():
            abort(lost("host 0"))
        time.sleep(10)  # This process is ending by itself, which JAX must not cut short.

    def _beat(self) -> None:
        for beat in itertools.count():
            with contextlib.suppress(RuntimeError):  # `_wait` notices if it goes on failing.
                self._store.key_value_set(f"{self._prefix}/beats/{self._index}", str(beat), True)
                ended = self._store.key_value_dir_get(f"{self._prefix}/ended")
                self._answered = time.monotonic()
                if ended and not self._over.is_set():
                    self._end(*json.loads(ended[0][1]))
                if self._index == 0:
                    self._listen()
            if self._over.wait(BEAT_S):
                return

    def _listen(self) -> None:
        stored = self._store.key_value_dir_get(f"{self._prefix}/beats")
        beats, now = {int(key.rpartition("/")[2]): beat for key, beat in stored}, time.monotonic()
        for host in range(1, self._count):
            if host not in self._heard or self._heard[host][0] != beats.get(host):
                self._heard[host] = beats.get(host), now
            elif now - self._heard[host][1] > SILENCE_S and not self._over.is_set():
                self.announce(error := lost(f"host {host}, silent for {SILENCE_S:.0f} s"))
                self._end(error.cause, error.fix, error.exit_status)

    def _wait(self) -> None:
        while not self._over.wait(BEAT_S):
            if time.monotonic() - self._answered > SILENCE_S:
                abort(lost(f"host 0, silent for {SILENCE_S:.0f} s"))

    def _end(self, cause: str, fix: str, status: int) -> None:
        error = Interrupted(cause, fix) if status == 75 else OnchipError(cause, fix)
        error.exit_status = status
        self._over.set()
        abort(error, linger_s=3 * BEAT_S * (self._index == 0))
