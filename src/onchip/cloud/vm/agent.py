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
from pathlib import Path
from typing import IO, Any, NoReturn

from onchip.cloud.vm import archive

JOBS_FOLDER = ".onchip"
DOWNLOAD = "download.tar"
REPLY_PREFIX = "onchip-reply "
"""Starts the line that holds a command's reply. A login script may print other lines."""

LOG_BYTES = 1 << 15
TICK_S = 0.1
LONG_POLL_S = 20
SAVE_TIMEOUT_S = 90
"""How long training has to save a checkpoint before it is killed."""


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
        scratch = self.folder / f".{name}.partial"
        scratch.write_text(json.dumps(value))
        scratch.replace(self.folder / f"{name}.json")

    def lock(self, name: str) -> IO[bytes]:
        """Wait for a lock. It is held until the returned file is closed or its process ends."""
        file = (self.folder / f"{name}.lock").open("wb")
        _flock(file, wait=True)
        return file

    def is_training(self) -> bool:
        with (self.folder / "training.lock").open("wb") as file:
            try:
                _flock(file, wait=False)
            except BlockingIOError:
                return True
        return False


def _flock(file: IO[bytes], wait: bool) -> None:
    import fcntl  # The user's computer imports this module too, and may run Windows.

    fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_SH | fcntl.LOCK_NB)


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


def check_bucket(workspace: Workspace) -> dict[str, Any]:
    if error := _back_up(workspace):
        _fail(f"The VM cannot write to {workspace.job['backup']}: {error}")
    return {}


def launch(workspace: Workspace, worker: str, attempt: str, seconds: str) -> dict[str, Any]:
    """Start training unless this attempt has been started, and let it run for `seconds` more."""
    workspace.put("deadline", time.time() + float(seconds))
    if workspace.get("attempt") == int(attempt):
        return {}
    with workspace.lock("training") as lock, workspace.log.open("wb") as log:
        (workspace.run / archive.SHUTDOWN_TIME).unlink(missing_ok=True)
        workspace.put("ending", None)
        workspace.put("attempt", int(attempt))
        workspace.put("halted", False)
        _start("supervise", worker, attempt, lock.fileno(), log=log, pass_fds=[lock.fileno()])
    return {}


def schedule_shutdown(workspace: Workspace, seconds: str | None = None) -> dict[str, Any]:
    """Stop or delete this TPU in `seconds`, whatever it is doing. Without them, cancel that."""
    if seconds is None or not workspace.job["at_max_cost"]:
        workspace.put("shutdown", None)
    else:
        workspace.put("shutdown", time.time() + float(seconds))
        _start("watchdog")
    return {}


def status(workspace: Workspace) -> dict[str, Any]:
    return {
        "training": workspace.is_training(),
        "attempt": workspace.get("attempt"),
        "exit": workspace.get("ending"),
        "shutdown_time": _read_json(workspace.run / archive.SHUTDOWN_TIME),
    }


def poll(workspace: Workspace, offset: str, step: str) -> dict[str, Any]:
    """Wait for log lines after `offset`, a checkpoint after `step`, or the end of training."""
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
    workspace.put("halted", True)
    workspace.put("deadline", 0)
    workspace.lock("training").close()
    return {}


def clean(workspace: Workspace) -> dict[str, Any]:
    shutil.rmtree(workspace.folder)
    Path(sys.argv[0]).unlink()
    return {}


def _start(*words: object, log: Any = subprocess.DEVNULL, **options: Any) -> None:
    """Run this program again, in a process that outlives the ssh connection."""
    subprocess.Popen(
        ["python3", sys.argv[0], *map(str, words)],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
        **options,
    )


