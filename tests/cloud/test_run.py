import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from helpers import TINY_CNN, stripes, written
from PIL import Image
from typer.testing import CliRunner

import onchip
from onchip.cli import app
from onchip.cloud import gcloud, workers
from onchip.cloud.workers import Workers, build_wheel
from onchip.runs import formats
from onchip.runs.folder import RunFolder

WAIT = {"save": 10, "then": "wait"}
FINISH = {"save": 50, "then": "finish"}
UNFINISHED = Path(__file__).parents[1] / "stored/2c4da03/adam-interrupted"

pytestmark = pytest.mark.slow


def run(**options):
    return onchip.tpu("run", "sample", **{"type": "v5e-8", **options})


def downloaded_steps():
    return [int(path.stem[5:]) for path in RunFolder(Path("runs/1")).checkpoints()]


def test_a_real_run_is_preempted_resumes_and_is_downloaded(cloud, capsys, monkeypatch):
    monkeypatch.setattr(workers, "build_wheel", build_wheel)
    monkeypatch.setattr(gcloud, "subprocess", subprocess)
    cloud.set(plans=[{"then": "train and hang"}, {"then": "train"}], script=[[1, "preempt"]])
    options = {"recipe": "mnist-mlp", "max_steps": 60, "device": "cpu", "checkpoint_every": 0}
    result = run(spot=True, **options)

    assert (result["status"], result["steps"]) == ("finished", 60)
    assert cloud.changes() == ["create", "delete", "create", "delete"]
    assert cloud.states() == {}
    assert (result["tpu"]["restarts"], result["tpu"]["left"]) == (1, "deleted")
    assert 0 < result["receipt"]["stretches"][-1]["first_step"] < 60
    said = capsys.readouterr().err
    assert said.startswith("Price: $9.60 an hour")
    assert "was preempted" in said and "  Resuming " in said

    here = onchip.train("sample", **options, out="here")
    ours, theirs = (
        formats.read_tensors(Path(r["path"]) / "model.safetensors")[1] for r in (here, result)
    )
    assert {k: v.tobytes() for k, v in ours.items()} == {k: v.tobytes() for k, v in theirs.items()}


