"""The threads that read and decode. Pillow and the file system release the GIL as they work."""

import collections
import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

T = TypeVar("T")
U = TypeVar("U")

# Past this, threads only queue for the GIL.
MAX_THREADS = 32
PREFETCH = 3
# Rows that take under QUICK_S are mostly Python's work, which threads make twice as slow.
MANY_ROWS, QUICK_S, WARM_UP_S = 2000, 4e-4, 0.1


def thread_count() -> int:
    usable = getattr(os, "sched_getaffinity", None)
    return min(len(usable(0)) if usable else os.cpu_count() or 1, MAX_THREADS)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(thread_count(), thread_name_prefix="onchip-data")


def in_parallel(work: Callable[[int], T], rows: np.ndarray, most: int = 16) -> Iterator[T]:
    """`work(row)` for each row, in order, with few results held at once.

    A thread takes up to `most` rows at a time. `work` may itself call `in_parallel`.
    """
    threads = thread_count()
    share = min(max(len(rows) // (4 * threads), 1), most)
    pending: collections.deque[tuple[Future[list[T]], np.ndarray]] = collections.deque()

    def several(part: np.ndarray) -> list[T]:
        return [work(row) for row in part.tolist()]

    def oldest() -> list[T]:
        # Waiting only for work that has started cannot deadlock, even if every thread waits here.
        future, part = pending.popleft()
        return several(part) if future.cancel() else future.result()

    try:
        for start in range(0, len(rows), share):
            part = rows[start : start + share]
            pending.append((_pool(os.getpid()).submit(several, part), part))
            if len(pending) > 2 * threads:
                yield from oldest()
        while pending:
            yield from oldest()
    finally:
        for future, _ in pending:
            future.cancel()


def in_parallel_if_slow(work: Callable[[int], T], rows: np.ndarray, most: int) -> Iterator[T]:
    """Like `in_parallel`, but many rows are done in one thread for as long as they are quick."""
    done, quick = 0, len(rows) >= MANY_ROWS
    while quick and done < len(rows):
        began, block = time.perf_counter(), rows[done : done + min(8 + done, 256)]
        results = [work(row) for row in block.tolist()]
        # The first block also pays for imports, so it gets some more time.
        quick = time.perf_counter() - began < QUICK_S * len(block) + WARM_UP_S * (done == 0)
        done += len(block)
        yield from results
    yield from in_parallel(work, rows[done:], most)


@contextlib.contextmanager
def prefetch(work: Callable[[T], U], items: Iterable[T]) -> Iterator[Iterator[Future[U]]]:
    """Yield futures of `work` on each item in turn, with the next few always under way."""

    def futures() -> Iterator[Future[U]]:
        queue: collections.deque[Future[U]] = collections.deque()
        for item in items:
            queue.append(pool.submit(work, item))
            if len(queue) > PREFETCH:
                yield queue.popleft()
        yield from queue

    pool = ThreadPoolExecutor(2, thread_name_prefix="onchip-prefetch")
    try:
        yield futures()
    finally:
        pool.shutdown(cancel_futures=True)
