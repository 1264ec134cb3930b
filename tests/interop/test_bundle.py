"""An ONNX file or a bundle gives the answers of its run, without JAX and without onchip."""

import json
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY_CNN, stripes, written
from pictures import strokes
from PIL import Image
from small_models import PHOTOS, stored

import onchip
from onchip.exporting.verify import probes
from onchip.runtime.unknown import build_reference

onnx, _ = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.slow

# Runs the bundle's command with only the standard library and the packages named first.
ALONE = """
import importlib.metadata, runpy, sys
allowed = {*sys.argv.pop(1).split(), "onchip_runtime", "numpy", "PIL", "onnxruntime"}
installed = {*importlib.metadata.packages_distributions(), "onchip"}
sys.modules.update(dict.fromkeys(installed - allowed - set(sys.modules)))  # Their imports now fail.
sys.path.insert(0, ".")
runpy.run_module("onchip_runtime", run_name="__main__")
"""
SERVING = (
    "fastapi starlette pydantic pydantic_core annotated_types annotated_doc typing_extensions "
    "typing_inspection anyio sniffio idna uvicorn click h11 python_multipart colorama opentelemetry"
)


def close(value):
    """`value`, with every float in it compared loosely."""
    if isinstance(value, dict):
        return {key: close(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(close, value))
    return pytest.approx(value, rel=1e-5, abs=1e-4) if isinstance(value, float) else value


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A run, its photos, and some other files of many kinds."""
    root = tmp_path_factory.mktemp("bundle")
    for number, (image, label) in enumerate(zip(*stripes(60), strict=True)):
        (folder := root / "photos" / "aäc"[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")
    recipe = written(root / "tiny.toml", TINY_CNN)
    onchip.train(root / "photos", recipe=recipe, val=0.25, out=root / "run", device="cpu")
    (root / "new").mkdir()
    for suffix in ("jpg", "tif", "webp", "gif", "bmp"):
        Image.fromarray(np.uint8(probes((40, 30, 3))[len(suffix)])).save(
            root / "new" / f"x.{suffix}"
        )
    strokes(0, 255).save(root / "new" / "clear.png")
    (root / "new" / "empty.jpg").touch()
    return root, onchip.export(root / "run", to="bundle")


def test_the_check_runs_on_the_files_of_the_run(job):
    root, result = job
    assert result["agreement"]["same"] == result["agreement"]["count"] == 32
    assert result["outputs"] == ["probabilities", "unknown", "distance"]
    Image.new("I;16", (9, 9)).save(deep := root / "deep.png")
    files = [deep, root / "new" / "clear.png"]
    found = onchip.export(root / "run", out=root / "m.onnx", data=files)["agreement"]
    assert (found["same"], found["count"], found["refused"]) == (1, 1, [str(deep)])


def test_a_bundle_predicts_with_numpy_pillow_and_onnx_runtime_alone(job):
    root, result = job
    command = [
        sys.executable,
        "-I",
        "-c",
        ALONE,
        "",
        "predict",
        root / "new",
        "--top",
        "2",
        "--json",
    ]
    done = subprocess.run(command, cwd=result["path"], capture_output=True)
    assert done.returncode == 0, done.stderr
    found, wanted = (
        json.loads(done.stdout),
        onchip.predict(root / "run", root / "new", top=2, device="cpu"),
    )
    assert found["predictions"] == close(wanted["predictions"])
    assert (found["count"], found["skipped"]) == (6, wanted["skipped"])
    done = subprocess.run([*command, "--strict"], cwd=result["path"], capture_output=True)
    assert (done.returncode, "it is empty" in json.loads(done.stdout)["error"]["cause"]) == (
        2,
        True,
    )


def test_a_bundle_serves_and_passes_the_health_check_of_its_dockerfile(job):
    pytest.importorskip("fastapi")
    root, result = job
    command = [sys.executable, "-I", "-c", ALONE, SERVING, "serve", "--port", "0"]
    with subprocess.Popen(command, cwd=result["path"], stdout=subprocess.PIPE, text=True) as server:
        try:
            url, photo = server.stdout.readline().strip(), (root / "new" / "x.jpg").read_bytes()
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"{url}/predict", photo, timeout=60) as response:
                found = json.load(response)["predictions"]
            text = Path(result["path"], "Dockerfile").read_text("utf-8")
            check = json.loads(text.partition("    CMD ")[2].partition("\n")[0])
            subprocess.run(
                [sys.executable, "-c", check[2].replace("8000", url.rpartition(":")[2])], check=True
            )
        finally:
            server.terminate()
    assert found == close(onchip.load(root / "run", device="cpu").predict(photo))
    assert "\nUSER 10001" in text


def test_onchip_reads_an_export_without_importing_jax(job):
    root, result = job
    program = """
import json, sys, onchip
bundle, photos = sys.argv[1:]
onchip.load(bundle + "/model.onnx").predict(photos + "/a/0.png")
found = onchip.eval(bundle, photos), onchip.predict(bundle, photos)
print(json.dumps([*found, "jax" in sys.modules]))
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", program, result["path"], root / "photos"]
    )
    scores, predicted, imported = json.loads(printed)
    wanted = onchip.eval(root / "run", root / "photos", device="cpu")
    assert not imported and "ONNX Runtime" in scores["device"]["name"]
    assert scores | {"device": None} == close(wanted | {"device": None})
    assert (scores["count"], predicted["count"], predicted["trained_on"]) == (15, 60, 45)