def test_commands_that_gcloud_repeats_train_once(cloud):
    cloud.set(faults={"repeat": 99})
    done = CliRunner().invoke(app, "tpu run --lr 0.1 sample --type v5e-1 --no-fine-tune")
    assert done.exit_code == 0, done.output
    assert "Result" in done.stdout and "it is now deleted" in done.stdout
    (training,) = cloud.trainings()
    assert training["words"][1:] == [
        *("--resume", "--json", "--price=1.2", "--device=tpu", "--no-fine-tune", "--lr=0.1"),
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
    assert [node["metadata"] for node in cloud["nodes"].values()] == [{}]
    assert cloud.buckets() == ["lab"]


def test_awkward_names_arrive_as_they_are_and_never_meet_a_shell(cloud, tmp_path):
    name = '-it\'s a $(touch hit); `touch hit` & 100% "café": *'
    for number, (image, label) in enumerate(zip(*stripes(6), strict=True)):
        (folder := Path(name, f"class {label}")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}\n.png")
    (Path(name) / "class 0" / "link.png").symlink_to("0\n.png")
    recipe = written(tmp_path / "my recipe.toml", TINY_CNN)
    cloud.set(plans=[WAIT], faults={"bad inputs.tar": 1})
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


def test_the_files_of_a_distillation_and_its_fixes_are_uploaded(cloud, template, tmp_path):
    for folder in ("set", "more"):
        Path(folder).mkdir()
        for number, image in enumerate(stripes(4)[0]):
            Image.fromarray(image).save(f"{folder}/{number}.png")
    rows = [f"{number}.png,{'ab'[number % 2]},{'xy'[number // 2]}" for number in range(4)]
    written(Path("set/table.csv"), "\n".join(["file,kind,place", *rows]))
    shutil.copytree(template, tmp_path / "teacher")
    command = (
        "tpu run set/table.csv --type v5e-1 --task single --label place --fixes fixes.csv "
        f"--unlabelled more --minutes 90 --max-hours 1 --detach --teacher '{tmp_path}/teacher'"
    )

    written(Path("fixes.csv"), "path,action,label\n0.png,relabel,xx")
    refused = CliRunner().invoke(app, command)
    assert refused.exit_code == 2 and "not a class" in refused.stderr and not cloud.changes()

    written(Path("fixes.csv"), "path,action,label\n0.png,relabel,y")
    cloud.set(plans=[WAIT])
    done = CliRunner().invoke(app, command)
    assert done.exit_code == 0 and "before --minutes 90 have passed" in done.stderr, done.output
    cloud.wait_until(cloud.trainings)
    (training,) = cloud.trainings()
    assert training["words"][5:] == [
        *("--fixes=fixes.csv", "--label=place", "--minutes=90.0", "--task=single"),
        *("--teacher=../teacher", "--unlabelled=more", "--", "set/table.csv"),
    ]
    needed = ["fixes.csv", "more/3.png", "set/3.png", "set/table.csv"]
    needed += [f"../teacher/{name}" for name in ("model.safetensors", "splits.safetensors")]
    assert all(Path(training["folder"], n).read_bytes() == Path(n).read_bytes() for n in needed)
    assert not Path(training["folder"], "../teacher/checkpoints").exists()


def test_repeating_the_command_re_attaches(cloud, capsys):
    cloud.set(plans=[WAIT])
    first = run(detach=True)
    assert (first["status"], first["tpu"]["left"]) == ("running", "running")
    (row,) = onchip.tpu("list")["tpus"]
    assert row["created_by_onchip"] and row["billing"]
    with pytest.raises(onchip.InputError, match="still uses"):
        run(out="runs/1", lr=0.5)
    with pytest.raises(onchip.InputError, match="created for another run"):
        run(type=None, lr=0.5)

    cloud.set(script=[[10, "unreachable"]])
    with pytest.raises(onchip.OnchipError, match=r"Cannot reach.*still bills"):
        run()
    assert downloaded_steps() == [10] and list(cloud.states().values()) == ["READY"]

    cloud.set(faults={})
    cloud.finish()
    last = run()
    assert (last["status"], last["path"]) == ("finished", first["path"])
    assert len(cloud.trainings()) == 1 and cloud.changes() == ["create", "delete"]
    assert "Re-attached" in capsys.readouterr().err


def test_gives_up_after_three_restarts_without_progress(cloud):
    plans = [WAIT, {"then": "wait"}, {"save": 20, "then": "wait"}, {"then": "wait"}]
    cloud.set(plans=plans, script=[[step, "preempt"] for step in (10, 10, 20, 20)], capacity=4)
    with pytest.raises(onchip.OnchipError, match=r"after 3 restarts.*step 20") as failure:
        run(spot=True)
    assert failure.value.result["tpu"]["restarts"] == 5
    assert cloud.changes().count("create") == 6 and cloud.states() == {}


def test_a_pod_trains_on_every_worker_and_restarts_them_all(cloud):
    cloud.set(plans=[{"save": 10, "then": 1}, FINISH])
    assert run(type="v4-16")["status"] == "finished"
    found = {(t["attempt"], t["worker"]): t["checkpoints"] for t in cloud.trainings()}
    assert found[2, 0] == ["step-0000000010.safetensors"]
    assert not found[1, 1]
    assert sum(words.endswith(" install tpu") for _, words in cloud["calls"]) == 4
    launches = [words.split() for _, words in cloud["calls"] if " launch " in words]
    assert {words[3] for words in launches} == {"1", "2"} and len(launches) == 4
    assert cloud.changes() == ["create", "delete"]


def test_a_reboot_resumes_on_the_same_disk_and_two_checkpoints_are_kept(cloud):
    plans = [WAIT, {"save": 20, "then": 75}, FINISH]
    cloud.set(plans=plans, script=[[10, "reboot"]], faults={"bad download": 1})
    assert run()["tpu"]["restarts"] == 1
    assert downloaded_steps() == [20, 50] and cloud.changes() == ["create", "delete"]


@pytest.mark.parametrize(("spot", "state"), [(False, "STOPPED"), (True, "READY")])
def test_nothing_is_deleted_until_the_copy_is_checked(cloud, spot, state):
    cloud.set(plans=[{"then": "finish"}], faults={"bad download": 99})
    with pytest.raises(onchip.OnchipError, match="nothing was deleted"):
        run(spot=spot)
    assert list(cloud.states().values()) == [state]
    assert not Path("runs/1/run.json").exists()

    cloud.set(faults={})
    assert run(spot=spot)["status"] == "finished"
    assert len(cloud.trainings()) == 1 and cloud.states() == {}


def test_a_model_that_is_damaged_on_the_vm_is_not_taken_for_a_copy(cloud):
    cloud.set(plans=[{"then": "finish damaged"}])
    with pytest.raises(onchip.OnchipError, match=r"model.safetensors is missing or damaged"):
        run()
    assert cloud.changes() == ["create", "stop"]


@pytest.mark.parametrize("status", [1, 3])
def test_a_failed_training_keeps_its_status_and_is_not_restarted(cloud, status):
    cloud.set(plans=[{"then": status}])
    with pytest.raises(onchip.OnchipError, match="It went wrong") as failure:
        run()
    assert (failure.value.exit_status, failure.value.fix) == (status, "Lower --lr.")
    assert len(cloud.trainings()) == 1 and cloud.states() == {}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"faults": {"no index": 1}}, "could not be set up.\nerror: Failed to fetch"),
        ({"faults": {"unreachable": 99}}, "port 22"),
        ({"capacity": 0}, "another --zone"),
    ],
)
def test_a_failed_start_leaves_nothing_that_bills(cloud, state, message):
    cloud.set(**state)
    with pytest.raises(onchip.HardwareError, match=message):
        run()
    assert cloud.states() == {}


