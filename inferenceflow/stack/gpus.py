"""Lists this machine's GPUs without loading CUDA, and divides them among workers."""

import os
import re
from collections.abc import Sequence

from inferenceflow.stack.errors import StackError
from workers.nvidia import find_gpus

_SETS_PARALLELISM = re.compile(r"(--(tensor|pipeline|data).parallel.size|-[tpd]p|--config)\b")


def visible_gpus() -> list[str]:
    """Return the visible GPUs, named as in CUDA_VISIBLE_DEVICES."""
    gpus, chosen = find_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if not gpus or chosen is None:
        return [gpu.index for gpu in gpus]
    return [gpu for gpu in chosen.replace(",", " ").split() if gpu != "-1"]


def check_present(wanted: Sequence[str], visible: Sequence[str]) -> None:
    """Raise if a wanted GPU index is not visible. UUIDs pass: they may name MIG slices."""
    for gpu in wanted:
        if gpu.isdecimal() and gpu not in visible:
            found = f"choose from {', '.join(visible)}" if visible else "it has none; drop --gpus"
            raise StackError(f"This machine offers no GPU {gpu}: {found}.")


def divide_gpus(gpus: Sequence[str], workers: int) -> list[Sequence[str]]:
    """Return each worker's GPUs: equal contiguous groups, or round-robin if there are too few."""
    if not gpus or not workers:
        return [[]] * workers
    each = max(1, len(gpus) // workers)
    starts = (worker * each % len(gpus) for worker in range(workers))
    return [gpus[start : start + each] for start in starts]


def with_parallelism(engine_args: Sequence[str], gpus: Sequence[str]) -> tuple[str, ...]:
    """Add a tensor parallel size if none is set, since vLLM would use only the first GPU."""
    if len(gpus) < 2 or any(map(_SETS_PARALLELISM.match, engine_args)):
        return tuple(engine_args)
    return (*engine_args, f"--tensor-parallel-size={len(gpus)}")
