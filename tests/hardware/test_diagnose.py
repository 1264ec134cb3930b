"""Every failure that a user can meet, as the facts of a machine and the finding they give."""

import dataclasses
import re
from pathlib import Path

import pytest
from hardware.machines import (
    CUDA12,
    CUDA13,
    GIB,
    JAX,
    T4,
    card,
    cpu_machine,
    gpu_machine,
    tpu_machine,
)
from hypothesis import given
from hypothesis import strategies as st

import onchip.hardware
from onchip.hardware.diagnose import diagnose, expected_platform, explain_failure, visible_gpus
from onchip.hardware.facts import Process

NO_DRIVER = {"driver": "", "gpus": (), "nvidia_nodes": ()}
GTX980 = card("GeForce GTX 980", 5.2)
TWO = (T4, card("Tesla T4", 7.5, "GPU-bbbb"))
HELD = dataclasses.replace(T4, free_bytes=GIB // 4, others=(Process(77, "python"),))

# name: (facts, --device, the one finding's code, words of its cause, words of its fix)
STOPPED = {
    "no GPU": (cpu_machine(), "gpu", "no-gpu", "No NVIDIA GPU", "machine that has one"),
    "no driver": (gpu_machine(**NO_DRIVER), "auto", "no-driver", "no NVIDIA driver", "ubuntu-"),
    "old driver": (gpu_machine(driver="470.256.02"), "auto", "driver-too-old", "470.256", "reboot"),
    "driver updated without a reboot": (
        gpu_machine(driver="", gpus=(), nvml_error="Driver/library version mismatch"),
        *("auto", "driver-mismatch", "do not match", "Reboot"),
    ),
    "wedged driver": (gpu_machine(driver_hangs=True), "auto", "driver-hangs", "answer", "Reboot"),
    "CPU-only JAX": (
        gpu_machine(packages=JAX),
        *("auto", "cpu-only-jax", "no CUDA plugin", "pip install 'jax[cuda13]==0.10.2'"),
    ),
    "CPU-only JAX and a driver for CUDA 12": (
        gpu_machine(packages=JAX, driver="550.54.15"),
        *("auto", "cpu-only-jax", "no CUDA plugin", "pip install 'jax[cuda12]==0.10.2'"),
    ),
    "wrong CUDA extra": (
        gpu_machine(packages=CUDA13, driver="550.54.15"),
        *("auto", "wrong-cuda-extra", "needs driver 580"),
        "pip uninstall -y jax-cuda13-plugin jax-cuda13-pjrt && pip install 'jax[cuda12]==0.10.2'",
    ),
    "both CUDA extras": (
        gpu_machine(packages=CUDA12 | CUDA13),
        *("auto", "two-plugins", "both installed", "uninstall -y jax-cuda12-plugin"),
    ),
    "JAX upgraded without its plugin": (
        gpu_machine(packages=JAX | {"jax-cuda12-plugin": "0.7.2"}),
        *("auto", "plugin-version", "0.7.2", "==0.10.2"),
    ),
    "GRID K520": (
        gpu_machine(card("GRID K520", 3.0), driver="470.256.02"),
        *("auto", "gpu-too-old", "GRID K520 has compute capability 3.0", "No driver or install"),
    ),
    "K80": (
        gpu_machine(card("Tesla K80", 3.7), driver="470.256.02"),
        *("auto", "gpu-too-old", "K80 has compute capability 3.7", "newer GPU"),
    ),
    "K80 that a new driver ignores": (
        gpu_machine(**NO_DRIVER, nvidia_cards=("0x102d",)),
        *("auto", "gpu-too-old", "Kepler", "newer GPU"),
    ),
    "K80 beside a T4": (
        gpu_machine(card("Tesla K80", 3.7, "GPU-old"), T4),
        *("auto", "gpu-too-old", "K80", "CUDA_VISIBLE_DEVICES=GPU-aaaa"),
    ),
    "GTX 980 with CUDA 13": (
        gpu_machine(GTX980, packages=CUDA13),
        *("auto", "gpu-too-old-for-cuda13", "capability 5.2", "install 'jax[cuda12]"),
    ),
    **{
        f"CUDA_VISIBLE_DEVICES={value}": (
            gpu_machine(env={"CUDA_VISIBLE_DEVICES": value}),
            *("auto", "gpu-hidden", repr(value), "unset CUDA_VISIBLE_DEVICES"),
        )
        for value in ("", "-1", "3", "none")
    },
    "JAX_PLATFORMS hides a GPU": (
        gpu_machine(env={"JAX_PLATFORMS": "cpu"}),
        *("auto", "platform-hidden", "JAX_PLATFORMS='cpu' hides the GPU", "unset JAX_PLATFORMS"),
    ),
    "JAX_PLATFORMS hides a TPU": (
        tpu_machine(env={"JAX_PLATFORMS": "cpu"}),
        *("tpu", "platform-hidden", "hides the TPU", "unset JAX_PLATFORMS"),
    ),
    "container without the GPU": (
        gpu_machine(**NO_DRIVER, container=True, kernel_driver="580.65.06"),
        *("auto", "container-no-gpu", "not given", "--gpus all"),
    ),
    "memory held": (gpu_machine(HELD), "auto", "gpu-busy", "process 77 (python)", "End that"),
    "native Windows": (gpu_machine(system="win32"), "gpu", "windows", "Tesla T4", "wsl --install"),
    "WSL2 without the Windows driver": (
        cpu_machine(wsl=True, nvidia_nodes=("/dev/dxg",)),
        *("gpu", "wsl-no-driver", "WSL", "never inside Linux"),
    ),
    "WSL2 with an old driver": (
        gpu_machine(wsl=True, nvidia_cards=(), nvidia_nodes=("/dev/dxg",), driver="472.12"),
        *("auto", "driver-too-old", "472.12", "in Windows"),
    ),
    "macOS": (cpu_machine(system="darwin"), "gpu", "macos", "Mac", "Linux"),
    "no TPU": (cpu_machine(), "tpu", "no-tpu", "No TPU", "onchip tpu list"),
    "no libtpu": (tpu_machine(packages=JAX), "auto", "no-libtpu", "v5e", "'jax[tpu]==0.10.2'"),
    "TPU held": (
        tpu_machine(tpu_holders=(Process(9, "ipykernel"),)),
        *("auto", "tpu-busy", "process 9 (ipykernel)", "restart the notebook"),
    ),
    "another user's lock": (
        tpu_machine(tpu_lock_denied=True),
        *("auto", "tpu-lock", "another user", "rm /tmp/libtpu_lockfile"),
    ),
    "TPU files denied": (
        tpu_machine(tpu_nodes_denied=True),
        *("auto", "tpu-denied", "may not open", "/dev/vfio/0"),
    ),
    "container without the TPU": (
        tpu_machine(container=True, tpu_nodes=()),
        *("auto", "container-no-tpu", "not given", "--privileged"),
    ),
    "Colab without a TPU": (
        cpu_machine(env={"COLAB_RELEASE_TAG": "r"}),
        *("tpu", "notebook-no-accelerator", "Colab runtime has no TPU", "Change runtime type"),
    ),
    "Kaggle without a GPU": (
        cpu_machine(env={"COLAB_RELEASE_TAG": "r", "KAGGLE_KERNEL_RUN_TYPE": "Interactive"}),
        *("gpu", "notebook-no-accelerator", "Kaggle runtime has no GPU", "Accelerator"),
    ),
}

# name: (facts, the platform that `auto` takes, the codes of its notes)
GOES_ON = {
    "plain CPU": (cpu_machine(), "cpu", []),
    "T4": (gpu_machine(), "gpu", []),
    "T4 with CUDA 13": (gpu_machine(packages=CUDA13), "gpu", []),
    "GTX 980 with CUDA 12": (gpu_machine(GTX980), "gpu", []),
    "container with the GPU": (gpu_machine(container=True), "gpu", []),
    "WSL2": (gpu_machine(wsl=True, nvidia_cards=(), nvidia_nodes=("/dev/dxg",)), "gpu", []),
    "WSL2 on other graphics": (cpu_machine(wsl=True, nvidia_nodes=("/dev/dxg",)), "cpu", []),
    "a MIG slice": (gpu_machine(env={"CUDA_VISIBLE_DEVICES": "MIG-1234"}), "gpu", []),
    "one of two": (
        gpu_machine(*TWO, env={"CUDA_VISIBLE_DEVICES": "1"}),
        "gpu",
        ["some-gpus-hidden"],
    ),
    "half held": (gpu_machine(dataclasses.replace(HELD, free_bytes=8 * GIB)), "gpu", ["gpu-busy"]),
    "held by this notebook": (gpu_machine(HELD, jax_live=True), "gpu", []),
    "native Windows": (gpu_machine(system="win32"), "cpu", ["windows"]),
    "Windows without a GPU": (cpu_machine(system="win32"), "cpu", []),
    "macOS": (cpu_machine(system="darwin"), "cpu", ["macos"]),
    "TPU VM": (tpu_machine(env={"TPU_NAME": "local"}), "tpu", []),
    "Colab": (cpu_machine(env={"COLAB_RELEASE_TAG": "r"}), "cpu", ["notebook-no-accelerator"]),
}


@pytest.mark.parametrize("name", STOPPED)
def test_a_failure_has_one_cause_and_its_fix(name):
    facts, device, code, cause, fix = STOPPED[name]
    (finding,) = explain_failure(facts, device, "Unknown backend")
    assert (finding.code, finding.level) == (code, "blocks")
    assert cause in finding.cause
    assert fix in finding.fix


@pytest.mark.parametrize("name", STOPPED)
def test_the_cpu_is_always_an_alternative(name):
    assert all(finding.level == "note" for finding in diagnose(STOPPED[name][0], "cpu"))


@pytest.mark.parametrize("name", GOES_ON)
def test_a_working_machine_is_not_stopped(name):
    facts, platform, codes = GOES_ON[name]
    assert expected_platform(facts, "auto") == platform
    assert [(f.code, f.level) for f in diagnose(facts, "auto")] == [(c, "note") for c in codes]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TPU_NAME", "my-node"),
        ("TPU_NAME", "grpc://10.0.0.2:8470"),
        ("COLAB_TPU_ADDR", "10.0.0.2:8470"),
        ("JAX_BACKEND_TARGET", "grpc://10.0.0.2:8470"),
    ],
)
@pytest.mark.parametrize("device", ["auto", "tpu"])
def test_settings_for_remote_tpus_are_named(name, value, device):
    finding = diagnose(cpu_machine(env={name: value}), device)[-1]
    assert finding.code == "leftover-tpu-setting"
    assert f"unset {name}" in finding.fix


