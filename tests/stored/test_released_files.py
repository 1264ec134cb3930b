"""Files written by the released commit 2c4da03 must open, resume and compare. Never rewrite them.

Each recipe there was trained twice on `stripes.npz`: to the end in `NAME-finished`, and until a
SIGTERM in `NAME-interrupted`. `adam.toml` has two phases and was interrupted in each. TensorBoard's
events and `report.html` were left out.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file
from stored import surface

import onchip

pytestmark = pytest.mark.slow

FLAGS = {"device": "cpu", "precision": "float32", "price": 0.5}
FINISHED = ["adam-finished", "muon-finished", "rmsprop-finished"]
INTERRUPTED = ["adam-interrupted", "adam-interrupted-2", "muon-interrupted", "rmsprop-interrupted"]
TOLERANCE = {"rtol": 1e-3, "atol": 1e-4}
"""For processors that add in another order."""


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(surface.STORED, tmp_path / "copy"))


def record(run):
    return json.loads(Path(run, "run.json").read_text("utf-8"))


def metrics(run):
    return list(map(json.loads, Path(run, "metrics.jsonl").read_text("utf-8").splitlines()))


def last_checkpoint(run):
    return max(Path(run, "checkpoints").glob("*.safetensors"))


def header(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["onchip"].partition(" ")[2])


def stored_names(run):
    """Every key and tensor name in a run's files."""
    files = {name: Path(run, f"{name}.safetensors") for name in ("model", "splits")}
    files["checkpoint"] = last_checkpoint(run)
    rows = {row["split"]: row for row in metrics(run)}
    return {
        "run.json": surface.keys(record(run)),
        "metrics.jsonl": surface.keys(rows),
        "headers": {name: surface.keys(header(path)) for name, path in files.items()},
        "tensors": {
            name: {key: f"{value.dtype} {value.shape}" for key, value in load_file(path).items()}
            for name, path in files.items()
        },
    }


def assert_same_tensors(path, released):
    now = load_file(path)
    for name, then in load_file(released).items():
        np.testing.assert_allclose(now[name], then, **TOLERANCE, err_msg=name)


@pytest.mark.parametrize("run", FINISHED)
def test_a_finished_run_gives_the_answers_that_it_gave_then(run):
    then, now = (
        record(run)["result"],
        onchip.eval(run, "stripes.npz", device="cpu", precision="float32"),
    )
    assert (now["accuracy"], now["count"]) == (pytest.approx(then["accuracy"]), then["count"])
    assert now["loss"] == pytest.approx(then["loss"], rel=1e-3)


@pytest.mark.parametrize("run", INTERRUPTED)
def test_an_interrupted_run_resumes_to_the_released_weights_and_stored_names(run):
    name, stopped = run.partition("-")[0], header(last_checkpoint(run))["step"]
    released = f"{name}-finished"
    now = onchip.train("stripes.npz", recipe=f"{name}.toml", out=run, resume=True, **FLAGS)
    assert [one["first_step"] for one in now["receipt"]["stretches"]] == [0, stopped]
    assert stopped < now["steps"] == record(released)["steps"]
    assert_same_tensors(f"{run}/model.safetensors", f"{released}/model.safetensors")
    assert_same_tensors(last_checkpoint(run), last_checkpoint(released))
    assert surface.lost(stored_names(released), stored_names(run)) == []


@pytest.mark.parametrize("name", ["adam", "muon", "rmsprop"])
def test_a_recipe_trains_to_the_released_weights_and_stored_names(name):
    released = f"{name}-finished"
    now = onchip.train("stripes.npz", recipe=f"{name}.toml", out="new", **FLAGS)
    assert_same_tensors("new/model.safetensors", f"{released}/model.safetensors")
    assert surface.lost(stored_names(released), stored_names("new")) == []
    assert now["data"]["fingerprint"] == record(released)["data"]["fingerprint"]


@pytest.mark.parametrize("run", FINISHED + INTERRUPTED)
def test_a_report_is_drawn_from_what_was_stored(run):
    onchip.report(run)
    result = record(run)["result"]
    expected = f"{result['accuracy']:.0%} accuracy (95% interval" if result else "interrupted"
    assert expected in Path(run, "report.html").read_text("utf-8")


@pytest.mark.parametrize("run", FINISHED + INTERRUPTED)
def test_a_run_compares_with_a_benchmark_result(run):
    measured = json.loads(Path("bench.json").read_text("utf-8"))["results"][0]["images_per_s"]
    rows = [row for group in onchip.compare("bench.json", run)["groups"] for row in group["rows"]]
    speeds = [row["images_per_s"]["median"] for row in rows]
    expected = [measured, record(run)["receipt"]["images_per_s"]]
    assert sorted(speeds) == pytest.approx(sorted(expected))


def test_a_benchmark_of_the_time_to_an_accuracy_compares_with_a_run():
    groups = onchip.compare("bench-target.json", "rmsprop-finished")["groups"]
    rows = [row for group in groups for row in group["rows"]]
    assert [row["to_target"]["accuracy"] for row in rows] == [0.5, 0.5]
