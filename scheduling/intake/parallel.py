"""A parallel `map` over a file's chunks, in processes that are forked for that file.

Forked processes start in milliseconds and share the loaded tokenizer. Only a single-threaded
process can fork safely, so this is off until such a process calls `use_all_cores`.
"""

import gc
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import chain, islice
from typing import Any, NoReturn, TypeVar

from celery.platforms import set_pdeathsig  # type: ignore[attr-defined]
from django.db import connection

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_PROCESSES = 16  # The parent, which reads and stores every chunk, cannot feed more.
_processes = 1
_function: Callable[[Any], Any]  # What a forked process applies to each item.


def use_all_cores() -> None:
    """Use a process for each core in the CPU affinity mask. Call it before any tokenizing."""
    global _processes
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    _processes = min(cores or 1, _MAX_PROCESSES)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads would not survive a fork.


def process_count() -> int:
    return _processes


def map_in_order(
    function: Callable[[Item], Result], items: Iterator[Item]
) -> Generator[Result, None, None]:
    """Like `map`, reading only a few items ahead. `function` must not use the database."""
    first = list(islice(items, _processes))
    if (processes := len(first)) < 2:
        yield from map(function, chain(first, items))
        return
    fork = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(processes, fork, _prepare_process, (function,))
    try:
        pending: deque[Future[Result]] = deque()
        for item in chain(first, items):
            pending.append(pool.submit(_apply, item))
            if len(pending) > 2 * processes:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _prepare_process(function: Callable[[Any], Any]) -> None:
    """Set up a forked process. It inherits `function`, so only items and results are pickled."""
    global _function
    _function = function
    connection.execute_wrappers.append(_refuse_query)
    set_pdeathsig("SIGKILL")  # An orphan would keep its parent's connection and locks.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()  # A collection would copy every page that it shares with its parent.


def _apply(item: Any) -> Any:
    return _function(item)


def _refuse_query(*_: object) -> NoReturn:
    raise RuntimeError("a forked process must not use its parent's database connection")
