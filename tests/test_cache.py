"""The cache's size limit, `onchip cache`, and damaged cache files."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from data.making import SMALL, encoded, scene
from typer.testing import CliRunner

import onchip
from onchip.cli import app
from onchip.core import cache
from onchip.data import scan
from onchip.data.examples import Arrays
from onchip.data.scan import OtherSizes
from onchip.data.skipped import Skipped
from onchip.data.sources import open_data
from onchip.data.store import build_store
from onchip.runtime import decode, threads
from onchip.runtime.preprocess import Preprocess

MB = 10**6


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("ONCHIP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def old_entry(root, kind, number):
    """An entry of 1 MB that no process uses. A higher number was used later."""
    path = root / kind / f"{number:016x}"
    path.mkdir(parents=True)
    (path / "content").write_bytes(bytes(MB))
    os.utime(path, (number, number))
    return path


def test_the_least_recently_used_entries_are_removed_first(root, monkeypatch):
    kinds = ["working", "pixels-v1", "compiled", "features-v1", "copies-v1"]
    paths = [old_entry(root, kind, number) for number, kind in enumerate(kinds)]
    cache.use(paths[1])
    monkeypatch.setenv("ONCHIP_CACHE_LIMIT", "5MB")
    cache.trim(root, adding=MB)
    assert [path.exists() for path in paths] == [True, True, False, True, True]
    cache.trim(root, adding=9 * MB)
    assert [path.exists() for path in paths] == [True, True, False, False, False]


@pytest.mark.slow
def test_an_entry_is_protected_until_its_process_is_killed(root):
    path = old_entry(root, "pixels-v2", 1)
    code = (
        "import pathlib, sys; from onchip.core import cache; "
        "print(cache.use(pathlib.Path(sys.argv[1])), flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, path], **pipes) as process:
        process.stdout.readline()
        result = onchip.cache(clear=True)
        assert (result["removed_bytes"], result["kinds"][0]["in_use_bytes"]) == (0, MB)
        process.kill()
    assert onchip.cache(clear=True)["removed_bytes"] == MB
    assert not path.exists()


def test_clearing_leaves_the_users_own_files(root):
    old_entry(root, "pixels-v2", 1)
    own = [root / name / "a.png" for name in ("datasets/mine", "features/cats", "photos")]
    for path in own:
        path.parent.mkdir(parents=True)
        path.touch()
    result = CliRunner().invoke(app, ["cache", "--clear"])
    assert "Removed 1.0 MB" in result.output and "holds 0.0 MB" in result.output
    assert all(path.exists() for path in own)


@pytest.mark.parametrize("text", ["20", "-1GB", "1,5GB", "lots"])
def test_a_limit_that_is_no_size_is_refused(root, monkeypatch, text):
    monkeypatch.setenv("ONCHIP_CACHE_LIMIT", text)
    with pytest.raises(onchip.InputError, match="ONCHIP_CACHE_LIMIT"):
        onchip.cache()


def test_a_checked_file_detects_any_changed_or_missing_byte(tmp_path):
    cache.write_checked(path := tmp_path / "file", b"content")
    whole = path.read_bytes()
    assert cache.read_checked(path) == b"content"
    for position in range(len(whole)):
        for damaged in (whole[:position], whole[:position] + b"?" + whole[position + 1 :]):
            path.write_bytes(damaged)
            assert cache.read_checked(path) is None or damaged == whole


def cached_store(top, root):
    for number in range(6):
        if not (path := top / "ab"[number % 2] / f"{number}.png").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encoded(scene(number)))
    files = open_data(top).splits["train"]
    skipped = Skipped(6, strict=True, training=True)
    return build_store(files, np.arange(6), SMALL, cache=root, skipped=skipped).store


def overwrite(path, position):
    content = bytearray(path.read_bytes())
    content[position % len(content)] ^= 0xFF
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["pixels", "index"])
def test_overwritten_bytes_never_reach_training(tmp_path, root, name):
    rows = np.arange(6)
    first = cached_store(tmp_path / "data", root)
    expected, ids = first.read(rows), first.ids()
    (path,) = root.rglob(name)
    for position in np.random.default_rng(0).integers(0, 2**30, 12):
        overwrite(path, position)
        store = cached_store(tmp_path / "data", root)
        np.testing.assert_equal((*store.read(rows), store.ids()), (*expected, ids))


def test_damage_is_an_error_when_the_original_is_gone(tmp_path, root):
    store = cached_store(tmp_path / "data", root)
    overwrite(next(root.rglob("pixels")), 0)
    Path(store.path(0)).unlink()
    with pytest.raises(onchip.InputError, match=r"0\.png is damaged"):
        store.read(np.arange(6))


@pytest.mark.parametrize("quick_s", [0, 1e9])
def test_a_scan_gives_every_row_in_order_with_and_without_threads(monkeypatch, quick_s):
    for name, value in {"MANY_ROWS": 1, "QUICK_S": quick_s, "WARM_UP_S": 0}.items():
        monkeypatch.setattr(threads, name, value)
    pixels = np.random.default_rng(0).integers(0, 255, (70, 4, 4, 3), np.uint8)
    arrays, rows = Arrays("train", pixels, np.zeros(70, np.int32)), np.arange(70)[::-1]
    found = scan.scan(arrays, rows, Preprocess(height=4, width=4, channels=3))
    np.testing.assert_array_equal([one.pixels for one in found], pixels[rows])


@pytest.mark.parametrize(("side", "decodings"), [(24, 6), (400, 18)])
def test_one_decoding_serves_two_sizes_where_the_pixels_are_the_same(
    tmp_path, root, monkeypatch, side, decodings
):
    """Thumbnails and small inputs come from half of these JPEGs' size, and 400 pixels from all."""
    for number in range(6):
        (folder := tmp_path / "data" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        scene(number).resize((1600, 1600)).save(folder / f"{number}.jpg")
    files, rows = open_data(tmp_path / "data").splits["train"], np.arange(6)
    first, second = (Preprocess(height=n, width=n, channels=3) for n in (side, 16))
    expected = [decode.pixels_of(files.read(row), second) for row in rows]
    calls, real = [], decode.picture_of
    monkeypatch.setattr(decode, "picture_of", lambda *given: calls.append(1) or real(*given))
    monkeypatch.setattr("onchip.data.scan.SLOW_FILE_BYTES", 0)
    options = {"cache": root, "skipped": Skipped(6, strict=True, training=True)}
    build_store(
        files, rows, first, thumbnails=True, others=OtherSizes((second,), of_all=False), **options
    )
    store = build_store(files, rows, second, **options).store
    np.testing.assert_array_equal(store.read(rows).pixels, expected)
    assert len(calls) == decodings
