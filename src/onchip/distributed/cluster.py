"""Which hosts make up the job: by flags, by Slurm, or by a TPU pod's own list."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from onchip.core.errors import InputError
from onchip.core.validation import require
from onchip.hardware.diagnose import expected_platform
from onchip.hardware.diagnose_gpu import visible_gpus
from onchip.hardware.facts import Facts

JOIN_S = 300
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
    """Whether `found` is worth its import of JAX."""
    return _in_slurm(os.environ) or expected_platform(facts, device) == "tpu"


def detect(facts: Facts, device: str) -> ClusterSpec | None:
    # JAX has no public way to ask how many hosts there are without also joining them.
    from jax._src import clusters

    on_tpu = expected_platform(facts, device) == "tpu"
    kinds: list[Any] = [clusters.SlurmCluster] if _in_slurm(os.environ) else []
    kinds += [clusters.GkeTpuCluster, clusters.GceTpuCluster] if on_tpu else []
    for kind in kinds:
        try:
            if not kind.is_env_present():
                continue
        except (OSError, ImportError):
            continue  # No metadata server. If this is a pod all the same, `Team.check` says so.
        if (count := kind.get_process_count()) == 1:
            return None
        address = kind.get_coordinator_address(JOIN_S, os.environ.get("JAX_COORDINATOR_PORT"))
        gpus = slurm_gpus(os.environ, len(visible_gpus(facts))) if kind.name == "slurm" else None
        return ClusterSpec(address, count, kind.get_process_id(), gpus)
    return None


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
