"""A student learns from a teacher's answers, and never sees what the teacher held out."""

import collections

import numpy as np
import pytest
from helpers import stripes
from PIL import Image

import onchip
from onchip.config import TrainConfig
from onchip.hardware.select import select
from onchip.pipeline.prepare import build_setup
from onchip.runs.folder import RunFolder
from onchip.runtime import decode

pytestmark = pytest.mark.slow

RECIPE = {
    "model": {
        "architecture": "stack",
        "options": {"layers": [{"type": "dense", "units": 16, "activation": "relu"}]},
    },
    "phase": [
        {
            "steps": 60,
            "batch_size": 16,
            "evaluate_every": 60,
            "optimizer": {"name": "adam"},
            "schedule": {"lr": 0.02},
        }
    ],
}


def save(folder, images, labels=None):
    for number, image in enumerate(images):
        path = folder / ("" if labels is None else str(labels[number])) / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return folder


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distill")
    data = save(folder / "data", *stripes(45))
    return data, onchip.train(data, recipe=RECIPE, out=folder / "teacher")


def test_the_student_is_scored_beside_its_teacher_on_the_teachers_held_out_images(taught, tmp_path):
    data, teacher = taught
    more = save(tmp_path / "more", stripes(30, seed=5)[0])
    settings = {"recipe": RECIPE, "teacher": teacher["path"], "unlabelled": more, "seed": 7}
    student = onchip.train(data, out=tmp_path / "student", **settings)
    ours, theirs = (
        RunFolder(tmp_path / "student").splits(),
        RunFolder(data.parent / "teacher").splits(),
    )
    assert set(ours["val"]) == set(theirs["val"])
    assert len(ours["train"]) == 36 + 30 == 36 + student["teacher"]["unlabelled"]
    assert student["result"]["accuracy"] == student["teacher"]["result"]["accuracy"] == 1
    assert student["teacher"]["student"]["bytes"] == 4 * student["model"]["parameters"]
    assert "ms a frame" in (tmp_path / "student" / "report.html").read_text("utf-8")


def test_held_out_images_and_their_copies_are_left_out_of_the_unlabelled(taught, tmp_path):
    data, teacher = taught
    images, _ = stripes(45)
    more = save(tmp_path / "more", images)  # The same files as the labelled ones.
    save(more / "brighter", images + 3)
    config = TrainConfig(data=data, recipe=RECIPE, teacher=teacher["path"], unlabelled=more)
    setup = build_setup(config, select("cpu"))
    assert setup.distillation.record["left_out"] == 2 * 9
    assert setup.distillation.record["unlabelled"] == 36
    assert not np.isin(setup.sources["train"].ids(), setup.stores["val"].ids()).any()


@pytest.mark.parametrize("task", ["multi", "number"])
def test_unlabelled_images_teach_what_the_labels_do_not(task, tmp_path):
    images, classes = stripes(90)
    labels = np.eye(3, dtype=np.int8)[classes] if task == "multi" else 10.0 * classes
    onchip.train((images, labels), recipe=RECIPE, task=task, out=tmp_path / "teacher")
    test, few = (stripes(30, seed=2)[0], labels[:30]), classes < 2
    data = (stripes(90, seed=1)[0][few], labels[few]), test
    more = stripes(90, seed=3)[0]
    result = onchip.train(
        data, recipe=RECIPE, teacher=tmp_path / "teacher", unlabelled=more, out=tmp_path / "s"
    )["result"]
    assert result["map"] == 1 if task == "multi" else result["r2"] > 0.9


def test_a_teacher_that_lacks_a_class_is_refused(taught, tmp_path):
    with pytest.raises(onchip.InputError, match="does not know these classes: 3"):
        onchip.train(stripes(40, classes=4), recipe=RECIPE, teacher=taught[1]["path"], out=tmp_path)
    with pytest.raises(onchip.InputError, match="Add --teacher"):
        onchip.train(taught[0], unlabelled=taught[0], out=tmp_path)


def test_each_photo_is_decoded_once_for_all_its_sizes(taught, tmp_path, monkeypatch):
    data = save(tmp_path / "data", *stripes(30, seed=4))
    more = save(tmp_path / "more", stripes(30, seed=5)[0])
    decoded, picture_of = collections.Counter(), decode.picture_of

    def counted(content, preprocess):
        decoded[content] += 1
        return picture_of(content, preprocess)

    monkeypatch.setattr(decode, "picture_of", counted)
    recipe = RECIPE | {"input": {"size": 4}, "augment": {"crop_area": [0.5, 1.0]}}
    config = TrainConfig(data=data, recipe=recipe, teacher=taught[1]["path"], unlabelled=more)
    setup = build_setup(config, select("cpu"))
    assert len(setup.plain_stores["train"]) == 24 + 30
    assert list(decoded.values()) == [1] * 60
