"""The pixels of one split, ready to be read by row: from memory, the cache or the files."""

import dataclasses
import math
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from onchip.core.progress import progress
from onchip.data.cache import Cache, Cached, NoRoom
from onchip.data.dataset import Problem, is_labelled
from onchip.data.examples import Arrays, Examples, Files, content_id
from onchip.data.scan import OtherSizes, fact_type, scan, without_size
from onchip.data.skipped import Skipped
from onchip.runtime import decode, notes
from onchip.runtime.preprocess import Preprocess
from onchip.runtime.threads import in_parallel

# Reading more files than this before the first step would keep an accelerator waiting too long.
MAX_SCANNED = 200_000
MAX_MEMORY_BYTES = 256 * 2**20

# Both take rows of the examples. A loader gives pixels and aspect ratios, 0 for a bad file.
Loader = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
Identifier = Callable[[np.ndarray], np.ndarray]


class Rows(NamedTuple):
    pixels: np.ndarray
    """uint8 [n, height, width, channels]."""
    labels: np.ndarray
    """The labels of these rows, in the type and shape that the examples have them."""
    aspects: np.ndarray
    """float32 [n]: each original's width over its height."""
    valid: np.ndarray
    """bool [n]: False for a streamed file that turned out to be unreadable."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Store:
    kind: Literal["memory", "cache", "stream"]
    shape: tuple[int, int, int]
    examples: Examples
    rows: np.ndarray
    """The rows of `examples` that this store holds."""
    labels: np.ndarray
    load: Loader
    identify: Identifier

    def __len__(self) -> int:
        return len(self.rows)

    def path(self, row: int) -> str:
        return self.examples.path(int(self.rows[row]))

    def ids(self) -> np.ndarray:
        """A uint64 for each image that neither preprocessing nor moving the data changes."""
        return self.identify(self.rows)

    def take(self, rows: np.ndarray) -> "Store":
        return dataclasses.replace(self, rows=self.rows[rows], labels=self.labels[rows])

    def read(self, rows: np.ndarray) -> Rows:
        """Safe to call from several threads. Rows may repeat."""
        pixels, aspects = self.load(self.rows[rows])
        valid = aspects > 0
        return Rows(pixels, self.labels[rows], np.where(valid, aspects, np.float32(1)), valid)


def memory_store(pixels: np.ndarray, labels: np.ndarray) -> Store:
    """A store over arrays that already have the model's input shape."""
    examples = Arrays("arrays", pixels, labels)
    return Store(
        kind="memory",
        shape=pixels.shape[1:],
        examples=examples,
        rows=np.arange(len(labels)),
        labels=labels,
        load=lambda rows: (pixels[rows], np.ones(len(rows), np.float32)),
        identify=lambda rows: examples.ids[rows],
    )


@dataclasses.dataclass(frozen=True)
class BuiltStore:
    store: Store
    facts: np.ndarray | None = None
    """A row of `fact_type` for each row of the store, if the images were decoded."""
    problems: list[Problem] = dataclasses.field(default_factory=list)


def build_store(
    examples: Examples,
    rows: np.ndarray,
    preprocess: Preprocess,
    *,
    cache: Path | None,
    skipped: Skipped,
    thumbnails: bool = False,
    others: OtherSizes = OtherSizes(),
) -> BuiltStore:
    """Keep the pixels of some examples in memory, in the cache, or nowhere (streamed).

    Args:
        examples: One split of a data set.
        rows: Which of its examples to keep.
        preprocess: The size and channels to decode to.
        cache: The cache folder, or None to use no cache.
        skipped: Collects the unreadable files that are found while streaming.
        thumbnails: Also compute the thumbnails by which near-duplicates are found.
        others: Sizes to cache as well, so that each file is decoded once.

    Returns:
        A store of the rows that could be read, their facts, and the problems of the others.
    """
    built = _build(examples, rows, preprocess, cache, skipped, thumbnails, others)
    if built.facts is not None:
        cut = np.flatnonzero(built.facts["more_frames"]).tolist()
        skipped.add_first_frames([built.store.path(row) for row in cut])
    return built


def _build(
    examples: Examples,
    rows: np.ndarray,
    preprocess: Preprocess,
    cache: Path | None,
    skipped: Skipped,
    thumbnails: bool,
    others: OtherSizes,
) -> BuiltStore:
    small = len(rows) * math.prod(preprocess.shape) <= MAX_MEMORY_BYTES
    if isinstance(examples, Arrays):
        if _has_input_shape(examples, preprocess):
            return BuiltStore(_from_arrays(examples).take(rows))
        if small:
            return _in_memory(examples, rows, preprocess)
        return BuiltStore(streamed_store(examples, preprocess, skipped).take(rows))
    if len(rows) > MAX_SCANNED:
        notes.note(f"{len(rows):,} images are too many to decode first, so they are streamed.")
        return BuiltStore(streamed_store(examples, preprocess, skipped).take(rows))
    if small and not is_labelled(examples) and not (cache and others.sizes):
        return _in_memory(examples, rows, preprocess)
    if cache is not None:
        try:
            cached = Cache(cache, examples, preprocess, thumbnails).fill(rows, others)
            return _cached(cached, examples, rows, preprocess)
        except (NoRoom, OSError) as why:
            notes.warn(
                f"Images are decoded again in every epoch, because they cannot be cached in "
                f"{cache}: {why}. Choose another folder with --cache DIR."
            )
    store = streamed_store(examples, preprocess, skipped).take(rows)
    if not thumbnails:
        return BuiltStore(store)
    facts, problems = survey(examples, rows, preprocess)
    return _readable(store, facts, problems)


