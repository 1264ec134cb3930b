"""What a predictor needs of the library that runs the network."""

from typing import Any, NamedTuple, Protocol

import numpy as np


class ModelOutputs(NamedTuple):
    """Arrays with a row for each image."""

    logits: Any
    features: Any = None
    """None if the network does not give them, or they were not asked for."""
    distance: Any = None
    """As `Reference.distances` gives it, or None if the model has no reference."""
    heatmap: Any = None
    """For anomalies: (rows, columns) of each patch's distance, on the scale of the score."""


class Forward(Protocol):
    """A network with its weights. Several threads may call it at once."""

    @property
    def max_batch(self) -> int:
        """The most images that it runs at once. A call may give it more."""

    @property
    def device(self) -> dict[str, Any]:
        """Where it has run: `platform`, `name`, `count` and `precision`."""

    def __call__(self, pixels: np.ndarray, features: bool = False) -> ModelOutputs:
        """NumPy outputs for uint8 `pixels` of (images, height, width, channels)."""

    def attribute(self, pixels: np.ndarray, direction: np.ndarray) -> np.ndarray | None:
        """For one image, a grid of what each part adds to the logits weighted by `direction`.

        None if only the network's outputs are known.
        """

    def batch_size_for(self, images: int) -> int:
        """The size of batch in which `start` best takes this many `images`."""

    def start(self, pixels: np.ndarray, size: int) -> Any:
        """Start on at most `size` images, without waiting if the device works by itself."""

    def fetch(self, started: Any, count: int) -> ModelOutputs:
        """The outputs for the `count` images for which `start` returned `started`."""

    def warm_up(self, images: int) -> int:
        """Prepare for batches of up to this many `images`, and return the largest that is ready."""
