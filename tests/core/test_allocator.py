import functools
import os
import platform
import subprocess
import sys

import pytest

from onchip.core import allocator
from onchip.runtime import notes

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

SCRIPT = """
import ctypes, threading
from onchip.core.allocator import keep_large_blocks

assert keep_large_blocks()
thread = threading.Thread(target=lambda: bytearray(2**20))
thread.start()
thread.join()
ctypes.CDLL(None).malloc_stats()
"""


def test_all_threads_share_the_arena_that_can_keep_large_blocks():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True
    )
    assert done.stderr.count("Arena ") == 1


@pytest.mark.parametrize(
    ("user", "system", "called", "advised"),
    [(30, 10, False, True), (30, 10, True, False), (300, 10, False, False), (3, 1, False, False)],
)
def test_advice_needs_much_system_time_and_the_default_allocator(
    user, system, called, advised, monkeypatch
):
    times = (os.times_result((7 + n * user, 2 + n * system, 0, 0, 0)) for n in (0, 1))
    monkeypatch.setattr(allocator.os, "times", times.__next__)
    monkeypatch.setattr(allocator, "keep_large_blocks", functools.cache(lambda: True))
    if called:
        allocator.keep_large_blocks()
    with notes.collect() as said, allocator.advising():
        pass
    assert ["25% of the CPU time" in line for line in said] == [True] * advised
