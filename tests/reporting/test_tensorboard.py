import gzip
import itertools
import json
import ntpath
import os
import signal
import socket
import subprocess
import sys
import types
import urllib.request
from pathlib import Path, PureWindowsPath

import numpy as np
import psutil
import pytest
from helpers import COMMAND, TINY_CNN, stripes, written
from hypothesis import given
from hypothesis import strategies as st

import onchip
from onchip.api.board import logdir_spec, names
from onchip.reporting import event_file
from onchip.reporting.tensorboard import TensorBoardLogger
from onchip.runs.folder import RunFolder

pytestmark = pytest.mark.slow

loading = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")
tensor_util = pytest.importorskip("tensorboard.util.tensor_util")


def logged(folder):
    """{tag: [(step, value)]}, as TensorBoard reads it."""
    events = loading.EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
    return {
        tag: [(e.step, tensor_util.make_ndarray(e.tensor_proto)) for e in events.Tensors(tag)]
        for tag in events.Tags()["tensors"]
    }


def get(server, path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(server["url"] + path) as response:
        body = response.read()
    return json.loads(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)


def assert_events_match_metrics(run):
    rows = list(RunFolder(run).metrics())
    for split in ("train", "test"):
        events = logged(run / "tensorboard" / split)
        keys = {"loss": "loss", "accuracy": "accuracy", "images_per_s": "images_per_s"}
        for tag, key in (keys | ({"learning_rate": "rate"} if split == "train" else {})).items():
            expected = [(r["step"], np.float32(r[key])) for r in rows if r["split"] == split]
            assert events[tag] == expected
        for points in events.values():
            assert len({step for step, _ in points}) == len(points)


def test_events_hold_the_run(odd_run):
    run = Path(odd_run["path"])
    assert_events_match_metrics(run)
    train, test = (logged(run / "tensorboard" / split) for split in ("train", "test"))
    step, buckets = train["weights/conv1.kernel"][-1]
    kernel = RunFolder(run).model().params["conv1.kernel"]
    assert (step, buckets[0, 0], buckets[-1, 1]) == (24, kernel.min(), kernel.max())
    assert buckets[:, 2].tolist() == np.histogram(kernel, 30)[0].tolist()
    assert {"activations/features", "activations/logits", "settings"} <= test.keys()
    assert train["inputs"][0][1][2].startswith(b"\x89PNG")


@pytest.mark.parametrize("checkpoint_at", [0, 12, 15])
def test_events_go_on_after_a_resume(tiny_recipe, tmp_path, monkeypatch, checkpoint_at):
    """The run gets to step 22, and then loses every checkpoint after `checkpoint_at`."""
    on_log, stops = TensorBoardLogger.on_log, [checkpoint_at - 1, 21] if checkpoint_at else [21]

    def interrupting(self, event):
        on_log(self, event)
        if stops and event.step == stops[0]:
            stops.pop(0)
            signal.raise_signal(signal.SIGINT)

    def train():
        data = stripes(96), stripes(30)
        onchip.train(data, recipe=tiny_recipe, out=tmp_path, resume=True, device="cpu")

    monkeypatch.setattr(TensorBoardLogger, "on_log", interrupting)
    while stops:
        with pytest.raises(onchip.Interrupted):
            train()
    RunFolder(tmp_path).checkpoints()[-1].unlink()
    assert getattr(RunFolder(tmp_path).newest_checkpoint(), "step", 0) == checkpoint_at
    train()
    assert_events_match_metrics(tmp_path)
    assert len(logged(tmp_path / "tensorboard" / "train")["loss"]) == 24
    assert len(logged(tmp_path / "tensorboard" / "test")["settings"]) == 1


def test_histograms_are_bounded_and_a_short_run_is_profiled(tmp_path):
    text = TINY_CNN.replace("steps = 24", "steps = 60").replace("every = 12", "every = 1")
    recipe, data = written(tmp_path / "often.toml", text), (stripes(96), stripes(30))
    onchip.train(data, recipe=recipe, out=tmp_path / "a", device="cpu")
    assert 1 <= len(logged(tmp_path / "a/tensorboard/train")["weights/conv1.bias"]) <= 20
    onchip.train(data, recipe=recipe, out=tmp_path / "b", device="cpu", max_steps=1, profile=True)
    assert len(list(tmp_path.glob("*/tensorboard/plugins/profile/*/*.xplane.pb"))) == 1


@given(st.lists(st.floats(width=32), min_size=1, max_size=20), st.sampled_from([1, 20_000]))
def test_a_histogram_counts_any_values(values, repeats):
    from tensorboard.compat.proto.summary_pb2 import Summary

    array = np.repeat(np.float32(values), repeats)
    parsed = Summary.Value.FromString(event_file.histogram("x", array)).histo
    assert sum(parsed.bucket) == pytest.approx(np.isfinite(array).sum(), abs=0.03 * array.size)


@pytest.mark.long
def test_the_real_server_shows_mnist_summaries(tmp_path, visit):
    pytest.importorskip("xprof")
    run = onchip.train(
        "sample", recipe="mnist-summaries", max_steps=20, out=tmp_path, device="cpu", profile=True
    )
    with onchip.board(tmp_path, port=0) as server, visit(server["url"]) as (page, _):
        assert server["runs"] == ["test", "train"]
        last = get(server, "data/plugin/scalars/scalars?run=test&tag=accuracy")[-1]
        assert last[1:] == [20, pytest.approx(run["result"]["accuracy"])]
        metrics = get(server, "data/plugin/hparams/experiment?request={}")["metricInfos"]
        assert "accuracy" in [metric["name"]["tag"] for metric in metrics]
        page.wait_for_selector("scalar-card:has-text('accuracy') line-chart")
        for tab, shown in (
            ("histograms", "tf-histogram-loader:has-text('activations/features') svg"),
            ("images", "tf-image-loader img"),
            ("text", "td:text-is('mnist-summaries')"),
        ):
            page.goto(f"{server['url']}#{tab}")
            page.wait_for_selector(shown)
        (session,) = get(server, "data/plugin/profile/runs")
        (host,) = get(server, f"data/plugin/profile/hosts?run={session}&tag=trace_viewer@")
        query = f"run={session}&tag=trace_viewer@&host={host['hostname']}"
        trace = get(server, f"data/plugin/profile/data?{query}")["traceEvents"]
        assert any(event.get("name", "").startswith("train") for event in trace)
        sockets = psutil.Process(server["pid"]).net_connections()
        assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}
    assert not psutil.pid_exists(server["pid"])


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links and SIGTERM")
def test_the_command_serves_several_runs_and_leaves_nothing_behind(odd_run, run_copy):
    awkward = run_copy.rename(run_copy.with_name("lr=0.1,seed:2"))
    arguments = [*COMMAND, "board", odd_run["path"], awkward.parent, "--port", "0", "--json"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        try:
            lines = itertools.takewhile(lambda line: line != "}\n", process.stdout)
            server = json.loads("".join(lines) + "}")
            tags = get(server, "data/plugin/scalars/tags")
        finally:
            process.terminate()
    runs = [f"{run}/{split}" for run in ("lr=0.1_seed_2", "odd") for split in ("test", "train")]
    assert sorted(tags) == runs
    assert process.returncode == 0
    assert not psutil.pid_exists(server["pid"])


def test_tensorboard_reads_windows_paths_as_meant(monkeypatch):
    from tensorboard.backend.event_processing import data_ingester

    for runs in (["C:/runs/a", "D:/my runs/1"], ["C:/runs/a", "D:/runs/a", "//nas/share/runs/a"]):
        paths = list(map(PureWindowsPath, runs))
        spec = logdir_spec(dict(zip(names(paths), paths, strict=True)))
        windows = types.SimpleNamespace(splitdrive=ntpath.splitdrive, realpath=str, expanduser=str)
        monkeypatch.setattr(data_ingester, "os", types.SimpleNamespace(path=windows))
        parsed = data_ingester._parse_event_files_spec(spec)
        assert parsed == dict(zip(map(str, paths), names(paths), strict=True))
        assert len(set(parsed.values())) == len(runs)


def test_board_refuses_what_it_cannot_show(run_copy, tmp_path, monkeypatch):
    with pytest.raises(onchip.InputError, match="does not exist"):
        onchip.board(tmp_path / "nothing")
    with socket.create_server(("127.0.0.1", 0)) as ours:  # noqa: SIM117
        with pytest.raises(onchip.InputError, match="is taken"):
            onchip.board(run_copy, port=ours.getsockname()[1])
    written(tmp_path / "tensorboard.py", "raise SystemExit('a broken install')")
    monkeypatch.setenv("PYTHONPATH", os.fspath(tmp_path))
    with pytest.raises(onchip.OnchipError, match=r"(?s)ended with status 1.*a broken install"):
        onchip.board(run_copy, port=0)
    (run_copy / "tensorboard").rename(tmp_path / "elsewhere")
    with pytest.raises(onchip.InputError, match="no TensorBoard events"):
        onchip.board(run_copy)
