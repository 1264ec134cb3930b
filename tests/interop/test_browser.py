"""The example page gives the answers of `predict` under onnxruntime-web."""

import dataclasses
import functools
import http.server
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
from pictures import p3, strokes, with_alpha
from PIL import Image, PngImagePlugin
from small_models import CLASSES, PHOTOS, stored

import onchip
from onchip.exporting.verify import probes
from onchip.runtime.classes import ImageClass
from onchip.runtime.unknown import Reference

pytest.importorskip("onnxruntime")
playwright = pytest.importorskip("playwright.sync_api")
pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "examples" / "browser.html"
RUNTIME_FILES = ("ort.wasm.min.js", "ort-wasm-simd-threaded.mjs", "ort-wasm-simd-threaded.wasm")


@pytest.fixture
def site(tmp_path):
    """The address of `tmp_path`, which holds the page and the runtime."""
    if not (shutil.which("chromium") and shutil.which("npm")):
        pytest.skip("needs chromium and npm")
    command = [
        "npm",
        "pack",
        "onnxruntime-web",
        "--prefer-offline",
        "--fetch-retries=0",
        "--fetch-timeout=60000",
        "--silent",
    ]
    packed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    if packed.returncode:
        pytest.skip("npm could not download onnxruntime-web")
    (package := tmp_path / "node_modules" / "onnxruntime-web").mkdir(parents=True)
    members = [f"package/dist/{name}" for name in RUNTIME_FILES]
    archive = tmp_path / packed.stdout.strip()
    subprocess.run(
        ["tar", "xzf", archive, "--strip-components=1", *members], cwd=package, check=True
    )
    shutil.copy(PAGE, tmp_path)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_example_page_agrees_with_predict(site, tmp_path):
    classes = (*CLASSES[1:], ImageClass.of('<b>{"format": 1}'))
    how = dataclasses.replace(PHOTOS, decoding=2, background=64)
    model = stored(tmp_path, "mobilenetv3", classes=classes, preprocess=how)
    onchip.export(model, out=tmp_path / "model.onnx", any_size=True)
    exif, gamma = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x0112] = 6  # Stored on its side.
    gamma.add(b"gAMA", (100_000).to_bytes(4))
    photo = Image.fromarray(np.uint8(probes((19, 23, 3))[2]))
    photo.save(tmp_path / "turned.jpg", exif=exif)
    photo.save(tmp_path / "profile.png", icc_profile=p3())
    photo.save(tmp_path / "gamma.png", pnginfo=gamma)
    strokes(0, (200, 30, 30)).save(tmp_path / "red.png")
    strokes(0, 64).save(tmp_path / "hidden.png")
    files = [*tmp_path.glob("*.jpg"), *tmp_path.glob("*.png")]
    Image.new("I;16", (4, 4)).save(tmp_path / "deep.png")
    photo.convert("CMYK").save(tmp_path / "print.jpg")
    photo.save(tmp_path / "moving.png", save_all=True, append_images=[photo.rotate(90)])
    photo.save(tmp_path / "turned.webp", exif=exif)
    with_alpha(np.asarray(photo), np.full((19, 23), 99, np.uint8)).save(tmp_path / "infrared.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "red.png").read_bytes()[:40])
    refused = {"deep.png": "16-bit", "print.jpg": "CMYK", "moving.png": "animations"}
    refused |= {"turned.webp": "turned", "infrared.png": "fourth band", "cut.png": "is damaged"}
    answers = onchip.load(model, device="cpu").predict(files, top=3)
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.route("**/*", lambda route: route.continue_())  # This turns off the browser's cache.
        page.goto(f"{site}/{PAGE.name}")
        page.get_by_text("Choose a photo.").wait_for(timeout=120_000)
        for file, answer in zip(files, answers, strict=True):
            page.set_input_files("input", file)
            page.get_by_text("Done.").wait_for()
            shown = dict(text.rsplit(": ", 1) for text in page.locator("li").all_inner_texts())
            found = {label: float(text) for label, text in shown.items()}
            wanted = {c["label"]: c["confidence"] for c in answer["top"]}
            assert found == pytest.approx(wanted, abs=0.005), file.name
            assert page.inner_text("h2") == answer["label"]
            page.set_input_files("input", PAGE)
            page.get_by_text("reads JPEG, PNG and WebP").wait_for()
        for file, message in refused.items():
            page.set_input_files("input", tmp_path / file)
            page.get_by_text(message).wait_for()

        several = stored(tmp_path, "multi", Reference(np.ones((1, 360), np.int8), 1e-3))
        onchip.export(several, out=tmp_path / "model.onnx", any_size=True)
        (answer,) = onchip.load(several, device="cpu").predict(tmp_path / "gamma.png")
        page.reload()
        page.get_by_text("Choose a photo.").wait_for(timeout=120_000)
        page.set_input_files("input", tmp_path / "gamma.png")
        page.get_by_text("Done.").wait_for()
        assert page.inner_text("h2") == f"Unknown. Best guess: {', '.join(answer['labels'])}"
        (tmp_path / "model.onnx").write_bytes(b"<html>")
        page.reload()
        page.get_by_text("model.onnx could not be loaded").wait_for()
