"""Files sent to or from the VM: a tar archive, whose checksum is sent separately."""

from __future__ import annotations

import hashlib
import os
import shutil
import tarfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

CHECKPOINTS = "checkpoints"
RECORD = "run.json"
LEDGER = "tpu.json"
SHUTDOWN_TIME = "let-go.json"
"""A file among the run's: the time at which the VM stopped or deleted itself."""


class Damaged(Exception):
    """The archive is not the one that was sent."""


def pack(files: Iterable[tuple[str, Path]], archive: Path) -> str:
    """Write each path under its name, and return the checksum. Links become plain files."""
    with tarfile.open(archive, "w") as tar:
        for name, path in files:
            try:
                with path.open("rb") as file:
                    member = tarfile.TarInfo(name)
                    member.size = os.fstat(file.fileno()).st_size
                    tar.addfile(member, file)
            except FileNotFoundError:
                continue  # A run removes its old checkpoints as it goes.
    return checksum(archive)


def unpack(archive: Path, expected: str, into: Path) -> list[str]:
    """Verify the `expected` checksum and extract. Returns the names in their packed order."""
    if not archive.is_file() or checksum(archive) != expected:
        raise Damaged(f"{archive.name} was damaged in transfer: its checksum is wrong")
    names = []
    with tarfile.open(archive, "r:") as tar:
        for member in tar:
            path = into / member.name
            content = tar.extractfile(member) if member.isfile() else None
            if content is None or into not in path.parents or ".." in Path(member.name).parts:
                raise Damaged(
                    f"{archive.name} holds {member.name!r}, which is not a plain file inside it"
                )
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                shutil.copyfileobj(content, file)
            names.append(member.name)
    return names


def checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def run_files(run: Path, after_step: int = 0) -> list[tuple[str, Path]]:
    """A run's files, without the checkpoints up to `after_step`.

    The record comes first, so that every file it refers to exists when that is packed.
    """
    named = ((path.relative_to(run).as_posix(), path) for path in run.rglob("*"))
    files = [
        (name, path)
        for name, path in named
        if path.is_file()
        and name != LEDGER
        and not any(part.startswith(".") for part in name.split("/"))
        and not 0 < step_of(name) <= after_step
    ]
    return sorted(files, key=lambda file: (file[0] != RECORD, file[0]))


def step_of(name: str) -> int:
    """The step of a checkpoint, and 0 for any other file of a run."""
    path = PurePosixPath(name)
    digits = path.stem.rpartition("step-")[2]
    return int(digits) if path.parent.name == CHECKPOINTS and digits.isdecimal() else 0


def newest_step(run: Path) -> int:
    found = (run / CHECKPOINTS).glob("step-*.safetensors")
    return max((step_of(path.as_posix()) for path in found), default=0)
