"""RUN as `load`, `predict` and `eval` open it: in JAX, or an export in ONNX Runtime without JAX."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onchip.hardware.select import check_device, select
from onchip.hardware.target import Target
from onchip.runs import folder, formats
from onchip.runs.folder import RunFolder, local_run
from onchip.runs.model import Model, ModelCard
from onchip.runtime.errors import InputError
from onchip.runtime.onnx_file import BUNDLED, OnnxForward
from onchip.runtime.predictor import Predictor

ONNX = "onnx"
"""The architecture in the card of an export, whose weights only ONNX Runtime holds."""


@dataclasses.dataclass(frozen=True, eq=False)
class ModelSource:
    """RUN, and the arguments of `onchip.load` that describe it. `module` is its `model`."""

    run: Any
    module: Any = None
    pixels: str | None = None
    model_classes: Any = None
    model_config: str | os.PathLike[str] | None = None

    @functools.cached_property
    def export(self) -> Path | None:
        """The ONNX file that RUN is or holds, if it is such a file or a bundle."""
        if not isinstance(self.run, str | os.PathLike) or not os.fspath(self.run):
            return None
        path = local_run(self.run)
        if os.path.isfile(path / BUNDLED) and not any(  # noqa: PTH113 (Path's raises on a long name)
            (path / name).exists() for name in (folder.RECORD, folder.MODEL)
        ):
            return path / BUNDLED
        return path if path.suffix.lower() == ".onnx" and not path.is_dir() else None

    def target(self, device: str, count: int | None, precision: str) -> Target | None:
        """Start JAX on `count` of these devices in this `precision`. None for an export."""
        if not self.export:
            return select(device, count=count, precision=precision)
        check_device(device)
        given = {
            "--device": device not in ("auto", "cpu"),
            "--devices": count not in (None, 1),
            "--precision": precision not in ("auto", "float32"),
            "--pixels": self.pixels is not None,
            "--model-classes": self.model_classes is not None,
            "--model-config": self.model_config is not None,
        }
        if flag := next(filter(given.__getitem__, given), None):
            raise self.not_for_exports(flag)
        return None

    def not_for_exports(self, flag: str) -> InputError:
        """The error for a `flag` that an export cannot follow."""
        return InputError(
            f"{self.run} runs on the CPU, as it was exported, so {flag} does not apply.",
            "Leave it out, or give the run's folder.",
        )

    def load(
        self, data: Callable[[], Any] = lambda: None, **hints: Any
    ) -> tuple[Model, RunFolder | None]:
        """The model and its run, if it has one. `data` and `hints` are fields of `KerasHints`."""
        if self.export:
            about = self._forward.metadata
            space: Any = dataclasses.asdict(about.space) | {"classes": about.space.classes}
            card = ModelCard(
                architecture=ONNX, preprocess=about.preprocess, task=about.space.task, **space
            )
            return Model(card, {}, {}), self._run_of(self.export, about.run)
        from onchip.models.keras.assume import KerasHints
        from onchip.models.loading import load_model

        given = {"pixels": self.pixels, "classes": self.model_classes, "config": self.model_config}
        loaded = load_model(self.run, KerasHints(data=data, **given, **hints))
        return loaded.model, loaded.run

    def predictor(self, model: Model, target: Target | None) -> Predictor:
        """What `load` returned as `model`, ready to answer on what `target` returned."""
        if target is None:
            card, about = model.card, self._forward.metadata
            stored = about.unknown_threshold, about.baseline
            return Predictor(self._forward, card.preprocess, card.label_space, *stored)
        from onchip.inference.forward import JaxForward

        return JaxForward(model, target, self.module).predictor()

    @functools.cached_property
    def _forward(self) -> OnnxForward:
        assert self.export
        return OnnxForward(self.export)

    @staticmethod
    def _run_of(export: Path, checksum: str | None) -> RunFolder | None:
        """The run in whose folder `export` or its bundle lies, unless it came from another."""
        for run in map(RunFolder, export.absolute().parents[:2]):
            if run.holds_run() and checksum in (None, formats.checksum_of(run.path / folder.MODEL)):
                return run
        return None
