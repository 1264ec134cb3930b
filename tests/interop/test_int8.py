"""An int8 file is scored in its runtime on held-out images, and is not written if it is worse."""

import dataclasses
import json

import numpy as np
import pytest
from helpers import TINY_CNN, stripes, stripes_file, written
from PIL import Image
from small_models import PHOTOS, stored
from typer.testing import CliRunner

import onchip
from onchip.cli import app
from onchip.exporting import litert, onnx, quantize
from onchip.exporting.interface import Runner
from onchip.exporting.verify import probes
from onchip.inference.selection import select_images
from onchip.inference.source import ModelSource
from onchip.models.loading import load_model
from onchip.runs.model import Reference
from onchip.runtime.classes import ImageClass

pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.slow


@pytest.fixture(params=["onnx", "tflite"])
def writer(request):
    if request.param == "tflite":
        request.getfixturevalue("litert")
    return request.param, {"onnx": onnx, "tflite": litert}[request.param]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int8")
    data, recipe = stripes_file(folder / "stripes.npz"), written(folder / "tiny.toml", TINY_CNN)
    onchip.train(data, recipe=recipe, device="cpu", out=folder / "run")
    return folder / "run", data


def job_for(run, data, max_loss=1):
    options = dict.fromkeys(("split", "classes", "label", "cache"))
    selection = select_images(ModelSource(run), data, scoring=True, strict=False, **options)
    return quantize.Quantization.of(selection, max_loss)


def test_the_printed_score_is_that_of_the_written_file(trained, writer):
    (run, data), (to, module) = trained, writer
    arguments = ["export", str(run), "--to", to, "--int8", "--data", str(data)]
    result = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    assert result["path"] == str(run / f"model-int8.{to}")
    assert "int8 arithmetic" in result["int8"]["method"]
    images, labels = stripes(30, seed=1)
    content = (run / f"model-int8.{to}").read_bytes()
    found, *_ = module.load(content).run(np.float32(images[..., None]))
    assert result["accuracy"]["after"] == (found.argmax(-1) == labels).mean() > 0.9
    assert result["accuracy"]["count"] == 30
    assert result["int8"]["bytes"]["after"] == result["bytes"] == len(content)


def test_the_score_is_against_the_labels_that_the_run_fixed(tmp_path):
    """Every other file is in the wrong folder, so the folders alone would give 50%."""
    lines = ["path,action,label"]
    for split, count, seed in (("train", 96, 0), ("test", 30, 1)):
        for row, (image, label) in enumerate(zip(*stripes(count, seed=seed), strict=True)):
            name = f"{split}/{'abc'[(label + row % 2) % 3]}/{row}.png"
            (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(tmp_path / "data" / name)
            lines += [f"{name},relabel,{'abc'[label]}"] * (row % 2)
    data, fixes = tmp_path / "data", written(tmp_path / "fixes.csv", "\n".join(lines))
    recipe = written(tmp_path / "tiny.toml", TINY_CNN)
    run = onchip.train(data, recipe=recipe, fixes=fixes, device="cpu", out=tmp_path / "run")
    fixes.unlink()
    score = onchip.export(tmp_path / "run", to="onnx", int8=True, data=data)["accuracy"]
    assert score["before"] == pytest.approx(run["result"]["accuracy"])
    assert score["count"] == 30 and score["after"] > 0.9


def test_int8_goes_with_any_size(trained, tmp_path):
    (run, data), out = trained, tmp_path / "m.onnx"
    arguments = ["export", run, "--out", out, "--int8", "--data", data, "--any-size"]
    assert "Accuracy on 30 images" in CliRunner().invoke(app, list(map(str, arguments))).stdout
    runner = onnx.load(out.read_bytes())
    for image, label in zip(*stripes(3, side=31), strict=True):
        assert runner.run(np.stack([image] * 3, -1)[None])[0].argmax() == label


@pytest.mark.parametrize("name", ["mobilenetv3", "vit", "siglip"])
def test_every_candidate_runs_and_is_close(tmp_path, writer, name):
    to, module = writer
    rows = np.random.default_rng(0).integers(-127, 127, (5, 16), np.int8)
    rows[:, 0] = 127  # A stored row uses the whole range.
    path = stored(tmp_path, name, Reference(rows, 0.5))
    onchip.export(path, out=tmp_path / f"m.{to}", unknown=True)
    content, pixels = (tmp_path / f"m.{to}").read_bytes(), probes(PHOTOS.shape)
    job = quantize.Quantization(load_model(path).model.card, pixels, pixels, None, None, 1)
    wanted = module.load(content).run(pixels)
    candidates = list(module.int8_candidates(content, job))
    assert candidates[0].integer_arithmetic and not candidates[-1].integer_arithmetic
    for candidate in candidates:
        found, limit = (
            module.load(candidate.content).run(pixels),
            0.15 if candidate.integer_arithmetic else 0.03,
        )
        for output in (0, 2):
            assert 0 < np.abs(found[output] - wanted[output]).max() < limit, candidate.method


def test_compensated_rounding_beats_plain_rounding_on_new_inputs():
    from onchip.exporting.onnx.int8 import round_compensated

    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 4)) @ rng.normal(size=(4, 64)) + rng.normal(0, 0.1, (200, 64))
    kernel = rng.uniform(-127, 127, (64, 16))
    ours = round_compensated(kernel, x[:100].T @ x[:100])
    errors = [np.std(x[100:] @ (rounded - kernel)) for rounded in (ours, np.rint(kernel))]
    assert errors[0] < errors[1] / 2
    assert (round_compensated(kernel, np.zeros((64, 64))) == np.rint(kernel)).all()


