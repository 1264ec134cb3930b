"""`onchip doctor`: check each device, and explain any that cannot be used."""

import dataclasses
import platform as python
import queue
import threading
from typing import cast

import onchip
from onchip.hardware import device_check
from onchip.hardware.device_check import inventory
from onchip.hardware.diagnose import diagnose, expected_platform, explain_check
from onchip.hardware.facts import CheckResult, Facts
from onchip.hardware.probe import probe
from onchip.hardware.select import check_device
from onchip.hardware.target import Platform
from onchip.results import DoctorResult
from onchip.runtime.errors import require

MIN_PROBE_TIMEOUT_S = 5


def doctor(device: str = "auto", *, timeout: float = 120.0) -> DoctorResult:
    """List the devices, check a computation on each, and explain any that cannot be used.

    Args:
        device: "auto", "cpu", "gpu" or "tpu", as for `train`.
        timeout: Seconds for each attempt to start JAX, unless it already runs in this process.

    Returns:
        `usable` (whether `train` would run with this `device`), `platform` (where it would),
        `devices`, `findings`, `system`, `versions` and `environment`.
    """
    check_device(device)
    require(0 < timeout <= 86_400, "--timeout", timeout, "above 0, up to 86,400")
    facts = _probe_within(max(timeout, MIN_PROBE_TIMEOUT_S))
    platform = expected_platform(facts, device)
    findings = diagnose(facts, device)

    def check(platform: Platform) -> CheckResult:
        if facts.jax_live:
            return device_check.run_here(platform)
        return device_check.run_in_child(platform, timeout)

    checked = []
    if not any(finding.level == "blocks" for finding in findings):
        result = check(platform)
        checked, findings = result.devices, explain_check(facts, device, result)
    if platform != "cpu" and not any(one["platform"] == "cpu" for one in checked):
        # The alternative is the CPU, so check that too.
        result = check("cpu")
        checked += result.devices
        if not facts.jax_live:
            findings += [f for f in explain_check(facts, "cpu", result) if f.level == "blocks"]
    return cast(
        DoctorResult,
        {
            "platform": platform,
            "usable": not any(finding.level == "blocks" for finding in findings),
            "devices": inventory(facts, checked),
            "findings": [dataclasses.asdict(finding) for finding in dict.fromkeys(findings)],
            "system": _system(facts),
            "versions": {
                "onchip": onchip.__version__,
                "python": python.python_version(),
                **facts.packages,
            },
            "environment": dict(facts.env),
        },
    )


def _probe_within(seconds: float) -> Facts:
    """A hung NVIDIA driver never returns, and cannot be interrupted."""
    answers: queue.SimpleQueue[Facts | Exception] = queue.SimpleQueue()

    def ask() -> None:
        try:
            answers.put(probe())
        except Exception as error:
            answers.put(error)

    threading.Thread(target=ask, name="onchip-probe", daemon=True).start()
    try:
        answer = answers.get(timeout=seconds)
    except queue.Empty:
        return dataclasses.replace(probe(ask_driver=False), driver_hangs=True)
    if isinstance(answer, Exception):
        raise answer
    return answer


def _system(facts: Facts) -> str:
    name = {"win32": "Windows", "darwin": "macOS", "linux": "Linux"}.get(facts.system, facts.system)
    inside = " under WSL" * facts.wsl + " in a container" * facts.container
    return f"{name} ({python.machine()}){inside}"
