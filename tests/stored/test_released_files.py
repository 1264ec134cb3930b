"""Files that a release wrote must open, resume and compare. Never rewrite them.

Each folder is named after a released commit. `write_files.py` shows how `ceaf551` was made. In
`2c4da03`, each recipe was trained twice on `stripes.npz`: to the end, and until a SIGTERM.
`adam.toml` fits a classifier on features, then trains on pixels, and was interrupted in each phase.
"""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from stored.write_files import FLAGS, INTERRUPTED, RUNS, answers

import onchip
from onchip.cloud.ledger import Ledger
from onchip.runs.scores import wilson_interval

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
TOLERANCE = {"rtol": 1e-3, "atol": 1e-4}
"""For processors that add in another order."""

FINISHED = {f"ceaf551/{name}": arguments for name, arguments in RUNS.items()} | {
    f"2c4da03/{name}-finished": {"data": "stripes.npz", "recipe": f"{name}.toml"}
    for name in ("adam", "muon", "rmsprop")
}
"""The arguments that each run was trained with."""
STOPPED = {f"ceaf551/{name}": finished for name, (finished, _) in INTERRUPTED.items()} | {
    f"2c4da03/{name}": f"{name.partition('-')[0]}-finished"
    for name in (path.name for path in sorted(HERE.glob("2c4da03/*-interrupted*")))
}
"""The finished run that each interrupted one repeats."""
STOPPED_ON_FEATURES = [
    "ceaf551/features-interrupted",
    "ceaf551/tuned-interrupted-on-features",
    "2c4da03/adam-interrupted",
]
ON_PIXELS = [
    *(f"ceaf551/{name}" for name in ("single", "multi", "number", "distilled", "fixed")),
    *(f"2c4da03/{name}-finished" for name in ("muon", "rmsprop")),
]


@pytest.fixture
def enter(tmp_path):
    """Given RELEASE/NAME, changes to a copy of that release's folder and returns NAME."""
    with contextlib.ExitStack() as stack:

        def enter(stored):
            release, name = stored.split("/", 1)
            stack.enter_context(contextlib.chdir(shutil.copytree(HERE / release, tmp_path / "all")))
            return name

        yield enter


def record(run):
    return json.loads(Path(run, "run.json").read_text("utf-8"))


def weights(run):
    stored = load_file(Path(run, "model.safetensors"))
    return {name: value for name, value in stored.items() if not name.startswith("reference/")}


def assert_same_weights(run, released):
    now, then = weights(run), weights(released)
    assert now.keys() == then.keys()
    for name in then:
        np.testing.assert_allclose(now[name], then[name], **TOLERANCE, err_msg=name)


def assert_holds(now, then):
    """`now` has all that `then` has, and may have more keys."""
    if isinstance(then, dict):
        for key in then:
            assert_holds(now[key], then[key])
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_holds(*pair)
    else:
        assert now == (pytest.approx(then, rel=1e-3, abs=1e-4) if type(then) is float else then)


def resume(enter, stored):
    """Returns the resumed run, and the one that the release trained without a stop."""
    run, released = enter(stored), STOPPED[stored]
    arguments = FINISHED[f"{stored.partition('/')[0]}/{released}"]
    before = record(run)
    now = onchip.train(out=run, resume=True, **arguments, **FLAGS)
    assert (before["status"], now["status"]) == ("interrupted", "finished")
    assert len(now["receipt"]["stretches"]) == 2
    assert now["cost"]["usd"] > before["cost"]["usd"]
    assert now["result"]["count"] == record(released)["result"]["count"]
    return run, released


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_gives_the_stored_answers(enter, name):
    enter(f"ceaf551/{name}")
    then, now = json.loads(Path("answers.json").read_text("utf-8"))[name], answers(name)
    if name == "fixed":  # The release compared it with the labels from before the fixes.
        del then["scores"]
        then["predictions"][0] |= {"truth": "red", "correct": False}
    for stored, found in zip(then["predictions"], now["predictions"], strict=True):
        stored.pop("error", None)  # It follows from `value`, and has fewer digits.
        found["path"] = Path(found["path"]).as_posix()
    assert_holds(now, then)


@pytest.mark.parametrize("name", ["adam-finished", "muon-finished", "rmsprop-finished"])
@pytest.mark.parametrize("file", ["", "model.safetensors"])
def test_a_finished_run_gets_the_stored_score(enter, name, file):
    then = record(enter(f"2c4da03/{name}"))["result"]
    now = onchip.eval(Path(name, file), "stripes.npz", device="cpu", precision="float32")
    assert_holds(now, {key: then[key] for key in ("accuracy", "count", "loss")})


