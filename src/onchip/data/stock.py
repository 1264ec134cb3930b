"""The earlier name of `store`."""

from onchip.data.store import MAX_MEMORY_BYTES, MAX_SCANNED, BuiltStore, build_store, survey

__all__ = ["MAX_MEMORY_BYTES", "MAX_SCANNED", "BuiltStore", "build_store", "survey"]
