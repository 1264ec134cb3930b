"""A callback that writes a run's TensorBoard events."""

import contextlib
import html
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from onchip.core.clock import Clock
from onchip.data.store import Store
from onchip.reporting import event_file, pictures
from onchip.reporting.event_file import EventFile, histogram, scalar
from onchip.reporting.page import TENSORBOARD, flattened
from onchip.reporting.visualizer import Visualizer
from onchip.runs.folder import RunFolder
from onchip.runs.model import Weights
from onchip.runs.record import RunRecord
from onchip.runtime import notes
from onchip.training.callbacks import Callback, EvalMetrics, PhaseInfo, TrainMetrics
from onchip.training.setup import TrainSetup

MAX_SNAPSHOTS = 20
INPUTS_SHOWN = 32
# Histograms before the last may take this many seconds, and this share of the run.
FREE_SECONDS, SHARE_OF_RUN = 0.5, 0.01
COMPILE_SECONDS_A_WEIGHT = 0.02
"""The rough compile time of the visualizer's program, which grows with the number of layers."""


class TensorBoardLogger(Callback):
    def __init__(
        self,
        run: RunFolder,
        record: RunRecord,
        setup: TrainSetup,
        visualizer: Visualizer,
        clock: Clock,
    ) -> None:
        self._folder, self._record = run.path / TENSORBOARD, record
        self._setup, self._visualizer, self._clock = setup, visualizer, clock
        self._files: dict[str, EventFile] = {}
        self._closing = contextlib.ExitStack()
        self._resumed_at = self._snapshots = 0
        self._on_pixels = self._inputs_due = False
        self._last_step = setup.schedules[-1].last if setup.schedules else 0
        self._visualizer_ready = self._visualizer_failed = False

    def on_phase_start(self, phase: PhaseInfo) -> None:
        self._on_pixels = phase.inputs == "pixels"
        if self._on_pixels and phase.first_step == self._setup.schedules[-1].first:
            self._last_step = phase.last_step  # --minutes may have changed it.
        if not self._files:
            self._open(phase.step)

    def on_log(self, log: TrainMetrics) -> None:
        self._files["train"].write(log.step, *_scalars(log))
        self._show_inputs()

    def on_evaluation(self, scores: EvalMetrics) -> None:
        self._files["held out"].write(scores.step, *_scalars(scores))
        self._show_inputs()

    def write_histograms(self, scores: EvalMetrics) -> None:
        """Of weights and activations, at most 20 times a run and within a time budget."""
        if self._snapshot_due(scores.step):
            with self._clock.doing("reporting"):
                self._snapshot(scores)

    def on_end(self, record: dict[str, Any]) -> None:
        self._closing.close()

    def _open(self, step: int) -> None:
        """A checkpoint has its step's training behind it, and the evaluation still ahead."""
        held_out = "test" if self._setup.monitored_split == "test" else "validation"
        places = {"train": ("train", step and step + 1), "held out": (held_out, step)}
        for role, (name, first_step) in places.items():
            self._files[role] = EventFile(self._folder / name, first_step)
            self._closing.callback(self._files[role].close)
        self._resumed_at, self._snapshots = step, self._position(step)
        if step == 0:
            # Beside the held-out scores, which the HParams table then shows with them.
            self._files["held out"].write(0, *_settings(self._record))
            self._inputs_due = True

    def _show_inputs(self) -> None:
        if not self._inputs_due:
            return
        self._inputs_due = False
        with self._clock.doing("reporting"):
            images = _some(self._setup.stores["train"], INPUTS_SHOWN)
            sheet = pictures.sheet(images)
            content = pictures.encoded(sheet, max(images.shape[1:3]) <= pictures.LOSSLESS_SIDE)
            shown = event_file.image("inputs", content, sheet.height, sheet.width)
            self._files["train"].write(0, shown)

    def _position(self, step: int) -> int:
        return step * MAX_SNAPSHOTS // max(1, self._last_step)

    def _snapshot_due(self, step: int) -> bool:
        if step == self._last_step:
            return True
        return self._position(step) > self._snapshots and self._seconds_left() > 0

    def _seconds_left(self) -> float:
        spent = self._clock.spent()
        return FREE_SECONDS + SHARE_OF_RUN * sum(spent.values()) - spent["reporting"]

    def _snapshot(self, event: EvalMetrics) -> None:
        setup, step = self._setup, event.step
        self._snapshots, last = self._position(step), step == self._last_step
        weights = params, _ = event.variables()
        if step > self._resumed_at or not self._on_pixels:
            changing = "" if self._on_pixels else f"{setup.network.classifier}."
            names = (name for name in params if name.startswith(changing))
            self._files["train"].write(step, *(histogram(f"weights/{n}", params[n]) for n in names))
        compile_s = 0 if self._visualizer_ready else COMPILE_SECONDS_A_WEIGHT * len(params)
        # A frozen network's activations do not change, so they are not worth a compile.
        affordable = last or compile_s < self._seconds_left()
        if self._on_pixels and affordable and not self._visualizer_failed:
            self._activations(step, weights)

    def _activations(self, step: int, weights: tuple[Weights, Weights]) -> None:
        pixels = _some(self._setup.stores[self._setup.monitored_split], self._visualizer.batch)
        try:
            seen = self._visualizer.activations(weights, pixels)
        except Exception as error:  # A user's own module may have no kernel for the CPU.
            notes.warn(f"TensorBoard gets no activations: {type(error).__name__}: {error!s:.200}")
            self._visualizer_failed = True
            return
        self._visualizer_ready = True
        values = (histogram(f"activations/{name}", array) for name, array in seen.items())
        self._files["held out"].write(step, *values)


def _some(source: Store, count: int) -> np.ndarray:
    return source.read(np.linspace(0, len(source) - 1, min(count, len(source)), dtype=int))[0]


def _scalars(event: TrainMetrics | EvalMetrics) -> Iterator[event_file.Value]:
    yield scalar("loss", event.loss)
    for name, value in event.metrics.items():
        yield scalar(name, value)
    if event.images_per_s:
        yield scalar("images_per_s", event.images_per_s)
    if isinstance(event, TrainMetrics):
        yield scalar("learning_rate", event.lr)


def _settings(record: RunRecord) -> tuple[event_file.Value, ...]:
    settings: Any = record["settings"]
    phase = settings["phase"][-1]
    main: dict[str, Any] = {
        "recipe": record["recipe"],
        "data": record["data"]["source"],
        "model": record["model"]["architecture"],
        "seed": settings["seed"],
    }
    if "optimizer" in phase:
        main["optimizer"], main["batch_size"] = phase["optimizer"]["name"], phase["batch_size"]
        main["learning_rate"] = phase["schedule"]["lr"]
    rows = (main | dict(flattened(settings))).items()
    table = "".join(f"| {_literal(name)} | {_literal(value)} |\n" for name, value in rows)
    return (
        event_file.markdown("settings", f"| setting | value |\n| --- | --- |\n{table}"),
        event_file.hyperparameters(main),
    )


def _literal(value: object) -> str:
    """Escaped for Markdown."""
    return re.sub(r"[\\`*_\[\]|\n]", lambda found: f"&#{ord(found[0])};", html.escape(str(value)))
