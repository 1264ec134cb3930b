"""Drift is named when there is some, and rarely otherwise."""

import numpy as np
import pytest
from helpers import TINY_CNN, stripes, written

import onchip
from onchip.runtime import drift


def photos(count, seed):
    rng = np.random.default_rng(seed)
    shades = rng.uniform(0.5, 1, (count, 1, 1, 1)) * rng.uniform(0.6, 1, (count, 1, 1, 3))
    return np.uint8(shades * rng.integers(0, 255, (count, 12, 12, 1)))


LOOKS = [drift.looks(image) for image in photos(200, 0)]
BASELINE = {
    "measures": {key: [one[key] for one in LOOKS] for key in drift.LOOKS}
    | {"distance": np.linspace(0, 1, 200).tolist()},
    "answers": 200,
    "labels": {"a": 140, "b": 50, "c": 10},
}


def report(images, seed=0, shares=(0.7, 0.25, 0.05), farther=0, strangers=0, **options):
    monitor, rng = drift.Monitor(BASELINE, **options), np.random.default_rng(seed)
    for number, image in enumerate(images):
        monitor.add(
            image,
            {
                "label": rng.choice([*"abc"], p=shares),
                "distance": rng.random() + farther + 2 * (number < strangers),
            },
        )
    return monitor.report()


def test_fresh_images_rarely_raise_an_alarm():
    assert sum(report(photos(50, seed), seed)["detected"] for seed in range(1, 101)) <= 3
    assert report(photos(3000, 1)) == {
        "detected": False,
        "count": drift.KEPT_IMAGES,
        "differences": [],
    }


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        (lambda x: np.uint8(np.rint(0.6 * x)), {}, "darker"),
        (lambda x: x[:, ::3, ::3].repeat(3, 1).repeat(3, 2), {}, "blurrier"),
        (lambda x: x[..., :1].repeat(3, 3), {}, "less colourful"),
        (lambda x: x, {"farther": 0.4}, "unfamiliar in content"),
        (lambda x: x, {"farther": -0.2, "strangers": 18}, "partly unfamiliar"),
        (lambda x: x, {"shares": (0.2, 0.25, 0.55)}, "other class shares (c "),
    ],
)
def test_a_change_is_named_and_nothing_else(change, options, words):
    (found,) = report(change(photos(50, 1)), **options)["differences"]
    assert found.startswith(words)


def test_few_images_say_nothing_and_a_server_forgets():
    assert report(photos(19, 1) // 4) == {"detected": None, "count": 19, "differences": []}
    assert report([*photos(60, 1) // 4, *photos(50, 2)], recent=50)["detected"] is False


@pytest.mark.slow
def test_a_run_and_its_export_tell_darker_images(tmp_path, capsys):
    recipe, run = written(tmp_path / "tiny.toml", TINY_CNN), tmp_path / "run"
    onchip.train(stripes(300), recipe=recipe, device="cpu", out=run)
    fresh = stripes(50, seed=5)[0]
    assert onchip.predict(run, fresh, device="cpu")["drift"]["detected"] is False
    found = onchip.predict(run, np.uint8(0.6 * fresh), device="cpu")["drift"]
    assert found["detected"] and "darker" in found["differences"]
    assert "differ from the training images: darker" in capsys.readouterr().err
    pytest.importorskip("onnxruntime")
    assert (
        onchip.predict(onchip.export(run, to="onnx")["path"], np.uint8(0.6 * fresh))["drift"]
        == found
    )
