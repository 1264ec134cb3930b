"""The entries of the cache folder: which are in use, and which go when it is over its size limit.

An entry is a folder `ROOT/KIND/NAME`. Call `use` before reading or writing one, and `trim` after
adding to it. Each process lists the entries it uses in `ROOT/.in-use/`, beside a lock that the
system releases when the process ends, however it ends.
"""

import contextlib
import dataclasses
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock
import xxhash

from onchip.core.files import default_cache_dir
from onchip.core.text import format_bytes
from onchip.runtime import notes
from onchip.runtime.errors import InputError

DEFAULT_LIMIT = "20GB"
KINDS = {
    "pixels": "decoded images",
    "features": "image features",
    "unpacked": "unpacked archives",
    "copies": "copies of buckets",
    "datasets": "downloaded data sets",
    "compiled": "compiled programs",
    "converters": "LiteRT's converter",
    "working": "runs kept in buckets",
}
"""The folders under the root, each of which may end in a format's version, such as `-v2`."""

_UNITS = {"MB": 10**6, "GB": 10**9, "TB": 10**12}
_IN_USE = ".in-use"
_MARKER = ".onchip"
_CHECKSUM_BYTES = 8
_process_locks: dict[tuple[int, Path], filelock.BaseFileLock] = {}


@dataclasses.dataclass(frozen=True)
class Entry:
    path: Path
    kind: str
    bytes: int
    last_used: float
    removable: bool


def size_limit() -> int:
    """The size limit in bytes: `ONCHIP_CACHE_LIMIT`, or the default."""
    text = os.environ.get("ONCHIP_CACHE_LIMIT") or DEFAULT_LIMIT
    if not (match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) *([MGT])B?", text.strip().upper())):
        raise InputError(
            f"ONCHIP_CACHE_LIMIT is {text!r}, which is not a size.",
            "Give a number and MB, GB or TB, such as 50GB.",
        )
    return round(float(match[1]) * _UNITS[match[2] + "B"])


def use(entry: Path) -> Path:
    """Create an entry if it is missing, and protect it from removal until this process ends.

    Never fails on a cache that cannot be written, since its entries may still be read.

    Args:
        entry: The folder `ROOT/KIND/NAME`, where KIND is in `KINDS`.

    Returns:
        `entry`.
    """
    size_limit()  # A mistyped limit is refused before any work is done.
    root = entry.absolute().parents[1]
    with contextlib.suppress(OSError), _locked(root):
        with _own_list(root).open("ab") as names:
            names.write(os.fsencode(f"{entry.parent.name}/{entry.name}\n"))
        if not entry.exists():
            entry.mkdir(parents=True)
            if not _is_hash(entry.name):
                (entry / _MARKER).touch()
        os.utime(entry)
    return entry


def trim(root: Path, adding: int = 0) -> None:
    """Remove the entries that were used longest ago until the cache is within its limit.

    Args:
        root: The cache folder.
        adding: Bytes that are about to be written, which count towards the limit.
    """
    limit = size_limit()
    if removed := remove_oldest(root, limit - adding):
        notes.say(
            f"Removed {format_bytes(sum(entry.bytes for entry in removed))} of the least recently "
            f"used data from {root}, whose limit is {format_bytes(limit)} (ONCHIP_CACHE_LIMIT)."
        )


def remove_oldest(root: Path, keep_bytes: int) -> list[Entry]:
    """Remove entries that no process uses until `keep_bytes` remain, and return those removed."""
    found = sorted(entries(root), key=lambda entry: entry.last_used)
    excess, removed = sum(entry.bytes for entry in found) - keep_bytes, []
    for entry in found:
        if excess > 0 and entry.removable and _remove(root, entry.path):
            removed.append(entry)
            excess -= entry.bytes
    return removed


def entries(root: Path) -> Iterator[Entry]:
    """Every entry under `root`."""
    for folder in _subfolders(root):
        if (kind := re.sub(r"-v[0-9]+$", "", folder.name)) not in KINDS:
            continue
        for path in _subfolders(folder):
            # The root may be a folder that also holds the user's own `datasets` or `features`.
            with contextlib.suppress(OSError):
                if _is_hash(path.name) or (path / _MARKER).exists() or root == default_cache_dir():
                    # `working` may hold the only copy of a checkpoint whose upload failed.
                    removable = kind != "working" and not path.is_symlink()
                    yield Entry(path, kind, _size(path), path.stat().st_mtime, removable)


def in_use(root: Path) -> set[Path]:
    """The entries that running processes use, this one included."""
    if (root / _IN_USE).is_dir():
        with contextlib.suppress(OSError), _locked(root):
            return _listed(root)
    return set()


def write_checked(path: Path, content: bytes) -> None:
    """Write `content` after its checksum, so that a partial or damaged file is detected."""
    with path.open("wb") as file:
        file.write(xxhash.xxh3_64_digest(content))
        file.write(content)


def read_checked(path: Path) -> bytes | None:
    """What `write_checked` wrote, or None if the file is missing or fails its checksum."""
    try:
        with path.open("rb") as file:
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return content if checksum == xxhash.xxh3_64_digest(content) else None


def _is_hash(name: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{16}", name))


def _subfolders(folder: Path) -> list[Path]:
    try:
        return [path for path in folder.iterdir() if path.is_dir()]
    except OSError:
        return []


def _size(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(f"{parent}/{name}").st_size
    return total


def _locked(root: Path) -> filelock.BaseFileLock:
    """Held while an entry is claimed or removed, so that the two cannot overlap."""
    (root / _IN_USE).mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(root / _IN_USE / "lock")


def _own_list(root: Path) -> Path:
    """The file that lists this process's entries. A forked child gets its own."""
    lock = _process_locks.get(key := (os.getpid(), root))
    if lock is None or not Path(lock.lock_file).exists():
        _listed(root)  # Deletes the files of processes that have ended.
        lock = filelock.FileLock(root / _IN_USE / f"{uuid.uuid4().hex}.lock", thread_local=False)
        lock.acquire()
        _process_locks[key] = lock
    return Path(lock.lock_file).with_suffix(".txt")


def _listed(root: Path) -> set[Path]:
    paths: set[Path] = set()
    for names in (root / _IN_USE).glob("*.txt"):
        lock = names.with_suffix(".lock")
        try:
            with filelock.FileLock(lock, timeout=0):
                names.unlink()
            lock.unlink(missing_ok=True)
        except OSError:  # Its process holds the lock (Timeout), or belongs to another user.
            paths.update(root / os.fsdecode(name) for name in names.read_bytes().splitlines())
    return paths


def _remove(root: Path, entry: Path) -> bool:
    # Renamed first, so that no run finds half of it. What a kill leaves is still an entry.
    renamed = entry.with_name(uuid.uuid4().hex[:16])
    try:
        with _locked(root):
            if entry in _listed(root):
                return False
            entry.rename(renamed)
        shutil.rmtree(renamed)
    except OSError:
        return False
    return True
