import platform
import subprocess
import sys

import pytest

SCRIPT = """
import ctypes, threading
from onchip.core.allocator import keep_large_blocks

assert keep_large_blocks()
thread = threading.Thread(target=lambda: bytearray(2**20))
thread.start()
thread.join()
ctypes.CDLL(None).malloc_stats()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_all_threads_share_the_arena_that_can_keep_large_blocks():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True
    )
    assert done.stderr.count("Arena ") == 1
