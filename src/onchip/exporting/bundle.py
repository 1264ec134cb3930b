"""Writes a bundle: an ONNX file, with a copy of `runtime/` and what is needed to install it."""

import os
import shutil
from pathlib import Path

from onchip import runtime
from onchip.core.files import write_whole
from onchip.runtime import notes
from onchip.runtime.errors import InputError
from onchip.runtime.onnx_file import BUNDLED
from onchip.runtime.preprocess import Preprocess
from onchip.storage.destination import destination

PACKAGE = "onchip_runtime"
TEMPLATES = Path(__file__).with_name("bundle_files")
DEEP_REQUIREMENTS = (
    "# This model was trained on deep pixels or chosen bands.\nimagecodecs>=2025.3\n"
)


def check_folder(name: str | os.PathLike[str]) -> Path:
    """The folder called `name`, if it is new, empty or an earlier bundle."""
    folder = Path(name).expanduser()
    if (
        folder.exists()
        and not (folder / PACKAGE).is_dir()
        and (folder.is_file() or any(folder.iterdir()))
    ):
        raise InputError(f"{folder} exists, and is not a bundle.", "Choose another --out.")
    if not folder.exists():
        destination(name, ())
    return folder


def write(folder: Path, model: bytes, preprocess: Preprocess) -> int:
    """Write a bundle, or bring an earlier one up to date.

    Args:
        folder: From `check_folder`.
        model: The ONNX file.
        preprocess: The model's, which decides what must be installed.

    Returns:
        The bytes in its files.
    """
    package = folder / PACKAGE
    shutil.rmtree(package, ignore_errors=True)
    ignored = shutil.ignore_patterns("__pycache__")
    source = Path(runtime.__file__).parent
    shutil.copytree(
        source, package, ignore=ignored, copy_function=shutil.copyfile, dirs_exist_ok=True
    )
    texts = {path.name: path.read_bytes() for path in sorted(TEMPLATES.iterdir())}
    if preprocess.value_range or preprocess.bands:
        texts["requirements.txt"] += DEEP_REQUIREMENTS.encode()
    for name, text in texts.items():
        path = folder / name
        if path.exists() and path.read_bytes() != text:
            path = path.with_name(f"{name}.new")
            notes.note(f"Your {name} differs from a new bundle's, and is kept. See {path}.")
        write_whole(path, text)
    write_whole(folder / BUNDLED, model)
    copied = sum(path.stat().st_size for path in package.rglob("*") if path.is_file())
    return len(model) + copied + sum(map(len, texts.values()))
