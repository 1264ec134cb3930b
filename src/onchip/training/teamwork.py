"""How the hosts of one job come to start from the same place, with no shared disk."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.numpy
import xxhash

from onchip.core.errors import InputError
from onchip.distributed.group import ProcessGroup
from onchip.runs import formats
from onchip.runs.folder import Checkpoint, Record
from onchip.runs.writer import RunWriter, claim


class Scratch(RunWriter):
    """What a host other than 0 writes to. It is thrown away."""

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        pass


@contextlib.contextmanager
def claimed(
    team: ProcessGroup, out: Any, resume: bool
) -> Iterator[tuple[RunWriter, Record | None]]:
    """The run's folder, which host 0 alone holds, and the record of the run already in it."""
    if team.leads:
        with claim(out, resume) as writer:
            earlier = writer.record() if writer.holds_run() else None
            team.gather([writer.location, earlier])
            yield writer, earlier
        return
    location, earlier = team.gather(None)[0]
    with tempfile.TemporaryDirectory(prefix="onchip-") as scratch:
        yield Scratch(Path(scratch), location), earlier


def check_same_job(team: ProcessGroup, parts: dict[str, Any]) -> None:
    """`parts` are what every host must have alike, under the words that name them."""
    digests = {name: xxhash.xxh3_64_hexdigest(repr(part).encode()) for name, part in parts.items()}
    first, *others = team.gather(digests)
    for host, theirs in enumerate(others, start=1):
        if differing := [name for name in first if first[name] != theirs.get(name)]:
            team.parting = True
            raise InputError(
                f"Hosts 0 and {host} differ in their {' and '.join(differing)}.",
                "Give every host the same command and data. For separate runs, add --hosts 1.",
            )


def shared_start(team: ProcessGroup, start: Any) -> Any:
    """Host 0's checkpoint, or its first (params, statistics)."""
    if team.count == 1:
        return start
    header, flat = None, {}
    if isinstance(start, Checkpoint):
        header, flat = {"step": start.step, "header": start.header}, start.tensors
    elif team.leads:
        flat = formats.add_prefix("params", start[0]) | formats.add_prefix("statistics", start[1])
    header = team.gather(header)[0]
    content = safetensors.numpy.save({name: value.copy(order="C") for name, value in flat.items()})
    flat = safetensors.numpy.load(team.broadcast(content if team.leads else b""))
    if header:
        return Checkpoint(**header, tensors=flat)
    return formats.strip_prefix("params", flat), formats.strip_prefix("statistics", flat)
