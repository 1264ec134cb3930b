import os
import signal
import time
from pathlib import Path

import pytest
from helpers import TINY_CNN, stripes, written
from PIL import Image
from typer.testing import CliRunner

import onchip
from onchip.cli import app
from onchip.cloud import setup
from onchip.cloud.workers import Workers
from onchip.runs import formats
from onchip.runs.folder import RunFolder

WAIT = {"save": 10, "then": "wait"}
FINISH = {"save": 50, "then": "finish"}


def run(**options):
    return onchip.tpu("run", "sample", **{"type": "v5e-8", **options})


def sleep_for(monkeypatch, hours):
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + hours * 3600)


def steps_at_home():
    return [int(path.stem[5:]) for path in RunFolder(Path("runs/1")).checkpoints()]


def test_a_real_run_is_preempted_resumes_and_comes_home(cloud, capsys):
    cloud.set(acts=[{"then": "train and hang"}, {"then": "train"}], script=[[1, "preempt"]])
    options = {"recipe": "mnist-mlp", "max_steps": 60, "device": "cpu", "checkpoint_every": 0}
    result = run(spot=True, **options)

    assert (result["status"], result["steps"]) == ("finished", 60)
    assert cloud.changes() == ["create", "delete", "create", "delete"]
    assert cloud.states() == {}
    assert (result["tpu"]["restarts"], result["tpu"]["left"]) == (1, "deleted")
    assert 0 < result["receipt"]["stretches"][-1]["first_step"] < 60
    said = capsys.readouterr().err
    assert said.startswith("Price: $1.96 an hour")
    assert "was preempted" in said and "  Resuming " in said

    here = onchip.train("sample", **options, out="here")
    ours, theirs = (
        formats.read_tensors(Path(r["path"]) / "model.safetensors")[1] for r in (here, result)
    )
    assert {k: v.tobytes() for k, v in ours.items()} == {k: v.tobytes() for k, v in theirs.items()}


def test_commands_that_gcloud_repeats_train_once(cloud):
    cloud.set(faults={"repeat": 99})
    done = CliRunner().invoke(app, "tpu run --lr 0.1 sample --type v6e-1 --no-fine-tune")
    assert done.exit_code == 0, done.output
    assert "Result" in done.stdout and "it is now deleted" in done.stdout
    (training,) = cloud.trainings()
    assert training["words"][1:] == [
        *("--resume", "--json", "--price=2.7", "--device=tpu", "--no-fine-tune", "--lr=0.1"),
        *("--", "sample"),
    ]
    assert training["seconds"] == pytest.approx(24 * 3600 - 300, abs=120)

    calls = len(cloud["calls"])
    assert run(out="runs/1")["status"] == "finished"
    assert len(cloud["calls"]) == calls


@pytest.mark.parametrize(
    ("state", "changes", "left"),
    [("STOPPED", ["start", "stop"], "stopped"), ("READY", [], "running")],
)
def test_the_users_own_tpu_is_left_as_it_was_found(cloud, state, changes, left):
    cloud.add("mine", state=state, zone="europe-west4-a")
    assert run(type=None)["tpu"]["left"] == left
    assert (cloud.changes(), cloud.states()) == (changes, {"mine": state})
    assert not list(cloud.root.glob("disks/1/0/.onchip/*"))


def test_awkward_names_arrive_as_they_are_and_never_meet_a_shell(cloud, tmp_path):
    name = '-it\'s a $(touch hit); `touch hit` & 100% "café": *'
    for number, (image, label) in enumerate(zip(*stripes(6), strict=True)):
        (folder := Path(name, f"class {label}")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}\n.png")
    (Path(name) / "class 0" / "link.png").symlink_to("0\n.png")
    recipe = written(tmp_path / "my recipe.toml", TINY_CNN)
    cloud.set(acts=[WAIT], faults={"bad inputs.tar": 1})
    onchip.tpu("run", name, type="v5e-1", recipe=recipe, group_by=name, detach=True)
    cloud.wait_until(cloud.trainings)

    (training,) = cloud.trainings()
    assert training["words"][-4:] == [
        f"--group-by={name}",
        "--recipe=../my recipe.toml",
        "--",
        name,
    ]
    there = Path(training["folder"])
    assert (there / "../my recipe.toml").read_text() == TINY_CNN
    sent = {p.relative_to(there): p.read_bytes() for p in there.rglob("*.png")}
    assert sent == {p: p.read_bytes() for p in Path(name).rglob("*.png")} and len(sent) == 7
    assert not any("touch" in words for _, words in cloud["calls"])
    assert not list(tmp_path.rglob("hit"))


