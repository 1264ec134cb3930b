"""From facts to findings. Pure: it reads nothing from the machine."""

import dataclasses
import re
from collections.abc import Iterator, Sequence

from onchip.core.errors import HardwareError
from onchip.hardware.checkup import Checkup
from onchip.hardware.diagnose_gpu import gpu_failure, gpu_findings
from onchip.hardware.facts import Facts, Finding
from onchip.hardware.target import Platform

_REMOTE_SETTINGS = (
    "COLAB_TPU_ADDR",
    "JAX_BACKEND_TARGET",
    "KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS",
    "TPU_NAME",
    "XRT_TPU_CONFIG",
)
_ON_THE_VM = "A TPU works only from its own VM: `onchip tpu run DATA` trains there."
_RELEASE = "One process owns a TPU. End that one, or restart the notebook that has used JAX."


def tpu_findings(facts: Facts) -> Iterator[Finding]:
    if not facts.has_tpu:
        fix = f"{_ON_THE_VM} `onchip tpu list` shows whether yours is started."
        yield Finding("no-tpu", "No TPU is attached to this machine.", fix)
        return
    if not facts.tpu_nodes and facts.container:
        cause = "The host has a TPU, but this container was not given it."
        fix = "Start the container with `docker run --privileged --net=host`."
        yield Finding("container-no-tpu", cause, fix, "likely")
    if not ({"libtpu", "libtpu-nightly"} & set(facts.packages) or "TPU_LIBRARY_PATH" in facts.env):
        cause = (
            f"A TPU {facts.tpu_chips[0]} is attached, but its runtime, libtpu, is not installed."
        )
        yield Finding("no-libtpu", cause, f"Run: {_install(facts)}", "likely")
    if facts.tpu_holders:
        cause = f"The TPU is held by {', '.join(map(str, facts.tpu_holders))}."
        yield Finding("tpu-busy", cause, _RELEASE, "likely")
    elif facts.tpu_lock_denied:
        cause = "/tmp/libtpu_lockfile belongs to another user, which keeps libtpu from starting."
        fix = "If nobody is using the TPU, run: sudo rm /tmp/libtpu_lockfile"
        yield Finding("tpu-lock", cause, fix, "likely")
    if facts.tpu_nodes_denied:
        cause = "This user may not open the TPU's device files."
        fix = f"Run: sudo chmod a+rw {' '.join(facts.tpu_nodes)}"
        yield Finding("tpu-denied", cause, fix, "likely")


def _install(facts: Facts) -> str:
    pin = f"=={facts.packages['jax']}" if "jax" in facts.packages else ""
    return f"pip install 'jax[tpu]{pin}'"


def leftover_settings(facts: Facts) -> Iterator[Finding]:
    """Settings from the time when a TPU was a remote server."""
    for name in _REMOTE_SETTINGS:
        value = facts.env.get(name, "")
        # TPU VMs themselves set some of these to harmless values.
        if not value or (facts.has_tpu and "grpc://" not in value and name != "COLAB_TPU_ADDR"):
            continue
        cause = (
            f"{name}={value!r} has no effect: JAX cannot reach a TPU by name or grpc:// address, "
            "and Google has retired remote TPU Nodes."
        )
        fix = f"Run `unset {name}`." + ("" if facts.has_tpu else f" {_ON_THE_VM}")
        yield Finding("leftover-tpu-setting", cause, fix, "note")


def tpu_failure(facts: Facts, error: str) -> Finding:
    """What to make of JAX's own message where the facts explain nothing."""
    cause = f"The TPU runtime failed to start: {error}"
    if re.search("already in use|resource busy", error):
        return Finding(
            "tpu-busy", cause, f"{_RELEASE} `sudo lsof /dev/accel* /dev/vfio/*` names it."
        )
    fix = f"Install the libtpu that matches JAX: {_install(facts)}"
    if "TPU_LIBRARY_PATH" in facts.env:
        fix = f"Run `unset TPU_LIBRARY_PATH`, which overrides the installed libtpu. {fix}"
    return Finding("libtpu-failed", cause, fix)


_JAX_NAMES: dict[Platform, set[str]] = {"tpu": {"tpu"}, "gpu": {"gpu", "cuda"}}
_NOTEBOOK_MENUS = {
    # Kaggle first: its images are built on Colab's and keep Colab's variables.
    "KAGGLE_KERNEL_RUN_TYPE": ("Kaggle", "Settings > Accelerator"),
    "COLAB_RELEASE_TAG": ("Colab", "Runtime > Change runtime type"),
}


def _platforms_setting(facts: Facts) -> tuple[str, set[str]]:
    """The variable that limits JAX's platforms, and those it allows."""
    for name in ("JAX_PLATFORMS", "JAX_PLATFORM_NAME"):
        if value := facts.env.get(name):
            return name, {part.strip() for part in value.lower().split(",")}
    return "", set()


def expected_platform(facts: Facts, device: str) -> Platform:
    """Where training must run, given `--device`."""
    for platform in _JAX_NAMES:
        if device == platform:
            return platform
    if device == "cpu" or facts.system in ("win32", "darwin"):
        return "cpu"
    if facts.has_tpu or facts.has_gpu:
        return "tpu" if facts.has_tpu else "gpu"
    allowed = _platforms_setting(facts)[1]
    return next((p for p, names in _JAX_NAMES.items() if names & allowed), "cpu")


