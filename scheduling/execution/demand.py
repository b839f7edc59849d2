"""A served model's state, read into the frozen values that the dispatch policies take."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from django.db.models import Count, F, Q

from billing.pricing import Tokens
from scheduling.execution.flight import Flight
from scheduling.models import Job, Request, ServedModel, Share, Worker
from scheduling.policy import funding
from scheduling.policy.dispatch import JobDemand, TenantStanding, WorkerLoad, weigh
from scheduling.policy.isolation import Suspects


class Demand(NamedTuple):
    jobs: list[JobDemand]
    suspects: list[Suspects]
    tenants: dict[int, TenantStanding]


def worker_loads(workers: Sequence[Worker], flight: Flight) -> list[WorkerLoad]:
    return [
        WorkerLoad(
            id=worker.pk,
            revision_id=worker.revision_id,
            slots=worker.slots,
            leased=flight.by_worker[worker.pk],
            crowd_limit=flight.crowd_limits.get(worker.pk),
        )
        for worker in workers
        if worker.revision_id
    ]


def read_demand(model: ServedModel, flight: Flight, *, unfunded: Collection[int]) -> Demand:
    """Jobs in `unfunded` ask for nothing, though what they have in flight still counts."""
    jobs = _running_jobs(model, flight)
    tenants = _standings(model, jobs, flight) if jobs else {}
    asking = {job.id: job for job in jobs if job.id not in unfunded}
    waiting = Request.objects.filter(lease=None, crowd_limit__isnull=False)
    suspects, suspected = [], Counter[int]()
    for job_id, limit, count in waiting.values_list("job", "crowd_limit").annotate(n=Count("*")):
        if job := asking.get(job_id):
            suspected[job_id] += count
            room = tenants[job.tenant_id].room
            if (count := count if room is None else min(count, room)) > 0:
                suspects.append(
                    Suspects(
                        job_id=job_id, revision_id=job.revision_id, crowd_limit=limit, count=count
                    )
                )
    queued = [replace(job, queued=job.queued - suspected[job.id]) for job in asking.values()]
    return Demand([job for job in queued if job.queued > 0], suspects, tenants)


def _running_jobs(model: ServedModel, flight: Flight) -> list[JobDemand]:
    affordable = Q(credit_needed_micro_usd__lte=F("tenant__wallet__available_micro_usd"))
    rows = Job.objects.filter(
        affordable, status=Job.Status.IN_PROGRESS, revision__served_model=model
    ).values_list(
        "id",
        "tenant_id",
        "revision_id",
        "deadline_at",
        F("total_requests") - F("answered_requests") - F("failed_requests"),
        "open_input_tokens",
        "open_output_limit",
        "answered_requests",
        "output_tokens",
    )
    jobs = []
    for job_id, tenant_id, revision_id, deadline, left, *worst, answered, output in rows:
        likely = funding.likely_usage(Tokens(*worst), left, output / answered if answered else None)
        jobs.append(
            JobDemand(
                id=job_id,
                tenant_id=tenant_id,
                revision_id=revision_id,
                deadline=deadline,
                queued=left - flight.by_job[job_id],
                request_weight=weigh(likely) / left,
            )
        )
    return jobs


def _standings(
    model: ServedModel, jobs: Sequence[JobDemand], flight: Flight
) -> dict[int, TenantStanding]:
    leased = Counter[int]()
    expected = dict.fromkeys((job.tenant_id for job in jobs), 0.0)
    for job in jobs:
        leased[job.tenant_id] += flight.by_job[job.id]
        expected[job.tenant_id] += flight.by_job[job.id] * job.request_weight
    shares = Share.objects.filter(served_model=model, tenant__in=expected).values_list(
        "tenant_id", "served", "tenant__weight", "tenant__max_concurrent_requests"
    )
    return {
        tenant_id: TenantStanding(
            served=served,
            in_flight=expected[tenant_id] / weight,
            weight=weight,
            room=None if limit is None else limit - leased[tenant_id],
        )
        for tenant_id, served, weight, limit in shares
    }
