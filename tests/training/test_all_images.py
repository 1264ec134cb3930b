"""A head that chooses its features and is fitted on every image, and what is scored instead."""

from pathlib import Path

import numpy as np
import pytest
from small_models import stored

import onchip
from onchip.ops.context import Compute
from onchip.runs.folder import RunFolder
from onchip.runs.out_of_fold import OutOfFold
from onchip.runtime.classes import ImageClass

pytestmark = pytest.mark.slow


def colours(count, seed=0, noise=False):
    """Each class has its own brightest channel, unless it is all `noise`."""
    labels = np.arange(count) % 3
    images = np.random.default_rng(seed).integers(0, 120, (count, 10, 12, 3), np.uint8)
    images[np.arange(count), :, :, labels] += 0 if noise else 120
    return images, labels


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    start = stored(
        tmp_path_factory.mktemp("start"), "vit", classes=tuple(map(ImageClass.of, "012"))
    )

    def run(data, **flags):
        flags = {"model": start, "device": "cpu", "out": tmp_path_factory.mktemp("run")} | flags
        return onchip.train(data, **flags)

    return run


@pytest.fixture(scope="module")
def on_noise(train):
    return train(colours(60, noise=True))


def test_every_image_is_learnt_and_the_saved_model_gives_the_fitted_answers(train):
    run, (images, labels) = train(colours(60)), colours(30, seed=1)
    assert (run["data"]["train"], run["data"]["val"], run["result"]["count"]) == (60, 0, 60)
    assert run["result"]["accuracy"] == run["cross_validation"]["accuracy"] == 1
    model = onchip.load(run["path"], device="cpu")
    predictions = model.predict(images)
    assert [p["label"] for p in predictions] == list(map(str, labels))
    assert np.mean([p["unknown"] for p in predictions]) < 0.3
    assert model.predict(np.full((10, 12, 3), 255, np.uint8))[0]["unknown"]
    saved = RunFolder(Path(run["path"])).model()
    assert model.embed(images).shape[1] == 8 * len(saved.card.options["features"])
    assert run["model"]["parameters"] == sum(weight.size for weight in saved.params.values())


def test_noise_scores_at_chance_in_train_and_in_eval(on_noise):
    data = colours(60, noise=True)
    scored = onchip.eval(on_noise["path"], data, device="cpu")
    assert scored["accuracy"] == on_noise["result"]["accuracy"] < 0.5
    assert (scored["count"], scored["trained_on"], scored["split"]) == (60, 0, "val")
    learnt = onchip.eval(on_noise["path"], data, split="train", device="cpu")
    assert learnt["trained_on"] == 60 and learnt["accuracy"] > scored["accuracy"]


def test_a_test_split_is_scored_and_a_val_split_is_not_learnt(train):
    run = train((colours(60), colours(30, seed=1)))
    assert [run["data"][split] for split in ("train", "val", "test")] == [60, 0, 30]
    assert run["result"]["split"] == "test" and run["result"]["calibrated"]
    assert OutOfFold.of_run(RunFolder(Path(run["path"]))) is None
    assert train(colours(60), val=0.25, group_by="none")["data"]["train"] == 45


def test_a_student_and_a_continued_run_are_scored_on_the_fold_that_the_head_lacks(train, on_noise):
    data, folds = colours(60, noise=True), OutOfFold.of_run(RunFolder(Path(on_noise["path"])))
    student = train(data, teacher=on_noise["path"], max_steps=1)
    for run in (student, train(data, model=on_noise["path"])):
        assert sorted(RunFolder(Path(run["path"])).splits()["val"]) == sorted(folds.held_out)
    held = np.isin(folds.ids, folds.held_out)
    right = (folds.logits.argmax(1) == data[1])[held].mean()
    assert student["teacher"]["result"]["accuracy"] == pytest.approx(right)


def test_a_few_images_that_the_teacher_lacks_are_not_the_whole_of_val(train):
    (images, labels), test = colours(92), colours(30, seed=1)
    teacher = train(((images[:90], labels[:90]), test))
    student = train(((images, labels), test), teacher=teacher["path"], val=0.1, max_steps=1)
    assert student["data"]["val"] == 9


def test_limits_are_not_set_on_images_that_the_continued_run_learnt(train):
    data, flags = (colours(150), colours(30, seed=1)), {"val": 0.4, "max_error": 0.1}
    assert train(data, **flags)["decision"]["automated"] > 0.5
    decision = train(data, model=train(data)["path"], **flags)["decision"]
    assert decision["automated"] == 0 and "there are 0" in decision["unmet"][0]


def test_the_receipt_names_the_precision_of_the_features(train):
    exact = train(colours(60), precision="float32")
    assert exact["receipt"]["precision"] == "float32"
    fused = Compute(single_device=True).fused_cpu
    assert train(colours(60))["receipt"]["precision"] == ("int8" if fused else "float32")


@pytest.mark.parametrize("flags", [{}, {"val": 0.4}])
def test_shots_that_form_no_group_do_not_inflate_the_score(train, monkeypatch, flags):
    monkeypatch.setattr("onchip.data.groups.RULES", ())
    monkeypatch.setattr("onchip.data.groups.COPY_RULES", ())
    specimens, labels = colours(30, noise=True)
    shots = np.repeat(specimens, 4, 0)
    shots += np.random.default_rng(1).integers(0, 4, shots.shape, np.uint8)
    data = shots, np.repeat(labels, 4)
    assert train(data, **flags)["result"]["accuracy"] < 0.6
    assert train(data, group_by="none", **flags)["result"]["accuracy"] > 0.8
