"""The choice of a head's blocks and penalty."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onchip.features import choice
from onchip.features.choice import ChosenHead
from onchip.features.head import Labelled
from onchip.features.linear import HeadLoss, LinearProblem
from onchip.features.parts import Part, Parts
from onchip.runs.model import ModelCard
from onchip.runtime.classes import ImageClass
from onchip.runtime.preprocess import Preprocess
from onchip.tasks import task_of

NAMES = "4.token", "4.mean", "2.token", "2.mean", "4.max"
PARTS = Parts(tuple(Part(name, int(name[0]), 20) for name in NAMES), 2)
CARD = ModelCard(
    architecture="vit",
    classes=tuple(map(ImageClass.of, "ab")),
    preprocess=Preprocess(height=8, width=8, channels=3),
)
TASK = task_of(CARD)


def head_for(useful, count=120, seed=0):
    """Only the part at the position `useful` shows the class. The parts differ in scale."""
    rng, labels = np.random.default_rng(seed), np.arange(count, dtype=np.int32) % 2
    features = rng.normal(size=(count, 5, 20))
    if useful is not None:
        features[:, useful] += labels[:, None] * 0.8
    features = (features * np.array([1, 5, 100, 0.01, 1])[:, None] + 7).reshape(count, -1)
    ids = rng.integers(2**64, size=count, dtype=np.uint64)
    images = Labelled(features.astype(np.float32), labels, ids, ids)
    return ChosenHead(TASK, images, HeadLoss(), PARTS), images


@pytest.mark.parametrize("most_squared", [2000, 10])
@pytest.mark.parametrize(("useful", "chosen"), [(0, (0, 1, 4)), (3, (2, 3))])
def test_the_block_that_shows_the_class_is_chosen(monkeypatch, most_squared, useful, chosen):
    monkeypatch.setattr(choice, "MAX_SQUARED", most_squared)
    (head, _), (_, fresh) = head_for(useful), head_for(useful, seed=1)
    kernel, bias = head.fit()
    assert head.choice.positions == chosen
    assert np.flatnonzero(kernel.any(1)).tolist() == PARTS.columns(chosen).tolist()
    assert ((fresh.features @ kernel + bias).argmax(1) == fresh.labels).mean() > 0.85
    assert (head.all_out_of_fold.argmax(1) == head.images.labels).mean() > 0.85


def test_the_labels_of_a_fold_have_no_effect_on_its_answers():
    head, images = head_for(None, 60)
    held, labels = head.folds.fold == 0, images.labels.copy()
    labels[held] ^= 1
    other = ChosenHead(TASK, images._replace(labels=labels), HeadLoss(), PARTS)
    other.folds = head.folds
    np.testing.assert_allclose(other.all_out_of_fold[held], head.all_out_of_fold[held], atol=1e-4)


def test_a_large_set_is_chosen_for_by_a_sample(monkeypatch):
    monkeypatch.setattr(choice, "MAX_SAMPLE", 100)
    head, _ = head_for(3, 1000)
    assert len(head._sample) == 100 and head.choice.positions == (2, 3)


@pytest.mark.parametrize(("classes", "each", "in_group"), [(300, 4, 1), (150, 30, 1), (2, 900, 90)])
def test_a_sample_can_choose_among_many_classes_or_large_groups(
    monkeypatch, classes, each, in_group
):
    monkeypatch.setattr(choice, "MAX_SAMPLE", 100)
    rng, rows = np.random.default_rng(0), np.arange(classes * each)
    labels, features = np.int32(rows // each), rng.normal(size=(len(rows), 5, 20))
    features[:, 3] += 2 * rng.normal(size=(classes, 20))[labels]
    ids = rng.integers(2**64, size=len(rows), dtype=np.uint64)
    images = Labelled(np.float32(features.reshape(-1, 100)), labels, ids, rows // in_group)
    card = dataclasses.replace(CARD, classes=tuple(ImageClass.of(str(n)) for n in range(classes)))
    head = ChosenHead(task_of(card), images, HeadLoss(), PARTS)
    kernel, bias = head.fit()
    assert len(head._sample) == 100 and head.choice.positions == (2, 3)
    assert ((images.features @ kernel + bias).argmax(1) == labels).mean() > 0.9


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 9)), min_size=1), st.integers(1, 20))
def test_a_sample_has_its_size_and_ignores_the_order_of_the_images(pairs, count):
    labels, groups = np.array(pairs).T
    ids = np.random.default_rng(0).integers(2**64, size=len(pairs), dtype=np.uint64)
    columns = labels, labels, ids, groups
    rows = Labelled(*columns).sample(TASK, count)
    backwards = Labelled(*(column[::-1] for column in columns)).sample(TASK, count)
    assert len(set(rows)) == min(count, len(pairs))
    assert set(ids[rows]) == set(ids[::-1][backwards])


@given(st.lists(st.integers(0, 5), min_size=6, max_size=14).filter(lambda g: len(set(g)) > 2))
def test_the_closed_form_equals_fitting_again_without_each_group(groups):
    groups, rng = np.array(groups), np.random.default_rng(0)
    features, targets = rng.normal(size=(len(groups), 4)), rng.normal(size=(len(groups), 2))
    found = choice._left_out_errors(features @ features.T, targets, groups)
    l2, error = choice.PENALTIES[-1] * len(groups), 0
    for group in set(groups):
        x, y = features[groups != group], targets[groups != group]
        kernel = np.linalg.solve((c := x - x.mean(0)).T @ c + l2 * np.eye(4), c.T @ y)
        predicted = (features[groups == group] - x.mean(0)) @ kernel + y.mean(0)
        error += ((predicted - targets[groups == group]) ** 2).sum()
    assert found[-1] == pytest.approx(error)


@pytest.mark.parametrize("count", [30, 300])
def test_a_least_squares_fit_is_the_minimum_of_its_loss(count):
    _, images = head_for(0, count)
    features, labels = images.features[:, :40], (np.arange(count) % 5 == 0).astype(np.int32)
    kernel, bias = LinearProblem(TASK, features, labels, HeadLoss(squared=True)).fit(0.1)
    errors = features @ kernel + bias - TASK.squared_scale * TASK.targets(labels)
    errors *= TASK.balance(labels)[labels, None] / count
    assert (
        np.abs((features - 7).T @ errors + 0.1 * kernel).max() < 2e-3 > np.abs(errors.sum(0)).max()
    )
