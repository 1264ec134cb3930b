"""A model behind HTTP: the app, its limits, request batching, and the page."""

import contextlib
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal

from ..errors import require
from ..extras import EXTRAS, optional
from ..notes import printable
from ..predictor import Predictor, require_classes
from .address import allowed_names, bind

if TYPE_CHECKING:
    from .server import Server

Key = Literal["url", "task", "classes", "device"]


def start(
    load: Callable[[], Predictor], name: str, host: str, port: int, allow_host: Sequence[str]
) -> "Server[Key]":
    """Serve a model from a background thread.

    Args:
        load: Opens the model. It is called once the address has proved free.
        name: What the page calls the model.
        host: The address to listen on.
        port: The port, or 0 for any that is free.
        allow_host: Further host names to answer to.

    Returns:
        The server, once it answers.
    """
    with listening(host, port, allow_host) as (listener, names):
        require_classes((predictor := load()).label_space, name)
        from .app import create_app
        from .batcher import Batcher
        from .server import Server

        app = create_app(batcher := Batcher(predictor), printable(name))
        server = Server[Key](app, listener, names, "use the model", batcher.close)
    server["task"], server["classes"] = predictor.label_space.task, predictor.classes
    server["device"] = predictor.forward.device
    return server


@contextlib.contextmanager
def listening(
    host: str, port: int, allow_host: Sequence[str]
) -> Iterator[tuple[socket.socket, list[str]]]:
    """Yield a socket on `host` and `port`, and the names to answer to. An error closes it."""
    require(0 <= port < 2**16, "--port", port, "from 0 to 65535")
    for library in EXTRAS["serve"]:
        optional(library)
    names = allowed_names(host, allow_host)
    with contextlib.ExitStack() as until_started:
        yield until_started.enter_context(bind(host, port)), names
        until_started.pop_all()
