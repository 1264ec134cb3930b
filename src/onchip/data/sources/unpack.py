"""Decompress a file into the cache, once, so that it can be read at any position.

The result is always one file under a name of ours: no name in an archive becomes a path.
"""

import bz2
import gzip
import lzma
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from onchip.core.cache import trim, use
from onchip.core.errors import InputError
from onchip.core.files import cache_dir, replacing
from onchip.core.progress import progress
from onchip.core.text import format_bytes
from onchip.data.cache import SPARE_BYTES, locked
from onchip.data.examples import text_id
from onchip.data.folder import READ_ERRORS, Folder, Span

FORMAT = 1
MAX_RATIO, ALWAYS_ALLOWED_BYTES = 200, 256_000_000
CHUNK_BYTES = 2**22
CODECS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
}


class CannotKeep(InputError):
    """The file may be sound, but the cache cannot take it."""


def damaged(path: str, why: object) -> InputError:
    return InputError(f"{path} is cut short or damaged ({why}).", "Fetch or copy it again.")


def limit_expansion(path: str, packed: int, expanded: int) -> None:
    if expanded > max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * packed):
        raise InputError(
            f"{path} expands to more than {MAX_RATIO} times its size, which is the limit for "
            f"anything over {format_bytes(ALWAYS_ALLOWED_BYTES)}.",
            "If you trust it, unpack it yourself and give the folder.",
        )


def codec(folder: Folder, index: int) -> Callable[[IO[bytes]], Any] | None:
    head = folder.head(index)
    return next((opener for magic, opener in CODECS.items() if re.match(magic, head)), None)


def plain_head(folder: Folder, index: int, size: int) -> bytes:
    """The start of a file once decompressed; nothing if it cannot be read."""
    if not (opener := codec(folder, index)):
        return folder.head(index, size)
    try:
        with folder.open(index) as raw, opener(raw) as file:
            return file.read(size)
    except READ_ERRORS:
        return b""


def unpacked(folder: Folder, index: int, cache: Path | None) -> Span:
    """The file's bytes where they lie, or in the cache if they are compressed there."""
    if not codec(folder, index) and (span := folder.span(index)):
        return span
    path, root = folder.path(index), (cache or cache_dir()).absolute()
    home = root / f"unpacked-v{FORMAT}" / f"{text_id(os.path.realpath(path)):016x}"
    version = f"{text_id(repr(folder.stamp(index))):016x}"
    use(home)
    try:
        if not (kept := _kept(home, version)):
            home.mkdir(parents=True, exist_ok=True)
            with locked(home / "lock"):
                kept = _kept(home, version) or _keep(folder, index, home, version)
            trim(root)
        return Span(str(kept), 0, kept.stat().st_size)
    except OSError as error:
        raise CannotKeep(
            f"{path} cannot be unpacked into {root}: {error.strerror or error}.",
            "Choose another folder with --cache DIR.",
        ) from None


def _kept(home: Path, version: str) -> Path | None:
    """A copy's name ends in its size, which shows up one that was cut short since."""
    return next((p for p in home.glob(f"{version}-*") if p.name == _name(p, version)), None)


def _name(path: Path, version: str) -> str:
    return f"{version}-{path.stat().st_size}"


def _keep(folder: Folder, index: int, home: Path, version: str) -> Path:
    for old in home.iterdir():
        if old.name != "lock":
            old.unlink()
    with replacing(home / "new") as scratch, scratch.open("wb") as out:
        _copy(folder, index, out, shutil.disk_usage(home).free)
    return (home / "new").replace(home / _name(home / "new", version))


def _copy(folder: Folder, index: int, out: IO[bytes], free: int) -> None:
    path, size, opener = folder.path(index), folder.stamp(index)[0], codec(folder, index)
    with (
        folder.open(index) as raw,
        opener(raw) if opener else raw as file,
        progress(f"Unpacking {folder.name(index)}", size) as advance,
    ):
        taken = 0
        while True:
            needed = max(size, out.tell() + CHUNK_BYTES)
            if needed + min(needed, SPARE_BYTES) > free:
                raise OSError(
                    f"over {format_bytes(needed)} are needed and {format_bytes(free)} are free"
                )
            try:
                chunk = file.read(CHUNK_BYTES)
            except READ_ERRORS as error:
                raise damaged(path, error) from None
            if not chunk:
                return
            advance(raw.tell() - taken)
            taken = raw.tell()
            limit_expansion(path, taken, out.tell() + len(chunk))
            out.write(chunk)
