"""Runs Uvicorn on a thread until it is stopped."""

import atexit
import contextlib
import html
import ipaddress
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import uvicorn

from ..errors import OnchipError
from ..notes import say, warn
from ..predictor import Predictor
from .app import create_app
from .batcher import Batcher
from .limits import HeaderTimeout, Limits

SHUTDOWN_SECONDS = 25
"""Within the 30 that Kubernetes allows between SIGTERM and SIGKILL."""


class Server(dict[Literal["url", "task", "classes", "device"], Any]):
    """A running server, and the result of `onchip.serve`: `url`, `task`, `classes`, `device`."""

    def __init__(
        self, predictor: Predictor, name: str, listener: socket.socket, hosts: Sequence[str]
    ) -> None:
        host, port = listener.getsockname()[:2]
        address = ipaddress.ip_address(host)
        if not address.is_loopback:
            warn(
                f"The server listens on {host}, port {port}, without a password or encryption. "
                "Anyone who can reach this machine can use the model."
            )
            machine = socket.gethostname().lower()
            hosts = [*hosts, machine, f"{machine.partition('.')[0]}.local"]
        self._batcher = Batcher(predictor)
        config = uvicorn.Config(
            Limits(create_app(self._batcher, name), hosts, public=not address.is_loopback),
            http=HeaderTimeout,
            ws="none",
            lifespan="off",
            log_config=None,  # Leaves the program's logging as it is; errors still reach stderr.
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        self._uvicorn = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._uvicorn.run, args=([listener],), name="onchip-serve", daemon=True
        )
        self._thread.start()
        atexit.register(self.stop)
        while not self._uvicorn.started:
            self._join(0.01)
        if address.is_unspecified:
            host = "::1" if address.version == 6 else "127.0.0.1"
        self["url"] = f"http://[{host}]:{port}" if address.version == 6 else f"http://{host}:{port}"
        self["task"], self["classes"] = predictor.label_space.task, predictor.classes
        self["device"] = predictor.forward.device

    def wait(self) -> None:
        """Block until the server is stopped."""
        while self._thread.is_alive():
            self._join(0.25)  # On Windows, Ctrl-C does not interrupt an endless wait.

    def run_until_signal(self, announce: Callable[[], object]) -> None:
        """Call `announce`, and serve until SIGTERM or Ctrl-C. Only the main thread may do this."""
        # In place before the URL is printed, after which a client may be waiting for an answer.
        signal.signal(signal.SIGTERM, lambda number, frame: self.request_stop())
        with self, contextlib.suppress(KeyboardInterrupt):
            announce()
            say("The model is ready. Ctrl-C stops the server.")
            self.wait()

    def request_stop(self) -> None:
        """Begin to stop, without waiting. A signal handler may call this."""
        self._uvicorn.should_exit = True

    def stop(self) -> None:
        """Stop listening, and return once the requests in progress are answered."""
        atexit.unregister(self.stop)
        self.request_stop()
        self._thread.join()
        self._batcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.stop()

    def _repr_html_(self) -> str:
        url = html.escape(self["url"])
        return f'<a href="{url}" target="_blank">The model at {url}</a>'

    def _join(self, seconds: float) -> None:
        self._thread.join(seconds)
        if not self._thread.is_alive() and not self._uvicorn.should_exit:
            self.stop()
            raise OnchipError("The server stopped because of the error above.")
