"""The worker's GPUs and its hardware label, which are needed before torch is loaded."""

import contextlib
import hashlib
import os
import platform
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from workers.messages import SETUP_SEPARATOR
from workers.nvidia import Gpu, find_gpus


def visible_gpus() -> list[Gpu]:
    """The NVIDIA GPUs that this process may use. A MIG slice is named after the first GPU."""
    devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if devices and devices.startswith("MIG-"):
        uuid = devices.partition(",")[0]
        return [Gpu(gpu.index, uuid, f"{gpu.name} MIG slice", 0, 0) for gpu in find_gpus()[:1]]
    return find_gpus(devices)


def describe(gpus: list[str], engine_setup: Sequence[str] = ()) -> str:
    """The hardware label. Stored speeds are keyed by it, so its format must not change."""
    text = ", ".join(f"{count} x {name}" for name, count in Counter(gpus).items())
    machine = re.sub(r"[^ -~]", "?", text or f"{_processor()}, {os.cpu_count()} cores")[:180]
    digest = hashlib.sha256(ascii(list(engine_setup)).encode()).hexdigest()[:8]
    return f"{machine}{SETUP_SEPARATOR}{digest}" if engine_setup else machine


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return f"{platform.machine()} CPU"