def test_held_out_images_never_calibrate(trained):
    run, data = trained
    job, train = job_for(run, data), {image.tobytes() for image in stripes(96)[0]}
    assert len(job.calibration) and len(job.trial)
    assert {image.tobytes() for image in (*job.calibration, *job.trial)} <= train
    job = job_for(run, stripes(40, seed=2))
    scored = {image.tobytes() for image in job.held_out.read(np.arange(30)).pixels}
    assert len(job.held_out) == 30
    assert scored.isdisjoint(image.tobytes() for image in (*job.calibration, *job.trial))
    with pytest.raises(onchip.InputError, match="too few"):
        job_for(run, stripes(9, seed=2))
    with pytest.raises(onchip.InputError, match="trained on all"):
        job_for(run, stripes(96))


def test_a_noisy_or_worse_candidate_is_passed_over_or_refused(trained, tmp_path):
    job = job_for(*trained)
    onchip.export(trained[0], out=tmp_path / "m.onnx")
    exact = onnx.load((tmp_path / "m.onnx").read_bytes())
    changes = {b"exact": lambda p: p, b"noisy": lambda p: p**2, b"wrong": lambda p: p[:, ::-1]}

    def choose(job, *names):
        candidates = [quantize.Candidate(name, "", name == b"noisy") for name in names]
        return quantize.choose(
            job,
            b"exact",
            candidates,
            lambda name: Runner(lambda x: [changes[name](exact.run(x)[0])], ""),
        )

    assert choose(job, b"noisy", b"wrong", b"exact")[0] == b"exact"
    with pytest.raises(onchip.OnchipError, match=r"loses 66.7 points(.|\n)*--max-loss 67"):
        choose(job, b"wrong")
    assert choose(dataclasses.replace(job, max_loss=67), b"wrong")[1]["accuracy"]["after"] == 1 / 3


@pytest.mark.parametrize(("name", "metric"), [("multi", "map"), ("number", "r2")])
def test_other_tasks_are_scored_as_eval_scores_them(tmp_path, name, metric):
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (3, 20, *PHOTOS.shape), np.uint8)
    labels = (
        rng.integers(0, 2, (3, 20, 3), np.int8)
        if name == "multi"
        else rng.normal(1990, 99, (3, 20))
    )
    np.savez(
        data := tmp_path / "d.npz",
        x_train=images[0],
        y_train=labels[0],
        x_test=images[1],
        y_test=labels[1],
    )
    classes = tuple(map(ImageClass.of, "012" if name == "multi" else "y"))
    path = stored(tmp_path, name, classes=classes)
    score = onchip.export(path, out=tmp_path / "m.onnx", int8=True, data=data, max_loss=9)[
        "accuracy"
    ]
    assert score["metric"] == metric
    assert score["before"] == pytest.approx(onchip.eval(path, data, device="cpu")[metric], abs=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"int8": True}, "as --data"),
        ({"max_loss": 2}, "--max-loss is only for --int8"),
        ({"int8": True, "data": "sample", "max_loss": float("nan")}, "from 0 to 100"),
        ({"int8": True, "data": "sample", "to": "h5"}, "--to onnx or bundle or tflite"),
    ],
)
def test_flags_that_do_not_go_together(options, message):
    with pytest.raises(onchip.InputError, match=message):
        onchip.export("run", **{"to": "onnx"} | options)
