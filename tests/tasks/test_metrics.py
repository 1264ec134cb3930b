"""The tasks' scores, intervals and thresholds, against their definitions."""

import jax
import numpy as np
import pytest
from scipy import stats

from onchip.runs import scores
from onchip.runs.model import ModelCard
from onchip.runtime import notes, unknown
from onchip.runtime.classes import ImageClass
from onchip.runtime.preprocess import Preprocess
from onchip.tasks import Outputs, task_of
from onchip.tasks.multi_label import average_precisions, best_thresholds


def task(name, classes, **more):
    classes = tuple(ImageClass.of(label) for label in classes)
    preprocess = Preprocess(height=8, width=8, channels=1)
    card = ModelCard(
        architecture="stack", classes=classes, preprocess=preprocess, task=name, **more
    )
    return task_of(card)


def outputs(logits, labels):
    return [Outputs(np.arange(len(labels)), labels, logits, np.ones(len(labels), bool))]


@pytest.mark.parametrize("seed", range(10))
def test_average_precision_is_the_mean_precision_at_each_true_image(seed):
    rng = np.random.default_rng(seed)
    values, true = rng.integers(0, 6, (30, 3)) / 5, rng.random((30, 3)) < 0.4
    expected = [
        np.mean([t[v >= cut].mean() for cut in v[t]]) for v, t in zip(values.T, true.T, strict=True)
    ]
    assert average_precisions(values, true, np.ones((1, 30)))[0] == pytest.approx(expected)


def test_several_labels_leave_out_unlabelled_images_and_labels_that_no_image_has():
    labels = np.array([[1, 0, 0], [0, 0, 0], [1, 1, 0], [-1, -1, -1]], np.int8)
    logits = np.array([[2, -1, -3], [1, -2, -3], [-1, 3, -3], [9, 9, 9]], np.float32)
    multi = task("multi", "abc")
    result = multi.evaluate(outputs(logits, labels))
    assert result.count == 3
    assert result.metrics == pytest.approx(
        {"map": (5 / 6 + 1) / 2, "precision": 0.75, "recall": 0.75, "f1": 0.75}
    )
    assert [row["average_precision"] for row in multi.details(result)["per_class"]][2] is None
    assert [answer["labels"] for answer in multi.space.answers(logits[:3])] == [["a"], ["a"], ["b"]]


def test_a_label_with_many_images_gets_its_own_threshold_and_one_with_none_the_shared_one():
    true = np.zeros((400, 3), bool)
    true[:200, :2] = True
    probabilities = np.where(true, [0.3, 0.9, 0], [0.1, 0.7, 0])
    low, high, shared = best_thresholds(probabilities, true)
    assert 0.1 < low <= 0.3
    assert 0.7 < high <= 0.9
    assert 0 < shared < 1


def test_a_number_is_scored_in_the_users_units():
    number = task("number", ["age"], value_mean=40.0, value_std=10.0)
    labels = np.array([30, 50, 70, np.nan])
    result = number.evaluate(outputs(np.array([[-1], [0], [2], [0]], np.float32), labels))
    assert result.metrics == pytest.approx({"mae": 20 / 3, "r2": 0.75, "baseline_mae": 50 / 3})
    assert number.space.answers(np.array([[0.5]]))[0]["value"] == 45
    assert number.rank(1.0, 9.0) > number.rank(2.0, 0.0)


def remarks(task, logits, labels, has_learning_rate=False):
    with notes.collect() as said:
        task.compare_with_guessing(task.evaluate(outputs(logits, labels)), has_learning_rate)
    return " ".join(said)


@pytest.mark.parametrize(
    ("confusion", "said"),
    [
        ([[5, 1], [1, 2]], "Note: An accuracy of 78% may or may not be better than always naming"),
        ([[12, 0], [4, 2]], ""),
        ([[35, 5], [8, 12]], ""),
        ([[85, 10], [0, 5]], ""),  # Under the 95% of always naming the first, yet far from chance.
        ([[9, 1], [0, 0]], ""),
        ([[40, 0], [20, 0]], "Warning: An accuracy of 67% on 60 images is no better than chance"),
        ([[255, 245], [245, 255]], "Warning: An accuracy of 51% on 1,000 images is not clearly"),
    ],
)
def test_only_what_the_figures_support_is_said_of_an_accuracy(confusion, said):
    labels, predicted = np.repeat([[0, 0, 1, 1], [0, 1, 0, 1]], np.ravel(confusion), axis=1)
    found = remarks(task("single", "ab"), np.eye(2)[predicted], labels)
    assert found.startswith(said) and bool(found) == bool(said)


