"""Utilisation, memory and power of the visible GPUs, through NVML."""

import os
from collections.abc import Callable
from typing import Any

import pynvml

from workers.messages import MAX_GPU_BYTES, MAX_GPU_WATTS
from workers.nvidia import choose_visible


class GpuSensors:
    """NVML may block for long on a sick GPU, so call this off the asyncio loop."""

    def __init__(self, count: int | None = None) -> None:
        """Watches the first `count` of the visible GPUs, or all of them."""
        try:
            pynvml.nvmlInit()
            self._handles = _visible_handles()[:count]
        except pynvml.NVMLError:
            self._handles = []

    def read(self) -> dict[str, Any]:
        """Fields of `Telemetry`. Utilisation is the mean of the GPUs, and the rest are sums."""
        whole = 100 * len(self._handles)
        return {
            "gpu_utilization": self._sum(
                lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu, most=whole, per=whole
            ),
            "gpu_memory_used_bytes": self._sum(
                lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used, most=MAX_GPU_BYTES
            ),
            "gpu_memory_total_bytes": self._sum(
                lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).total, most=MAX_GPU_BYTES
            ),
            "gpu_power_watts": self._sum(
                pynvml.nvmlDeviceGetPowerUsage, most=MAX_GPU_WATTS * 1000, per=1000
            ),
        }

    def _sum(self, sensor: Callable[[Any], int], *, most: int, per: int = 0) -> float | None:
        """None unless every GPU answers: part of a sum would pass for the whole."""
        try:
            total = sum(map(sensor, self._handles))
        except pynvml.NVMLError:
            return None
        # A value out of bounds would have the control plane drop the whole heartbeat.
        if not self._handles or not 0 <= total <= most:
            return None
        return total / per if per else total


def _visible_handles() -> list[Any]:
    """NVML ignores CUDA_VISIBLE_DEVICES. A MIG slice matches none: it has no figures of its own."""
    handles = [pynvml.nvmlDeviceGetHandleByIndex(n) for n in range(pynvml.nvmlDeviceGetCount())]
    gpus = [(str(n), pynvml.nvmlDeviceGetUUID(gpu), gpu) for n, gpu in enumerate(handles)]
    return choose_visible(gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))
