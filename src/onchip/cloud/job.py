"""What the VM is to train: the arguments of `train`, and the files that they name.

The VM holds those files in a copy of this computer's folder tree, so relative paths stay valid.
"""

import dataclasses
import hashlib
import os
import posixpath
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from onchip.cloud.vm import archive
from onchip.data.dataset import Dataset
from onchip.data.examples import Files
from onchip.data.fixes import apply_fixes
from onchip.data.sources import builtin, open_data, open_unlabelled, tree
from onchip.recipes import load
from onchip.runs.folder import RunFolder
from onchip.runtime.errors import InputError
from onchip.runtime.notes import warn
from onchip.storage.bucket import is_address

MAX_BYTES = 40 * 10**9
"""A worker's disk has 100 GB, and holds the files twice while it unpacks them."""

DATA_OPTIONS = ("data", "val", "unlabelled")
MODEL_OPTIONS = ("model", "teacher")
RECIPE_OPTIONS = ("recipe", "model_config")
PATH_OPTIONS = (*DATA_OPTIONS, *MODEL_OPTIONS, *RECIPE_OPTIONS, "classes", "model_classes", "fixes")


@dataclasses.dataclass(frozen=True)
class Inputs:
    files: dict[str, Path]
    """By their paths in the copied tree."""
    bytes: int
    version: str
    """Changes when a file does."""


@dataclasses.dataclass(frozen=True)
class RemoteJob:
    options: Mapping[str, Any]
    arguments: tuple[str, ...]
    """The command line of `onchip train` on the VM."""
    cwd: str
    """The working directory's path in the copied tree."""
    paths: dict[str, Path]
    """The local file or folder that each option names."""

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "RemoteJob":
        """`options` are the arguments of `train` that were given, including `data`."""
        cwd, values, paths = _tree_path(Path.cwd()), dict(options), {}
        for name, value in options.items():
            if path := _local_path(name, value):
                paths[name] = path
                if os.fspath(value) != path.as_posix() or path.is_absolute():
                    relative = posixpath.relpath(f"/{_tree_path(path)}", f"/{cwd}")
                    values[name] = relative if "/" in relative else f"./{relative}"
        pretrained = "recipe" in paths and load.load(os.fspath(paths["recipe"])).model.pretrained
        if path := _local_path("model", pretrained):
            paths["pretrained"] = path
        data = values.pop("data")
        flags = [_flag(name, value) for name, value in sorted(values.items())]
        return cls(options, (*flags, "--", os.fspath(data)), cwd, paths)

    def inputs(self) -> Inputs:
        """List the files to upload. This indexes the data, so it finds mistakes in them."""
        files, stamps = {}, {}
        for option, top in self.paths.items():
            for path in self._files(option, top):
                if os.access(path, os.R_OK):
                    found = path.stat()
                    files[name := _tree_path(path)] = path
                    stamps[name] = found.st_size, found.st_mtime_ns
                elif path == top or self.options.get("strict"):
                    raise InputError(f"{path} does not exist or cannot be read.", "Check the path.")
                else:
                    warn(f"{path} cannot be read, and is left out.")
        if (total := sum(size for size, _ in stamps.values())) > MAX_BYTES:
            raise InputError(
                f"The data take {total / 1e9:,.0f} GB, and at most {MAX_BYTES / 1e9:.0f} GB are "
                "uploaded.",
                "Copy them to a bucket with `gcloud storage cp -r`, and give its gs:// address.",
            )
        version = hashlib.sha256(ascii(sorted(stamps.items())).encode()).hexdigest()
        return Inputs(files, total, version)

    @property
    def extras(self) -> tuple[str, ...]:
        """The optional dependencies that the VM may need. Formats are only known once read."""
        addresses = {name: value for name, value in self.options.items() if is_address(value)}
        own = self.paths.keys() | addresses.keys()
        extras = {value.partition("://")[0].lower() for value in addresses.values()} & {"gs", "s3"}
        extras |= {"dicom", "tables"} if own & {*DATA_OPTIONS, "fixes"} else set()
        extras |= {"keras"} if own & {*MODEL_OPTIONS, "pretrained"} else set()
        return ("tpu", *sorted(extras))

    def _files(self, option: str, top: Path) -> Iterator[Path]:
        if option in DATA_OPTIONS:
            yield from self._data_files(option, top)
        elif option in (*MODEL_OPTIONS, "pretrained") and top.is_dir():
            if RunFolder(top).holds_run():
                RunFolder(top).model()  # Refuses a run that is unfinished or damaged.
            yield from (path for name, path in archive.run_files(top) if not archive.step_of(name))
        elif option in (*MODEL_OPTIONS, "pretrained") and RunFolder(top.parent).holds_run():
            yield top
            yield from self._files(option, top.parent)
        elif top.is_dir():
            raise InputError(f"{top} is a folder.", f"Give --{option.replace('_', '-')} a file.")
        else:
            yield top

    def _data_files(self, option: str, top: Path) -> Iterator[Path]:
        dataset = open_unlabelled(top) if option == "unlabelled" else self._open(top)
        if option == "data" and "fixes" in self.paths:
            apply_fixes(dataset, self.paths["fixes"])
        if top.is_dir():
            for folder, _, name in tree.entries(tree.walk(top)):
                yield top.joinpath(*folder.parts, name)
            return
        yield top
        for examples in (split for split in dataset.splits.values() if isinstance(split, Files)):
            # A table names images that are beside it, as loose files or in an archive.
            listed = {Path(examples.path(row)) for row in range(len(examples))}
            folders = {path.parent for path in listed}
            containers = {parent for folder in folders for parent in (folder, *folder.parents)}
            yield from filter(os.path.isfile, sorted(listed | containers))

    def _open(self, data: Path) -> Dataset:
        """Index labelled data as `train` will, which takes the task and label of a teacher."""
        task, label = self.options.get("task"), self.options.get("label")
        if teacher := self.paths.get("teacher"):
            run = RunFolder(teacher if teacher.is_dir() else teacher.parent)
            if run.holds_run():
                record = run.record()
                task = task or record["task"]
                label = label or record["arguments"].get("label")
        return open_data(data, classes=self.options.get("classes"), task=task, label=label)


def _local_path(option: str, value: Any) -> Path | None:
    """The file or folder on this computer that an option names, if it names one."""
    if option not in PATH_OPTIONS or not isinstance(value, str | os.PathLike) or is_address(value):
        return None
    if option in DATA_OPTIONS and value in builtin.KNOWN:
        return None
    if option in RECIPE_OPTIONS and value in load.names():
        return None
    path = Path(value).expanduser()
    # These may also be an architecture, a pretrained model's name or a list of class names.
    may_be_name = option in (*MODEL_OPTIONS, "model_classes")
    return None if may_be_name and not os.path.exists(path) else path  # noqa: PTH110


def _flag(name: str, value: Any) -> str:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    return f"--{flag}={value}"


def _tree_path(path: Path) -> str:
    """Where `path` is in the VM's copy of the tree. A Windows drive becomes a folder."""
    first, *rest = Path(os.path.abspath(path)).parts  # noqa: PTH100 (links must keep their names)
    return "/".join(filter(None, ["".join(filter(str.isalnum, first)), *rest]))
