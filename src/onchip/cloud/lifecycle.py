"""Finds, creates, starts, stops and deletes TPUs: on the user's command, or for a job."""

import contextlib
import dataclasses
import time
from pathlib import Path
from typing import Any, Literal

from onchip.benchmarking import prices
from onchip.cloud import gcloud, shutdown
from onchip.cloud.gcloud import Address, GcloudError, Node
from onchip.cloud.ledger import Acquired, Ledger, Limits
from onchip.runtime.errors import HardwareError, InputError, suggest
from onchip.runtime.notes import say, warn

POLL_S = 10.0
STATE_CHANGE_TIMEOUT_S = 1800.0

Result = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Scope:
    """The project and zone in which to look for TPUs."""

    project: str
    zone: str | None
    """From --zone. Without it, all zones are searched."""
    default_zone: str | None

    @classmethod
    def from_flags(cls, project: str | None, zone: str | None) -> "Scope":
        """Complete --project and --zone from gcloud's configuration."""
        gcloud.check_name("--project", project)
        gcloud.check_name("--zone", zone)
        defaults = (None, None) if project and zone else gcloud.default_project_and_zone()
        if not (project := project or defaults[0]):
            raise InputError(
                "gcloud has no default project.",
                "Add --project, or run `gcloud config set project PROJECT`.",
            )
        return cls(project, zone, defaults[1])

    def nodes(self) -> list[Node]:
        return gcloud.list_nodes(self.project, self.zone)

    def zone_to_create_in(self) -> str:
        if zone := self.zone or self.default_zone:
            return zone
        raise InputError(
            "There is no zone to create the TPU in.",
            "Add --zone, or run `gcloud config set compute/zone ZONE`.",
        )

    def one(self, name: str | None, hint: str = "") -> Node:
        """The TPU called `name`, or without a name the only one. `hint` is added to errors."""
        nodes = self.nodes()
        names = [node.address.name for node in nodes]
        where = f"project {self.project}" + (f", zone {self.zone}" if self.zone else "")
        if name is None and len(nodes) > 1:
            fix = f"Name one: {', '.join(names)}. {hint}"
            raise InputError(f"There are {len(nodes)} TPU VMs in {where}.", fix.strip())
        if found := find_named(name or "".join(names), nodes):
            return found
        fix = suggest(name, names) if name and names else "Check --project and --zone."
        missing = f"TPU VM named {name}" if name else "TPU VM"
        raise InputError(f"There is no {missing} in {where}.", f"{fix} {hint}".strip())


def find_named(name: str, nodes: list[Node]) -> Node | None:
    found = [node for node in nodes if node.address.name == name]
    if len(found) > 1:
        zones = " and ".join(node.address.zone for node in found)
        raise InputError(f"There is a TPU named {name} in each of {zones}.", "Add --zone.")
    return found[0] if found else None


def wait_until_stable(address: Address) -> Node | None:
    """The TPU once its state has stopped changing, or None if it no longer exists."""
    deadline, shown = time.monotonic() + STATE_CHANGE_TIMEOUT_S, None
    while (node := gcloud.describe(address)) and not node.stable:
        if time.monotonic() >= deadline:
            minutes = STATE_CHANGE_TIMEOUT_S / 60
            raise HardwareError(
                f"{address.name} is still {node.state} after {minutes:.0f} minutes.",
                "Try again later. `onchip tpu list` shows its state.",
            )
        if node.state != shown:
            say(f"Waiting for {address.name}, which is {(shown := node.state)}.")
        time.sleep(POLL_S)
    return node


def terminated_error(node: Node) -> HardwareError:
    return HardwareError(
        f"{node.address.name} is {node.state}, and can only be deleted and created again.",
        f"Run `{node.delete_command()}`. "
        "`onchip tpu run --type TYPE --spot` creates a TPU that it replaces by itself.",
    )


def price_line(type: str, spot: bool, usd_per_hour: float | None, source: str | None) -> str:
    what = f"{type} {'spot' if spot else 'on demand'}"
    if usd_per_hour is None:
        return f"Price: not known for {what}."
    return f"Price: ${usd_per_hour:,.2f} an hour ({source or what})."


