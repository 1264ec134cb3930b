import dataclasses
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from benchmarking.documents import H100, accuracy_row, found
from helpers import TINY_CNN, stripes, written
from typer.testing import CliRunner

import onchip
from onchip.api import bench as api
from onchip.benchmarking import measure, trials, worker
from onchip.benchmarking.trials import SUITE, TimeToAccuracy, Trial, TrialRequest
from onchip.cli import app
from onchip.hardware.facts import Facts, Gpu
from onchip.hardware.select import select
from onchip.reporting import benchmark
from onchip.training.context import Clock
from onchip.training.setup import PhaseSetup

WITH_GPU = Facts(
    gpus=(Gpu(H100, capability=9.0),),
    nvidia_nodes=("/dev/nvidia0", "/dev/nvidiactl"),
    driver="580.1",
    packages=dict.fromkeys(("jax", "jaxlib", "jax-cuda13-plugin"), "0.10.2"),
)


@pytest.fixture
def tiny(tmp_path):
    return str(written(tmp_path / "tiny.toml", TINY_CNN))


@pytest.mark.slow
def test_steps_are_timed_in_a_child_and_the_parent_never_imports_jax(tiny):
    program = (
        "import onchip, sys;"
        f"onchip.bench(recipe={tiny!r}, device='cpu', devices=2, price=3.6, budget=200);"
        "onchip.compare('bench-1.json', html='page.html');"
        "assert 'jax' not in sys.modules"
    )
    quick = "import onchip.api.bench as b; b.TIMED_S = (0.3, 0.3);"
    subprocess.run([sys.executable, "-c", quick + program], check=True)
    result = json.loads(Path("bench-1.json").read_bytes()) | {"path": "bench-1.json"}
    (row,) = result["results"]
    ms = row["ms_per_step"]
    assert 0 < ms["low"] <= ms["median"] <= ms["high"]
    assert row["images_per_s"] == pytest.approx(16_000 / ms["median"])
    assert row["usd_per_million_images"] == pytest.approx(1000 / row["images_per_s"])
    assert row["compile_s"] > 0 and row["peak_memory_bytes"] > 10**7
    assert (row["receipt"]["verdict"], row["receipt"]["device_ids"]) == ("confirmed", [0, 1])
    assert benchmark.table(result)[1][0][1] == "CPU x 2"
    assert "simulated" in dict(benchmark.remarks(result))["Note"]
    assert onchip.compare(result)["groups"][0]["rows"][0]["device_count"] == 2


@pytest.mark.long
def test_time_to_accuracy_agrees_with_a_run_of_the_same_seed(tiny):
    data = (stripes(96), stripes(30, seed=1))
    common = {"recipe": tiny, "device": "cpu", "price": 36}
    result = onchip.bench(data, target_accuracy=0.9, seeds=1, budget=200, **common)
    (row,) = result["results"]
    cold, warm = (row["to_target"][key]["median"] for key in ("cold_s", "warm_s"))
    assert 0 < warm < cold - row["compile_s"]
    assert row["to_target"]["cold_usd"] == pytest.approx(cold / 100)
    assert benchmark.table(result)[1][0][4:6] == ["90.00% test", "1 of 1"]

    run = onchip.train(data, **common)
    assert run["cost"]["usd"] == pytest.approx(run["timing"]["total_s"] / 100)
    lines = map(json.loads, Path(run["path"], "metrics.jsonl").read_bytes().splitlines())
    first = next(line for line in lines if line["split"] == "test" and line["accuracy"] >= 0.9)
    assert row["seeds"][0]["step"] == first["step"]
    (group,) = onchip.compare(result, run)["groups"]
    assert (group["target_accuracy"], group["differences"]) == (0.9, [])


@pytest.mark.slow
def test_a_short_budget_names_all_that_was_not_measured():
    done = CliRunner().invoke(app, ["bench", "--device", "cpu", "--budget", "1.5", "--json"])
    rows = json.loads(done.stdout)["results"]
    assert done.exit_code == 1 and "Raise --budget" in done.stderr
    assert [row["recipe"] for row in rows] == list(SUITE)
    assert all("budget ran out" in row["reason"] and "images_per_s" not in row for row in rows)


