"""What the VM is to train: the arguments of `train`, and the files that they name.

The VM holds those files in a copy of this computer's folder tree, so relative paths stay true.
"""

import dataclasses
import hashlib
import os
import posixpath
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from onchip.cloud.vm import parcel
from onchip.core.errors import InputError
from onchip.core.notes import warn
from onchip.data.examples import Files
from onchip.data.sources import builtin, open_data, tree
from onchip.recipes import load
from onchip.runs.folder import RunFolder
from onchip.storage.bucket import is_address

MAX_BYTES = 40 * 10**9
"""A worker's disk has 100 GB, and holds the files twice while it unpacks them."""
BUCKETS = {"gs://": "gs", "s3://": "s3"}
PATH_OPTIONS = ("data", "val", "recipe", "classes", "model", "model_classes", "model_config")
OR_WORDS = ("model", "model_classes")
"""These may also be an architecture, a pretrained name or a list of names."""
KERAS_FILES = (".keras", ".h5", ".hdf5")


@dataclasses.dataclass(frozen=True)
class RemoteJob:
    arguments: tuple[str, ...]
    folder: str
    """Where the working directory lies in the copied tree."""
    paths: dict[str, Path]
    """By option, what has to be sent."""
    extras: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Inputs:
    files: dict[str, Path]
    bytes: int
    version: str


def order(options: Mapping[str, Any]) -> RemoteJob:
    """`options` are the arguments of `train` that were given, `data` among them."""
    folder, values, paths = _copied(Path.cwd()), dict(options), {}
    for name, value in options.items():
        if path := _local(name, value):
            paths[name] = path
            if os.fspath(value) != path.as_posix() or path.is_absolute():
                relative = posixpath.relpath(f"/{_copied(path)}", f"/{folder}")
                values[name] = relative if "/" in relative else f"./{relative}"
    texts = [str(value) for value in options.values()]
    extras = {extra for start, extra in BUCKETS.items() if any(t.startswith(start) for t in texts)}
    if str(options.get("model")).endswith(KERAS_FILES):
        extras.add("keras")
    pretrained = "recipe" in paths and load.load(os.fspath(paths["recipe"])).model.pretrained
    if path := _local("model", pretrained):
        paths["pretrained"] = path
    data = values.pop("data")
    flags = [_flag(name, value) for name, value in sorted(values.items())]
    return RemoteJob((*flags, "--", os.fspath(data)), folder, paths, ("tpu", *sorted(extras)))


def _local(name: str, value: Any) -> Path | None:
    """The file or folder on this computer that an option names, if it names one."""
    if name not in PATH_OPTIONS or not isinstance(value, str | os.PathLike) or is_address(value):
        return None
    known = builtin.KNOWN if name in ("data", "val") else load.names()
    if name in ("data", "val", "recipe", "model_config") and value in known:
        return None
    path = Path(value).expanduser()
    return path if name not in OR_WORDS or os.path.exists(path) else None  # noqa: PTH110


def _flag(name: str, value: Any) -> str:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    return f"--{flag}={value}"


def _copied(path: Path) -> str:
    first, *rest = Path(os.path.abspath(path)).parts  # noqa: PTH100 (links must keep their names)
    return "/".join(filter(None, ["".join(filter(str.isalnum, first)), *rest]))


def inputs(order: RemoteJob) -> Inputs:
    """Reads the data's index too: a mistake in it should not cost a TPU's start."""
    files, sizes = {}, {}
    for option, top in order.paths.items():
        for path in _files(option, top):
            if os.access(path, os.R_OK):
                found = path.stat()
                files[name := _copied(path)] = path
                sizes[name] = found.st_size, found.st_mtime_ns
            elif path == top or "--strict" in order.arguments:
                raise InputError(f"{path} does not exist or cannot be read.", "Check the path.")
            else:
                warn(f"{path} cannot be read, and is left out.")
    if (total := sum(size for size, _ in sizes.values())) > MAX_BYTES:
        raise InputError(
            f"The data take {total / 1e9:,.0f} GB, and at most {MAX_BYTES / 1e9:.0f} GB are sent.",
            "Copy them to a bucket with `gcloud storage cp -r`, and give its gs:// address.",
        )
    return Inputs(files, total, hashlib.sha256(ascii(sorted(sizes.items())).encode()).hexdigest())


def _files(option: str, top: Path) -> Iterator[Path]:
    if option in ("data", "val"):
        splits = open_data(top).splits.values()
        if top.is_dir():
            for folder, _, name in tree.entries(tree.walk(top)):
                yield top.joinpath(*folder.parts, name)
            return
        yield top
        for examples in (split for split in splits if isinstance(split, Files)):
            # A table names images that lie beside it, loose or in an archive.
            listed = {Path(examples.path(row)) for row in range(len(examples))}
            around = {
                parent
                for near in {path.parent for path in listed}
                for parent in (near, *near.parents)
            }
            yield from filter(os.path.isfile, sorted(listed | around))
    elif top.is_dir():
        yield from (path for name, path in parcel.run_files(top) if not parcel.step_of(name))
    elif option in ("model", "pretrained") and RunFolder(top.parent).holds_run():
        yield top
        yield from _files(option, top.parent)
    else:
        yield top
