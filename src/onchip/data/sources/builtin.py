"""The built-in data sets: finds a local copy or downloads one, and verifies its checksums."""

import contextlib
import dataclasses
import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import xxhash

from onchip.core.cache import trim, use
from onchip.core.files import cache_dir
from onchip.core.progress import progress
from onchip.data.dataset import Dataset
from onchip.data.examples import Arrays
from onchip.runtime import notes
from onchip.runtime.classes import ImageClass
from onchip.runtime.errors import InputError

TIMEOUT_S = 15
SAMPLE = Path(__file__).parents[1] / "sample"
FASHION = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BuiltinData:
    addresses: tuple[str, ...] = ()
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    """The SHA-256 of each file to fetch."""
    unpacked: dict[str, str] = dataclasses.field(default_factory=dict)
    """The published MD5 of each file in the archive."""
    keras: tuple[str, ...] = ()
    torchvision: tuple[str, ...] = ()
    debian: tuple[str, ...] = ()
    contents: tuple[str, ...] = ()
    """`content_sum` of each split, which is the same in every file format."""
    names: tuple[str, ...] = ()


KNOWN = {
    "sample": BuiltinData(contents=("92423d94c665790c", "3779c1f226010dd6"), names=FASHION),
    "mnist": BuiltinData(
        addresses=(
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
        ),
        files={
            "train-labels-idx1-ubyte.gz": (
                "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"
            ),
            "train-images-idx3-ubyte.gz": (
                "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"
            ),
            "t10k-labels-idx1-ubyte.gz": (
                "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"
            ),
            "t10k-images-idx3-ubyte.gz": (
                "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"
            ),
        },
        keras=("mnist.npz",),
        torchvision=("MNIST/raw",),
        contents=("c864e9638efaebc6", "d003627be6bf7b49"),
    ),
    "fashion-mnist": BuiltinData(
        addresses=(
            "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        ),
        files={
            "train-labels-idx1-ubyte.gz": (
                "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845"
            ),
            "train-images-idx3-ubyte.gz": (
                "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84"
            ),
            "t10k-labels-idx1-ubyte.gz": (
                "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5"
            ),
            "t10k-images-idx3-ubyte.gz": (
                "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073"
            ),
        },
        keras=("fashion-mnist",),
        torchvision=("FashionMNIST/raw",),
        debian=("/usr/share/datasets/fashion-mnist",),
        contents=("7c7771929c415a0c", "dc47373b4e626f57"),
        names=FASHION,
    ),
    "cifar10": BuiltinData(
        addresses=(
            "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
            "https://www.cs.toronto.edu/~kriz/",
        ),
        files={
            "cifar-10-python.tar.gz": (
                "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce"
            ),
        },
        unpacked={
            "data_batch_1": "c99cafc152244af753f735de768cd75f",
            "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
            "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
            "data_batch_4": "634d18415352ddfa80567beed471001a",
            "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
            "test_batch": "40351d587109b95175f43aff81a1287e",
            "batches.meta": "5ff9c542aee3614f3951f8cda6e48888",
        },
        keras=("cifar-10-batches-py-target/cifar-10-batches-py", "cifar-10-batches-py"),
        torchvision=("cifar-10-batches-py", "cifar-10-python.tar.gz"),
    ),
}


def content_sum(arrays: Arrays, classes: tuple[ImageClass, ...]) -> str:
    digest = xxhash.xxh3_64(arrays.pixels.data)
    digest.update(repr((arrays.pixels.shape, [c.id for c in classes])).encode())
    digest.update(np.asarray(arrays.labels, "<i4").tobytes())
    return digest.hexdigest()


def identify(dataset: Dataset) -> Dataset:
    """`dataset` with the name and class names of the known set whose splits it holds, if any."""
    if dataset.task != "single":
        return dataset
    sums = set()
    for examples in dataset.splits.values():
        if not isinstance(examples, Arrays) or examples.pixels.shape[1:] != (28, 28, 1):
            return dataset
        sums.add(content_sum(examples, dataset.classes))
    for name, known in KNOWN.items():
        if sums <= set(known.contents):
            classes = tuple(ImageClass.of(str(n), text) for n, text in enumerate(known.names))
            return dataclasses.replace(dataset, builtin=name, classes=classes or dataset.classes)
    return dataset


def open_builtin(name: str, cache: Path | None, open_path: Callable[[Path], Dataset]) -> Dataset:
    if name == "sample":
        return dataclasses.replace(open_path(SAMPLE), source=name)
    known, home = KNOWN[name], (cache or cache_dir()) / "datasets" / name
    use(home)
    # A copy in another file format is accepted if its pixels and labels have the known checksum.
    for place in filter(os.path.exists, (home, *_copies(known))):
        if dataset := _open_if_intact(name, place, open_path):
            if place != home:
                notes.say(f"Using the copy of {name} in {place}")
            return dataclasses.replace(dataset, source=name, builtin=name)
        if place != home:
            notes.note(f"Skipping {place}, which is not an intact copy of {name}.")
    download(name, known.addresses, known.files, home)
    trim(home.parents[1])
    return dataclasses.replace(open_path(home), source=name, builtin=name)


def _open_if_intact(name: str, place: Path, open_path: Callable[[Path], Dataset]) -> Dataset | None:
    known = KNOWN[name]
    if not (known.contents or _has_checksums(known, place)):
        return None
    try:
        dataset = open_path(place)
    except InputError:
        return None
    is_whole = dataset.builtin == name and len(dataset.splits) == 2
    return dataset if is_whole or not known.contents else None


def _has_checksums(known: BuiltinData, place: Path) -> bool:
    if place.is_file():
        return any(is_intact(place, sha256) for sha256 in known.files.values())
    return all(is_intact(place / file, sha256) for file, sha256 in known.files.items()) or all(
        is_intact(place / file, md5, "md5") for file, md5 in known.unpacked.items()
    )


def _copies(known: BuiltinData) -> Iterator[Path]:
    keras = Path(os.environ.get("KERAS_HOME") or "~/.keras").expanduser() / "datasets"
    yield from (keras / place for place in known.keras)
    # torchvision has no fixed place; these are the roots its tutorials use.
    for root in ("data", ".", "../data", "~/data", "~/.pytorch", "~/.torch/datasets"):
        yield from (Path(root).expanduser() / place for place in known.torchvision)
    yield from map(Path, known.debian)


def is_intact(path: Path, checksum: str, algorithm: str = "sha256") -> bool:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, algorithm).hexdigest() == checksum
    except OSError:
        return False


