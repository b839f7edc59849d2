"""The control worker: a Celery worker for each queue, all forked from one loaded process.

Forking after the imports lets them share that memory, and start in the time of one.
"""

import gc
import importlib
import logging
import multiprocessing
import os
import signal
import time
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

from celery import bootsteps
from celery.platforms import set_pdeathsig  # type: ignore[attr-defined]
from django.conf import settings
from django.db import Error, close_old_connections

from inferenceflow.celery import app
from inferenceflow.cli.django_commands import require_settings
from scheduling.intake.parallel import use_all_cores
from scheduling.queues import Queue

logger = logging.getLogger(__name__)

_PERIODIC_THREADS = 4  # A provider's API or the reconciliation may hold one for a long time.
_RESTART_SECONDS = 1
_PRELOAD_SECONDS = 3
_WORKER_MODULES = ("celery.bin.celery", "celery.apps.worker", "kombu.transport.redis")


@dataclass(frozen=True, slots=True)
class CeleryWorker:
    name: str
    queue: str
    threads: int | None  # None: tasks run in the main thread, and so may fork.


def celery_workers() -> list[CeleryWorker]:
    def threaded(queue: Queue, threads: int) -> CeleryWorker:
        return CeleryWorker(f"control-{queue}", queue.celery_name, threads)

    small, large = settings.CONTROL_CONCURRENCY, max(1, settings.CONTROL_CONCURRENCY - 2)
    return [
        CeleryWorker("control", settings.CELERY_TASK_DEFAULT_QUEUE, _PERIODIC_THREADS),
        threaded(Queue.SMALL_INPUTS, small),
        threaded(Queue.SMALL_RESULTS, small),
        threaded(Queue.LARGE_RESULTS, large),
        *(
            CeleryWorker(f"control-{Queue.LARGE_INPUTS}-{n}", Queue.LARGE_INPUTS.celery_name, None)
            for n in range(1, large + 1)
        ),
    ]


def run_control_worker() -> None:
    """Run the Celery workers until SIGTERM or SIGINT, restarting any that exits."""
    _load()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    running: dict[CeleryWorker, BaseProcess] = {}
    try:
        for worker in celery_workers():
            running[worker] = _start(worker)
        while wait([process.sentinel for process in running.values()]):
            time.sleep(_RESTART_SECONDS)
            for worker, process in running.items():
                if (code := process.exitcode) is not None:
                    logger.error("%s ended with code %d; starting it again", worker.name, code)
                    running[worker] = _start(worker)
    except KeyboardInterrupt:
        pass
    finally:
        for process in running.values():
            process.terminate()  # A warm shutdown: running tasks finish.
        for process in running.values():
            process.join()


def _load() -> None:
    require_settings()
    os.environ["CELERY_SKIP_CHECKS"] = "true"
    app.loader.import_default_modules()
    for module in _WORKER_MODULES:
        importlib.import_module(module)
    gc.freeze()  # A collection writes to every object that it visits, which would copy its page.


def _start(worker: CeleryWorker) -> BaseProcess:
    process = multiprocessing.get_context("fork").Process(target=_work, args=[worker])
    process.start()
    return process


def _work(worker: CeleryWorker) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    set_pdeathsig("SIGKILL")
    if worker.threads:
        pool = ["--pool=threads", f"--concurrency={worker.threads}"]
    else:
        pool = ["--pool=solo", "--concurrency=1"]
        use_all_cores()
        app.steps["consumer"].add(_PreloadTokenizers)
    app.start(
        [
            *("--quiet", "worker", f"--hostname={worker.name}@%h", f"--queues={worker.queue}"),
            *(*pool, "--without-gossip", "--without-mingle"),
        ]
    )


class _PreloadTokenizers(bootsteps.StartStopStep):
    """Preloads tokenizers between tasks. A timer, since a task cannot target one process."""

    _timer: Any = None

    def start(self, parent: Any) -> None:
        self._timer = parent.timer.call_repeatedly(_PRELOAD_SECONDS, self._preload)

    def stop(self, parent: Any) -> None:
        if self._timer:
            self._timer.cancel()

    def _preload(self) -> None:
        from scheduling.intake.preloading import preload_tokenizers  # It needs Django set up.

        try:
            preload_tokenizers()
        except Error:  # The periodic tasks report an outage.
            close_old_connections()
