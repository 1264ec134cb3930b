"""Whatever a file holds, a reader gives either data or an `InputError`.

The number of examples is that of the active Hypothesis profile.
"""

import contextlib
import csv
import gzip
import io
import json
import pickle
import tempfile
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from data.making import encoded, example, folder, found, idx, saved, scene, shard, tarred, zipped
from hypothesis import given
from hypothesis import strategies as st

from onchip import InputError
from onchip.data.examples import Files
from onchip.data.sources import open_data
from onchip.runtime import decode
from onchip.runtime.labels import has_label

pytestmark = pytest.mark.slow

PNG = encoded(scene(0, (2, 2)))
NAMES = ["1.png", "002.png", "b c.png", "sub/1.png"]
WORDS = [*NAMES, "1", "2", "0", "file", "label", "split", "train", "val", "cat", "NA", "n01440764"]
SIGNS = [*",;\t|\n\r\"' /\\.:#[]{}", "\r\n", "\ufeff", "..", "²", "\x85"]
TEXT = st.lists(st.sampled_from(WORDS) | st.sampled_from(SIGNS) | st.text(max_size=2)).map("".join)
CELLS = st.lists(st.lists(st.sampled_from([*WORDS, "", '"']), max_size=4), max_size=8)
GRID = st.builds(
    lambda rows, sign: "\n".join(map(sign.join, rows)), CELLS, st.sampled_from(",;\t ")
)


@st.composite
def damaged(draw, *originals):
    """One of `originals`, with a few stretches replaced, often near the start."""
    content = bytearray(draw(st.sampled_from(originals)))
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, 20) | st.integers(0, len(content)))
        new = draw(st.binary(max_size=4) | st.sampled_from([b"\xff" * 4, bytes(4)]))
        content[start : start + draw(st.sampled_from([len(new), 0, 1, len(content)]))] = new
    return bytes(content)


def is_sound_or_refused(data, **options):
    try:
        dataset = open_data(data, **options)
    except InputError as error:
        return bool(error.cause and error.fix)
    for examples in dataset.splits.values():
        assert len(set(has_label(examples.labels).tolist())) == 1
        assert dataset.task != "single" or examples.labels.max() < len(dataset.classes)
        if isinstance(examples, Files):
            for row in range(len(examples)):
                with contextlib.suppress(decode.Unreadable):
                    examples.read(row)
        else:
            assert examples.pixels.dtype == np.uint8 and len(examples.pixels) == len(examples)
    return len({c.id for c in dataset.classes}) == len(dataset.classes) and bool(dataset.splits)


def files_are_sound_or_refused(files):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as top:  # The cache holds a lock.
        return is_sound_or_refused(folder(Path(top, "data"), files), cache=Path(top, "cache"))


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return folder(tmp_path_factory.mktemp("fuzz"), dict.fromkeys(NAMES, PNG))


PIXELS = np.arange(32).reshape(2, 4, 4)
FLOATS = b"\0\0\x0d" + idx(PIXELS)[3:16] + PIXELS.astype(">f4").tobytes()


@given(
    damaged(idx(PIXELS), FLOATS, gzip.compress(idx(PIXELS), mtime=0)),
    st.just(idx([0, 1])) | damaged(idx([0, 1])),
)
def test_idx(pixels, labels):
    assert files_are_sound_or_refused({"train-idx3-ubyte": pixels, "train-idx1-ubyte": labels})


RECORDS = [
    example({"image/encoded": PNG, "image/class/label": 1, "image/class/text": "a", "box": 0.5}),
    example({"label": 300, "file_name": "a/b.png", "image": PNG}),
    example({"image/class/synset": "n01440764", "label": -1, "image": PNG}),
]


@given(st.data())
def test_tfrecord_framing(data):
    content = data.draw(damaged(shard(RECORDS), gzip.compress(shard(RECORDS), mtime=0)))
    assert files_are_sound_or_refused({"a.tfrecord": content})


@given(st.lists(damaged(*RECORDS) | st.binary(max_size=20), max_size=3))
def test_tfrecord_messages_under_valid_checksums(records):
    assert files_are_sound_or_refused({"a.tfrecord": shard(records)})


