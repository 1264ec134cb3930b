"""Imports the optional libraries, or says which extra installs them."""

import importlib
import os
import sys
from typing import Any

from onchip.core.errors import InputError
from onchip.core.files import cache_dir

EXTRAS = {
    "keras": ("keras", "h5py"),
    "onnx": ("onnx", "onnxruntime"),
    "tflite": ("ai_edge_litert", "litert_converter", "litert_quantizer"),
    "tables": ("pyarrow", "python_calamine", "h5py"),
    "dicom": ("pydicom",),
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
        raise InputError(
            f"This needs {library}, and {error.name} is not installed.",
            f"Install onchip's {' or '.join(extras)} extra, or run: pip install {packages}",
        ) from None


def load_keras() -> Any:
    """Keras 3 on JAX. Its import writes a settings file, which must not go to ~/.keras."""
    settings = {"KERAS_BACKEND": "jax", "KERAS_HOME": str(cache_dir() / "keras")}
    if "keras" not in sys.modules:
        before = {name: os.environ[name] for name in settings if name in os.environ}
        os.environ.update(settings)
        try:
            optional("keras")
        finally:
            for name in settings:
                del os.environ[name]
            os.environ.update(before)
    keras = optional("keras")
    if int(keras.__version__.partition(".")[0]) < 3:
        raise InputError(
            f"Keras {keras.__version__} cannot run on JAX.",
            "Save the model as .h5, and install onchip's keras extra in another environment.",
        )
    if (backend := keras.backend.backend()) != "jax":
        raise InputError(
            f"Keras has already started on {backend} in this process, and onchip needs JAX.",
            'Restart Python and set os.environ["KERAS_BACKEND"] = "jax" before importing Keras, '
            "or save the model and give the file to the onchip command.",
        )
    return keras
