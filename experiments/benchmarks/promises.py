"""Promises under overload, and a newcomer behind a large backlog, on the simulated engine."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import openai
from django.conf import settings

from billing.models import Posting
from experiments.benchmarks import batches
from experiments.benchmarks.harness import Harness, connected_stack, start_workers
from experiments.output import Say
from inferenceflow.operations.calibration import Calibration
from inferenceflow.stack.options import StackOptions, default_model
from scheduling.catalog.served_models import register_model
from scheduling.models import Job

SPEED = 4000  # Output tokens a second.
WINDOW_SECONDS = 60
MAX_TOKENS = 128
TENANTS = 4
HISTORY_LINES = 300
OFFERED_JOBS = 32
_MEAN_OUTPUT = (MAX_TOKENS + 1) / 2


@dataclass(frozen=True, slots=True, kw_only=True)
class Overload:
    engine: str = "simulated"
    offered_jobs: int
    accepted_jobs: int
    late_jobs: int
    capacity_promised: float  # Accepted output over the worker's capacity until the deadline.
    postings_of_refused_jobs: int
    newcomer_seconds: float


def measure(model_name: str | None, say: Say) -> Overload:
    options = StackOptions(engine="simulated", simulated_speed=SPEED)
    prompts = (f"Prompt {number}" for number in itertools.count())
    with connected_stack(options) as stack:
        model = register_model(model_name or default_model())
        with start_workers(stack, model, options) as harness:
            Calibration(model, seconds=20, say=say).run()
            say("Giving each tenant a history")
            customers = [batches.new_customer(stack) for _ in range(TENANTS)]
            history = [_send(harness, customer, prompts, HISTORY_LINES) for customer in customers]
            batches.wait_for_end(harness, history)
            say("Offering twice the strict work that fits")
            jobs = _overload(harness, customers, prompts)
            say("Sending ten lines behind twenty large jobs")
            newcomer = _newcomer(harness, customers[0], prompts)
            accepted = [job for job in jobs if job.hold_id]
            refused = [job.public_id for job in jobs if not job.hold_id]
            postings = Posting.objects.filter(hold__reference__in=refused)
            return Overload(
                offered_jobs=len(jobs),
                accepted_jobs=len(accepted),
                late_jobs=sum(batches.seconds_taken(job) > WINDOW_SECONDS for job in accepted),
                capacity_promised=sum(j.output_tokens for j in accepted) / (SPEED * WINDOW_SECONDS),
                postings_of_refused_jobs=postings.count(),
                newcomer_seconds=batches.seconds_taken(newcomer),
            )


def _overload(
    harness: Harness, customers: Sequence[openai.OpenAI], prompts: Iterator[str]
) -> list[Job]:
    fits = settings.PROMISE_SHARE * SPEED * WINDOW_SECONDS / _MEAN_OUTPUT
    lines = round(2 * fits / OFFERED_JOBS)
    strict = {"strict": True, "window": f"{WINDOW_SECONDS}s"}
    senders = itertools.islice(itertools.cycle(customers), OFFERED_JOBS)
    jobs = [_send(harness, customer, prompts, lines, **strict) for customer in senders]
    return batches.wait_for_end(harness, jobs)


def _newcomer(harness: Harness, regular: openai.OpenAI, prompts: Iterator[str]) -> Job:
    for _ in range(20):
        _send(harness, regular, prompts, 2000)
    harness.wait_for(lambda: not Job.objects.filter(status=Job.Status.VALIDATING).exists())
    job = _send(harness, batches.new_customer(harness.stack), prompts, 10)
    return batches.wait_for_end(harness, [job])[0]


def _send(
    harness: Harness, customer: openai.OpenAI, prompts: Iterator[str], lines: int, **options: Any
) -> Job:
    taken = itertools.islice(prompts, lines)
    content = batches.chat_lines(harness.model.name, taken, max_tokens=MAX_TOKENS)
    return batches.submit(customer, content, **options)
