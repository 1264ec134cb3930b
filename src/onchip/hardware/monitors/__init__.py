"""Evidence, from somebody other than JAX, of which hardware did the work."""

from onchip.hardware.monitors.base import DeviceMonitor, UsageReport
from onchip.hardware.monitors.cpu import CpuMonitor
from onchip.hardware.monitors.gpu import GpuMonitor
from onchip.hardware.monitors.tpu import TpuMonitor
from onchip.hardware.target import Target

__all__ = ["DeviceMonitor", "UsageReport", "monitor_for"]


def monitor_for(target: Target) -> DeviceMonitor:
    return {"cpu": CpuMonitor, "gpu": GpuMonitor, "tpu": TpuMonitor}[target.platform](target)