@pytest.mark.parametrize("name", ["single", "multi", "number"])
def test_noise_is_warned_of_and_a_learning_rate_is_named_only_if_there_is_one(name):
    rng = np.random.default_rng(0)
    own = task(name, "a" if name == "number" else "abc")
    noise, signal = rng.normal(size=(2, 400, len(own.card.classes)))
    labels = {"single": signal.argmax(1), "multi": np.int8(signal > 1), "number": signal[:, 0]}[
        name
    ]
    assert remarks(own, noise, labels).endswith("then try more images.")
    assert remarks(own, noise, labels, has_learning_rate=True).endswith("or a lower --lr.")
    assert not remarks(own, signal + noise / 4, labels)


def test_the_baseline_of_map_is_that_of_random_rankings():
    rng, multi, labels = np.random.default_rng(0), task("multi", "ab"), np.int8(np.tri(8, 2, -5))
    results = [multi.evaluate(outputs(rng.normal(size=(8, 2)), labels)) for _ in range(1000)]
    mean = np.mean([result.metrics["map"] for result in results])
    assert multi.baseline(results[0]) == pytest.approx(mean, abs=0.015)


@pytest.mark.parametrize(("right", "count"), [(0, 5), (30, 39), (39, 39), (9912, 10000)])
def test_the_interval_of_an_accuracy_is_wilsons(right, count):
    low, high = stats.binomtest(right, count).proportion_ci(method="wilson")
    found = scores.wilson_interval(right / count, count)
    assert found == pytest.approx({"low": low, "high": high}, abs=1e-6)


def test_intervals_of_mae_and_map_cover_the_true_score_about_as_often_as_they_say():
    rng, multi = np.random.default_rng(0), task("multi", "abcd")

    def sample(count):
        labels = (rng.random((count, 4)) < 0.3).astype(np.int8)
        return multi.evaluate(outputs(1.5 * labels + rng.normal(size=(count, 4)), labels))

    def coverage(intervals, true):
        return np.mean([one["low"] <= true <= one["high"] for one in intervals])

    assert coverage((scores.mean_interval(rng.exponential(size=30)) for _ in range(300)), 1) > 0.9
    assert (
        coverage((multi.interval(sample(80)) for _ in range(40)), sample(20000).metrics["map"])
        >= 0.85
    )


@pytest.mark.parametrize(
    ("result", "line"),
    [
        ({"accuracy": 30 / 39, "count": 39}, "77% accuracy (95% interval 62% to 87%)"),
        ({"accuracy": 0.9912, "count": 10000}, "99.1% accuracy (95% interval 98.9% to 99.3%)"),
        (
            {"map": 0.5123, "interval": {"low": 0.41, "high": 0.62}},
            "0.51 mAP (95% interval 0.41 to 0.62)",
        ),
        (
            {"mae": 1234.5, "interval": {"low": 1010, "high": 1490}},
            "1,200 MAE (95% interval 1,000 to 1,500)",
        ),
    ],
)
def test_a_score_has_no_more_digits_than_its_interval_supports(result, line):
    assert scores.score_line(result) == line


def test_about_95_percent_of_images_like_the_held_out_ones_are_not_unknown():
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(4, 32))

    def features(count, among):
        return centres[rng.choice(among, count)] + 0.3 * rng.normal(size=(count, 32))

    reference = unknown.build_reference(features(200, [0, 1, 2]), features(400, [0, 1, 2]))
    flagged = reference.distances(features(2000, [0, 1, 2])) > reference.threshold
    assert flagged.mean() == pytest.approx(0.05, abs=0.025)
    others = features(100, [3]).astype(np.float32)
    assert (reference.distances(others) > reference.threshold).all()
    traced = jax.jit(lambda rows: reference.distances(rows))(others)
    assert np.asarray(traced) == pytest.approx(reference.distances(others), abs=1e-5)


@pytest.mark.parametrize("features", [2, 384, 1280, 25088])
def test_a_full_reference_is_under_2_mb(features):
    assert unknown.capacity(features) * features < 2_000_000
