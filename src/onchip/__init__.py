"""Train image classifiers on a CPU, GPU or TPU, and prove which one did the work.

Each command is a function of the same name, which returns what the command prints with `--json`.
`onchip.results` has the types of those results.
"""

import importlib
from typing import TYPE_CHECKING, Any

from onchip.runtime import __version__ as __version__
from onchip.runtime.errors import HardwareError, InputError, Interrupted, OnchipError

if TYPE_CHECKING:
    from onchip.api.bench import bench
    from onchip.api.board import board
    from onchip.api.cache import cache
    from onchip.api.check import check
    from onchip.api.compare import compare
    from onchip.api.doctor import doctor
    from onchip.api.eval import eval
    from onchip.api.export import export
    from onchip.api.label import label
    from onchip.api.load import load
    from onchip.api.plan import plan
    from onchip.api.predict import predict
    from onchip.api.recipe import recipe
    from onchip.api.report import report
    from onchip.api.review import review
    from onchip.api.serve import serve
    from onchip.api.similar import similar
    from onchip.api.tpu import tpu
    from onchip.api.train import train
    from onchip.runtime.prediction import Prediction, as_columns
    from onchip.runtime.predictor import Predictor
    from onchip.training.callbacks import Callback

__all__ = [
    "Callback",
    "HardwareError",
    "InputError",
    "Interrupted",
    "OnchipError",
    "Prediction",
    "Predictor",
    "as_columns",
    "bench",
    "board",
    "cache",
    "check",
    "compare",
    "doctor",
    "eval",
    "export",
    "label",
    "load",
    "plan",
    "predict",
    "recipe",
    "report",
    "review",
    "serve",
    "similar",
    "tpu",
    "train",
]

_MODULES = {
    "Callback": "training.callbacks",
    "Predictor": "runtime.predictor",
    "Prediction": "runtime.prediction",
    "as_columns": "runtime.prediction",
}

if not TYPE_CHECKING:  # A type checker that saw this function would accept any name.

    def __getattr__(name: str) -> Any:
        # Commands load on first use: most of them import JAX, which takes a second.
        if name in __all__:
            module = _MODULES.get(name, f"api.{name}")
            return getattr(importlib.import_module(f"onchip.{module}"), name)
        raise AttributeError(f"module 'onchip' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
