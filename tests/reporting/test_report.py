import json
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest
from helpers import command, stripes, written
from PIL import Image

import onchip
from onchip.reporting import callback
from onchip.reporting.tensorboard import TensorBoardLogger

pytestmark = pytest.mark.slow

SECTIONS = "result mistakes automation confusion classes predictions problems curves".split()  # noqa: SIM905
SECTIONS += ["hardware", "time", "settings"]


def page_of(run):
    return Path(run["path"], "report.html")


def cells(page, rows):
    return page.eval_on_selector_all(rows, "r => r.map(x => [...x.cells].map(c => c.innerText))")


def test_the_page_shows_the_run_and_asks_for_nothing(odd_run, visit):
    a, b, c = odd_run["classes"]
    with visit(page_of(odd_run).as_uri()) as (page, refused):
        assert page.eval_on_selector_all("section", "all => all.map(s => s.id)") == SECTIONS
        assert "93% accuracy (95% interval 79% to 98%) on 30 test" in page.inner_text("#result")
        assert odd_run["receipt"]["verdict"] in page.inner_text("#hardware")
        assert odd_run["receipt"]["verdict"] not in page.inner_text("#result")
        assert page.locator("#curves polyline").count() == 6
        assert cells(page, ".matrix tbody tr") == [
            [a, "9", "", ""],
            [b, "1", "9", ""],
            [c, "", "1", "10"],
        ]
        assert cells(page, ".classes tbody tr")[2][:6] == [
            c,
            "31",  # The copy of a test image is left out of training.
            "11",
            "100%",
            "95%",
            "91%",
        ]
        assert sorted(page.locator("#mistakes small").all_inner_texts()) == ["test/0", "test/1"]
        assert page.locator("#mistakes img").count() == 4
        assert page.locator("#predictions img").count() == 24
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert "Leaving out 1 of the 96 train images" in page.inner_text("#problems")
        assert page.locator("script").count() == 0
        assert refused == []


@pytest.mark.parametrize("width", [1200, 380])
def test_a_thousand_classes_stay_readable(thousand_classes, visit, width):
    assert page_of(thousand_classes).stat().st_size < 600_000
    with visit(page_of(thousand_classes).as_uri(), width) as (page, _):
        size = page.evaluate("[document.documentElement.scrollWidth, document.body.scrollHeight]")
        assert size[0] == width
        assert size[1] < 16_000
        assert page.locator(".matrix tbody tr").count() == 16
        assert page.locator(".classes tbody tr:visible").count() == 20
        page.click("#classes summary")
        shown = [row[0] for row in cells(page, ".classes tbody tr")]
        assert sorted(shown) == sorted(" ".join(n.split()) for n in thousand_classes["classes"])


def test_a_notebook_shows_the_page_without_its_styles_leaking(odd_run, visit, tmp_path):
    cell = written(tmp_path / "cell.html", f"<meta charset=utf-8>{odd_run._repr_html_()}")
    with visit(cell.as_uri()) as (page, _):
        assert (
            odd_run["classes"][1] in page.frame_locator("iframe").locator("#classes").inner_text()
        )
        assert page.locator("style").count() == 0


def test_the_result_is_still_a_plain_record(odd_run):
    stored = json.loads(Path(odd_run["path"], "run.json").read_bytes())
    assert json.loads(json.dumps(odd_run)) == stored | {"path": odd_run["path"]}
    assert pickle.loads(pickle.dumps(odd_run)) == odd_run
    assert stored["timing"]["reporting_s"] > 0


def test_a_moved_run_is_reported_without_its_data_or_jax(run_copy):
    (run_copy / "report.html").unlink()
    done = command("report", run_copy, "--json", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert json.loads(done.stdout)["report"] == str(run_copy / "report.html")
    assert " jax\n" not in done.stderr
    assert "Heat map for" in (run_copy / "report.html").read_text("utf-8")


def test_damaged_pictures_cost_only_the_pictures(run_copy, capsys):
    written(run_copy / "report.json", '{"format": 1, "conf')
    shown = onchip.report(run_copy, out=run_copy / "new" / "page.html")._repr_html_()
    assert "93% accuracy" in shown
    assert "no readable report.json" in shown
    assert "report.json is damaged" in capsys.readouterr().err


def test_refusals_name_the_cause(run_copy):
    with pytest.raises(onchip.InputError, match=r"(?s)holds no run.*Did you mean .*moved"):
        onchip.report(run_copy.parent)
    with pytest.raises(onchip.InputError, match="not the name of an HTML file"):
        onchip.report(run_copy, out=run_copy / "run.json")
    for text, cause in (('{"format": 99}', "format 99"), ('{"format": 1}', "are damaged")):
        written(run_copy / "report.json", text)
        with pytest.raises(onchip.InputError, match=cause):
            onchip.report(run_copy)


def test_an_interrupted_run_has_a_report(tiny_recipe, tmp_path, monkeypatch):
    def interrupt(self, event):
        if event.step == 5:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(TensorBoardLogger, "on_log", interrupt)
    with pytest.raises(onchip.Interrupted):
        onchip.train((stripes(96), stripes(30)), recipe=tiny_recipe, out=tmp_path, device="cpu")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "the run is interrupted at step" in page
    assert "<polyline" in page
    assert onchip.report(tmp_path)["status"] == "interrupted"


def test_a_failed_run_has_a_report(tiny_recipe, tmp_path):
    data = stripes(96), stripes(30)
    with pytest.raises(onchip.OnchipError, match="diverged"):
        onchip.train(data, recipe=tiny_recipe, out=tmp_path, device="cpu", lr=1e30)
    assert "Training diverged" in (tmp_path / "report.html").read_text("utf-8")


def test_no_failure_of_reporting_loses_the_run(tiny_recipe, tmp_path, monkeypatch, capsys):
    def broken(*arguments):
        raise RuntimeError("out of ink")

    monkeypatch.setattr(TensorBoardLogger, "on_log", broken)
    monkeypatch.setattr(callback.evidence, "gather", broken)
    monkeypatch.setattr(callback, "report_page", broken)
    run = onchip.train((stripes(96), stripes(30)), recipe=tiny_recipe, out=tmp_path, device="cpu")
    assert (run["status"], run["result"]["accuracy"]) == ("finished", 1)
    assert run._repr_html_() is None
    said = capsys.readouterr().err
    assert said.count("out of ink") == 3
    assert said.count("TensorBoard logging failed") == 1


def test_unreadable_files_and_uneven_classes_are_named(tiny_recipe, tmp_path):
    images, _ = stripes(150)
    for name, rows in (("many", np.arange(0, 150, 3)), ("few", [1, 4, 7, 10])):
        (tmp_path / "data" / name).mkdir(parents=True)
        for row in rows:
            Image.fromarray(images[row]).save(tmp_path / "data" / name / f"{row}.png")
    written(tmp_path / "data" / "few" / "a&b.png", "not a picture")
    run = onchip.train(tmp_path / "data", recipe=tiny_recipe, out=tmp_path / "run", device="cpu")
    problems = page_of(run).read_text("utf-8").partition('id="problems"')[2]
    assert "a&amp;b.png" in problems
    assert "The classes are uneven: many has 40 training images and few has 3" in problems
