"""What this machine computes with. The answer is needed before torch is loaded."""

import contextlib
import os
import platform
import re
import subprocess
from collections import Counter
from pathlib import Path


def visible_gpus() -> list[str]:
    """The names of the NVIDIA GPUs that this process may use."""
    command = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return []
    gpus = [line.split(", ", 2) for line in listing.stdout.splitlines() if line.count(", ") >= 2]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return [name for _, _, name in gpus]
    if chosen.startswith("MIG-"):
        return [f"{name} MIG slice" for _, _, name in gpus[:1]]
    return [
        name
        for choice in map(str.strip, chosen.split(","))
        for index, uuid, name in gpus
        if choice == index or (choice.startswith("GPU-") and uuid.startswith(choice))
    ]


def describe(gpus: list[str]) -> str:
    """A label that is the same for machines of the same speed, and fits in a heartbeat."""
    text = ", ".join(f"{count} x {name}" for name, count in Counter(gpus).items())
    return re.sub(r"[^ -~]", "?", text or f"{_processor()}, {os.cpu_count()} cores")[:200]


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return f"{platform.machine()} CPU"
