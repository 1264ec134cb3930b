"""Find images that are the same, or nearly: copies, re-saved files and frames of a burst."""

from collections.abc import Iterator

import numpy as np

# Similarity is the correlation of two thumbnails, each channel less its mean.
BURST, COPY = 0.95, 0.998
# Frames taken seconds apart belong together even if the camera moved.
MOMENT_S, SAME_MOMENT = 2, 0.7
# The mean colours of a pair, from 0 to 255, may differ by this much.
MAX_COLOUR_DISTANCE = 32
# Below this standard deviation a thumbnail is blank, and its correlations are noise.
BLANK = 2.0
BLOCK = 512


def alike(facts: np.ndarray, least: float, reach: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pairs of rows [2, n] up to `reach` apart whose similarity is at least `least`, and that
    similarity, a block at a time. Only a row's few closest matches are given."""
    for start in range(0, len(facts), BLOCK):
        ours, our_colours = _unit_vectors(facts["thumbnail"][start : start + BLOCK])
        for other in range(start, min(start + BLOCK + reach, len(facts)), 4 * BLOCK):
            theirs, colours = _unit_vectors(facts["thumbnail"][other : other + 4 * BLOCK])
            similarity = ours @ theirs.T
            if other == start:
                similarity[:, :BLOCK][np.tri(len(ours), dtype=bool)] = 0
            rows = np.flatnonzero(similarity.max(axis=1) >= least)
            for _ in range(4):
                columns = similarity[rows].argmax(axis=1)
                score = similarity[rows, columns]
                similarity[rows, columns] = 0
                gap = np.abs(our_colours[rows] - colours[columns]).max(axis=1)
                keep = (score >= least) & (gap <= MAX_COLOUR_DISTANCE)
                yield np.stack([start + rows, other + columns])[:, keep], score[keep]
                rows = rows[score >= least]


def has_copy(thumbnails: np.ndarray, originals: np.ndarray, least: float) -> np.ndarray:
    """For each of `thumbnails`, whether its correlation with one of `originals` reaches `least`."""
    found = np.zeros(len(thumbnails), bool)
    theirs, their_colours = _unit_vectors(originals[originals.any(axis=1)])
    for start in range(0, len(thumbnails) if len(theirs) else 0, BLOCK):
        ours, colours = _unit_vectors(thumbnails[start : start + BLOCK])
        rows, columns = np.nonzero(ours @ theirs.T >= least)
        gaps = np.abs(colours[rows] - their_colours[columns]).max(axis=1)
        found[start + rows[gaps <= MAX_COLOUR_DISTANCE]] = True
    return found


def _unit_vectors(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Unit vectors of the thumbnails' patterns (zero if blank), and their mean colours."""
    values = thumbnails.reshape(len(thumbnails), thumbnails.shape[1] // 3, 3).astype(np.float32)
    colours = values.mean(axis=1)
    pattern = (values - colours[:, None]).reshape(thumbnails.shape)
    length = np.linalg.norm(pattern, axis=1, keepdims=True)
    return pattern / np.where(length > BLANK * pattern.shape[1] ** 0.5, length, np.inf), colours


def same_moment(facts: np.ndarray) -> np.ndarray:
    """Pairs of rows [2, n] that a camera took one after the other, of much the same scene."""
    timed = np.flatnonzero(facts["taken"])
    timed = timed[np.argsort(facts["taken"][timed], kind="stable")]
    pairs = np.stack([timed[:-1], timed[1:]])[:, np.diff(facts["taken"][timed]) <= MOMENT_S]
    first, second = (_unit_vectors(facts["thumbnail"][rows])[0] for rows in pairs)
    return pairs[:, (first * second).sum(axis=1) >= SAME_MOMENT]


def equal(values: np.ndarray) -> np.ndarray:
    """Pairs of rows [2, n] that chain together all rows of equal value."""
    order = np.argsort(values, kind="stable")
    return np.stack([order[:-1], order[1:]])[:, values[order[:-1]] == values[order[1:]]]


def components(count: int, pairs: np.ndarray) -> np.ndarray:
    """For each row, the lowest row that a chain of `pairs` joins it to."""
    root = np.arange(count)
    while (root[pairs[0]] != root[pairs[1]]).any():
        ends = root[pairs]
        np.minimum.at(root, ends.max(axis=0), ends.min(axis=0))
        while (root != root[root]).any():
            root = root[root]
    return root
