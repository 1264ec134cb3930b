"""Reads Parquet shards that hold image files, as on the Hugging Face Hub, in place."""

import collections
import contextlib
import dataclasses
import io
import json
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from onchip.core.progress import progress
from onchip.core.text import first_few
from onchip.data.folder import Entry, Folder, Span, packed
from onchip.data.sources import layout
from onchip.data.sources.columns import FILE_HEADINGS, heading_key
from onchip.data.sources.rows import NO_LABEL, ReadOptions, Rows, Table, files_in, split_column
from onchip.data.sources.shards import shard_splits
from onchip.data.sources.table_files import parquet_cells
from onchip.data.sources.unpack import CacheUnavailable, cached_copy, damaged, limit_rows, unpacked
from onchip.runtime import extras, notes
from onchip.runtime.decode import Unreadable
from onchip.runtime.errors import InputError

BATCH_ROWS = 16
MAX_KEPT_BYTES, MAX_KEPT_ROWS = 48_000_000, 8192
MAX_OPEN_SHARDS = 2
# Shuffled reads decode a whole row group for each image. Past this many rows decoded for each
# row used, a shard's images are copied to the cache, where they can be read one at a time.
MAX_READ_AMPLIFICATION = 8


@dataclasses.dataclass(frozen=True, eq=False)
class ParquetFolder(Folder):
    """One shard. Its files are the images in one column."""

    span_on_disk: Span
    column: str
    """With `.bytes` at the end if the column is a struct."""
    group_starts: np.ndarray
    """The first row of each row group."""
    changed: int
    reader: "_Reader"

    def group_of(self, row: int) -> int:
        return int(np.searchsorted(self.group_starts, row, side="right")) - 1

    def read(self, index: int) -> bytes:
        return self.reader.read(self, index)

    def open(self, index: int) -> IO[bytes]:
        try:
            return io.BytesIO(self.read(index))
        except Unreadable as error:
            raise OSError(str(error)) from None

    def stamp(self, index: int) -> tuple[int, int]:
        """An image's own size is not known without reading it."""
        return self.span_on_disk.size, self.changed


@contextlib.contextmanager
def _opened(span: Span) -> Iterator[Any]:
    extras.optional("pyarrow")
    import pyarrow.parquet

    with span.open() as file:
        yield pyarrow.parquet.ParquetFile(file, buffer_size=2**16, pre_buffer=False)


def _errors() -> tuple[type[Exception], ...]:
    return extras.optional("pyarrow").ArrowException, OSError, ValueError, StopIteration


def _images(shard: ParquetFolder, from_row: int = 0) -> Iterator[tuple[int, bytes]]:
    """The rows and their images, from the start of the row group that holds `from_row`."""
    with _opened(shard.span_on_disk) as file:
        row = int(shard.group_starts[first := shard.group_of(from_row)])
        for group in range(first, file.num_row_groups):
            for batch in file.iter_batches(BATCH_ROWS, [group], [shard.column], use_threads=False):
                for value in batch.column(0).to_pylist():
                    yield row, (value.get("bytes") if isinstance(value, dict) else value) or b""
                    row += 1


