"""`tpu run`: chooses the TPU and states its price before anything is rented, then runs the job."""

import contextlib
import dataclasses
import signal
import tempfile
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onchip.benchmarking import prices
from onchip.cloud import download, gcloud, lifecycle, shutdown
from onchip.cloud.gcloud import Address, Node
from onchip.cloud.job import RemoteJob
from onchip.cloud.ledger import RESERVE_S, Ledger, Limits
from onchip.cloud.lifecycle import Result, Scope
from onchip.cloud.session import Session
from onchip.core.text import duration
from onchip.runs.folder import RunFolder
from onchip.runtime.errors import InputError, OnchipError
from onchip.runtime.notes import say, warn


@dataclasses.dataclass(frozen=True, kw_only=True)
class TpuRequest:
    """The flags that choose the TPU."""

    name: str | None
    type: str | None
    spot: bool
    zone: str | None
    project: str | None
    price: float | None
    bucket: str | None


def run_job(
    job: RemoteJob,
    folder: Path,
    request: TpuRequest,
    limits: Limits,
    *,
    dry_run: bool,
    detach: bool,
) -> Result:
    """Train on a TPU, or re-attach to the training that an earlier command began.

    Args:
        job: What to train.
        folder: The run's folder on this computer.
        request: Which TPU to use or create.
        limits: --max-hours and --max-cost.
        dry_run: Only say what would be done.
        detach: Return once training has begun.

    Returns:
        The run's record, with the TPU and its cost under `tpu`.
    """
    ledger = Ledger.read(folder)
    if download.is_finished(folder) and not (ledger and ledger.acquired):
        say(f"The run in {folder} has already finished.")
        return _result(folder, ledger)
    if ledger and ledger.acquired:
        _check_same_command(ledger, job, request, folder)
        node = gcloud.describe(ledger.address) if dry_run or limits.max_cost else None
    else:
        gcloud.check_host_keys_may_be_accepted()
        ledger, node = _choose_tpu(request, job, ledger)
    price_source = _set_price(ledger, request.price)
    _check_limits(ledger, limits)
    if limits.max_cost is not None:
        shutdown.check_cost_limit_can_hold(ledger, node)
    _announce(ledger, price_source, limits, job)
    if dry_run:
        return _dry_run_result(ledger, node, job, folder)
    with download.locked(folder), tempfile.TemporaryDirectory(prefix="onchip-") as scratch:
        session = Session(ledger, limits, job, folder, Path(scratch))
        try:
            with _sigterm_as_ctrl_c():
                session.run(detach)
        except KeyboardInterrupt:
            bills = f" {ledger.address.name} still bills." if ledger.acquired else ""
            raise OnchipError(f"Stopped at once.{bills}", "To go on, repeat the command.") from None
        except OnchipError as error:
            error.result = _result(folder, ledger, session) if ledger.attempt else None
            raise
    return _result(folder, ledger, session)


def _choose_tpu(
    request: TpuRequest, job: RemoteJob, earlier: Ledger | None
) -> tuple[Ledger, Node | None]:
    """The job's ledger, and its TPU if that exists already."""
    scope = Scope.from_flags(request.project, request.zone)
    job_id = earlier.job if earlier else uuid.uuid4().hex[:12]
    type = request.type and gcloud.accelerator_type(request.type)
    if type is None:
        node: Node | None = scope.one(request.name, "To create a TPU, add --type, such as v5e-8.")
    else:
        node = lifecycle.find_named(request.name, scope.nodes()) if request.name else None
    if node:
        _check_usable(node, type, request.spot, job_id)
        address, type, spot = node.address, node.type, node.spot
    else:
        name = request.name or f"onchip-{job_id}"
        address, spot = Address(scope.project, scope.zone_to_create_in(), name), request.spot
    chosen: dict[str, Any] = {
        "arguments": job.arguments,
        "address": address,
        "type": type,
        "spot": spot,
        "may_create": node is None or node.job == job_id,
        "bucket": request.bucket,
        "usd_per_hour": None,
        "price_given": False,
    }
    return dataclasses.replace(earlier, **chosen) if earlier else Ledger(job=job_id, **chosen), node


def _check_usable(node: Node, type: str | None, spot: bool, job_id: str) -> None:
    name, create = node.address.name, "To create a TPU, give --type and no --name."
    if type not in (None, node.type) or (spot and not node.spot):
        kind = "spot" if node.spot else "on demand"
        raise InputError(f"{name} already exists, and is a {node.type} {kind}.", create)
    if node.job not in (None, job_id):
        raise InputError(
            f"{name} was created for another run, which will delete it when it ends.",
            f"To re-attach to that run, repeat its command. {create}",
        )
    if node.terminated and node.job is None:
        raise lifecycle.terminated_error(node)


