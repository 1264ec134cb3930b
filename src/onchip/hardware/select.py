"""Choose the devices to train on, or say why they cannot be used. Nothing falls back silently."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, get_args

from onchip._jax_compat import jax_is_live
from onchip.hardware import chips
from onchip.hardware.diagnose import (
    diagnose,
    expected_platform,
    explain_failure,
    free_share,
    refusal,
    started_without,
    visible_gpus,
)
from onchip.hardware.facts import Facts
from onchip.hardware.fork import refuse_forked_child
from onchip.hardware.host import cpu_flags
from onchip.hardware.probe import probe
from onchip.hardware.target import Platform, Precision, Target
from onchip.runtime import notes
from onchip.runtime.errors import HardwareError, InputError, suggest

if TYPE_CHECKING:
    import jax

_MAX_SIMULATED = 256


def select(
    device: str = "auto",
    *,
    count: int | None = None,
    precision: str = "auto",
    before_backend: Callable[[], None] | None = None,
) -> Target:
    """Start JAX on `device`.

    Args:
        device: "cpu", "gpu", "tpu", or "auto" for the accelerator that the machine has.
        count: How many devices of each host to use. Default: all, or one CPU device.
        precision: "float32", "bfloat16", "float16", or "auto": float32 on a CPU, else the fastest.
        before_backend: Runs after JAX is imported and before it starts, for `jax.distributed`.

    Returns:
        The devices and precision. Its notes have been printed, and belong in the receipt.
    """
    refuse_forked_child()
    check_device(device)
    _check_choice("precision", precision, get_args(Precision))
    if count is not None and count < 1:
        raise InputError(f"--devices must be 1 or more, not {count}.")
    facts = probe()
    platform = expected_platform(facts, device)
    findings = diagnose(facts, device)
    if any(finding.level == "blocks" for finding in findings):
        raise refusal(findings, platform)
    if platform == "cpu" and (count or 1) > _MAX_SIMULATED:
        raise InputError(f"A CPU simulates at most {_MAX_SIMULATED} devices, not {count}.")

    found = _start(facts, device, count, before_backend)
    devices = _first(found, count, platform)
    messages = [f"{f.cause} {f.fix}".strip() for f in findings if f.level == "note"]
    messages += _device_notes(found, devices, platform)
    target = Target(platform, choose_precision(precision, devices), devices, tuple(messages))
    for message in messages:
        notes.note(message)
    return target


def check_device(device: str) -> None:
    _check_choice("device", device, get_args(Platform))


def _check_choice(what: str, chosen: str, choices: Sequence[str]) -> None:
    if chosen not in ("auto", *choices):
        raise InputError(f"Unknown {what} {chosen!r}.", suggest(str(chosen), ("auto", *choices)))


def _start(
    facts: Facts, device: str, count: int | None, before_backend: Callable[[], None] | None
) -> list[jax.Device]:
    platform = expected_platform(facts, device)
    try:
        from onchip.hardware import backend, compile_cache
    except (ImportError, RuntimeError) as error:
        raise refusal(explain_failure(facts, "cpu", str(error)), "cpu") from error

    backend.prepare(platform, count)
    started_by_others = jax_is_live()
    if before_backend:
        before_backend()
    compile_cache.enable(platform)
    try:
        return backend.start(platform, min(map(free_share, visible_gpus(facts)), default=1.0))
    except backend.StartError as error:
        findings = explain_failure(facts, device, str(error))
        if started_by_others:
            findings.append(started_without(platform))
        raise refusal(findings, platform) from error


def _first(
    found: Sequence[jax.Device], count: int | None, platform: Platform
) -> tuple[jax.Device, ...]:
    """`count` devices of each host."""
    hosts = [[d for d in found if d.process_index == i] for i in {d.process_index for d in found}]
    available = min(map(len, hosts))
    if count is not None and count > available:
        cause = f"--devices {count} asks for more than the {available} that JAX has started with."
        if platform == "cpu":
            fix = "Restart Python or the notebook's kernel, and ask for them in the first call."
            raise InputError(cause, fix)
        raise HardwareError(cause, f"Pass --devices {available}, or leave it out.")
    chosen = {device.id for host in hosts for device in host[:count]}
    return tuple(device for device in found if device.id in chosen)


def _device_notes(
    found: Sequence[jax.Device], devices: Sequence[jax.Device], platform: Platform
) -> list[str]:
    if platform == "cpu":
        hosts = len({d.process_index for d in devices})
        simulated = f"The {len(devices)} CPU devices are simulated: they share the same cores."
        return [simulated] if len(devices) > hosts else []
    unused = [device for device in found if device not in devices]
    if not unused:
        return []
    return [f"Left unused because of --devices: {len(unused)} x {chips.describe(unused[0])}."]


def _precisions(device: jax.Device) -> list[Precision]:
    """What a device can compute in, the best first."""
    if device.platform == "tpu":
        return ["bfloat16", "float32"]
    if device.platform == "cpu":
        return ["float32", "bfloat16"] if "avx512_bf16" in cpu_flags() else ["float32"]
    capability = float(device.compute_capability)
    if capability >= 8:
        return ["bfloat16", "float16", "float32"]
    # Tensor cores came with capability 7; without them float16 is no faster.
    return ["float16", "float32"] if capability >= 7 else ["float32", "float16"]


def choose_precision(asked: str, devices: Sequence[jax.Device]) -> Precision:
    """`asked` if every device has it; for "auto", the best that they all have."""
    weakest = min(devices, key=lambda d: float(getattr(d, "compute_capability", 0)))
    usable = _precisions(weakest)
    for precision in usable:
        if asked in ("auto", precision):
            return precision
    name = "This CPU" if weakest.platform == "cpu" else f"The {weakest.device_kind}"
    raise InputError(
        f"{name} has no fast {asked} arithmetic.",
        f"Pass --precision {' or '.join(usable)}, or leave it out.",
    )
