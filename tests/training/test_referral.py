"""--max-error and --max-missed: the bounds hold, and every way of predicting follows the rule."""

import csv

import numpy as np
import pytest
from helpers import TINY_CNN, written
from scipy.stats import binom
from small_models import CLASSES, stored
from typer.testing import CliRunner

import onchip
from onchip.cli import app
from onchip.runtime.label_space import LabelSpace
from onchip.tasks import referral


def answers(space, count, seed):
    """Of a model whose probabilities are right."""
    rng = np.random.default_rng(seed)
    probabilities = space.activate(np.float32(rng.normal(0, 4, (count, 3))))
    if space.exclusive:
        true = np.eye(3, dtype=bool)[
            (probabilities.cumsum(1) < rng.random((count, 1))).sum(1).clip(0, 2)
        ]
    else:
        true = rng.random((count, 3)) < probabilities
    return referral.Answers(probabilities, true, np.zeros(count, bool))


@pytest.mark.parametrize(("task", "limit"), [("single", 0.1), ("multi", 0.2)])
def test_the_limits_hold_in_95_of_100_data_sets_and_something_is_automated(task, limit):
    space = LabelSpace.of(task, CLASSES)
    future, found = answers(space, 20_000, 1000), []
    for seed in range(60):
        known = answers(space, 800, seed)
        by_error, by_missed = (
            referral.fit_rule(space, known, *limits)[0]
            for limits in ((limit, {}), (None, {1: 0.03}))
        )
        one, other = (referral.measure(rule, future, {1: 0.03}) for rule in (by_error, by_missed))
        found.append(
            (one["error"] or 0, other["missed"]["Füchse"], one["automated"], other["automated"])
        )
    errors, missed, *automated = np.array(found).T
    assert (errors > limit).sum() <= 6 and (missed > 0.03).sum() <= 6
    assert (
        np.median(errors) > limit / 2
        and np.median(missed) > 0.005
        and np.median(automated, 1).min() > 0.2
    )


@pytest.mark.parametrize(("rate", "needed"), [(0.02, 149), (0.05, 59), (0.1, 29), (0.001, 2995)])
def test_the_fewest_images_for_a_limit(rate, needed):
    assert referral.images_needed(rate) == needed
    assert referral.errors_allowed(np.array([0, needed - 1, needed]), rate).tolist() == [-1, -1, 0]
    allowed = referral.errors_allowed(20 * needed, rate)
    assert binom.cdf(allowed, 20 * needed, rate) <= 0.05 < binom.cdf(allowed + 1, 20 * needed, rate)


def test_too_few_images_promise_nothing_and_say_how_many_it_takes():
    space = LabelSpace.of("single", CLASSES)
    known = answers(space, 40, 0)
    rule, (reason,) = referral.fit_rule(space, known, 0.02, {})
    assert rule.referred(known.probabilities).all() and "and there are 40" in reason
    rule, (reason,) = referral.fit_rule(space, known, None, {0: 0.02})
    assert "at least 149 unrelated images of cat" in reason
    assert (rule.referred(known.probabilities) == (known.probabilities.argmax(1) != 0)).all()


def test_test_images_that_break_a_limit_are_reported():
    space = LabelSpace.of("single", CLASSES)
    rule, _ = referral.fit_rule(space, answers(space, 800, 0), 0.1, {1: 0.1})
    alike = answers(space, 400, 1)
    other = alike._replace(true=np.vstack([alike.true[:200], alike.true[:200]]))
    assert referral.broken_limits(rule, alike, 0.1, {1: 0.1}) == []
    first, second = referral.broken_limits(rule, other, 0.1, {1: 0.1})
    assert first.startswith("--max-error 0.1 does not") and "Füchse=0.1 does not" in second


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_error": 2}, "between 0 and 1"),
        ({"max_error": 0}, "between 0 and 1"),
        ({"max_error": float("nan")}, "max.error"),
        ({"max_missed": ["1"]}, "CLASS=RATE"),
        ({"max_missed": ["1=2%"]}, "CLASS=RATE"),
        ({"max_missed": {"7": 0.1}}, "'7', which is not a class"),
        ({"max_error": 0.1, "task": "number"}, "predicts a number"),
    ],
)
def test_a_limit_that_means_nothing_is_refused(tmp_path, flags, message):
    with pytest.raises(onchip.InputError, match=message):
        onchip.train(shades(20, 0), recipe="mnist-mlp", out=tmp_path / "run", device="cpu", **flags)


def shades(count, seed):
    """Two classes whose brightness overlaps."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    means = rng.normal(100 + 50 * labels, 22)[:, None, None, None]
    return np.uint8((means + rng.normal(0, 12, (count, 10, 12, 3))).clip(0, 255)), labels


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["head", "layers"])
def test_a_run_keeps_its_limits_everywhere(tmp_path, kind):
    (x, y), (x_test, y_test), run = shades(1500, 0), shades(300, 1), tmp_path / "run"
    np.savez(data := tmp_path / "data.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    how = ["--model", stored(tmp_path, "vit"), "--drop-classes"]
    how = (
        how
        if kind == "head"
        else ["--recipe", written(tmp_path / "tiny.toml", TINY_CNN), "--val", 0.4]
    )
    flags = [
        "train",
        data,
        *how,
        "--max-error",
        0.08,
        "--max-missed",
        "1=0.1",
        "--out",
        run,
        "--device",
        "cpu",
        "--group-by",
        "none",
    ]
    printed = CliRunner().invoke(app, list(map(str, flags))).stdout
    assert [line[:14].strip() for line in printed.splitlines() if line[0] != " "][:2] == [
        "Result",
        "Automated",
    ]
    assert (
        "Receipt"
        in CliRunner().invoke(app, list(map(str, [*flags, "--resume", "--verbose"]))).stdout
    )
    decision = onchip.train(data, out=run, resume=True, device="cpu")["decision"]
    assert (
        0.3 < decision["automated"] < 0.95
        and decision["error"] <= 0.08
        and decision["missed"]["1"] <= 0.1
    )
    found = onchip.predict(
        run, data, device="cpu", csv=tmp_path / "p.csv", sort=tmp_path / "sorted"
    )
    referred = [prediction["refer"] for prediction in found["predictions"]]
    assert 1 - np.mean(referred) == pytest.approx(decision["automated"], abs=0.04)
    assert found["sorted"]["refer"] + found["sorted"].get("unknown", 0) == sum(referred)
    with (tmp_path / "p.csv").open() as table:
        assert [row["refer"] == "True" for row in csv.DictReader(table)] == referred
    assert "How much can be automated" in (run / "report.html").read_text("utf-8")
    runtime = pytest.importorskip("onnxruntime")
    exported = onchip.export(run, to="onnx")
    assert exported["outputs"] == ["probabilities", "unknown", "distance", "refer"]
    assert [p["refer"] for p in onchip.load(exported["path"]).predict(x_test)] == referred
    if kind == "layers":  # The other model crops.
        session = runtime.InferenceSession(exported["path"])
        assert session.run(["refer"], {"pixels": np.float32(x_test)})[0].tolist() == referred
    with pytest.raises(onchip.InputError, match="cannot refer"):
        onchip.export(run, to="keras")