def test_repeating_the_command_re_attaches(cloud, capsys):
    cloud.set(acts=[WAIT])
    first = run(detach=True)
    assert (first["status"], first["tpu"]["left"]) == ("running", "running")
    (row,) = onchip.tpu("list")["tpus"]
    assert row["created_by_onchip"] and row["billing"]
    with pytest.raises(onchip.InputError, match="still holds"):
        run(out="runs/1", lr=0.5)
    with pytest.raises(onchip.InputError, match="created for another run"):
        run(type=None, lr=0.5)

    cloud.set(script=[[10, "unreachable"]])
    with pytest.raises(onchip.OnchipError, match=r"Lost touch.*still bills"):
        run()
    assert steps_at_home() == [10] and list(cloud.states().values()) == ["READY"]

    cloud.set(faults={})
    cloud.finish()
    last = run()
    assert (last["status"], last["path"]) == ("finished", first["path"])
    assert len(cloud.trainings()) == 1 and cloud.changes() == ["create", "delete"]
    assert "Re-attached" in capsys.readouterr().err


def test_the_vm_keeps_the_cost_limit_and_stops_itself_when_nobody_comes(cloud, monkeypatch):
    monkeypatch.setattr(setup, "ABANDONED_S", 0.1)
    cloud.set(acts=[WAIT, FINISH])
    run(price=36, max_cost=10, detach=True)
    cloud.wait_until(lambda: list(cloud.root.glob("disks/1/0/.onchip/*/run/checkpoints/step*")))
    assert 600 < cloud.trainings()[0]["seconds"] <= 701  # $10 buy 1,000 s, and 300 s are kept.

    run(price=36, max_cost=1, detach=True)
    cloud.wait_until(lambda: list(cloud.states().values()) == ["STOPPED"])

    monkeypatch.setattr(setup, "ABANDONED_S", 600)
    sleep_for(monkeypatch, hours=8)  # A stopped TPU's hours are not counted.
    with pytest.raises(onchip.Interrupted, match=r"used up --max-cost 1.*step 10") as stopped:
        run(price=36, max_cost=1)
    assert cloud.changes() == ["create", "stop", "start", "delete"]

    result = run(price=36, max_cost=10)
    assert result["status"] == "finished"
    assert result["tpu"]["usd"] > stopped.value.result["tpu"]["usd"] > 0
    assert cloud.trainings()[1]["checkpoints"] == ["step-0000000010.safetensors"]


def test_time_asleep_counts_so_no_tpu_is_created_past_the_limit(cloud, monkeypatch):
    cloud.set(acts=[WAIT])
    run(spot=True, max_cost=5, detach=True)
    cloud.preempt()
    sleep_for(monkeypatch, hours=8)
    with pytest.raises(onchip.Interrupted, match="used up --max-cost 5"):
        run(spot=True, max_cost=5)
    assert cloud.changes() == ["create", "delete"]


def test_with_a_bucket_a_sleeping_laptop_loses_no_steps_and_no_money(cloud, monkeypatch):
    options = {"spot": True, "bucket": "gs://lab/"}
    monkeypatch.setattr(setup, "ABANDONED_S", 0.1)
    cloud.set(acts=[WAIT, FINISH])
    run(**options, detach=True)
    cloud.wait_until(lambda: b"step-0000000010" in cloud.backed_up())
    cloud.preempt()
    run(**options, detach=True)
    cloud.wait_until(lambda: cloud.states() == {})
    assert cloud.trainings()[1]["checkpoints"] == ["step-0000000010.safetensors"]

    sleep_for(monkeypatch, hours=8)
    cloud.set(faults={"bad bucket": 1})
    with pytest.raises(onchip.HardwareError, match="404"):
        run(**options)
    result = run(**options)
    assert result["status"] == "finished" and result["tpu"]["seconds"] < 600
    assert cloud.changes() == ["create", "delete", "create", "delete"]
    assert not cloud.backed_up()


