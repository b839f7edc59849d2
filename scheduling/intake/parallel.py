"""Work on a file's chunks, spread over processes that are forked for that file.

Forked, they start in milliseconds and share the loaded tokenizer. Only a process with one thread
may safely fork, so this is off until such a process turns it on.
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

_MOST_PROCESSES = 16  # The parent, which reads and stores every chunk, cannot feed more.
_processes = 1
_function: Callable[[Any], Any]  # In a forked process, what it does with each item.


def use_all_cores() -> None:
    """Those that this process may run on. Call it before anything is tokenized."""
    global _processes
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    _processes = min(cores or 1, _MOST_PROCESSES)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads would not survive a fork.


def map_in_order(
    function: Callable[[Item], Result], items: Iterator[Item]
) -> Generator[Result, None, None]:
    """Like `map`, and only a few items ahead. `function` must not use the database."""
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
    """`function` is inherited with all that it refers to. Only items and results are pickled."""
    global _function
    _function = function
    connection.execute_wrappers.append(_refuse_query)
    set_pdeathsig("SIGKILL")  # Or it would keep its parent's connection, and so its locks.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()  # A collection would copy every page that it shares with its parent.


def _apply(item: Any) -> Any:
    return _function(item)


def _refuse_query(*_: object) -> NoReturn:
    raise RuntimeError("a forked process must not use its parent's database connection")
