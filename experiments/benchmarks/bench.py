"""A scratch stack that this process's own models and services act on."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import environ
from celery import current_app
from django.db import connection
from django.test import override_settings
from django.utils import timezone

from billing.errors import DomainError
from inferenceflow.stack.options import Model, StackOptions
from inferenceflow.stack.process import Process, stop_together
from inferenceflow.stack.scratch import scratch_stack
from inferenceflow.stack.services import gpu_workers
from inferenceflow.stack.stack import Stack
from scheduling.fleet.workers import ready_workers
from scheduling.models import ServedModel, Worker

PATIENCE_SECONDS = 3600
POLL_SECONDS = 0.25  # Seldom, since the engine may share this machine's cores.


@contextlib.contextmanager
def connected_stack(options: StackOptions) -> Iterator[Stack]:
    """With no worker yet, and fsync on. Only for a command that has no other database."""
    with scratch_stack(replace(options, workers=0, model=None), durable=True) as stack:
        connection.settings_dict.update(environ.Env.db_url_config(stack.env["DATABASE_URL"]))
        redis_url = stack.env["REDIS_URL"]
        current_app.conf.update(broker_url=redis_url)
        joined = override_settings(MEDIA_ROOT=stack.env["STORAGE_ROOT"], WORKER_REDIS_URL=redis_url)
        with joined, contextlib.closing(connection):
            yield stack


@dataclass(frozen=True, slots=True)
class Bench:
    """Workers that are never started again, as a restart would spoil a measurement."""

    stack: Stack
    model: ServedModel
    processes: list[Process]

    @property
    def worker(self) -> Worker:
        return self.model.workers.get(name=self.processes[0].name)

    def wait_for(self, done: Callable[[], bool], poll_seconds: float = POLL_SECONDS) -> None:
        wait_while_running(self.processes, done, poll_seconds)


def wait_while_running(
    processes: Sequence[Process], done: Callable[[], bool], poll_seconds: float = POLL_SECONDS
) -> None:
    give_up_at = time.monotonic() + PATIENCE_SECONDS
    while not done():
        for process in processes:
            if process.exit_code is not None:
                raise DomainError(f"{process.name} ended: {process.last_log_line()}")
        if time.monotonic() > give_up_at:
            raise DomainError("One step of the benchmark took over an hour: give it less work.")
        time.sleep(poll_seconds)


def bench_of(
    stack: Stack, model: ServedModel, options: StackOptions
) -> contextlib.AbstractContextManager[Bench]:
    processes = gpu_workers(stack.home, stack.env, options, Model(model.name, model.name))
    return started_bench(stack, model, processes, workers=len(processes))


@contextlib.contextmanager
def started_bench(
    stack: Stack, model: ServedModel, processes: list[Process], *, workers: int
) -> Iterator[Bench]:
    """Starts the processes, and waits until they have made that many workers ready."""
    started = model.workers.filter(starts__started_at__gte=timezone.now())
    try:
        for process in processes:
            process.start()
        bench = Bench(stack, model, processes)
        bench.wait_for(lambda: ready_workers().filter(pk__in=started).count() == workers)
        yield bench
    finally:
        stop_together(processes)