def survey(
    files: Files, rows: np.ndarray, preprocess: Preprocess = decode.ANY_MODEL
) -> tuple[np.ndarray, list[Problem]]:
    """The facts of some files, with thumbnails, read as `preprocess` says. No pixels are kept."""
    facts, problems = np.empty(len(rows), fact_type(True)), []
    with progress(f"Reading {len(rows):,} images", len(rows)) as advance:
        for position, result in enumerate(scan(files, rows, without_size(preprocess), True)):
            facts[position] = result.facts
            problems += [result.problem] if result.problem else []
            advance(1)
    return facts, problems


def _readable(store: Store, facts: np.ndarray, problems: list[Problem]) -> BuiltStore:
    ids = _scatter(facts["id"], store.rows, len(store.examples))
    good = np.flatnonzero(facts["aspect"] > 0)
    store = dataclasses.replace(store, identify=ids.__getitem__)
    return BuiltStore(store.take(good), facts[good] if problems else facts, problems)


def _scatter(values: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    """An array of `count` zeros with `values` at `rows`."""
    table = np.zeros(count, values.dtype)
    table[rows] = values
    return table


def _has_input_shape(arrays: Arrays, preprocess: Preprocess) -> bool:
    return arrays.pixels.shape[1:] == preprocess.shape and preprocess.crop_fraction == 1


def _from_arrays(arrays: Arrays) -> Store:
    _, height, width, channels = arrays.pixels.shape
    return Store(
        kind="memory",
        shape=(height, width, channels),
        examples=arrays,
        rows=np.arange(len(arrays)),
        labels=arrays.labels,
        load=lambda rows: (arrays.pixels[rows], np.full(len(rows), width / height, np.float32)),
        identify=lambda rows: arrays.ids[rows],
    )


def _decoded(
    examples: Examples, rows: np.ndarray, preprocess: Preprocess, *, show: bool
) -> tuple[np.ndarray, np.ndarray, list[Problem]]:
    pixels = np.zeros((len(rows), *preprocess.shape), np.uint8)
    facts, problems = np.empty(len(rows), fact_type(False)), []
    with progress(f"Decoding {len(rows):,} images", len(rows)) as advance:
        for position, result in enumerate(scan(examples, rows, preprocess)):
            facts[position] = result.facts
            if result.problem:
                problems.append(result.problem)
            if result.pixels is not None:
                pixels[position] = result.pixels
            if show:
                advance(1)
    return pixels, facts, problems


def _in_memory(examples: Examples, rows: np.ndarray, preprocess: Preprocess) -> BuiltStore:
    pixels, facts, problems = _decoded(examples, rows, preprocess, show=True)
    slots = _scatter(np.arange(len(rows)), rows, len(examples))
    store = Store(
        kind="memory",
        shape=preprocess.shape,
        examples=examples,
        rows=rows,
        labels=examples.labels[rows],
        load=lambda rows: (pixels[slots[rows]], facts["aspect"][slots[rows]]),
        identify=lambda rows: facts["id"][slots[rows]],
    )
    return _readable(store, facts, problems)


def _cached(cached: Cached, files: Files, rows: np.ndarray, preprocess: Preprocess) -> BuiltStore:
    pixels = cached.pixels
    slots, aspects, ids = (
        _scatter(values, rows, len(files))
        for values in (cached.slots, cached.facts["aspect"], cached.facts["id"])
    )
    store = Store(
        kind="cache",
        shape=preprocess.shape,
        examples=files,
        rows=rows,
        labels=files.labels[rows],
        load=lambda rows: (pixels.read(slots[rows]), aspects[rows]),
        identify=ids.__getitem__,
    )
    return _readable(store, cached.facts, cached.problems)


def streamed_store(examples: Examples, preprocess: Preprocess, skipped: Skipped) -> Store:
    """A store that decodes at every read. `skipped` collects the files that cannot be read."""
    seen, lock = np.zeros(len(examples), bool), threading.Lock()
    known = np.zeros(len(examples), np.uint64)

    def load(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pixels, facts, problems = _decoded(examples, rows, preprocess, show=False)
        with lock:
            seen[rows], known[rows] = True, facts["id"]
        if (cut := facts["more_frames"]).any():
            skipped.add_first_frames([examples.path(row) for row in rows[cut].tolist()])
        if problems:
            # A few bad files at the very start say little about the rest.
            skipped.add(problems, among=max(int(seen.sum()), min(len(seen), 1000)))
        return pixels, facts["aspect"]

    def identify(rows: np.ndarray) -> np.ndarray:
        if isinstance(examples, Arrays):
            return examples.ids[rows]
        if len(examples) > MAX_SCANNED:
            return examples.stamps["portable"][rows]
        new = rows[known[rows] == 0]
        known[new] = np.fromiter(in_parallel(lambda row: _file_id(examples, row), new), np.uint64)
        return known[rows]

    return Store(
        kind="stream",
        shape=preprocess.shape,
        examples=examples,
        rows=np.arange(len(examples)),
        labels=examples.labels,
        load=load,
        identify=identify,
    )


def _file_id(files: Files, row: int) -> int:
    try:
        return content_id(files.read(row))
    except decode.Unreadable:  # It is reported when training reads it.
        return 0
