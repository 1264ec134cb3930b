"""Where the server listens, and the host names that it answers to."""

import re
import socket
import sys
from collections.abc import Sequence

from ..errors import InputError

HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+?)\.?)(?::[0-9]{1,5})?")


def bind(host: str, port: int) -> socket.socket:
    """A socket on that address, so that a port in use is reported before the model loads."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(
            f"--host {host!r} is not an address.",
            "Give 127.0.0.1 for this machine only, or 0.0.0.0 for all its networks.",
        ) from None
    # IPv4 first. The protocol is passed on because asyncio sets TCP_NODELAY only if it is named.
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0])
    listener = socket.socket(family, kind, protocol)
    try:
        if sys.platform != "win32":  # There this would also admit a port that is in use.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except OSError as error:
        listener.close()
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error.strerror}.",
            "Check --host, or choose another --port; 0 takes any that is free.",
        ) from None
    return listener


def host_name(header: str) -> str | None:
    """The name or address in a Host header, without its port. None if it is malformed."""
    found = HOST.fullmatch(header.lower())
    return (found[1] or found[2]) if found else None


def allowed_names(host: str, others: Sequence[str]) -> list[str]:
    """`--host` and `--allow-host`, as they are compared with a request's Host header."""
    for name in others:
        if not host_name(name):
            raise InputError(
                f"--allow-host {name!r} is not a host name.", "Give one such as photos.example.com."
            )
    return [name for name in map(host_name, [host, *others]) if name]
