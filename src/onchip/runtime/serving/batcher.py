"""Decodes uploads on a thread pool, and runs those that are ready as one batch."""

import base64
import contextlib
import dataclasses
import queue
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from .. import decode, drift, heatmaps
from ..predictor import Predictor
from ..threads import thread_count

JPEG = b"\xff\xd8\xff"
MAX_BATCH = 64
RECENT_IMAGES = 200
"""Drift is judged on this many."""
HEATMAP_SIDE = 640
MAX_PIXELS = 64_000_000
"""Enough for a phone's camera."""
MAX_DECODING_BYTES = 16 * MAX_PIXELS
"""For one image. The others wait while they would not fit beside it."""


@dataclasses.dataclass(frozen=True)
class Rejection:
    """Why a file gets no prediction. An exception's traceback would keep its pixels in memory."""

    reason: str
    too_large: bool = False
    """The file may be sound, but it is over the server's limit."""


Pending = Future[Mapping[str, Any] | Rejection]


@dataclasses.dataclass(frozen=True)
class _Job:
    pixels: np.ndarray
    more_frames: bool
    top: int
    answer: Pending


class Batcher:
    """A batch is whatever arrived while the previous one ran, so a lone request never waits."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self.images = self.batches = 0
        self.monitor = drift.Monitor(predictor.baseline, RECENT_IMAGES)
        self._explainer = ThreadPoolExecutor(1, thread_name_prefix="onchip-heatmap")
        self._max_batch = predictor.forward.warm_up(MAX_BATCH)
        self._decoders = ThreadPoolExecutor(thread_count(), thread_name_prefix="onchip-decode")
        self._opening, self._memory = threading.Lock(), decode.SharedMemory()
        self._ready: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._worker = threading.Thread(target=self._work, name="onchip-batch", daemon=True)
        self._worker.start()

    def submit(self, content: bytes, top: int) -> Pending:
        """The answer for a file's `content`, with its `top` classes. It can be cancelled."""
        answer: Pending = Future()
        self._decoders.submit(self._decode, content, top, answer)
        return answer

    def explain(self, content: bytes) -> Future[str]:
        """A data URL of the heat map of a file that `submit` has answered."""
        return self._explainer.submit(self._heatmap, content)

    def _heatmap(self, content: bytes) -> str:
        preprocess = self.predictor.preprocess
        with self._memory.hold(MAX_DECODING_BYTES // 2):
            pixels = decode.pixels_of(content, preprocess)
        grid = self.predictor.heatmap(pixels)
        with self._memory.hold(MAX_DECODING_BYTES // 2):
            drawn = heatmaps.as_jpeg(content, grid, preprocess, HEATMAP_SIDE)
        return f"data:image/jpeg;base64,{base64.b64encode(drawn).decode()}"

    def close(self) -> None:
        """Finish what was submitted, and end the threads."""
        self._decoders.shutdown()
        self._explainer.shutdown()
        self._ready.put(None)
        self._worker.join()

    def _decode(self, content: bytes, top: int, answer: Pending) -> None:
        if not answer.set_running_or_notify_cancel():
            return
        try:
            read = self._pixels(content)
        except decode.Unreadable as why:
            answer.set_result(Rejection(str(why)))
        except Exception as error:
            answer.set_exception(error)
        else:
            if isinstance(read, Rejection):
                answer.set_result(read)
            else:
                self._ready.put(_Job(*read, top, answer))

    def _pixels(self, content: bytes) -> tuple[np.ndarray, bool] | Rejection:
        # Opening a WebP or an animated image allocates its canvas, which `decode` does not count.
        is_jpeg = content.startswith(JPEG)
        with contextlib.ExitStack() as opening:
            if not is_jpeg:
                opening.enter_context(self._opening)
                opening.enter_context(self._memory.hold(MAX_DECODING_BYTES // 2))
            pixels, size = _cost(decode.opened(content))
        if pixels > MAX_PIXELS:
            return Rejection(f"it has more than the limit of {MAX_PIXELS:,} pixels", too_large=True)
        if size > MAX_DECODING_BYTES:
            limit = f"the limit of {MAX_DECODING_BYTES:,} bytes"
            return Rejection(f"decoding it takes more than {limit}", too_large=True)
        with self._memory.hold(0 if is_jpeg else size):
            picture = decode.picture_of(content, self.predictor.preprocess)
            return picture.fit(self.predictor.preprocess), picture.more_frames

    def _work(self) -> None:
        while True:
            jobs = [self._ready.get()]
            while len(jobs) < self._max_batch and not self._ready.empty():
                jobs.append(self._ready.get())
            if batch := [job for job in jobs if job]:
                self._run(batch)
            if jobs[-1] is None:
                return

    def _run(self, jobs: list[_Job]) -> None:
        self.images += len(jobs)
        self.batches += 1
        try:
            outputs = self.predictor.forward(np.stack([job.pixels for job in jobs]))
            by_top = {top: self.predictor.answers(outputs, top) for top in {j.top for j in jobs}}
        except Exception as error:
            for job in jobs:
                job.answer.set_exception(error)
        else:
            for row, job in enumerate(jobs):
                remark = {"first_frame_only": True} if job.more_frames else {}
                self.monitor.add(job.pixels, by_top[job.top][row])
                job.answer.set_result({**by_top[job.top][row], **remark})


def _cost(header: decode.Opened) -> tuple[int, int]:
    """An image's pixels, and the bytes that decoding it takes."""
    return header.width * header.height, decode.peak_bytes(header)
