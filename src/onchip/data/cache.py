"""Decoded pixels on disk, so that each file is decoded once.

A cache is two files that only grow: `pixels`, and `index` with one record for each row of them.
Records are written after their pixels are safely on disk, so a kill loses only the last seconds.
A file is found again by its name, size and times: changed and new ones are decoded and appended.
Records and rows have checksums, and an image whose bytes fail theirs is decoded again.
"""

import contextlib
import dataclasses
import io
import itertools
import math
import os
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import numpy as np
import PIL
import xxhash

from onchip.core import cache, notes
from onchip.core.errors import InputError
from onchip.core.images import Preprocess
from onchip.core.progress import progress
from onchip.core.text import format_bytes
from onchip.data.dataset import Problem
from onchip.data.examples import Files, content_id, text_id
from onchip.data.scan import fact_type, scan

FORMAT = 2
COMMIT_EVERY_S = 2.0
COMMIT_EVERY_ROWS = 4096
SPARE_BYTES = 1_000_000_000


class NoRoom(Exception):
    """The disk is too full. The message says how much is needed and how much is free."""


def require_room(folder: Path, needed: int) -> None:
    """Raise `NoRoom` unless `needed` bytes fit with as much again, up to 1 GB, left free."""
    free = shutil.disk_usage(folder).free
    if needed + min(needed, SPARE_BYTES) > free:
        raise NoRoom(f"{format_bytes(needed)} are needed and {format_bytes(free)} are free")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Let one process at a time fill a cache; the others then find the work done."""
    lock = filelock.FileLock(path)
    try:
        lock.acquire(timeout=2)
    except filelock.Timeout:
        notes.say(f"Waiting for another process that is filling {path.parent}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


class PixelFile:
    """Rows of a cache. They are read, not mapped, so they never count as the process's memory."""

    def __init__(
        self,
        path: Path,
        shape: tuple[int, int, int],
        checksums: np.ndarray,
        decode_again: Callable[[int], np.ndarray],
    ) -> None:
        self._file, self._shape, self._lock = io.FileIO(path, "r+"), shape, threading.Lock()
        self._checksums, self._decode_again, self._warned = checksums, decode_again, False
        weakref.finalize(self, self._file.close)

    def read(self, slots: np.ndarray) -> np.ndarray:
        """The rows at `slots`. Any that fails its checksum is decoded and stored again."""
        pixels = np.empty((len(slots), *self._shape), np.uint8)
        size, checksums = math.prod(self._shape), self._checksums[slots].tolist()
        for row, slot, checksum in zip(pixels, slots.tolist(), checksums, strict=True):
            buffer = row.data
            if self._read_into(buffer, slot * size) != size or content_id(buffer) != checksum:
                row[...] = self._decode_again(slot)
                self._repair(buffer, slot * size)
        return pixels

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [buffer], offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.readinto(buffer)

    def _repair(self, buffer: memoryview, offset: int) -> None:
        with self._lock, contextlib.suppress(OSError):
            if not self._warned:
                self._warned = True
                _note_damage(self._file.name)
            self._file.seek(offset)
            self._file.write(buffer)


def _note_damage(path: object) -> None:
    notes.note(f"The cache file {path} was damaged. The affected images are decoded again.")


@dataclasses.dataclass(frozen=True)
class Cached:
    pixels: PixelFile
    slots: np.ndarray
    """The position of each requested row in `pixels`; -1 if it is unreadable."""
    facts: np.ndarray
    problems: list[Problem]


