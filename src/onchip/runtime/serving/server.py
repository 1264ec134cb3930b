"""Runs Uvicorn on a thread until it is stopped."""

import atexit
import contextlib
import html
import ipaddress
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar, cast

import uvicorn

from ..errors import OnchipError
from ..notes import say, warn
from .limits import HeaderTimeout, Limits

SHUTDOWN_SECONDS = 25
"""Within the 30 that Kubernetes allows between SIGTERM and SIGKILL."""

Key = TypeVar("Key", bound=str)


class Server(dict[Key, Any]):
    """A running server, and a command's result, which has its `url`.

    Args:
        app: What it serves.
        listener: From `bind`.
        hosts: The names that it answers to.
        exposes: What a stranger could do, as the end of a sentence.
        close: Is called once it has stopped.
    """

    def __init__(
        self,
        app: Any,
        listener: socket.socket,
        hosts: Sequence[str],
        exposes: str,
        close: Callable[[], None],
    ) -> None:
        host, port = listener.getsockname()[:2]
        address = ipaddress.ip_address(host)
        if not address.is_loopback:
            warn(
                f"The server listens on {host}, port {port}, without a password or encryption. "
                f"Anyone who can reach this machine can {exposes}."
            )
            machine = socket.gethostname().lower()
            hosts = [*hosts, machine, f"{machine.partition('.')[0]}.local"]
        self._close = close
        config = uvicorn.Config(
            Limits(app, hosts, public=not address.is_loopback),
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
        self.url = self[cast(Key, "url")] = (
            f"http://[{host}]:{port}" if address.version == 6 else f"http://{host}:{port}"
        )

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
            say("It is ready. Ctrl-C stops the server.")
            self.wait()

    def request_stop(self) -> None:
        """Begin to stop, without waiting. A signal handler may call this."""
        self._uvicorn.should_exit = True

    def stop(self) -> None:
        """Stop listening, and return once the requests in progress are answered."""
        atexit.unregister(self.stop)
        self.request_stop()
        self._thread.join()
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.stop()

    def _repr_html_(self) -> str:
        url = html.escape(self.url)
        return f'<a href="{url}" target="_blank">{url}</a>'

    def _join(self, seconds: float) -> None:
        self._thread.join(seconds)
        if not self._thread.is_alive() and not self._uvicorn.should_exit:
            self.stop()
            raise OnchipError("The server stopped because of the error above.")
