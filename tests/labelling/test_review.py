"""`onchip review`, and its page in a browser."""

import json
import os
import shutil

import numpy as np
import pytest
from helpers import stripes
from PIL import Image
from typer.testing import CliRunner

import onchip
from onchip.cli import app
from onchip.data.fixes import apply_fixes
from onchip.data.sources import open_data
from onchip.labelling import lists

pytestmark = pytest.mark.slow

MARKUP = "<b onclick=x>&amp;" if os.name == "posix" else "b onclick=x &amp;"
CLASSES = ["=1+1", MARKUP, "née, 'x'"]
WRONG = {3: 1, 7: 2, 11: 0}
"""Images, and the folders that they are wrongly put in."""


@pytest.fixture(scope="module")
def top(tmp_path_factory, backbone):
    """A small backbone, and photos with three wrong labels, an outlier and a copy."""
    top = tmp_path_factory.mktemp("review")
    shutil.copy(backbone, top)
    images, labels = stripes(60, side=12)
    images[30, :, 3:] = 0
    for row, (pixels, label) in enumerate(zip(images, labels, strict=True)):
        (folder := top / "photos" / CLASSES[WRONG.get(row, label)]).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(pixels).save(folder / f"{row}.png")
    Image.fromarray(images[5]).save(top / "photos" / CLASSES[2] / "5 again.jpg", quality=95)
    return top


def review(top, name, data=None, **options):
    options = {"model": top / "model.safetensors", "device": "cpu", "out": top / name} | options
    return onchip.review(top / "photos" if data is None else data, **options)


@pytest.fixture(scope="module")
def result(top):
    return review(top, "first.html")


def name_of(entry):
    return entry["path"].replace("\\", "/").rpartition("/")[2]


def test_wrong_labels_outliers_and_copies_are_listed(result):
    found = {name_of(one): (one["label"], one["suggested"]) for one in result["suspects"][:3]}
    assert found == {f"{row}.png": (CLASSES[to], CLASSES[row % 3]) for row, to in WRONG.items()}
    assert name_of(result["outliers"][0]) == "30.png"
    assert [sorted(map(name_of, group)) for group in result["duplicates"]] == [
        ["5 again.jpg", "5.png"]
    ]
    assert 0.85 < result["accuracy"] <= 58 / 61 and result["count"] == 61


def test_the_command_prints_the_same_from_cached_features(top, result):
    flags = ["--model", top / "model.safetensors", "--out", top / "again.html", "--device", "cpu"]
    arguments = list(map(str, ["review", top / "photos", *flags]))
    again = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    assert again["suspects"] == result["suspects"] and again["features"]["computed"] == 0
    assert "0 computed, 61 cached" in " ".join(CliRunner().invoke(app, arguments).stdout.split())


def test_bad_input_is_refused_and_no_other_page_is_overwritten(top, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "review.html").write_text("mine")
    images, labels = stripes(12, side=12)
    for options, message in [
        ({"out": None}, "is not a review page"),
        ({"out": "labels.csv"}, "ending in .html"),
        ({"out": "review.html/x.html"}, "Cannot write"),
        ({"data": top / "photos" / CLASSES[0]}, "no labels"),
        ({"model": "stack"}, "no trained weights"),
        ({"data": (images[labels], labels)}, "Nothing can be cross-validated"),
    ]:
        with pytest.raises(onchip.InputError, match=message):
            review(top, "unused.html", **options)
    assert (tmp_path / "review.html").read_text() == "mine"


@pytest.fixture
def visit(browser, top):
    context, problems = browser.new_context(offline=True), []
    page = context.new_page()
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text))

    def go(name):
        page.goto((top / name).as_uri())
        return page

    yield go
    context.close()
    assert not problems


def saved(page, path):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(path)
    return path


def test_choices_by_key_and_mouse_survive_a_reload_and_are_applied(top, result, visit, tmp_path):
    page = visit("first.html")
    for key in ("r", "d", "u", "k"):
        page.keyboard.press(key)
    third, other = page.locator(".item").nth(2), result["suspects"][2]
    (chosen,) = set(CLASSES) - {other["label"], other["suggested"]}
    third.locator(".other").click()
    page.get_by_role("option", name=chosen).click()
    page.get_by_text("1 kept, 2 relabelled").wait_for()
    page.click("text=Near-duplicates")
    page.locator(".item .drop").nth(1).dblclick()
    page.reload()
    assert page.inner_text("#progress") == "1 kept, 2 relabelled, 1 dropped"
    assert page.locator("[onclick]").count() == 0
    file = saved(page, tmp_path / "fixes.csv")
    assert ",=" not in file.read_text("utf-8") and "\n=" not in file.read_text("utf-8")
    lines = apply_fixes(open_data(top / "photos"), file)[1]["lines"]
    first, second = result["suspects"][:2]
    assert {name_of(line): (line["action"], line["label"]) for line in lines} == {
        name_of(first): ("relabel", first["suggested"]),
        name_of(second): ("keep", second["label"]),
        name_of(other): ("relabel", chosen),
        name_of(result["duplicates"][0][1]): ("drop", ""),
    }

    # A second review leaves out what is decided, and its file still holds those choices.
    rest = review(top, "second.html", fixes=file)
    assert not set(map(name_of, rest["suspects"])) & set(map(name_of, lines))
    again = saved(visit("second.html"), tmp_path / "again.csv")
    assert apply_fixes(open_data(top / "photos"), again)[1]["lines"] == lines


