"""Images in TFRecord shards, as TF-Slim, build_imagenet_data and TFDS write them."""

import collections
import dataclasses
import functools
import io
import mmap
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from onchip.core import notes
from onchip.core.errors import InputError
from onchip.core.images import ImageClass
from onchip.core.progress import progress
from onchip.core.text import first_few
from onchip.data import decode
from onchip.data.dataset import Dataset, Problem, sort_classes
from onchip.data.examples import UNLABELLED, Examples, Files
from onchip.data.folder import Entry, Folder, SpanFolder, packed
from onchip.data.sources import layout, names, tfrecord
from onchip.data.sources.finder import split_of
from onchip.data.sources.unpack import damaged, plain_head, unpacked

IMAGE_KEYS = (b"image/encoded", b"image", b"image_raw", b"img")
LABEL_KEYS = (b"image/class/label", b"label", b"class", b"target")
SYNSET, TEXT = b"image/class/synset", b"image/class/text"
NAME_KEYS = (b"image/filename", b"file_name")
KEYS = frozenset((*IMAGE_KEYS, *LABEL_KEYS, *NAME_KEYS, SYNSET, TEXT))
NAME = re.compile(r"\.tfrec(ords?)?(\.gz)?$|-\d{5}-of-\d{5}(\.gz)?$", re.IGNORECASE)
NUMBERED = re.compile(r"(.*)[-_](\d{1,6})-of-(\d{1,6})")
NAME_LIST = re.compile(r"^(label\.)?labels\.txt$")
# Larger sets have each record checked only when it is read.
MAX_CHECKED_BYTES = 2_000_000_000
DAMAGED = "the record is damaged"


@dataclasses.dataclass(frozen=True, eq=False)
class Shard(SpanFolder):
    """The spans are whole records; a file is the image in one."""

    def open(self, index: int) -> IO[bytes]:
        with super().open(index) as file:
            record = file.read()
        try:
            found = tfrecord.features(record, 0, len(record) - tfrecord.FOOTER.size, IMAGE_KEYS)
        except ValueError:
            found = {}
        if not (tfrecord.is_intact(record) and (image := _image(found))):
            raise OSError(DAMAGED)
        return io.BytesIO(record[image])


class Record(NamedTuple):
    name: str
    span: tuple[int, int]
    label: ImageClass | None


def is_shard(folder: Folder, index: int) -> bool:
    name = folder.name(index)
    if "tfevents" in name or ".data-" in name:  # TensorBoard's logs and TensorFlow's checkpoints.
        return False
    return bool(NAME.search(name)) or any(
        map(tfrecord.is_header, (folder.head(index), plain_head(folder, index, 12)))
    )


def from_shards(entries: list[Entry], source: str, cache: Path | None) -> Dataset:
    _require_one_set(entries, source)
    check = sum(folder.stamp(index)[0] for folder, index in entries) <= MAX_CHECKED_BYTES
    classes: dict[ImageClass, int] = {}
    problems: list[Problem] = []
    found: dict[str, list[tuple[Shard, np.ndarray]]] = collections.defaultdict(list)
    with progress(f"Indexing {len(entries):,} shards", len(entries)) as advance:
        for folder, index in entries:
            shard, labels = _indexed(folder, index, cache, check, problems)
            numbers = [classes.setdefault(c, len(classes)) if c else UNLABELLED for c in labels]
            split = layout.split_mentioned(folder.name(index)) or split_of(folder) or "train"
            if numbers:
                found[split].append((shard, np.array(numbers, np.int32)))
            advance(1)
    if not found:
        raise InputError(f"{source} holds no record that can be read.", "Fetch or write it again.")
    splits = {split: _joined(shards, problems) for split, shards in found.items()}
    dataset = Dataset(source=source, format="TFRecord", classes=tuple(classes), splits=splits)
    dataset = sort_classes(dataclasses.replace(dataset, problems=tuple(problems)))
    folder = entries[0][0]
    if (lists := folder.matching(NAME_LIST)) and all(c.id.isdigit() for c in dataset.classes):
        return names.named(dataset, names.read_names(folder, lists[0]))
    return dataset


def _require_one_set(entries: list[Entry], source: str) -> None:
    infos = {folder.shown for folder, _ in entries if b"dataset_info.json" in folder.names}
    if len(infos) > 1:
        raise InputError(
            f"{source} holds several data sets: {first_few(sorted(infos))}.", "Give one."
        )
    present = collections.Counter(
        (found[1], int(found[3]))
        for folder, index in entries
        if len(folder) > 1 and (found := NUMBERED.match(folder.name(index)))
    )
    for (name, total), count in present.items():
        if count < total:
            notes.warn(f"Only {count:,} of the {total:,} shards of {name} are in {source}.")


