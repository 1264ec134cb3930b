"""TensorBoard's event files, written directly.

tensorboardX would do, but importing it also imports PyTorch and the cloud clients wherever they
are installed, which takes longer than a small run. Field numbers are those of `event.proto`,
`summary.proto` and `plugin_data.proto` in TensorBoard.
"""

import functools
import struct
import time
from collections.abc import Mapping
from pathlib import Path

import google_crc32c
import numpy as np

PREFIX = "events.out.tfevents"
BUCKETS = 30
MAX_COUNTED = 16_384
"""Of a larger array, about this many values are counted, and the counts are scaled up."""

Value = bytes
"""An encoded `Summary.Value`."""


class EventFile:
    """A new file in `folder`. TensorBoard drops what earlier files hold from `first_step` on."""

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # Files are read in the order of their names, and machines' clocks may disagree.
        suffixes = (path.suffix[1:] for path in folder.glob(f"{PREFIX}.*"))
        number = 1 + max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0)
        # Unbuffered: a checkpoint must not get ahead of the events before it.
        self._file = (folder / f"{PREFIX}.{number:06d}").open("xb", buffering=0)
        self._append(0, _bytes(3, b"brain.Event:2"))
        self._append(first_step, _bytes(7, _integer(1, 1)))  # SessionLog.START

    def write(self, step: int, *values: Value) -> None:
        self._append(step, _bytes(5, b"".join(_bytes(1, value) for value in values)))

    def close(self) -> None:
        self._file.close()

    def _append(self, step: int, body: bytes) -> None:
        event = _double(1, time.time()) + _integer(2, step) + body
        length = struct.pack("<Q", len(event))
        self._file.write(length + _checksum(length) + event + _checksum(event))


def scalar(tag: str, number: float) -> Value:
    largest = 3.4e38
    return _text(1, tag) + b"\x15" + struct.pack("<f", max(-largest, min(largest, number)))


def image(tag: str, encoded: bytes, height: int, width: int) -> Value:
    return _text(1, tag) + _bytes(4, _integer(1, height) + _integer(2, width) + _bytes(4, encoded))


def histogram(tag: str, array: np.ndarray) -> Value:
    values = array.reshape(-1)
    if array.size > MAX_COUNTED:
        values = values[_scattered() % array.size]
    values = values[np.isfinite(values)].astype(np.float64)
    weight = max(1.0, array.size / MAX_COUNTED)
    low, high = (values.min(), values.max()) if values.size else (0.0, 0.0)
    counts, edges = np.histogram(values, np.linspace(low, high, BUCKETS + 1 if high > low else 2))
    moments = low, high, values.size * weight, values.sum() * weight, (values**2).sum() * weight
    fields = b"".join(_double(number, value) for number, value in enumerate(moments, start=1))
    limits, buckets = (a.astype("<f8").tobytes() for a in (edges[1:], counts * weight))
    return _text(1, tag) + _bytes(5, fields + _bytes(6, limits) + _bytes(7, buckets))


def markdown(tag: str, text: str) -> Value:
    tensor = _integer(1, 7) + _bytes(2, b"") + _text(8, text)  # One DT_STRING.
    return _text(1, tag) + _bytes(8, tensor) + _plugin("text", b"")


def hyperparameters(settings: Mapping[str, str | float]) -> Value:
    """A row of the HParams table."""

    def entry(name: str, value: str | float) -> bytes:
        held = _text(3, value) if isinstance(value, str) else _double(2, value)
        return _bytes(1, _text(1, name) + _bytes(2, held))

    session = b"".join(entry(*item) for item in settings.items()) + _double(5, time.time())
    tensor = _integer(1, 1) + _bytes(2, b"") + _bytes(5, bytes(4))  # One DT_FLOAT, never read.
    tag = _text(1, "_hparams_/session_start_info")
    return tag + _bytes(8, tensor) + _plugin("hparams", _bytes(3, session))


@functools.cache
def _scattered() -> np.ndarray:
    """Not a stride, which could fall on the same few channels of a kernel."""
    return np.random.default_rng(0).integers(0, 2**40, MAX_COUNTED)


def _plugin(name: str, content: bytes) -> bytes:
    return _bytes(9, _bytes(1, _text(1, name) + _bytes(2, content)))


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes((*encoded, number))


def _integer(field: int, number: int) -> bytes:
    return _varint(field << 3) + _varint(number)


def _double(field: int, number: float) -> bytes:
    return _varint(field << 3 | 1) + struct.pack("<d", number)


def _bytes(field: int, content: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(content)) + content


def _text(field: int, text: str) -> bytes:
    return _bytes(field, text.encode("utf-8", "backslashreplace"))


def _checksum(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
