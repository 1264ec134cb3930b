"""The run's folder on this computer, which follows the one on the VM."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from onchip.cloud.ledger import Ledger
from onchip.cloud.vm import parcel
from onchip.core.errors import InputError
from onchip.core.notes import warn
from onchip.runs import folder, formats
from onchip.runs.folder import RunFolder
from onchip.runs.writer import CHECKPOINTS_KEPT, DEFAULT_PARENT, LOCK


def choose(arguments: tuple[str, ...]) -> Path:
    """The newest unfinished run of this same command, or else the next numbered folder."""
    entries = DEFAULT_PARENT.iterdir() if DEFAULT_PARENT.is_dir() else ()
    numbers = sorted((int(entry.name) for entry in entries if entry.name.isdecimal()), reverse=True)
    for path in (DEFAULT_PARENT / str(number) for number in numbers):
        with contextlib.suppress(InputError):  # Some other run's damage is not this one's concern.
            ledger = Ledger.read(path)
            if ledger and ledger.arguments == arguments and (ledger.hold or not finished(path)):
                return path
    return DEFAULT_PARENT / str(max(numbers, default=0) + 1)


def finished(path: Path) -> bool:
    run = RunFolder(path)
    return run.holds_run() and run.record()["status"] == "finished"


@contextlib.contextmanager
def held(path: Path) -> Iterator[None]:
    """Takes the lock that `train` takes, so that neither writes under the other."""
    lock = filelock.FileLock(path / LOCK, timeout=0)
    made = [part for part in (path, *path.parents) if not os.path.exists(part)]  # noqa: PTH110
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another process is training in {path}.",
            "Wait for it to end, or choose another --out.",
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot write a run to {path}: {error.strerror}.",
            "Give --out a folder that you can write to.",
        ) from None
    try:
        yield
    finally:
        lock.release()
        if made and not (path / parcel.LEDGER).exists():
            with contextlib.suppress(OSError):
                (path / LOCK).unlink(missing_ok=True)
                for empty in made:
                    empty.rmdir()


def saved_step(path: Path) -> int:
    checkpoint = RunFolder(path).newest_checkpoint()
    return checkpoint.step if checkpoint else 0


def receive(arrived: Path, checksum: str, path: Path, least_step: int = 0) -> int:
    """Check a parcel, then move its files into the run. Returns its newest checkpoint's step."""
    with tempfile.TemporaryDirectory(prefix=".arriving-", dir=path) as scratch:
        staged = Path(scratch)
        names = [name for name in parcel.unpack(arrived, checksum, staged) if _sound(staged, name)]
        step = max(map(parcel.step_of, names), default=0)
        behind = step < least_step or finished(path)
        if folder.RECORD not in names or (behind and not finished(staged)):
            names, step = [name for name in names if name == parcel.LET_GO], 0
        if finished(staged) and folder.MODEL not in names:
            raise parcel.Damaged(f"the finished run on the VM has no sound {folder.MODEL}")
        # An unfinished record marks the folder as a run; a finished one vouches for the rest.
        for name in reversed(names) if finished(staged) else names:
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).replace(path / name)
    if step:
        older = (p for p in RunFolder(path).checkpoints() if parcel.step_of(p.as_posix()) <= step)
        for surplus in itertools.islice(sorted(older, reverse=True), CHECKPOINTS_KEPT, None):
            surplus.unlink()
    return step


def _sound(staged: Path, name: str) -> bool:
    """Whether a file is as onchip wrote it, which the parcel's checksum cannot tell."""
    try:
        if name == folder.MODEL or parcel.step_of(name):
            formats.read_tensors(staged / name)
    except InputError:
        warn(f"{name} is damaged on the VM, and was not copied.")
        return False
    return True