def test_a_signal_saves_the_run_and_releases_the_tpu(cloud, monkeypatch):
    call, signals = Workers.call, [signal.SIGTERM]

    def call_or_signal(self, worker, *words, **options):
        if words[0] == "poll" and words[-1] == 10 and signals:
            signal.raise_signal(signals.pop())
        return call(self, worker, *words, **options)

    monkeypatch.setattr(Workers, "call", call_or_signal)
    cloud.set(plans=[WAIT])
    with pytest.raises(onchip.Interrupted, match="step 10"):
        run()
    assert cloud.changes() == ["create", "delete"]


def test_a_tpu_that_its_owner_stops_is_not_started_again(cloud):
    cloud.set(plans=[WAIT], script=[[10, "stop"]])
    with pytest.raises(onchip.HardwareError, match="by another command"):
        run()
    assert cloud.changes() == ["create"] and list(cloud.states().values()) == ["STOPPED"]


def test_a_preempted_tpu_without_the_label_is_not_deleted(cloud):
    cloud.add("theirs", spot=True)
    cloud.set(plans=[WAIT], script=[[10, "preempt"]])
    with pytest.raises(onchip.HardwareError, match="gcloud compute tpus tpu-vm delete theirs"):
        run(name="theirs")
    assert cloud.changes() == [] and downloaded_steps() == [10]


def test_a_dry_run_changes_nothing(cloud):
    result = run(spot=True, dry_run=True, max_cost=3)
    create, delete = result["commands"]
    assert "--accelerator-type=v5litepod-8" in create and "--labels=onchip-job=" in create
    assert create.endswith("--spot") and " delete " in delete
    assert result["tpu"]["usd_per_hour"] == 9.6
    assert cloud["calls"] == [] and not os.listdir()  # noqa: PTH208


@pytest.mark.parametrize(
    ("zone", "usd", "said"),
    [("europe-west4-a", 12.48, "demand, europe-west4,"), ("mars-north1-a", 13.728, "the highest")],
)
def test_a_spot_tpu_counts_at_the_zones_on_demand_price(cloud, capsys, zone, usd, said):
    assert run(spot=True, zone=zone, max_cost=3, dry_run=True)["tpu"]["usd_per_hour"] == usd
    printed = capsys.readouterr().err
    assert said in printed and f"leaves {int(3 / usd * 60) % 60} min" in printed
    assert run(spot=True, zone=zone, price=2, dry_run=True)["tpu"]["usd_per_hour"] == 2


def test_a_ledger_of_the_release_is_read_and_its_price_corrected(cloud):
    cloud.add("onchip-1", spot=True, job="1")
    Path("run").mkdir()
    stored = {
        "format": 1,
        "job": "1",
        "arguments": ["--device=tpu", "--", "sample"],
        "address": {"project": "lab", "zone": "us-west4-a", "name": "onchip-1"},
        "type": "v5litepod-8",
        "spot": True,
        "may_create": True,
        "bucket": None,
        "usd_per_hour": 1.96,
        "hold": "created",
        "attempt": 0,
        "unsaved": False,
        "since": time.time() - 3600,
        "seconds": 0.0,
        "usd": 0.0,
    }
    written(Path("run/tpu.json"), json.dumps(stored))
    with pytest.raises(onchip.Interrupted, match="used up --max-cost 3"):
        run(out="run", max_cost=3)
    now = json.loads(Path("run/tpu.json").read_bytes())
    assert now["format"] == 3 and now["usd"] == pytest.approx(9.6, abs=0.2)
    assert cloud.changes() == ["delete"]


