"""Chat batches of several tenants, for the benchmarks of deadlines."""

from collections.abc import Sequence
from typing import Any

import msgspec
from django.core.files.base import ContentFile

from billing import tenants
from billing.models import ApiKey
from billing.money import MICRO_PER_USD
from experiments.benchmarks.bench import Bench
from scheduling.files.store import save_upload
from scheduling.intake.submission import Submission, submit_job
from scheduling.models import Job


def new_customer(name: str) -> ApiKey:
    tenant = tenants.create_tenant(name, credit_micro_usd=1000 * MICRO_PER_USD)
    tenants.issue_key(tenant)
    return tenant.keys.get()


def submit(
    bench: Bench, key: ApiKey, prompts: Sequence[str], max_tokens: int, **options: Any
) -> Job:
    body = {"model": bench.model.name, "max_tokens": max_tokens}
    lines = [
        {"custom_id": str(n), "body": body | {"messages": [{"role": "user", "content": prompt}]}}
        for n, prompt in enumerate(prompts)
    ]
    content = ContentFile(msgspec.json.Encoder().encode_lines(lines))
    file = save_upload(key.tenant, content, filename="benchmark.jsonl")
    options = {"completion_window": "24h"} | options
    return submit_job(key, Submission(file.public_id, Job.Endpoint.CHAT, **options))


def when_ended(bench: Bench, jobs: Sequence[Job]) -> list[Job]:
    rows = Job.objects.filter(pk__in=[job.pk for job in jobs])
    bench.wait_for(lambda: not rows.filter(status__in=Job.ACTIVE).exists())
    return list(rows.order_by("pk"))


def seconds_taken(job: Job) -> float:
    """From the create call to the output file."""
    if job.completed_at is None:
        raise RuntimeError(f"{job} is {job.status}: {job.errors}")
    return (job.completed_at - job.created_at).total_seconds()