def test_away_from_its_run_an_export_says_that_no_image_is_left_out(job, tmp_path, capsys):
    root, result = job
    moved = shutil.copytree(result["path"], tmp_path / "moved")
    assert onchip.eval(moved, root / "photos")["count"] == 60
    assert "none are left out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "options"),
    [("classic", {"any_size": True}), ("multi", {}), ("number", {}), ("sigmoid", {})],
)
def test_each_task_answers_and_embeds_as_its_model_does(tmp_path, name, options):
    images = list(np.uint8(probes((31, 17, 3))))
    features = onchip.load(stored(tmp_path, name), device="cpu").embed(images)
    path = stored(tmp_path, name, build_reference(features[:2], features[:2]))
    export = onchip.load(onchip.export(path, out=tmp_path / "m.onnx", **options)["path"])
    wanted = onchip.load(path, device="cpu").predict(images, top=2)
    assert isinstance(export, onchip.Predictor) and export.preprocess.shape == PHOTOS.shape
    assert export.predict(images, top=2) == close(wanted)
    assert {answer["unknown"] for answer in wanted} == {False, True}
    np.testing.assert_allclose(export.embed(images), features, atol=1e-4)


def test_a_second_export_keeps_the_users_files_and_other_folders_are_refused(job, tmp_path):
    run, out = job[0] / "run", tmp_path / "v1.2"
    onchip.export(run, to="bundle", out=out)
    written(out / "Dockerfile", "mine"), written(out / "app.py", "mine")
    onchip.export(run, to="bundle", out=out, unknown=False)
    assert (out / "Dockerfile").read_text("utf-8") == (out / "app.py").read_text("utf-8") == "mine"
    assert onchip.load(out).predict(np.zeros((8, 8), np.uint8))[0]["unknown"] is None
    with pytest.raises(onchip.InputError, match="is not a bundle"):
        onchip.export(run, to="bundle", out=tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda about: None, "does not say what its classes are"),
        (lambda about: about | {"format": 99}, "Upgrade onchip"),
        (lambda about: about | {"preprocess": 3}, "metadata of .* is damaged"),
        (lambda about: about | {"classes": about["classes"][:2]}, "do not fit its metadata"),
    ],
)
def test_a_file_with_other_metadata_is_refused(job, tmp_path, change, message):
    proto = onnx.load(Path(job[1]["path"], "model.onnx"))
    about = change(json.loads(proto.metadata_props[-1].value))
    onnx.helper.set_model_props(proto, {"onchip": json.dumps(about)} if about else {})
    onnx.save(proto, tmp_path / "m.onnx")
    with pytest.raises(onchip.InputError, match=message):
        onchip.load(tmp_path / "m.onnx")


def test_damage_and_flags_that_cannot_apply_are_refused(job, tmp_path):
    bundle = job[1]["path"]
    (tmp_path / "m.onnx").write_bytes(Path(bundle, "model.onnx").read_bytes()[:500])
    with pytest.raises(onchip.InputError, match="cannot be loaded"):
        onchip.load(tmp_path / "m.onnx")
    with pytest.raises(onchip.InputError, match="--device does not apply"):
        onchip.load(bundle, device="gpu")
    with pytest.raises(onchip.InputError, match="--against does not apply"):
        onchip.eval(bundle, job[0] / "photos", against="cpu")
