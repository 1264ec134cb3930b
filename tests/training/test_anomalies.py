"""Learning from good images alone, from MVTec's layout to a bundle."""

import dataclasses
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from small_models import PHOTOS, VIT, stored

import onchip
from onchip.features import patches
from onchip.models.architectures import patch_memory
from onchip.runs.model import read_model
from onchip.tasks.anomaly import auroc, auroc_interval

BAD_AMONG_GOOD = {"3.png": (0, 0, 255), "17.png": (0, 255, 0)}


def part(seed, colour=None):
    """A grey part of 48 by 24 pixels, and the mask of its spot if that has a `colour`."""
    rng, mask = np.random.default_rng(seed), np.zeros((24, 48), bool)
    image = np.uint8(rng.integers(90, 130, (24, 48, 1))).repeat(3, 2)
    if colour:
        y, x = rng.integers(0, 16), rng.integers(0, 40)
        mask[y : y + 8, x : x + 8] = True
        image[mask] = colour
    return image, mask


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path)


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    top = tmp_path_factory.mktemp("anomalies")
    for n in range(60):
        save(part(n, BAD_AMONG_GOOD.get(f"{n}.png"))[0], top / f"data/train/good/{n}.png")
        save(part(100 + n)[0], top / f"data/test/good/{n}.png")
    for n in range(12):
        kind, (image, mask) = ("spot", "stain")[n % 2], part(200 + n, (255, 0, 0))
        save(image, top / f"data/test/{kind}/{n // 2}.png")
        save(np.uint8(255) * mask, top / f"data/ground_truth/{kind}/{n // 2}_mask.png")
    size = dataclasses.replace(PHOTOS, height=16, width=16)
    stored(top, "vit", preprocess=size, options=VIT | {"width": 32, "depth": 4})
    return top


def train(top, data, out, **options):
    return onchip.train(
        data,
        model=top / "vit.safetensors",
        out=out,
        device="cpu",
        drop_classes=True,
        image_size=16,
        **options,
    )


@pytest.fixture(scope="module")
def run(top):
    return train(top, top / "data", top / "run")


@pytest.mark.slow
def test_mvtecs_layout_is_read_as_it_is_and_bad_good_images_are_named(top, run):
    result = run["result"]
    assert (run["task"], run["classes"], run["model"]["input"]) == (
        "anomaly",
        ["good", "anomaly"],
        [12, 22, 3],
    )
    assert (result["auroc"], result["found"], result["count"]) == (1, 1, 72)
    assert (
        result["false_alarms"] <= 0.15
        and result["pixel_auroc"] > 0.95
        and result["interval"]["low"] < 0.95
    )
    (warning,) = (note for note in run["notes"] if "so unlike" in note)
    assert all(name in warning for name in BAD_AMONG_GOOD) and "2 of the good" in warning
    again = onchip.eval(top / "run", top / "data", device="cpu")
    assert again["auroc"] == 1 and again["pixel_auroc"] == pytest.approx(
        result["pixel_auroc"], abs=0.01
    )
    assert train(top, top / "data", top / "run", resume=True)["result"] == result
    assert "area under the ROC curve" in (top / "run/report.html").read_text("utf-8")
    assert onchip.check(top / "data")["task"] == "anomaly"
    assert [note for note in run["notes"] if "failed" in note or "no heat maps" in note] == []


@pytest.mark.slow
@pytest.mark.parametrize("to", [None, "onnx", "bundle"])
def test_every_form_of_the_model_scores_and_shows_the_defect(top, run, to):
    (good, _), (bad, mask) = part(100), part(300, (255, 0, 0))
    model = own = onchip.load(top / "run", device="cpu")
    if to:
        pytest.importorskip("onnxruntime")
        exported = onchip.export(top / "run", to=to)
        assert (
            exported["outputs"][-2:] == ["score", "heatmap"]
            and not exported["agreement"]["differing"]
        )
        model = onchip.load(exported["path"])
    found, wanted = model.predict([good, bad]), own.predict([good, bad])
    assert [(p["label"], p["score"] > 1, p["unknown"]) for p in found] == [
        ("good", False, False),
        ("anomaly", True, False),
    ]
    assert [p["score"] for p in found] == pytest.approx([p["score"] for p in wanted], rel=1e-3)
    (heat,) = model.explain(bad)
    assert heat.shape == mask.shape and mask.ravel()[heat.argmax()] and heat.max() > 1


