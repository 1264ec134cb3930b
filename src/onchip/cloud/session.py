"""Runs a job on a TPU: set up, train, download, restart after a failure, and release the TPU."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from onchip.cloud import download, gcloud, lifecycle, shutdown
from onchip.cloud.gcloud import GcloudError, Node
from onchip.cloud.job import RemoteJob
from onchip.cloud.ledger import RESERVE_S, SHUTDOWN_S, Ledger, Limits
from onchip.cloud.vm import archive
from onchip.cloud.workers import Reply, Uploads, Workers
from onchip.runtime.errors import HardwareError, InputError, Interrupted, OnchipError
from onchip.runtime.notes import say, warn

MAX_RESTARTS = 3
"""In a row, without a new checkpoint."""
MAX_TRIES = 4
"""Of one command on a TPU that is still running."""
AUDIT_LOG_READS = 7

T = TypeVar("T")


class RetryableError(Exception):
    """Training ended early for a reason that a restart may fix."""


class TpuUnreachable(OnchipError):
    """The TPU cannot be reached. It may still be training, so it is left running."""


class Session:
    """One `tpu run` command's work on a job.

    Args:
        ledger: The job's ledger, which is written to `folder` as it changes.
        limits: --max-hours and --max-cost.
        job: What to train.
        folder: The run's folder on this computer, which the caller has locked.
        scratch: A temporary folder.
    """

    def __init__(
        self, ledger: Ledger, limits: Limits, job: RemoteJob, folder: Path, scratch: Path
    ) -> None:
        self.ledger, self.provisioner = ledger, lifecycle.Provisioner(ledger, limits, folder)
        self.restarts = 0
        self._limits, self._folder, self._scratch = limits, folder, scratch
        self._uploads = Uploads(job, scratch)
        self._name = ledger.address.name
        self._workers: Workers | None = None
        self._step = download.saved_step(folder)
        self._training_ended = False

    def run(self, detach: bool) -> None:
        """Train to the end and release the TPU. With `detach`, return once training has begun."""
        if not self.ledger.unsaved and not download.is_finished(self._folder):
            _ = self._uploads.inputs  # Packed before billing starts.
        download.prepare_bucket(self.ledger)
        try:
            try:
                self._attempt_until_finished(detach)
            except KeyboardInterrupt:
                self._interrupt()
        except Exception as error:
            # Failing to reach the service is no reason to stop a TPU that may be training.
            if not (self.ledger.unsaved and isinstance(error, TpuUnreachable | GcloudError)):
                self._release()
            raise
        if not detach or not self.ledger.unsaved:
            self._release()

    def _attempt_until_finished(self, detach: bool) -> None:
        without_progress = 0
        while self.ledger.unsaved or not download.is_finished(self._folder):
            before = self._step
            try:
                return self._attempt(detach)
            except RetryableError as error:
                say(str(error))
                stuck = self.restarts and self._step == before
                without_progress = without_progress + 1 if stuck else 0
                if without_progress == MAX_RESTARTS:
                    raise OnchipError(
                        f"Gave up after {MAX_RESTARTS} restarts without progress. {self._saved()}",
                        "Repeat the command later, in another --zone, without --spot, or with a "
                        "shorter --checkpoint-every.",
                    ) from None
                self.restarts += 1
                pause = lifecycle.POLL_S * 6 * without_progress
                time.sleep(max(0, min(pause, self._training_seconds())))

    def _attempt(self, detach: bool) -> None:
        ledger = self.ledger
        self._training_ended, self._workers = False, None
        if ledger.unsaved or ledger.billing_since:
            self._check_earlier_attempt()
        if not ledger.unsaved:
            if download.is_finished(self._folder):
                return
            self._check_limits()
        self._workers = workers = Workers(self._acquire(), ledger, self._time_for_command)
        status = self._retry(lambda: self._connect(workers))
        if status and status["attempt"] == ledger.attempt:
            say(f"Re-attached to the training on {self._name}.")
            self._training_ended = not status["training"]
        else:
            if ledger.unsaved:  # Training never began, or the worker has a new disk.
                self._restore_backup()
                self._set_unsaved(False)
                if download.is_finished(self._folder):
                    return
            self._training_ended = False
            with workers.keeping_alive():
                self._check_permissions(workers)
                self._retry(lambda: workers.deploy(self._uploads, self._folder))
            resuming = f", from step {self._step:,}" if self._step else ""
            say(f"Training on {self._name}{resuming}.")
            ledger.attempt += 1
            self._set_unsaved(True)
        if not self._training_ended:
            self._retry(lambda: workers.launch(ledger.attempt, self._training_seconds()))
            if detach:
                return
        self._handle_exit(workers, self._follow(workers))

    def _check_earlier_attempt(self) -> None:
        """Find out what became of the TPU on which training was left running."""
        node = self.provisioner.refresh()
        if node is None or node.terminated:
            had_trained = self.ledger.unsaved
            self._recover()
            if had_trained:
                say(f"{self._name} was preempted or has shut itself down. {self._saved()}")
        elif not node.billing and self.ledger.unsaved:
            with contextlib.suppress(OnchipError):  # The stopped TPU's disk has the run too.
                self._restore_backup()
            if download.is_finished(self._folder):
                self._set_unsaved(False)
                return
            self._training_ended = True
            if self._training_seconds() <= 0:
                raise self._limit_reached(f" Any more is on the disk of the stopped {self._name}.")

    def _acquire(self) -> Node:
        try:
            node = self.provisioner.acquire()
        except GcloudError as error:
            if not self.restarts:
                raise
            raise RetryableError(error.cause) from error
        if node is None:
            self._check_state()
            raise RetryableError(f"{self._name} was restarted as soon as it was ready.")
        return node

    def _connect(self, workers: Workers) -> Reply | None:
        """Start the agent. Returns the status of training if the VM may have unsaved work."""
        ledger = self.ledger
        bundle = self._uploads.bundle(self._agent_settings(workers.node))
        workers.start_watchdogs(bundle, self._limits.shutdown_time(ledger))
        return workers.call(0, "status") if ledger.unsaved else None

    def _agent_settings(self, node: Node) -> dict[str, Any]:
        ledger, job = self.ledger, self._uploads.job
        commands = shutdown.commands(ledger, node)
        price = [] if ledger.usd_per_hour is None else [f"--price={ledger.usd_per_hour}"]
        return {
            "id": ledger.job,
            "arguments": ["--resume", "--json", *price, *job.arguments],
            "cwd": job.cwd,
            "backup": ledger.backup_address,
            "idle_s": shutdown.IDLE_S,
            "shutdown": commands,
            "permission_tests": shutdown.permission_tests(ledger, commands),
        }

    def _check_permissions(self, workers: Workers) -> None:
        timeout = gcloud.OPERATION_TIMEOUT_S
        reply = self._retry(lambda: workers.call(0, "check_permissions", timeout=timeout))
        if errors := reply["errors"]:
            account = workers.node.service_account
            raise shutdown.permission_error(self.ledger, account, "\n".join(errors))

    def _follow(self, workers: Workers) -> Reply | None:
        """Print the log and download each checkpoint. Returns how training ended, if known."""
        reply: Reply = {"offset": 0, "training": True}
        seen = self._step

        def poll() -> Reply:
            nonlocal reply, seen
            reply = workers.call(0, "poll", reply["offset"], seen)
            self._training_ended = not reply["training"]
            for line in reply["log"].splitlines():
                say(f"  {line}")
            if reply["checksum"]:
                workers.download_run(path := self._scratch / "download.tar")
                step = download.unpack_run(path, reply["checksum"], self._folder)
                self._step, seen = max(self._step, step), max(seen, reply["step"])
            return reply

        while self._retry(poll)["training"]:
            pass
        download.take_shutdown_time(self._folder)  # It is not one of the run's files.
        self._set_unsaved(False)
        outcome: Reply | None = reply["exit"]
        return outcome

    def _handle_exit(self, workers: Workers, outcome: Reply | None) -> None:
        """Return if the run finished, and otherwise raise the error that says why not."""
        if outcome is None:
            raise RetryableError(f"{self._name} was restarted or stopped while it trained.")
        status, error = outcome["status"], outcome["error"] or {}
        if download.is_finished(self._folder) and status != HardwareError.exit_status:
            if self.ledger.acquired != "created":
                with contextlib.suppress(GcloudError, Interrupted):  # Leftover files do no harm.
                    workers.call_all("clean")
            return
        if outcome["asked"]:
            raise RetryableError(f"Training on {self._name} has reached its deadline.")
        with contextlib.suppress(GcloudError, Interrupted):
            _show_other_workers(workers)
        cause = error.get("cause", f"Training ended with status {status}.")
        for kind in (InputError, HardwareError):
            if status == kind.exit_status:
                raise kind(f"On {self._name}: {cause}", error.get("fix", ""))
        # On a pod, the loss of one worker ends the others with an error.
        if status < 0 or status == Interrupted.exit_status or workers.node.workers > 1:
            with contextlib.suppress(GcloudError):  # Deleting a TPU also signals its processes.
                self._check_state()
            raise RetryableError(cause)
        raise OnchipError(f"On {self._name}: {cause}", error.get("fix", ""))

    def _retry(self, action: Callable[[], T]) -> T:
        """Call `action`, and again after a failure as long as the TPU is running."""
        tries = 0
        while True:
            try:
                return action()
            except (GcloudError, archive.Damaged) as error:
                with contextlib.suppress(GcloudError):  # The network may be down at this end.
                    self._check_state()
                if isinstance(error, gcloud.AgentMissing):
                    raise RetryableError(f"{self._name} has a new disk.") from error
                over_cost = self._limits.affordable_seconds(self.ledger) <= 0
                if (tries := tries + 1) == MAX_TRIES or (over_cost and self._training_ended):
                    raise self._explain(error) from error
            time.sleep(lifecycle.POLL_S)

    def _check_state(self) -> None:
        """Return if the TPU is running, and otherwise raise the error that says why not."""
        node = gcloud.describe(self.ledger.address)
        state = node.state if node else "DELETING"
        if state == "READY":
            return
        if state not in ("PREEMPTED", "TERMINATED"):
            silent_s = time.time() - self._workers.last_reply if self._workers else 0
            by_itself = silent_s > shutdown.IDLE_S or self._training_seconds() <= 0
            if by_itself or state not in ("DELETING", "STOPPING", "STOPPED", "HIDDEN"):
                raise RetryableError(f"{self._name} is {state}.")
            self._check_not_ended_by_user()
        self._recover()
        how = "terminated" if state == "TERMINATED" or not self.ledger.spot else "preempted"
        raise RetryableError(f"{self._name} was {how}. {self._saved()}")

    def _check_not_ended_by_user(self) -> None:
        """A TPU that someone stopped or deleted must not be rented again."""
        ending, fix = None, "To go on, repeat the command."
        try:
            for read in range(AUDIT_LOG_READS if self.ledger.spot else 1):
                time.sleep(lifecycle.POLL_S if read else 0)
                if ending := gcloud.logged_ending(self.ledger.address):
                    break
        except GcloudError as error:
            if self.ledger.spot:
                raise HardwareError(
                    f"{self._name} was preempted or deleted, and the audit log that tells which "
                    f"cannot be read. {self._saved()}\n{error.cause}",
                    f"{fix} With the role roles/logging.viewer, a preempted TPU is replaced.",
                ) from error
        # Every user's request is logged, so without one it was the service that ended a spot TPU.
        if ending.by == "user" if ending else not self.ledger.spot:
            raise HardwareError(
                f"{self._name} was stopped or deleted by another command. {self._saved()}", fix
            )

    def _recover(self) -> None:
        """The TPU is lost. Download what it put in the bucket."""
        if self.ledger.unsaved:
            self._restore_backup()
        self.provisioner.mark_lost()

    def _restore_backup(self) -> None:
        self._step = download.restore_backup(self.ledger, self._folder, self._scratch, self._step)
        self.provisioner.refund_after(download.take_shutdown_time(self._folder))

    def _explain(self, error: Exception) -> OnchipError:
        cause, fix = getattr(error, "cause", f"{error}."), getattr(error, "fix", "")
        if not self.ledger.unsaved:
            return HardwareError(f"{self._name} could not be set up.\n{cause}", fix)
        if self._training_ended:
            return OnchipError(
                f"The run could not be copied from {self._name}, so nothing was deleted.\n{cause}",
                "Repeat the command to copy it.",
            )
        return TpuUnreachable(
            f"Cannot reach {self._name}, which may still be training, and still bills.\n{cause}",
            "Repeat the command to re-attach.",
        )

    def _interrupt(self) -> None:
        say(f"Saving the run and releasing {self._name}. A second Ctrl-C exits at once.")
        if self.ledger.unsaved and (node := gcloud.describe(self.ledger.address)):
            workers = self._workers or Workers(node, self.ledger)
            with contextlib.suppress(GcloudError, RetryableError):  # The run then stays unsaved.
                workers.call_all("halt")
                self._follow(workers)
        if not download.is_finished(self._folder):
            raise Interrupted(
                f"Stopped on request. {self._saved()}", "To go on, repeat the command."
            )

    def _release(self) -> None:
        try:
            if self.ledger.acquired:
                self.provisioner.release()
            if not self.ledger.unsaved:
                download.delete_backup(self.ledger)
        except HardwareError as error:
            warn(f"{self._name} could not be stopped or deleted, and may still bill: {error.cause}")
            self.provisioner.final_state = "running"

    def _training_seconds(self) -> float:
        return self._limits.seconds_left(self.ledger) - RESERVE_S

    def _check_limits(self) -> float:
        """Returns the seconds left for training, and raises if there are none."""
        if (left := self._training_seconds()) <= 0:
            raise self._limit_reached()
        return left

    def _time_for_command(self) -> float:
        """Set-up may not outlast the limits. Saving work may use the time reserved for it."""
        if self.ledger.unsaved:
            return max(self._limits.affordable_seconds(self.ledger), SHUTDOWN_S)
        return self._check_limits()

    def _limit_reached(self, detail: str = "") -> Interrupted:
        return Interrupted(
            f"The run has used up {self._limits.nearest(self.ledger)}. {self._saved()}{detail}",
            "To go on, repeat the command with a higher limit.",
        )

    def _set_unsaved(self, unsaved: bool) -> None:
        self.ledger.unsaved = unsaved
        self.ledger.write(self._folder)

    def _saved(self) -> str:
        if not self._step:
            return "No checkpoint has been downloaded from the TPU VM yet."
        return f"{self._folder} holds the run up to step {self._step:,}."


def _show_other_workers(workers: Workers) -> None:
    others = workers.numbers[1:]
    replies = workers.each(lambda worker: workers.call(worker, "log_tail"), others)
    for worker, reply in zip(others, replies, strict=True):
        if reply["exit"] and reply["exit"]["status"]:
            for line in reply["log"].splitlines()[-3:]:
                say(f"  worker {worker}: {line}")