def list_tpus(scope: Scope) -> Result:
    return {"project": scope.project, "zone": scope.zone, "tpus": list(map(_row, scope.nodes()))}


def start(scope: Scope, name: str | None, dry_run: bool) -> Result:
    node = _stable(scope.one(name), dry_run)
    if node.terminated:
        raise terminated_error(node)
    price = prices.lookup(node.type, spot=node.spot, zone=node.address.zone)
    usd, source = (price.usd_per_hour, price.source) if price else (None, None)
    say(price_line(node.type, node.spot, usd, source))
    return _change(node, "start" if node.state == "STOPPED" else None, dry_run)


def stop(scope: Scope, name: str | None, delete: bool, dry_run: bool) -> Result:
    node = scope.one(name)
    name = node.address.name
    if delete and node.job is None:
        raise InputError(
            f"onchip did not create {name}, so it does not delete it.",
            f"If you are sure, run `{node.delete_command()}`.",
        )
    node = _stable(node, dry_run)
    if not delete and node.billing and (why := node.why_unstoppable):
        command = f"onchip tpu stop {node.address} --delete" if node.job else node.delete_command()
        raise InputError(
            f"{name} still bills: {why}.", f"To delete it and its disk, run `{command}`."
        )
    return _change(node, "delete" if delete else "stop" if node.billing else None, dry_run)


def _row(node: Node) -> Result:
    price = prices.lookup(node.type, spot=node.spot, zone=node.address.zone)
    return {
        "name": node.address.name,
        "zone": node.address.zone,
        "project": node.address.project,
        "type": node.type,
        "spot": node.spot,
        "workers": node.workers,
        "state": node.state,
        "health": node.health,
        "created": node.created,
        "billing": node.billing,
        "usd_per_hour": price and price.usd_per_hour,
        "created_by_onchip": node.job is not None,
    }


def _stable(node: Node, dry_run: bool) -> Node:
    return node if dry_run or node.stable else _existing(node.address)


def _existing(address: Address) -> Node:
    if node := wait_until_stable(address):
        return node
    raise InputError(f"{address.name} has been deleted.", "`onchip tpu list` shows what is left.")


def _change(node: Node, verb: str | None, dry_run: bool) -> Result:
    if verb is None:
        return _row(node) | {"commands": []}
    arguments = gcloud.command(verb, node.address)
    done = {"commands": [" ".join(["gcloud", *arguments])], "dry_run": dry_run}
    if dry_run:
        return _row(node) | done
    say(f"Asking gcloud to {verb} {node.address.name}. This can take a few minutes.")
    gcloud.operate(arguments)
    if verb == "delete":
        return _row(node) | done | {"state": "DELETED", "billing": False}
    return _row(_existing(node.address)) | done


