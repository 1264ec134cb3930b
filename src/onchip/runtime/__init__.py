"""What a trained model needs to answer: the way from a file to pixels, and from outputs to answers.

It imports NumPy and Pillow, never JAX, and nothing else of onchip. Its imports are relative, so a
copy works under another name.
"""

import os
from typing import TYPE_CHECKING

from .errors import InputError, OnchipError

if TYPE_CHECKING:
    from .predictor import Predictor

__version__ = "0.1.0"
__all__ = ["InputError", "OnchipError", "load"]


def load(path: str | os.PathLike[str]) -> "Predictor":
    """Open an exported model in ONNX Runtime.

    Args:
        path: An ONNX file that onchip wrote, or a bundle's folder.

    Returns:
        An object with `classes`, `predict(images, top=1)`, `explain(images)` and `embed(images)`.
    """
    from .onnx_file import OnnxForward

    return OnnxForward(path).predictor()
