"""Keep freed memory in the process, so that a training step does not page-fault its buffers."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Iterator

from onchip.runtime import notes

# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8
NEVER = -1

TRIM_INTERVAL_SECONDS = 0.1
TRIM_AFTER_BYTES = 2**26
ADVISE_FROM_SECONDS, ADVISE_FROM_SHARE = 5.0, 0.15
"""Of the process's CPU time, spent in the system."""


@functools.cache
def keep_large_blocks() -> bool:
    """Tell glibc to reuse large freed blocks instead of returning them to the system.

    The setting holds for the whole process and cannot be undone, so the command makes it and the
    library does not. Call it before any threads start, JAX's included.

    Returns:
        Whether it took effect. Without glibc nothing changes.
    """
    if not _has_glibc():
        return False
    libc = ctypes.CDLL(None)
    # Only the main arena can hold a block of over 64 MB without a separate mapping.
    settings = {M_ARENA_MAX: 1, M_MMAP_MAX: 0, M_TRIM_THRESHOLD: NEVER}
    accepted = all(libc.mallopt(option, value) for option, value in settings.items())
    # Only now: a thread that starts before the limit is set creates a second arena.
    threading.Thread(
        target=_trim_after_growth, args=(libc,), name="onchip-heap", daemon=True
    ).start()
    return accepted


@contextlib.contextmanager
def advising() -> Iterator[None]:
    """After work on a CPU, name `keep_large_blocks` if it would probably have saved much time."""
    before = os.times()
    yield
    after = os.times()
    system, user = after.system - before.system, after.user - before.user
    much = system >= max(ADVISE_FROM_SECONDS, ADVISE_FROM_SHARE * (system + user))
    if much and _has_glibc() and not keep_large_blocks.cache_info().currsize:
        notes.note(
            f"The system took {system / (system + user):.0%} of the CPU time, probably to map "
            "memory for each step. To avoid that, use the onchip command, or start your program "
            "with: from onchip.core.allocator import keep_large_blocks; keep_large_blocks()"
        )


def _trim_after_growth(libc: ctypes.CDLL) -> None:
    """Return free pages to the system whenever the heap has grown.

    A freed aligned block can be a few bytes too small for the same request again (glibc bug
    14581). The heap then grows by a whole step's buffers, about seven times before it settles.
    """
    libc.sbrk.argtypes, libc.sbrk.restype = [ctypes.c_ssize_t], ctypes.c_size_t
    trimmed_end = libc.sbrk(0)
    while True:
        time.sleep(TRIM_INTERVAL_SECONDS)
        if libc.sbrk(0) > trimmed_end + TRIM_AFTER_BYTES:
            libc.malloc_trim(0)
            trimmed_end = libc.sbrk(0)


def _has_glibc() -> bool:
    if sys.platform != "linux":
        return False
    try:
        return bool(os.confstr("CS_GNU_LIBC_VERSION"))
    except (ValueError, OSError):
        return False
