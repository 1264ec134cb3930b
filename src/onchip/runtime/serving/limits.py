"""What a request must pass before it reaches the model: its host, origin, size and speed."""

import asyncio
import contextlib
import ipaddress
from collections.abc import Iterable
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from .address import host_name

MAX_BODY_BYTES = 32_000_000
MAX_HELD_BYTES = 256_000_000
"""Of all requests in progress together."""
IDLE_SECONDS = 5.0
MIN_BYTES_PER_SECOND = 10_000
DISCARD_SECONDS = 2.0


class Refused(Exception):
    """Ends a request with this status, and a body like that of a failed command's `--json`."""

    def __init__(self, status: int, cause: str, fix: str = "") -> None:
        self.status, self.cause, self.fix = status, cause, fix

    def response(self) -> JSONResponse:
        headers = {408: {"Connection": "close"}, 503: {"Retry-After": "1"}}.get(self.status)
        return JSONResponse({"error": {"cause": self.cause, "fix": self.fix}}, self.status, headers)


def overloaded() -> Refused:
    return Refused(503, "The server has too many images waiting.", "Try again in a moment.")


class Limits:
    """ASGI middleware that checks a request and reads its body whole.

    Args:
        app: The app to protect.
        names: Host names to answer to, besides localhost.
        public: Whether the server listens beyond loopback, and so may be called by any address.
    """

    def __init__(self, app: ASGIApp, names: Iterable[str], public: bool) -> None:
        self.app, self.public = app, public
        self.names = set(names)
        self.held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, body = Headers(scope=scope), bytearray()
        try:
            self._check_sender(headers)
            await self._read(headers, receive, body)
        except Refused as refusal:
            self.held_bytes -= len(body)
            body.clear()
            await _refuse_early(refusal, receive, send)
        except ConnectionAbortedError:
            pass
        else:
            unread = [{"type": "http.request", "body": bytes(body)}]

            async def replay() -> Message:
                return unread.pop() if unread else await receive()

            await self.app(scope, replay, send)
        finally:
            self.held_bytes -= len(body)

    def _check_sender(self, headers: Headers) -> None:
        # A web page can point a name of its own at this machine (DNS rebinding), and so read the
        # answers. It cannot do that with an IP address.
        host = headers.get("host", "")
        if not self._is_own(host_name(host) or ""):
            raise Refused(
                400,
                f"This server does not answer to the host name {host!r:.100}.",
                "Use its IP address, or start it with --allow-host NAME.",
            )
        # Browsers let any page post to any server, and name that page in this header.
        if origin := headers.get("origin"):
            page = origin.partition("://")[2]
            if page.lower() != host.lower() and host_name(page) not in self.names:
                raise Refused(
                    403,
                    f"This server does not take requests from pages of {origin!r:.100}.",
                    "Use its own page. Behind a proxy, start it with --allow-host NAME.",
                )

    def _is_own(self, name: str) -> bool:
        if name == "localhost" or name in self.names:
            return True
        try:
            return ipaddress.ip_address(name).is_loopback or self.public
        except ValueError:
            return False

    async def _read(self, headers: Headers, receive: Receive, body: bytearray) -> None:
        _check_size(int(headers.get("content-length", 0)))
        clock = asyncio.get_running_loop().time
        start, more = clock(), True
        while more:
            # The first bound ends an upload that has stopped, and the second one that trickles.
            deadline = min(clock(), start + len(body) / MIN_BYTES_PER_SECOND) + IDLE_SECONDS
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise Refused(
                    408, "The upload stalled or was too slow.", "Send it again, or a smaller image."
                ) from None
            if message["type"] == "http.disconnect":
                raise ConnectionAbortedError
            chunk, more = message["body"], message["more_body"]
            _check_size(len(body) + len(chunk))
            if chunk and self.held_bytes + len(chunk) > MAX_HELD_BYTES:
                raise overloaded()
            body += chunk
            self.held_bytes += len(chunk)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise Refused(
            413,
            f"The request is larger than the limit of {MAX_BODY_BYTES / 1e6:g} MB.",
            "Send fewer or smaller images.",
        )


async def _refuse_early(refusal: Refused, receive: Receive, send: Send) -> None:
    """Answer at once, then discard the rest of the upload for a while.

    Most clients send all of it before they read. Closing sooner would give them a broken pipe
    in place of the reason.
    """
    response = refusal.response()
    await send(
        {"type": "http.response.start", "status": refusal.status, "headers": response.raw_headers}
    )
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(0 if refusal.status == 408 else DISCARD_SECONDS):
            while (await receive()).get("more_body"):
                pass
    await send({"type": "http.response.body"})


class HeaderTimeout(H11Protocol):
    """Uvicorn's HTTP protocol, which by itself waits without limit for a request's headers."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._timer = self.loop.call_later(IDLE_SECONDS, self._check, self._progress())

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _progress(self) -> tuple[object, bool]:
        """The latest request, and whether the server is waiting for another."""
        return self.cycle, self.cycle is None or self.cycle.response_complete

    def _check(self, before: tuple[object, bool]) -> None:
        if self._progress() != before or not before[1]:
            self._timer = self.loop.call_later(IDLE_SECONDS, self._check, self._progress())
        elif not self.transport.is_closing():
            self.transport.write(
                b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"
            )
            self.transport.close()
