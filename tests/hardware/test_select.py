import json
import logging

import jax
import pytest
from hardware.machines import JAX, Device, cpu_machine, gpu_machine, tpu_machine
from typer.testing import CliRunner

import onchip
from onchip.cli import app
from onchip.hardware import backend, select


@pytest.fixture
def machine(monkeypatch):
    """Makes `select` see given facts, and JAX start with given devices or fail with an error."""

    def become(facts, devices=(), error="Unknown backend"):
        def start(platform, gpu_share=1.0):
            if platform == "cpu":
                return jax.devices("cpu")[:1]
            if not devices:
                raise backend.StartError(error)
            return list(devices)

        monkeypatch.setattr(select, "probe", lambda: facts)
        monkeypatch.setattr(select, "jax_is_live", lambda: False)
        monkeypatch.setattr(backend, "prepare", lambda *arguments: None)
        monkeypatch.setattr(backend, "start", start)

    return become


@pytest.mark.parametrize(
    ("facts", "device", "words"),
    [
        (cpu_machine(), "gpu", "No NVIDIA GPU"),
        (cpu_machine(), "tpu", "No TPU"),
        (gpu_machine(packages=JAX), "auto", "jax[cuda13]"),
        (tpu_machine(packages=JAX), "auto", "jax[tpu]"),
        (gpu_machine(), "auto", "Unknown backend"),
    ],
)
def test_train_exits_3_before_it_looks_at_the_data(machine, tmp_path, facts, device, words):
    machine(facts)
    missing, out = tmp_path / "no-such-data", tmp_path / "run"
    arguments = ["train", str(missing), "--device", device, "--out", str(out), "--json"]
    done = CliRunner().invoke(app, arguments)
    assert done.exit_code == 3, done.stderr
    error = json.loads(done.stdout)["error"]
    assert words in error["cause"]
    assert "--device cpu" in error["fix"]
    assert not (out / "run.json").exists()


def test_a_likely_fault_does_not_stop_a_gpu_that_starts(machine):
    machine(gpu_machine(packages=JAX), [Device()])
    target = select.select()
    assert (target.platform, target.precision, target.notes) == ("gpu", "float16", ())


def test_accelerators_left_unused_are_named(machine):
    machine(gpu_machine(), [Device(0), Device(1), Device(2)])
    assert select.select(count=1).notes == ("Left unused because of --devices: 2 x Tesla T4.",)
    assert select.select("cpu").notes == ("Left unused because of --device cpu: 1 x Tesla T4.",)
    with pytest.raises(onchip.HardwareError, match="Pass --devices 3"):
        select.select(count=4)


def test_native_windows_goes_on_with_the_cpu_and_says_so(machine, capsys):
    machine(gpu_machine(system="win32"))
    target = select.select()
    assert target.platform == "cpu"
    assert "WSL2" in target.notes[0]
    assert "Training uses the CPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("capabilities", "best"),
    [
        (["9.0"], "bfloat16"),
        (["7.0"], "float16"),
        (["5.2"], "float32"),
        (["8.0", "7.5"], "float16"),
    ],
)
def test_the_precision_suits_the_weakest_card(capabilities, best):
    devices = [Device(compute_capability=capability) for capability in capabilities]
    assert select.choose_precision("auto", devices) == best


@pytest.mark.parametrize("device", [Device(), Device(platform="cpu")])
def test_a_precision_that_the_chip_lacks_is_refused(device, monkeypatch):
    monkeypatch.setattr(select, "cpu_flags", lambda: {"avx512f"})
    with pytest.raises(onchip.InputError, match="no fast bfloat16"):
        select.choose_precision("bfloat16", [device])


def test_a_cpu_with_bfloat16_uses_it_only_when_asked(monkeypatch):
    monkeypatch.setattr(select, "cpu_flags", lambda: {"avx512f", "avx512_bf16"})
    chosen = [select.choose_precision(p, [Device(platform="cpu")]) for p in ("auto", "bfloat16")]
    assert chosen == ["float32", "bfloat16"]


def test_a_misspelt_device_gets_the_nearest():
    with pytest.raises(onchip.InputError, match="Did you mean 'gpu'"):
        select.select("GPU")


def test_a_plugins_logged_error_is_reported_in_place_of_its_consequence(monkeypatch):
    def devices(platform):
        cause = RuntimeError("Unable to load cuDNN.")
        logging.getLogger("jax._src.xla_bridge").error("Jax plugin error", exc_info=cause)
        raise RuntimeError("Backend 'cuda' is not in the list of known backends")

    monkeypatch.setattr(backend, "_state", backend._State())
    monkeypatch.setattr(jax, "devices", devices)
    with pytest.raises(backend.StartError, match="Unable to load cuDNN"):
        backend.start("gpu")
