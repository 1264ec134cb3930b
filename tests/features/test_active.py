import numpy as np
import pytest

from onchip.data.duplicates import unit_vectors
from onchip.features import active


def blobs(seed, count=60, classes=4):
    rng, labels = np.random.default_rng(seed), np.arange(count) % classes
    features = np.float32(
        rng.normal(size=(classes, 50))[labels] + 0.4 * rng.normal(size=(count, 50))
    )
    return active.Projection(features, None)(features), np.eye(classes, dtype=np.float32)[labels]


@pytest.mark.parametrize("seed", range(3))
def test_a_left_out_answer_is_that_of_a_fit_without_the_image(seed, monkeypatch):
    monkeypatch.setattr(active, "PENALTIES", np.array([0.1] * 3))
    monkeypatch.setattr(active, "EARLY_SHARES", (0.15,))
    points, targets = blobs(seed)
    without = active.QuickHead(points[1:], targets[1:]).scores(points[:1])[0]
    np.testing.assert_allclose(active.QuickHead(points, targets).left_out[0], without, atol=1e-3)


def test_a_prior_answers_for_classes_without_labels_and_yields_to_labels():
    points, targets = blobs(0)
    few = active.QuickHead(points[:2], targets[:2], targets[:2])
    assert np.array_equal(few.scores(points, targets).argmax(1), targets.argmax(1))
    wrong = np.float32(np.random.default_rng(0).dirichlet([0.1] * 4, len(points)))
    assert active.QuickHead(points, targets, wrong).prior_weight == 0


@pytest.mark.parametrize("seed", range(3))
def test_the_choice_of_images_is_the_greedy_one(seed):
    rng = np.random.default_rng(seed)
    points, doubt = unit_vectors(rng.normal(size=(40, 5))), rng.random(40)
    kernel, covered, wanted = (
        np.exp((points @ points.T - 1) / active.KERNEL_WIDTH),
        np.exp(-2 / active.KERNEL_WIDTH),
        [],
    )
    for _ in range(6):
        wanted.append(int((np.maximum(kernel - covered, 0) @ (doubt**3 + 1e-3)).argmax()))
        covered = np.maximum(covered, kernel[wanted[-1]])
    assert active.most_useful(points, -np.ones(40, np.float32), doubt, 6) == wanted
    assert sorted(active.most_useful(0 * points, np.ones(40, np.float32), doubt, 99)) == list(
        range(40)
    )
