"""Numbers that float32 would round to two values keep their precision in every command."""

import contextlib
import io
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import written
from PIL import Image

import onchip

pytestmark = pytest.mark.slow

START = 1_700_000_000
RECIPE = {
    "model": {"architecture": "stack", "options": {"layers": []}},
    "phase": [
        {
            "steps": 400,
            "batch_size": 32,
            "optimizer": {"name": "adam"},
            "schedule": {"lr": 0.1, "shape": "cosine"},
        }
    ],
}
LEVELS = np.arange(101)
IMAGES = np.uint8(2 * LEVELS[:, None, None] + np.random.default_rng(0).integers(0, 2, (101, 4, 4)))
DATA = IMAGES, START + LEVELS + 0.25
OPTIONS = {"recipe": RECIPE, "task": "number", "device": "cpu"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    record = onchip.train(DATA, out=tmp_path_factory.mktemp("large"), **OPTIONS)
    assert record["result"]["mae"] < 1 < 20 < record["result"]["baseline_mae"]
    return Path(record["path"])


def test_predictions_and_scores(run):
    result = onchip.predict(run, DATA, device="cpu")
    assert [p["truth"] for p in result["predictions"]] == DATA[1].tolist()
    assert np.abs([p["value"] for p in result["predictions"]] - DATA[1]).max() < 2
    assert result["decimals"] == 1
    assert onchip.eval(run, DATA, device="cpu")["mae"] < 1


def test_the_report_and_check_show_them_apart(run):
    marks = re.findall(r">(1,700,000,\d{3})<", (run / "report.html").read_text("utf-8"))
    assert len(set(marks)) > 3
    values = onchip.check(DATA, task="number")["values"]["train"]
    assert (values["min"], values["max"]) == (START + 0.25, START + 100.25)


def test_a_student_learns_them(run, tmp_path):
    assert onchip.train(DATA, teacher=run, out=tmp_path, **OPTIONS)["result"]["mae"] < 1


def test_a_head_on_features_learns_them_from_a_table_with_fixes(run, tmp_path):
    (data := tmp_path / "data").mkdir()
    for number, image in enumerate(IMAGES):
        Image.fromarray(image).save(data / f"{number}.png")
    rows = (f"{n}.png,{START + (90 if n == 7 else n)}" for n in LEVELS)
    written(data / "labels.csv", "\n".join(["file,time", *rows]))
    fixes = written(tmp_path / "fixes.csv", f"path,action,label\n7.png,relabel,{START + 7}.5\n")
    recipe = RECIPE | {"phase": [{"inputs": "features"}]}
    options = OPTIONS | {"recipe": recipe, "model": run, "fixes": fixes, "label": "time"}
    record = onchip.train(data, out=tmp_path / "run", **options)
    assert record["result"]["mae"] < 1
    found = onchip.predict(tmp_path / "run", data, device="cpu")["predictions"]
    assert {Path(p["path"]).name: p["truth"] for p in found}["7.png"] == START + 7.5


@pytest.mark.parametrize("to", ["onnx", "keras"])
def test_an_export_and_its_printed_code(run, request, tmp_path, monkeypatch, to):
    request.getfixturevalue("keras") if to == "keras" else pytest.importorskip("onnxruntime")
    result = onchip.export(run, out=tmp_path / f"model.{to}")
    assert result["outputs"][0] == "value_minus_mean"
    monkeypatch.chdir(tmp_path)
    Image.fromarray(IMAGES[37]).save("image.jpg", "PNG")
    (wanted,) = onchip.load(run, device="cpu").predict("image.jpg")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(result["usage"], {})
    assert float(printed.getvalue().split()[-1]) == pytest.approx(wanted["value"], abs=0.01, rel=0)
    if to == "keras":
        (found,) = onchip.load(result["path"], device="cpu").predict("image.jpg")
        assert found["value"] == pytest.approx(wanted["value"], abs=0.01, rel=0)
