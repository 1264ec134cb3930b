"""Compares an export, in its own runtime, with the network that `predict` runs."""

import jax
import numpy as np
from PIL import Image

from onchip.exporting.interface import Function, Runner, in_order
from onchip.runs.model import Model, ModelCard
from onchip.runtime.decode import fit
from onchip.runtime.errors import OnchipError
from onchip.runtime.onnx_file import DISTANCE
from onchip.runtime.preprocess import Preprocess

IMAGES = 6
TOLERANCE = 1e-3
"""Of a probability, of its logarithm for each unit of the largest logit gap, of a distance, and
of a number in standard deviations."""
PIXEL_TOLERANCE = 0.5
"""Out of 255. The runtime and Pillow round between the two axes, in either order."""
FIX = "Try another format with --to, and report this as a fault in onchip."


def probes(shape: tuple[int, int, int]) -> np.ndarray:
    """Test images: patches from coarse to fine. A model gives all pure noise the same answer."""
    rng, images = np.random.default_rng(0), []
    for cells in (2 + 3 * number for number in range(IMAGES)):
        rows, columns = (np.arange(side) * cells // side for side in shape[:2])
        patches = rng.random((cells, cells, shape[2]))[rows][:, columns] ** rng.uniform(0.5, 4)
        images.append(np.rint(235 * patches + rng.uniform(0, 20, shape)))
    return np.array(images, np.float32)


def compare_with_model(model: Model, function: Function, export: Runner) -> float:
    """The largest difference in the main output. It raises if rounding cannot explain that."""
    card, pixels = model.card, probes(model.card.preprocess.shape)
    outputs = in_order(jax.jit(function)((model.params, model.state), pixels))
    wanted = np.asarray(next(iter(outputs.values())), float)
    # Two sizes of batch, to show that the size is free.
    batches = export.run(pixels[:1]), export.run(pixels[1:])
    found, *found_extra = (np.concatenate(both, dtype=float) for both in zip(*batches, strict=True))
    wanted = wanted[:, -found.shape[1] :]  # Keras's sigmoid gives class 1 alone.
    errors = {"an output": _error(card, found, wanted)}
    if card.label_space.has_classes:
        # A confident model gives 0 and 1 whatever else is wrong, so small probabilities count too.
        ours, theirs = (np.log(np.maximum(p, 1e-26)) for p in (wanted, found))
        errors["a log probability"] = np.abs(theirs - ours).max() / max(1, -ours.min())
    if DISTANCE in outputs:
        errors["the distance"] = np.abs(found_extra[1] - np.asarray(outputs[DISTANCE])).max()
    for what, error in errors.items():
        if not error <= TOLERANCE:
            raise _differs(export, f"by {error:.2g} in {what}")
    return float(np.abs(found - wanted).max())


def compare_resizing(card: ModelCard, fixed_size: Runner, any_size: Runner) -> None:
    """Raise unless a file resizes as onchip does, and then answers as it did at a fixed size.

    The last output of `any_size` is the resized image.
    """
    for image in _probes_of_other_sizes(card.preprocess):
        found, *_, resized = any_size.run(image[None])
        levels = np.abs(resized[0] - fit(Image.fromarray(image), card.preprocess)).mean()
        if not levels <= PIXEL_TOLERANCE:
            raise _differs(any_size, f"by {levels:.2g} in the average resized pixel")
        if not (error := _error(card, found, fixed_size.run(resized)[0])) <= 10 * TOLERANCE:
            raise _differs(any_size, f"by {error:.2g} in an output after resizing")


def _probes_of_other_sizes(preprocess: Preprocess) -> list[np.ndarray]:
    """Wide, tall and small. Their sides are odd, so that no pixel has two nearest neighbours."""
    side = min(max(preprocess.shape[:2]), 512)
    sizes = (2 * side, 3 * side), (5 * side // 2, 3 * side // 2), (side // 2, side // 2)
    return [probes((h | 1, w | 1, 3))[n + 1].astype(np.uint8) for n, (h, w) in enumerate(sizes)]


def _error(card: ModelCard, found: np.ndarray, wanted: np.ndarray) -> float:
    # A number far from zero has fewer digits left in float32.
    scale = card.value_std + 1e-3 * abs(card.value_mean - card.label_space.offset)
    return float(np.abs(found - wanted).max()) / scale


def _differs(export: Runner, how: str) -> OnchipError:
    return OnchipError(
        f"In {export.runtime} the export differs from the model {how}, so it was not written.", FIX
    )
