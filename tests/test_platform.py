"""What differs between Windows and the other systems."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import COMMAND, TINY_CNN, command_json, stripes, stripes_file, written
from PIL import Image

import onchip

pytestmark = pytest.mark.slow

CLASSES = "Äpfel", "猫", "собака"
# Presses Ctrl-C in the console of another process.
CTRL_C = """
import ctypes, sys
system = ctypes.windll.kernel32
system.FreeConsole(), system.SetConsoleCtrlHandler(None, True)
assert system.AttachConsole(int(sys.argv[1])) and system.GenerateConsoleCtrlEvent(0, 0)
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A run and its photos, at paths of over 300 characters in several scripts."""
    root = tmp_path_factory.mktemp("long").joinpath(*["写真 données " + "x" * 50] * 5)
    try:
        root.mkdir(parents=True)
    except FileNotFoundError:
        pytest.skip("needs Windows's setting LongPathsEnabled")
    for number, (image, label) in enumerate(zip(*stripes(30), strict=True)):
        (folder := root / "photos" / CLASSES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"é{number}.png")
    recipe = written(root / "tiny.toml", TINY_CNN)
    onchip.train(
        root / "photos", recipe=recipe, out=root / "run", cache=root / "cache", device="cpu"
    )
    return root


@pytest.mark.parametrize("encoding", ["cp932", "cp1252"])
def test_a_console_with_a_legacy_code_page_gets_every_answer(job, encoding):
    words = [*COMMAND, "predict", job / "run", job / "photos", "--device", "cpu"]
    settings = {"capture_output": True, "env": os.environ | {"PYTHONIOENCODING": encoding}}
    done = subprocess.run([*words, "--sort", job / "sorted", "--csv", job / "a.csv"], **settings)
    assert done.returncode == 0, done.stderr
    for name in CLASSES:
        assert name.encode(encoding, "backslashreplace") in done.stdout
        assert name in (job / "a.csv").read_text("utf-8-sig") and (job / "sorted" / name).is_dir()
    found = json.loads(subprocess.run([*words, "--json"], **settings).stdout)
    assert {answer["truth"] for answer in found["predictions"]} == set(CLASSES)


def test_files_that_a_loaded_model_came_from_can_be_replaced_and_the_cache_cleared(job):
    pytest.importorskip("onnxruntime")
    blank, path = np.zeros((8, 8), np.uint8), onchip.export(job / "run", to="bundle")["path"]
    models = onchip.load(path), onchip.load(job / "run", device="cpu")
    onchip.export(job / "run", to="bundle", unknown=False)
    before = onchip.eval(job / "run", job / "photos", cache=job / "cache", device="cpu")
    command_json("cache", "--clear", "--cache", job / "cache")
    assert onchip.eval(job / "run", job / "photos", cache=job / "cache", device="cpu") == before
    assert len({model.predict(blank)[0]["label"] for model in models}) == 1


def interrupted(words, metrics):
    """The result of a command, after Ctrl-C once it has added to the file `metrics`."""
    before, windows = metrics.stat().st_size if metrics.exists() else 0, sys.platform == "win32"
    flags = {"creationflags": subprocess.CREATE_NO_WINDOW} if windows else {}  # Its own console.
    with subprocess.Popen([*COMMAND, *words, "--json"], stdout=subprocess.PIPE, **flags) as process:
        try:
            while not (metrics.exists() and metrics.stat().st_size > before):
                assert process.poll() is None
                time.sleep(0.05)
            if windows:
                subprocess.run([sys.executable, "-c", CTRL_C, str(process.pid)], check=True)
            else:
                process.send_signal(signal.SIGINT)
            printed = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert process.returncode == onchip.Interrupted.exit_status
    return json.loads(printed)


def test_ctrl_c_saves_the_run_and_resume_continues_it(tmp_path):
    recipe = written(tmp_path / "long.toml", TINY_CNN.replace("steps = 24", "steps = 1000000"))
    words = ["train", stripes_file(tmp_path / "data.npz"), "--recipe", recipe, "--device", "cpu"]
    words, metrics = [*words, "--out", tmp_path / "run"], tmp_path / "run" / "metrics.jsonl"
    first, second = interrupted(words, metrics), interrupted([*words, "--resume"], metrics)
    assert second["receipt"]["stretches"][1]["first_step"] == first["steps"] < second["steps"]
