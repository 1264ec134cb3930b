import csv
import errno
import json
import re
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
from helpers import written
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from typer.testing import CliRunner

import onchip
from onchip.cli import app
from onchip.inference.outputs import safe_name
from onchip.reporting import grid


def predictions(*arguments, **options):
    return onchip.predict(*arguments, device="cpu", **options)["predictions"]


def test_files_and_folders_keep_their_order_and_names(brightest, folders):
    data = folders(one="fd", two="c")
    found = predictions(brightest, data / "two" / "0.png", data / "one")
    assert [(Path(p["path"]), p["label"], p["truth"], p["correct"]) for p in found] == [
        (data / "two" / "0.png", "cat", None, None),
        (data / "one" / "0.png", "fox", None, None),
        (data / "one" / "1.png", "dog", None, None),
    ]
    assert [p["confidence"] for p in found] == pytest.approx([0.8] * 3)


def test_one_file_of_another_size_and_mode(brightest, tmp_path):
    picture = np.zeros((40, 90, 3), np.uint8)
    picture[:, 60:] = 255
    Image.fromarray(picture).save(tmp_path / "wide.jpg")
    assert [p["label"] for p in predictions(brightest, tmp_path / "wide.jpg")] == ["fox"]


def test_an_array_without_labels(brightest):
    images = np.uint8(255 * np.eye(3))[[1, 2, 0, 1], None, :, None]
    assert [p["label"] for p in predictions(brightest, images, limit=3)] == ["dog", "fox", "cat"]


def test_known_labels_mark_the_wrong_answers(brightest, folders):
    found = predictions(brightest, folders(ant="c", dog="dc"))
    marks = [(p["truth"], p["correct"]) for p in found]
    assert marks == [("ant", None), ("dog", True), ("dog", False)]


def test_an_unreadable_file_is_named_and_takes_no_place_in_the_limit(brightest, folders, capsys):
    data = folders(cat="cdf") / "cat"
    (data / "0.png").write_bytes(b"")
    result = onchip.predict(brightest, data, device="cpu", limit=2)
    assert [p["label"] for p in result["predictions"]] == ["dog", "fox"]
    assert [Path(problem["path"]).name for problem in result["skipped"]] == ["0.png"]
    assert "0.png" in capsys.readouterr().err
    with pytest.raises(onchip.InputError, match=r"0\.png"):
        predictions(brightest, data / "0.png")
    with pytest.raises(onchip.InputError, match=r"absent\.png"):
        predictions(brightest, data / "1.png", data / "absent.png")


@pytest.mark.slow
def test_split_finds_the_images_that_the_run_held_out(trained):
    record, photos = trained
    val, train, whole = (
        {p["path"] for p in predictions(record["path"], photos, split=split)}
        for split in ("val", "train", None)
    )
    assert (len(val), len(train), len(whole)) == (15, 45, 60)
    assert val | train == whole


def test_the_command_writes_a_table_and_a_picture(brightest, folders, tmp_path):
    data, table, picture = folders(cat="cc", dog="df"), tmp_path / "a/b.csv", tmp_path / "b.png"
    arguments = ["predict", brightest, data, "--csv", table, "--plot", picture, "--device", "cpu"]
    done = CliRunner().invoke(app, [*map(str, arguments), "--json"])
    assert len(json.loads(done.stdout)["predictions"]) == 4
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [(row["label"], row["truth"], row["correct"]) for row in rows[2:]] == [
        ("dog", "dog", "True"),
        ("fox", "dog", "False"),
    ]
    with Image.open(picture) as image:
        red = (np.asarray(image.convert("RGB")) == tuple(bytes.fromhex(grid.WRONG[1:]))).all(-1)
    down, across = (side // 2 for side in red.shape)
    assert red[down:, across:].sum() == red.sum() > 0
    text = CliRunner().invoke(app, list(map(str, arguments[:3] + arguments[-2:]))).stdout
    assert "wrong: it is dog" in text
    assert "3 of 4 labelled images are right" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit": 0}, "at least 1"),
        ({"top": 0}, "--top"),
        ({"sort": "data/cat/0.png"}, "not a folder"),
        ({"plot": "grid.gif"}, "End its name"),
        ({"plot": "data/cat/0.png"}, "would be lost"),
        ({"csv": "data"}, "is a folder"),
        ({"split": "test"}, "no split 'test'"),
    ],
)
def test_bad_options_are_refused(brightest, folders, monkeypatch, options, message):
    monkeypatch.chdir(folders(cat="c").parent)
    with pytest.raises(onchip.InputError, match=message):
        predictions(brightest, "data/cat/0.png", **options)