def _indexed(
    folder: Folder, index: int, cache: Path | None, check: bool, problems: list[Problem]
) -> tuple[Shard, list[ImageClass | None]]:
    path = folder.path(index)
    # A record's length can begin like a gzip file.
    span = (tfrecord.is_header(folder.head(index)) and folder.span(index)) or unpacked(
        folder, index, cache
    )
    records: list[Record] = []
    try:
        if span.size:
            with (
                io.FileIO(span.container) as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
            ):
                if not check and hasattr(mmap, "MADV_RANDOM"):
                    data.madvise(mmap.MADV_RANDOM)
                records += _records(data, span.start, span.start + span.size, path, check, problems)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise damaged(path, error) from None
    shard = Shard(
        (*folder.parts, folder.name(index)),
        path,
        packed(record.name for record in records),
        span.container,
        folder.stamp(index)[1],
        np.array([record.span for record in records], np.int64),
    )
    return shard, [record.label for record in records]


def _records(
    data: mmap.mmap, start: int, end: int, path: str, check: bool, problems: list[Problem]
) -> Iterator[Record]:
    for number, (first, last) in enumerate(tfrecord.records(data, start, end)):
        stop = last + tfrecord.FOOTER.size
        try:
            found = tfrecord.features(data, first, last, KEYS)
        except ValueError:
            found = {}
        image = _image(found)
        if (check or not image or not number) and not tfrecord.is_intact(data[first:stop]):
            problems.append(Problem(str(Path(path, str(number))), "unreadable", DAMAGED))
            continue
        if not image or (not number and _is_raw(data[image])):
            raise _no_images(data, first, last, f"Record {number:,} of {path}")
        name = _text(data, _any(found, NAME_KEYS)).replace("\\", "/").rpartition("/")[2]
        label = _any(found, LABEL_KEYS)
        synset, text = _text(data, found.get(SYNSET)), _text(data, found.get(TEXT, label))
        yield Record(
            f"{number} ({name})" if name else str(number),
            (first, stop - first),
            _class(label if isinstance(label, int) else None, synset, text),
        )


def _any(found: dict[bytes, tfrecord.Value], keys: tuple[bytes, ...]) -> tfrecord.Value | None:
    for key in keys:
        if key in found:
            return found[key]
    return None


def _image(found: dict[bytes, tfrecord.Value]) -> slice | None:
    image = _any(found, IMAGE_KEYS)
    return image if isinstance(image, slice) else None


def _is_raw(content: bytes) -> bool:
    return bool(content) and not decode.SIGNATURE.match(content)


def _text(data: mmap.mmap, value: tfrecord.Value | None) -> str:
    return (
        data[value][:200].decode(errors="replace").strip("\0") if isinstance(value, slice) else ""
    )


@functools.lru_cache(2**15)
def _class(label: int | None, synset: str, text: str) -> ImageClass | None:
    """A class goes by its name where it has one, since writers count from 0 or from 1."""
    if synset:
        return names.titled(synset, text or synset)
    if text:
        return ImageClass.of(text)
    return ImageClass.of(str(label)) if label is not None and label >= 0 else None


def _no_images(data: mmap.mmap, first: int, last: int, where: str) -> InputError:
    try:
        keys = [key.decode(errors="replace") for key in tfrecord.features(data, first, last)]
    except ValueError:
        keys = []
    return InputError(
        f"{where} holds no image file. Its features are: {first_few(sorted(keys), 8) or 'none'}.",
        "Each record needs a JPEG or PNG as `image/encoded` or `image`; raw pixels are not read.",
    )


def _joined(shards: list[tuple[Shard, np.ndarray]], problems: list[Problem]) -> Examples:
    places = [
        np.stack([np.full(len(s), n), np.arange(len(s))], 1) for n, (s, _) in enumerate(shards)
    ]
    labels = np.concatenate([labels for _, labels in shards])
    files = Files([shard for shard, _ in shards], np.concatenate(places).astype(np.int32), labels)
    if (labels == UNLABELLED).all():
        return files
    for row in np.flatnonzero(labels == UNLABELLED).tolist():
        problems.append(Problem(files.path(row), "unlabelled", "the record has no label"))
    return files.take(np.flatnonzero(labels != UNLABELLED))
