"""Starts a temporary stack and its workers, and points this process's Django at it."""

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

TIMEOUT_SECONDS = 3600
POLL_SECONDS = 0.25  # Infrequent, since the engine may share this machine's cores.


@contextlib.contextmanager
def connected_stack(options: StackOptions) -> Iterator[Stack]:
    """Start a stack with fsync on and no workers. It replaces this process's database settings."""
    with scratch_stack(replace(options, workers=0, model=None), durable=True) as stack:
        connection.settings_dict.update(environ.Env.db_url_config(stack.env["DATABASE_URL"]))
        redis_url = stack.env["REDIS_URL"]
        current_app.conf.update(broker_url=redis_url)
        joined = override_settings(MEDIA_ROOT=stack.env["STORAGE_ROOT"], WORKER_REDIS_URL=redis_url)
        with joined, contextlib.closing(connection):
            yield stack


@dataclass(frozen=True, slots=True)
class Harness:
    """A stack and the workers under test. They are never restarted, which would skew timings."""

    stack: Stack
    model: ServedModel
    processes: list[Process]

    @property
    def worker(self) -> Worker:
        return self.model.workers.get(name=self.processes[0].name)

    @property
    def all_processes(self) -> list[Process]:
        return [*self.stack.processes.values(), *self.processes]

    def wait_for(self, done: Callable[[], bool], poll_seconds: float = POLL_SECONDS) -> None:
        wait_while_running(self.processes, done, poll_seconds)


def wait_while_running(
    processes: Sequence[Process], done: Callable[[], bool], poll_seconds: float = POLL_SECONDS
) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not done():
        for process in processes:
            if process.exit_code is not None:
                raise DomainError(f"{process.name} ended: {process.last_log_line()}")
        if time.monotonic() > deadline:
            raise DomainError("One step of the benchmark took over an hour: give it less work.")
        time.sleep(poll_seconds)


def start_workers(
    stack: Stack, model: ServedModel, options: StackOptions
) -> contextlib.AbstractContextManager[Harness]:
    processes = gpu_workers(stack.home, stack.env, options, Model(model.name, model.name))
    return start_processes(stack, model, processes, workers=len(processes))


@contextlib.contextmanager
def start_processes(
    stack: Stack, model: ServedModel, processes: list[Process], *, workers: int
) -> Iterator[Harness]:
    """Start the processes, and wait until that many workers are ready."""
    started = model.workers.filter(starts__started_at__gte=timezone.now())
    try:
        for process in processes:
            process.start()
        harness = Harness(stack, model, processes)
        harness.wait_for(lambda: ready_workers().filter(pk__in=started).count() == workers)
        yield harness
    finally:
        stop_together(processes)