def test_nothing_in_a_given_folder_is_replaced_but_an_earlier_table(brightest, folders):
    data = folders(cat="c", dog="d")
    with pytest.raises(onchip.InputError, match="would be lost"):
        predictions(brightest, data, plot=data / "cat" / "0.png")
    for count in (1, 2):
        predictions(brightest, data / "cat", data / "dog", csv=data / "cat" / "a.csv", limit=count)
        assert len((data / "cat" / "a.csv").read_text().splitlines()) == 1 + count


def printed(*arguments):
    done = CliRunner().invoke(app, [*map(str, arguments), "--device", "cpu"])
    assert done.exit_code == 0, done.stderr
    return done.stdout


def rows_of(table):
    return list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))


def files_in(folder):
    found = (p for p in folder.rglob("*") if p.is_file() and p.name != "sorted-by-onchip.txt")
    return sorted(p.relative_to(folder).as_posix() for p in found)


def test_images_in_memory_of_mixed_kinds_and_sizes(brightest, folders):
    path = folders(cat="c") / "cat" / "0.png"
    dog, fox = np.uint8([[0, 255, 0]]), np.uint8([[0, 0, 0, 0, 255, 255]] * 2)
    found = predictions(brightest, [path, path.read_bytes(), Image.fromarray(dog), fox])
    assert [p["label"] for p in found] == ["cat", "cat", "dog", "fox"]
    assert [p["path"] for p in found[:2]] == [str(path), "images/1"]
    assert [p["label"] for p in predictions(brightest, dog, fox)] == ["dog", "fox"]


def test_top_lists_classes_in_order_and_in_the_table(brightest, folders, tmp_path, capsys):
    data, table = folders(dog="f"), tmp_path / "a.csv"
    (found,) = predictions(brightest, data, top=5, csv=table)
    assert [entry["label"] for entry in found["top"]] == ["fox", "cat", "dog"]
    assert "--top 5 is more" in capsys.readouterr().err
    (row,) = rows_of(table)
    assert list(row)[:7] == ["path", "label", "confidence", "id", "truth", "correct", "unknown"]
    assert (row["label_3"], float(row["confidence_3"])) == ("dog", pytest.approx(0.1))
    assert "then cat 10.0%" in printed("predict", brightest, data, "--top", 2)


def test_a_callback_takes_the_predictions_batch_by_batch(brightest, monkeypatch, folders):
    monkeypatch.setattr("onchip.inference.forward.batch_size_for", lambda *_: 2)
    data, seen = folders(cat="cdfcdfc") / "cat", []
    for name in ("2.png", "3.png"):  # A whole batch.
        (data / name).write_bytes(b"")
    result = onchip.predict(brightest, data, device="cpu", limit=4, on_prediction=seen.append)
    assert [Path(p["path"]).stem + p["label"] for p in seen] == ["0cat", "1dog", "4dog", "5fox"]
    assert (result["predictions"], result["count"], len(result["skipped"])) == (None, 4, 2)


@pytest.mark.slow
def test_the_images_it_trained_on_are_counted_and_not_scored(trained):
    record, photos = trained
    result = onchip.predict(record["path"], photos, device="cpu")
    assert (result["count"], result["trained_on"], result["scores"]["count"]) == (60, 45, 15)
    assert result["scores"]["accuracy"] == record["result"]["accuracy"]
    text = printed("predict", record["path"], photos)
    assert "The model trained on 45 of these 60 images.\nOn the other 15 with labels: " in text


