"""`run`: decides on the TPU and the limits, and says what they cost before anything is rented."""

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
from onchip.cloud import find, gcloud, home, lease
from onchip.cloud.ledger import RESERVE_S, Ledger, Limits
from onchip.cloud.manage import Result, price_line
from onchip.cloud.node import GONE, Address, Node, service_type
from onchip.cloud.order import RemoteJob, inputs
from onchip.cloud.session import Session
from onchip.core.errors import InputError, OnchipError
from onchip.core.notes import say
from onchip.core.text import duration
from onchip.runs.folder import RunFolder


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


def run(
    order: RemoteJob, folder: Path, wish: TpuRequest, limits: Limits, *, dry_run: bool, detach: bool
) -> Result:
    ledger = Ledger.read(folder)
    if home.finished(folder) and not (ledger and ledger.hold):
        say(f"The run in {folder} has already finished.")
        return _result(folder, ledger)
    if ledger and ledger.hold:
        _check_same(ledger, order, wish, folder)
        node = gcloud.describe(ledger.address) if dry_run else None
    else:
        ledger, node = _choose(wish, order, ledger)
    _quote(ledger, wish, limits)
    if dry_run:
        return _rehearsal(ledger, node, order, folder)
    with home.held(folder), tempfile.TemporaryDirectory(prefix="onchip-") as scratch:
        session = Session(ledger, limits, order, folder, Path(scratch))
        try:
            with _sigterm_as_ctrl_c():
                session.run(detach)
        except KeyboardInterrupt:
            bills = f" {ledger.address.name} still bills." if ledger.hold else ""
            raise OnchipError(f"Stopped at once.{bills}", "To go on, repeat the command.") from None
        except OnchipError as error:
            error.result = _result(folder, ledger, session) if ledger.attempt else None
            raise
    return _result(folder, ledger, session)


def _choose(
    wish: TpuRequest, order: RemoteJob, earlier: Ledger | None
) -> tuple[Ledger, Node | None]:
    scope = find.scope(wish.project, wish.zone)
    job = earlier.job if earlier else uuid.uuid4().hex[:12]
    type = wish.type and service_type(wish.type)
    if type is None:
        node: Node | None = scope.one(wish.name, "To create a TPU, add --type, such as v5e-8.")
    else:
        node = scope.named(wish.name, scope.nodes()) if wish.name else None
    if node:
        _check_fits(node, type, wish.spot, job)
        address, type, spot = node.address, node.type, node.spot
    else:
        name = wish.name or f"onchip-{job}"
        address, spot = Address(scope.project, scope.zone_to_create_in(), name), wish.spot
    chosen: dict[str, Any] = {
        "arguments": order.arguments,
        "address": address,
        "type": type,
        "spot": spot,
        "may_create": node is None or node.job == job,
        "bucket": wish.bucket,
        "usd_per_hour": None,
    }
    return dataclasses.replace(earlier, **chosen) if earlier else Ledger(job=job, **chosen), node


def _check_fits(node: Node, type: str | None, spot: bool, job: str) -> None:
    name, other = node.address.name, "To create a TPU, give --type and no --name."
    if type not in (None, node.type) or (spot and not node.spot):
        kind = "spot" if node.spot else "on demand"
        raise InputError(f"{name} already exists, and is a {node.type} {kind}.", other)
    if node.job not in (None, job):
        raise InputError(
            f"{name} was created for another run, which will delete it when it ends.",
            f"To re-attach to that run, repeat its command. {other}",
        )
    if node.state in GONE and node.job is None:
        raise lease.beyond_repair(node)


def _check_same(ledger: Ledger, order: RemoteJob, wish: TpuRequest, folder: Path) -> None:
    address = ledger.address
    pairs = [
        (order.arguments, ledger.arguments),
        (wish.name, address.name),
        (wish.zone, address.zone),
        (wish.project, address.project),
        (wish.type and service_type(wish.type), ledger.type),
        (wish.spot or None, ledger.spot),
        (wish.bucket, ledger.bucket),
    ]
    if any(now not in (None, before) for now, before in pairs):
        kind = f"{ledger.type}{' spot' * ledger.spot} in {address.zone}"
        kind += f" that copies to {ledger.bucket or 'no bucket'}"
        raise InputError(
            f"The run in {folder} still holds {address.name}, a {kind}, and was started with: "
            + " ".join(word for word in ledger.arguments if word != "--"),
            "Repeat that command to re-attach; Ctrl-C then lets the TPU go. Or choose a new --out.",
        )


def _quote(ledger: Ledger, wish: TpuRequest, limits: Limits) -> None:
    listed = prices.lookup(ledger.type, spot=ledger.spot)
    source = None
    if wish.price is not None:
        ledger.usd_per_hour, source = wish.price, "from --price"
    elif listed and ledger.usd_per_hour in (None, listed.usd_per_hour):
        ledger.usd_per_hour, source = listed.usd_per_hour, listed.source
    usd = ledger.usd_per_hour
    if usd is None and limits.max_cost is not None:
        raise InputError(
            f"--max-cost needs a price, and none is known for {ledger.type}.",
            "Add --price with the US dollars that the whole TPU costs an hour.",
        )
    address, left = ledger.address, limits.seconds_left(ledger) + RESERVE_S
    if left <= RESERVE_S and not ledger.hold and not ledger.seconds:
        raise InputError(
            f"{limits.nearest(ledger)} buys {duration(left)} of a {ledger.type}, and the last "
            f"{RESERVE_S / 60:.0f} minutes are kept for saving and deleting.",
            "Raise it.",
        )
    say(price_line(ledger.type, ledger.spot, usd, source))
    say(f"TPU: {address.name}, a {ledger.type} in {address.zone}, project {address.project}.")
    most = "" if usd is None else f", or ${max(0, left) * usd / 3600:,.2f}"
    say(f"Limit: {limits.nearest(ledger)} leaves {duration(max(0, left))}{most}.")


def _rehearsal(ledger: Ledger, node: Node | None, order: RemoteJob, folder: Path) -> Result:
    address, found = ledger.address, inputs(order)
    ours = node is None or node.job == ledger.job
    create = gcloud.creation(address, ledger.type, ledger.spot, ledger.job)
    start, stop, delete = (gcloud.arguments_of(v, address) for v in ("start", "stop", "delete"))
    state = node.state if node else None
    before = [delete, create] if state in GONE else {None: [create], "STOPPED": [start]}.get(state)
    after = [delete] if ours else [stop] * (state == "STOPPED" or ledger.hold == "started")
    return {
        "dry_run": True,
        "path": str(folder),
        "commands": [" ".join(["gcloud", *words]) for words in (*(before or ()), *after)],
        "train": ["onchip", "train", *order.arguments],
        "send": {"files": len(found.files), "bytes": found.bytes},
        "tpu": _summary(ledger),
    }


def _result(folder: Path, ledger: Ledger | None, session: Session | None = None) -> Result:
    run = RunFolder(folder)
    record = run.as_result(run.record()) if run.holds_run() else {"path": str(folder)}
    if ledger is None:
        return record | {"tpu": None}
    left = session and (session.lease.outcome or ("running" if ledger.hold else None))
    if ledger.unsaved and left == "running":
        record["status"] = "running"
    extra = {"restarts": session.restarts if session else 0, "left": left}
    return record | {"tpu": _summary(ledger) | extra}


def _summary(ledger: Ledger) -> Result:
    seconds, usd = ledger.spent()
    return dataclasses.asdict(ledger.address) | {
        "type": ledger.type,
        "spot": ledger.spot,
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
