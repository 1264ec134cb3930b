"""The program that `onchip tpu run` runs on each worker, and its two background processes.

gcloud runs a command again when its connection breaks, so each command is safe to repeat.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NoReturn

from onchip.cloud.vm import archive
from onchip.cloud.vm.boot import JOBS_FOLDER, RETRY_S, is_locked, run_gcloud, shut_down

DOWNLOAD = "download.tar"
REPLY_PREFIX = "onchip-reply "
"""Starts the line that holds a command's reply. A login script may print other lines."""

LOG_BYTES = 1 << 15
TICK_S = 0.1
LONG_POLL_S = 20
SAVE_TIMEOUT_S = 90
"""How long training has to save a checkpoint before it is killed."""
BACKUP_TIMEOUT_S = 30
"""How long the last copy to the bucket may delay a shutdown that is due."""
OTHER_WORKERS_DELAY_S = 60
"""They shut the TPU down only if worker 0, which has the run, has not."""


class Workspace:
    """A job's folder on the VM, through which its processes share their state.

    The names of the values in it are a stored format: a later onchip may re-attach to this job.
    """

    def __init__(self, job: dict[str, Any]) -> None:
        self.job = job
        self.folder = Path.home() / JOBS_FOLDER / job["id"]
        self.folder.mkdir(parents=True, exist_ok=True)
        self.run = self.folder / "run"
        self.inputs = self.folder / "inputs"
        self.python = self.folder / "env" / "bin" / "python"
        self.log = self.folder / "log"

    def get(self, name: str) -> Any:
        return _read_json(self.folder / f"{name}.json")

    def put(self, name: str, value: Any) -> None:
        scratch = self.folder / f".{name}.{os.getpid()}.partial"
        scratch.write_text(json.dumps(value))
        scratch.replace(self.folder / f"{name}.json")

    def lock(self, name: str) -> IO[bytes]:
        """Wait for a lock. It is held until the returned file is closed or its process ends."""
        import fcntl  # The user's computer imports this module too, and may run Windows.

        file = (self.folder / f"{name}.lock").open("wb")
        fcntl.flock(file, fcntl.LOCK_EX)
        return file

    def is_locked(self, name: str) -> bool:
        return is_locked(self.folder / f"{name}.lock")


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def install(workspace: Workspace, *extras: str) -> dict[str, Any]:
    """Install onchip unless this build is installed. Replies with the inputs' version."""
    halt(workspace)
    wanted = [workspace.job["build"], *extras]
    with workspace.lock("setup"):
        if workspace.get("installed") != wanted:
            workspace.put("installed", None)
            _install(workspace, extras)
            workspace.put("installed", wanted)
    return {"inputs": workspace.get("inputs")}


def _install(workspace: Workspace, extras: tuple[str, ...]) -> None:
    """Uses uv to get a Python, because the one on the VM's image is too old for JAX."""
    job, uv = workspace.job, workspace.folder / "tools" / "bin" / "uv"
    with zipfile.ZipFile(sys.argv[0]) as bundle:
        wheel = bundle.extract(job["wheel"], workspace.folder)
    if not uv.exists():
        _check_call("python3", "-m", "pip", "install", "-U", f"--target={uv.parents[1]}", "uv")
    shutil.rmtree(workspace.folder / "env", ignore_errors=True)
    _check_call(uv, "venv", "--no-project", f"--python={job['python']}", workspace.folder / "env")
    # A new build keeps its version number, so uv must not reuse a cached one.
    options = ["--refresh-package=onchip", f"--python={workspace.python}"]
    _check_call(uv, "pip", "install", *options, f"{wheel}[{','.join(extras)}]", *job["pins"])


def _check_call(*command: str | Path) -> None:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    if done.returncode:
        _fail(done.stdout.decode(errors="replace"))


def receive(workspace: Workspace, name: str, checksum: str, version: str) -> dict[str, Any]:
    """Replace the folder `name` with the content of the uploaded archive of that name."""
    uploaded = workspace.folder / f"{name}.tar"
    with workspace.lock("setup"):
        if uploaded.exists() or workspace.get(name) != version:
            workspace.put(name, None)
            shutil.rmtree(workspace.folder / name, ignore_errors=True)
            archive.unpack(uploaded, checksum, workspace.folder / name)
            workspace.put(name, version)
            uploaded.unlink()
    return {}


def check_permissions(workspace: Workspace) -> dict[str, Any]:
    """Try what the watchdog will need to do. Replies with the errors."""
    (path := workspace.folder / "empty").touch()
    address = workspace.job["backup"] + ".test"
    # Replacing an object takes the permissions to create and to delete one.
    error = run_gcloud("storage", "cp", str(path), address) or run_gcloud("storage", "rm", address)
    errors = [f"The VM cannot write to {address}: {error}"] if error else []
    for command in workspace.job["permission_tests"]:
        verb, error = command[3], run_gcloud(*command)
        if error and (
            "PERMISSION_DENIED" in error if verb == "update" else "NOT_FOUND" not in error
        ):
            errors.append(f"The VM cannot {verb} a TPU: {error}")
    return {"errors": errors}


