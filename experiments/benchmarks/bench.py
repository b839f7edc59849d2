"""A scratch stack that this process's own models and services act on."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import environ
import msgspec
import openai
from celery import current_app
from django.db import connection
from django.test import override_settings

from billing.errors import DomainError
from inferenceflow.stack.options import Model, StackOptions
from inferenceflow.stack.part import Part
from inferenceflow.stack.scratch import scratch_stack
from inferenceflow.stack.services import gpu_workers
from inferenceflow.stack.stack import Stack
from scheduling.fleet.workers import ready_workers
from scheduling.models import Job, ServedModel, Worker

PATIENCE_SECONDS = 3600
POLL_SECONDS = 0.25  # Seldom, since the engine may share this machine's cores.


@contextlib.contextmanager
def connected_stack(options: StackOptions) -> Iterator[Stack]:
    """With no worker yet. Only for a command that has no other database."""
    with scratch_stack(replace(options, workers=0, model=None)) as stack:
        connection.settings_dict.update(environ.Env.db_url_config(stack.env["DATABASE_URL"]))
        redis_url = stack.env["REDIS_URL"]
        current_app.conf.update(broker_url=redis_url)
        joined = override_settings(MEDIA_ROOT=stack.env["STORAGE_ROOT"], WORKER_REDIS_URL=redis_url)
        with joined, contextlib.closing(connection):
            yield stack


@dataclass(frozen=True, slots=True)
class Bench:
    """One worker that is never started again, as a restart would spoil a measurement."""

    stack: Stack
    model: ServedModel
    part: Part

    @property
    def worker(self) -> Worker:
        return self.model.workers.get(name=self.part.name)

    def complete(self, bodies: Sequence[dict[str, Any]]) -> Job:
        """Runs one batch of completions, sent as a customer would."""
        lines = [
            {"custom_id": str(n), "body": {"model": self.model.name, **body}}
            for n, body in enumerate(bodies)
        ]
        with openai.OpenAI(base_url=self.stack.base_url, api_key=self.stack.api_key) as client:
            content = msgspec.json.Encoder().encode_lines(lines)
            file = client.files.create(file=content, purpose="batch")
            batch = client.batches.create(
                input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
            )
            job = Job.objects.filter(public_id=batch.id)
            self.wait_for(job.exclude(status__in=Job.ACTIVE).exists)
            batch = client.batches.retrieve(batch.id)
        if not batch.request_counts or batch.request_counts.completed != len(lines):
            raise DomainError(
                f"Not every request was answered: {batch.errors or batch.model_extra}."
            )
        return job.get()

    def wait_for(self, done: Callable[[], bool]) -> None:
        give_up_at = time.monotonic() + PATIENCE_SECONDS
        while not done():
            if self.part.exit_code is not None:
                raise DomainError(f"The worker ended: {self.part.last_words()}")
            if time.monotonic() > give_up_at:
                raise DomainError("One step of the benchmark took over an hour: give it less work.")
            time.sleep(POLL_SECONDS)


@contextlib.contextmanager
def bench_of(stack: Stack, model: ServedModel, options: StackOptions) -> Iterator[Bench]:
    served = Model(model.name, model.name)
    (part,) = gpu_workers(stack.home, stack.env, replace(options, workers=1), served)
    known = model.workers.filter(name=part.name).values_list("generation", flat=True)
    newer = {"name": part.name, "generation__gt": known.first() or 0}
    with part:
        bench = Bench(stack, model, part)
        bench.wait_for(lambda: ready_workers().filter(**newer).exists())
        yield bench
