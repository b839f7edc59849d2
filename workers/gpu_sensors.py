"""Utilisation, memory and power of the visible GPUs, through NVML."""

import os
from collections.abc import Callable
from typing import Any

import pynvml

from workers.messages import MAX_GPU_BYTES, MAX_GPU_WATTS
from workers.nvidia import find_gpus


class GpuSensors:
    """Reads GPU metrics. NVML can block on a faulty GPU, so call this off the asyncio loop."""

    def __init__(self, count: int | None = None) -> None:
        """Watches the first `count` of the visible GPUs, or all. A MIG slice has no metrics."""
        gpus = find_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))[:count]
        try:
            pynvml.nvmlInit()
            self._handles = [pynvml.nvmlDeviceGetHandleByIndex(int(gpu.index)) for gpu in gpus]
        except pynvml.NVMLError:
            self._handles = []

    def read(self) -> dict[str, Any]:
        """The GPU fields of `Telemetry`. Utilisation is a mean, and the others are sums."""
        percent, memory = 100 * len(self._handles), pynvml.nvmlDeviceGetMemoryInfo
        rates, milliwatts = pynvml.nvmlDeviceGetUtilizationRates, pynvml.nvmlDeviceGetPowerUsage
        return {
            "gpu_utilization": self._sum(lambda gpu: rates(gpu).gpu, most=percent, per=percent),
            "gpu_memory_used_bytes": self._sum(lambda gpu: memory(gpu).used, most=MAX_GPU_BYTES),
            "gpu_memory_total_bytes": self._sum(lambda gpu: memory(gpu).total, most=MAX_GPU_BYTES),
            "gpu_power_watts": self._sum(milliwatts, most=MAX_GPU_WATTS * 1000, per=1000),
        }

    def _sum(self, sensor: Callable[[Any], int], *, most: int, per: int = 0) -> float | None:
        """The sum over the GPUs, divided by `per`. None if any fails: a partial sum misleads."""
        try:
            total = sum(map(sensor, self._handles))
        except pynvml.NVMLError:
            return None
        # A value out of bounds would make the control plane drop the whole heartbeat.
        if not self._handles or not 0 <= total <= most:
            return None
        return total / per if per else total
