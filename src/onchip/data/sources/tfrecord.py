"""The TFRecord container and the `Example` messages in it, read without TensorFlow."""

import mmap
import struct
from collections.abc import Container, Iterator

import google_crc32c

HEADER, FOOTER = struct.Struct("<QI"), struct.Struct("<I")
VARINT, DELIMITED, FIXED_SIZES = 0, 2, {1: 8, 5: 4}
# A tag is a field's number and its wire type.
KEY, FEATURE, BYTES_LIST, INT64_LIST = (number << 3 | DELIMITED for number in (1, 2, 1, 3))

Buffer = bytes | mmap.mmap
Value = slice | int
"""Where a feature's first bytes lie, or its first whole number."""


def checksum(content: bytes) -> int:
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def is_header(head: bytes) -> bool:
    return len(head) >= HEADER.size and HEADER.unpack_from(head)[1] == checksum(head[:8])


def is_intact(record: bytes) -> bool:
    """Whether a record matches the checksum in its footer."""
    return FOOTER.pack(checksum(record[: -FOOTER.size])) == record[-FOOTER.size :]


def records(data: Buffer, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Where each record starts and where its footer does. Raises `ValueError`."""
    count = 0
    while start < end:
        head = data[start : min(start + HEADER.size, end)]
        if not is_header(head):
            raise ValueError(f"record {count:,} has no valid header")
        start += HEADER.size
        stop = start + HEADER.unpack(head)[0]
        if stop + FOOTER.size > end:
            raise ValueError(f"it ends within record {count:,}")
        yield start, stop
        start, count = stop + FOOTER.size, count + 1


def features(
    data: Buffer, start: int, end: int, wanted: Container[bytes] | None = None
) -> dict[bytes, Value]:
    """An `Example`'s features of bytes and whole numbers. Raises `ValueError`.

    Bytes are not touched, so indexing a mapped file reads little of its images.
    """
    found = {}
    for _, first, last in _fields(data, start, end):
        for _, entry, stop in _fields(data, first, last):
            # Writers put the key first, so most features can be passed over at a glance.
            is_usual = stop - entry > 1 and data[entry] == KEY and data[entry + 1] < 128
            if wanted and is_usual and data[entry + 2 : entry + 2 + data[entry + 1]] not in wanted:
                continue
            fields = {tag: slice(a, b) for tag, a, b in _fields(data, entry, stop)}
            if KEY in fields and FEATURE in fields:
                value = _first_value(data, fields[FEATURE])
                if value is not None:
                    found[data[fields[KEY]]] = value
    return found


def _first_value(data: Buffer, feature: slice) -> Value | None:
    for kind, first, last in _fields(data, feature.start, feature.stop):
        if kind in (BYTES_LIST, INT64_LIST):
            for _, start, stop in _fields(data, first, last):
                if kind == BYTES_LIST:
                    return slice(start, stop)
                if start < stop:  # Packed or not, a list starts with its first number.
                    return (_varint(data, start, stop)[0] + 2**63) % 2**64 - 2**63
    return None


def _fields(data: Buffer, at: int, end: int) -> list[tuple[int, int, int]]:
    """A message's fields: the tag, and where the value starts and stops."""
    fields = []
    while at + 1 < end:
        tag, size, start = data[at], data[at + 1], at + 2
        if tag & 0x87 != DELIMITED or size > 127:
            tag, start = _varint(data, at, end)
            if tag & 7 == DELIMITED:
                size, start = _varint(data, start, end)
            elif tag & 7 == VARINT:
                size = _varint(data, start, end)[1] - start
            else:
                size = FIXED_SIZES.get(tag & 7, end)
        at = start + size
        fields.append((tag, start, at))
    if at != end:
        raise ValueError("it is not an Example")
    return fields


def _varint(data: Buffer, at: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while at < end and shift < 70:
        byte = data[at]
        value, shift, at = value | (byte & 127) << shift, shift + 7, at + 1
        if byte < 128:
            return value, at
    raise ValueError("it is not an Example")
