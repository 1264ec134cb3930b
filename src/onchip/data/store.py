"""The pixels of one split, ready to be read by row: from memory, the cache or the files."""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from onchip.data.examples import Arrays, Examples

# Both take rows of the examples. A loader gives pixels and aspects, with aspect 0 for a bad file.
Loader = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
Identifier = Callable[[np.ndarray], np.ndarray]


class Rows(NamedTuple):
    pixels: np.ndarray
    """uint8 [n, height, width, channels]."""
    labels: np.ndarray
    """int32 [n]: -1 is unlabelled."""
    aspects: np.ndarray
    """float32 [n]: each original's width over its height."""
    valid: np.ndarray
    """bool [n]: False for a streamed file that turned out to be unreadable."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Store:
    kind: Literal["memory", "cache", "stream"]
    shape: tuple[int, int, int]
    examples: Examples
    rows: np.ndarray
    """The rows of `examples` that this store shows, which are also what `path` goes by."""
    labels: np.ndarray
    load: Loader
    identify: Identifier

    def __len__(self) -> int:
        return len(self.rows)

    def path(self, row: int) -> str:
        return self.examples.path(int(self.rows[row]))

    def ids(self) -> np.ndarray:
        """A uint64 for each image that neither preprocessing nor moving the data changes."""
        return self.identify(self.rows)

    def take(self, rows: np.ndarray) -> "Store":
        return dataclasses.replace(self, rows=self.rows[rows], labels=self.labels[rows])

    def read(self, rows: np.ndarray) -> Rows:
        """Safe to call from several threads. Rows may repeat."""
        pixels, aspects = self.load(self.rows[rows])
        valid = aspects > 0
        return Rows(pixels, self.labels[rows], np.where(valid, aspects, np.float32(1)), valid)


def memory_store(pixels: np.ndarray, labels: np.ndarray) -> Store:
    """A store over arrays that already have the model's input shape."""
    examples = Arrays("arrays", pixels, labels)
    return Store(
        kind="memory",
        shape=pixels.shape[1:],
        examples=examples,
        rows=np.arange(len(labels)),
        labels=labels,
        load=lambda rows: (pixels[rows], np.ones(len(rows), np.float32)),
        identify=lambda rows: examples.ids[rows],
    )
