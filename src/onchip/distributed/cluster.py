"""Which hosts make up the job (by flags, Slurm or a TPU pod's list), and connecting to them."""

import atexit
import contextlib
import dataclasses
import os
import re
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future

from onchip._jax_compat import detect_cluster, jax_is_live
from onchip.core.shutdown import exit_now
from onchip.hardware.diagnose import expected_platform, visible_gpus
from onchip.hardware.facts import Facts
from onchip.runtime.errors import HardwareError, InputError, Interrupted, require
from onchip.runtime.notes import say

JOIN_S = 300
# Longer than onchip's own heartbeat timeout, because JAX aborts the process when this one runs out.
JAX_HEARTBEAT_TIMEOUT_S = 135
SLURM = ("SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")


@dataclasses.dataclass(frozen=True)
class ClusterSpec:
    coordinator: str
    """Where host 0 listens."""
    count: int
    index: int
    gpus: Sequence[int] | None = None
    """This process's GPUs, where it shares its machine with others of the job."""

    @property
    def endpoint(self) -> tuple[str, int]:
        name, _, port = self.coordinator.rpartition(":")
        return name.strip("[]"), int(port)


def from_flags(coordinator: str | None, count: int | None, index: int | None) -> ClusterSpec | None:
    if coordinator is None and index is None and count in (None, 1):
        return None
    if coordinator is None or count is None or index is None:
        raise InputError(
            "--coordinator, --hosts and --host-index go together.",
            "Give all three on each host, as in --coordinator HOST:8476 --hosts 2 --host-index 0.",
        )
    port = re.fullmatch(r"(?:[\w.-]+|\[[0-9a-fA-F:.]+\]):([0-9]{1,5})", coordinator)
    require(bool(port and 0 < int(port[1]) < 65_536), "--coordinator", coordinator, "HOST:PORT")
    require(count >= 1, "--hosts", count, "at least 1")
    require(0 <= index < count, "--host-index", index, f"from 0 to {count - 1}")
    return ClusterSpec(coordinator, count, index) if count > 1 else None


def may_be_detected(facts: Facts, device: str) -> bool:
    """False where `detect`, which imports JAX, would certainly find nothing."""
    return _in_slurm(os.environ) or expected_platform(facts, device) == "tpu"


def detect(facts: Facts, device: str) -> ClusterSpec | None:
    """The hosts that Slurm or a TPU pod lists, or None if there is only this one."""
    kinds = ["SlurmCluster"] if _in_slurm(os.environ) else []
    kinds += ["GkeTpuCluster", "GceTpuCluster"] if expected_platform(facts, device) == "tpu" else []
    if not (found := detect_cluster(kinds, JOIN_S)):
        return None
    gpus = slurm_gpus(os.environ, len(visible_gpus(facts))) if found.kind == "slurm" else None
    return ClusterSpec(found.coordinator, found.process_count, found.process_id, gpus)


def _in_slurm(env: Mapping[str, str]) -> bool:
    return all(name in env for name in SLURM) and env["SLURM_NTASKS"] != "1"


def slurm_gpus(env: Mapping[str, str], visible: int) -> list[int] | None:
    """The tasks of a node share out its GPUs. JAX would give each one, and leave the rest idle."""
    nodes = int(env.get("SLURM_STEP_NUM_NODES", env["SLURM_NTASKS"]))
    tasks = -(-int(env["SLURM_NTASKS"]) // nodes)
    bound = "SLURM_GPUS_PER_TASK" in env or "per_task" in env.get("SLURM_TRES_BIND", "")
    if tasks == 1 or bound or visible < tasks:
        return None
    share = visible // tasks
    return [int(env["SLURM_LOCALID"]) * share + offset for offset in range(share)]


def connect(hosts: ClusterSpec, coordinator_closed: Callable[[], None]) -> None:
    """Start `jax.distributed`, raising a clear error wherever JAX would abort the process."""
    import jax

    if jax_is_live():
        raise InputError(
            "JAX has already started in this process, too early for it to join other hosts.",
            "Call onchip.train before anything else uses JAX.",
        )
    say(f"Host {hosts.index} of {hosts.count}: joining the others at {hosts.coordinator}.")
    jax.config.update("jax_enable_preemption_service", False)  # onchip handles SIGTERM itself.
    name = hosts.endpoint[0]
    address = hosts.coordinator if hosts.index == 0 else _relay(hosts.endpoint, coordinator_closed)
    joining: Future[None] = Future()

    def join() -> None:
        try:
            jax.distributed.initialize(
                address,
                hosts.count,
                hosts.index,
                local_device_ids=hosts.gpus,
                cluster_detection_method="deactivate",
                initialization_timeout=2 * JOIN_S,
                heartbeat_timeout_seconds=JAX_HEARTBEAT_TIMEOUT_S,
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
        joining.result(JOIN_S)
    except TimeoutError:
        atexit.register(exit_now, HardwareError.exit_status)
        raise HardwareError(
            f"Not all {hosts.count} hosts joined at {hosts.coordinator} in {JOIN_S} s.",
            "Start the command on each, and check that they can reach that port of host 0.",
        ) from None
    except BaseException as failure:
        atexit.register(exit_now, 1 if isinstance(failure, Exception) else Interrupted.exit_status)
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


def _relay(upstream: tuple[str, int], closed: Callable[[], None]) -> str:
    """A loopback address that leads to `upstream`. `closed` runs before JAX sees it close.

    JAX aborts the process, with a stack trace, as soon as its connection to host 0 closes. Its
    client's callback for that event crashes when it is a Python function.
    """
    listener = socket.create_server(("127.0.0.1", 0))

    def serve() -> None:
        while True:
            local = listener.accept()[0]
            try:
                remote = socket.create_connection(upstream, timeout=10)
            except OSError:
                local.close()  # Host 0 has not started yet, and JAX will try again.
                continue
            remote.settimeout(None)
            done = threading.Event()
            _start_thread(_forward, local, remote, done, lambda: None)
            _start_thread(_forward, remote, local, done, closed)

    _start_thread(serve)
    return f"127.0.0.1:{listener.getsockname()[1]}"


def _forward(
    source: socket.socket, sink: socket.socket, done: threading.Event, closed: Callable[[], None]
) -> None:
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.suppress(OSError):
        while block := source.recv(1 << 16):
            with contextlib.suppress(OSError):  # The other direction reports its own source.
                sink.sendall(block)
    if not done.is_set():
        done.set()
        closed()
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
    source.close()


def _start_thread(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="onchip-relay", daemon=True).start()