def supervise(workspace: Workspace, worker: str, attempt: str, lock: str) -> None:
    """Background process: train, back up, and shut down if the run is not downloaded in time.

    `lock` is the file descriptor of the lock that shows that training is under way.
    """
    ended, is_main = threading.Event(), worker == "0"
    if is_main and workspace.job["backup"]:
        threading.Thread(target=_back_up_until, args=(workspace, ended)).start()
    exit_status, at_deadline = _train(workspace)
    error = (workspace.get("result") or {}).get("error")
    workspace.put("ending", {"status": exit_status, "asked": at_deadline, "error": error})
    ended.set()
    os.close(int(lock))
    command = workspace.job["when_idle"]
    if is_main and command and _stays_idle(workspace, int(attempt)):
        note = _note_shutdown_time(workspace)
        # Stopping keeps the disk. Deleting does not, so the bucket must have the run first.
        if ("delete" in command[:4] and _back_up(workspace)) or _gcloud(*command):
            note.unlink()


def watchdog(workspace: Workspace) -> None:
    """Background process: carry out `schedule_shutdown`, so that --max-cost is not passed."""
    with workspace.lock("watchdog"):
        while (due := workspace.get("shutdown")) is not None:
            if time.time() < due:
                time.sleep(min(1, max(0, due - time.time())))
                continue
            note = _note_shutdown_time(workspace)
            if workspace.job["backup"]:
                backup = threading.Thread(target=_back_up, args=(workspace,), daemon=True)
                backup.start()
                backup.join(30)
            if not _gcloud(*workspace.job["at_max_cost"]):
                workspace.put("shutdown", None)
                return
            note.unlink()
            time.sleep(10)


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


def _stays_idle(workspace: Workspace, attempt: int) -> bool:
    deadline = time.time() + workspace.job["idle_s"]
    while workspace.get("attempt") == attempt and not workspace.get("halted"):
        if time.time() >= deadline:
            return True
        time.sleep(min(5, workspace.job["idle_s"]))
    return False


def _note_shutdown_time(workspace: Workspace) -> Path:
    workspace.run.mkdir(exist_ok=True)
    note = workspace.run / archive.SHUTDOWN_TIME
    note.write_text(json.dumps(time.time()))
    return note


def _back_up(workspace: Workspace) -> str | None:
    """Put the run in the bucket as one object, whose checksum gcloud checks. Returns any error."""
    with workspace.lock("backup"):
        path, newest = workspace.folder / "backup.tar", archive.newest_step(workspace.run)
        archive.pack(archive.run_files(workspace.run, newest - 1), path)
        return _gcloud("storage", "cp", str(path), workspace.job["backup"])


def _back_up_until(workspace: Workspace, ended: threading.Event) -> None:
    step, last = archive.newest_step(workspace.run), False
    while not last:
        last = ended.wait(TICK_S)
        before, step = step, archive.newest_step(workspace.run)
        if (last or step > before) and (error := _back_up(workspace)):
            print(f"Warning: the run was not copied to the bucket: {error}", file=sys.stderr)


def _gcloud(*arguments: str) -> str | None:
    """Returns the error, if there is one."""
    try:
        done = subprocess.run(["gcloud", *arguments, "--quiet"], capture_output=True, timeout=1800)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    text = done.stderr.decode(errors="replace").strip()[-500:]
    return (text or f"status {done.returncode}") if done.returncode else None


def _fail(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(2)  # With PuTTY, gcloud takes status 1 for a broken connection and tries ten times.


COMMANDS: Any = (
    *(install, receive, check_bucket, launch, schedule_shutdown),
    *(status, poll, log_tail, halt, clean, supervise, watchdog),
)


def main() -> None:
    with zipfile.ZipFile(sys.argv[0]) as bundle:
        workspace = Workspace(json.loads(bundle.read("job.json")))
    name, *arguments = sys.argv[1:]
    command = next(command for command in COMMANDS if command.__name__ == name)
    try:
        if (reply := command(workspace, *arguments)) is not None:
            print("\n" + REPLY_PREFIX + json.dumps(reply))
    except (archive.Damaged, OSError) as error:
        _fail(str(error))
