"""`onchip cache`: show what the cache holds, or empty it."""

import os

from onchip.core.cache import KINDS, entries, in_use, remove_oldest, size_limit
from onchip.core.files import cache_root
from onchip.results import CacheResult
from onchip.runtime.errors import InputError


def cache(*, clear: bool = False, cache: str | os.PathLike[str] | None = None) -> CacheResult:
    """Show what the cache holds, or empty it.

    Args:
        clear: Remove everything that no running process uses, this one included. Local copies of
            runs in buckets stay, since they may hold checkpoints that were not uploaded.
        cache: A folder that was given to other commands as `cache`. Default: `ONCHIP_CACHE`, or
            `onchip` in the system's cache folder.

    Returns:
        `path`, `bytes`, `limit_bytes`, `removed_bytes`, and `kinds`: for each kind of entry that
        is present its `kind`, `description`, `entries`, `bytes` and `in_use_bytes`.
    """
    root, limit = cache_root(cache).absolute(), size_limit()
    if cache not in (None, "off") and not root.is_dir():
        raise InputError(f"{root} is not a folder.", "Give the folder that --cache was given.")
    removed = remove_oldest(root, keep_bytes=-1) if clear else []
    found, used = list(entries(root)), in_use(root)
    return {
        "path": str(root),
        "bytes": sum(entry.bytes for entry in found),
        "limit_bytes": limit,
        "removed_bytes": sum(entry.bytes for entry in removed),
        "kinds": [
            {
                "kind": kind,
                "description": description,
                "entries": len(group),
                "bytes": sum(entry.bytes for entry in group),
                "in_use_bytes": sum(entry.bytes for entry in group if entry.path in used),
            }
            for kind, description in KINDS.items()
            if (group := [entry for entry in found if entry.kind == kind])
        ],
    }
