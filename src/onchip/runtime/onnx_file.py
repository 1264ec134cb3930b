"""Opens an ONNX export in ONNX Runtime, with the metadata that says how to use it."""

import dataclasses
import functools
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from .classes import ImageClass
from .decode import resized_size
from .drift import WORDS, Baseline
from .errors import InputError, NewerFormat
from .extras import optional
from .forward import ModelOutputs
from .label_space import LabelSpace
from .predictor import Predictor
from .preprocess import Preprocess
from .versions import refuse_newer

BUNDLED = "model.onnx"
"""The model's name in a bundle."""
INPUT, UNKNOWN, DISTANCE, FEATURES = "pixels", "unknown", "distance", "features"
REFER, SCORE, HEATMAP = "refer", "score", "heatmap"
BATCH = 16
EXPORT_AGAIN = "Export the run again, with `onchip export RUN --to onnx`."


@dataclasses.dataclass(frozen=True)
class Metadata:
    """What an export stores beside its graph."""

    preprocess: Preprocess
    space: LabelSpace
    unknown_threshold: float | None
    precision: str
    run: str | None
    """The checksum of the run's model file, if it came from a run."""
    inner_values: tuple[str, ...]
    """Values in the graph that are not among its outputs, but can be asked for."""
    baseline: Baseline | None

    @classmethod
    def parse(cls, text: str, path: Path) -> "Metadata":
        """Read the JSON `text` of the file at `path`."""
        try:
            stored = json.loads(text)
            refuse_newer(stored["format"], path)
            given = stored["preprocess"].items()
            how: Any = {k: tuple(v) if type(v) is list else v for k, v in given}
            space = LabelSpace.of(
                stored.get("task", "single"),
                [ImageClass.of(c["id"], c["name"]) for c in stored["classes"]],
                thresholds=tuple(map(float, stored.get("thresholds", ()))) or None,
                value_mean=float(stored.get("value_mean", 0)),
                value_std=float(stored.get("value_std", 1)),
                refer_below=float(stored["refer_below"]) if "refer_below" in stored else None,
                refer_from=tuple(map(float, stored.get("refer_from") or ())) or None,
            )
            threshold = stored.get("unknown_threshold")
            return cls(
                Preprocess(**how),
                space,
                None if threshold is None else float(threshold),
                str(stored.get("precision", "as stored")),
                stored.get("run"),
                tuple(stored.get("inner_values", ())),
                _baseline(stored["baseline"]) if stored.get("baseline") else None,
            )
        except NewerFormat:
            raise
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise InputError(
                f"The metadata of {path} is damaged ({error!r:.200}).", EXPORT_AGAIN
            ) from None


