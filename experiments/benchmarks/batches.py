"""Builds the benchmarks' batches, and submits them through the public API."""

import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import openai

from billing import tenants
from billing.errors import DomainError
from billing.models import Tenant
from billing.money import MICRO_PER_USD
from experiments.benchmarks.harness import Harness
from inferenceflow.stack.stack import Stack
from scheduling.models import Job


def new_customer(stack: Stack) -> openai.OpenAI:
    return openai.OpenAI(base_url=stack.base_url, api_key=tenants.issue_key(new_tenant()))


def new_tenant() -> Tenant:
    """Create a tenant with no history and its own prefix-cache salt."""
    return tenants.create_tenant(f"t-{uuid.uuid4().hex}", credit_micro_usd=1000 * MICRO_PER_USD)


def chat_lines(model: str, prompts: Iterable[str], **parameters: Any) -> Iterator[bytes]:
    bodies = ({"messages": [{"role": "user", "content": p}], **parameters} for p in prompts)
    return batch_lines(model, Job.Endpoint.CHAT, bodies)


def batch_lines(model: str, endpoint: str, bodies: Iterable[dict[str, Any]]) -> Iterator[bytes]:
    for number, body in enumerate(bodies):
        line = {"custom_id": str(number), "method": "POST", "url": endpoint}
        yield msgspec.json.encode(line | {"body": {"model": model, **body}}) + b"\n"


def submit(
    customer: openai.OpenAI,
    lines: Iterable[bytes],
    *,
    endpoint: Any = Job.Endpoint.CHAT,
    window: Any = "24h",
    strict: bool = False,
) -> Job:
    with tempfile.TemporaryFile() as content:
        content.writelines(lines)
        content.seek(0)
        file = customer.files.create(file=("benchmark.jsonl", content), purpose="batch")
    batch = customer.batches.create(
        input_file_id=file.id,
        endpoint=endpoint,
        completion_window=window,
        metadata={"admission": "strict"} if strict else None,
    )
    return Job.objects.get(public_id=batch.id)


def wait_for_end(harness: Harness, jobs: Sequence[Job]) -> list[Job]:
    rows = Job.objects.filter(pk__in=[job.pk for job in jobs])
    harness.wait_for(lambda: not rows.filter(status__in=Job.ACTIVE).exists())
    return list(rows.order_by("pk"))


def wait_for_answers(harness: Harness, job: Job) -> Job:
    (job,) = wait_for_end(harness, [job])
    if job.errors or job.answered_requests != job.total_requests:
        raise DomainError(f"Not every request was answered: {job.errors or job.errors_by_code}.")
    return job


def seconds_taken(job: Job) -> float:
    """Seconds from the create call until the output file was ready."""
    if job.completed_at is None:
        raise RuntimeError(f"{job} is {job.status}: {job.errors}")
    return (job.completed_at - job.created_at).total_seconds()


def check_billed(job: Job) -> None:
    if not (job.hold and job.hold.captured_micro_usd == job.price.cost(job.usage) > 0):
        raise DomainError(f"{job} was not billed for what it used.")
