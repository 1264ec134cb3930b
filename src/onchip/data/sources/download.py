"""Fetch the files of a built-in data set, and accept them only by their checksums."""

import contextlib
import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from onchip.core import notes
from onchip.core.errors import InputError
from onchip.core.progress import progress

TIMEOUT_S = 15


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
        bar = _Bar(lambda total: stack.enter_context(progress(path.name, total)))
        downloader = pooch.HTTPDownloader(progressbar=bar, chunk_size=2**16, timeout=TIMEOUT_S)
        pooch.retrieve(url, f"sha256:{sha256}", path.name, path.parent, downloader=downloader)


class _Bar:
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
