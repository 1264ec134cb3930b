"""The built-in names. Downloads come from a server of the test's own."""

import dataclasses
import functools
import hashlib
import http.server
import threading

import numpy as np
import pytest
from data.making import folder, idx, tarred

from onchip import InputError
from onchip.data.sources import builtin, open_data

DIGITS = np.random.default_rng(0).integers(0, 256, (4, 28, 28), np.uint8)
LABELS = np.array([0, 1, 0, 1])
FILES = {
    f"{split}-{kind}-ubyte.gz": idx(values, True)
    for split in ("train", "t10k")
    for kind, values in (("images-idx3", DIGITS), ("labels-idx1", LABELS))
}


def sums(files, algorithm="sha256"):
    return {name: hashlib.new(algorithm, content).hexdigest() for name, content in files.items()}


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The folders behind the two addresses that every built-in name has in this test."""

    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    root = tmp_path / "served"
    server = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=root))
    addresses = tuple(f"http://127.0.0.1:{server.server_port}/{n}/" for n in ("first", "second"))
    known = {
        n: dataclasses.replace(k, addresses=addresses, debian=()) for n, k in builtin.KNOWN.items()
    }
    arrays = open_data((DIGITS, LABELS))
    content = builtin.content_sum(arrays.splits["train"], arrays.classes)
    known["mnist"] = dataclasses.replace(known["mnist"], files=sums(FILES), contents=(content,))
    monkeypatch.setattr(builtin, "KNOWN", known)
    home = folder(tmp_path / "home/work", {"empty": ""})
    monkeypatch.chdir(home)
    for name in ("HOME", "USERPROFILE", "KERAS_HOME", "ONCHIP_CACHE"):
        monkeypatch.setenv(name, str(home / name))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield root
    server.shutdown()
    server.server_close()


def test_sample_is_fashion_mnist():
    dataset = open_data("sample")
    assert [np.bincount(s.labels).tolist() for s in dataset.splits.values()] == [
        [800] * 10,
        [200] * 10,
    ]
    assert (dataset.builtin, dataset.classes[9].name) == ("sample", "Ankle boot")


def test_a_download_is_checked_and_kept(served, said):
    folder(served / "first", dict.fromkeys(FILES, "<html>Please log in"))
    folder(served / "second", FILES)
    assert np.array_equal(open_data("mnist").splits["test"].pixels[..., 0], DIGITS)
    assert said().count("Downloading") == 8
    assert open_data("mnist").builtin == "mnist"
    assert not said()


def test_a_damaged_download_is_fetched_again(served, tmp_path, said):
    folder(served / "first", FILES)
    folder(tmp_path / "datasets/mnist", FILES | {"t10k-labels-idx1-ubyte.gz": idx(1 - LABELS)})
    assert np.array_equal(open_data("mnist", cache=tmp_path).splits["test"].labels, LABELS)
    assert said().count("Downloading") == 1


def test_without_a_server_the_error_says_what_to_put_where(served, tmp_path):
    with pytest.raises(InputError, match="the server answered 404") as caught:
        open_data("mnist", cache=tmp_path)
    assert str(tmp_path / "datasets" / "mnist") in caught.value.fix
    assert all(name in caught.value.fix for name in FILES)


def test_copies_of_other_tools_are_used_if_intact(served, tmp_path, said):
    work = tmp_path / "home/work"
    keras = folder(work / "KERAS_HOME/datasets", {"mnist.npz": ""}) / "mnist.npz"
    folder(work / "data/MNIST/raw", FILES)
    assert len(open_data("mnist").splits["train"]) == 4
    assert f"Skipping {keras}" in said()
    np.savez(keras, x_train=DIGITS, y_train=LABELS, x_test=DIGITS, y_test=LABELS)
    assert open_data("mnist").source == "mnist"
    assert said() == f"Using the copy of mnist in {keras}\n"


def test_cifar10_by_name(served, tmp_path, said):
    batches = dict.fromkeys(("data_batch_1.bin", "test_batch.bin"), bytes(3073) + b"\1" * 3073)
    files = {"cifar-10-python.tar.gz": tarred(batches, "gz")}
    builtin.KNOWN["cifar10"] = dataclasses.replace(
        builtin.KNOWN["cifar10"], files=sums(files), unpacked=sums(batches, "md5")
    )
    folder(served / "first", files)
    assert open_data("cifar10").image_shape == (32, 32, 3)
    assert "Downloading" in said()
    folder(tmp_path / "home/work/data/cifar-10-batches-py", batches)
    assert open_data("cifar10", cache=tmp_path / "other").builtin == "cifar10"
    assert "Using the copy" in said()


def test_the_checksums_are_those_of_real_mnist(real_data):
    files = {path.name: path.read_bytes() for path in (real_data / "mnist").iterdir()}
    assert sums(files) == builtin.KNOWN["mnist"].files
