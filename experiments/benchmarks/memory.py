"""The peak memory of a stack's processes, as Linux itself records it."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from inferenceflow.stack.process import Process


@contextlib.contextmanager
def peak_megabytes(processes: Sequence[Process]) -> Iterator[dict[str, float]]:
    """Yield a dict that, when the block ends, holds the largest peak MB in each process tree."""
    for process in processes:
        for folder in _proc_folders(process):
            with contextlib.suppress(OSError):
                (folder / "clear_refs").write_text("5")  # Resets the recorded peak.
    peaks: dict[str, float] = {}
    yield peaks
    peaks |= {p.name: max(map(_peak, _proc_folders(p))) for p in processes if p.pid}


def _proc_folders(process: Process) -> list[Path]:
    if not process.pid:
        return []
    children = psutil.Process(process.pid).children(recursive=True)
    return [Path(f"/proc/{pid}") for pid in (process.pid, *(child.pid for child in children))]


def _peak(folder: Path) -> float:
    """A process's peak MB, less shared memory, since PostgreSQL's buffers have a fixed size."""
    try:
        sizes = dict(re.findall(r"(\w+):\s+(\d+) kB", (folder / "status").read_text()))
    except OSError:
        return 0
    return (int(sizes.get("VmHWM", 0)) - int(sizes.get("RssShmem", 0))) * 1024 / 10**6