@pytest.mark.slow
def test_an_error_of_the_child_keeps_its_kind_and_leaves_no_file():
    with pytest.raises(onchip.InputError, match="CPU has no fast bfloat16"):
        onchip.bench(device="cpu", precision="bfloat16")
    assert not list(Path().iterdir())


def test_a_child_that_dies_is_reported(monkeypatch):
    monkeypatch.setattr(trials, "PROGRAM", "raise SystemExit('It failed.')")
    with pytest.raises(onchip.OnchipError) as failure:
        onchip.bench(recipe="mnist-mlp", device="cpu")
    reason = failure.value.result["results"][0]["reason"]
    assert reason == "Its process exited with status 1 while it was starting up. It failed."


def test_a_wrong_instance_stops_train_and_bench_before_any_work():
    with pytest.raises(onchip.InputError, match="4 x TPU v2"):
        onchip.bench(instance="v2-8", device="cpu")
    with pytest.raises(onchip.InputError, match="4 x TPU v2"):
        onchip.train("no such data", instance="v2-8", device="cpu", out="run")
    assert not list(Path().iterdir())


@pytest.fixture
def stand_in(monkeypatch):
    """A machine with a GPU, whose trials do what `act` says."""

    def install(act):
        monkeypatch.setattr(api, "probe", lambda: WITH_GPU)
        monkeypatch.setattr(trials, "run", lambda request: act(request.trial))

    return install


def test_a_sweep_goes_on_past_a_failure(stand_in):
    def act(trial):
        if trial.devices == 2:
            raise onchip.HardwareError("Only one.")
        return found(H100 if trial.platform == "gpu" else "cpu")

    stand_in(act)
    rows = onchip.bench(recipe="mnist-mlp", devices=[2, 1])["results"]
    assert [(row["platform"], row["reason"]) for row in rows] == [
        ("gpu", None),
        ("gpu", "Only one."),
        ("cpu", None),
    ]


def test_ctrl_c_keeps_what_was_measured(stand_in):
    def act(trial):
        if trial.platform == "cpu":
            raise KeyboardInterrupt
        return found(H100)

    stand_in(act)
    with pytest.raises(onchip.OnchipError, match="Ctrl-C"):
        onchip.bench(out="kept.json")
    rows = json.loads(Path("kept.json").read_bytes())["results"]
    assert [row["measured"] for row in rows] == [True] + [False] * 11


def test_a_contradicted_receipt_is_a_hardware_error(stand_in):
    stand_in(lambda trial: found(verdict="contradicted"))
    with pytest.raises(onchip.HardwareError, match="contradicted"):
        onchip.bench(recipe="mnist-mlp")


def test_an_unusable_accelerator_is_not_passed_over():
    with pytest.raises(onchip.HardwareError, match="--device cpu"):
        trials.platforms(dataclasses.replace(WITH_GPU, env={"JAX_PLATFORMS": "cpu"}), "auto")
    assert trials.platforms(WITH_GPU, "auto") == ["gpu", "cpu"]
    assert trials.platforms(WITH_GPU, "gpu") == ["gpu"]


def test_heavy_work_comes_last_and_the_baseline_keeps_float32():
    common = Trial(recipe=None, platform="cpu", precision="float16")
    planned = trials.plan(common, list(SUITE), ["gpu", "cpu"], [], [])
    assert [trial.platform for trial in planned] == ["gpu", "cpu"] * 4 + ["gpu"] * 2 + ["cpu"] * 2
    assert {(t.platform, t.precision) for t in planned} == {("gpu", "float16"), ("cpu", "auto")}
    assert all(trial.batch_size == SUITE[trial.recipe].batch_size for trial in planned)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "parameters", "stored"),
    [("mnist-mlp", 407_050, (28, 28, 1)), ("imagenet-resnet50", 25_557_032, (320, 320, 3))],
)
def test_the_suite_times_the_real_models(recipe, parameters, stored):
    setup, (params, _) = measure.synthetic_setup(
        Trial(recipe=recipe, platform="cpu"), select("cpu")
    )
    assert sum(values.size for values in params.values()) == parameters
    assert setup.stores["train"].shape == stored


