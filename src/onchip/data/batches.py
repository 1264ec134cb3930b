"""Puts batches of examples on the devices, from background threads."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from onchip.data.store import Store
from onchip.hardware.chips import memory_bytes
from onchip.hardware.target import Target

RESIDENT_SHARE = 0.2
"""The largest share of a device's memory that one split may take."""


class DeviceBatch(NamedTuple):
    values: Any
    """One flat row for each example: a TPU would pad an image's small last axes many times over."""
    labels: Any
    """None outside training, where they stay on the host."""
    aspects: Any
    """Each original image's width over its height."""
    valid: Any
    """False for a streamed file that turned out to be unreadable."""


def size_in_bytes(source: Store) -> int:
    return len(source) * math.prod(source.shape)


def fits_on_device(source: Store, target: Target) -> bool:
    """Whether to keep all of `source` on each device, instead of copying it batch by batch."""
    if source.kind == "stream" or not target.replicated.is_fully_addressable:
        return False
    if target.platform == "cpu":
        return source.kind != "cache"  # The cache is memory-mapped, so a copy would gain nothing.
    return size_in_bytes(source) <= RESIDENT_SHARE * memory_bytes(target)


def read_batch(source: Store, rows: np.ndarray, labels: np.ndarray | None) -> DeviceBatch:
    """Some `rows` of `source`, on the host. `labels` has one for each of its examples."""
    values, _, aspects, valid = source.read(rows)
    chosen = None if labels is None else labels[rows]
    return DeviceBatch(values.reshape(len(rows), -1), chosen, aspects, valid)


def put_batch(
    source: Store, rows: np.ndarray, target: Target, labels: np.ndarray | None = None
) -> DeviceBatch:
    """A batch sharded over the devices. Each host reads only the rows for its own devices."""
    sharding = target.batched
    shards: list[Any] = list(sharding.addressable_devices_indices_map(rows.shape).values())
    local = read_batch(source, np.concatenate([rows[shard] for shard in sorted(shards)]), labels)
    return jax.tree.map(lambda part: jax.make_array_from_process_local_data(sharding, part), local)


def batch_shapes(
    source: Store,
    count: int,
    sharding: jax.sharding.Sharding,
    labels: np.ndarray | None = None,
) -> DeviceBatch:
    def column(dtype: Any, *sides: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((count, *sides), dtype, sharding=sharding)

    return DeviceBatch(
        values=column(np.uint8, math.prod(source.shape)),
        labels=None if labels is None else column(labels.dtype, *labels.shape[1:]),
        aspects=column(np.float32),
        valid=column(np.bool_),
    )


def shapes_of(tree: Any, sharding: jax.sharding.Sharding) -> Any:
    """The shapes and types of a tree of arrays, for compiling a program that takes them."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def to_device(tree: Any, sharding: jax.sharding.Sharding) -> Any:
    """Put arrays on the devices. A CPU device may share their memory."""
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), tree)


def to_host(tree: Any) -> Any:
    """Copy arrays to NumPy. Views would not do: the next step reuses the device's buffers."""
    for leaf in jax.tree.leaves(tree):
        leaf.copy_to_host_async()
    return jax.tree.map(np.array, tree)
