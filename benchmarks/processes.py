"""Start, time and end the frameworks' processes."""

import contextlib
import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from onchip.runs.folder import METRICS, RunFolder

ROOT = Path(__file__).parents[1]
LIMIT_SECONDS = 3600


class Failed(Exception):
    """A framework gave no figure. The message says why."""


def missing(*libraries: str) -> list[str]:
    return [name for name in libraries if not importlib.util.find_spec(name)]


def environment(**settings: str) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    # libtpu asks a cloud's metadata server unless told not to, and no benchmark needs a TPU.
    own = {"PYTHONPATH": path, "TPU_SKIP_MDS_QUERY": "1"}
    # Without bytecode, every process would compile its libraries, which adds seconds to PyTorch.
    return os.environ | own | {"PYTHONDONTWRITEBYTECODE": ""} | settings


def end(process: subprocess.Popen) -> None:
    """With everything that it started."""
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()
        process.kill()
    process.wait()


def describe_exit(errors: bytes, status: int) -> str:
    lines = errors.decode(errors="replace").strip().splitlines()
    return f"it ended with status {status}: {' '.join(' '.join(lines[-8:]).split())[-700:]}"


@dataclasses.dataclass(frozen=True)
class Finished:
    started: float
    """By `time.time`, which the process and its files share."""
    seconds: float
    peak_bytes: int | None
    output: str

    @property
    def result(self) -> Any:
        """What a `call` returned."""
        return json.loads(self.output.splitlines()[-1])


def python(*arguments: object, executable: str = sys.executable, **settings: str) -> Finished:
    """Run Python to its end, with `settings` added to the environment."""
    command = [executable, *map(str, arguments)]
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        started, before = time.time(), time.perf_counter()
        process = subprocess.Popen(
            command, stdout=output, stderr=errors, env=environment(**settings)
        )
        watchdog = threading.Timer(LIMIT_SECONDS, process.kill)
        watchdog.start()
        try:
            peak = _wait(process)
        finally:
            watchdog.cancel()
            end(process)
        seconds = time.perf_counter() - before
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise Failed(describe_exit(errors.read(), process.returncode))
        return Finished(started, seconds, peak, output.read().decode(errors="replace"))


def _wait(process: subprocess.Popen) -> int | None:
    """Returns the peak resident bytes, where the system keeps them."""
    if not hasattr(os, "wait4"):
        process.wait()
        return None
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def call(task: str, arguments: dict[str, Any], **settings: str) -> Finished:
    """Run `module.function` of the frameworks in a process of its own."""
    return python("-m", "benchmarks.task", task, json.dumps(arguments, default=str), **settings)


@dataclasses.dataclass(frozen=True)
class Trained:
    process: Finished
    record: dict[str, Any]
    rows: list[dict[str, Any]]
    """The run's metrics, with `seconds` counted from the start of the process."""


def train(data: object, *flags: object, **settings: str) -> Trained:
    """`onchip train`, into a folder that is then removed."""
    with tempfile.TemporaryDirectory() as scratch:
        run = RunFolder(Path(scratch) / "run")
        process = python("-m", "onchip", "train", data, *flags, "--out", run.path, **settings)
        rows = list(run.metrics())
        # The run's own clock starts after Python has. The file's time is that of its last row.
        lead = (run.path / METRICS).stat().st_mtime - process.started - rows[-1]["seconds"]
        rows = [row | {"seconds": row["seconds"] + lead} for row in rows]
        return Trained(process, run.record(), rows)
