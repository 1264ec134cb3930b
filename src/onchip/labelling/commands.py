"""The commands that the buttons of `label` run: one trains, and one sorts copies into folders."""

import collections
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onchip.core.text import command_line
from onchip.runs.scores import score_line
from onchip.runtime.errors import InputError

LINES_SHOWN = 6


class Commands:
    """Runs one at a time, each in a process of its own.

    Args:
        data: DATA, as the user gave it.
        file: The fixes file.
        flags: Those that say how to read the data, with None for the ones not given.
        device: The value of --device.
        cache: The value of --cache.
    """

    def __init__(
        self, data: Any, file: Path, flags: Mapping[str, str | None], device: str, cache: Any
    ) -> None:
        self._data = _as_argument(data) if isinstance(data, str | os.PathLike) else None
        self._device = ["--device", device] * (device != "auto")
        flags = {**flags, "--fixes": _as_argument(file), "--cache": cache and os.fspath(cache)}
        self._flags = [word for flag, value in flags.items() if value for word in (flag, value)]
        self._folder, self._lock = Path.cwd(), threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._lines = collections.deque[str](maxlen=LINES_SHOWN)
        self._trained: str | None = None
        self._status: dict[str, Any] = {"running": None, "result": None, "failed": False}

    def state(self) -> dict[str, Any]:
        """Both commands as text, whether they can run, and how the latest is doing."""
        return {
            "train": command_line(["onchip", *self._words("train")]),
            "sort": command_line(["onchip", *self._words("sort")]),
            "canTrain": self._data is not None,
            "canSort": self._trained is not None,
            "lines": list(self._lines.copy()),
            **self._status,
        }

    def start(self, name: str) -> None:
        """Start "train" or "sort", as `name` says."""
        with self._lock:
            if self._status["running"]:
                raise InputError(f"The command to {self._status['running']} is still running.")
            if self._data is None or (name == "sort" and not self._trained):
                raise InputError("That needs a trained model, and data in files.")
            self._lines.clear()
            self._status = {"running": name, "result": None, "failed": False}
            words = [sys.executable, "-P", "-m", "onchip", *self._words(name), "--json"]
            output = tempfile.TemporaryFile()  # noqa: SIM115
            self._process = subprocess.Popen(
                words,
                cwd=self._folder,
                env=os.environ | {"PYTHONIOENCODING": "utf-8"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
            )
            self._watcher = threading.Thread(
                target=self._watch, args=(self._process, output), daemon=True
            )
            self._watcher.start()

    def close(self) -> None:
        if self._process:
            self._process.terminate()
            self._watcher.join()

    def _words(self, name: str) -> list[str]:
        new = next(
            p for n in itertools.count(1) if not (self._folder / (p := f"runs/{n}")).exists()
        )
        if name == "train":
            return ["train", self._data or "DATA", *self._flags, "--out", new, *self._device]
        # In the run's folder, because copies anywhere else could lie among the originals.
        run = self._trained or new
        return ["predict", run, self._data or "DATA", "--sort", f"{run}/sorted", *self._device]

    def _watch(self, process: subprocess.Popen[str], output: Any) -> None:
        with process, output:
            for line in process.stderr or ():
                self._lines.append(line.rstrip())
            status, result = process.wait(), f"It ended with status {process.returncode}."
            output.seek(0)
            printed = json.loads(output.read() or "{}") if status >= 0 else {}
        if error := printed.get("error"):
            result = f"{error['cause']} {error['fix']}"
        elif status == 0 and "result" in printed:
            self._trained = printed["path"]
            result = f"Trained {self._trained}: {score_line(printed['result'])} on your labels."
        elif status == 0:
            result = (
                f"Copied {printed['count']:,} photos into {Path(str(self._trained), 'sorted')}."
            )
        self._status = {"running": None, "result": result, "failed": status != 0}


def _as_argument(path: Any) -> str:
    """A name that begins with a dash would be taken for a flag."""
    text = os.fspath(path)
    return f".{os.sep}{text}" if text.startswith("-") else text
