"""Each image's nearest neighbours by its features, and the outliers and near-duplicates in them."""

from typing import NamedTuple

import numpy as np

from onchip.core.progress import progress
from onchip.data import duplicates
from onchip.data.duplicates import unit_vectors

NEIGHBOURS = 20
MAX_EXACT = 15_000
"""In a larger set, an image is compared only with the cells nearest to it."""
CELL_IMAGES, CELLS_SEARCHED = 1000, 4
BLOCK_VALUES = 8_000_000
# Cosine distances between features less their mean. Where many images look alike, as scans do, a
# near-duplicate must also be much nearer than the median of the image's neighbours.
SAME, NEAR, NEAR_RATIO = 0.002, 0.07, 0.3


class Neighbours(NamedTuple):
    rows: np.ndarray
    """(images, neighbours), nearest first."""
    distances: np.ndarray
    """Cosine distances, of the same shape."""


def nearest(units: np.ndarray, queries: np.ndarray, among: np.ndarray, count: int) -> Neighbours:
    """The `count` rows of `among` that are nearest to each row in `queries`, other than itself.

    Where there are fewer, the rest have an infinite distance.
    """
    found = _no_neighbours(queries, count)
    others, kept = units[among].T, min(count, len(among))
    step = 1 + BLOCK_VALUES // max(1, len(among))
    for start in range(0, len(queries) if kept else 0, step):
        block = slice(start, start + step)
        distances = 1 - units[queries[block]] @ others
        distances[queries[block, None] == among] = np.inf
        best = np.argpartition(distances, kept - 1, axis=1)[:, :kept]
        found.rows[block, :kept] = among[best]
        found.distances[block, :kept] = np.take_along_axis(distances, best, 1)
    return _sorted(found, count)


def all_nearest(units: np.ndarray) -> Neighbours:
    """Every image's neighbours. In a large set they are approximate, as in an inverted index."""
    rows, count = np.arange(len(units)), min(NEIGHBOURS, len(units) - 1)
    if len(units) <= MAX_EXACT:
        return nearest(units, rows, rows, count)
    closest = _closest_cells(units)
    found = _no_neighbours(rows, count)
    cells = np.unique(closest[:, 0])
    with progress("Finding similar images", len(cells)) as advance:
        for cell in cells:
            queries = np.flatnonzero((closest == cell).any(1))
            new = nearest(units, queries, np.flatnonzero(closest[:, 0] == cell), count)
            both = (np.hstack([old[queries], more]) for old, more in zip(found, new, strict=True))
            found.rows[queries], found.distances[queries] = _sorted(Neighbours(*both), count)
            advance(1)
    return found


def _closest_cells(units: np.ndarray) -> np.ndarray:
    """For each image, its nearest centres after a few rounds of k-means on a sample."""
    cells = len(units) // CELL_IMAGES
    sample = units[np.random.default_rng(0).permutation(len(units))[: 50 * cells]]
    centres = sample[:cells].copy()
    for _ in range(5):
        np.add.at(centres, (sample @ centres.T).argmax(1), sample)
        centres = unit_vectors(centres)
    blocks = np.array_split(units, 1 + len(units) * cells // BLOCK_VALUES)
    return np.vstack(
        [np.argsort(-b @ centres.T, axis=1)[:, :CELLS_SEARCHED].copy() for b in blocks]
    )


def _no_neighbours(queries: np.ndarray, count: int) -> Neighbours:
    rows = np.repeat(queries[:, None], count, axis=1)
    return Neighbours(rows, np.full(rows.shape, np.inf, np.float32))


def _sorted(found: Neighbours, count: int) -> Neighbours:
    order = np.argsort(found.distances, axis=1, kind="stable")[:, :count]
    return Neighbours(*(np.take_along_axis(part, order, 1) for part in found))


def near_duplicates(
    features: np.ndarray, ids: np.ndarray, found: Neighbours, thumbnails: np.ndarray | None = None
) -> np.ndarray:
    """Join copies, re-saved files and nearly identical shots.

    Args:
        features: (images, features).
        ids: A hash of each image's file.
        found: Each image's neighbours.
        thumbnails: Those of `data/scan.py`, by which a copy of poor quality is recognised too.

    Returns:
        For each image, the first row of its group.
    """
    centred = unit_vectors(features - features.mean(0))
    distances = _distances(centred, found)
    scale = np.median(np.minimum(distances, 1), axis=1, keepdims=True)
    close = distances <= np.clip(NEAR_RATIO * scale, SAME, NEAR)
    if thumbnails is not None:
        colours = thumbnails.reshape(len(thumbnails), -1, 3).astype(np.float32)
        patterns = unit_vectors(
            (colours - colours.mean(1, keepdims=True)).reshape(len(colours), -1)
        )
        close |= (_distances(patterns, found) <= 1 - duplicates.COPY) & (distances <= scale / 2)
    pairs = np.stack([np.nonzero(close)[0], found.rows[close]])
    return duplicates.components(len(features), np.hstack([pairs, duplicates.equal(ids)]))


def _distances(units: np.ndarray, found: Neighbours) -> np.ndarray:
    """Between each image and its neighbours, by other vectors than those that found them."""
    cosines = [np.einsum("nd,nd->n", units, units[column]) for column in found.rows.T]
    return np.where(np.isfinite(found.distances), 1 - np.stack(cosines, 1), np.inf)


def outliers(
    found: Neighbours, copies: np.ndarray, class_sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The images that are far from their neighbours, compared with the rest of the set.

    Args:
        found: Each image's neighbours.
        copies: From `near_duplicates`. An image's copies do not count as its neighbours.
        class_sizes: How many images each image's class has. A small class has few neighbours to
            offer, so fewer are asked for.

    Returns:
        Their rows, farthest first, and each one's mean distance.
    """
    counted = (copies[found.rows] != copies[:, None]) & np.isfinite(found.distances)
    counted &= counted.cumsum(1) <= np.maximum(class_sizes // 2, 3)[:, None]
    distances = np.where(counted, found.distances, 0).sum(1) / np.maximum(counted.sum(1), 1)
    lower, upper = np.quantile(distances, (0.25, 0.75))
    rows = np.flatnonzero(distances > upper + max(upper - lower, 0.01))
    rows = rows[np.argsort(-distances[rows], kind="stable")]
    return rows, distances[rows]
