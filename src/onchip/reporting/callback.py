"""The callback that writes a run's TensorBoard logs, its profile and its HTML report."""

import contextlib
from collections.abc import Iterator
from typing import Any

from onchip.core.clock import Clock
from onchip.pipeline.setup import RunSetup
from onchip.reporting import evidence
from onchip.reporting.notebook import REPORT
from onchip.reporting.page import EVIDENCE, TENSORBOARD, report_page
from onchip.reporting.profiler import Profiler
from onchip.reporting.tensorboard import TensorBoardLogger
from onchip.reporting.visualizer import Visualizer
from onchip.runs import formats
from onchip.runs.model import Model
from onchip.runs.record import RunRecord
from onchip.runs.writer import RunWriter
from onchip.runtime import notes
from onchip.tasks import EvalResult
from onchip.training.callbacks import Callback, EvalMetrics, PhaseInfo, TrainMetrics

LOGGING = "TensorBoard logging"


class ReportCallback(Callback):
    """A part that fails is named in a warning and switched off. None can end the run."""

    def __init__(self, setup: RunSetup, run: RunWriter, record: RunRecord, clock: Clock) -> None:
        self._setup, self._run, self._record, self._clock = setup, run, record, clock
        self._logger = TensorBoardLogger(run, record, setup, Visualizer(setup), clock)
        self._profiler = Profiler(run.path / TENSORBOARD, setup.schedules, clock)
        self._parts: dict[str, Callback] = {LOGGING: self._logger}
        if setup.config.profile:
            self._parts["Profiling"] = self._profiler
        self._failed: set[str] = set()

    def on_phase_start(self, phase: PhaseInfo) -> None:
        self._forward("on_phase_start", phase)

    def on_log(self, log: TrainMetrics) -> None:
        self._forward("on_log", log)

    def on_evaluation(self, scores: EvalMetrics) -> None:
        self._forward("on_evaluation", scores)
        # Histograms would fill a profile with work that is not part of the steps.
        if LOGGING not in self._failed and not self._profiler.running:
            with self._warning_on_failure(LOGGING):
                self._logger.write_histograms(scores)

    def _on_result(self, model: Model, result: EvalResult) -> None:
        clock = self._clock
        with clock.doing("reporting"), self._warning_on_failure("Drawing the report's pictures"):
            checked: Any = self._record["cross_validation"] or {}
            suspects = checked.get("suspects", [])
            found = evidence.gather(self._setup, model, result, clock.total(), suspects)
            self._run.write(EVIDENCE, formats.dump_json(found, indent=None))

    def on_end(self, record: dict[str, Any]) -> None:
        for name, part in self._parts.items():
            with self._warning_on_failure(name):
                part.on_end(record)
        with self._clock.doing("reporting"), self._warning_on_failure(f"Writing {REPORT}"):
            self._run.write(REPORT, report_page(self._run, self._record))

    def _forward(self, method: str, value: Any) -> None:
        for name, part in self._parts.items():
            if name not in self._failed:
                with self._warning_on_failure(name):
                    getattr(part, method)(value)

    @contextlib.contextmanager
    def _warning_on_failure(self, task: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failed.add(task)
            reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error!s:.200}"
            notes.warn(f"{task} failed ({reason}). The run itself is not affected.")