@pytest.mark.slow
def test_a_plain_folder_bounds_its_memory_and_follows_max_error(top, tmp_path, monkeypatch):
    monkeypatch.setattr(patches, "MAX_IMAGES", 20)
    monkeypatch.setattr(patches, "MAX_PATCHES", 400)
    record = train(
        top,
        top / "data/test/good",
        tmp_path / "run",
        task="anomaly",
        max_error=0.25,
        precision="float32",
    )
    assert "auroc" not in record["result"] and record["result"]["false_alarms"] == pytest.approx(
        0.24, abs=0.02
    )
    assert len(read_model(tmp_path / "run/model.safetensors").params["memory_patches"]) <= 400
    fresh = onchip.load(tmp_path / "run", device="cpu").predict(
        [part(1000 + n)[0] for n in range(200)]
    )
    assert 0.1 < np.mean([p["label"] == "anomaly" for p in fresh]) < 0.4


@pytest.mark.slow
def test_review_finds_the_bad_ones_and_its_fixes_train(top, tmp_path):
    data = shutil.copytree(top / "data/train", tmp_path / "data")
    found = onchip.review(
        data, model=top / "vit.safetensors", out=tmp_path / "r.html", image_size=16, device="cpu"
    )
    assert {s["path"].replace("\\", "/").rpartition("/")[2] for s in found["suspects"][:2]} == set(
        BAD_AMONG_GOOD
    )
    (fixes := tmp_path / "fixes.csv").write_text(
        "path,action,label\ngood/3.png,relabel,anomaly\ngood/17.png,drop,\n"
    )
    record = train(top, data, tmp_path / "run", task="anomaly", fixes=fixes)
    assert record["result"]["auroc"] == 1 and record["result"]["count"] == 59
    assert "good/17.png" in (tmp_path / "run/report.html").read_text("utf-8")


@pytest.mark.slow
def test_what_cannot_apply_is_refused(top, run, tmp_path):
    for flags in ({"fine_tune": True}, {"max_missed": {"anomaly": 0.1}}):
        with pytest.raises(onchip.InputError, match="does not apply"):
            train(top, top / "data", tmp_path / "run", **flags)
    with pytest.raises(onchip.InputError, match="no trained layers to build on"):
        onchip.train(top / "data", model=top / "run", out=tmp_path / "run", device="cpu")
    for name in ("spot", "stain"):
        shutil.copytree(top / "data/test" / name, tmp_path / "two" / name)
    with pytest.raises(onchip.InputError, match="not clear which images"):
        train(top, tmp_path / "two", tmp_path / "run", task="anomaly")


@given(st.lists(st.integers(0, 5), min_size=1, max_size=400))
def test_an_images_distance_is_the_mean_of_its_farthest_patches_even_with_ties(values):
    wanted = np.mean(sorted(values)[-((len(values) + 99) // 100) :])
    assert patch_memory.image_distance(np.float32([values]))[0] == pytest.approx(wanted)


@given(*[st.lists(st.integers(0, 5), min_size=1, max_size=20)] * 2)
def test_auroc_is_the_share_of_pairs_in_order(good, bad):
    area = auroc(*(np.bincount(values, minlength=6) for values in (good, bad)))
    assert area == pytest.approx((np.sign(np.subtract.outer(bad, good)).mean() + 1) / 2)
    interval = auroc_interval(area, len(good), len(bad))
    assert (
        0 <= interval["low"] <= area <= interval["high"] <= 1 and interval["low"] < interval["high"]
    )


def test_the_threshold_flags_the_share_that_was_asked_for():
    draws = np.random.default_rng(0).random((2000, 39))
    assert np.mean([1 - patches.threshold(row, 0.05) for row in draws]) == pytest.approx(
        0.05, abs=0.003
    )
