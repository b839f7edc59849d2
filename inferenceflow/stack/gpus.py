"""This machine's GPUs, found without loading CUDA."""

import os
import subprocess
from collections.abc import Sequence


def visible_gpus() -> list[str]:
    """Each as CUDA_VISIBLE_DEVICES names it."""
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        found = subprocess.check_output(query, text=True, stderr=subprocess.DEVNULL, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return []
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return [str(index) for index, _ in enumerate(found.split())]
    return [gpu for gpu in chosen.replace(",", " ").split() if gpu != "-1"]


def share_out(gpus: Sequence[str], workers: int) -> list[Sequence[str]]:
    """Each worker's GPUs: equal shares of neighbours, or one each in turn if there are too few."""
    if not gpus or not workers:
        return [[]] * workers
    each = max(1, len(gpus) // workers)
    starts = (worker * each % len(gpus) for worker in range(workers))
    return [gpus[start : start + each] for start in starts]
