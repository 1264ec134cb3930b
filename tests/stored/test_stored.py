"""What an earlier release stored must open whole in this one.

Each `format-N` folder was written by the release that introduced that format. Never rewrite one:
add a folder for a new format, and a migration for the old.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import onchip
from onchip.runs import formats
from onchip.runs.folder import RunFolder

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


@pytest.fixture(params=range(1, formats.FORMAT + 1), autouse=True)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / f"format-{request.param}", tmp_path / "copy"))


@pytest.mark.parametrize("name", ["finished", "finished/model.safetensors"])
def test_a_run_gives_the_answers_that_it_gave_then(name):
    then = RunFolder(Path("finished")).record()["result"]
    now = onchip.eval(name, "stripes.npz", device="cpu")
    assert (now["accuracy"], now["count"]) == (then["accuracy"], then["count"]) == (1, 12)
    assert now["loss"] == pytest.approx(then["loss"], rel=1e-3)


def test_a_checkpoint_resumes_to_the_weights_of_then():
    flags = {"recipe": "recipe.toml", "device": "cpu", "price": 0.5}
    record = onchip.train("stripes.npz", out="interrupted", resume=True, **flags)
    assert [one["first_step"] for one in record["receipt"]["stretches"]] == [0, 12]
    then, now = (RunFolder(Path(name)).model().params for name in ("finished", "interrupted"))
    for name in then:
        np.testing.assert_allclose(now[name], then[name], atol=1e-4)


def test_reports_are_drawn_from_what_was_stored():
    for name in ("finished", "interrupted"):
        onchip.report(name)
    assert "100.00%" in Path("finished/report.html").read_text("utf-8")
    assert "interrupted" in Path("interrupted/report.html").read_text("utf-8")


def test_a_benchmark_result_compares_with_a_run():
    rows = onchip.compare("bench.json", "finished")["groups"][0]["rows"]
    assert len(rows) == 2 and all(row["usd_per_million_images"] > 0 for row in rows)
    assert 8955 in [round(row["images_per_s"]["median"]) for row in rows]
