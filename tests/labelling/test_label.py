"""`onchip label` through its routes and in a browser, and training on what it saves."""

import contextlib
import http.client
import json
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from helpers import TINY_CNN, stripes, written
from PIL import Image

import onchip

pytest.importorskip("fastapi", reason="needs the serve extra")
pytestmark = pytest.mark.slow

NAMES = ["=top", "<b>middle", "bas, é"]


def truth(path):
    return NAMES[int(Path(path).stem) % 3]


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    for number, pixels in enumerate(stripes(90, side=12)[0]):
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{number}.png")
    return tmp_path / "photos"


class Client:
    def __init__(self, server):
        self.url = server["url"]
        while not self("state")["finished"]:
            time.sleep(0.05)

    def send(self, route, body=None, headers=None):
        with contextlib.closing(http.client.HTTPConnection(urlsplit(self.url).netloc)) as link:
            headers = {"Content-Type": "application/json"} | (headers or {})
            link.request(
                "GET" if body is None else "POST",
                f"/api/{route}",
                body and json.dumps(body),
                headers,
            )
            response = link.getresponse()
            return response.status, json.loads(response.read())

    def __call__(self, route, body=None):
        status, answer = self.send(route, body)
        assert status == 200, answer
        return answer

    def label(self, *pairs):
        return self("labels", {"labels": [{"path": p, "label": label} for p, label in pairs]})

    def answer(self, count, route="next?"):
        paths = [image["path"] for image in self(f"{route}count={count}")["images"]]
        self.label(*((path, truth(path)) for path in paths))

    def classes(self):
        return {c["name"]: c["count"] for c in self("state")["classes"]}


@pytest.fixture
def start(photos, backbone):
    @contextlib.contextmanager
    def started(data=photos, **options):
        with onchip.label(data, model=backbone, port=0, device="cpu", **options) as server:
            yield Client(server)

    return started


def test_few_labels_give_right_suggestions_and_a_model(start, photos):
    before = sorted((path, path.read_bytes()) for path in photos.iterdir())
    with start() as call:
        assert all(
            len({truth(i["path"]) for i in g["images"]}) == 1 for g in call("groups")["groups"]
        )
        call.answer(3)
        assert call.classes() == dict.fromkeys(NAMES, 1)  # It asks about each kind first.
        assert all(i["suggested"] == truth(i["path"]) for i in call("next?count=50")["images"])
        assert call("state")["estimate"] is None
        call.answer(40, "next?random=true&")
        state = call("state")
        assert state["estimate"]["accuracy"] == 1 and 40 <= state["estimate"]["count"] <= 43
        assert (
            "You can stop" in state["advice"] and "--fixes labels.csv" in state["commands"]["train"]
        )
    recipe = written(photos.parent / "tiny.toml", TINY_CNN)
    run = onchip.train(photos, fixes="labels.csv", recipe=recipe, device="cpu")
    assert (
        sorted(run["classes"]) == sorted(NAMES) and run["data"]["train"] + run["data"]["val"] == 43
    )
    assert onchip.eval(run["path"], photos, device="cpu")["count"] == run["data"]["val"]
    student = onchip.train(photos, teacher=run["path"], recipe=recipe, device="cpu")
    assert student["teacher"]["unlabelled"] + student["teacher"]["left_out"] == 47
    assert sorted((path, path.read_bytes()) for path in photos.iterdir()) == before


def test_photos_chosen_by_hand_do_not_count_for_the_score(start):
    with start() as call:
        later = call("next?random=true&count=90")["images"][30:]
        call.label(*((image["path"], truth(image["path"])) for image in later))
        assert call("state")["estimate"] is None


def test_a_kind_without_a_class_is_offered_as_a_new_one(start):
    with start() as call:
        call.label(*((f"{n}.png", NAMES[n % 3]) for n in range(45) if n % 3))
        (first,), group = call("next")["images"], call("groups")["groups"][0]
        assert first["new"] and group["new"] and truth(first["path"]) == NAMES[0]


def test_every_choice_outlasts_a_restart_and_a_second_command_is_refused(start, photos):
    with start(classes="unused,cat") as call:
        call.label(("0.png", "Cat"), ("1.png", "dog"), ("2.png", "wolf"), ("3.png", "dog"))
        call.label(("3.png", None))
        call(
            "labels",
            {"labels": [{"path": "4.png", "action": "drop"}, {"path": "5.png", "action": "skip"}]},
        )
        undo = call("classes", {"name": "wolf", "to": "dog"})["undo"]
        assert call.classes() == {"unused": 0, "cat": 1, "dog": 2}
        call("labels", {"labels": undo})
        call("classes", {"name": "cat", "to": "CAT"})
        stale = {"path": "1.png", "label": "CAT", "seen": None}  # From a tab that is out of date.
        assert call("labels", {"labels": [stale]})["saved"] == 0
        with pytest.raises(onchip.InputError, match="Another `onchip label`"), start():
            pass
    (photos / "2.png").rename("away.png")
    with start() as call:
        assert call.classes() == {"CAT": 1, "dog": 1, "unused": 0}
        assert not {"4.png", "5.png"} & {image["path"] for image in call("next?count=90")["images"]}
        call.label(("6.png", "dog"))
    lines = (photos.parent / "labels.csv").read_text("utf-8").splitlines()
    wanted = ["0.png,relabel,CAT,", "1.png,relabel,dog,", "2.png,relabel,wolf,", "4.png,drop,,"]
    assert (lines[0], sorted(lines[1:])) == (
        "path,action,label,was",
        [*wanted, "6.png,relabel,dog,"],
    )


