"""One stretch of a run, from its checkpoint or first weights to its result and receipt."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from onchip.core import notes
from onchip.core.errors import Interrupted, OnchipError
from onchip.distributed.group import ProcessGroup
from onchip.hardware.monitors import UsageReport, monitor_for
from onchip.runs.folder import Checkpoint, Record
from onchip.runs.writer import RunWriter
from onchip.training import receipt, scores
from onchip.training.agreement import joint_testimony
from onchip.training.callbacks import Event, Finished, Listener
from onchip.training.checkpoint import Saver
from onchip.training.clock import Clock
from onchip.training.fit import Outcome, Trainer, Variables
from onchip.training.job import TrainSetup
from onchip.training.loop import Surroundings
from onchip.training.memory import explain_out_of_memory
from onchip.training.recorder import RunRecorder
from onchip.training.signals import Signals, Stop


class Run:
    def __init__(
        self,
        job: TrainSetup,
        start: Variables | Checkpoint,
        writer: RunWriter,
        record: Record,
        *,
        team: ProcessGroup,
        clock: Clock,
        signals: Signals,
        listeners: Sequence[Listener],
        checkpoint_every: float,
        remarks: Sequence[str],
        skipped: Sequence[Any],
        price: dict[str, Any] | None = None,
    ) -> None:
        """`remarks` and `skipped` are live lists, which may grow while the run goes on."""
        self._team, self._remarks, self._skipped = team, remarks, skipped
        self._job, self._start, self._listeners = job, start, listeners
        self._testimony: UsageReport | None = None
        self._placed: set[Any] = set()
        step = start.step if isinstance(start, Checkpoint) else 0
        self.journal = RunRecorder(writer, record, step, clock, self._stretch, price)
        self._saver = Saver(self.journal.write_checkpoint, checkpoint_every, step)
        self._around = Surroundings(
            clock=clock, signals=signals, saver=self._saver, emit=self._emit, placed=self._placed
        )
        self._trainer = Trainer(job, self._around, monitor_for(job.target))

    def complete(self) -> Outcome:
        """Train to the end. However it ends, the record says how."""
        try:
            with self._around.signals.held(False):
                outcome = self._trainer.fit(self._start, self.journal.run.write_model)
        except BaseException as failure:
            status = "interrupted" if isinstance(failure, Stop) else "failed"
            with contextlib.suppress(OSError):
                self._close(status=status, error=None if status == "interrupted" else str(failure))
            if explained := self._explain(failure):
                raise explained from failure
            raise
        self._emit(Finished(model=outcome.model, answers=outcome.answers))
        self._close(status="finished", error=None, result=self._result(outcome))
        return outcome

    def _emit(self, event: Event) -> None:
        for listener in (self.journal.listen, *self._listeners):
            listener(event)

    def _stretch(self) -> receipt.Attempt | None:
        if not self._placed:
            return None
        return receipt.describe_attempt(
            self._job.target, self._placed, self._testimony, self._trainer.speed
        )

    def _close(self, **changes: Any) -> None:
        with self._around.signals.held():
            with self._around.clock.doing("checkpoints"):
                self._saver.close()
            if local := self._placed & self._job.target.replicated.addressable_devices:
                self._testimony = self._trainer.witness.testimony(sorted(local, key=lambda d: d.id))
            record = self.journal.record
            met = [*record["data"]["skipped"], *map(dataclasses.asdict, self._skipped)]
            if self._testimony and (changes["status"] == "finished" or self._team.parting):
                self._testimony = joint_testimony(self._team, self._testimony)
                met = [problem for theirs in self._team.gather(met) for problem in theirs]
            skipped = list({problem["path"]: problem for problem in met}.values())
            self.journal.update(
                **changes,
                data=record["data"] | {"skipped": skipped},
                notes=list(dict.fromkeys([*record["notes"], *self._remarks])),
            )

    def _explain(self, failure: BaseException) -> OnchipError | None:
        path, saved = self.journal.run.location, self._saver.saved_step
        resume = f"repeat the command with --out {path} --resume"
        if isinstance(failure, Stop):
            return Interrupted(
                f"{failure} stopped the run. It is saved up to step {saved:,}.",
                f"To go on, {resume}.",
                result=self.journal.run.as_result(self.journal.record),
            )
        if isinstance(failure, OSError) and failure.strerror:
            return OnchipError(
                f"The run in {path} stopped: {failure.strerror}. It is saved up to step {saved:,}.",
                f"Put that right, then {resume}.",
            )
        return explain_out_of_memory(failure, self._job)

    def _result(self, outcome: Outcome) -> dict[str, Any]:
        answers = outcome.answers
        if (chance := scores.chance_level(answers)) is not None:
            notes.warn(
                f"An accuracy of {answers.accuracy:.1%} on {answers.count:,} images is at chance "
                f"level: always naming the commonest class gives {chance:.1%}. Check that the "
                "labels belong to the images, then try more --epochs or a lower --lr."
            )
        return {
            "split": self._job.result_split,
            "accuracy": answers.accuracy,
            "loss": answers.loss,
            "count": answers.count,
            "step": outcome.step,
        }