@pytest.mark.parametrize(
    ("facts", "error", "code", "fix"),
    [
        (gpu_machine(), "Unable to load cuDNN. Is it installed?", "plugin-failed", "reinstall"),
        (
            gpu_machine(env={"LD_LIBRARY_PATH": "/usr/local/cuda/lib64"}),
            *("Outdated cuBLAS installation found.", "plugin-failed", "unset LD_LIBRARY_PATH"),
        ),
        (gpu_machine(), "CUDA_ERROR_OUT_OF_MEMORY: out of memory", "gpu-busy", "nvidia-smi"),
        (tpu_machine(), "The TPU is already in use by process with pid 7", "tpu-busy", "lsof"),
        (tpu_machine(), "open(/dev/vfio/0): Device or resource busy", "tpu-busy", "lsof"),
        (tpu_machine(), "Mismatched PJRT plugin PJRT API version", "libtpu-failed", "jax[tpu]"),
        (cpu_machine(), "Unknown flag in XLA_FLAGS", "jax-failed", "XLA_FLAGS"),
    ],
)
def test_what_the_facts_do_not_explain_is_told_in_jaxs_words(facts, error, code, fix):
    (finding,) = explain_failure(facts, "auto", error)
    assert finding.code == code
    assert error in finding.cause
    assert fix in finding.fix


