"""`onchip.serve`."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onchip.api.load import load
from onchip.runtime import serving

if TYPE_CHECKING:
    from onchip.runtime.serving.server import Server


def serve(
    run: Any,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    allow_host: str | Sequence[str] = (),
    device: str = "auto",
    precision: str = "auto",
    model: Any = None,
    pixels: str | None = None,
    model_classes: Any = None,
    model_config: str | os.PathLike[str] | None = None,
) -> "Server[serving.Key]":
    """Serve a model over HTTP from a background thread, and return once it answers.

    Args:
        run: As for `load`, like `device`, `precision`, `model`, `pixels`, `model_classes` and
            `model_config`.
        host: The address to listen on. Any but loopback lets other machines connect.
        port: The port, or 0 for any that is free.
        allow_host: Further host names to answer to, such as a reverse proxy's.

    Returns:
        A dict with `url`, `task`, `classes` and `device`. The server runs until its `stop()`, the
        end of a `with` block on it, or Python's exit. Its `wait()` blocks until then.
    """
    opener = functools.partial(
        load,
        run,
        device=device,
        precision=precision,
        model=model,
        pixels=pixels,
        model_classes=model_classes,
        model_config=model_config,
    )
    # Only the last part of the path, since anyone who can connect sees it.
    name = Path(run).resolve().name if isinstance(run, str | os.PathLike) else "model"
    hosts = [allow_host] if isinstance(allow_host, str) else allow_host
    return serving.start(opener, name, host, port, hosts)
