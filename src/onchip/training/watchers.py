"""What watches a run besides its progress bar: TensorBoard, the profiler and the report."""

import contextlib
from collections.abc import Iterator

from onchip.core import notes
from onchip.reporting import evidence
from onchip.reporting.notebook import REPORT
from onchip.reporting.page import EVIDENCE, TENSORBOARD, report_page
from onchip.reporting.profiler import Profiler
from onchip.reporting.tensorboard import TensorBoardLogger
from onchip.reporting.visualizer import Visualizer
from onchip.runs import formats
from onchip.runs.folder import Record
from onchip.runs.writer import RunWriter
from onchip.training.callbacks import Event, Finished, Weighed
from onchip.training.clock import Clock
from onchip.training.fit import Outcome
from onchip.training.job import TrainSetup
from onchip.training.run import Run


class Watchers:
    """One that fails is named in a warning and dropped. None of them can end the run."""

    def __init__(
        self, job: TrainSetup, writer: RunWriter, record: Record, clock: Clock, *, profile: bool
    ) -> None:
        self._job, self._writer, self._clock, self._lens = job, writer, clock, Visualizer(job)
        self._listeners: dict[str, TensorBoardLogger | Profiler] = {
            "TensorBoard logging": TensorBoardLogger(writer, record, job, self._lens, clock)
        }
        self._trace = Profiler(writer.path / TENSORBOARD, job.courses[-1], clock)
        if profile:
            self._listeners["Profiling"] = self._trace
        self._failed: set[str] = set()

    def listen(self, event: Event) -> None:
        if isinstance(event, Weighed) and self._trace.running:
            return  # Histograms would fill the trace with work that is not the steps'.
        for name, listener in self._listeners.items():
            if name not in self._failed:
                with self._survived(name):
                    listener.listen(event)
        if isinstance(event, Finished):
            with self._clock.doing("reporting"), self._survived("Drawing the report's pictures"):
                seconds = self._clock.total()
                found = evidence.gather(self._job, event.model, event.answers, self._lens, seconds)
                self._writer.write(EVIDENCE, formats.dump_json(found, indent=None))

    def complete(self, run: Run) -> Outcome:
        """`run.complete()`, then the report, however the run ended."""
        try:
            return run.complete()
        finally:
            for name, listener in self._listeners.items():
                with self._survived(name):
                    listener.close()
            with self._clock.doing("reporting"), self._survived(f"Writing {REPORT}"):
                self._writer.write(REPORT, report_page(self._writer, run.journal.record))
            with contextlib.suppress(OSError):  # Only the report's own time would go unrecorded.
                run.journal.update()

    @contextlib.contextmanager
    def _survived(self, task: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failed.add(task)
            reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error!s:.200}"
            notes.warn(f"{task} failed ({reason}). The run itself is not affected.")
