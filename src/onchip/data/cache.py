"""Decoded pixels on disk, so that each file is decoded once.

A cache is two files that only grow: `pixels`, and `index` with one record for each row of them.
A file is found again by its name, size and times: changed and new ones are decoded and appended.
Records and rows have checksums, and an image whose bytes fail theirs is decoded again. That also
covers a power cut, so nothing waits for the disk.
"""

import contextlib
import dataclasses
import io
import itertools
import math
import os
import shutil
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import numpy as np
import PIL
import xxhash

from onchip.core import cache
from onchip.core.progress import progress
from onchip.core.text import format_bytes
from onchip.data.dataset import Problem
from onchip.data.examples import Files, content_id, text_id
from onchip.data.scan import OtherSizes, fact_type, scan
from onchip.runtime import notes
from onchip.runtime.errors import InputError
from onchip.runtime.preprocess import Preprocess

FORMAT = 4
SPARE_BYTES = 1_000_000_000


class NoRoom(Exception):
    """The disk is too full. The message says how much is needed and how much is free."""


def _has_room(folder: Path, needed: int) -> bool:
    return needed + min(needed, SPARE_BYTES) <= shutil.disk_usage(folder).free


def require_room(folder: Path, needed: int) -> None:
    """Raise `NoRoom` unless `needed` bytes fit with as much again, up to 1 GB, left free."""
    if not _has_room(folder, needed):
        free = shutil.disk_usage(folder).free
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

    def fill(self, rows: np.ndarray, others: OtherSizes = OtherSizes()) -> Cached:
        """Decode those of `rows` that are not here yet. Raises `NoRoom` before it starts.

        The same decoding fills the caches of the `others`, without thumbnails, if they fit too.
        """
        stamps = self._files.stamps[rows]
        with self._locked():
            records = self._read_index(stamps)
            missing = rows[_find(records["version"], stamps["version"]) < 0]
            problems: list[Problem] = []
            if len(missing):
                needed = len(missing) * (self._row_bytes + self._record.itemsize)
                cache.trim(self._root, adding=needed)
                require_room(self.folder, needed)
                more = len(missing) * sum(math.prod(size.shape) for size in others.sizes)
                fits = _has_room(self.folder, needed + more)
                problems = self._decode(missing, others if fits else OtherSizes())
                records = self._read_records()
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

    def _locked(self) -> contextlib.AbstractContextManager[None]:
        cache.use(self.folder).mkdir(parents=True, exist_ok=True)
        return locked(self.folder / "lock")

    def _decode_again(self, row: int, checksum: int) -> np.ndarray:
        pixels = next(scan(self._files, np.array([row]), self._preprocess, self._thumbnails)).pixels
        if pixels is None or content_id(np.ascontiguousarray(pixels).data) != checksum:
            raise InputError(
                f"The cached copy of {self._files.path(row)} is damaged, and the file itself has "
                "changed or become unreadable since this command started.",
                "Run the command again.",
            )
        return pixels

    def _read_records(self) -> np.ndarray:
        """One record for each row of pixels. Damaged records are zeroed, so no file matches them.

        Cuts off whatever a kill left half written.
        """
        sizes = {self._index: self._record.itemsize, self._pixels: self._row_bytes}
        for path in sizes:
            path.touch()
        count = min(path.stat().st_size // size for path, size in sizes.items())
        for path, size in sizes.items():
            if path.stat().st_size != count * size:
                os.truncate(path, count * size)
        records = np.fromfile(self._index, self._record)
        records[records["checksum"] != _checksums(records)] = np.zeros((), self._record)
        return records

    def _read_index(self, stamps: np.ndarray) -> np.ndarray:
        """The records. Empties the cache if most are damaged or of files that have changed."""
        records = self._read_records()
        damaged = records["checksum"] == 0
        if damaged.any() and not np.isin(stamps["version"], records["version"]).all():
            _note_damage(self._index)
        stale = np.isin(records["name"], stamps["name"])
        stale &= ~np.isin(records["version"], stamps["version"])
        if 2 * (stale | damaged).sum() > len(records):
            # A run that still reads the old file keeps it open; Windows then refuses.
            with contextlib.suppress(PermissionError):
                self._pixels.unlink()
                self._index.unlink()
                return self._read_records()
        return records

    def _decode(self, rows: np.ndarray, others: OtherSizes) -> list[Problem]:
        """Unreadable files get no record, so the next run tries them again."""
        stamps, problems = self._files.stamps[rows], []
        caches = (Cache(self._root, self._files, size, thumbnails=False) for size in others.sizes)
        by_folder = {other.folder: other for other in caches if other.folder != self.folder}
        with contextlib.ExitStack() as stack:
            append, more, sizes = stack.enter_context(self._appending()), [], []
            for _, other in sorted(by_folder.items()):  # All processes lock in the same order.
                stack.enter_context(other._locked())
                known = np.isin(stamps["version"], other._read_index(stamps)["version"])
                more.append((known, stack.enter_context(other._appending())))
                sizes.append(other._preprocess)
            advance = stack.enter_context(progress(f"Decoding {len(rows):,} images", len(rows)))
            others = others._replace(sizes=tuple(sizes))
            results = scan(self._files, rows, self._preprocess, self._thumbnails, others)
            for position, result in enumerate(results):
                if result.problem:
                    problems.append(result.problem)
                if result.pixels is not None:
                    append(stamps[position], result.facts, result.pixels)
                for pixels, (known, append_other) in zip(result.others, more, strict=False):
                    if pixels is not None and not known[position]:
                        append_other(
                            stamps[position],
                            result.facts[: len(fact_type(False).names or ())],
                            pixels,
                        )
                advance(1)
        return problems

    @contextlib.contextmanager
    def _appending(self) -> Iterator[Callable[[np.void, tuple, np.ndarray], None]]:
        """Yields a function that appends a file's stamp, facts and pixels."""
        slots = itertools.count(self._index.stat().st_size // self._record.itemsize)
        with self._pixels.open("ab") as pixels_file, self._index.open("ab") as index_file:

            def append(stamp: np.void, facts: tuple, pixels: np.ndarray) -> None:
                pixels_file.write(buffer := np.ascontiguousarray(pixels).data)
                values = 0, stamp["name"], stamp["version"], content_id(buffer), facts
                content = np.array(values, self._record).tobytes()[8:]
                checksum = xxhash.xxh3_64_intdigest(content, next(slots))
                index_file.write(checksum.to_bytes(8, "little") + content)

            yield append


def _checksums(records: np.ndarray) -> np.ndarray:
    """Of each record's position and of its bytes after the checksum itself."""
    content = records.view(np.uint8).reshape(len(records), records.itemsize)[:, 8:]
    sums = map(xxhash.xxh3_64_intdigest, content, itertools.count())
    return np.fromiter(sums, np.uint64, len(records))


def _find(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The position of each wanted key, or -1."""
    if not len(keys):
        return np.full(len(wanted), -1)
    order = np.argsort(keys)
    nearest = order[np.minimum(np.searchsorted(keys[order], wanted), len(keys) - 1)]
    return np.where(keys[nearest] == wanted, nearest, -1)
