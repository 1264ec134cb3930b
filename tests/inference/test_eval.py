import dataclasses
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import stripes
from PIL import Image
from typer.testing import CliRunner

import onchip
from onchip.cli import app


def score(*arguments, **options):
    return onchip.eval(*arguments, device="cpu", **options)


def test_figures_are_those_computed_by_hand(brightest, folders):
    result = score(brightest, folders(cat="cccd", dog="cddd", fox="cd"))
    assert result["confusion"] == [[3, 1, 0], [1, 3, 0], [1, 1, 0]]
    assert (result["split"], result["count"], result["accuracy"]) == ("all", 10, 0.6)
    assert result["loss"] == pytest.approx(-(6 * math.log(0.8) + 4 * math.log(0.1)) / 10)
    figures = [
        [c[key] for key in ("count", "precision", "recall", "f1")] for c in result["per_class"]
    ]
    assert figures == [[4, 3 / 5, 3 / 4, 2 / 3], [4, 3 / 5, 3 / 4, 2 / 3], [2, None, 0, 0]]


def test_classes_are_matched_by_id_and_unknown_ones_are_named(brightest, folders, capsys):
    result = score(brightest, folders(ant="cc", dog="ddf", fox="f"))
    assert (result["count"], result["accuracy"], result["unknown_classes"]) == (4, 0.75, ["ant"])
    assert [c["id"] for c in result["per_class"]] == ["dog", "fox"]
    assert result["confusion"] == [[2, 1], [0, 1]]
    assert "not scored: ant" in capsys.readouterr().err


def test_data_of_other_classes_is_refused(brightest, folders):
    with pytest.raises(onchip.InputError, match=r"(?s)none of these classes: ant, bee.*cat, dog"):
        score(brightest, folders(ant="c", bee="d"))


@pytest.mark.parametrize("cache", [None, "off"])
def test_an_unreadable_file_is_named_and_not_counted(brightest, folders, capsys, cache):
    data = folders(cat="cc", dog="dc")
    (data / "dog" / "torn.png").write_bytes(b"\x89PNG\r\n")
    result = score(brightest, data, cache=cache)
    assert (result["count"], result["accuracy"]) == (4, 0.75)
    assert [Path(problem["path"]).name for problem in result["skipped"]] == ["torn.png"]
    assert "torn.png" in capsys.readouterr().err
    with pytest.raises(onchip.InputError, match=r"torn\.png"):
        score(brightest, data, cache=cache, strict=True)


def test_numbered_arrays_are_matched_through_their_names(brightest):
    images = np.uint8(255 * np.eye(3))[[2, 0, 0], None, :, None]
    result = score(brightest, (images, np.array([0, 1, 0])), classes=["fox", "cat"])
    assert result["confusion"] == [[1, 0], [1, 1]]


@pytest.mark.parametrize("cache", [None, "off"])
@pytest.mark.slow
def test_the_default_is_the_images_that_were_held_out(trained, capsys, cache):
    record, photos = trained
    result = score(record["path"], photos, cache=cache)
    assert (result["split"], result["count"], result["trained_on"]) == ("val", 15, 0)
    assert result["loss"] == pytest.approx(record["result"]["loss"], rel=1e-4)
    assert "Leaving out the 45 images" in capsys.readouterr().err


@pytest.mark.slow
def test_images_that_it_trained_on_are_scored_only_on_request_wherever_they_lie(
    trained, tmp_path, capsys
):
    record, photos = trained
    result = score(record["path"], photos, split="train")
    assert (result["split"], result["count"], result["trained_on"]) == ("train", 45, 45)
    assert "trained on 45 of these 45 images" in capsys.readouterr().err
    shutil.copytree(photos, tmp_path / "test")
    result = score(Path(record["path"], "model.safetensors"), tmp_path)
    assert (result["count"], result["trained_on"]) == (15, 0)


@pytest.mark.slow
def test_the_test_split_comes_before_the_others(trained):
    splits, names = (stripes(9, seed=1), stripes(6, seed=2)), list("abc")
    results = [score(trained[0]["path"], splits, classes=names, split=s) for s in (None, "train")]
    assert [(r["split"], r["count"]) for r in results] == [("test", 6), ("train", 9)]
    with pytest.raises(onchip.InputError, match="no val split"):
        score(trained[0]["path"], splits, classes=names, split="val")


def test_images_without_labels_are_sent_to_predict(brightest, tmp_path):
    Image.new("L", (3, 1)).save(tmp_path / "a.png")
    with pytest.raises(onchip.InputError, match="onchip predict"):
        score(brightest, tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [("nowhere", "does not exist"), (".", "holds no run"), ("notes.txt", "not a safetensors")],
)
def test_what_is_no_run_is_refused(tmp_path, name, message):
    (tmp_path / "notes.txt").write_text("Not a model at all.")
    with pytest.raises(onchip.InputError, match=message):
        score(tmp_path / name, "sample")


def test_options_for_keras_files_are_not_ignored_on_others(brightest, folders):
    with pytest.raises(onchip.InputError, match="--pixels is for"):
        score(brightest, folders(cat="c", dog="d"), pixels="0..1")


def test_against_names_the_images_on_which_two_devices_differ(brightest, folders, monkeypatch):
    from onchip.inference import scoring

    def with_dog_and_fox_swapped(selection, ours, batches, theirs):
        params = selection.model.params
        params = params | {"classifier.kernel": params["classifier.kernel"][:, [0, 2, 1]]}
        swapped = dataclasses.replace(selection.model, params=params)
        return real(selection, ours, batches, type(theirs)(swapped, theirs.target))

    real, data = scoring.compare_devices, folders(cat="cc", dog="d")
    same = score(brightest, data, against="cpu")["against"]
    assert (same["same"], same["count"], same["largest_difference"]) == (3, 3, 0)
    monkeypatch.setattr("onchip.api.eval.compare_devices", with_dog_and_fox_swapped)
    other = score(brightest, data, against="cpu")["against"]
    assert (other["same"], other["accuracy"]) == (2, 2 / 3)
    assert other["largest_difference"] == pytest.approx(0.7)
    assert [(d["label"], d["other_label"]) for d in other["differing"]] == [("dog", "fox")]


def test_the_command_prints_the_figures(brightest, folders):
    data = folders(cat="cccd", dog="cddd", fox="cd")
    arguments = ["eval", str(brightest), str(data), "--device", "cpu", "--against", "cpu"]
    lines = [line.split() for line in CliRunner().invoke(app, arguments).stdout.splitlines()]
    assert " ".join(lines[0]) == "60% accuracy (95% interval 31% to 83%) on 10 images"
    assert ["cat", "4", "60%", "75%", "67%"] in lines
    assert ["2", "fox", "1", "1", "0"] in lines
    assert lines[-2][-5:] == ["for", "10", "of", "10", "images."]
