import json

import pytest
from typer.testing import CliRunner

import onchip
from onchip.cli import app
from onchip.cloud.gcloud import Node


def command(words):
    return CliRunner().invoke(app, ["tpu", *words.split()])


def test_list_covers_all_zones_and_points_out_leftovers(cloud):
    cloud.add("idle", "v3-8", "STOPPED", zone="europe-west4-a")
    cloud.add("onchip-1", "v5litepod-16", spot=True, job="1")
    lines = command("list").stdout.splitlines()
    assert lines[1].split() == ["idle", "europe-west4-a", "v3-8", "STOPPED", "no"]
    assert lines[2].split() == [
        "onchip-1",
        "us-west4-a",
        "v5litepod-16",
        "spot",
        "READY",
        "$7.68/h",
    ]
    assert "onchip-1 was created by `onchip tpu run`, and still bills." in lines

    assert "no TPU VMs in zone us-east5-b" in command("list --zone us-east5-b").stdout
    assert command(lines[-1].removeprefix("  onchip tpu")).exit_code == 0
    assert [t["name"] for t in json.loads(command("list --json").stdout)["tpus"]] == ["idle"]


def test_start_and_stop_find_the_only_tpu_and_wait_for_its_state(cloud):
    cloud.add("mine", state="STOPPING", zone="europe-west4-a")
    cloud.set(settles={"STOPPING": "STOPPED"})
    assert onchip.tpu("start")["state"] == "READY"
    assert onchip.tpu("start", "mine")["commands"] == []
    assert "Would run: gcloud compute tpus tpu-vm stop mine" in command("stop --dry-run").stdout
    assert onchip.tpu("stop")["state"] == "STOPPED"
    assert cloud.changes() == ["start", "stop"]


def test_what_is_unclear_or_not_ours_is_refused(cloud):
    cloud.add("pod", "v4-16")
    cloud.add("twin", state="PREEMPTED", spot=True)
    cloud.add("twin", zone="europe-west4-a")
    for words, status, message in [
        ("stop", 2, "There are 3 TPU VMs"),
        ("stop pdo", 2, "Did you mean 'pod'?"),
        ("stop twin", 2, "Add --zone"),
        ("stop pod", 2, "a pod cannot be stopped"),
        ("stop pod --delete", 2, "did not create pod"),
        ("stop --delete", 2, "needs the TPU's name"),
        ("start twin --zone us-west4-a", 3, "is PREEMPTED"),
        ("run sample --epoch 3", 2, "--epochs"),
    ]:
        done = command(words)
        assert done.exit_code == status and message in done.stderr, (words, done.output)
    assert cloud.changes() == []


def test_missing_settings_and_a_missing_gcloud_are_named(cloud, monkeypatch):
    cloud.set(config={})
    with pytest.raises(onchip.InputError, match="config set project"):
        onchip.tpu("list")
    with pytest.raises(onchip.InputError, match="config set compute/zone"):
        onchip.tpu("run", "sample", type="v2-8", project="lab")
    monkeypatch.setenv("PATH", str(cloud.root))
    with pytest.raises(onchip.HardwareError, match="not on the PATH"):
        onchip.tpu("list")


def test_a_state_from_a_later_service_counts_as_billing():
    node = Node.parse("lab", {"name": "projects/1/locations/z/nodes/n", "state": "NEW_STATE"})
    assert (node.address.zone, node.billing, node.spot, node.job) == ("z", True, False, None)
