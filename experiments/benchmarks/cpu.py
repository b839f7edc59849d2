"""The CPU time that a stack's processes use, as the operating system counts it."""

import contextlib
import statistics
from collections.abc import Iterator, Mapping, Sequence

import psutil

from inferenceflow.stack.process import Process

ENGINE = "engine"


@contextlib.contextmanager
def cpu_seconds(
    processes: Sequence[Process], front_end: Process | None = None
) -> Iterator[dict[str, float]]:
    """Yield a dict that, when the block ends, holds each process's CPU seconds, children included.

    `front_end` is a process that runs vLLM. Its children are counted separately, as the engine.
    """
    before = _read(processes, front_end)
    used: dict[str, float] = {}
    yield used
    used |= {name: total - before[name] for name, total in _read(processes, front_end).items()}


def milliseconds_each(runs: Sequence[Mapping[str, float]], requests: int) -> dict[str, float]:
    """Each process's CPU milliseconds per request: the median of the runs, largest first."""
    medians = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    ordered = sorted(medians.items(), key=lambda item: -item[1])
    return {name: 1000 * seconds / requests for name, seconds in ordered}


def describe_cpu(milliseconds: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {each:.2f}" for name, each in milliseconds.items())


def _read(processes: Sequence[Process], front_end: Process | None) -> dict[str, float]:
    totals = {process.name: _with_children(_psutil_process(process)) for process in processes}
    if front_end:
        process = _psutil_process(front_end)
        own = sum(process.cpu_times()[:2])
        totals |= {front_end.name: own, ENGINE: _with_children(process) - own}
    return totals


def _psutil_process(process: Process) -> psutil.Process:
    if not process.pid:
        raise process.failure()
    return psutil.Process(process.pid)


def _with_children(parent: psutil.Process) -> float:
    """CPU seconds of a process tree. Fields three and four hold the time of exited children."""
    total = 0.0
    for process in (parent, *parent.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total