def diagnose(facts: Facts, device: str) -> list[Finding]:
    """What can be said before JAX starts."""
    platform = expected_platform(facts, device)
    if platform == "cpu":
        return list(_beside_the_cpu(facts, device))
    found = list(gpu_findings(facts) if platform == "gpu" else tpu_findings(facts))
    present = facts.has_gpu if platform == "gpu" else facts.has_tpu
    if not present and (menu := _notebook_menu(facts)):
        cause = f"This {menu[0]} runtime has no {platform.upper()}."
        fix = f"Choose one under {menu[1]}, then run the notebook again from its first cell."
        found = [Finding("notebook-no-accelerator", cause, fix)]
    variable, allowed = _platforms_setting(facts)
    setting, unset = f"{variable}={facts.env.get(variable)!r}", f"Run `unset {variable}`."
    if present and allowed and not allowed & _JAX_NAMES[platform]:
        found.append(Finding("platform-hidden", f"{setting} hides the {platform.upper()}.", unset))
    if not present and device == "auto":
        found.append(Finding("platform-asked", f"{setting} asks for a {platform.upper()}.", unset))
    if platform == "tpu" and facts.has_gpu:
        found.append(Finding("unused", "An NVIDIA GPU was left unused.", "", "note"))
    return [*found, *leftover_settings(facts)]


def _notebook_menu(facts: Facts) -> tuple[str, str] | None:
    return next((menu for name, menu in _NOTEBOOK_MENUS.items() if name in facts.env), None)


def _beside_the_cpu(facts: Facts, device: str) -> Iterator[Finding]:
    no_build = facts.system == "darwin" or (facts.system == "win32" and facts.has_gpu)
    if no_build and device == "auto":
        for finding in gpu_findings(facts):
            cause = f"{finding.cause} Training uses the CPU."
            yield Finding(finding.code, cause, finding.fix, "note")
    elif facts.has_gpu or facts.has_tpu:
        names = [gpu.name for gpu in facts.gpus] or ["NVIDIA GPU"] * facts.has_gpu
        names += [f"TPU {generation}" for generation in facts.tpu_chips]
        listed = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
        yield Finding("unused", f"Left unused because of --device cpu: {listed}.", "", "note")
    elif device == "auto" and (menu := _notebook_menu(facts)):
        cause = f"This {menu[0]} runtime has no accelerator, so training uses the CPU."
        yield Finding("notebook-no-accelerator", cause, f"Choose one under {menu[1]}.", "note")
    if device == "auto":
        yield from leftover_settings(facts)


def explain_failure(facts: Facts, device: str, error: str) -> list[Finding]:
    """The findings once JAX has failed with `error`. At least one of them blocks."""
    found = _as_certain(diagnose(facts, device))
    if any(finding.level == "blocks" for finding in found):
        return found
    platform = expected_platform(facts, device)
    if platform == "cpu":
        fix = "Check XLA_FLAGS and any JAX_ variables, or: pip install --force-reinstall jax jaxlib"
        return [Finding("jax-failed", f"JAX failed to start: {error}", fix), *found]
    return [(gpu_failure if platform == "gpu" else tpu_failure)(facts, error), *found]


def explain_checkup(facts: Facts, device: str, checkup: Checkup) -> list[Finding]:
    """The findings once JAX has been tried. A suspicion that it has disproved is dropped."""
    platform = expected_platform(facts, device)
    if checkup.ending == "hung":
        hint = {
            "cpu": "A slow network disk can do this.",
            "gpu": "If `nvidia-smi` hangs too, reboot.",
            "tpu": "A slice of several hosts starts only when the command runs on all of them.",
        }[platform]
        hung = Finding("jax-hung", checkup.error, f"{hint} To wait longer, raise --timeout.")
        return [hung, *_as_certain(diagnose(facts, device))]
    if checkup.error:
        found = explain_failure(facts, device, checkup.error)
        if facts.jax_live and not checkup.devices:
            found.append(started_without(platform))
        return found
    wrong = [
        Finding(
            "wrong-answer",
            f"{one['platform'].upper()} {one['id']} ({one['name']}) got a small computation wrong.",
            "Do not train on it. Unset XLA_FLAGS and LD_LIBRARY_PATH, and reboot; if it still "
            "fails, the device or its driver is faulty.",
        )
        for one in checkup.devices
        if one["check"] == "failed"
    ]
    return [*wrong, *(finding for finding in diagnose(facts, device) if finding.level == "note")]


def started_without(platform: Platform) -> Finding:
    cause = f"JAX had already started in this process, without the {platform.upper()}."
    fix = "Restart Python or the notebook's kernel, and leave `jax_platforms` unset."
    return Finding("jax-live", cause, fix)


def _as_certain(findings: Sequence[Finding]) -> list[Finding]:
    return [dataclasses.replace(f, level="blocks") if f.level == "likely" else f for f in findings]


def refusal(findings: Sequence[Finding], platform: Platform) -> HardwareError:
    lines = [f"The {platform.upper()} cannot be used."]
    for finding in findings:
        lines += [f"- {finding.cause}", *([f"  {finding.fix}"] if finding.fix else [])]
    way_on = "" if platform == "cpu" else "To train on the CPU instead, pass --device cpu."
    return HardwareError("\n".join(lines), way_on)