@given(
    (TEXT | GRID).map(str.encode)
    | damaged(b"file,label\n002,cat\nb c,NA\n", "2\ta".encode("utf-16")),
    st.booleans(),
)
def test_label_tables(images, content, as_data):
    table = saved(images / "labels.csv", content)
    assert is_sound_or_refused(table if as_data else images)


LABEL = st.text(st.characters(categories=("L", "N", "P")), min_size=1, max_size=5)


@given(
    st.tuples(LABEL, LABEL),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_label_comes_back_as_written(images, labels, separator, encoding):
    expected = dict(
        zip(NAMES[1:3], (unicodedata.normalize("NFC", text) for text in labels), strict=True)
    )
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(
        [("file", "label"), *expected.items()]
    )
    table = saved(images / "labels.csv", text.getvalue().encode(encoding))
    assert found(open_data(table)) == {"train": expected}


@given(TEXT | GRID, st.sampled_from(["names.txt", "names.csv", "names.json"]))
def test_class_names(text, name):
    with tempfile.TemporaryDirectory() as top:
        path = saved(Path(top, name), text)
        assert is_sound_or_refused((PIXELS.astype(np.uint8), [0, 1]), classes=path)


MEMBERS = {"a/1.png": PNG, "b/é.png": PNG}


@given(damaged(zipped(MEMBERS), tarred(MEMBERS)[:4096], tarred(MEMBERS, "gz")))
def test_archives(content):
    assert files_are_sound_or_refused({"data.zip": content})


BATCH = {"labels": [1], "data": np.zeros((1, 3072), np.uint8)}


@given(damaged(*(pickle.dumps(BATCH, protocol) for protocol in (2, 4, 5))))
def test_cifar_batches(content):
    assert files_are_sound_or_refused({"data_batch_1": content})


def test_a_cifar_batch_cannot_claim_gigabytes(tmp_path):
    sound = pickle.dumps(BATCH, 2)
    (tmp_path / "data_batch_1").write_bytes(sound[:3] + b"r\x00\x00\x00\x08" + sound[3:])
    with pytest.raises(InputError, match="damaged"):
        open_data(tmp_path)


KEYS = st.sampled_from([*WORDS, "data", "annotations", "result", "images", "categories", "items"])
JSON = st.recursive(
    st.none() | st.integers(-1, 2) | st.floats() | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=12,
)


@given(JSON, st.sampled_from([None, "multi", "number"]), st.booleans())
def test_json_tables(value, task, as_data):
    with tempfile.TemporaryDirectory() as top:
        files = dict.fromkeys(NAMES, PNG) | {"labels.json": json.dumps(value)}
        assert is_sound_or_refused(folder(Path(top), files) / ("labels.json" * as_data), task=task)


PARTS = ["ash", "elm", "train", "test", "part_1", "part_2", "images", "masks", "x_val", "0", "1"]
PATHS = st.builds(
    lambda parts, name: "/".join([*parts, name]),
    st.lists(st.sampled_from(PARTS), max_size=3),
    st.sampled_from(["1.png", "2.png", "ash_1.png", "elm_2.png", "1_mask.png"]),
)


@given(
    st.lists(PATHS, min_size=1, max_size=10),
    st.dictionaries(st.sampled_from(["a.csv", "train.txt", "test.csv", "1.cls"]), GRID, max_size=2),
    st.sampled_from([None, None, "folder:2", "filename", "label"]),
)
def test_layouts(paths, tables, label):
    with tempfile.TemporaryDirectory() as top:
        assert is_sound_or_refused(
            folder(Path(top), dict.fromkeys(paths, PNG) | tables), label=label
        )


PIXEL_ROWS = "".join(f"{n}," + ",".join(["0", "200"] * 32) + "\n" for n in range(3))


@given(damaged(PIXEL_ROWS.encode(), ("label" + ",p1" * 64 + "\n" + PIXEL_ROWS).encode()))
def test_pixel_tables(content):
    assert files_are_sound_or_refused({"train.csv": content})
