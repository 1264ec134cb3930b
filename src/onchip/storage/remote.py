"""Copies the objects at a gs:// or s3:// address into the cache, and keeps the copy current."""

import contextlib
import hashlib
import json
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path, PurePath

from onchip.core.cache import trim, use
from onchip.core.files import cache_dir, write_whole
from onchip.core.progress import progress
from onchip.runtime.errors import InputError
from onchip.runtime.notes import say
from onchip.storage.bucket import CONNECTIONS, Bucket, BucketError, Stored, is_address

__all__ = ["cache_folder_for", "is_address", "local_copy", "refresh"]

FORMAT = 1
SPARE_BYTES = 1_000_000_000
_MOVE_CACHE = "Free some disk space, or set ONCHIP_CACHE to a folder on another disk."


def local_copy(
    address: str, cache: Path | None = None, wanted: Callable[[str], bool] | None = None
) -> Path:
    """Download a file or folder, or update an earlier copy of it.

    Args:
        address: A gs:// or s3:// address.
        cache: The cache folder, if not the usual one.
        wanted: For a folder, says by its relative name whether a file is needed.

    Returns:
        The path of the copy.
    """
    import filelock

    bucket = Bucket(address)
    entry = cache_folder_for(bucket, (cache or cache_dir()) / f"copies-v{FORMAT}")
    name = bucket.address.rpartition("/")[2]
    try:
        found = bucket.listing()
        if not found:
            raise InputError(f"There is nothing at {address}.", "Check the bucket and the path.")
        single = found.keys() == {""}
        objects = {n: stored for n, stored in found.items() if n and (not wanted or wanted(n))}
        use(entry).mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(entry / "lock"):
            if single:
                refresh(bucket, {name: found[""]}, entry / "file", lambda _: "")
            else:
                refresh(bucket, objects, entry / "folder")
        trim(entry.parents[1])
        return entry / "file" / name if single else entry / "folder"
    except BucketError as error:
        raise error.refusal() from error
    except OSError as error:
        raise InputError(f"Cannot copy {address} to {entry}: {error}.", _MOVE_CACHE) from error


def cache_folder_for(bucket: Bucket, parent: Path) -> Path:
    """A folder of its own for each address. Two S3 servers may have buckets of one name."""
    server = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    return parent / hashlib.sha256(ascii((bucket.address, server)).encode()).hexdigest()[:16]


def refresh(
    bucket: Bucket, objects: Mapping[str, Stored], folder: Path, key: Callable[[str], str] = str
) -> None:
    """Make `folder` hold exactly `objects`, fetching only those that it lacks or that changed.

    An index beside the folder gains a line for each completed file, so a kill loses only the
    transfers under way.

    Args:
        bucket: Where the objects are.
        objects: Their sizes and versions, by their names in `folder`.
        folder: The copy.
        key: Gives a file's name in the bucket.
    """
    objects = _storable(bucket, objects)
    index, scratch = folder.with_suffix(".index"), folder.with_suffix(".partial")
    shutil.rmtree(scratch, ignore_errors=True)
    kept = _prune(folder, objects, set(index.read_bytes().split(b"\n") if index.exists() else ()))
    write_whole(index, b"".join(line + b"\n" for line in kept.values()))
    missing = {name: stored for name, stored in objects.items() if name not in kept}
    if not missing:
        return
    total = sum(stored.size for stored in missing.values())
    _require_disk_space(bucket, folder, total)
    say(f"Copying {len(missing):,} files ({total / 1e6:,.1f} MB) from {bucket.address}.")
    scratch.mkdir()
    with index.open("ab", buffering=0) as lines:
        appending = threading.Lock()

        def fetch(name: str, advance: Callable[[int], None]) -> None:
            partial, path = scratch / str(threading.get_ident()), folder / name
            bucket.download(key(name), partial, advance)
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.replace(path)
            with appending:
                lines.write(_index_line(name, missing[name], path) + b"\n")

        _in_parallel(fetch, list(missing), total)
    if sum(1 for _ in _files(folder)) < len(objects):
        raise InputError(
            f"{bucket.address} has names that differ only in case, which this disk cannot keep.",
            "Rename them in the bucket.",
        )


def _storable(bucket: Bucket, objects: Mapping[str, Stored]) -> dict[str, Stored]:
    """`objects` without folder markers. Refuses names that cannot be paths inside the copy."""
    folders = {name[:end] for name in objects for end, c in enumerate(name) if c == "/"}
    # Some tools mark a folder with an empty object of the same name.
    files = {name: stored for name, stored in objects.items() if stored.size or name not in folders}
    for name in files:
        parts = tuple(name.split("/"))
        invalid = (
            ".." in parts or PurePath(name).parts != parts or (os.name == "nt" and ":" in name)
        )
        if invalid or name in folders:
            raise InputError(
                f"{bucket.address} holds an object named {name!r}, which cannot be a file here.",
                "Rename it in the bucket.",
            )
    return files


def _index_line(name: str, stored: Stored, path: Path) -> bytes:
    on_disk = path.stat()
    return json.dumps([name, stored.version, on_disk.st_size, on_disk.st_mtime_ns]).encode()


def _files(folder: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(folder):
        yield from (Path(parent, name) for name in names)


def _prune(folder: Path, objects: Mapping[str, Stored], lines: set[bytes]) -> dict[str, bytes]:
    """Delete all that is not known to be current, and return the index lines of the rest."""
    kept = {}
    for path in _files(folder):
        name = path.relative_to(folder).as_posix()
        if name in objects and (line := _index_line(name, objects[name], path)) in lines:
            kept[name] = line
        else:
            path.unlink()
    for parent, _, _ in os.walk(folder, topdown=False):
        with contextlib.suppress(OSError):  # An empty folder would be read as a class.
            Path(parent).rmdir()
    folder.mkdir(parents=True, exist_ok=True)
    return kept


def _require_disk_space(bucket: Bucket, folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    needed += min(needed, SPARE_BYTES)
    if needed > free:
        raise InputError(
            f"A copy of {bucket.address} needs {needed / 1e6:,.1f} MB in {folder}, "
            f"and {free / 1e6:,.1f} MB are free.",
            _MOVE_CACHE,
        )


def _in_parallel(
    fetch: Callable[[str, Callable[[int], None]], None], names: list[str], total: int
) -> None:
    """An error or a signal ends the other transfers at their next block."""
    cancelled, received, shown = threading.Event(), 0, 0

    def advance(count: int) -> None:
        nonlocal received
        received += count  # Only the driver's own thread calls this.
        if cancelled.is_set():
            raise InterruptedError

    def work() -> None:
        while not cancelled.is_set():
            try:
                name = names.pop()
            except IndexError:
                return
            fetch(name, advance)

    with (
        progress("Copying", total) as show,
        ThreadPoolExecutor(CONNECTIONS, thread_name_prefix="onchip-copy") as pool,
    ):
        try:
            running = {pool.submit(work) for _ in range(min(CONNECTIONS, len(names)))}
            while running:
                done, running = wait(running, 0.25, FIRST_EXCEPTION)
                for worker in done:
                    worker.result()
                before, shown = shown, received
                show(shown - before)
        finally:
            cancelled.set()
