"""The peak memory of a stack's processes, as Linux itself records it."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from inferenceflow.stack.process import Process


@contextlib.contextmanager
def peak_megabytes(parts: Sequence[Process]) -> Iterator[dict[str, float]]:
    """Filled in when the block ends: for each part, the highest peak among its processes."""
    for part in parts:
        for folder in _processes(part):
            with contextlib.suppress(OSError):
                (folder / "clear_refs").write_text("5")  # Starts its record anew.
    peaks: dict[str, float] = {}
    yield peaks
    peaks |= {part.name: max(map(_peak, _processes(part))) for part in parts if part.pid}


def _processes(part: Process) -> list[Path]:
    if not part.pid:
        return []
    children = psutil.Process(part.pid).children(recursive=True)
    return [Path(f"/proc/{pid}") for pid in (part.pid, *(child.pid for child in children))]


def _peak(folder: Path) -> float:
    """Without shared memory: PostgreSQL's buffers have a fixed size, however much of it is used."""
    try:
        sizes = dict(re.findall(r"(\w+):\s+(\d+) kB", (folder / "status").read_text()))
    except OSError:
        return 0
    return (int(sizes.get("VmHWM", 0)) - int(sizes.get("RssShmem", 0))) * 1024 / 10**6
