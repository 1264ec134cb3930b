"""The benchmarks' bookkeeping, and that the peers get the same models. Nothing here is timed."""

import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))

from helpers import stripes_file

from benchmarks import accuracy, datasets, processes, steps
from benchmarks.__main__ import main
from benchmarks.cases import CASES
from benchmarks.frameworks.with_onchip import setup_for
from onchip.data.store import memory_store

pytestmark = pytest.mark.slow


@pytest.mark.long
def test_steps_reports_onchip_and_names_an_absent_peer(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(steps, "missing", lambda library, *_: [library])
    out = tmp_path / "new" / "steps.json"
    quick = ["--rounds", "2", "--seconds", "0.01", "--batch-size", "4"]
    assert main(["steps", "--models", "mnist-mlp", *quick, "--out", str(out)]) == 0
    record = json.loads(out.read_text())
    (row,) = record["tables"]["Step speed on the CPU"]
    ours = row["measured"]["frameworks"]["onchip"]
    assert ours["flops_per_image"] == 3 * 2 * (784 * 512 + 512 * 10)
    assert len(ours["images_per_s"]) == 2
    assert row["cells"]["target"] == ""
    assert "jax" in record["versions"]
    printed = capsys.readouterr().out
    assert "| mnist-mlp (4) |" in printed
    assert "keras:jax was left out, because keras is not installed." in printed


@pytest.mark.parametrize(
    ("framework", "limit", "reason"),
    [("nobody", "60", "No module named"), ("onchip", "0", "ran out of time")],
)
def test_a_failure_loses_only_its_row(framework, limit, reason, monkeypatch, capsys):
    monkeypatch.setattr(steps, "frameworks", lambda *_: [framework])
    monkeypatch.setattr(steps.Comparison, "_is_available", lambda *_: True)
    models = ["mnist-mlp", "mnist-lenet"]
    assert main(["steps", "--models", *models, "--limit", limit, "--together", "2"]) == 1
    printed = capsys.readouterr().out
    assert printed.count("| failed |") == printed.count(reason) == 2


@pytest.mark.parametrize(
    ("model", "on_gpu", "peers", "expected"),
    [
        ("mnist-mlp", False, {"torch:nchw": 40, "torch:channels-last": 51}, "2x: missed"),
        ("mnist-mlp", False, {"torch:nchw": 50, "keras:jax": 20}, "2x: met"),
        ("resnet50", True, {"torch:eager": 60, "torch:compiled": 95}, "1.1x: missed"),
        ("resnet50", True, {"torch:eager": 60}, ""),
        ("dinov2-140", False, {"torch:nchw": 50, "onnx:runtime": 80}, "1.3x: missed"),
    ],
)
def test_targets_go_by_the_best_peer(model, on_gpu, peers, expected):
    assert steps._target(model, {"onchip": 100, **peers}, on_gpu) == expected


@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if case.training and case.architecture != "vit"]
)
def test_pytorch_has_the_same_number_of_weights(name):
    torch, case = pytest.importorskip("torch"), CASES[name]
    pytest.importorskip("torchvision")
    from benchmarks.frameworks.torch_models import model_for

    ours = setup_for(case.settings(), memory_store(*case.examples(1)), case.classes, "cpu").network
    with torch.device("cpu" if case.small else "meta"):
        theirs = model_for(case.settings(), case.shape, case.classes)
    assert sum(w.numel() for w in theirs.parameters()) == sum(
        like.size for like in ours.shapes[0].values()
    )


def test_the_clock_pauses_for_evaluations_and_a_miss_counts_as_infinite():
    rows = [
        {"split": "train", "seconds": 4, "accuracy": 1.0},
        {"split": "test", "seconds": 6, "accuracy": 0.8},
        {"split": "test", "seconds": 12, "accuracy": 0.95},
        {"split": "test", "seconds": 18, "accuracy": 0.9},
    ]
    scores = accuracy.evaluations(processes.Trained(None, {"timing": {"evaluation_s": 3}}, rows))
    hit, miss = accuracy.first_at(0.9, scores), accuracy.first_at(0.99, scores)
    assert (hit, miss) == ((10, 0.95, True), (15, 0.9, False))
    assert accuracy.median([hit, miss, hit]) == 10
    assert accuracy.median([hit, miss, miss]) == math.inf


@pytest.mark.long
def test_a_whole_run_gives_its_accuracy_and_time(tmp_path):
    data, out = stripes_file(tmp_path / "stripes.npz"), tmp_path / "out.json"
    quick = ["--fashion", str(data), "--seeds", "1", "--max-steps", "1", "--out", str(out)]
    assert main(["accuracy", "--parts", "fashion-long", *quick]) == 0
    (row,) = json.loads(out.read_text())["tables"]["Whole runs, with empty caches"]
    assert row["cells"]["test accuracy"] == f"{row['measured']['accuracy'][0]:.2%}"
    assert row["measured"]["seconds"][0] > 0


def test_a_process_that_fails_is_quoted():
    with pytest.raises(processes.Failed, match="status 1: no such luck"):
        processes.python("-c", "raise SystemExit('no such luck')")


def test_peers_get_the_same_arrays(tmp_path):
    given = stripes_file(tmp_path / "given.npz")
    with (
        np.load(given) as before,
        np.load(datasets.as_npz(str(given), tmp_path / "a.npz")) as after,
    ):
        for name in before:
            np.testing.assert_array_equal(after[name].squeeze(), before[name])


def test_peers_get_one_split_of_the_same_files(tmp_path):
    for shade in range(20):
        folder = tmp_path / "given" / ("dark" if shade < 10 else "light")
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 10 * shade).save(folder / f"{shade}.png")
    made = datasets.as_folders(str(tmp_path / "given"), tmp_path / "made")
    assert [len(list(folder.iterdir())) for folder in sorted(made.glob("*/*"))] == [2, 2, 8, 8]
    before, after = (
        sorted(path.read_bytes() for path in top.rglob("*.png"))
        for top in (tmp_path / "given", made)
    )
    assert before == after