class Provisioner:
    """Gets a job its TPU, returns the TPU to its earlier state, and keeps the ledger current."""

    def __init__(self, ledger: Ledger, limits: Limits, folder: Path) -> None:
        self._ledger, self._limits, self._folder = ledger, limits, folder
        self._name = ledger.address.name
        self.final_state: Literal["deleted", "stopped", "running"] | None = None
        self._unobserved: tuple[float, float] | None = None
        """A period that was counted as billed, at some point of which the TPU stopped."""

    def acquire(self) -> Node | None:
        """Create, replace or start the TPU as needed. Returns None if it was lost at once."""
        ledger = self._ledger
        node = wait_until_stable(ledger.address)
        if node and node.terminated:
            self.mark_lost()
            if node.job != ledger.job:
                raise terminated_error(node)
            self._operate("delete", "Deleting")
            node = None
        if node is None:
            self.mark_lost()
            self._create()
        elif node.state == "STOPPED":
            self._mark_acquired("created" if node.job == ledger.job else "started")
            self._start(node)
        else:
            created, started = node.job == ledger.job, ledger.acquired == "started"
            self._mark_acquired("created" if created else "started" if started else "found")
            self._update_script(node)
            return node
        node = wait_until_stable(ledger.address)
        return node if node and node.state == "READY" else None

    def refresh(self) -> Node | None:
        """Look the TPU up, and stop counting its cost if it is off."""
        node = wait_until_stable(self._ledger.address)
        if (since := self._ledger.billing_since) and not (node and node.billing):
            self._unobserved = since, time.time()
            self._ledger.set_billing(False)
            with contextlib.suppress(GcloudError):  # Without the log, the whole period counts.
                if ending := gcloud.logged_ending(self._ledger.address):
                    self.refund_after(ending.time)
        return node

    def refund_after(self, end: float | None) -> None:
        """Correct the ledger with the time at which the unobserved TPU was shut down, if known."""
        if self._unobserved and end and end >= self._unobserved[0]:
            self._ledger.refund(self._unobserved[1] - end)
            self._unobserved = None

    def mark_lost(self) -> None:
        """Record that the TPU and its disk no longer exist."""
        self._ledger.unsaved, self._unobserved = False, None
        self._ledger.set_billing(False)
        self._ledger.write(self._folder)

    def release(self) -> None:
        """Never deletes work that has no verified copy, nor a TPU without the job's label."""
        ledger = self._ledger
        node = wait_until_stable(ledger.address)
        only_copy = ledger.unsaved and node is not None and not node.terminated
        if node and ledger.acquired == "started" and not node.has_users_script:
            self._remove_script(node)
        if node is None:
            self.final_state = "deleted"
        elif node.job == ledger.job and not only_copy:
            self._operate("delete", "Deleting")
            self.final_state = "deleted"
        elif not node.billing:
            self.final_state = "stopped"
        elif (ledger.acquired == "started" or node.job == ledger.job) and not node.why_unstoppable:
            self._operate("stop", "Stopping")
            self.final_state = "stopped"
        else:
            self.final_state = "running"
            why = "it holds the only copy of the run" if only_copy else "it was already running"
            then = " It deletes itself once the bucket has the run." * (node.job == ledger.job)
            warn(f"{self._name} is left running, and still bills, because {why}.{then}")
        ledger.set_billing(ledger.unsaved and self.final_state == "running")
        if not ledger.unsaved:
            ledger.acquired = None
        ledger.write(self._folder)

    def _create(self) -> None:
        ledger = self._ledger
        if not ledger.may_create:
            raise HardwareError(f"{self._name} no longer exists.", "Add --type to create a TPU.")
        self._mark_acquired("created")
        say(f"Creating {self._name}. This takes a few minutes.")
        command = gcloud.create_command(ledger.address, ledger.type, ledger.spot, ledger.job)
        gcloud.operate(command, {gcloud.SCRIPT_FILE: self._script()})

    def _script(self) -> str:
        return shutdown.startup_script(self._ledger, self._limits.shutdown_time(self._ledger))

    def _update_script(self, node: Node) -> None:
        """Give the TPU a startup script with the present limits, if the job may shut it down."""
        may_shut_down = shutdown.commands(self._ledger, node)
        if may_shut_down and not node.has_users_script and node.startup_script != self._script():
            gcloud.set_startup_script(node.address, self._script())

    def _remove_script(self, node: Node) -> None:
        try:
            if node.startup_script:
                gcloud.operate(gcloud.remove_script_command(node.address))
        except GcloudError as error:
            warn(f"{self._name} will stop itself once more after its next start: {error.cause}")

    def _start(self, node: Node) -> None:
        try:
            self._update_script(node)
            self._operate("start", "Starting")
        except GcloudError:
            self._ledger.set_billing(False)
            self._ledger.write(self._folder)
            raise

    def _mark_acquired(self, how: Acquired) -> None:
        self._ledger.acquired = how
        self._ledger.set_billing(True)
        self._ledger.write(self._folder)

    def _operate(self, verb: str, doing: str) -> None:
        say(f"{doing} {self._name}.")
        try:
            gcloud.operate(gcloud.command(verb, self._ledger.address))
        except GcloudError:
            # The service, or the VM itself, may have been deleting it already.
            if verb != "delete" or wait_until_stable(self._ledger.address):
                raise