def test_jax_platforms_naming_an_absent_accelerator_stops_auto():
    found = diagnose(cpu_machine(env={"JAX_PLATFORMS": "cuda"}), "auto")
    assert [finding.code for finding in found] == ["no-gpu", "platform-asked"]


@pytest.mark.parametrize(
    ("listed", "uuids"),
    [("1,0", "ba"), ("0,-1,1", "a"), ("GPU-bb", "b"), ("GPU-", ""), (" 1 ", "b"), ("2,0", "")],
)
def test_visible_devices_follow_cudas_rules(listed, uuids):
    shown = visible_gpus(gpu_machine(*TWO, env={"CUDA_VISIBLE_DEVICES": listed}))
    assert "".join(gpu.uuid[-1] for gpu in shown) == uuids


@given(
    facts=st.sampled_from([case[0] for case in (*STOPPED.values(), *GOES_ON.values())]),
    device=st.sampled_from(["auto", "cpu", "gpu", "tpu"]),
    env=st.dictionaries(
        st.sampled_from(["CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS", "TPU_NAME"]), st.text()
    ),
)
@pytest.mark.slow
def test_any_failure_gets_a_cause_and_a_fix(facts, device, env):
    found = explain_failure(dataclasses.replace(facts, env=env), device, "it broke")
    blocking = [finding for finding in found if finding.level == "blocks"]
    assert blocking
    assert all(finding.cause and finding.fix for finding in blocking)


def test_the_manual_lists_every_finding():
    sources = Path(onchip.hardware.__file__).parent.glob("diagnose*.py")
    text = "".join(path.read_text(encoding="utf-8") for path in sources)
    manual = (Path(__file__).parents[2] / "docs/doctor.md").read_text(encoding="utf-8")
    codes = set(re.findall(r'Finding\(\s*"([\w-]+)"', text))
    assert len(codes) > 20
    assert {code for code in codes if f"`{code}`" not in manual} == set()
