"""Keep compiled programs on disk, so that only the first run of a recipe waits for the compiler."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import xxhash
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from onchip import _jax_compat
from onchip.core import cache
from onchip.core.files import cache_dir
from onchip.hardware import host
from onchip.hardware.target import Platform
from onchip.runtime import notes

FORMAT = 2
# Every command uses this entry, so the cache's own eviction never removes it.
_LIMIT_BYTES = 2**30


class _Store:
    """Entries with checksums. In JAX's own store, one that a kill cuts short is never replaced."""

    def __init__(self, folder: Path) -> None:
        self._path = folder

    def get(self, key: str) -> bytes | None:
        with contextlib.suppress(OSError):
            os.utime(self._path / key)
        return cache.read_checked(self._path / key)

    def put(self, key: str, program: bytes) -> None:
        with contextlib.suppress(OSError):  # A full disk costs only a later compile.
            cache.write_checked(self._path / key, program)
            if len(program) > _LIMIT_BYTES // 10_000:
                self._trim()

    def _trim(self) -> None:
        entries = [(path.stat(), path) for path in self._path.iterdir() if path.is_file()]
        kept = 0
        for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            kept += stat.st_size
            if kept > _LIMIT_BYTES:
                path.unlink()


_stores: dict[str, _Store] = {}


def enable(platform: Platform) -> None:
    """Turn the cache on, unless the user has set up or turned off JAX's own.

    Call it after joining the other hosts, if there are any.
    """
    settings = jax.config.values
    if not settings["jax_enable_compilation_cache"]:
        return
    if platform == "gpu" and jax.distributed.is_initialized():
        # XLA shares autotuning out among the hosts, and each waits up to 24 hours for the others'
        # results. JAX writes the cache only on host 0, which would load the program and send none.
        notes.say("Every host compiles, because GPU hosts wait for each other's autotuning.")
        _set_enabled(False)
        return
    if settings["jax_compilation_cache_dir"]:
        return
    # Code for a CPU uses all its instructions, and a home folder may serve several machines.
    name = xxhash.xxh3_64_hexdigest(host.cpu_identity().encode())
    folder = cache.use(cache_dir() / f"compiled-v{FORMAT}" / name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        notes.note(
            f"Compiled programs are not kept, because {cache_dir()} cannot be written "
            f"({error.strerror}). Set ONCHIP_CACHE to a folder that can."
        )
        return
    if not _jax_compat.replace_compile_cache(str(folder), store := _Store(folder)):
        return
    _stores[str(folder)] = store
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    # XLA's own tuning cache fails a compile when its folder is read-only or gone.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    reset_cache()


def recall(key: str, make: Callable[[], bytes]) -> bytes:
    """Machine code that XLA did not compile, kept with its programs if `enable` took effect."""
    settings = jax.config.values
    store = _stores.get(settings["jax_compilation_cache_dir"])
    if store is None or not settings["jax_enable_compilation_cache"]:
        return make()
    if (program := store.get(key)) is None:
        store.put(key, program := make())
    return program


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For compile-only devices, whose programs JAX would store and then fail to load."""
    before = jax.config.values["jax_enable_compilation_cache"]
    _set_enabled(False)
    try:
        yield
    finally:
        _set_enabled(before)


def _set_enabled(enabled: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", enabled)
    reset_cache()  # JAX decides at its first compile whether there is a cache.
