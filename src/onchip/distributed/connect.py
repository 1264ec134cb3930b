"""Starts `jax.distributed`, raising a clear error wherever JAX would abort the process.

JAX aborts the process, with a stack trace, the moment that connection closes.
"""

import atexit
import contextlib
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future

from onchip.core.errors import HardwareError, InputError
from onchip.core.notes import say
from onchip.core.shutdown import exit_now
from onchip.distributed import cluster, heartbeat
from onchip.distributed.cluster import ClusterSpec
from onchip.hardware.probe import jax_is_live


def relay(upstream: tuple[str, int], closed: Callable[[], None]) -> str:
    """A loopback address that leads to `upstream`. `closed` runs before JAX sees it close."""
    listener = socket.create_server(("127.0.0.1", 0))

    def serve() -> None:
        while True:
            near = listener.accept()[0]
            try:
                far = socket.create_connection(upstream, timeout=10)
            except OSError:
                near.close()  # Host 0 has not started yet, and JAX will try again.
                continue
            far.settimeout(None)
            done = threading.Event()
            _start(_pump, near, far, done, lambda: None)
            _start(_pump, far, near, done, closed)

    _start(serve)
    return f"127.0.0.1:{listener.getsockname()[1]}"


def _pump(
    source: socket.socket, sink: socket.socket, done: threading.Event, closed: Callable[[], None]
) -> None:
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.suppress(OSError):
        while block := source.recv(1 << 16):
            with contextlib.suppress(OSError):  # The other pump reports its own source.
                sink.sendall(block)
    if not done.is_set():
        done.set()
        closed()
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
    source.close()


def _start(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="onchip-relay", daemon=True).start()


def connect(hosts: ClusterSpec, coordinator_closed: Callable[[], None]) -> None:
    import jax

    if jax_is_live():
        raise InputError(
            "JAX has already started in this process, too early for it to join other hosts.",
            "Call onchip.train before anything else uses JAX.",
        )
    say(f"Host {hosts.index} of {hosts.count}: joining the others at {hosts.coordinator}.")
    jax.config.update("jax_enable_preemption_service", False)  # onchip handles SIGTERM itself.
    name = hosts.endpoint[0]
    address = hosts.coordinator if hosts.index == 0 else relay(hosts.endpoint, coordinator_closed)
    joining: Future[None] = Future()

    def join() -> None:
        try:
            jax.distributed.initialize(
                address,
                hosts.count,
                hosts.index,
                local_device_ids=hosts.gpus,
                cluster_detection_method="deactivate",
                initialization_timeout=2 * cluster.JOIN_S,
                heartbeat_timeout_seconds=int(3 * max(heartbeat.SILENCE_S, 30)),
                coordinator_bind_address=address if _is_loopback(name) else None,
            )
            joining.set_result(None)
        except Exception as error:
            joining.set_exception(error)

    if hosts.index == 0:
        _check_port(hosts)
    # From a thread, because JAX's wait ignores signals, and aborts the process when it runs out.
    threading.Thread(target=join, name="onchip-join", daemon=True).start()
    try:
        joining.result(cluster.JOIN_S)
    except TimeoutError:
        atexit.register(exit_now, HardwareError.exit_status)
        raise HardwareError(
            f"Not all {hosts.count} hosts joined at {hosts.coordinator} in {cluster.JOIN_S} s.",
            "Start the command on each, and check that they can reach that port of host 0.",
        ) from None
    except BaseException as failure:
        atexit.register(exit_now, 1 if isinstance(failure, Exception) else 75)
        raise


def _is_loopback(name: str) -> bool:
    return name in ("localhost", "::1") or name.startswith("127.")


def _check_port(hosts: ClusterSpec) -> None:
    """JAX crashes on a port that is taken."""
    name, port = hosts.endpoint
    try:
        socket.create_server(("127.0.0.1" if _is_loopback(name) else "", port)).close()
    except OSError as error:
        raise InputError(
            f"Host 0 cannot listen on port {port}: {error.strerror}.",
            "End the job that holds it, or give --coordinator another port.",
        ) from None
