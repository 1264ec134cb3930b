"""What a TPU does by itself while the user's computer is away: limits hold and nothing is lost."""

import time
import types
from pathlib import Path

import pytest
from cloud.test_run import FINISH, WAIT, downloaded_steps, run

import onchip
from onchip.cloud import ledger, shutdown, workers
from onchip.cloud.workers import Workers

pytestmark = pytest.mark.slow

CAP = {"price": 36, "max_cost": 10}
"""It buys 1,000 s: training ends after 700 s, and the TPU shuts down after 850 s."""


class Killed(BaseException):
    """The command ends without any clean-up."""


def killed_in(method, monkeypatch, **options):
    def kill(*arguments):
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Workers, method, kill)
        run(**options)


def skip_to(cloud, seconds):
    cloud.skip(seconds - ledger.Ledger.read(Path("runs/1")).spent()[0])


@pytest.mark.parametrize(
    ("options", "left"),
    [({"spot": True}, ()), ({"type": "v4-16"}, ()), ({"type": None}, ("STOPPED",))],
)
def test_the_cost_limit_holds_and_the_run_is_kept_across_a_restart(cloud, options, left):
    if left:
        cloud.add("mine", state="STOPPED")
    cloud.set(plans=[WAIT, {"save": 20, "then": "wait"}, FINISH])
    run(**options, **CAP, detach=True)
    cloud.wait_for_backup(10)
    assert 600 < cloud.trainings()[0]["seconds"] <= 701
    cloud.restart()
    cloud.wait_for_backup(20)
    skip_to(cloud, 851)
    cloud.wait_for_states(*left)
    assert not any(node["metadata"] for node in cloud["nodes"].values())

    cloud.skip(8 * 3600)
    cloud.set(calls=[], faults={"no log": 99})  # The VM's own note says when it ended.
    with pytest.raises(onchip.Interrupted, match=r"used up --max-cost 10.*step 20") as stopped:
        run(**options, **CAP)
    assert 8.5 < stopped.value.result["tpu"]["usd"] < 10 and cloud.changes() == []

    cloud.set(plans=[FINISH])
    assert run(**options, price=36, max_cost=20)["status"] == "finished"
    assert "step-0000000020.safetensors" in str(cloud.trainings()[-2:])
    assert tuple(cloud.states().values()) == left and cloud.buckets() == ["lab"]


@pytest.mark.parametrize("bucket", [None, "gs://lab/"])
def test_a_spot_tpu_loses_no_steps_and_deletes_itself_after_training(cloud, bucket):
    options = {"spot": True, "bucket": bucket}
    cloud.set(plans=[WAIT, FINISH])
    run(**options, detach=True)
    cloud.wait_for_backup(10)
    cloud.preempt()
    cloud.skip(30 * 3600)  # The audit log shows that these hours were not billed.
    run(**options, detach=True)
    cloud.wait_for_backup(50)
    cloud.wait_for_states(skipping=5)
    assert cloud.trainings()[1]["checkpoints"] == ["step-0000000010.safetensors"]

    cloud.skip(8 * 3600)
    cloud.set(faults={"bad bucket": 1})
    with pytest.raises(onchip.HardwareError, match="503"):
        run(**options)
    result = run(**options)
    assert result["status"] == "finished" and 600 < result["tpu"]["seconds"] < 8 * 3600
    assert cloud.changes() == ["create", "delete", "create", "delete"]
    assert not cloud.backed_up() and cloud.buckets() == ["lab"]
    assert set(cloud["bucket_locations"]) == (set() if bucket else {"us-west4"})


def test_without_the_audit_log_the_whole_absence_counts(cloud):
    cloud.set(plans=[WAIT], faults={"no log": 99})
    run(spot=True, max_cost=5, detach=True)
    cloud.preempt()
    cloud.skip(8 * 3600)
    with pytest.raises(onchip.Interrupted, match="used up --max-cost 5"):
        run(spot=True, max_cost=5)
    assert cloud.changes() == ["create", "delete"]


@pytest.mark.parametrize(("method", "left"), [("start_watchdogs", ("STOPPED",)), ("deploy", ())])
def test_a_tpu_shuts_down_if_the_command_dies_before_training(cloud, monkeypatch, method, left):
    options = {"type": None} if left else {"spot": True}
    if left:
        cloud.add("mine", state="STOPPED")
    killed_in(method, monkeypatch, **options)
    cloud.wait_for_states(*left, skipping=10)
    assert shutdown.IDLE_S <= cloud.skipped + 60 < 24 * 3600 and not cloud.trainings()
    assert run(**options)["status"] == "finished"


def test_the_cost_limit_holds_before_the_first_connection(cloud, monkeypatch):
    killed_in("start_watchdogs", monkeypatch, price=36, max_cost=4)
    skip_to(cloud, 251)
    cloud.wait_for_states()


def test_a_new_disk_loses_neither_the_run_nor_a_lowered_limit(cloud):
    cloud.set(plans=[WAIT, {"save": 20, "then": "wait"}])
    run(price=36, detach=True)
    cloud.wait_for_backup(10)
    run(max_cost=5, detach=True)
    cloud.restart(wipe=True)
    skip_to(cloud, 351)
    cloud.wait_for_states()
    with pytest.raises(onchip.Interrupted, match="step 10"):
        run(max_cost=5)


