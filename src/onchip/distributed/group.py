"""The hosts of a job, and the small exchanges by which they agree. One host is a team too."""

import atexit
import contextlib
import itertools
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from onchip.core.errors import HardwareError, OnchipError
from onchip.core.shutdown import exit_now
from onchip.distributed import cluster, heartbeat
from onchip.distributed.cluster import ClusterSpec
from onchip.distributed.connect import connect
from onchip.distributed.heartbeat import HeartbeatMonitor

BROKEN_EXCHANGE = re.compile(r"gloo|nccl|connection (closed|reset)|socket closed", re.IGNORECASE)

_jobs = itertools.count()
_lookouts: list[HeartbeatMonitor] = []


class ProcessGroup:
    def __init__(self) -> None:
        self.index, self.count = 0, 1
        self._store: Any = None
        self._prefix = ""
        self._meetings = itertools.count()
        self.ending_together = False
        """Set once every host knows that the job ends, so that none need be told."""

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def join(self, hosts: ClusterSpec | None) -> None:
        """Call before JAX starts its devices. A program that joined by itself needs no roster."""
        from jax._src.distributed import global_state  # Its key-value store has no public name.

        if hosts and not global_state.client:
            connect(hosts, _coordinator_closed)
        if global_state.num_processes > 1:
            self.index, self.count = global_state.process_id, global_state.num_processes
            self._store, self._prefix = global_state.client, f"onchip/{next(_jobs)}"
            self._store.wait_at_barrier(f"{self._prefix}/joined", cluster.JOIN_S * 1000)
            _lookouts[:] = [HeartbeatMonitor(self._store, self._prefix, self.index, self.count)]

    def check(self, hosts_of_devices: int) -> None:
        if hosts_of_devices != self.count:
            raise HardwareError(
                f"The devices belong to {hosts_of_devices} hosts, and {self.count} took part.",
                "Start the command on each host, with --coordinator, --hosts and --host-index.",
            )

    def gather(self, value: Any) -> list[Any]:
        """Each host's JSON value, in order. Every host must call this equally often."""
        if self.count == 1:
            return [value]
        meeting = next(self._meetings)
        here = f"{self._prefix}/meetings/{meeting}"
        self._store.key_value_set(f"{here}/{self.index:06d}", json.dumps(value))
        if not self.is_main:
            return list(json.loads(self._get(f"{here}/all")))
        values = [json.loads(self._get(f"{here}/{host:06d}")) for host in range(self.count)]
        self._store.key_value_set(f"{here}/all", json.dumps(values))
        self._store.key_value_delete(f"{self._prefix}/meetings/{meeting - 1}")
        return values

    def broadcast(self, content: bytes) -> bytes:
        """Host 0's bytes, sent over the devices' own links."""
        import numpy as np
        from jax.experimental.multihost_utils import broadcast_one_to_all

        size = self.gather(len(content))[0]
        words = np.frombuffer(content.ljust(size + -size % 4, b"\0"), np.uint32)
        return np.asarray(broadcast_one_to_all(words, self.is_main), np.uint32).tobytes()[:size]

    @contextlib.contextmanager
    def sharing_failures(self) -> Iterator[None]:
        """If the block fails on one host, the others end too, and say why."""
        try:
            yield
        except BaseException as failure:
            if self.count == 1:
                raise
            if not self.ending_together:
                self._fail(failure)
            self._part()
            raise
        if self.count > 1:
            self._part()

    def _part(self) -> None:
        self.gather(None)
        _lookouts.pop().stop()

    def _fail(self, failure: BaseException) -> None:
        own = failure if isinstance(failure, OnchipError) else OnchipError(repr(failure)[:300])
        told = OnchipError(f"Host {self.index} stopped. {own.cause}", own.fix)
        if own is not failure and BROKEN_EXCHANGE.search(str(failure)):
            told = own = heartbeat.lost("the link to another host")
        told.exit_status = own.exit_status
        _lookouts[0].announce(told)
        # At exit JAX would wait for the others, and abort when they do not come.
        atexit.register(exit_now, own.exit_status, 3 * heartbeat.BEAT_S * self.is_main)
        if told is own:
            raise own from failure
        raise failure

    def _get(self, key: str) -> str:
        while True:  # In short waits, between which Python can handle a signal.
            try:
                return str(self._store.blocking_key_value_get(key, 1000))
            except RuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise


def joined_already() -> bool:
    jax = sys.modules.get("jax")
    return bool(jax and jax.distributed.is_initialized())


def _coordinator_closed() -> None:
    for watching in _lookouts:
        watching.coordinator_closed()
