"""Progress, prediction grids and CSV files."""

import contextlib
import csv
import io
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import stripes
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import onchip
from onchip.core import progress
from onchip.core.text import to_csv
from onchip.reporting import grid
from onchip.runtime import notes
from onchip.training import callbacks
from onchip.training.callbacks import EvalMetrics, PhaseInfo, ProgressCallback, TrainMetrics


def play(steps, evaluate_every):
    shown = ProgressCallback()
    phase = {"first_step": 0, "last_step": steps, "epochs": 1, "batch_size": 10}
    shown.on_phase_start(PhaseInfo(step=0, inputs="pixels", **phase))
    for step in range(1, steps + 1):
        now = {"step": step, "epoch": step / steps}
        shown.on_log(
            TrainMetrics(**now, loss=0.5, metrics={"accuracy": 0.25}, lr=0.1, images_per_s=100)
        )
        if step % evaluate_every == 0:
            shown.on_evaluation(
                EvalMetrics(**now, split="val", loss=1, metrics={"accuracy": 0.5}, variables=None)
            )
    shown.on_end({})


def test_a_log_gets_twenty_plain_lines(capsys):
    play(1000, 10)
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 20)
    assert err.splitlines()[-1] == (
        "step 1,000/1,000  loss 0.5000  accuracy 25.00%  | val loss 1.0000  accuracy 50.00%"
    )


def test_slow_steps_are_logged_between_evaluations(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LINE_EVERY_S", 0)
    monkeypatch.setattr(callbacks, "LINE_EVERY_S", 0)
    play(30, 100)
    line = "step 10/30  loss 0.5000  accuracy 25.00%  100 images/s  2.0 s left"
    assert line in capsys.readouterr().err.splitlines()


@pytest.mark.parametrize("term", ["xterm", "dumb"])
def test_a_terminal_gets_a_bar_and_its_cursor_back(monkeypatch, term):
    def drain():
        shown = b""
        with contextlib.suppress(OSError):
            while block := os.read(screen, 4096):
                shown += block
        return shown.decode()

    screen, terminal = pytest.importorskip("pty").openpty()
    monkeypatch.setenv("TERM", term)
    monkeypatch.setenv("COLUMNS", "100")
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(drain)
        with open(terminal, "w", encoding="utf-8") as stream, monkeypatch.context() as patch:  # noqa: PTH123
            patch.setattr(sys, "stderr", stream)
            with progress.waiting("compiling"):
                notes.warn("[bold]a.png[/] is odd")
            play(10, 5)
    os.close(screen)
    shown = reading.result()
    assert "Warning: [bold]a.png[/] is odd\r\n" in shown
    assert shown.count("| val loss 1.0000") == 2
    if term == "dumb":
        assert "\x1b" not in shown
    else:
        assert re.search("step 10/10 .*━.* 100 images/s", shown)
        assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")


@pytest.mark.slow
def test_predict_writes_a_grid_and_a_table(odd_run, tmp_path):
    plot, table = tmp_path / "a.png", tmp_path / "a.csv"
    onchip.predict(odd_run["path"], stripes(3)[0], plot=plot, csv=table, device="cpu")
    labels = [row["label"] for row in csv.DictReader(table.read_text("utf-8-sig").splitlines())]
    assert labels == ["<script>alert(1)</script>", '\'=1+1 "猫"', "قطة"]
    with Image.open(plot) as sheet:
        assert sheet.size == (2 * grid.CELL_WIDTH, 2 * grid.CELL_HEIGHT)


@given(st.text('=+-@ \t\r\n,"1.a猫'))
def test_a_cell_comes_back_as_text(text):
    content = to_csv(["name", "number"], [[text, -1.5]]).decode("utf-8-sig")
    _, (cell, number) = csv.reader(io.StringIO(content, newline=""))
    assert number == "-1.5"
    assert cell in (text, f"'{text}")
    assert not cell.lstrip().startswith(tuple("=+-@")) or re.fullmatch(r"[+-][\d.]+", cell)
