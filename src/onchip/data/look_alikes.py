"""Keeps images that may show one specimen together where onchip itself holds images out.

Shots of many similar specimens have no gap between them, so they form no group. A wrong guess here
costs no image, and only makes a score a little lower, so weaker evidence is enough.
"""

import numpy as np

from onchip.data import duplicates

RATIO, RANK = 0.7, 6
"""An image's nearest is its look-alike if their squared distance is under this share of that to
its neighbour of this rank. In a smaller class, the rank is the number of its other images."""


def with_look_alikes(
    features: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    ids: np.ndarray,
    *,
    largest: float = 0.5,
    every: bool = False,
) -> np.ndarray:
    """Join each image's group with that of its look-alike, if that has the same label.

    The nearest pairs come first, and no group grows beyond half of the images with its label.

    Args:
        features: A pretrained network's, of each image.
        labels: Of each image.
        groups: A number for each image.
        ids: A hash of each image, so that their order does not matter.
        largest: A smaller share than half, to which a group of over two images may grow.
        every: Take every image's nearest for a look-alike, however far it is.

    Returns:
        For each image, one of the numbers in `groups`, equal within the larger groups.
    """
    from scipy.cluster.hierarchy import DisjointSet

    _, kinds, sizes = np.unique(labels, axis=0, return_inverse=True, return_counts=True)
    kinds, joined, first = kinds.ravel(), DisjointSet(range(len(groups))), dict[int, int]()
    for row, group in enumerate(groups.tolist()):
        joined.merge(row, first.setdefault(group, row))
    limits = np.minimum(sizes / 2, np.maximum(largest * sizes, 2))
    order = np.argsort(ids, kind="stable")
    ranks = None if every else (sizes[kinds[order]] - 1).clip(1, RANK)
    for row, other in order[_nearest_pairs(features[order], ranks)].T.tolist():
        size = joined.subset_size(row) + joined.subset_size(other)
        if kinds[row] == kinds[other] and size <= limits[kinds[row]]:
            joined.merge(row, other)
    return groups[[joined[row] for row in range(len(groups))]]


def _nearest_pairs(features: np.ndarray, ranks: np.ndarray | None) -> np.ndarray:
    """Rows [2, n] of images and their look-alikes, nearest first."""
    units = duplicates.unit_vectors(np.nan_to_num(features, posinf=0, neginf=0))
    found = duplicates.neighbours(units, within=np.inf)
    # In a large set, a pair may be found several times.
    _, once = np.unique(found.pairs[0] * len(units) + found.pairs[1], return_index=True)
    order = once[np.lexsort((found.distances[once], found.pairs[0, once]))]
    pairs, squares = found.pairs[:, order], found.distances[order] ** 2
    rows, nearest, counts = np.unique(pairs[0], return_index=True, return_counts=True)
    if ranks is not None:
        usual = squares[nearest + np.minimum(counts, ranks[rows]) - 1]
        nearest = nearest[squares[nearest] < RATIO * usual]
    return pairs[:, nearest[np.argsort(squares[nearest], kind="stable")]]
