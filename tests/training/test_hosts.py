"""Jobs of several hosts, as real processes on loopback."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import TINY_CNN, free_port, stripes_file, written
from models.test_pretrained import DINOV2, dinov2_tensors, saved

import onchip
from onchip.distributed import cluster
from onchip.hardware.facts import Facts
from onchip.runs.folder import RunFolder

# The command, but giving up on a silent host sooner.
COMMAND = (
    "import os; from onchip.distributed import group; from onchip.cli import main; "
    "group.HEARTBEAT_TIMEOUT_S = float(os.environ.get('HEARTBEAT_TIMEOUT_S', 45)); main()"
)


@pytest.fixture
def launch(tmp_path):
    """Starts two hosts, each in a folder of its own, so that they share no disk."""
    if os.name != "posix":
        pytest.skip("needs Linux or macOS, where JAX can join several hosts' CPUs")
    data, started = stripes_file(tmp_path / "data.npz"), []

    def start(*flags, steps=24, slurm=False, second=(), env=None, command=COMMAND):
        recipe = written(tmp_path / "r.toml", TINY_CNN.replace("steps = 24", f"steps = {steps}"))
        port = free_port()
        for index in range(2):
            (home := tmp_path / f"host{index}").mkdir(exist_ok=True)
            place = ["--coordinator", f"127.0.0.1:{port}", "--hosts", 2, "--host-index", index]
            variables = slurm_variables(index) | {"JAX_COORDINATOR_PORT": str(port)}
            words = [data, "--recipe", recipe, "--device", "cpu", "--out", "run", "--json", *flags]
            words += [*(second if index else ()), *(() if slurm else place)]
            started.append(
                subprocess.Popen(
                    [sys.executable, "-c", command, "train", *map(str, words)],
                    cwd=home,
                    env=os.environ | (variables if slurm else {}) | (env or {}),
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    text=True,
                )
            )
        return started[-2:]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def slurm_variables(index, tasks=2, nodes=2):
    values = (7, "127.0.0.1", tasks, index, index % (tasks // nodes), nodes)
    return dict(zip((*cluster.SLURM, "SLURM_STEP_NUM_NODES"), map(str, values), strict=True))


def ended(process, status):
    out, err = process.communicate(timeout=200)
    assert process.returncode == status, err
    assert "Traceback" not in err and "stack trace" not in err
    return json.loads(out)


def wait_for_checkpoint(run, hosts, after=0):
    deadline = time.monotonic() + 200
    while time.monotonic() < deadline and all(host.poll() is None for host in hosts):
        with contextlib.suppress(IndexError):
            if (step := int(run.checkpoints()[-1].stem.partition("-")[2])) > after:
                return step
        time.sleep(0.05)
    pytest.fail(f"no checkpoint: {[host.poll() and host.communicate()[1] for host in hosts]}")


@pytest.mark.slow
def test_two_hosts_of_two_devices_match_one_device(launch, tmp_path):
    first, second = (ended(host, 0) for host in launch("--devices", 2, slurm=True))
    alone = onchip.train(
        tmp_path / "data.npz", recipe=tmp_path / "r.toml", out=tmp_path / "alone", device="cpu"
    )
    receipt = first["receipt"]
    assert (receipt["device_count"], receipt["host_count"]) == (4, 2)
    assert receipt["verdict"] == "confirmed" and "all 2 hosts" in receipt["reason"]
    assert first["result"] == second["result"]
    assert first["result"].pop("interval") == pytest.approx(alone["result"].pop("interval"))
    assert first["result"] == pytest.approx(alone["result"], abs=1e-4)
    assert list((tmp_path / "host1").iterdir()) == []
    one, many = (RunFolder(tmp_path / name).model() for name in ("alone", "host0/run"))
    for name, value in (one.params | one.state).items():
        np.testing.assert_allclose((many.params | many.state)[name], value, atol=1e-4)


@pytest.mark.long
def test_the_job_ends_clearly_and_resumes_after_a_signal_a_kill_and_a_freeze(launch, tmp_path):
    run = RunFolder(tmp_path / "host0" / "run")
    flags, step = ("--resume", "--checkpoint-every", 0.2), 0

    def interrupt(victim, sent, **options):
        nonlocal step
        hosts = launch(*flags, steps=10**6, **options)
        step = wait_for_checkpoint(run, hosts, step)
        hosts[victim].send_signal(sent)
        answer = ended(hosts[1 - victim], 75)
        step = run.newest_checkpoint().step
        assert "--resume" in answer["error"]["fix"]
        return hosts[victim], answer

    signalled, answer = interrupt(1, signal.SIGTERM)
    assert ended(signalled, 75)["steps"] == answer["steps"] == step
    assert "Lost" in interrupt(0, signal.SIGKILL)[1]["error"]["cause"]
    frozen = interrupt(1, signal.SIGSTOP, env={"HEARTBEAT_TIMEOUT_S": "6"})[1]
    assert "Lost host 1, silent" in frozen["error"]["cause"]
    assert len(run.record()["receipt"]["stretches"]) == 3


@pytest.mark.long
def test_hosts_search_together_and_agree_on_the_winner(launch, tmp_path):
    network = saved(tmp_path / "network", DINOV2, dinov2_tensors())
    recipe = f"format = 3\nmodel.pretrained = '{network}'\ninput.size = 8\n"
    recipe += "[[phase]]\ninputs = 'features'\nchoose_features = true\n"
    flags = "--recipe", written(tmp_path / "head.toml", recipe), "--minutes", 50, "--devices", 2
    short = COMMAND.replace("main()", "from onchip.pipeline import candidates; ")
    short += "candidates.LARGER_SIZES = (16,); main()"
    first, second = (ended(host, 0) for host in launch(*flags, command=short))
    assert any("in tiles" in line for line in first["notes"])
    assert (first["settings"], first["result"]) == (second["settings"], second["result"])
    assert (first["receipt"]["device_count"], first["receipt"]["host_count"]) == (4, 2)


@pytest.mark.slow
def test_hosts_with_other_settings_are_refused(launch):
    for host in launch(second=["--lr", 0.5]):
        assert "differ in their settings" in ended(host, 2)["error"]["cause"]


@pytest.mark.slow
def test_one_hosts_error_reaches_the_other(launch):
    first, second = launch(second=["--val", "nowhere"])
    assert "nowhere" in ended(second, 2)["error"]["cause"]
    assert ended(first, 2)["error"]["cause"].startswith("Host 1 stopped.")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("a:1", None, 0), "go together"),
        ((None, 2, None), "go together"),
        (("a", 2, 0), "HOST:PORT"),
        (("a:70000", 2, 0), "HOST:PORT"),
        (("a:1", 2, 2), "from 0 to 1"),
        (("a:1", 0, 0), "at least 1"),
    ],
)
def test_bad_host_flags_are_refused(flags, words):
    with pytest.raises(onchip.InputError, match=words):
        cluster.from_flags(*flags)


def test_slurm_tasks_share_out_every_gpu_of_their_node():
    assert cluster.slurm_gpus(slurm_variables(1), 8) is None
    assert cluster.slurm_gpus(slurm_variables(3, tasks=4), 8) == [4, 5, 6, 7]
    assert cluster.slurm_gpus(slurm_variables(5, tasks=16), 8) == [5]
    assert cluster.slurm_gpus(slurm_variables(5, tasks=16), 1) is None


@pytest.mark.parametrize(("workers", "expected"), [("127.0.0.1,b,c", 3), ("localhost", None)])
def test_a_tpu_pod_is_found_from_its_worker_list(monkeypatch, workers, expected):
    from jax._src.clusters import cloud_tpu_cluster

    monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", True)
    monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", lambda key: ("", 404))
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", workers)
    monkeypatch.setenv("TPU_WORKER_ID", "2")
    found = cluster.detect(Facts(tpu_chips=("v5e",) * 4), "tpu")
    assert found == (expected and cluster.ClusterSpec("127.0.0.1:8482", expected, 2))
