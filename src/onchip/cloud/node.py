"""A TPU VM: where it is, and what the service says of it."""

import dataclasses
import re
from typing import Any

from onchip.benchmarking import prices
from onchip.core.errors import InputError
from onchip.core.validation import require

LABEL = "onchip-job"
"""On every TPU that onchip creates. Its value is the id of the job that it was created for."""

RUNTIMES = {"v5e": "v2-alpha-tpuv5-lite", "v5p": "v2-alpha-tpuv5", "v6e": "v2-alpha-tpuv6e"}
OLDER_RUNTIME = "tpu-ubuntu2204-base"
GONE = ("PREEMPTED", "TERMINATED")
NOT_BILLED = ("STOPPED", "HIDDEN", *GONE)

_WORD = re.compile(r"[a-z0-9][a-z0-9_.:-]{0,99}", re.IGNORECASE | re.ASCII)
_BUCKET = re.compile(r"gs://[a-z0-9][\w.-]+(/[\w.-]+)*/?", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Address:
    project: str
    zone: str
    name: str

    def flags(self) -> list[str]:
        return [f"--zone={self.zone}", f"--project={self.project}"]

    def __str__(self) -> str:
        """As `onchip tpu` takes it."""
        return f"{self.name} --zone {self.zone} --project {self.project}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Node:
    address: Address
    type: str
    state: str
    health: str | None
    spot: bool
    queued: bool
    workers: int
    job: str | None
    created: str | None

    @classmethod
    def parse(cls, project: str, described: dict[str, Any]) -> "Node":
        """The service leaves out fields that are false or empty, and may add states."""
        *_, zone, _, name = described["name"].split("/")
        scheduling = described.get("schedulingConfig", {})
        networks = max(1, len(described.get("networkConfigs", ())))
        return cls(
            address=Address(project, zone, name),
            type=described.get("acceleratorType", "unknown"),
            state=described.get("state", "STATE_UNSPECIFIED"),
            health=described.get("health"),
            spot=bool(scheduling.get("spot") or scheduling.get("preemptible")),
            queued="queuedResource" in described,
            workers=max(1, len(described.get("networkEndpoints", ())) // networks),
            job=described.get("labels", {}).get(LABEL),
            created=described.get("createTime"),
        )

    @property
    def billing(self) -> bool:
        return self.state not in NOT_BILLED

    @property
    def why_unstoppable(self) -> str | None:
        if self.workers > 1:
            return "a pod cannot be stopped"
        if self.spot:
            return "a spot TPU cannot be stopped and started again"
        return "a queued resource cannot be stopped" if self.queued else None

    def delete_command(self) -> str:
        words = ("gcloud compute tpus tpu-vm delete", self.address.name, *self.address.flags())
        return " ".join(words)


def check_word(flag: str, value: str | None) -> None:
    """On Windows gcloud is a batch file, whose arguments no quoting can keep from the shell."""
    fits = value is None or (isinstance(value, str) and bool(_WORD.fullmatch(value)))
    require(fits, flag, value, "made of letters, digits and hyphens")


def check_bucket(bucket: str | None) -> None:
    fits = bucket is None or (isinstance(bucket, str) and bool(_BUCKET.fullmatch(bucket)))
    require(fits, "--bucket", bucket, "gs://BUCKET or gs://BUCKET/FOLDER, without odd characters")


def service_type(name: str) -> str:
    """A slice's name as the service spells it: v5e-8 is v5litepod-8."""
    if prices.tpu_slice(name) is None:
        raise InputError(
            f"{name!r} is not a TPU type that gcloud's tpu-vm commands can create.",
            "Give one such as v5e-1, v5e-8, v6e-4, v4-8, v5p-16 or v3-8.",
        )
    return name.strip().lower().removeprefix("tpu-").replace("v5e-", "v5litepod-")


def runtime_for(type: str) -> str:
    found = prices.tpu_slice(type)
    return RUNTIMES.get(found.generation, OLDER_RUNTIME) if found else OLDER_RUNTIME
