"""Ending the process from any thread, when the main one will never return."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from onchip.runtime.errors import OnchipError
from onchip.runtime.notes import say

Reporter = Callable[[OnchipError], None]

_reporters: list[Reporter] = [lambda error: say(f"{error.heading}: {error}")]
_once = threading.Lock()


@contextlib.contextmanager
def reported_by(reporter: Reporter) -> Iterator[None]:
    _reporters.append(reporter)
    try:
        yield
    finally:
        _reporters.remove(reporter)


def abort(error: OnchipError, linger_s: float = 0) -> NoReturn:
    _once.acquire()
    try:
        _reporters[-1](error)
    finally:
        exit_now(error.exit_status, linger_s)


def exit_now(status: int, linger_s: float = 0) -> NoReturn:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()  # type: ignore[union-attr]
    time.sleep(linger_s)
    os._exit(status)