def launch(workspace: Workspace, attempt: str, seconds: str) -> dict[str, Any]:
    """Start training unless this attempt has been started, and let it run for `seconds` more."""
    workspace.put("deadline", time.time() + float(seconds))
    with workspace.lock("launch"):
        if workspace.get("attempt") != int(attempt):
            workspace.lock("training").close()
            workspace.log.write_bytes(b"")
            workspace.put("ending", None)
            workspace.put("attempt", int(attempt))
            workspace.put("halted", False)
            _start_locked(workspace, "supervise", "training")
    return {}


def _resume(workspace: Workspace) -> None:
    """Start the training again if a restart of the VM ended it."""
    with workspace.lock("launch"):
        # In this order: training writes its ending before it releases the lock.
        over = workspace.is_locked("training") or workspace.get("ending") or workspace.get("halted")
        if not over and time.time() < (workspace.get("deadline") or 0):
            _start_locked(workspace, "supervise", "training")


def watch(workspace: Workspace, due: str, worker: str | None = None) -> dict[str, Any]:
    """Have the TPU shut down by the time `due`, and start what a restart has ended."""
    if worker is None and workspace.get("worker") is None:
        # The startup script came first. It keeps watch itself until this worker has its number.
        return {}
    with contextlib.suppress(OSError):  # A full disk must not keep the watchdog from starting.
        if worker is not None:
            workspace.put("worker", int(worker))
        workspace.put("shutdown", float(due))
        _resume(workspace)
    with workspace.lock("launch"):
        if workspace.job["shutdown"] and not workspace.is_locked("watching"):
            _start_locked(workspace, "watchdog", "watching")
    return {}


def status(workspace: Workspace) -> dict[str, Any]:
    return {
        "training": workspace.is_locked("training"),
        "attempt": workspace.get("attempt"),
        "exit": workspace.get("ending"),
    }


def poll(workspace: Workspace, offset: str, step: str) -> dict[str, Any]:
    """Wait for log lines after `offset`, a checkpoint after `step`, or the end of training."""
    _resume(workspace)
    deadline = time.monotonic() + LONG_POLL_S
    while True:
        # The status is read first, so that the files of an ended run are its final ones.
        reply = status(workspace)
        newest = archive.newest_step(workspace.run)
        reply.update(_read_log(workspace, int(offset)), step=newest, checksum=None)
        if newest > int(step) or not reply["training"]:
            files = archive.run_files(workspace.run, int(step))
            reply["checksum"] = archive.pack(files, workspace.folder / DOWNLOAD)
        if reply["checksum"] or reply["log"] or time.monotonic() >= deadline:
            return reply
        time.sleep(TICK_S)


def log_tail(workspace: Workspace) -> dict[str, Any]:
    return {**status(workspace), **_read_log(workspace, 0)}


def _read_log(workspace: Workspace, offset: int) -> dict[str, Any]:
    if not workspace.log.exists():
        return {"log": "", "offset": 0}
    with workspace.log.open("rb") as file:
        start = file.seek(max(offset, workspace.log.stat().st_size - LOG_BYTES))
        text = file.read()
    text = text[: text.rfind(b"\n") + 1]
    return {"log": text.decode(errors="replace"), "offset": start + len(text)}


def halt(workspace: Workspace) -> dict[str, Any]:
    """End any training, which saves a checkpoint first."""
    with workspace.lock("launch"):
        workspace.put("halted", True)
        workspace.put("deadline", 0)
    workspace.lock("training").close()
    return {}


def clean(workspace: Workspace) -> dict[str, Any]:
    shutil.rmtree(workspace.folder)
    Path(sys.argv[0]).unlink()
    return {}