def test_a_vm_does_not_delete_itself_while_the_bucket_lacks_the_run(cloud, monkeypatch):
    monkeypatch.setattr(setup, "ABANDONED_S", 0.1)
    with pytest.raises(onchip.HardwareError, match="cannot write to gs://typo/"):
        run(bucket="gs://typo")
    cloud.set(acts=[{"then": "wait"}])
    run(bucket="gs://lab", detach=True)
    cloud.set(faults={"bad bucket": 9})
    cloud.finish()
    cloud.wait_until(lambda: cloud["faults"]["bad bucket"] == 7)
    assert run(bucket="gs://lab")["status"] == "finished"


def test_gives_up_after_three_restarts_without_progress(cloud):
    acts = [WAIT, {"then": "wait"}, {"save": 20, "then": "wait"}, {"then": "wait"}]
    cloud.set(acts=acts, script=[[step, "preempt"] for step in (10, 10, 20, 20)], capacity=4)
    with pytest.raises(onchip.OnchipError, match=r"after 3 restarts.*step 20") as failure:
        run(spot=True)
    assert failure.value.result["tpu"]["restarts"] == 5
    assert cloud.changes().count("create") == 6 and cloud.states() == {}


def test_a_pod_trains_on_every_worker_and_restarts_them_all(cloud):
    cloud.set(acts=[{"save": 10, "then": 1}, FINISH])
    assert run(type="v4-16")["status"] == "finished"
    found = {(t["attempt"], t["worker"]): t["checkpoints"] for t in cloud.trainings()}
    assert found[2, 0] == ["step-0000000010.safetensors"]
    assert not found[1, 1]
    assert sum(words.endswith(" install") for _, words in cloud["calls"]) == 4
    launches = [words.split() for _, words in cloud["calls"] if " launch " in words]
    assert {" ".join(words[3:5]) for words in launches} == {"0 1", "1 1", "0 2", "1 2"}
    assert cloud.changes() == ["create", "delete"]


def test_a_reboot_resumes_on_the_same_disk_and_two_checkpoints_are_kept(cloud):
    acts = [WAIT, {"save": 20, "then": 75}, FINISH]
    cloud.set(acts=acts, script=[[10, "reboot"]], faults={"bad download": 1})
    assert run()["tpu"]["restarts"] == 2
    assert steps_at_home() == [20, 50] and cloud.changes() == ["create", "delete"]


@pytest.mark.parametrize(("spot", "state"), [(False, "STOPPED"), (True, "READY")])
def test_nothing_is_deleted_until_the_copy_is_checked(cloud, spot, state):
    cloud.set(acts=[{"then": "finish"}], faults={"bad download": 99})
    with pytest.raises(onchip.OnchipError, match="nothing was deleted"):
        run(spot=spot)
    assert list(cloud.states().values()) == [state]
    assert not Path("runs/1/run.json").exists()

    cloud.set(faults={})
    assert run(spot=spot)["status"] == "finished"
    assert len(cloud.trainings()) == 1 and cloud.states() == {}


def test_a_model_that_is_damaged_on_the_vm_does_not_pass_for_a_copy(cloud):
    cloud.set(acts=[{"then": "finish damaged"}])
    with pytest.raises(onchip.OnchipError, match=r"no sound model.safetensors"):
        run()
    assert cloud.changes() == ["create", "stop"]


@pytest.mark.parametrize("status", [1, 3])
def test_a_failed_training_keeps_its_status_and_is_not_restarted(cloud, status):
    cloud.set(acts=[{"then": status}])
    with pytest.raises(onchip.OnchipError, match="It went wrong") as failure:
        run()
    assert (failure.value.exit_status, failure.value.fix) == (status, "Put it right.")
    assert len(cloud.trainings()) == 1 and cloud.states() == {}


