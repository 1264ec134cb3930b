"""Choose where a split's pixels are kept, and put them there."""

import dataclasses
import math
import threading
from pathlib import Path

import numpy as np

from onchip.core import notes
from onchip.core.images import Preprocess
from onchip.core.progress import progress
from onchip.data import decode
from onchip.data.cache import Cache, NoRoom
from onchip.data.dataset import Problem, is_labelled
from onchip.data.examples import Arrays, Examples, Files, content_id
from onchip.data.scan import fact_type, scan
from onchip.data.skipped import Skipped
from onchip.data.store import Store
from onchip.data.threads import in_parallel

# Reading more files than this before the first step would keep an accelerator waiting too long.
MAX_SCANNED = 200_000
MAX_MEMORY_BYTES = 256 * 2**20


@dataclasses.dataclass(frozen=True)
class BuiltStore:
    store: Store
    facts: np.ndarray | None = None
    """Of each row of the store, if the images were decoded."""
    problems: list[Problem] = dataclasses.field(default_factory=list)


def build_store(
    examples: Examples,
    rows: np.ndarray,
    preprocess: Preprocess,
    *,
    cache: Path | None,
    skipped: Skipped,
    thumbnails: bool = False,
) -> BuiltStore:
    """A store of those `rows` that can be read. With `thumbnails`, their facts allow comparing."""
    small = len(rows) * math.prod(preprocess.shape) <= MAX_MEMORY_BYTES
    if isinstance(examples, Arrays):
        if _fits_already(examples, preprocess):
            return BuiltStore(_as_it_is(examples).take(rows))
        if small:
            return _in_memory(examples, rows, preprocess)
        return BuiltStore(_streamed(examples, preprocess, skipped).take(rows))
    if len(rows) > MAX_SCANNED:
        notes.note(f"{len(rows):,} images are too many to decode first, so they are streamed.")
        return BuiltStore(_streamed(examples, preprocess, skipped).take(rows))
    if small and not is_labelled(examples):
        return _in_memory(examples, rows, preprocess)
    if cache is not None:
        try:
            return _cached(
                Cache(cache, examples, preprocess, thumbnails), examples, rows, preprocess
            )
        except (NoRoom, OSError) as why:
            notes.warn(
                f"Images are decoded anew at every pass, because they cannot be cached in {cache}: "
                f"{why}. Choose another folder with --cache DIR."
            )
    store = _streamed(examples, preprocess, skipped).take(rows)
    if not thumbnails:
        return BuiltStore(store)
    facts, problems = survey(examples, rows)
    return _readable(store, facts, problems)


def survey(files: Files, rows: np.ndarray) -> tuple[np.ndarray, list[Problem]]:
    """The facts of some files, with thumbnails, keeping none of their pixels."""
    facts, problems = np.empty(len(rows), fact_type(True)), []
    with progress(f"Reading {len(rows):,} images", len(rows)) as advance:
        for position, result in enumerate(scan(files, rows, None, thumbnails=True)):
            facts[position] = result.facts
            problems += [result.problem] if result.problem else []
            advance(1)
    return facts, problems


def _readable(store: Store, facts: np.ndarray, problems: list[Problem]) -> BuiltStore:
    ids = _spread(facts["id"], store.rows, len(store.examples))
    good = np.flatnonzero(facts["aspect"] > 0)
    store = dataclasses.replace(store, identify=ids.__getitem__)
    return BuiltStore(store.take(good), facts[good] if problems else facts, problems)


def _spread(values: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    """`values` of some rows, in a table that all rows index."""
    table = np.zeros(count, values.dtype)
    table[rows] = values
    return table


def _fits_already(arrays: Arrays, preprocess: Preprocess) -> bool:
    return arrays.pixels.shape[1:] == preprocess.shape and preprocess.crop_fraction == 1


def _as_it_is(arrays: Arrays) -> Store:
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
    slots = _spread(np.arange(len(rows)), rows, len(examples))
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


def _cached(cache: Cache, files: Files, rows: np.ndarray, preprocess: Preprocess) -> BuiltStore:
    cached = cache.fill(rows)
    pixels = cached.pixels
    slots, aspects, ids = (
        _spread(values, rows, len(files))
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


def _streamed(examples: Examples, preprocess: Preprocess, skipped: Skipped) -> Store:
    met, lock = np.zeros(len(examples), bool), threading.Lock()
    known = np.zeros(len(examples), np.uint64)

    def load(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pixels, facts, problems = _decoded(examples, rows, preprocess, show=False)
        with lock:
            met[rows] = True
        if problems:
            # A few bad files at the very start say little about the rest.
            skipped.add(problems, among=max(int(met.sum()), min(len(met), 1000)))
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
    except decode.Unreadable:  # It is named when it is met.
        return 0
