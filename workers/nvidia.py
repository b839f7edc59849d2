"""NVIDIA GPUs and their driver, read through NVML without loading CUDA."""

import contextlib
import importlib.metadata
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pynvml

# What the pinned vLLM and torch are built for.
CUDA_VERSION = "13.0"
OLDEST_DRIVER = 580


@dataclass(frozen=True, slots=True)
class Gpu:
    index: str
    uuid: str
    name: str
    total_gb: float  # In units of 2**30 bytes. 0 if the GPU does not report its memory.
    free_gb: float
    capability: float | None = None  # Its compute capability.


@contextlib.contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def read_gpus() -> list[Gpu]:
    """Every GPU of this machine. Raises NVMLError if the driver is missing or broken."""
    with _nvml():
        return [_read_gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]


def _read_gpu(index: int) -> Gpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    total_gb, free_gb, capability = 0.0, 0.0, None
    with contextlib.suppress(pynvml.NVMLError):  # As with MIG, or with unified memory.
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        total_gb, free_gb = memory.total / 2**30, memory.free / 2**30
    with contextlib.suppress(pynvml.NVMLError):
        capability = float("{}.{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(handle)))
    uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
    return Gpu(str(index), uuid, name.strip(), total_gb, free_gb, capability)


def find_gpus(devices: str | None = None) -> list[Gpu]:
    """The GPUs that a CUDA_VISIBLE_DEVICES value names, or all. Empty without a working driver."""
    try:
        gpus = read_gpus()
    except pynvml.NVMLError:
        return []
    return gpus if devices is None else _select(gpus, devices)


def _select(gpus: Sequence[Gpu], devices: str) -> list[Gpu]:
    return [
        gpu
        for device in map(str.strip, devices.split(","))
        for gpu in gpus
        if device == gpu.index or (device.startswith("GPU-") and gpu.uuid.startswith(device))
    ]


def measure_gpus(names: Sequence[str]) -> dict[str, Gpu]:
    """The GPUs with these indexes or UUID prefixes, except MIG slices and any of unknown memory."""
    gpus = [gpu for gpu in find_gpus() if gpu.total_gb]
    return {name: gpu for name in names for gpu in _select(gpus, name)}


def driver_version() -> str | None:
    with contextlib.suppress(pynvml.NVMLError), _nvml():
        return str(pynvml.nvmlSystemGetDriverVersion())
    return None


def driver_problem() -> str | None:
    """An error message, if the driver is known to be too old for the engine."""
    version = driver_version()
    if not version or int(version.partition(".")[0]) >= OLDEST_DRIVER or _runs_on_older_drivers():
        return None
    return (
        f"The NVIDIA driver is {version}, but vLLM is built for CUDA {CUDA_VERSION}, which needs "
        f"driver {OLDEST_DRIVER} or later: upgrade the driver."
    )


def _runs_on_older_drivers() -> bool:
    """Whether NVIDIA's forward compatibility libraries are in use, or torch is for CUDA 12."""
    is_enabled = os.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").lower() in ("1", "true")
    if is_enabled or "/compat" in os.environ.get("LD_LIBRARY_PATH", ""):
        return True
    return any("+cu12" in each.version for each in importlib.metadata.distributions(name="torch"))