@pytest.mark.slow
def test_recipes_outside_the_suite():
    setup, _ = measure.synthetic_setup(Trial(recipe="cifar10-fast", platform="cpu"), select("cpu"))
    assert setup.card.preprocess.shape == (32, 32, 3)
    with pytest.raises(onchip.InputError, match="no model of its own"):
        measure.synthetic_setup(Trial(recipe="keras", platform="cpu"), select("cpu"))


@pytest.mark.slow
def test_long_dispatches_as_on_an_accelerator(tiny, monkeypatch):
    monkeypatch.setattr(PhaseSetup, "dispatch_lengths", lambda phase_setup: [8, 1])
    monkeypatch.setattr(measure, "DATA_BYTES", 1 << 14)
    trial = Trial(recipe=tiny, platform="cpu", image_size=8)
    setup, weights = measure.synthetic_setup(trial, select("cpu"))
    clock, limits = Clock(time.perf_counter()), {"seconds": 0.2, "deadline": time.time() + 200}
    timed = measure.time_steps(setup, weights, clock, print, **limits)
    assert timed["steps"] % 8 == 0
    mean_ms = 1000 * clock.stepping() / timed["steps"]
    assert min(timed["samples_ms"]) / 20 < mean_ms < max(timed["samples_ms"]) * 20


@pytest.mark.slow
def test_data_without_an_accuracy_is_refused(tiny):
    images = stripes(60)[0]
    target = TimeToAccuracy(data=(images, images.mean((1, 2))), accuracy=0.9, epochs=None)
    trial = Trial(recipe=tiny, platform="cpu", to_accuracy=target)
    request = TrialRequest(trial=trial, seed=0, seconds=1, started=time.time(), deadline=0)
    with pytest.raises(onchip.InputError, match="no accuracy to reach"):
        worker.run_trial(request, print)


def test_slow_steps_stop_early_only_near_the_deadline():
    marks = [(5.0 * step, step) for step in range(1, 6)]
    assert [measure._enough(marks[:n], 3, left=60) for n in (3, 4, 5)] == [False, False, True]
    assert [measure._enough(marks[:n], 3, left=9) for n in (3, 4)] == [False, True]


@pytest.mark.parametrize(
    ("times", "cold"),
    [
        ((30, 10, 20), {"median": 20, "low": 10, "high": 30}),
        ((30, None, 10), {"median": 30, "low": 10, "high": None}),
        ((None, None, 10), None),
        ((None, 10), None),
    ],
)
def test_a_miss_counts_as_infinitely_slow(times, cold):
    to_target = accuracy_row(times, price=3600)["to_target"]
    assert (to_target["cold_s"], to_target["cold_usd"]) == (cold, cold and cold["median"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("sample", "needs both"),
        ("--target-accuracy 0.9", "needs both"),
        ("sample --target-accuracy 95", "such as 0.95"),
        ("--budget nan", "--budget"),
        ("--batch-size 8,x", "whole numbers"),
        ("--batch-size 0", "from 1 to"),
        ("--recipe mnist-mpl", "mnist-mlp"),
        ("--device npu", "Unknown device"),
        ("--out taken.json", "already exists"),
        ("--out taken.json/inner.json", "cannot be written"),
    ],
)
def test_bad_usage(arguments, cause):
    Path("taken.json").write_text("{}")
    done = CliRunner().invoke(app, ["bench", "--device", "cpu", *arguments.split()])
    assert done.exit_code == 2 and cause in done.stderr
    assert [path.name for path in Path().iterdir()] == ["taken.json"]
