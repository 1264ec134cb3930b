"""Brings a TPU's workers from a bare image to training."""

import functools
from collections.abc import Callable
from pathlib import Path

from onchip.cloud import backup, gcloud, kit
from onchip.cloud.ledger import Ledger
from onchip.cloud.node import Node
from onchip.cloud.order import Inputs, RemoteJob, inputs
from onchip.cloud.vm import parcel
from onchip.cloud.workers import Workers
from onchip.core.notes import say

ABANDONED_S = 600.0
"""How long a VM whose training has ended waits for its owner before it lets itself go."""


class Setup:
    def __init__(self, order: RemoteJob, folder: Path, scratch: Path) -> None:
        self._order, self._folder, self._scratch = order, folder, scratch
        self._wheel = kit.wheel()

    @functools.cached_property
    def packed(self) -> tuple[Inputs, str]:
        """The files to send, and their parcel's checksum. Re-attaching does without them."""
        found = inputs(self._order)
        if found.bytes > 10**8:
            say(f"Packing {len(found.files):,} files, {found.bytes / 1e6:,.0f} MB.")
        return found, parcel.pack(found.files.items(), self._scratch / "inputs.tar")

    def connect(self, node: Node, ledger: Ledger) -> Workers:
        price = [] if ledger.usd_per_hour is None else [f"--price={ledger.usd_per_hour}"]
        verb = _when_abandoned(node, ledger)
        if not (verb or ledger.attempt):
            _tell_of_the_risk(node, ledger)
        job = {
            "id": ledger.job,
            "arguments": ["--resume", "--json", *price, *self._order.arguments],
            "folder": self._order.folder,
            "extras": self._order.extras,
            "backup": backup.address(ledger),
            "let_go": verb and [*gcloud.arguments_of(verb, node.address), "--async"],
            "abandoned_s": ABANDONED_S,
        }
        path = self._scratch / "kit.pyz"
        path.write_bytes(kit.kit(job, self._wheel))
        workers = Workers(node, ledger.job)
        workers.equip(path)
        return workers

    def deploy(self, workers: Workers, ledger: Ledger, time_left: Callable[[], float]) -> None:
        """`time_left` raises once a limit is reached, and no step may outlast it."""
        found, checksum = self.packed
        say(f"Installing Python and onchip on {workers.node.address.name}.")
        states = workers.ask_all("install", timeout=min(gcloud.OPERATION_S, time_left()))
        lacking = [
            worker for worker in workers.numbers if states[worker]["inputs"] != found.version
        ]
        if found.files and lacking:
            say(f"Sending {len(found.files):,} files, {found.bytes / 1e6:,.1f} MB.")
            path = self._scratch / "inputs.tar"
            workers.each(
                lambda worker: workers.send(worker, path, checksum, found.version, time_left()),
                lacking,
            )
        # Worker 0 alone needs the run: it hands the checkpoint on to the others.
        if files := parcel.run_files(self._folder):
            sent = parcel.pack(files, self._scratch / "run.tar")
            workers.send(0, self._scratch / "run.tar", sent, sent, time_left())
        if ledger.bucket:
            workers.ask(0, "try_bucket", timeout=gcloud.OPERATION_S)


def _when_abandoned(node: Node, ledger: Ledger) -> str | None:
    if ledger.bucket and node.job == ledger.job:
        return "delete"
    return "stop" if ledger.hold != "found" and not node.why_unstoppable else None


def _tell_of_the_risk(node: Node, ledger: Ledger) -> None:
    reason = "it was running already" if ledger.hold == "found" else node.why_unstoppable
    advice = " With --bucket it deletes itself." * (node.job == ledger.job)
    say(f"If this computer sleeps, {node.address.name} bills on after training: {reason}.{advice}")
