"""TensorBoard, in a process of its own that listens on loopback."""

import atexit
import collections
import contextlib
import html
import http.client
import importlib.util
import json
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any, Literal, Self

from onchip.runtime.errors import InputError, OnchipError

HOST, USUAL_PORT = "127.0.0.1", 6006
START_SECONDS = 120
STARTED_LINE = re.compile(rf"TensorBoard \S+ at http://{re.escape(HOST)}:(\d+)/")


class Board(dict[Literal["url", "runs", "pid"], Any]):
    """`url`, `runs` and `pid` of a TensorBoard. It serves until `stop`, or until Python exits."""

    def __init__(self, sources: Sequence[str], port: int | None) -> None:
        """`sources` are TensorBoard's own arguments that say what to show."""
        if not importlib.util.find_spec("tensorboard"):
            raise InputError(
                "TensorBoard is not installed.",
                "Install onchip's tensorboard extra, or run: pip install tensorboard xprof",
            )
        if port and not _free(port):
            raise InputError(f"Port {port} is taken or forbidden.", "Leave out --port.")
        if port is None:
            port = USUAL_PORT if _free(USUAL_PORT) else 0
        # The fast loader would be a further process, with a port of its own.
        options = f"--host={HOST}", f"--port={port}", "--load_fast=false"
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tensorboard.main", *sources, *options],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self._port: int | None = None
        self._output: collections.deque[str] = collections.deque(maxlen=5)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self.cleanup = contextlib.ExitStack()
        """Closed when the server stops."""
        atexit.register(self.stop)

    def wait_for_data(self, scalar_sets: int) -> None:
        """Return once the page answers, and at least so many of TensorBoard's runs have curves."""
        deadline = time.monotonic() + START_SECONDS
        while not self._ready(scalar_sets):
            if self._process.poll() is not None:
                raise self._ended()
            if time.monotonic() > deadline:
                raise OnchipError(
                    f"TensorBoard did not show the runs' data within {START_SECONDS} s.",
                    f"Its last output:\n{''.join(self._output).rstrip()}",
                )
            time.sleep(0.1)
        runs = sorted(json.loads(self._get("/data/runs")))
        self.update({"url": f"http://{HOST}:{self._port}/", "runs": runs, "pid": self._process.pid})

    def wait(self) -> None:
        """Block while it serves."""
        while self._process.poll() is None:
            time.sleep(0.25)  # On Windows, Ctrl-C does not get through a wait for a process.
        if self._process.returncode:
            raise self._ended()

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._process.kill()  # It has nothing to save.
        self._process.wait()
        self._reader.join(5)
        self.cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.stop()

    def _repr_html_(self) -> str:
        url = html.escape(self["url"])
        return f'<a href="{url}" target="_blank">TensorBoard at {url}</a>'

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self._output.append(line)
                if found := STARTED_LINE.search(line):
                    self._port = int(found[1])

    def _ready(self, scalar_sets: int) -> bool:
        if self._port is None:
            return False
        try:
            loaded = json.loads(self._get("/data/plugin/scalars/tags")).values()
            return sum(map(bool, loaded)) >= scalar_sets and bool(self._get("/"))
        except (OSError, ValueError, http.client.HTTPException):
            return False

    def _get(self, path: str) -> bytes:
        # Not urllib, which would send this through the user's proxy.
        with contextlib.closing(
            http.client.HTTPConnection(HOST, self._port, timeout=30)
        ) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.read() if response.status == 200 else b""

    def _ended(self) -> OnchipError:
        self._reader.join(5)
        return OnchipError(
            f"TensorBoard ended with status {self._process.returncode}.",
            f"Its last output:\n{''.join(self._output).rstrip()}",
        )


def _free(port: int) -> bool:
    with socket.socket() as probe:
        if sys.platform == "linux":  # Elsewhere this would also admit a port that is in use.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError:
            return False
    return True