def download(name: str, addresses: Sequence[str], files: Mapping[str, str], home: Path) -> None:
    """Put `files` in `home`, each from the first address that serves it intact."""
    for file, sha256 in files.items():
        reason = "no address is known"
        for address in addresses:
            if is_intact(home / file, sha256):
                break
            notes.say(f"Downloading {address}{file}")
            try:
                _fetch(address + file, sha256, home / file)
            except ValueError:
                reason = "what arrived does not have the right checksum"
            except (OSError, ImportError) as error:
                reason = _reason(error)
        if not is_intact(home / file, sha256):
            listed = "".join(f"\n  {addresses[0]}{file}" for file in files)
            raise InputError(
                f"Cannot download {file} of {name}: {reason}.",
                f"Fetch these files elsewhere and put them in {home}:{listed}\n"
                "Or use `sample`, which needs no network.",
            )


def _reason(error: Exception) -> str:
    if (response := getattr(error, "response", None)) is not None:
        return f"the server answered {response.status_code}"
    # The errors of `requests` carry no number, and a paragraph of text.
    is_network = isinstance(error, OSError) and error.errno is None
    return "the server cannot be reached" if is_network else str(error)


def _fetch(url: str, sha256: str, path: Path) -> None:
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)
    with contextlib.ExitStack() as stack:
        bar = _ProgressBar(lambda total: stack.enter_context(progress(path.name, total)))
        downloader = pooch.HTTPDownloader(progressbar=bar, chunk_size=2**16, timeout=TIMEOUT_S)
        pooch.retrieve(url, f"sha256:{sha256}", path.name, path.parent, downloader=downloader)


class _ProgressBar:
    """The part of tqdm's interface that pooch calls."""

    def __init__(self, start: Callable[[int], Callable[[int], None]]) -> None:
        self.total, self._start = 0, start
        self._advance: Callable[[int], None] | None = None

    def update(self, amount: int) -> None:
        self._advance = self._advance or self._start(self.total)
        self._advance(amount)

    def reset(self) -> None:
        self._advance = lambda amount: None

    def close(self) -> None:
        pass
