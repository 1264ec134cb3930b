import contextlib
import io
import json
import os
import py_compile
import shlex
import shutil
import site
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

import numpy as np
import pytest
from helpers import written

from onchip.cloud import gcloud, lifecycle, workers
from onchip.runs import formats

pytest.importorskip("fcntl", reason="the mock gcloud needs a POSIX system")
from cloud.standin import gcloud as standin

STANDIN = Path(__file__).with_name("standin")
FORBIDDEN = (
    "sudo shutdown poweroff halt reboot systemctl ssh scp curl wget pip pip3 uv pkill killall "
    "crontab systemd-run runuser"
)


class Cloud:
    """The stand-in gcloud's state, which a test sets up and inspects."""

    def __init__(self, root, template):
        self.root = root
        self._lock = threading.Lock()
        root.mkdir()
        (root / "template").symlink_to(template)
        (root / "buckets" / "lab").mkdir(parents=True)
        self._programs()
        passed_on = (
            "ONCHIP_CACHE",
            "TPU_SKIP_MDS_QUERY",
            "AWS_EC2_METADATA_DISABLED",
            "NO_GCE_CHECK",
        )
        environment = {name: os.environ[name] for name in passed_on}
        environment |= {"PATH": str(root / "vm"), "JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1"}
        written(root / "environment.json", json.dumps(environment))
        written(root / "libraries.json", json.dumps(site.getsitepackages()))
        written(root / "cloud.json", "{}")
        written(root / "skipped", "0")
        self.skipped = 0
        self.set(roles=["roles/editor"], bucket_locations=[])
        self.set(nodes={}, made=0, calls=[], faults={}, script=[], settles={}, log=[])
        self.set(config={"core": {"project": "lab"}, "compute": {"zone": "us-west4-a"}})
        self.set(plans=[{"save": 10, "then": "finish"}])

    def _programs(self):
        def program(path, *lines):
            path.parent.mkdir(exist_ok=True)
            written(path, "\n".join(["#!/bin/sh", *lines, ""])).chmod(0o755)

        def bare(script, *words):
            compiled = (root / "template").resolve().with_name(f"{script}c")
            return shlex.join([sys.executable, "-I", "-S", str(compiled), str(root), *words])

        root, record_pid = self.root, 'echo $$ >> "$HOME/.pids" || exit 1'
        for folder in ("laptop", "vm"):
            program(root / folder / "gcloud", f'exec {bare("gcloud.py")} "$@"')
        for name in FORBIDDEN.split():
            program(
                root / "vm" / name, f"echo {name} >> {shlex.quote(str(root))}/forbidden", "exit 1"
            )
        # Without its site packages: a bare VM has only the standard library.
        system = shlex.quote(os.environ.get("ONCHIP_TEST_VM_PYTHON", sys.executable))
        clock = shlex.join([str(STANDIN / "python3.py"), str(root)])
        program(root / "vm" / "su", '[ "$1$3" = -l-c ] && cd "$HOME" && exec /bin/sh -c "$4"')
        program(
            root / "vm" / "python3",
            record_pid,
            f'if [ "$1 $2" = "-m pip" ]; then shift 2; exec {bare("tools.py", "pip")} "$@"; fi',
            f'[ "$1" = -c ] || [ -e "$1" ] || exec {system} "$@"',
            f'exec {system} -I -S {clock} "$@"',
        )
        for name in ("uv", "python"):
            program(root / "installed" / name, record_pid, f'exec {bare("tools.py", name)} "$@"')

    def __getitem__(self, key):
        return json.loads((self.root / "cloud.json").read_text())[key]

    def set(self, **values):
        path = self.root / "cloud.json"
        with self._locked():
            new = json.dumps(json.loads(path.read_text()) | values)
            written(self.root / "cloud.set", new).replace(path)

    @contextlib.contextmanager
    def _locked(self):
        with (self.root / "cloud.lock").open("w") as lock:
            standin.fcntl.flock(lock, standin.fcntl.LOCK_EX)
            yield

    def add(self, name, type="v5litepod-8", state="READY", zone="us-west4-a", job=None, **options):
        labels = job and {"onchip-job": job}
        options = {"type": type, "state": state, "spot": False, "labels": labels} | options
        self._do("add", f"projects/lab/locations/{zone}/nodes/{name}", json.dumps(options))

    def skip(self, seconds):
        """Move every clock forward: this computer's, the workers' and the audit log's."""
        self.skipped += seconds
        written(self.root / "skipped.new", str(self.skipped)).replace(self.root / "skipped")

    def restart(self, wipe=False):
        self._do("restart", str(wipe))

    def preempt(self):
        self._do("preempt")

    def _do(self, *words):
        with self._lock:
            standin.main(str(self.root), "standin", *words)

    def run(self, command, *, stdout, stderr, cwd, **options):
        """`subprocess.run` for the stand-in, which is not started as a process to save time."""
        with (
            self._lock,
            contextlib.chdir(cwd or "."),
            contextlib.redirect_stdout(io.StringIO()) as out,
            contextlib.redirect_stderr(io.StringIO()) as errors,
        ):
            try:
                process, status = standin.main(str(self.root), *command[1:]), 0
            except SystemExit as failure:
                process, status = print(failure, file=errors), 1
        for file, text in ((stdout, out), (stderr, errors)):
            os.write(file.fileno(), text.getvalue().encode())
        if process:
            return subprocess.run(**process, stdout=stdout, stderr=stderr, **options)
        return subprocess.CompletedProcess(command, status)

    def states(self):
        return {path.rpartition("/")[2]: node["state"] for path, node in self["nodes"].items()}

    def changes(self):
        verbs = ("create", "start", "stop", "delete")
        return [verb for verb, name in self["calls"] if verb in verbs and "-absent-" not in name]

    def trainings(self):
        path = self.root / "trainings.jsonl"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def backed_up(self):
        with self._locked():
            return b"".join(path.read_bytes() for path in self.root.glob("buckets/*/*"))

    def buckets(self):
        return sorted(path.name for path in self.root.glob("buckets/*"))

    def wait_for_states(self, *states, skipping=0):
        """Wait for the TPUs to reach `states`. Each look lets `skipping` more seconds pass."""
        self.wait_until(lambda: tuple(self.states().values()) == states or self.skip(skipping))

    def wait_for_backup(self, step):
        self.wait_until(lambda: b"step-%010d" % step in self.backed_up())

    def finish(self):
        (self.root / "finish").touch()

    def wait_until(self, condition):
        until = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < until
            time.sleep(0.02)


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    """A finished run, whose files the simulated trainings write."""
    folder = tmp_path_factory.mktemp("template")
    shutil.copytree(Path(__file__).parents[1] / "stored/2c4da03/adam-finished", folder / "run")
    for script in STANDIN.glob("*.py"):  # They are started hundreds of times.
        py_compile.compile(script, folder / f"{script.name}c", doraise=True)
    for step in range(10, 60, 10):
        path = folder / "run" / "checkpoints" / f"step-{step:010d}.safetensors"
        path.write_bytes(b"".join(formats.encode_tensors({"step": step}, {"weights": np.ones(4)})))
    return folder / "run"


@pytest.fixture
def cloud(tmp_path, template, monkeypatch):
    if sys.platform != "linux":
        pytest.skip("the stand-in TPU VM needs Linux")
    cloud = Cloud(tmp_path / "cloud", template)
    # The whole PATH, so that a real gcloud cannot be found.
    monkeypatch.setenv("PATH", str(cloud.root / "laptop"))
    monkeypatch.setattr(lifecycle, "POLL_S", 0)
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + cloud.skipped)
    monkeypatch.setattr(workers, "build_wheel", lambda: ("onchip-0-py3-none-any.whl", b""))
    monkeypatch.setattr(
        gcloud, "subprocess", types.SimpleNamespace(**vars(subprocess) | {"run": cloud.run})
    )
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    yield cloud
    cloud.preempt()
    assert not (cloud.root / "forbidden").exists()
