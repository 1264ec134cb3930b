"""Every use of JAX's private modules.

Nothing is imported until it is needed. If JAX has changed, the feature is switched off with a note.
"""

import functools
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from onchip.runtime import notes
from onchip.runtime.errors import HardwareError

_NO_DETECTION = "other hosts are not detected: pass --coordinator, --hosts and --host-index"


class DetectedCluster(NamedTuple):
    kind: str
    coordinator: str
    process_count: int
    process_id: int


def _private(module: str, *attributes: str) -> Any:
    """`jax._src.<module>`, or None if it or one of `attributes` is gone."""
    try:
        found = importlib.import_module(f"jax._src.{module}")
    except ImportError:
        return None
    return found if all(hasattr(found, name) for name in attributes) else None


@functools.cache
def _switched_off(consequence: str) -> None:
    notes.note(f"JAX {sys.modules['jax'].__version__} has changed internally, so {consequence}.")


def jax_is_live() -> bool:
    """Whether JAX has started its devices in this process. Never imports JAX."""
    if "jax" not in sys.modules:
        return False
    if bridge := _private("xla_bridge", "backends_are_initialized"):
        return bool(bridge.backends_are_initialized())
    _switched_off("onchip cannot tell whether it has already started, and assumes not")
    return False


def backend_logger() -> logging.Logger:
    """Where JAX logs the errors of a plugin that fails to load."""
    return logging.getLogger("jax._src.xla_bridge")


def set_plugins_loaded(loaded: bool) -> bool:
    """Make JAX skip its accelerator plugins, or load them after all. Returns the earlier value."""
    if not (bridge := _private("xla_bridge", "_plugins_registered")):
        _switched_off("it loads its accelerator plugins even for the CPU")
        return True
    before, bridge._plugins_registered = bridge._plugins_registered, loaded
    return bool(before)


def replace_compile_cache(path: str, store: object) -> bool:
    """Make JAX use `store` as its compile cache at `path`. Returns False if it cannot be done."""
    module = _private("compilation_cache", "get_file_cache", "CacheInterface")
    if not module or not all(hasattr(store, n) for n in module.CacheInterface.__abstractmethods__):
        _switched_off("compiled programs are not kept. JAX_COMPILATION_CACHE_DIR still works")
        return False
    original = module.get_file_cache
    module.get_file_cache = lambda asked: (store, path) if asked == path else original(asked)
    return True


def detect_cluster(kinds: Sequence[str], timeout_s: int) -> DetectedCluster | None:
    """The first of JAX's cluster classes named in `kinds` that applies, if it has several hosts.

    JAX's public interface cannot count the hosts without also joining them.
    """
    if not (clusters := _private("clusters", *kinds)):
        _switched_off(_NO_DETECTION)
        return None
    try:
        for cluster in (getattr(clusters, kind) for kind in kinds):
            try:
                if not cluster.is_env_present():
                    continue
            except (OSError, ImportError):
                continue  # No metadata server. `ProcessGroup.check` reports an undetected pod.
            if (count := cluster.get_process_count()) == 1:
                return None
            port = os.environ.get("JAX_COORDINATOR_PORT")
            address = cluster.get_coordinator_address(timeout_s, port)
            return DetectedCluster(cluster.name, address, count, cluster.get_process_id())
    except (AttributeError, TypeError):
        _switched_off(_NO_DETECTION)
    return None


def distributed_state() -> tuple[Any, int, int]:
    """The coordinator's key-value store, this host's index and the number of hosts."""
    try:
        state = _private("distributed", "global_state").global_state
        return state.client, state.process_id, state.num_processes
    except AttributeError:
        raise HardwareError(
            f"JAX {sys.modules['jax'].__version__} has changed internally, so onchip cannot train "
            "on several hosts.",
            "Install an earlier JAX, or pass --hosts 1.",
        ) from None
