"""Imports the optional libraries, or says which extra installs them."""

import importlib
from typing import Any

from .errors import InputError

EXTRAS = {
    "keras": ("keras", "h5py"),
    "onnx": ("onnx", "onnxruntime"),
    "tflite": ("ai_edge_litert", "litert_quantizer"),
    "tables": ("pyarrow", "python_calamine", "h5py"),
    "dicom": ("pydicom",),
    "text": ("tokenizers",),
    "video": ("av",),
    "serve": ("fastapi", "uvicorn", "python_multipart"),
}
"""The libraries of each extra, by the names under which they are imported."""


def optional(module: str) -> Any:
    """Import a module of an optional library.

    Args:
        module: Its dotted name.

    Returns:
        The module.

    Raises:
        InputError: If it is not installed. The message names the extra.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        library = module.partition(".")[0]
        extras = [extra for extra, libraries in EXTRAS.items() if library in libraries]
        packages = " ".join(EXTRAS[extras[0]] if len(extras) == 1 else [library]).replace("_", "-")
        is_copy = __package__ != "onchip.runtime"
        start = "Run" if is_copy else f"Install onchip's {' or '.join(extras)} extra, or run"
        raise InputError(
            f"This needs {library}, and {error.name} is not installed.",
            f"{start}: pip install {packages}",
        ) from None
