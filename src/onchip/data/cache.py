"""Decoded pixels on disk, so that each file is decoded once.

A cache is two files that only grow: `pixels`, and `index` with one record for each row of them.
Records are written after their pixels are safely on disk, so a kill loses only the last seconds.
A file is found again by its name, size and times: changed and new ones are decoded and appended.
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
from collections.abc import Iterator
from pathlib import Path

import filelock
import numpy as np
import PIL

from onchip.core import notes
from onchip.core.images import Preprocess
from onchip.core.progress import progress
from onchip.core.text import format_bytes
from onchip.data.dataset import Problem
from onchip.data.examples import Files, text_id
from onchip.data.scan import fact_type, scan

FORMAT = 1
COMMIT_EVERY_S = 2.0
COMMIT_EVERY_ROWS = 4096
SPARE_BYTES = 1_000_000_000


class NoRoom(Exception):
    """Says how much was needed, and how much is free."""


def require_room(folder: Path, needed: int) -> None:
    """Leave as much again free, up to a gigabyte, for checkpoints and everything else."""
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

    def __init__(self, path: Path, shape: tuple[int, int, int]) -> None:
        self._file, self._shape, self._lock = io.FileIO(path), shape, threading.Lock()
        weakref.finalize(self, self._file.close)

    def read(self, slots: np.ndarray) -> np.ndarray:
        pixels = np.empty((len(slots), *self._shape), np.uint8)
        size = math.prod(self._shape)
        for row, slot in zip(pixels, slots.tolist(), strict=True):
            if self._read_into(row.data, slot * size) != size:
                raise OSError(f"The cache file {self._file.name} was cut short while in use.")
        return pixels

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), [buffer], offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.readinto(buffer)


@dataclasses.dataclass(frozen=True)
class Cached:
    pixels: PixelFile
    slots: np.ndarray
    """Where each requested row lies in `pixels`; -1 if it is unreadable."""
    facts: np.ndarray
    problems: list[Problem]


class Cache:
    """The cache of one data set at one size."""

    def __init__(self, root: Path, files: Files, preprocess: Preprocess, thumbnails: bool) -> None:
        self._files, self._preprocess, self._thumbnails = files, preprocess, thumbnails
        self._record = np.dtype(
            [("name", "<u8"), ("version", "<u8"), ("facts", fact_type(thumbnails))]
        )
        self._row_bytes = math.prod(preprocess.shape)
        first = files.folders[0]
        top = Path(first.shown).absolute().parts[: -len(first.parts) or None]
        fitting = dataclasses.replace(preprocess, mean=(0.0,), std=(1.0,))
        key = text_id(repr((top, fitting, thumbnails, PIL.__version__)))
        self.folder = root / f"pixels-v{FORMAT}" / f"{key:016x}"
        self._index, self._pixels = self.folder / "index", self.folder / "pixels"

    def fill(self, rows: np.ndarray) -> Cached:
        """Decode those of `rows` that are not here yet. Raises `NoRoom` before it starts."""
        stamps = self._files.stamps[rows]
        self.folder.mkdir(parents=True, exist_ok=True)
        with locked(self.folder / "lock"):
            self._drop_if_stale(stamps)
            missing = rows[_find(self._records()["version"], stamps["version"]) < 0]
            require_room(self.folder, len(missing) * (self._row_bytes + self._record.itemsize))
            problems = self._append(missing)
            records = self._records()
            pixels = PixelFile(self._pixels, self._preprocess.shape)
        slots = _find(records["version"], stamps["version"])
        facts = (
            records["facts"][slots] if len(records) else np.zeros(len(rows), self._record["facts"])
        )
        facts[slots < 0] = 0
        return Cached(pixels, slots, facts, problems)

    def _records(self) -> np.ndarray:
        """The whole records, after cutting off whatever a kill left half written."""
        sizes = {self._index: self._record.itemsize, self._pixels: self._row_bytes}
        for path in sizes:
            path.touch()
        count = min(path.stat().st_size // size for path, size in sizes.items())
        for path, size in sizes.items():
            if path.stat().st_size != count * size:
                os.truncate(path, count * size)
        return np.fromfile(self._index, self._record)

    def _drop_if_stale(self, stamps: np.ndarray) -> None:
        """Start afresh once most rows are of files that have changed since."""
        records = self._records()
        stale = np.isin(records["name"], stamps["name"])
        stale &= ~np.isin(records["version"], stamps["version"])
        if 2 * stale.sum() > len(records):
            # A run that still reads the old file keeps it open; Windows then refuses.
            with contextlib.suppress(PermissionError):
                self._pixels.unlink()
                self._index.unlink()

    def _append(self, rows: np.ndarray) -> list[Problem]:
        """Unreadable files are not recorded, so one that was only out of reach is tried again."""
        problems = []
        scanned = scan(self._files, rows, self._preprocess, self._thumbnails)
        results = zip(self._files.stamps[rows], scanned, strict=True)
        with (
            self._pixels.open("ab") as pixels,
            self._index.open("ab") as index,
            progress(f"Decoding {len(rows):,} images", len(rows)) as advance,
        ):
            left = len(rows)
            while left:
                records, due = [], time.monotonic() + COMMIT_EVERY_S
                for stamp, result in itertools.islice(results, COMMIT_EVERY_ROWS):
                    if result.problem:
                        problems.append(result.problem)
                    else:
                        pixels.write(np.ascontiguousarray(result.pixels).data)
                        records.append((stamp["name"], stamp["version"], result.facts))
                    left -= 1
                    advance(1)
                    if time.monotonic() > due:
                        break
                pixels.flush()
                os.fsync(pixels.fileno())
                index.write(np.array(records, self._record).tobytes())
                index.flush()
        return problems


def _find(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The position of each wanted key, or -1."""
    if not len(keys):
        return np.full(len(wanted), -1)
    order = np.argsort(keys)
    nearest = order[np.minimum(np.searchsorted(keys[order], wanted), len(keys) - 1)]
    return np.where(keys[nearest] == wanted, nearest, -1)