def _start_locked(workspace: Workspace, command: str, lock_name: str) -> None:
    """Run `command` in a process that outlives the ssh connection, and that holds a lock."""
    with workspace.lock(lock_name) as lock, workspace.log.open("ab") as log:
        subprocess.Popen(
            ["python3", sys.argv[0], command, str(lock.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            pass_fds=[lock.fileno()],
        )


def supervise(workspace: Workspace, lock: str) -> None:
    """Background process: train, and copy each checkpoint to the bucket.

    `lock` is the file descriptor of the lock that shows that training is under way.
    """
    ended = threading.Event()
    (workspace.run / archive.SHUTDOWN_TIME).unlink(missing_ok=True)
    if workspace.get("worker") == 0:
        threading.Thread(target=_back_up_until, args=(workspace, ended)).start()
    try:
        exit_status, at_deadline = _train(workspace)
        error = (workspace.get("result") or {}).get("error")
        workspace.put("ending", {"status": exit_status, "asked": at_deadline, "error": error})
    finally:
        ended.set()
    os.close(int(lock))


def watchdog(workspace: Workspace, lock: str) -> None:
    """Background process: shut the TPU down when it is idle, and at the latest when that is due."""
    is_main, busy = workspace.get("worker") == 0, time.time()
    first_due = workspace.get("shutdown")  # `clean` removes the file before the TPU is stopped.

    def is_due() -> bool:
        delay = 0 if is_main else OTHER_WORKERS_DELAY_S
        return bool(time.time() >= (workspace.get("shutdown") or first_due) + delay)

    while True:
        if workspace.is_locked("training") or not is_main:
            busy = time.time()
        idle_s = time.time() - max(busy, workspace.get("contact") or 0)
        if is_due() or idle_s >= workspace.job["idle_s"]:
            if _save_and_shut_down(workspace, is_due):
                return
            time.sleep(RETRY_S)
        time.sleep(TICK_S)


def _save_and_shut_down(workspace: Workspace, is_due: Callable[[], bool]) -> bool:
    """Delete the TPU if the bucket has the run, and otherwise stop it, which keeps its disk.

    One that cannot be stopped waits for the bucket until it is due. Returns whether it worked.
    """
    note, saved = workspace.run / archive.SHUTDOWN_TIME, threading.Event()

    def save() -> None:
        # Until training has been launched here, the bucket may hold more than this disk.
        if workspace.get("attempt") is not None:
            workspace.run.mkdir(exist_ok=True)
            note.write_text(json.dumps(time.time()))
            if _back_up(workspace):
                return
        saved.set()

    if workspace.get("worker") == 0:
        (saving := threading.Thread(target=save, daemon=True)).start()
        while saving.is_alive() and not is_due():
            saving.join(TICK_S)
        saving.join(BACKUP_TIMEOUT_S)
    verbs = ["delete", "stop"] if saved.is_set() else ["stop", "delete"] if is_due() else ["stop"]
    allowed = workspace.job["shutdown"]
    verb = next((verb for verb in verbs if verb in allowed), None)
    if verb and shut_down(allowed[verb]):
        return True
    with contextlib.suppress(OSError):
        note.unlink()
    return False


def _train(workspace: Workspace) -> tuple[int, bool]:
    """Returns the exit status of training, and whether it was stopped at its deadline."""
    cwd = workspace.inputs / workspace.job["cwd"]
    cwd.mkdir(parents=True, exist_ok=True)
    command = [str(workspace.python), "-I", "-m", "onchip", "train", f"--out={workspace.run}"]
    with (workspace.folder / "result.json").open("wb") as result:
        child = subprocess.Popen([*command, *workspace.job["arguments"]], cwd=cwd, stdout=result)
    while time.time() < (workspace.get("deadline") or 0):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return child.wait(TICK_S), False
    child.terminate()
    try:
        return child.wait(SAVE_TIMEOUT_S), True
    except subprocess.TimeoutExpired:
        child.kill()
        return child.wait(), True


def _back_up(workspace: Workspace) -> str | None:
    """Put the run in the bucket as one object, whose checksum gcloud checks. Returns any error."""
    try:
        with workspace.lock("backup"):
            path, newest = workspace.folder / "backup.tar", archive.newest_step(workspace.run)
            archive.pack(archive.run_files(workspace.run, newest - 1), path)
            return run_gcloud("storage", "cp", str(path), workspace.job["backup"])
    except OSError as error:
        return str(error)


def _back_up_until(workspace: Workspace, ended: threading.Event) -> None:
    step, last = archive.newest_step(workspace.run), False
    while not last:
        last = ended.wait(TICK_S)
        before, step = step, archive.newest_step(workspace.run)
        if (last or step > before) and (error := _back_up(workspace)):
            print(f"Warning: the run was not copied to the bucket: {error}", file=sys.stderr)


def _fail(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(2)  # With PuTTY, gcloud takes status 1 for a broken connection and tries ten times.


COMMANDS: Any = (
    *(install, receive, check_permissions, launch, watch),
    *(status, poll, log_tail, halt, clean, supervise, watchdog),
)


def main() -> None:
    with zipfile.ZipFile(sys.argv[0]) as bundle:
        workspace = Workspace(json.loads(bundle.read("job.json")))
    name, *arguments = sys.argv[1:]
    command = next(command for command in COMMANDS if command.__name__ == name)
    try:
        if (reply := command(workspace, *arguments)) is not None:
            with contextlib.suppress(OSError):
                workspace.put("contact", time.time())
            print("\n" + REPLY_PREFIX + json.dumps(reply))
    except (archive.Damaged, OSError) as error:
        _fail(str(error))
