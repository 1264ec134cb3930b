"""The two stored formats: versioned JSON, and safetensors with a versioned, checksummed header."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import xxhash

from onchip.runs.upgrade import upgrade
from onchip.runtime.errors import InputError
from onchip.runtime.versions import FORMAT

RESTORE = "Restore it from a copy."

Tensors = dict[str, np.ndarray]


def dump_json(document: Mapping[str, Any], indent: int | None = 2) -> bytes:
    return (
        json.dumps({"format": FORMAT, **document}, indent=indent, allow_nan=False) + "\n"
    ).encode()


def parse_json(raw: bytes | str) -> Any:
    """JSON that could be written again: NaN and infinity raise ValueError, as bad syntax does."""
    try:
        return json.loads(raw, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not finite")
    return number


def load_json(raw: bytes | str, where: str, tensors: Tensors | None = None) -> dict[str, Any]:
    """A stored JSON document in today's format. A header's `tensors` are upgraded with it."""
    try:
        document = parse_json(raw)
    except ValueError:
        document = None
    if not isinstance(document, dict) or type(document.get("format")) is not int:
        raise InputError(f"{where} is damaged, or onchip did not write it.", RESTORE)
    upgrade(document, where, tensors)
    return document


def encode_tensors(header: dict[str, Any], tensors: Tensors) -> list[bytes | memoryview]:
    """A safetensors file, as parts to write in turn. They share the arrays' memory.

    The library's `save` copies every tensor twice, and its `save_file` hides a full disk's errno.
    """
    tensors = {name: np.asarray(value, order="C") for name, value in tensors.items()}
    text = dump_json(header, indent=None).decode()
    table: dict[str, Any] = {"__metadata__": {"onchip": f"{_checksum(text, tensors)} {text}"}}
    parts, end = [], 0
    # The widest types come first, so that every tensor is aligned.
    for name, value in sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])):
        kind = "BOOL" if value.dtype == bool else f"{value.dtype.kind.upper()}{8 * value.itemsize}"
        start, end = end, end + value.nbytes
        table[name] = {"dtype": kind, "shape": value.shape, "data_offsets": (start, end)}
        parts.append(value.reshape(-1).data)
    content = json.dumps(table, separators=(",", ":")).encode()
    content += b" " * (-len(content) % 8)
    return [len(content).to_bytes(8, "little"), content, *parts]


def read_tensors(path: Path) -> tuple[dict[str, Any], Tensors]:
    try:
        with safetensors.safe_open(path, "np") as file:
            checksum, _, text = (file.metadata() or {}).get("onchip", "").partition(" ")
            if not text:
                raise InputError(
                    f"{path} was not written by onchip.",
                    "For timm or Hugging Face weights, give the folder that holds config.json.",
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        intact = checksum == _checksum(text, tensors)
    except InputError:
        raise
    except OSError as error:
        reason = "is missing" if not path.exists() else f"cannot be read ({error})"
        raise InputError(f"{path} {reason}.", RESTORE) from None
    # The last three come from number types that NumPy lacks.
    except (safetensors.SafetensorError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{path} is damaged or is not a safetensors file ({error}).", RESTORE
        ) from None
    # Before the version, so that a flipped bit cannot be mistaken for a later release's file.
    if not intact:
        raise InputError(f"{path} is damaged: its checksum is wrong.", RESTORE)
    return load_json(text, str(path), tensors), tensors


def checksum_of(path: Path) -> str:
    """The checksum that a safetensors file states, or "" if that cannot be read."""
    try:
        with safetensors.safe_open(path, "np") as file:
            return (file.metadata() or {}).get("onchip", "").partition(" ")[0]
    except (OSError, safetensors.SafetensorError):
        return ""


def _checksum(text: str, tensors: Tensors) -> str:
    digest = xxhash.xxh3_128(text.encode())
    for name, value in sorted(tensors.items()):
        digest.update(f"{name}{value.dtype.str}{value.shape}".encode())
        digest.update(value.reshape(-1).data)
    return digest.hexdigest()


def add_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}/{name}": value for name, value in tensors.items()}


def strip_prefix(prefix: str, tensors: Tensors) -> Tensors:
    """The inverse of `add_prefix`."""
    start = f"{prefix}/"
    return {name[len(start) :]: value for name, value in tensors.items() if name.startswith(start)}


def all_finite(tensors: Tensors) -> bool:
    return all(np.isfinite(value).all() for value in tensors.values())
