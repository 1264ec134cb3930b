"""A model behind HTTP: the app, its limits, request batching, and the page."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ..errors import require
from ..extras import EXTRAS, optional
from ..notes import printable
from ..predictor import Predictor, require_classes
from .address import allowed_names, bind

if TYPE_CHECKING:
    from .server import Server


def start(
    load: Callable[[], Predictor], name: str, host: str, port: int, allow_host: Sequence[str]
) -> "Server":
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
    require(0 <= port < 2**16, "--port", port, "from 0 to 65535")
    for library in EXTRAS["serve"]:
        optional(library)
    names = allowed_names(host, allow_host)
    with contextlib.ExitStack() as until_started:
        listener = until_started.enter_context(bind(host, port))
        require_classes((predictor := load()).label_space, name)
        from .server import Server

        server = Server(predictor, printable(name), listener, names)
        until_started.pop_all()
    return server