class _Reader:
    """Reads the images of all shards, and keeps a bounded number of recent ones in memory."""

    def __init__(self, cache: Path | None) -> None:
        self._cache, self._lock = cache, threading.Lock()
        self._recent: dict[tuple[ParquetFolder, int], bytes] = {}
        self._recent_bytes = 0
        self._cursors: dict[ParquetFolder, tuple[int, Any]] = {}
        self._excess_rows: collections.Counter[ParquetFolder] = collections.Counter()
        self._copies: dict[ParquetFolder, tuple[str, np.ndarray] | None] = {}

    def read(self, shard: ParquetFolder, row: int) -> bytes:
        try:
            with self._lock:
                if shard not in self._copies and self._excess_rows[shard] > 4 * len(shard):
                    self._copies[shard] = self._copy(shard)
                if not (copy := self._copies.get(shard)):
                    return self._read_in_place(shard, row)
            start, end = copy[1][row : row + 2].tolist()
            with Span(copy[0], start, end - start).open() as file:
                return file.read()
        except _errors() as error:
            raise Unreadable(f"its row group is damaged ({error})") from None

    def _read_in_place(self, shard: ParquetFolder, row: int) -> bytes:
        self._excess_rows[shard] = max(self._excess_rows[shard] - MAX_READ_AMPLIFICATION, 0)
        if (shard, row) in self._recent:
            return self._recent[shard, row]
        last, images = self._cursors.pop(shard, (row, None))
        if not shard.group_starts[shard.group_of(row)] - 1 <= last < row:
            images = _images(shard, row)
        while True:
            last, content = next(images)
            self._excess_rows[shard] += 1
            self._keep((shard, last), content)
            if last == row:
                break
        self._cursors[shard] = last, images
        if len(self._cursors) > MAX_OPEN_SHARDS:
            del self._cursors[next(iter(self._cursors))]
        return content

    def _keep(self, key: tuple[ParquetFolder, int], content: bytes) -> None:
        self._recent_bytes += len(content) - len(self._recent.pop(key, b""))
        self._recent[key] = content
        while self._recent_bytes > MAX_KEPT_BYTES or len(self._recent) > MAX_KEPT_ROWS:
            self._recent_bytes -= len(self._recent.pop(next(iter(self._recent))))

    def _copy(self, shard: ParquetFolder) -> tuple[str, np.ndarray] | None:
        """A file of the images one after another, followed by their offsets."""

        def chunks() -> Iterator[bytes]:
            offsets = [0]
            for _, content in _images(shard):
                offsets.append(offsets[-1] + len(content))
                yield content
            yield np.array(offsets, "<i8").tobytes()

        size = shard.span_on_disk.size
        try:
            copy = cached_copy(shard.shown, (size, shard.changed), self._cache, chunks, "images")
        except CacheUnavailable as error:
            notes.warn(f"Reading Parquet in shuffled order is slow. {error.cause}")
            return None
        except _errors():  # Reading in place reports the damaged rows.
            return None
        if not self._copies:
            notes.note("Parquet is slow to read in shuffled order, so its images are cached.")
        start = copy.size - 8 * (len(shard) + 1)
        return copy.container, np.fromfile(copy.container, "<i8", offset=start)


class ImageColumn(NamedTuple):
    entry: Entry
    name: str
    images: int


def find_images(entry: Entry, options: ReadOptions) -> list[ImageColumn]:
    """The column of the Parquet file at `entry` that holds image files, if there is one."""
    types = extras.optional("pyarrow").types
    try:
        with _opened(unpacked(*entry, options.cache)) as file:
            found = []
            for field in file.schema_arrow:
                name, kind = field.name, field.type
                if types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
                    name, kind = f"{name}.bytes", kind.field("bytes").type
                if types.is_binary(kind) or types.is_large_binary(kind):
                    found.append(name)
            found.sort(key=lambda name: heading_key(name.partition(".")[0]) not in FILE_HEADINGS)
            found = [name for name in found if _has_values(file.metadata, name)]
            return [ImageColumn(entry, name, file.metadata.num_rows) for name in found[:1]]
    except InputError:
        raise
    except _errors() as error:
        raise damaged(entry[0].path(entry[1]), error) from None


def _has_values(metadata: Any, column: str) -> bool:
    """A table of local paths has the same struct as a shard, but no bytes in it."""
    if not metadata.num_row_groups:
        return True
    group = metadata.row_group(0)
    chunks = (group.column(n) for n in range(group.num_columns))
    statistics = next((c.statistics for c in chunks if c.path_in_schema == column), None)
    return not (statistics and 0 < group.num_rows == statistics.null_count)


