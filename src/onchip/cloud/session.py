"""Sees a job through on a TPU: train, copy home, start again, and let the TPU go."""

import contextlib
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from onchip.cloud import backup, gcloud, home, lease, setup
from onchip.cloud.gcloud import GcloudError
from onchip.cloud.ledger import Ledger, Limits
from onchip.cloud.node import GONE
from onchip.cloud.order import RemoteJob
from onchip.cloud.vm import parcel
from onchip.cloud.workers import Reply, Workers
from onchip.core.errors import HardwareError, InputError, Interrupted, OnchipError
from onchip.core.notes import say, warn

MAX_RESTARTS = 3
"""In a row, without a new checkpoint."""
TRIES = 4
T = TypeVar("T")


class RetryableError(Exception):
    """Training ended early for a reason that a restart may cure."""


class TpuUnreachable(OnchipError):
    """The TPU cannot be reached. It may well be training, so it is left alone."""


class Session:
    def __init__(
        self, ledger: Ledger, limits: Limits, order: RemoteJob, folder: Path, scratch: Path
    ) -> None:
        self.ledger, self.lease = ledger, lease.Lease(ledger, folder)
        self.restarts = 0
        self._limits, self._folder, self._scratch = limits, folder, scratch
        self._setup = setup.Setup(order, folder, scratch)
        self._name = ledger.address.name
        self._step = home.saved_step(folder)
        self._heard = time.time()
        self._ended = False

    def run(self, detach: bool) -> None:
        if not self.ledger.unsaved and not home.finished(self._folder):
            _ = self._setup.packed  # Before the bill starts.
        try:
            try:
                self._train_and_restart(detach)
            except KeyboardInterrupt:
                self._interrupt()
        except Exception as error:
            # Failing to reach the service is no reason to stop a TPU that may be training.
            if not (self.ledger.unsaved and isinstance(error, TpuUnreachable | GcloudError)):
                self._release()
            raise
        if not detach or not self.ledger.unsaved:
            self._release()

    def _train_and_restart(self, detach: bool) -> None:
        fruitless = 0
        while self.ledger.unsaved or not home.finished(self._folder):
            before = self._step
            try:
                return self._stretch(detach)
            except RetryableError as setback:
                say(str(setback))
                fruitless = fruitless + 1 if self.restarts and self._step == before else 0
                if fruitless == MAX_RESTARTS:
                    raise OnchipError(
                        f"Gave up after {MAX_RESTARTS} restarts without progress. {self._saved()}",
                        "Repeat the command later, in another --zone, without --spot, or with a "
                        "shorter --checkpoint-every.",
                    ) from None
                self.restarts += 1
                time.sleep(lease.PAUSE_S * 6 * fruitless)

    def _stretch(self, detach: bool) -> None:
        ledger = self.ledger
        if ledger.unsaved and self.lease.has_gone():
            self._salvage()
            say(f"{self._name} has gone since it was last heard from. {self._saved()}")
            if home.finished(self._folder):
                return
        if not ledger.unsaved:
            self._time_left()
        try:
            node = self.lease.acquire()
        except GcloudError as error:
            if not self.restarts:
                raise
            raise RetryableError(error.cause) from error
        self._heard, self._ended = time.time(), False
        workers = self._persist(lambda: self._setup.connect(node, ledger))
        state = self._persist(lambda: workers.ask(0, "status")) if ledger.unsaved else None
        if state and state["attempt"] == ledger.attempt:
            say(f"Re-attached to the training on {self._name}.")
            self._ended = not state["training"]
        else:
            self._note(unsaved=False)
            self._persist(lambda: self._setup.deploy(workers, ledger, self._time_left))
            say(
                f"Training on {self._name}" + f", from step {self._step:,}" * bool(self._step) + "."
            )
            ledger.attempt += 1
            self._note(unsaved=True)
        if not self._ended:
            left = self._limits.seconds_left
            self._persist(lambda: workers.launch(ledger.attempt, left(ledger)))
            if detach:
                return
        self._judge(workers, self._follow(workers))

    def _follow(self, workers: Workers) -> Reply | None:
        """Print the log and copy each checkpoint. Returns how training ended, if the VM knows."""
        news: Reply = {"offset": 0, "step": self._step, "training": True}
        seen = self._step

        def catch_up() -> None:
            nonlocal news, seen
            news = workers.ask(0, "poll", news["offset"], seen)
            self._heard, self._ended = time.time(), not news["training"]
            for line in news["log"].splitlines():
                say(f"  {line}")
            if news["parcel"]:
                workers.fetch(arrived := self._scratch / "home.tar")
                self._step = max(self._step, home.receive(arrived, news["parcel"], self._folder))
                seen = max(seen, news["step"])

        while news["training"]:
            self._persist(catch_up)
        self.lease.correct_bill()
        self._note(unsaved=False)
        ending: Reply | None = news["ending"]
        return ending

    def _judge(self, workers: Workers, ending: Reply | None) -> None:
        if ending is None:
            raise RetryableError(f"{self._name} was restarted or stopped while it trained.")
        status, error = ending["status"], ending["error"] or {}
        if home.finished(self._folder) and status != HardwareError.exit_status:
            if self.ledger.hold != "created":
                with contextlib.suppress(GcloudError):  # Leftover files do no harm.
                    workers.ask_all("clean")
            return
        if ending["asked"]:
            raise RetryableError(f"Training on {self._name} has reached its deadline.")
        with contextlib.suppress(GcloudError):
            _show_other_workers(workers)
        cause = error.get("cause", f"Training ended with status {status}.")
        for kind in (InputError, HardwareError):
            if status == kind.exit_status:
                raise kind(f"On {self._name}: {cause}", error.get("fix", ""))
        # On a pod, the loss of one worker ends the others with an error.
        if status < 0 or status == Interrupted.exit_status or workers.node.workers > 1:
            raise RetryableError(cause)
        raise OnchipError(f"On {self._name}: {cause}", error.get("fix", ""))

    def _persist(self, act: Callable[[], T]) -> T:
        """Try again while the TPU is there. If it is not, say what became of it."""
        for tried in itertools.count(1):
            try:
                return act()
            except (GcloudError, parcel.Damaged) as error:
                with contextlib.suppress(GcloudError):  # The network may be down at this end.
                    self._check_state()
                if tried == TRIES:
                    raise self._explain(error) from error
            time.sleep(lease.PAUSE_S)
        raise AssertionError

    def _check_state(self) -> None:
        node = gcloud.describe(self.ledger.address)
        state = node.state if node else "DELETING"
        away = time.time() - self._heard > setup.ABANDONED_S and self.ledger.unsaved
        if state in ("DELETING", "STOPPING", "STOPPED") and not away:
            raise HardwareError(
                f"{self._name} was stopped or deleted from outside. {self._saved()}",
                "To go on, repeat the command.",
            )
        if state in GONE:
            self._salvage()
            raise RetryableError(f"{self._name} was {state.lower()}. {self._saved()}")
        if state != "READY":
            raise RetryableError(f"{self._name} is {state}.")

    def _salvage(self) -> None:
        """The TPU has gone."""
        if self.ledger.unsaved:
            self._step = backup.restore(self.ledger, self._folder, self._scratch, self._step)
        self.lease.correct_bill()
        self.lease.lost()

    def _explain(self, error: Exception) -> OnchipError:
        cause, fix = getattr(error, "cause", f"{error}."), getattr(error, "fix", "")
        if not self.ledger.unsaved:
            return HardwareError(f"{self._name} could not be set up.\n{cause}", fix)
        if self._ended:
            return OnchipError(
                f"The run could not be copied from {self._name}, so nothing was deleted.\n{cause}",
                "Repeat the command to copy it.",
            )
        return TpuUnreachable(
            f"Lost touch with {self._name}, which may still be training, and still bills.\n{cause}",
            "Repeat the command to re-attach.",
        )

    def _interrupt(self) -> None:
        say(f"Saving the run and letting {self._name} go. A second Ctrl-C leaves it billing.")
        if self.ledger.unsaved and (node := gcloud.describe(self.ledger.address)):
            workers = Workers(node, self.ledger.job)
            with contextlib.suppress(
                GcloudError, RetryableError
            ):  # Then the copy counts as unchecked.
                workers.ask_all("halt")
                self._follow(workers)
        if not home.finished(self._folder):
            raise Interrupted(
                f"Stopped on request. {self._saved()}", "To go on, repeat the command."
            )

    def _release(self) -> None:
        try:
            if self.ledger.hold:
                self.lease.release()
                if not self.ledger.unsaved:
                    backup.discard(self.ledger)
        except HardwareError as error:
            warn(f"{self._name} could not be let go, and may still bill: {error.cause}")
            self.lease.outcome = "running"

    def _time_left(self) -> float:
        if (left := self._limits.seconds_left(self.ledger)) <= 0:
            raise Interrupted(
                f"The run has used up {self._limits.nearest(self.ledger)}. {self._saved()}",
                "To go on, repeat the command with a higher limit.",
            )
        return left

    def _note(self, *, unsaved: bool) -> None:
        self.ledger.unsaved = unsaved
        self.ledger.write(self._folder)

    def _saved(self) -> str:
        if not self._step:
            return "No checkpoint has come home yet."
        return f"{self._folder} holds the run up to step {self._step:,}."


def _show_other_workers(workers: Workers) -> None:
    others = workers.numbers[1:]
    replies = workers.each(lambda worker: workers.ask(worker, "last_words"), others)
    for worker, reply in zip(others, replies, strict=True):
        if reply["ending"] and reply["ending"]["status"]:
            for line in reply["log"].splitlines()[-3:]:
                say(f"  worker {worker}: {line}")
