"""Wrappers around the entry points of vLLM's child processes.

The engine core is the worker's child, and starts a child of its own for each GPU that it splits a
model over. Their errors reach only the log, so the wrappers save the first for the worker.
"""

import functools
import logging
import multiprocessing
import os
import signal
import threading
from pathlib import Path
from typing import Any

from workers.engines.vllm.errors import Failure


def run_engine_core(failure_file: Path, *args: Any, **kwargs: Any) -> None:
    from vllm.v1.engine.core import EngineCoreProc
    from vllm.v1.executor.multiproc_executor import WorkerProc

    # Its own process group also shields it from Ctrl-C, so that the worker can drain.
    os.setpgid(0, 0)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    WorkerProc.worker_main = functools.partial(_run_gpu_process, failure_file)
    try:
        EngineCoreProc.run_engine_core(*args, **kwargs)
    except Exception as error:
        Failure.of(error).save(failure_file)
        raise


def _exit_with_parent() -> None:
    """Kills this process group when the worker dies. The core would otherwise keep its GPU."""
    if worker := multiprocessing.parent_process():
        worker.join()
        os.killpg(0, signal.SIGKILL)


def _run_gpu_process(failure_file: Path, *args: Any, **kwargs: Any) -> None:
    """Runs one GPU's process. vLLM catches its errors, so a log filter captures them."""
    from vllm.v1.executor import multiproc_executor

    def save_error(record: logging.LogRecord) -> bool:
        if record.exc_info and (error := record.exc_info[1]):
            Failure.of(error).save(failure_file)
        return True

    multiproc_executor.logger.addFilter(save_error)
    multiproc_executor.WorkerProc.worker_main(*args, **kwargs)