def read_shards(found: Sequence[ImageColumn], source: str, options: ReadOptions) -> Rows:
    """Index the shards that were `found` in `source`. Only their small columns are read."""
    splits, unused = shard_splits([column.entry for column in found], source)
    sets = {
        "/".join(p for p in f.parts if not (layout.splits_mentioned(p) or layout.is_group(p)))
        for f, _ in splits
    }
    if len(sets) > 1:
        listed = first_few(sorted(name or "." for name in sets))
        raise InputError(f"{source} holds several data sets: {listed}.", "Give the folder of one.")
    found = [column for column in found if column.entry in splits]
    limit_rows(source, sum(f.stamp(n)[0] for f, n in splits), sum(c.images for c in found))
    reader, count = _Reader(options.cache), 0
    shards: list[ParquetFolder] = []
    columns: dict[str, list[str]] = {}
    class_names: dict[str, list[str]] = {}
    with progress(f"Indexing {len(splits):,} shards", len(splits)) as advance:
        for entry, column, _ in found:
            shard, cells, own_names = _index(entry, column, reader, options)
            for heading, listed_names in own_names.items():
                if class_names.setdefault(heading, listed_names) != listed_names:
                    raise InputError(
                        f"{shard.shown} numbers the classes differently from {shards[0].shown}.",
                        "Give the shards of one data set.",
                    )
            columns |= {heading: [""] * count for heading in cells if heading not in columns}
            for heading, earlier in columns.items():
                earlier += cells.get(heading) or [""] * len(shard)
            shards.append(shard)
            count += len(shard)
            advance(1)
    if not count:
        raise InputError(f"{source} holds no rows.", "Fetch or write it again.")
    # The only `ClassLabel` column is the label, whatever its heading. In it, -1 is no label.
    numbered, files = class_names.keys() & columns.keys(), files_in(shards)
    for heading in numbered:
        columns[heading] = [NO_LABEL if cell == "-1" else cell for cell in columns[heading]]
    table = Table(
        path="the shards",
        format="Parquet",
        images=np.arange(count),
        columns=columns,
        label=min(numbered) if len(numbered) == 1 and options.task != "number" else None,
        class_names=class_names,
        where=files.path,
    )
    return Rows(
        source=source,
        images=files,
        split=split_column(splits.values())[files.places[:, 0]],
        split_origin="the names of the shards",
        tables=[table],
        unused=unused,
    )


def _index(
    entry: Entry, column: str, reader: _Reader, options: ReadOptions
) -> tuple[ParquetFolder, dict[str, list[str]], dict[str, list[str]]]:
    """A shard, the cells of its small columns, and the names of its numbered classes."""
    folder, index = entry
    types, span = extras.optional("pyarrow").types, unpacked(folder, index, options.cache)

    def is_small(kind: Any) -> bool:
        item = getattr(kind, "value_type", kind)
        if item is not kind and types.is_floating(item):  # An embedding or a box.
            return False
        return types.is_primitive(item) or types.is_string(item) or types.is_large_string(item)

    try:
        with _opened(span) as file:
            schema, top = file.schema_arrow, column.removesuffix(".bytes")
            wanted = [f.name for f in schema if is_small(f.type) or f.name == options.label]
            wanted = [name for name in wanted if name != top]
            has_paths = top != column and schema.field(top).type.get_field_index("path") >= 0
            wanted += [f"{top}.path"] * has_paths
            cells = parquet_cells(file, wanted, folder.path(index), span.size)
            paths = cells.pop(f"{top}.path", None) or [""] * file.metadata.num_rows
            sizes = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
    except InputError:
        raise
    except _errors() as error:
        raise damaged(folder.path(index), error) from None
    names = (path.replace("\\", "/").rpartition("/")[2][:100] for path in paths)
    shard = ParquetFolder(
        (*folder.parts, folder.name(index)),
        folder.path(index),
        packed(f"{row} ({name})" if name else str(row) for row, name in enumerate(names)),
        span,
        column,
        np.cumsum([0, *sizes[:-1]]),
        folder.stamp(index)[1],
        reader,
    )
    return shard, cells, _class_names(schema.metadata or {})


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """The names of each `ClassLabel` column, which the `datasets` library keeps in the schema."""
    found = {}
    with contextlib.suppress(ValueError, LookupError, AttributeError, TypeError, RecursionError):
        for heading, feature in json.loads(metadata[b"huggingface"])["info"]["features"].items():
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if feature.get("_type") == "ClassLabel" and feature.get("names"):
                found[heading] = list(map(str, feature["names"]))
    return found
