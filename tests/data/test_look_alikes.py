"""Shots of one specimen that no group holds."""

import numpy as np
import pytest

from onchip.data import duplicates
from onchip.data.look_alikes import with_look_alikes


def shots(specimens, each, seed=0):
    """Features of `each` shots of every specimen, with the specimens and their two classes."""
    random, specimen = np.random.default_rng(seed), np.repeat(np.arange(specimens), each)
    noise = random.normal(size=(len(specimen), 200))
    return random.normal(size=(specimens, 200))[specimen] + 0.8 * noise, specimen, specimen % 2


@pytest.mark.parametrize("each", [1, 2, 3])
def test_the_shots_of_each_specimen_are_joined_and_nothing_else(each):
    features, specimen, labels = shots(60, each)
    rows = np.arange(len(labels))
    joined = with_look_alikes(features, labels, rows + 1000, rows)
    assert np.array_equal(joined[:, None] == joined, specimen[:, None] == specimen)
    assert joined.min() >= 1000


def test_a_small_class_is_not_taken_for_one_specimen():
    features, labels, _ = shots(30, 4)
    rows = np.arange(len(labels))
    assert len(set(with_look_alikes(features, labels, rows, rows))) >= 115


def test_a_group_grows_no_larger_than_the_share_to_hold_out():
    features, _, labels = shots(8, 5)
    rows = np.arange(40)
    assert np.bincount(with_look_alikes(features, labels, rows, rows, largest=0.15)).max() == 3


def test_the_order_of_a_large_set_does_not_matter(monkeypatch):
    monkeypatch.setattr(duplicates, "MAX_EXACT", 64)
    monkeypatch.setattr(duplicates, "CELL_IMAGES", 32)
    features, _, labels = shots(100, 2)
    rows, order = np.arange(200), np.random.default_rng(0).permutation(200)
    first = with_look_alikes(features, labels, rows, rows)[order]
    second = with_look_alikes(features[order], labels[order], order, order)
    assert 100 <= len(set(first)) < 200
    assert np.array_equal(first[:, None] == first, second[:, None] == second)


@pytest.mark.parametrize("count", [1, 8])
def test_blank_features_join_nothing(count):
    rows = np.arange(count)
    assert np.array_equal(with_look_alikes(np.zeros((count, 4)), rows * 0, rows, rows), rows)


def test_nearest_images_are_joined_but_never_take_a_whole_class():
    angles = np.array([0, 0.01, 1, 1.01, 2, 2.01, 2.03, 2.06, 2.1, 2.15, 4, 5])
    units, labels = np.stack([np.cos(angles), np.sin(angles)], 1), np.repeat([0, 1, 2], [4, 6, 2])
    joined = with_look_alikes(units, labels, np.array([*range(11), 10]), np.arange(12), every=True)
    assert sorted(np.flatnonzero(joined == n).tolist() for n in set(joined)) == [
        [0, 1],
        [2, 3],
        [4, 5, 6],
        [7, 8, 9],
        [10, 11],
    ]