@pytest.mark.parametrize("stored", [name for name in STOPPED if name not in STOPPED_ON_FEATURES])
def test_a_run_stopped_on_pixels_resumes_to_the_released_weights(enter, stored):
    stopped = int(max((HERE / stored / "checkpoints").iterdir()).stem.removeprefix("step-"))
    run, released = resume(enter, stored)
    assert record(run)["receipt"]["stretches"][-1]["first_step"] == stopped
    assert stopped < record(run)["steps"] == record(released)["steps"]
    assert_same_weights(run, released)


@pytest.mark.parametrize("stored", STOPPED_ON_FEATURES)
def test_a_run_stopped_on_features_resumes_to_the_released_accuracy(enter, stored):
    now, then = (record(run)["result"] for run in resume(enter, stored))
    assert now["accuracy"] >= wilson_interval(then["accuracy"], then["count"])["low"]


@pytest.mark.parametrize("stored", ON_PIXELS)
def test_a_recipe_on_pixels_trains_to_the_released_weights(enter, stored):
    released = enter(stored)
    now = onchip.train(out="new", **FINISHED[stored], **FLAGS)
    assert now["data"]["fingerprint"] == record(released)["data"]["fingerprint"]
    assert now["steps"] == record(released)["steps"]
    assert_same_weights("new", released)


@pytest.mark.parametrize("stored", ["ceaf551/features-number", "ceaf551/tuned"])
def test_a_recipe_on_features_still_learns(enter, stored):
    then = record(enter(stored))["result"]
    now = onchip.train(out="new", **FINISHED[stored], **FLAGS)["result"]
    if "mae" in then:
        assert now["mae"] <= then["interval"]["high"]
    else:
        assert now["accuracy"] >= then["interval"]["low"]


@pytest.mark.parametrize("stored", ["ceaf551/fixed", "ceaf551/features", "2c4da03/muon-finished"])
def test_resuming_a_finished_run_returns_its_result(enter, stored):
    then = record(enter(stored))["result"]
    now = onchip.train(out=Path(stored).name, resume=True, **FINISHED[stored], **FLAGS)
    assert_holds(now["result"], then)


@pytest.mark.parametrize("stored", [*FINISHED, *STOPPED])
def test_a_report_is_drawn_from_what_was_stored(enter, stored):
    onchip.report(run := enter(stored))
    page, result = Path(run, "report.html").read_text("utf-8"), record(run)["result"]
    assert ("95% interval" if result else "interrupted") in page
    if result and "accuracy" in result:
        assert f"{result['accuracy']:.0%} accuracy" in page
    if (pictures := Path(run, "report.json")).exists():
        assert json.loads(pictures.read_bytes())["samples"][0]["image"] in page


@pytest.mark.parametrize("stored", [*FINISHED, *STOPPED])
def test_a_run_compares_with_a_benchmark_result(enter, stored):
    run = enter(stored)
    measured = json.loads(Path("bench.json").read_text("utf-8"))["results"][0]["images_per_s"]
    rows = [row for group in onchip.compare("bench.json", run)["groups"] for row in group["rows"]]
    speeds = [row["images_per_s"]["median"] for row in rows if row["images_per_s"]]
    expected = filter(None, [measured, record(run)["receipt"]["images_per_s"]])
    assert len(rows) == 2 and sorted(speeds) == pytest.approx(sorted(expected))


@pytest.mark.parametrize("stored", ["ceaf551/single", "2c4da03/rmsprop-finished"])
def test_a_benchmark_of_the_time_to_an_accuracy_compares_with_a_run(enter, stored):
    groups = onchip.compare("bench-target.json", enter(stored))["groups"]
    assert [row["to_target"]["accuracy"] for group in groups for row in group["rows"]] == [0.5, 0.5]


@pytest.mark.parametrize("name", ["single", "multi", "number", "features"])
def test_a_finished_run_exports(enter, name):
    pytest.importorskip("onnxruntime")
    exported = onchip.export(enter(f"ceaf551/{name}"), out="new.onnx")
    assert exported["largest_difference"] < 1e-3


def test_an_export_to_keras_gives_the_answers_of_its_run(enter):
    pytest.importorskip("keras")
    images = np.load(HERE / "ceaf551/number.npz")["x_train"][:6]
    exported, trained = (
        onchip.predict(name, images, device="cpu", precision="float32")["predictions"]
        for name in (enter("ceaf551/number.keras"), "number")
    )
    assert_holds([one["value"] for one in exported], [one["value"] for one in trained])


def test_the_ledger_of_a_tpu_run_keeps_its_tpu_and_its_cost(enter):
    ledger = Ledger.read(Path(enter("ceaf551/remote")))
    assert (ledger.address.name, ledger.acquired, ledger.usd) == ("busy", "created", 0.2)
    assert ledger.billing_since == 1_700_000_000