def _check_same_command(ledger: Ledger, job: RemoteJob, request: TpuRequest, folder: Path) -> None:
    address = ledger.address
    pairs = [
        (job.arguments, ledger.arguments),
        (request.name, address.name),
        (request.zone, address.zone),
        (request.project, address.project),
        (request.type and gcloud.accelerator_type(request.type), ledger.type),
        (request.spot or None, ledger.spot),
        (request.bucket, ledger.bucket),
    ]
    if any(now not in (None, before) for now, before in pairs):
        kind = f"{ledger.type}{' spot' * ledger.spot} in {address.zone}"
        kind += f" that copies to {ledger.bucket_address}"
        raise InputError(
            f"The run in {folder} still uses {address.name}, a {kind}, and was started with: "
            + " ".join(word for word in ledger.arguments if word != "--"),
            "Repeat that command to re-attach; Ctrl-C then releases the TPU. "
            "Or choose a new --out.",
        )


def _set_price(ledger: Ledger, given: float | None) -> str | None:
    """Put the hourly price in the ledger, and return where it is from."""
    if given is not None:
        ledger.usd_per_hour, ledger.price_given = given, True
    if ledger.price_given:
        return "from --price"
    # Spot prices change, and can be well above the listed ones. The on-demand price bounds them.
    listed = prices.lookup(ledger.type, zone=ledger.address.zone)
    if listed and listed.usd_per_hour >= (ledger.usd_per_hour or 0):
        ledger.usd_per_hour = listed.usd_per_hour
        return listed.source
    return None


def _check_limits(ledger: Ledger, limits: Limits) -> None:
    if ledger.usd_per_hour is None and limits.max_cost is not None:
        raise InputError(
            f"--max-cost needs a price, and none is known for {ledger.type}.",
            "Add --price with the US dollars that the whole TPU costs an hour.",
        )
    left = limits.seconds_left(ledger)
    if left <= RESERVE_S and not ledger.acquired and not ledger.seconds:
        raise InputError(
            f"{limits.nearest(ledger)} buys {duration(left)} of a {ledger.type}, and the last "
            f"{RESERVE_S / 60:.0f} minutes are kept for saving and deleting.",
            "Raise it.",
        )


def _announce(ledger: Ledger, price_source: str | None, limits: Limits, job: RemoteJob) -> None:
    address, usd, left = ledger.address, ledger.usd_per_hour, max(0, limits.seconds_left(ledger))
    say(lifecycle.price_line(ledger.type, ledger.spot, usd, price_source))
    if ledger.spot and usd is not None and not ledger.price_given:
        say("A spot TPU costs less, at a rate that changes. To count today's, give it as --price.")
    say(f"TPU: {address.name}, a {ledger.type} in {address.zone}, project {address.project}.")
    whose = "" if ledger.bucket else ", a bucket that is created for this run and removed after it"
    say(f"Checkpoints: copied to {ledger.bucket_address}{whose}.")
    most = "" if usd is None else f", or ${left * usd / 3600:,.2f}"
    say(f"Limit: {limits.nearest(ledger)} leaves {duration(left)}{most}.")
    minutes = job.options.get("minutes")
    if minutes and not ledger.attempt and minutes * 60 > left - RESERVE_S:
        warn(f"That limit will interrupt the run before --minutes {minutes:g} have passed.")


def _dry_run_result(ledger: Ledger, node: Node | None, job: RemoteJob, folder: Path) -> Result:
    address, inputs = ledger.address, job.inputs()
    create = gcloud.create_command(address, ledger.type, ledger.spot, ledger.job)
    start, stop, delete = (gcloud.command(verb, address) for verb in ("start", "stop", "delete"))
    if node is None or node.terminated:
        commands = [delete, create] if node else [create]
    else:
        commands = [start] if node.state == "STOPPED" else []
    if node is None or node.job == ledger.job:
        commands.append(delete)
    elif node.state == "STOPPED" or ledger.acquired == "started":
        commands.append(stop)
    return {
        "dry_run": True,
        "path": str(folder),
        "commands": [" ".join(["gcloud", *words]) for words in commands],
        "train": ["onchip", "train", *job.arguments],
        "send": {"files": len(inputs.files), "bytes": inputs.bytes},
        "tpu": _tpu_summary(ledger),
    }


def _result(folder: Path, ledger: Ledger | None, session: Session | None = None) -> Result:
    run = RunFolder(folder)
    record = run.as_result(run.record()) if run.holds_run() else {"path": str(folder)}
    if ledger is None:
        return record | {"tpu": None}
    left = session and (session.provisioner.final_state or ("running" if ledger.acquired else None))
    if ledger.unsaved and left == "running":
        record["status"] = "running"
    extra = {"restarts": session.restarts if session else 0, "left": left}
    return record | {"tpu": _tpu_summary(ledger) | extra}


def _tpu_summary(ledger: Ledger) -> Result:
    seconds, usd = ledger.spent()
    return dataclasses.asdict(ledger.address) | {
        "type": ledger.type,
        "spot": ledger.spot,
        "bucket": ledger.bucket_address,
        "usd_per_hour": ledger.usd_per_hour,
        "seconds": round(seconds, 1),
        "usd": None if ledger.usd_per_hour is None else round(usd, 4),
    }


@contextlib.contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
