"""The run's folder on this computer, and how files from the VM or its bucket get into it."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from onchip.cloud import gcloud
from onchip.cloud.ledger import Ledger
from onchip.cloud.vm import archive
from onchip.runs import formats
from onchip.runs.folder import MODEL, RECORD, RunFolder
from onchip.runs.writer import CHECKPOINTS_KEPT, DEFAULT_PARENT, LOCK
from onchip.runtime.errors import InputError, OnchipError
from onchip.runtime.notes import say, warn


def default_folder(arguments: tuple[str, ...]) -> Path:
    """The newest unfinished run with these `arguments`, or else the next numbered folder."""
    entries = DEFAULT_PARENT.iterdir() if DEFAULT_PARENT.is_dir() else ()
    numbers = sorted((int(entry.name) for entry in entries if entry.name.isdecimal()), reverse=True)
    for path in (DEFAULT_PARENT / str(number) for number in numbers):
        with contextlib.suppress(InputError):  # Another run may be damaged.
            ledger = Ledger.read(path)
            same = ledger and ledger.arguments == arguments
            if ledger and same and (ledger.acquired or not is_finished(path)):
                return path
    return DEFAULT_PARENT / str(max(numbers, default=0) + 1)


def is_finished(folder: Path) -> bool:
    run = RunFolder(folder)
    return run.holds_run() and run.record()["status"] == "finished"


def saved_step(folder: Path) -> int:
    checkpoint = RunFolder(folder).newest_checkpoint()
    return checkpoint.step if checkpoint else 0


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create `folder` and take the lock that `train` takes. An unused new folder is removed."""
    lock = filelock.FileLock(folder / LOCK, timeout=0)
    new = [part for part in (folder, *folder.parents) if not os.path.exists(part)]  # noqa: PTH110
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another process is training in {folder}.",
            "Wait for it to end, or choose another --out.",
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot write a run to {folder}: {error.strerror}.",
            "Give --out a folder that you can write to.",
        ) from None
    try:
        yield
    finally:
        lock.release()
        if new and not (folder / archive.LEDGER).exists():
            with contextlib.suppress(OSError):
                (folder / LOCK).unlink(missing_ok=True)
                for empty in new:
                    empty.rmdir()


def unpack_run(path: Path, checksum: str, folder: Path, min_step: int = 0) -> int:
    """Verify an archive of the run, then move its files into the run's folder.

    Args:
        path: The archive.
        checksum: What the VM computed for it.
        folder: The run's folder on this computer.
        min_step: An unfinished run without a checkpoint this new is ignored.

    Returns:
        The step of the newest checkpoint that was moved in, or 0.
    """
    with tempfile.TemporaryDirectory(prefix=".download-", dir=folder) as scratch:
        staged = Path(scratch)
        names = [name for name in archive.unpack(path, checksum, staged) if _intact(staged, name)]
        step = max(map(archive.step_of, names), default=0)
        outdated = step < min_step or is_finished(folder)
        if RECORD not in names or (outdated and not is_finished(staged)):
            names, step = [name for name in names if name == archive.SHUTDOWN_TIME], 0
        if is_finished(staged) and MODEL not in names:
            raise archive.Damaged(f"the finished run's {MODEL} is missing or damaged on the VM")
        # An unfinished record goes first, to mark the folder as a run. A finished one goes last.
        for name in reversed(names) if is_finished(staged) else names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).replace(folder / name)
    older = [p for p in RunFolder(folder).checkpoints() if archive.step_of(p.as_posix()) <= step]
    for surplus in older[:-CHECKPOINTS_KEPT]:
        surplus.unlink()
    return step


def _intact(staged: Path, name: str) -> bool:
    """Whether a file is as onchip wrote it. It may have been damaged before it was packed."""
    try:
        if name == MODEL or archive.step_of(name):
            formats.read_tensors(staged / name)
    except InputError:
        warn(f"{name} is damaged on the VM, and was not copied.")
        return False
    return True


def prepare_bucket(ledger: Ledger) -> None:
    """Create the job's own bucket, or check that the user can read the one that they gave."""
    try:
        if ledger.bucket:
            with contextlib.suppress(gcloud.NotFound):
                gcloud.call("storage", "ls", ledger.backup_address)
        else:
            with contextlib.suppress(gcloud.BucketExists):
                gcloud.call(*gcloud.create_bucket_command(ledger.bucket_address, ledger.address))
    except gcloud.GcloudError as error:
        raise gcloud.GcloudError(
            f"Cannot use {ledger.bucket_address}, where the TPU is to save the run.\n{error.cause}",
            error.fix
            or "Give --bucket one that exists and that you can read. Without --bucket, onchip "
            "creates one, for which you need the role roles/storage.admin.",
        ) from error


def restore_backup(ledger: Ledger, folder: Path, scratch: Path, step: int) -> int:
    """Download the bucket's copy unless it is older than `step`. Returns the newer step."""
    source, path = ledger.backup_address, scratch / "backup.tar"
    try:
        gcloud.call(
            "storage", "cp", source, path.name, timeout=gcloud.OPERATION_TIMEOUT_S, cwd=scratch
        )
        say(f"Downloaded {source}.")
        # gcloud has verified the transfer.
        return max(step, unpack_run(path, archive.checksum(path), folder, step))
    except gcloud.NotFound:
        return step
    except archive.Damaged as error:
        raise OnchipError(
            f"{source} was kept, but cannot be used: {error}.",
            "Remove it with `gcloud storage rm`, and repeat the command to go on without it.",
        ) from None


def delete_backup(ledger: Ledger) -> None:
    """Remove the run from the user's bucket, or the job's own bucket with all that it holds."""
    target = [ledger.backup_address] if ledger.bucket else ["--recursive", ledger.bucket_address]
    try:
        gcloud.call("storage", "rm", *target)
    except gcloud.NotFound:
        pass
    except gcloud.GcloudError as error:
        warn(f"{target[-1]} is no longer needed, but could not be removed: {error.cause}")


def take_shutdown_time(folder: Path) -> float | None:
    """Read and remove the downloaded note of when the VM stopped or deleted itself."""
    path = folder / archive.SHUTDOWN_TIME
    try:
        return float(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    finally:
        path.unlink(missing_ok=True)