@pytest.mark.parametrize("task", ["multi", "number"])
def test_several_labels_and_numbers_can_be_edited(top, visit, tmp_path, task):
    images, labels = stripes(60, side=12)
    if task == "multi":
        values = np.eye(3, dtype=np.int8)[labels]
        values[4] = 1, 0, 1
    else:
        values = (10 * labels + np.arange(60) / 100).astype(np.float32)
        values[4] = 500
    (suspect, *_) = review(top, "other.html", (images, values), task=task)["suspects"]
    assert suspect["suggested"] == (["1"] if task == "multi" else pytest.approx(10, abs=3))
    page = visit("other.html")
    page.keyboard.press("l")
    if task == "multi":
        page.get_by_role("option", name="1").click()
    else:
        page.keyboard.type("12.5")
    page.click("text=Apply")
    page.get_by_text("1 relabelled").wait_for()
    page.locator(".item .relabel").first.click()
    fixed, _ = apply_fixes(open_data((images, values), task=task), saved(page, tmp_path / "f.csv"))
    assert fixed.splits["train"].labels[4].tolist() == ([1, 1, 1] if task == "multi" else 12.5)


def test_a_long_list_is_cut_and_drawn_as_it_is_reached(top, visit, monkeypatch):
    monkeypatch.setattr(lists, "MAX_SUSPECTS", 40)
    images, labels = stripes(120, side=12)
    found = review(top, "long.html", (images, np.random.default_rng(0).permutation(labels)))
    page = visit("long.html")
    assert f"The first 40 of {len(found['suspects'])} are here" in page.inner_text("#about")
    assert page.locator(".item").count() == 25
    for _ in range(30):
        page.keyboard.press("k")
    page.reload()
    assert page.locator(".item").count() == 40
    assert page.locator(".item:nth-child(31).current").count() == 1


def test_the_label_list_commits_only_on_enter_and_undo_has_a_history(top, result, visit):
    page = visit("first.html")
    for key in ("l", "ArrowDown", "ArrowUp", "Escape"):
        page.keyboard.press(key)
    page.locator("dialog").wait_for(state="detached")
    assert page.inner_text("#progress") == "0 kept, 0 relabelled, 0 dropped"
    page.locator(".item .drop").nth(2).click()
    page.locator(".item .keep").nth(0).click()
    page.locator(".item .drop").nth(0).click()
    page.locator(".item").nth(2).focus()
    for wanted in ("1 kept, 0 relabelled, 1 dropped", "0 kept, 0 relabelled, 1 dropped"):
        page.keyboard.press("u")
        assert page.inner_text("#progress") == wanted
    assert page.locator(".item").nth(2).get_attribute("data-action") == "drop"
    page.set_viewport_size({"width": 800, "height": 300})
    page.locator(".item").nth(2).scroll_into_view_if_needed()
    page.keyboard.press("k")  # The current image is out of view.
    assert page.inner_text("#progress") == "0 kept, 0 relabelled, 1 dropped"


def test_keeping_one_copy_leaves_a_relabel_and_a_later_review_saves_earlier_choices(
    top, result, visit, tmp_path, monkeypatch
):
    page = visit("first.html")
    page.keyboard.press("r")
    page.click("text=Near-duplicates")
    page.locator(".item .other").nth(1).click()
    page.get_by_role("option", name=CLASSES[0]).click()
    page.get_by_text("2 relabelled").wait_for()
    page.locator(".item .only").nth(1).click()
    assert page.inner_text("#progress") == "0 kept, 2 relabelled, 1 dropped"
    monkeypatch.setattr(lists, "MAX_SUSPECTS", 0)
    review(top, "later.html")
    file = saved(visit("later.html"), tmp_path / "fixes.csv")
    assert apply_fixes(open_data(top / "photos"), file)[1]["relabelled"] == 2


def test_suggested_numbers_lie_within_the_labels(top):
    images, labels = stripes(60, side=12)
    images[4], values = 255, (10.0 * labels + np.arange(60) / 100).astype(np.float32)
    values[7] = -90
    found = review(top, "numbers.html", (images, values), task="number")["suspects"]
    assert found and all(0 <= suspect["suggested"] <= values.max() for suspect in found)
