"""Sets up a TPU's workers, and sends commands to the agent on each (`vm/agent.py`)."""

import base64
import contextlib
import functools
import hashlib
import importlib.metadata
import io
import json
import math
import sys
import threading
import time
import tomllib
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import onchip
from onchip.cloud import gcloud
from onchip.cloud.gcloud import Node
from onchip.cloud.job import Inputs, RemoteJob
from onchip.cloud.ledger import Ledger
from onchip.cloud.vm import archive
from onchip.cloud.vm.agent import DOWNLOAD, REPLY_PREFIX
from onchip.cloud.vm.boot import JOBS_FOLDER
from onchip.runtime.errors import OnchipError
from onchip.runtime.notes import say
from onchip.runtime.versions import FORMAT

PACKAGE = Path(__file__).parents[1]
PINNED = ("jax", "flax", "optax")
MAX_CONNECTIONS = 16
KEEP_ALIVE_S = 120.0

Reply = dict[str, Any]
T = TypeVar("T")

_WHEEL = b"Wheel-Version: 1.0\nGenerator: onchip\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
_MAIN = b"from onchip.cloud.vm.agent import main\n\nmain()\n"


class Uploads:
    """The files that workers are sent, built in `scratch` once and only if needed."""

    def __init__(self, job: RemoteJob, scratch: Path) -> None:
        self.job, self.scratch = job, scratch
        self._wheel = build_wheel()

    @functools.cached_property
    def inputs(self) -> tuple[Inputs, Path, str]:
        """The job's input files, their archive and its checksum."""
        found, path = self.job.inputs(), self.scratch / "inputs.tar"
        if found.bytes > 10**8:
            say(f"Packing {len(found.files):,} files, {found.bytes / 1e6:,.0f} MB.")
        return found, path, archive.pack(found.files.items(), path)

    def bundle(self, settings: Mapping[str, Any]) -> Path:
        """Write a zip file that Python runs: the agent, its `settings` and a wheel of onchip.

        The user's arguments travel in it, so that they never pass through a shell.
        """
        name, content = self._wheel
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        install = {"wheel": name, "python": python, "pins": _pins()}
        build = _digest(content + json.dumps(install).encode())
        files = {
            "__main__.py": _MAIN,
            "onchip/__init__.py": b"",
            "onchip/cloud/__init__.py": b"",
            "job.json": json.dumps(
                {"format": FORMAT, **settings, **install, "build": build}
            ).encode(),
            name: content,
        }
        for source in sorted((PACKAGE / "cloud" / "vm").glob("*.py")):
            files[f"onchip/cloud/vm/{source.name}"] = source.read_bytes()
        (path := self.scratch / "bundle.pyz").write_bytes(_zipped(files))
        return path