def test_a_connection_that_hangs_does_not_outlast_the_cost_limit(cloud):
    cloud.set(faults={"hang": 99})
    with pytest.raises(onchip.Interrupted, match=r"used up --max-cost 300\.5"):
        run(price=3600, max_cost=300.5)
    assert cloud.changes() == ["create", "delete"]


def test_a_stopped_tpu_is_not_started_past_the_cost_limit(cloud):
    cloud.set(plans=[{"then": "finish"}], faults={"bad download": 99})
    with pytest.raises(onchip.OnchipError, match="nothing was deleted"):
        run(price=36)
    for backup in cloud.root.glob("buckets/*/*"):
        backup.unlink()
    with pytest.raises(onchip.Interrupted, match="on the disk of the stopped"):
        run(max_cost=1)
    cloud.set(faults={"unreachable": 99})
    with pytest.raises(onchip.OnchipError, match="nothing was deleted"):
        run()
    assert cloud.changes() == ["create", "stop", "start", "stop"]

    cloud.set(faults={})
    assert run()["tpu"]["usd_per_hour"] == 36


def test_each_sign_of_a_preemption_leads_to_a_restart(cloud, capsys):
    states = ["DELETING", "GONE", "STOPPED"]
    plans = [{"save": step, "then": "wait"} for step in (10, 20, 30)]
    script = [[plan["save"], f"preempt {state}"] for plan, state in zip(plans, states, strict=True)]
    cloud.set(plans=[*plans, FINISH], script=script, faults={"preempted at once": 1, "unlogged": 2})
    result = run(spot=True)
    assert (result["status"], result["tpu"]["restarts"], cloud.states()) == ("finished", 4, {})
    assert capsys.readouterr().err.count("was preempted") == 4


@pytest.mark.parametrize(
    ("faults", "message"),
    [({"late log": 2}, "by another command"), ({"no log": 99}, "roles/logging.viewer")],
)
def test_a_spot_tpu_that_was_or_may_have_been_deleted_is_not_replaced(cloud, faults, message):
    """The log also holds the preemption of its predecessor, which had the same name."""
    cloud.set(plans=[WAIT], script=[[10, "delete"]], faults=faults)
    name = "projects/42/locations/us-west4-a/nodes/mine"
    event = {"methodName": "tpu.nodes.terminate", "resourceName": name}
    cloud.set(log=[{"protoPayload": event, "timestamp": "2026-01-01T00:00:00Z"}])
    with pytest.raises(onchip.HardwareError, match=message):
        run(spot=True, name="mine")
    assert cloud.changes() == ["create"] and downloaded_steps() == [10]


def test_on_windows_each_workers_host_key_is_learnt_once_and_then_required(cloud, monkeypatch):
    monkeypatch.setattr(gcloud, "USES_PUTTY", True)
    cloud.set(putty=True)
    assert run(type="v4-16")["status"] == "finished"
    assert sum(words.startswith("bundle.pyz") for _, words in cloud["calls"]) == 4

    cloud.set(faults={"other key": 99})
    with pytest.raises(onchip.HardwareError, match="not in manually configured list"):
        run()
    assert cloud.states() == {}

    cloud.set(config=cloud["config"] | {"ssh": {"putty_force_connect": "False"}}, calls=[])
    with pytest.raises(onchip.HardwareError, match="putty_force_connect"):
        run()
    assert cloud["calls"] == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": "missing"}, "does not exist"),
        ({"data": stripes(3)}, "Python object"),
        ({"recipe": "mnist-mpl"}, "mnist-mlp"),
        ({"model": "resnet5"}, "resnet50"),
        ({"classes": "missing.txt"}, "does not exist"),
        ({"teacher": "resnet50"}, "teacher resnet50 does not exist"),
        ({"teacher": UNFINISHED}, "has no model"),
        ({"unlabelled": "."}, "--teacher"),
        ({"fixes": "missing.csv"}, "does not exist"),
        ({"fixes": "."}, "is a folder"),
        ({"task": "many"}, "multi"),
        ({"minutes": 0}, "--minutes"),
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
