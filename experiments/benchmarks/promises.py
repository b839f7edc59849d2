"""Promises under overload, and a newcomer behind a large backlog, on the simulated engine."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import openai
from django.conf import settings

from billing.models import Posting
from experiments.benchmarks.batches import (
    chat_lines,
    new_customer,
    seconds_taken,
    submit,
    when_ended,
)
from experiments.benchmarks.bench import Bench, bench_of, connected_stack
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
    capacity_promised: float  # Their real output, over what the worker can make in the window.
    postings_of_refused_jobs: int
    newcomer_seconds: float


def measure(model_name: str | None, say: Callable[[str], None]) -> Overload:
    options = StackOptions(engine="simulated", simulated_speed=SPEED)
    prompts = (f"Prompt {number}" for number in itertools.count())
    with connected_stack(options) as stack:
        model = register_model(model_name or default_model())
        with bench_of(stack, model, options) as bench:
            Calibration(model, seconds=20, say=say).run()
            say("Giving each tenant a history")
            customers = [new_customer(stack) for _ in range(TENANTS)]
            when_ended(
                bench, [_send(bench, customer, prompts, HISTORY_LINES) for customer in customers]
            )
            say("Offering twice the strict work that fits")
            jobs = _overload(bench, customers, prompts)
            say("Sending ten lines behind twenty large jobs")
            newcomer = _newcomer(bench, customers[0], prompts)
            accepted = [job for job in jobs if job.hold_id]
            refused = [job.public_id for job in jobs if not job.hold_id]
            return Overload(
                offered_jobs=len(jobs),
                accepted_jobs=len(accepted),
                late_jobs=sum(seconds_taken(job) > WINDOW_SECONDS for job in accepted),
                capacity_promised=sum(j.output_tokens for j in accepted) / (SPEED * WINDOW_SECONDS),
                postings_of_refused_jobs=Posting.objects.filter(
                    hold__reference__in=refused
                ).count(),
                newcomer_seconds=seconds_taken(newcomer),
            )


def _overload(
    bench: Bench, customers: Sequence[openai.OpenAI], prompts: Iterator[str]
) -> list[Job]:
    fits = settings.PROMISE_SHARE * SPEED * WINDOW_SECONDS / _MEAN_OUTPUT
    lines = round(2 * fits / OFFERED_JOBS)
    strict = {"strict": True, "window": f"{WINDOW_SECONDS}s"}
    senders = itertools.islice(itertools.cycle(customers), OFFERED_JOBS)
    return when_ended(
        bench, [_send(bench, customer, prompts, lines, **strict) for customer in senders]
    )


def _newcomer(bench: Bench, regular: openai.OpenAI, prompts: Iterator[str]) -> Job:
    for _ in range(20):
        _send(bench, regular, prompts, 2000)
    bench.wait_for(lambda: not Job.objects.filter(status=Job.Status.VALIDATING).exists())
    return when_ended(bench, [_send(bench, new_customer(bench.stack), prompts, 10)])[0]


def _send(
    bench: Bench, customer: openai.OpenAI, prompts: Iterator[str], lines: int, **options: Any
) -> Job:
    prompted = itertools.islice(prompts, lines)
    return submit(
        customer, chat_lines(bench.model.name, prompted, max_tokens=MAX_TOKENS), **options
    )
