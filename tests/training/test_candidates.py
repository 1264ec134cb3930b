"""The search of `--minutes` for better frozen features, on tiny networks."""

import dataclasses
import json

import numpy as np
import pytest
from helpers import stripes
from models.test_pretrained import DINOV2, dinov2_tensors, saved

import onchip
from onchip.models.loading import load_model
from onchip.models.pretrained.source import HubUnreachable
from onchip.pipeline import candidates
from onchip.pipeline.candidates import Network
from onchip.recipes import load, resolve
from onchip.recipes.recipe import Input, ModelChoice

pytestmark = pytest.mark.slow


@pytest.fixture
def job(tmp_path, monkeypatch):
    """The default network ignores the picture. Of the larger ones, only the first sees it."""
    weights = dinov2_tensors()
    kernel = "embeddings.patch_embeddings.projection.weight"
    blind = weights | {kernel: np.zeros_like(weights[kernel])}
    names = {
        name: saved(tmp_path / name, DINOV2, own)
        for name, own in {"default": blind, "sees": weights, "blind": blind}.items()
    }
    recipe = dataclasses.replace(
        load.load("finetune"), model=ModelChoice(pretrained=names["default"]), input=Input(size=8)
    )
    monkeypatch.setattr(load, "load", lambda name: recipe)
    monkeypatch.setattr(candidates, "NETWORKS", dict.fromkeys(names.values(), Network(2, 1.0)))
    monkeypatch.setattr(candidates, "LARGER_SIZES", (12,))
    images, labels = stripes(90, side=28)
    np.savez(tmp_path / "data.npz", x_train=images, y_train=labels)
    test = {"x_test": images[60:], "y_test": labels[60:]}
    np.savez(tmp_path / "split.npz", x_train=images[:60], y_train=labels[:60], **test)

    def train(data="data.npz", **settings):
        settings = {"device": "cpu", "out": tmp_path / "run", "group_by": "none", **settings}
        onchip.train(tmp_path / data, **settings)
        return json.loads((tmp_path / "run" / "run.json").read_text())

    return train, names


def test_the_best_network_is_saved_and_scored_on_images_that_did_not_choose_it(job, tmp_path):
    train, names = job
    record = train(minutes=100)
    assert record["settings"]["model"]["pretrained"].startswith(names["sees"])
    assert sum("Tried" in line for line in record["notes"]) == 6
    assert record["result"]["split"] == "val" and record["result"]["accuracy"] > 0.8
    scores = onchip.eval(tmp_path / "run", tmp_path / "data.npz", device="cpu", group_by="none")
    assert scores["accuracy"] == pytest.approx(record["result"]["accuracy"], abs=0.06)
    assert train(minutes=100, resume=True)["result"] == record["result"]


def test_nothing_is_loaded_that_there_is_no_time_for(job, monkeypatch):
    train, names = job
    monkeypatch.setattr(candidates, "load_model", None)
    record = train(minutes=1e-5)
    assert record["settings"]["model"]["pretrained"] == names["default"]
    assert sum("too little time" in line for line in record["notes"]) == 3


def test_a_network_that_cannot_be_downloaded_is_named(job, monkeypatch):
    def offline(name):
        raise HubUnreachable("The hub is out of reach.", "Connect.")

    train, names = job
    monkeypatch.setattr(candidates, "load_model", offline)
    assert any(
        line.startswith(f"Warning: {names['sees']}") and "out of reach" in line
        for line in train(minutes=100)["notes"]
    )


def test_an_ensemble_in_tiles_is_saved_and_resumed(job, tmp_path, monkeypatch):
    train, _ = job
    monkeypatch.setattr(candidates, "LARGER_SIZES", (16,))
    errors = iter(1 / np.arange(1.0, 20.0))  # Each candidate is better than those before it.
    monkeypatch.setattr(candidates.ChosenHead, "left_out_error", lambda head: next(errors))
    monkeypatch.setattr(
        candidates._Search, "_has_time", lambda _, s, what: what[-9:] != "16 pixels"
    )
    record = train("split.npz", minutes=100)
    card = load_model(tmp_path / "run").model.card
    assert [member["options"]["tiles"] for member in card.options["members"]] == [True] * 3
    assert card.preprocess.shape == (16, 16, 3)
    scores = onchip.eval(tmp_path / "run", tmp_path / "split.npz", device="cpu", group_by="none")
    assert scores["accuracy"] == pytest.approx(record["result"]["accuracy"], abs=0.07)
    assert train("split.npz", minutes=100, resume=True)["result"] == record["result"]


def test_with_enough_images_and_time_the_best_network_is_fine_tuned(job, tmp_path, monkeypatch):
    train, names = job
    monkeypatch.setattr(resolve, "FINE_TUNING_IMAGES", 10)
    record = train("split.npz", minutes=100, max_steps=3)
    assert record["settings"]["model"]["pretrained"] == names["sees"]
    assert record["steps"] == 3 and record["result"]["accuracy"] > 0.7
    assert record["settings"]["phase"][1]["trainable"] == ["*", "!classifier.*"]
    assert not [line for line in record["notes"] if "heat maps" in line]


def test_without_time_to_fine_tune_no_image_stays_held_out_for_it(job, monkeypatch):
    train, _ = job
    monkeypatch.setattr(resolve, "FINE_TUNING_IMAGES", 10)
    record = train("split.npz", minutes=1e-5)
    assert (record["data"]["train"], record["data"]["val"], record["steps"]) == (60, 0, 0)
