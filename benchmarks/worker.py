"""One framework on one model, in a process that times a round whenever it is asked to."""

import contextlib
import importlib
import json
import math
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from typing import Any

import psutil

from benchmarks.cases import CASES
from benchmarks.processes import Failed, describe_exit, end, environment
from onchip.core.allocator import keep_large_blocks

WARM_UP = {"cpu": 1, "gpu": 4}
"""torch.compile records its CUDA graphs on a later call than the first."""
MAX_KERNEL_SHARE, RETRIES = 0.2, 4
"""A round with this share in the kernel was still growing the heap, and is not yet steady."""


class Worker:
    """Starts and controls the process. `framework` is a library, or `library:variant`."""

    def __init__(
        self, framework: str, model: str, device: str, batch: int, settings: dict[str, str]
    ) -> None:
        library, _, variant = framework.partition(":")
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "benchmarks.worker",
                library,
                variant,
                model,
                device,
                str(batch),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=environment(KERAS_BACKEND=variant, **settings),
            text=True,
        )
        self._answers: queue.Queue[str] = queue.Queue()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def has_answered(self) -> bool:
        return not self._answers.empty()

    def answer(self, limit: float) -> Any:
        """The first is the framework's facts, once it has compiled and warmed up."""
        try:
            line = self._answers.get(timeout=limit)
        except queue.Empty:
            raise Failed("it ran out of time") from None
        if not line:
            self._errors.seek(0)
            raise Failed(describe_exit(self._errors.read(), self._process.wait()))
        return json.loads(line)

    def measure(self, seconds: float, limit: float) -> float:
        """Images a second."""
        with contextlib.suppress(OSError):  # `answer` tells how it died.
            print(seconds, file=self._process.stdin, flush=True)
        return self.answer(limit)

    def pause(self, paused: bool) -> None:
        """With the processes that it started to compile."""
        family = []
        with contextlib.suppress(psutil.Error):
            if self._process.poll() is None:
                family = [own := psutil.Process(self._process.pid), *own.children(recursive=True)]
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.suspend() if paused else process.resume()

    def close(self) -> None:
        end(self._process)
        self._listener.join(5)
        for stream in (self._process.stdin, self._process.stdout, self._errors):
            with contextlib.suppress(OSError):
                stream.close()

    def _listen(self) -> None:
        for line in self._process.stdout:
            self._answers.put(line)
        self._answers.put("")


def serve(library: str, variant: str, model: str, device: str, batch: str) -> None:
    started = time.perf_counter()
    keep_large_blocks()  # As the `onchip` command does. It helps the peers as much.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    module = importlib.import_module(f"benchmarks.frameworks.with_{library}")
    runner = module.prepare(CASES[model], variant, device, int(batch))
    for _ in range(WARM_UP[device]):
        runner.advance(1)
    runner.release()
    facts = runner.facts | {"ready_s": time.perf_counter() - started}
    print(json.dumps(facts), file=answers, flush=True)
    steps, retries = 1, RETRIES if device == "cpu" and library != "keras" else 0
    for wanted in map(float, sys.stdin):
        if device == "gpu":
            runner.advance(1)  # Takes back the memory that `release` freed.
        while True:
            before, in_kernel = time.perf_counter(), os.times().system
            images = runner.advance(steps)
            seconds = time.perf_counter() - before
            if seconds < wanted / 2:
                steps = math.ceil(images / int(batch) * wanted / seconds)
            elif retries and os.times().system - in_kernel > MAX_KERNEL_SHARE * seconds:
                retries -= 1
            else:
                break
        runner.release()
        print(images / seconds, file=answers, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
