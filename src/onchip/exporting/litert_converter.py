"""Runs LiteRT's converter in a Python environment of its own.

Through xdsl it requires a typing-extensions that is too old for pydantic and FastAPI, so pip cannot
install it beside onchip.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import filelock
import xxhash

from onchip.core import cache
from onchip.core.files import cache_dir
from onchip.runtime.errors import InputError
from onchip.runtime.notes import say

REQUIREMENT = "litert-converter==0.5.0"
VARIABLE = "ONCHIP_LITERT_PYTHON"
SCRIPT = Path(__file__).with_name("litert_script.py")
BY_HAND = (
    f"Install {REQUIREMENT} in another environment, and set {VARIABLE} to its python. "
    "The converter exists for x86-64 Linux and Apple silicon only; elsewhere export --to onnx."
)


def find_python() -> Path:
    """Return a Python that has the converter: the user's, or one that is set up in the cache."""
    if not (named := os.environ.get(VARIABLE)):
        return _cached_python()
    python = Path(named).expanduser()
    _run(
        [python, "-I", "-c", "import litert_converter.mlir"], f"{VARIABLE} is {named}, which fails"
    )
    return python


def to_flatbuffer(stablehlo: str, signature: str, input_name: str, outputs: list[str]) -> bytes:
    """Convert a program.

    Args:
        stablehlo: The text of its MLIR module.
        signature: The name under which LiteRT calls it.
        input_name: The name of its one input.
        outputs: The names of its outputs.

    Returns:
        The content of a .tflite file.
    """
    python = find_python()
    with tempfile.TemporaryDirectory(prefix="onchip-") as folder:
        out = Path(folder, "model.tflite")
        command: list[str | Path] = [python, "-I", SCRIPT, out, signature, input_name, *outputs]
        _run(command, "LiteRT cannot convert this model", "Export it --to onnx.", stablehlo)
        return out.read_bytes()


def _cached_python() -> Path:
    name = xxhash.xxh3_64_hexdigest(os.fsencode(f"{REQUIREMENT} {sys.base_prefix} {sys.version}"))
    entry = cache.use(cache_dir().absolute() / "converters" / name)
    folder, complete = entry / "environment", entry / "complete"
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if complete.exists():
        return python
    failure = f"Cannot install LiteRT's converter in {folder}"
    try:
        with filelock.FileLock(entry / "lock"):
            if not complete.exists():
                say(f"Installing {REQUIREMENT} with pip, once. It takes 400 MB in {folder}.")
                _run([sys.executable, "-I", "-m", "venv", "--clear", folder], failure)
                options = ["--quiet", "--no-compile", "--no-user", "--disable-pip-version-check"]
                _run([python, "-I", "-m", "pip", "install", *options, REQUIREMENT], failure)
                complete.touch()
    except OSError as error:
        raise InputError(f"{failure}: {error.strerror}.", BY_HAND) from None
    cache.trim(cache_dir())
    return python


def _run(command: list[str | Path], failure: str, fix: str = BY_HAND, text: str = "") -> None:
    """Run a program with `text` as its input. If it fails, raise with the last line it printed."""
    try:
        done = subprocess.run(
            command, input=text, capture_output=True, encoding="utf-8", errors="replace"
        )
    except OSError as error:
        raise InputError(f"{failure}: {error.strerror}.", BY_HAND) from None
    if done.returncode:
        printed = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2].rstrip(".")
        raise InputError(f"{failure}: {printed or f'exit status {done.returncode}':.300}.", fix)
