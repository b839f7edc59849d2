"""What this machine computes with. The answer is needed before torch is loaded."""

import contextlib
import hashlib
import os
import platform
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from workers.messages import SETUP_SEPARATOR
from workers.nvidia import choose_visible, query


def visible_gpus() -> list[str]:
    """The names of the NVIDIA GPUs that this process may use."""
    return [name for _, name in _visible()]


def visible_gpu_uuids() -> list[str]:
    return [uuid for uuid, _ in _visible()]


def _visible() -> list[tuple[str, str]]:
    gpus = [(index, uuid, (uuid, name)) for index, uuid, name in query("index", "uuid", "name")]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen and chosen.startswith("MIG-"):
        return [(chosen.partition(",")[0], f"{name} MIG slice") for _, _, (_, name) in gpus[:1]]
    return choose_visible(gpus, chosen)


def describe(gpus: list[str], engine_setup: Sequence[str] = ()) -> str:
    """A label that is the same only for workers of the same speed, and fits in a heartbeat."""
    text = ", ".join(f"{count} x {name}" for name, count in Counter(gpus).items())
    machine = re.sub(r"[^ -~]", "?", text or f"{_processor()}, {os.cpu_count()} cores")[:180]
    digest = hashlib.sha256(ascii(list(engine_setup)).encode()).hexdigest()[:8]
    return f"{machine}{SETUP_SEPARATOR}{digest}" if engine_setup else machine


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return f"{platform.machine()} CPU"