class Cache:
    """The cache of one data set at one size."""

    def __init__(self, root: Path, files: Files, preprocess: Preprocess, thumbnails: bool) -> None:
        self._files, self._preprocess, self._thumbnails = files, preprocess, thumbnails
        numbers = [(name, "<u8") for name in ("checksum", "name", "version", "pixels_checksum")]
        self._record = np.dtype([*numbers, ("facts", fact_type(thumbnails))])
        self._row_bytes = math.prod(preprocess.shape)
        first = files.folders[0]
        top = Path(first.shown).absolute().parts[: -len(first.parts) or None]
        fitting = dataclasses.replace(preprocess, mean=(0.0,), std=(1.0,))
        key = text_id(repr((top, fitting, thumbnails, PIL.__version__)))
        self._root = root
        self.folder = root / f"pixels-v{FORMAT}" / f"{key:016x}"
        self._index, self._pixels = self.folder / "index", self.folder / "pixels"

    def fill(self, rows: np.ndarray) -> Cached:
        """Decode those of `rows` that are not here yet. Raises `NoRoom` before it starts."""
        stamps = self._files.stamps[rows]
        cache.use(self.folder).mkdir(parents=True, exist_ok=True)
        with locked(self.folder / "lock"):
            records = self._read_index(stamps)
            missing, problems = rows[_find(records["version"], stamps["version"]) < 0], []
            if len(missing):
                needed = len(missing) * (self._row_bytes + self._record.itemsize)
                cache.trim(self._root, adding=needed)
                require_room(self.folder, needed)
                added, problems = self._append(missing, first_slot=len(records))
                records = np.concatenate([records, added])
            slots = _find(records["version"], stamps["version"])
            checksums = records["pixels_checksum"].copy()

            def decode_again(slot: int) -> np.ndarray:
                return self._decode_again(int(rows[np.argmax(slots == slot)]), checksums[slot])

            pixels = PixelFile(self._pixels, self._preprocess.shape, checksums, decode_again)
        facts = (
            records["facts"][slots] if len(records) else np.zeros(len(rows), self._record["facts"])
        )
        facts[slots < 0] = 0
        return Cached(pixels, slots, facts, problems)

    def _decode_again(self, row: int, checksum: int) -> np.ndarray:
        pixels = next(scan(self._files, np.array([row]), self._preprocess, self._thumbnails)).pixels
        if pixels is None or content_id(np.ascontiguousarray(pixels).data) != checksum:
            raise InputError(
                f"The cached copy of {self._files.path(row)} is damaged, and the file itself has "
                "changed or become unreadable since this command started.",
                "Run the command again.",
            )
        return pixels

    def _read_index(self, stamps: np.ndarray) -> np.ndarray:
        """One record for each row of pixels. Damaged records are zeroed, so no file matches them.

        Cuts off whatever a kill left half written, and empties the cache once most of its rows
        are damaged or belong to files that have changed.
        """
        sizes = {self._index: self._record.itemsize, self._pixels: self._row_bytes}
        for path in sizes:
            path.touch()
        count = min(path.stat().st_size // size for path, size in sizes.items())
        for path, size in sizes.items():
            if path.stat().st_size != count * size:
                os.truncate(path, count * size)
        records = np.fromfile(self._index, self._record)
        damaged = records["checksum"] != _checksums(records, first_slot=0)
        records[damaged] = np.zeros((), self._record)
        if damaged.any() and not np.isin(stamps["version"], records["version"]).all():
            _note_damage(self._index)
        stale = np.isin(records["name"], stamps["name"])
        stale &= ~np.isin(records["version"], stamps["version"])
        if 2 * (stale | damaged).sum() > len(records):
            # A run that still reads the old file keeps it open; Windows then refuses.
            with contextlib.suppress(PermissionError):
                self._pixels.unlink()
                self._index.unlink()
                return self._read_index(stamps)
        return records

    def _append(self, rows: np.ndarray, first_slot: int) -> tuple[np.ndarray, list[Problem]]:
        """Returns the new records. Unreadable files get none, so the next run tries them again."""
        added, problems = [], []
        scanned = scan(self._files, rows, self._preprocess, self._thumbnails)
        results = zip(self._files.stamps[rows], scanned, strict=True)
        with (
            self._pixels.open("ab") as pixels,
            self._index.open("ab") as index,
            progress(f"Decoding {len(rows):,} images", len(rows)) as advance,
        ):
            left = len(rows)
            while left:
                values, due = [], time.monotonic() + COMMIT_EVERY_S
                for stamp, result in itertools.islice(results, COMMIT_EVERY_ROWS):
                    if result.problem:
                        problems.append(result.problem)
                    else:
                        pixels.write(buffer := np.ascontiguousarray(result.pixels).data)
                        checksum = content_id(buffer)
                        values.append((0, stamp["name"], stamp["version"], checksum, result.facts))
                    left -= 1
                    advance(1)
                    if time.monotonic() > due:
                        break
                pixels.flush()
                os.fsync(pixels.fileno())
                records = np.array(values, self._record)
                records["checksum"] = _checksums(records, first_slot)
                index.write(records.tobytes())
                index.flush()
                added.append(records)
                first_slot += len(records)
        return np.concatenate(added), problems


def _checksums(records: np.ndarray, first_slot: int) -> np.ndarray:
    """Of each record's position and of its bytes after the checksum itself."""
    content = records.view(np.uint8).reshape(len(records), records.itemsize)[:, 8:]
    sums = map(xxhash.xxh3_64_intdigest, content, itertools.count(first_slot))
    return np.fromiter(sums, np.uint64, len(records))


def _find(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The position of each wanted key, or -1."""
    if not len(keys):
        return np.full(len(wanted), -1)
    order = np.argsort(keys)
    nearest = order[np.minimum(np.searchsorted(keys[order], wanted), len(keys) - 1)]
    return np.where(keys[nearest] == wanted, nearest, -1)
