"""NVIDIA's GPUs and driver, as `nvidia-smi` reports them. It loads no CUDA."""

import importlib.metadata
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

# What the pinned vLLM and torch are built for.
CUDA_VERSION = "13.0"
OLDEST_DRIVER = 580

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Gpu:
    """Its memory is in GB of 2**30 bytes."""

    index: str
    uuid: str
    name: str
    total_gb: float
    free_gb: float
    capability: float | None = None  # Its compute capability.


def query(*fields: str) -> list[list[str]]:
    """A row of these fields for each GPU, or none if `nvidia-smi` is missing or fails."""
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = (line.split(",", len(fields) - 1) for line in listing.stdout.splitlines())
    return [[value.strip() for value in row] for row in rows if len(row) == len(fields)]


def choose_visible(gpus: Sequence[tuple[str, str, _T]], chosen: str | None) -> list[_T]:
    """Applies CUDA_VISIBLE_DEVICES to GPUs that are given with their index and UUID."""
    if chosen is None:
        return [gpu for _, _, gpu in gpus]
    return [
        gpu
        for choice in map(str.strip, chosen.split(","))
        for index, uuid, gpu in gpus
        if choice == index or (choice.startswith("GPU-") and uuid.startswith(choice))
    ]


def measure_gpus(names: Sequence[str]) -> dict[str, Gpu]:
    """The GPUs with these numbers or UUIDs. A MIG slice, which has no figures, is left out."""
    gpus = []
    capabilities = {
        index: float(text)
        for index, text in query("index", "compute_cap")  # Apart: old drivers refuse this field.
        if re.fullmatch(r"\d+\.\d+", text)
    }
    for index, uuid, *memory, name in query("index", "uuid", "memory.total", "memory.free", "name"):
        total, free = (_number(text) for text in memory)
        if total:
            free = total if free is None else free
            gpu = Gpu(index, uuid, name, total / 1024, free / 1024, capabilities.get(index))
            gpus.append((index, uuid, gpu))
    return {name: gpu for name in names for gpu in choose_visible(gpus, name)}


def driver_version() -> str | None:
    versions = (version for (version,) in query("driver_version"))
    return next((each for each in versions if re.fullmatch(r"\d+(\.\d+)+", each)), None)


def driver_problem() -> str | None:
    """One sentence, if the driver is known to be too old for the engine."""
    version = driver_version()
    if not version or int(version.partition(".")[0]) >= OLDEST_DRIVER or _runs_on_older_drivers():
        return None
    return (
        f"The NVIDIA driver is {version}, but vLLM is built for CUDA {CUDA_VERSION}, which needs "
        f"driver {OLDEST_DRIVER} or later: upgrade the driver."
    )


def _runs_on_older_drivers() -> bool:
    """With NVIDIA's forward compatibility libraries, or with a torch that is built for CUDA 12."""
    is_enabled = os.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").lower() in ("1", "true")
    if is_enabled or "/compat" in os.environ.get("LD_LIBRARY_PATH", ""):
        return True
    return any("+cu12" in each.version for each in importlib.metadata.distributions(name="torch"))


def _number(text: str) -> float | None:
    """Of a value such as `24564 MiB`. What the GPU does not report is `[N/A]`."""
    found = re.match(r"\d+", text)
    return float(found[0]) if found else None