def test_a_bad_request_changes_nothing(start, photos):
    with start() as call:
        call.label(("0.png", "cat"))
        saved = (file := photos.parent / "labels.csv").read_bytes()
        for path, label in [
            ("../x.png", "a"),
            ("1.png", " "),
            ("1.png", "a\0"),
            ("1.png", ["a", "b"]),
            ("1.png", 3),
        ]:
            labels = [{"path": "2.png", "label": "new"}, {"path": path, "label": label}]
            assert call.send("labels", {"labels": labels})[0] in (400, 422)
        body = {"labels": [{"path": "2.png", "label": "new"}]}
        assert call.send("labels", body, {"Origin": "http://elsewhere.test"})[0] == 403
        assert call.send("state", headers={"Host": "elsewhere.test"})[0] == 400
        assert file.read_bytes() == saved
        file.write_bytes(edited := saved + b"9.png,relabel,cat,\r\n")
        assert "Another program has changed" in call.send("labels", body)[1]["error"]["cause"]
        assert (call.classes(), file.read_bytes()) == ({"cat": 1}, edited)


def test_partly_labelled_data_with_several_labels(start, photos):
    rows = "".join(f"{n}.png,{'ab'[n % 3 % 2]}{';c' * (n % 3 == 2)}\n" for n in range(30))
    written(photos / "tags.csv", "file,labels\n" + rows)
    with start() as call:
        assert (call("state")["total"], call.classes()) == (90, {"a": 20, "b": 10, "c": 10})
        assert call("images?text=32.png")["images"][0]["suggested"] == "a;c"
        call.label(("32.png", ["a", "d"]), ("33.png", []), ("0.png", "a"))
    record = onchip.train(
        photos, fixes="labels.csv", recipe=written(photos.parent / "t.toml", TINY_CNN), device="cpu"
    )
    assert (record["classes"], record["fixes"]["labelled"], record["fixes"]["kept"]) == (
        list("abcd"),
        2,
        1,
    )


def test_similar_lists_the_nearest_images_first(photos, backbone):
    found = onchip.similar(photos, photos / "4.png", top=30, model=backbone, device="cpu")[
        "matches"
    ]
    assert found[0] == {"path": str(photos / "4.png"), "similarity": pytest.approx(1, abs=1e-5)}
    assert {truth(match["path"]) for match in found} == {NAMES[1]}
    assert np.all(np.diff([match["similarity"] for match in found]) <= 0)
    with pytest.raises(onchip.InputError, match="is not a file"):
        onchip.similar(photos, "missing.jpg", device="cpu")


@pytest.mark.parametrize("width", [1200, 360])
def test_the_page_by_keyboard(start, browser, width, photos):
    with start() as call:
        page, errors = browser.new_page(viewport={"width": width, "height": 740}), []
        page.on("pageerror", errors.append)
        page.goto(call.url)
        groups, named = page.locator(".group"), set()
        while len(named) < 3:
            groups.first.locator(".tile button").first.focus()
            left_out, count = groups.first.locator("img").first.get_attribute("alt"), groups.count()
            named.add(truth(left_out))
            page.keyboard.press("Space")
            groups.first.locator("input").fill(truth(left_out))
            page.keyboard.press("Enter")
            groups.nth(count - 1).wait_for(state="detached")
            assert f"\n{left_out}," not in (photos.parent / "labels.csv").read_text("utf-8")
        assert page.evaluate("document.documentElement.scrollWidth") == width
        done = call("state")["labelled"]
        page.locator("#view").focus()
        page.keyboard.press("]")
        page.locator(".single .primary").wait_for()
        shown = page.locator(".single img").get_attribute("alt")
        for key, labelled in (("Enter", done + 1), ("u", done)):
            page.keyboard.press(key)
            page.get_by_text(f"{labelled} of 90 photos").wait_for()
        page.locator(f".single img[alt='{shown}']").wait_for()
        page.keyboard.press("]")
        page.locator("#view .grid").wait_for()
        page.keyboard.press("c")
        page.get_by_text(f"{done} of 90 photos").wait_for(state="detached")
        found = call("images?count=90")["images"]
        assert all(image["label"] in (None, truth(image["path"])) for image in found)
        wrong = next(image["path"] for image in found if image["label"] == NAMES[0])
        call.label((wrong, NAMES[1]))
        page.click("text=Wrong labels")
        page.locator(".item", has_text=wrong).first.wait_for()
        page.locator(".item").first.focus()
        page.keyboard.press("r")
        page.locator(".item[data-action=relabel]").wait_for()
        assert wrong in [i["path"] for i in call("images?label=%3Dtop&count=90")["images"]]
        assert NAMES[1] in page.inner_text("#classes") and not errors
        page.close()
