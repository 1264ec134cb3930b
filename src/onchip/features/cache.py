"""The cache of features.

It has one entry for each backbone, preprocessing, precision and kind of chip. An entry is a set of
chunks, each written once: `NAME.values`, and then `NAME.keys` with a hash of the decoded pixels for
each row. So processes need no lock, and a kill loses only the chunk being filled.
"""

import contextlib
import time
import uuid
from pathlib import Path

import numpy as np
import xxhash

from onchip.core import cache as cache_entries
from onchip.core.files import replacing
from onchip.core.progress import progress
from onchip.data.store import Store
from onchip.runtime import notes

FOLDER = "features-v1"
CHUNK_SECONDS = 20.0
CHUNK_BYTES = 16 * 2**20
READ_BYTES = 16 * 2**20
UNREADABLE = np.uint64(0)
"""The key of a file that cannot be read. Nothing is stored under it."""


class FeatureCache:
    """One entry of the cache: rows of float32 by 64-bit key."""

    def __init__(self, folder: Path) -> None:
        self.folder = cache_entries.use(folder)
        self._pending: list[tuple[np.ndarray, np.ndarray]] = []
        self._pending_bytes, self._pending_since = 0, 0.0
        self._written = self._failed = False

    def read(self, keys: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Pairs of positions in `keys` and their values. A damaged chunk is deleted."""
        parts, wanted = [], np.arange(len(keys))
        for path in sorted(self.folder.glob("*.keys")):
            if (content := cache_entries.read_checked(path)) is None:
                self._discard(path)
                continue
            stored = np.frombuffer(content, "<u8")  # Sorted.
            nearest = np.minimum(np.searchsorted(stored, keys[wanted]), len(stored) - 1)
            if not (hit := stored[nearest] == keys[wanted]).any():
                continue
            if (content := cache_entries.read_checked(path.with_suffix(".values"))) is None:
                self._discard(path)
                continue
            values = np.frombuffer(content, "<f4").reshape(len(stored), -1)
            parts.append((wanted[hit], values[nearest[hit]]))
            wanted = wanted[~hit]
        return parts

    def add(self, keys: np.ndarray, values: np.ndarray) -> None:
        """Store `values` under `keys`, except those of unreadable files or with NaN in them."""
        sound = (keys != UNREADABLE) & np.isfinite(values).all(axis=1)
        keys, values = keys[sound], values[sound]
        if self._failed or not len(keys):
            return
        if not self._pending:
            self._pending_bytes, self._pending_since = 0, time.monotonic()
        self._pending.append((keys, values))
        self._pending_bytes += values.nbytes
        late = time.monotonic() - self._pending_since > CHUNK_SECONDS
        if late or self._pending_bytes > CHUNK_BYTES:
            self._write_chunk()

    def close(self) -> None:
        if self._pending:
            self._write_chunk()
        if self._written:
            cache_entries.trim(self.folder.parents[1])

    def _write_chunk(self) -> None:
        keys, values = map(np.concatenate, zip(*self._pending, strict=True))
        self._pending = []
        order, chunk = np.argsort(keys), self.folder / uuid.uuid4().hex
        try:
            for suffix, array in ((".values", values.astype("<f4")), (".keys", keys.astype("<u8"))):
                with replacing(chunk.with_suffix(suffix)) as scratch:
                    cache_entries.write_checked(scratch, array[order].tobytes())
            self._written = True
        except OSError as error:
            self._failed = True
            notes.warn(
                f"Features cannot be cached in {self.folder.parents[1]}: {error.strerror}. "
                "Choose another folder with --cache DIR."
            )

    def _discard(self, keys: Path) -> None:
        notes.note(f"The cached features in {keys.with_suffix('')} are damaged, and are not used.")
        with contextlib.suppress(OSError):
            keys.unlink()
            keys.with_suffix(".values").unlink()


def pixel_keys(store: Store) -> np.ndarray:
    """A hash of each image of `store` as the network sees it, after decoding and resizing."""
    hashes, step = np.empty(len(store), np.uint64), 1 + READ_BYTES // int(np.prod(store.shape))
    with progress("Looking up cached features", len(store)) as advance:
        for start in range(0, len(store), step):
            rows = np.arange(start, min(start + step, len(store)))
            pixels, _, _, valid = store.read(rows)
            found = [xxhash.xxh3_64_intdigest(image) for image in np.ascontiguousarray(pixels)]
            hashes[rows] = np.where(valid, np.array(found, np.uint64), UNREADABLE)
            advance(len(rows))
    return hashes