def test_sort_copies_and_never_overwrites(model_file, no_foxes, folders, tmp_path):
    model, data, out = model_file(reference=no_foxes), folders(a="cdf", b="cc"), tmp_path / "out"
    before = {name: (data / name).read_bytes() for name in files_in(data)}
    (out / "dog").mkdir(parents=True)
    (out / "dog" / "1.png").write_text("mine")
    for _ in range(2):  # The second time, every copy is there already.
        result = onchip.predict(model, data / "a", data / "b", sort=out, device="cpu")
        names = [re.sub("-[0-9a-f]{8}", "-hash", name) for name in files_in(out)]
        assert names == ["cat/0.png", "cat/1.png", "dog/1-hash.png", "dog/1.png", "unknown/2.png"]
    assert result["sorted"] == {"cat": 3, "dog": 1, "unknown": 1}
    assert [(p["label"], p["unknown"]) for p in result["predictions"][1:3]] == [
        ("dog", False),
        ("fox", True),
    ]
    assert (out / "dog" / "1.png").read_text() == "mine"
    assert (out / "unknown" / "2.png").read_bytes() == before["a/2.png"]
    assert before == {name: (data / name).read_bytes() for name in files_in(data)}
    with pytest.raises(onchip.InputError, match="mix the copies"):
        predictions(model, data, sort=data)


def test_class_names_become_distinct_folders_inside_the_target(model_file, no_foxes, tmp_path):
    model = model_file(["../x", "Unknown", "fox"], no_foxes)
    predictions(model, np.uint8(255 * np.eye(3))[:, None, :, None], sort=tmp_path / "out")
    assert files_in(tmp_path / "out") == ["Unknown/1.png", "_._x/0.png", "unknown-2/2.png"]


@given(
    st.text("a. /\\:*\0\n猫")
    | st.sampled_from(["..", "NUL", "com1.txt", "a.", "猫" * 300, "\udc80"])
)
def test_any_text_makes_one_portable_name(text):
    name = safe_name(text)
    assert PureWindowsPath(name).parts == (name,) and 0 < len(name.encode()) < 230
    assert name[0] != "." and name[-1] not in ". " and not set(name) & set('<>:"|?*\0')
    assert name.partition(".")[0].upper() not in ("NUL", "COM1")


def test_a_failed_write_names_the_table_and_keeps_the_old_one(brightest, folders, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    data = folders(cat="c")
    table = written(data.parent / "answers.csv", "old")
    monkeypatch.setattr("shutil.copyfileobj", full)
    with pytest.raises(onchip.OnchipError, match=r"answers\.csv: No space left"):
        predictions(brightest, data, csv=table)
    assert (table.read_text(), files_in(data.parent)) == ("old", ["answers.csv", "data/cat/0.png"])


def test_several_labels(model_file, folders, tmp_path):
    model, data = model_file(task="multi", thresholds=(0.6, 0.6, 0.6)), folders(x="cd-") / "x"
    written(data / "labels.csv", "file,tags\n0.png,cat\n1.png,dog;fox\n2.png,\n")
    result = onchip.predict(model, data, device="cpu", csv=data / "a.csv", sort=tmp_path / "out")
    assert [(p["labels"], p["truth"], p["correct"]) for p in result["predictions"]] == [
        (["cat"], ["cat"], True),
        (["dog"], ["dog", "fox"], False),
        ([], [], True),
    ]
    assert rows_of(data / "a.csv")[1]["truth"] == "dog;fox"
    assert files_in(tmp_path / "out") == ["cat/0.png", "dog/1.png", "no label/2.png"]
    (data / "a.csv").unlink()
    assert "dog 89%  wrong: it is dog, fox" in printed("predict", model, data)
    lines = [line.split() for line in printed("eval", model, data, "--against", "cpu").splitlines()]
    assert "mAP" in lines[0] and ["dog", "1", "100%", "100%", "100%", "100%"] in lines


def test_a_number(model_file, folders, tmp_path, capsys):
    model, data = model_file("age", task="number", value_mean=10.0), folders(x="cd", y="d")
    assert [p["truth"] for p in predictions(model, data)] == [None] * 3
    assert "ignoring their labels" in capsys.readouterr().err
    table = written(data / "x" / "t.csv", "file,size,age\n0.png,1.5,12.5\n1.png,2.5,9.5\n")
    result = onchip.predict(model, table, label="age", device="cpu", plot=tmp_path / "a.png")
    assert [p["value"] for p in result["predictions"]] == pytest.approx([10 + np.log(8), 10])
    assert result["scores"]["mae"] == pytest.approx((3 - np.log(8)) / 2)
    assert "12.08  truly 12.5" in printed("predict", model, table, "--label", "age")
    assert " MAE (95% interval" in printed("eval", model, table, "--label", "age")
    with pytest.raises(onchip.InputError, match="predicts a number"):
        predictions(model, table, label="age", sort=tmp_path / "out")
    assert not (tmp_path / "out").exists()
