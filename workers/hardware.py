"""What this machine computes with. The answer is needed before torch is loaded."""

import contextlib
import hashlib
import os
import platform
import re
import subprocess
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from workers.messages import SETUP_MARK

Gpu = TypeVar("Gpu")


def visible_gpus() -> list[str]:
    """The names of the NVIDIA GPUs that this process may use."""
    command = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return []
    gpus = [line.split(", ", 2) for line in listing.stdout.splitlines() if line.count(", ") >= 2]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen and chosen.startswith("MIG-"):
        return [f"{name} MIG slice" for _, _, name in gpus[:1]]
    return choose_visible([(index, uuid, name) for index, uuid, name in gpus], chosen)


def choose_visible(gpus: Sequence[tuple[str, str, Gpu]], chosen: str | None) -> list[Gpu]:
    """Applies CUDA_VISIBLE_DEVICES to GPUs that are given with their index and UUID."""
    if chosen is None:
        return [gpu for _, _, gpu in gpus]
    return [
        gpu
        for choice in map(str.strip, chosen.split(","))
        for index, uuid, gpu in gpus
        if choice == index or (choice.startswith("GPU-") and uuid.startswith(choice))
    ]


def describe(gpus: list[str], engine_setup: Sequence[str] = ()) -> str:
    """A label that is the same only for workers of the same speed, and fits in a heartbeat."""
    text = ", ".join(f"{count} x {name}" for name, count in Counter(gpus).items())
    machine = re.sub(r"[^ -~]", "?", text or f"{_processor()}, {os.cpu_count()} cores")[:180]
    digest = hashlib.sha256(ascii(list(engine_setup)).encode()).hexdigest()[:8]
    return f"{machine}{SETUP_MARK}{digest}" if engine_setup else machine


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return f"{platform.machine()} CPU"