def test_an_attached_command_sets_a_new_disk_up_again(cloud):
    cloud.set(plans=[WAIT, FINISH], script=[[10, "new disk"]])
    assert run()["status"] == "finished" and cloud.changes() == ["create", "delete"]
    assert cloud.trainings()[1]["checkpoints"] == ["step-0000000010.safetensors"]


def test_a_raised_limit_holds_after_a_restart(cloud):
    cloud.set(plans=[WAIT, FINISH])
    run(**CAP, detach=True)
    cloud.wait_for_backup(10)
    run(max_cost=100, detach=True)
    skip_to(cloud, 2000)
    cloud.restart()
    cloud.wait_for_backup(50)
    assert list(cloud.states().values()) == ["READY"]


@pytest.mark.parametrize(("spot", "state"), [(True, "READY"), (False, "STOPPED")])
def test_an_idle_tpu_is_not_deleted_while_the_bucket_lacks_the_run(cloud, spot, state):
    cloud.set(plans=[{"then": "wait"}])
    run(spot=spot, detach=True)
    cloud.set(faults={"bad bucket": 99})
    cloud.finish()
    cloud.wait_until(lambda: cloud["faults"]["bad bucket"] <= 97 or cloud.skip(3))
    cloud.wait_for_states(state)
    assert run(spot=spot)["status"] == "finished" and len(cloud.trainings()) == 1


def test_a_tpu_idles_if_its_startup_script_finds_the_agent_first(cloud, monkeypatch):
    def after_the_script(self, worker, *words, call=Workers.call, **options):
        if words[0] == "watch":
            call(self, worker, *words[:2])
        return call(self, worker, *words, **options)

    monkeypatch.setattr(Workers, "call", after_the_script)
    cloud.set(plans=[FINISH])
    run(detach=True)
    cloud.wait_for_states(skipping=3)
    assert cloud.skipped < 3600


def test_a_long_upload_keeps_the_tpu_from_idling(cloud, monkeypatch):
    def slow_deploy(self, *arguments, deploy=Workers.deploy):
        for _ in range(3):
            cloud.skip(shutdown.IDLE_S * 0.4)
            cloud.wait_until(lambda now=time.time(): self.last_reply > now)  # noqa: B008
        deploy(self, *arguments)

    monkeypatch.setattr(workers, "KEEP_ALIVE_S", 0.2)
    monkeypatch.setattr(Workers, "deploy", slow_deploy)
    assert run()["tpu"]["restarts"] == 0


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        (["roles/storage.objectAdmin"], "cannot delete a TPU: .*PERMISSION_DENIED"),
        (["roles/tpu.admin"], "cannot write to gs://onchip-"),
    ],
)
def test_missing_permissions_are_found_on_the_vm_before_training(cloud, roles, message):
    cloud.set(roles=roles, faults={"no policy": 1})
    with pytest.raises(onchip.HardwareError, match=message) as refusal:
        run(**CAP)
    grant = "gcloud projects add-iam-policy-binding lab --member=serviceAccount:42-compute@"
    assert refusal.value.fix.count(grant) == 2
    assert not any("install" in words for _, words in cloud["calls"])
    assert cloud.states() == {} and cloud.buckets() == ["lab"]


def test_a_cost_limit_that_cannot_hold_is_refused_before_anything_is_billed(cloud):
    cloud.add("running")
    cloud.add("pod", "v4-16")
    cloud.add("scripted", state="STOPPED", script="#!/bin/sh\ntrue\n")
    for name, message in [
        ("running", "onchip tpu stop running"),
        ("pod", "a pod cannot be stopped"),
        ("scripted", "has a startup script"),
    ]:
        with pytest.raises(onchip.InputError, match=message):
            run(type=None, name=name, **CAP)
    cloud.set(roles=["roles/logging.logWriter"])
    with pytest.raises(onchip.HardwareError, match=r"--role=roles/tpu\.admin"):
        run(**CAP)
    assert cloud.changes() == [] and cloud.buckets() == ["lab"]

    cloud.set(roles=["projects/lab/roles/all"])
    assert run(**CAP, dry_run=True)["dry_run"]
    assert run(type=None, name="scripted")["tpu"]["left"] == "stopped"
    assert "true" in str(cloud["nodes"])


@pytest.mark.parametrize("bucket", [None, "gs://typo"])
def test_a_bucket_that_cannot_be_used_is_refused_before_anything_is_billed(cloud, bucket):
    cloud.set(faults={"no new buckets": 1})
    with pytest.raises(onchip.HardwareError, match=r"(?s)Cannot use gs://.*--bucket"):
        run(bucket=bucket)
    assert cloud.changes() == [] and downloaded_steps() == []


@pytest.mark.parametrize("left", [-5, 0.001, 1, 299, 300, 301, 1e6])
def test_a_shutdown_is_never_due_after_the_cost_limit(left, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 0)
    spent = types.SimpleNamespace(usd_per_hour=3600, spent=lambda: (0, 1e7 - left))
    due = ledger.Limits(1e3, 1e7).shutdown_time(spent)
    assert max(0, left - 151) <= due < left or (left <= 0 and due == 150)