@pytest.mark.parametrize(
    ("world", "message"),
    [
        ({"faults": {"no index": 1}}, "could not be set up.\nerror: Failed to fetch"),
        ({"faults": {"unreachable": 99}}, "port 22"),
        ({"capacity": 0}, "another --zone"),
    ],
)
def test_a_failed_start_leaves_nothing_that_bills(cloud, world, message):
    cloud.set(**world)
    with pytest.raises(onchip.HardwareError, match=message):
        run()
    assert cloud.states() == {}


def test_a_signal_saves_the_run_and_lets_the_tpu_go(cloud, monkeypatch):
    ask, signals = Workers.ask, [signal.SIGTERM]

    def ask_or_signal(self, worker, *words, **options):
        if words[0] == "poll" and words[-1] == 10 and signals:
            signal.raise_signal(signals.pop())
        return ask(self, worker, *words, **options)

    monkeypatch.setattr(Workers, "ask", ask_or_signal)
    cloud.set(acts=[WAIT])
    with pytest.raises(onchip.Interrupted, match="step 10"):
        run()
    assert cloud.changes() == ["create", "delete"]


def test_a_tpu_that_its_owner_stops_is_not_started_again(cloud):
    cloud.set(acts=[WAIT], script=[[10, "stop"]])
    with pytest.raises(onchip.HardwareError, match="from outside"):
        run()
    assert cloud.changes() == ["create"] and list(cloud.states().values()) == ["STOPPED"]


def test_a_preempted_tpu_without_the_label_is_not_deleted(cloud):
    cloud.add("theirs", spot=True)
    cloud.set(acts=[WAIT], script=[[10, "preempt"]])
    with pytest.raises(onchip.HardwareError, match="gcloud compute tpus tpu-vm delete theirs"):
        run(name="theirs")
    assert cloud.changes() == [] and steps_at_home() == [10]


def test_a_dry_run_changes_nothing(cloud):
    result = run(spot=True, dry_run=True, max_cost=3)
    create, delete = result["commands"]
    assert "--accelerator-type=v5litepod-8" in create and "--labels=onchip-job=" in create
    assert create.endswith("--spot") and " delete " in delete
    assert result["tpu"]["usd_per_hour"] == 1.96
    assert cloud["calls"] == [] and not os.listdir()  # noqa: PTH208


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": "missing"}, "does not exist"),
        ({"data": stripes(3)}, "Python object"),
        ({"recipe": "mnist-mpl"}, "mnist-mlp"),
        ({"model": "resnet5"}, "resnet50"),
        ({"classes": "missing.txt"}, "does not exist"),
        ({"epoch": 3}, "epochs"),
        ({"type": "v5e-3"}, "not a TPU type"),
        ({"type": None}, "add --type"),
        ({"bucket": "s3://lab"}, "--bucket"),
        ({"out": "gs://lab/run"}, "--bucket"),
        ({"name": "a&b"}, "--name"),
        ({"zone": "%PATH%"}, "--zone"),
        ({"max_cost": 0.1}, "buys 37.5 s"),
        ({"max_cost": float("nan")}, "more than 0"),
        ({"max_cost": 50, "type": "v3-32"}, "--price"),
    ],
)
def test_mistakes_are_refused_before_anything_is_rented(cloud, options, message):
    with pytest.raises(onchip.InputError, match=message):
        onchip.tpu("run", **{"data": "sample", "type": "v5e-8", **options})
    assert cloud.changes() == [] and not os.listdir()  # noqa: PTH208


@pytest.mark.parametrize("text", ["", '{"format": 99}', '{"format": 1, "job": 7}'])
def test_a_damaged_ledger_is_named(cloud, text):
    Path("run").mkdir()
    written(Path("run/tpu.json"), text)
    with pytest.raises(onchip.InputError, match=r"tpu\.json"):
        run(out="run")
    assert cloud["calls"] == []
