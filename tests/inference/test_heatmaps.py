"""Heat maps lie on what decided, over the whole picture, for every kind of model."""

import base64
import dataclasses
import io
import json
import urllib.request

import jax
import numpy as np
import pytest
from PIL import ExifTags, Image
from small_models import CLASSES, PHOTOS, stored

import onchip
from onchip.models.registry import build
from onchip.ops.context import Compute
from onchip.runs.model import Model, ModelCard, encode_model
from onchip.runtime import heatmaps
from onchip.runtime.preprocess import Preprocess

pytestmark = pytest.mark.slow
NOISE = np.random.default_rng(0).integers(0, 255, (30, 45, 3), np.uint8)


@pytest.fixture(params=["logits", "sigmoid"])
def spot_finder(request, tmp_path):
    """Only a bright spot at row 2, column 13 of its 16 by 16 input speaks for the second class."""
    size = Preprocess(height=16, width=16, channels=1)
    card = ModelCard(
        architecture="stack",
        options={"layers": []},
        head=request.param,
        classes=CLASSES[:2],
        preprocess=size,
    )
    params, state = build(card, Compute()).init(0)
    params["classifier.kernel"][:] = 0
    params["classifier.kernel"][16 * 2 + 13, -1] = 5
    (path := tmp_path / "model.safetensors").write_bytes(
        b"".join(encode_model(Model(card, params, state)))
    )
    return path


def spotted():
    image = np.zeros((64, 160), np.uint8)
    image[8:12, 130:140] = image[48:52, 20:30] = 255
    return image


def test_the_peak_is_on_what_decided_in_the_upright_picture(spot_finder, tmp_path):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(spotted())).save(photo := tmp_path / "photo.png", exif=exif)
    (heat,) = onchip.load(spot_finder, device="cpu").explain(photo)
    assert (heat.shape, heat.dtype) == ((64, 160), np.float32)
    row, column = np.unravel_index(heat.argmax(), heat.shape)
    assert row < 16 and column > 120 and heat[50, 25] == 0
    found = onchip.predict(spot_finder, photo, heatmaps=tmp_path / "maps", device="cpu")
    with Image.open(found["predictions"][0]["heatmap"]) as drawn:
        assert drawn.size == (160, 64)
        assert drawn.getpixel((144, 3))[0] > 50 > drawn.getpixel((60, 50))[0]


def test_files_of_one_name_each_get_a_map(spot_finder, tmp_path):
    for name, image in (("a", spotted()), ("b", NOISE)):
        (tmp_path / name).mkdir()
        Image.fromarray(image).save(tmp_path / name / "0.png")
    files = [tmp_path / name / "0.png" for name in "ab"]
    onchip.predict(spot_finder, files, heatmaps=tmp_path / "maps", device="cpu")
    assert len(list((tmp_path / "maps").iterdir())) == 2
    with pytest.raises(onchip.InputError, match=r"--heatmaps .* would mix"):
        onchip.predict(spot_finder, tmp_path / "a", heatmaps=tmp_path / "a")


@pytest.mark.parametrize("name", ["vit", "siglip", "ensemble", "mobilenetv4", "multi", "number"])
def test_every_kind_of_model_gives_a_map_and_its_crop_gets_none(tmp_path, name):
    (heat,) = onchip.load(stored(tmp_path, name), device="cpu").explain(NOISE)
    assert heat.shape == (30, 45) and heat.min() == 0 and heat.max() <= 1
    assert not heat[:, :3].any() and not heat[:2].any()
    assert heat.any() or name == "mobilenetv4"  # Its feature map may be one cell.


def test_a_vits_map_is_the_change_when_a_patch_is_scaled(tmp_path):
    model = onchip.load(stored(tmp_path, "vit"), device="cpu")
    weights, pixels, direction = model.forward._model, NOISE[:10, :12], np.float32([1, -1, 0])
    network, inputs = (
        build(weights.card, Compute(plain=True)),
        np.float32((pixels - PHOTOS.mean) / PHOTOS.std),
    )

    @jax.jit
    def answer(gate):
        return (
            network.apply(weights.params, {"gate": gate}, inputs[None], None, False)[0][0]
            @ direction
        )

    grid, step = model.forward.attribute(pixels, direction), np.zeros((1, 10, 12, 1), np.float32)
    step[:, 2:4, 6:8] = 0.01
    assert grid.shape == (5, 6)
    assert grid[1, 3] == pytest.approx(float(answer(1 + step) - answer(1 - step)) / 0.02, abs=1e-3)


def test_an_activation_map_averages_to_its_class_margin(tmp_path):
    path = stored(tmp_path, "resnet18", preprocess=dataclasses.replace(PHOTOS, height=64, width=64))
    model, direction = onchip.load(path, device="cpu"), np.float32([1, -1, 0])
    pixels = np.resize(NOISE, (64, 64, 3))
    grid, bias = (
        model.forward.attribute(pixels, direction),
        model.forward._model.params["classifier.bias"],
    )
    assert grid.shape == (2, 2)
    assert grid.mean() == pytest.approx(
        (model.forward(pixels[None]).logits[0] - bias) @ direction, rel=1e-3
    )


def test_an_export_and_its_server_show_the_same_place(spot_finder, tmp_path):
    pytest.importorskip("onnxruntime"), pytest.importorskip("fastapi")
    file = onchip.export(spot_finder, out=tmp_path / "m.onnx")["path"]
    ours, theirs = (
        onchip.load(model, device="cpu").explain(spotted())[0] for model in (spot_finder, file)
    )
    np.testing.assert_allclose(theirs, ours, atol=1e-3)
    Image.fromarray(spotted()).save(content := io.BytesIO(), "PNG")
    with (
        onchip.serve(file, port=0) as server,
        urllib.request.urlopen(
            f"{server['url']}/predict?heatmap=true", content.getvalue()
        ) as reply,
    ):
        (prediction,) = json.load(reply)["predictions"]
    drawn = Image.open(io.BytesIO(base64.b64decode(prediction["heatmap"].partition(",")[2])))
    assert drawn.size == (160, 64) and drawn.getpixel((144, 3))[0] > 50


def test_smoothing_keeps_the_sum_and_the_place():
    (grid := np.zeros((5, 7)))[2, 4] = 1
    assert heatmaps.smoothed(grid).sum() == 1 and heatmaps.smoothed(grid).argmax() == grid.argmax()