class OnnxForward:
    """A `Forward` on ONNX Runtime's CPU provider.

    It runs one image at a time: an int8 file may scale its activations by the whole batch, and an
    image's answer must not depend on its neighbours.

    Args:
        path: An ONNX file that onchip wrote, or a bundle's folder.
    """

    max_batch = BATCH

    def __init__(self, path: str | os.PathLike[str]) -> None:
        path = Path(path).expanduser()
        self.path = path / BUNDLED if path.is_dir() else path
        if not self.path.is_file():
            raise InputError(f"{self.path} does not exist.", "Give an ONNX file or a bundle.")
        self._session = self._open(str(self.path))
        if not (text := _stored_json(self._session)):
            raise InputError(
                f"{self.path} does not say what its classes are or how it reads an image.",
                "Give a file that `onchip export` wrote.",
            )
        self.metadata = about = Metadata.parse(text, self.path)
        self._any_size = self._session.get_inputs()[0].type == "tensor(uint8)"
        self._names = [about.space.output_name, *[DISTANCE] * (about.unknown_threshold is not None)]
        self._names += [HEATMAP] * (about.space.task == "anomaly")
        shapes = {output.name: output.shape[1:] for output in self._session.get_outputs()}
        if shapes.get(self._names[0]) != [len(about.space.classes)] or {*self._names} - {*shapes}:
            raise InputError(f"The outputs of {self.path} do not fit its metadata.", EXPORT_AGAIN)

    def predictor(self) -> Predictor:
        """The model, answering through this forward pass."""
        about = self.metadata
        return Predictor(
            self, about.preprocess, about.space, about.unknown_threshold, about.baseline
        )

    def __call__(self, pixels: np.ndarray, features: bool = False) -> ModelOutputs:
        """The outputs for any number of images."""
        inner = [FEATURES] * (features and FEATURES in self.metadata.inner_values)
        session, names = self._with_inner_values if inner else self._session, self._names + inner
        rows = [session.run(names, {INPUT: self._input(image)}) for image in pixels]
        found = dict(zip(names, map(np.concatenate, zip(*rows, strict=True)), strict=True))
        if not np.isfinite(found[names[0]]).all():
            raise InputError(f"The outputs of {self.path} are not finite.", EXPORT_AGAIN)
        logits = self.metadata.space.logits_of(found[names[0]])
        return ModelOutputs(logits, found.get(FEATURES), found.get(DISTANCE), found.get(HEATMAP))

    def attribute(self, pixels: np.ndarray, direction: np.ndarray) -> None:
        return None

    def batch_size_for(self, images: int) -> int:
        return BATCH

    def start(self, pixels: np.ndarray, size: int) -> ModelOutputs:
        return self(pixels)

    def fetch(self, started: ModelOutputs, count: int) -> ModelOutputs:
        return started

    def warm_up(self, images: int) -> int:
        self(np.zeros((1, *self.metadata.preprocess.shape), np.uint8))
        return 1

    @property
    def device(self) -> dict[str, Any]:
        name = f"CPU, in ONNX Runtime {optional('onnxruntime').__version__}"
        return {"platform": "cpu", "name": name, "count": 1, "precision": self.metadata.precision}

    def _input(self, image: np.ndarray) -> np.ndarray:
        if not self._any_size:
            return image[None].astype(np.float32)
        # The file resizes and crops. An image of the size that it resizes to is only cropped.
        how = self.metadata.preprocess
        width, height = resized_size(how.width, how.height, how)
        left, top = round((width - how.width) / 2), round((height - how.height) / 2)
        padded = np.zeros((1, height, width, 3), np.uint8)
        padded[0, top : top + how.height, left : left + how.width] = image
        return padded

    @functools.cached_property
    def _with_inner_values(self) -> Any:
        # Protocol buffers merge what is appended: here a graph (7) with outputs (12) by name (1).
        outputs = (_field(12, _field(1, name.encode())) for name in self.metadata.inner_values)
        session = self._open(self.path.read_bytes() + _field(7, b"".join(outputs)))
        if _stored_json(session) != _stored_json(self._session):
            raise InputError(f"{self.path} has changed since it was loaded.", "Load it again.")
        return session

    def _open(self, model: str | bytes) -> Any:
        runtime = optional("onnxruntime")
        options = runtime.SessionOptions()
        options.log_severity_level = 3
        # Between runs the cores are needed for decoding.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # Its errors have no common base.
            reason = " ".join(str(error).split())[-200:]
            raise InputError(f"{self.path} cannot be loaded: {reason}", EXPORT_AGAIN) from None


def _baseline(stored: Any) -> Baseline:
    measures = {
        key: [*map(float, stored["measures"][key])] for key in WORDS if key in stored["measures"]
    }
    labels = {name: int(count) for name, count in stored["labels"].items()}
    return {"measures": measures, "answers": max(1, int(stored["answers"])), "labels": labels}


def _stored_json(session: Any) -> str | None:
    return session.get_modelmeta().custom_metadata_map.get("onchip")


def _field(number: int, content: bytes) -> bytes:
    """A protocol buffer's field, for `content` of under 128 bytes."""
    return bytes([number << 3 | 2, len(content)]) + content