class Workers:
    """The hosts of one TPU.

    Args:
        node: The TPU.
        ledger: The job's ledger.
        time_left: Gives the seconds that the next command may take at most, or raises.
    """

    def __init__(
        self, node: Node, ledger: Ledger, time_left: Callable[[], float] = lambda: math.inf
    ) -> None:
        self.node = node
        self.numbers = range(node.workers)
        self._connections = [gcloud.Connection(node.address, number) for number in self.numbers]
        self._bundle, self._folder = ledger.bundle_name, f"{JOBS_FOLDER}/{ledger.job}"
        self.last_reply = time.time()
        self._time_left = time_left

    def each(self, action: Callable[[int], T], numbers: Sequence[int] | None = None) -> list[T]:
        """Call `action` for each worker. `--worker=all` would mix their output."""
        numbers = self.numbers if numbers is None else numbers
        if len(numbers) == 1:
            return [action(numbers[0])]  # In this thread, where a signal can interrupt it.
        with ThreadPoolExecutor(MAX_CONNECTIONS) as pool:
            return list(pool.map(action, numbers))

    def call(self, worker: int, *words: object, timeout: float = gcloud.QUERY_TIMEOUT_S) -> Reply:
        """Run one of the agent's commands on `worker`, and return its reply."""
        command = ["python3", self._bundle, *map(str, words)]
        printed = self._connections[worker].run(command, min(timeout, self._time_left()))
        for line in reversed(printed.splitlines()):
            if line.startswith(REPLY_PREFIX):
                reply: Reply = json.loads(line.removeprefix(REPLY_PREFIX))
                self.last_reply = time.time()
                return reply
        raise gcloud.GcloudError(f"Worker {worker} of {self.node.address.name} gave no answer.")

    def call_all(self, *words: object, timeout: float = gcloud.QUERY_TIMEOUT_S) -> list[Reply]:
        return self.each(lambda worker: self.call(worker, *words, timeout=timeout))

    def start_watchdogs(self, bundle: Path, due: int) -> None:
        """Upload the agent, and have the TPU shut itself down by the time `due`."""

        def upload(worker: int) -> None:
            timeout = min(gcloud.OPERATION_TIMEOUT_S, self._time_left())
            self._connections[worker].upload(bundle, self._bundle, timeout)
            self.call(worker, "watch", due, worker)

        upload(0)  # Alone, because gcloud's first connection makes and registers a key.
        self.each(upload, self.numbers[1:])

    @contextlib.contextmanager
    def keeping_alive(self) -> Iterator[None]:
        """Tell the watchdog, during a long installation or upload, that this computer is there."""
        done = threading.Event()

        def repeat() -> None:
            while not done.wait(KEEP_ALIVE_S):
                with contextlib.suppress(OnchipError):  # The main thread meets the same failure.
                    self.call(0, "status")

        threading.Thread(target=repeat, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def deploy(self, uploads: Uploads, folder: Path) -> None:
        """Install onchip, and upload the inputs and what the run's `folder` holds so far."""
        inputs, path, checksum = uploads.inputs
        say(f"Installing Python and onchip on {self.node.address.name}.")
        states = self.call_all("install", *uploads.job.extras, timeout=gcloud.OPERATION_TIMEOUT_S)
        outdated = [n for n in self.numbers if states[n]["inputs"] != inputs.version]
        if inputs.files and outdated:
            say(f"Uploading {len(inputs.files):,} files, {inputs.bytes / 1e6:,.1f} MB.")
            self.each(lambda n: self._send(n, path, checksum, inputs.version), outdated)
        # Only worker 0 needs the run: it passes the checkpoint on to the others.
        if files := archive.run_files(folder):
            run_checksum = archive.pack(files, uploads.scratch / "run.tar")
            self._send(0, uploads.scratch / "run.tar", run_checksum, run_checksum)

    def launch(self, attempt: int, seconds: float) -> None:
        """Start training where this attempt has not been started, and set its deadline."""
        self.call_all("launch", attempt, round(seconds))

    def download_run(self, path: Path) -> None:
        """Fetch the archive that the last `poll` of worker 0 wrote."""
        remote = f"{self._folder}/{DOWNLOAD}"
        self._connections[0].download(remote, path, gcloud.OPERATION_TIMEOUT_S)

    def _send(self, worker: int, path: Path, checksum: str, version: str) -> None:
        self._connections[worker].upload(path, f"{self._folder}/{path.name}", self._time_left())
        self.call(worker, "receive", path.stem, checksum, version, timeout=math.inf)


def build_wheel() -> tuple[str, bytes]:
    """The name and content of a wheel of the running onchip. It needs no checkout or index."""
    stem = f"onchip-{onchip.__version__}"
    files = {
        path.relative_to(PACKAGE.parent).as_posix(): path.read_bytes()
        for path in sorted(PACKAGE.rglob("[!.]*"))
        if path.parent.name != "__pycache__" and path.is_file()
    }
    files[f"{stem}.dist-info/METADATA"] = _metadata().encode()
    files[f"{stem}.dist-info/WHEEL"] = _WHEEL
    record = f"{stem}.dist-info/RECORD"
    rows = [f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in files.items()]
    files[record] = "".join([*rows, f"{record},,\n"]).encode()
    return f"{stem}-py3-none-any.whl", _zipped(files)


def _metadata() -> str:
    """An editable install's metadata may be outdated, so its checkout is read instead."""
    checkout = PACKAGE.parents[1] / "pyproject.toml"
    project = tomllib.loads(checkout.read_text("utf-8")).get("project") if checkout.exists() else {}
    if not project or project.get("name") != "onchip":
        return importlib.metadata.distribution("onchip").read_text("METADATA") or ""
    lines = ["Metadata-Version: 2.1", "Name: onchip", f"Version: {onchip.__version__}"]
    lines += [f"Requires-Dist: {needed}" for needed in project["dependencies"]]
    for extra, needs in project["optional-dependencies"].items():
        lines.append(f"Provides-Extra: {extra}")
        for needed, _, marker in (text.partition(";") for text in needs):
            also = f" and ({marker.strip()})" if marker else ""
            lines.append(f'Requires-Dist: {needed}; extra == "{extra}"{also}')
    return "\n".join([*lines, ""])


def _pins() -> list[str]:
    """The releases in use here. Development builds are left out, since no index has them."""
    versions = {name: importlib.metadata.version(name) for name in PINNED}
    return [f"{name}=={v}" for name, v in versions.items() if v.replace(".", "").isdecimal()]


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()


def _zipped(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for name, content in files.items():
            zipped.writestr(zipfile.ZipInfo(name), content)  # No date, so that it is repeatable.
    return buffer.getvalue()
