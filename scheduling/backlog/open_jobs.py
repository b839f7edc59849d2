"""Reads jobs, tenants and workers from the database into the values that the policies take."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple

from django.conf import settings
from django.db.models import Count, F, QuerySet

from scheduling.backlog.leases import InFlight
from scheduling.models import Job, Request, ServedModel, Share, Worker
from scheduling.policy.backlog import FINISHING_SECONDS, OpenJob, Rules, TenantUsage
from scheduling.policy.isolation import Suspects
from scheduling.policy.lease_budget import WorkerLoad
from scheduling.policy.lengths import Lengths
from scheduling.policy.stealing import HeldLease
from scheduling.policy.throughput import Throughput


class Backlog(NamedTuple):
    jobs: list[OpenJob]
    tenants: dict[int, TenantUsage]


def scheduling_rules() -> Rules:
    return Rules(
        deadline_aware=settings.SCHEDULER_V2_ENABLED,
        reserved_share=settings.PROMISE_SHARE,
        tenant_share=settings.PROMISE_TENANT_SHARE,
        loss_seconds=settings.WORKER_SILENT_SECONDS,
    )


def worker_loads(workers: Sequence[Worker], flight: InFlight) -> list[WorkerLoad]:
    return [
        WorkerLoad(
            id=worker.pk,
            slots=worker.slots,
            leased=flight.by_worker[worker.pk],
            running=worker.telemetry.get("in_flight", 0),
            by_job=flight.jobs_by_worker[worker.pk],
            leased_bytes=flight.bytes_by_worker[worker.pk],
            isolation_size=flight.isolation_sizes.get(worker.pk),
            hardware=worker.hardware,
            throughput=Throughput(**worker.recent_work) if worker.recent_work else None,
        )
        for worker in workers
    ]


def held_leases(flight: InFlight, now: datetime) -> list[HeldLease]:
    return [
        HeldLease(
            id=lease.id,
            worker_id=lease.worker_id,
            job_id=lease.job_id,
            priority=lease.priority,
            age=(now - lease.created_at).total_seconds(),
            count=lease.requests,
            epoch=lease.epoch,
        )
        for lease in flight.leases
    ]


def waiting_suspects() -> QuerySet[Request]:
    return Request.objects.filter(lease=None, isolation_size__isnull=False)


def read_backlog(model: ServedModel, revision_id: int, flight: InFlight, now: datetime) -> Backlog:
    """One revision's running jobs, except those that wait for credit or have only repeats left."""
    unanswered = F("total_requests") - F("answered_requests") - F("failed_requests")
    rows = Job.objects.filter(
        status=Job.Status.IN_PROGRESS,
        revision_id=revision_id,
        credit_needed_micro_usd__lte=F("tenant__wallet__available_micro_usd"),
    ).values(
        *("id", "kind", "tenant_id", "created_at", "deadline_at", "strict", "lengths"),
        *("open_output_limit", "longest_input", "shared_input_share"),
        *("output_tokens", "result_bytes", "result_bytes_per_token"),
        unanswered=unanswered,
        left=unanswered - F("open_repeats"),
        input=F("open_input_tokens") - F("open_repeat_input"),
        booked=F("booked_output") - F("output_tokens"),
    )
    jobs = [_open_job(row, flight, now) for row in rows if row["left"]]
    return Backlog(jobs, _tenant_usage(model, jobs, flight) if jobs else {})


def _open_job(row: Mapping[str, Any], flight: InFlight, now: datetime) -> OpenJob:
    left, booked = row["left"], row["booked"]
    leased = min(left, flight.by_job[row["id"]])  # Without the model's lock, `flight` may be stale.
    lengths = Lengths(**row["lengths"])
    output = row["output_tokens"] + row["unanswered"] * lengths.mean_bound
    return OpenJob(
        id=row["id"],
        tenant_id=row["tenant_id"],
        time_left=(row["deadline_at"] - now).total_seconds(),
        age=(now - row["created_at"]).total_seconds(),
        promised=row["strict"],
        waiting=row["kind"] == Job.Kind.WAITING,
        flex=row["kind"] == Job.Kind.FLEX,
        queued=left - leased,
        leased=leased,
        mean_input=row["input"] / left,
        longest_input=min(row["longest_input"], row["input"]),
        shared_input=row["shared_input_share"] * row["input"] / left,
        lengths=lengths,
        finishing_seconds=finishing_seconds(
            row["result_bytes"] + row["result_bytes_per_token"] * output
        ),
        booked_output=math.inf if booked is None or booked >= row["open_output_limit"] else booked,
    )


def finishing_seconds(result_bytes: float) -> float:
    """The time from a job's last answer until its result files are ready."""
    return FINISHING_SECONDS + result_bytes / float(settings.RESULT_BYTES_PER_SECOND)


def split_off_suspects(backlog: Backlog) -> tuple[list[OpenJob], list[Suspects]]:
    """The jobs without their suspects, and the suspects that their tenants' limits allow."""
    queued_jobs = {job.id: job for job in backlog.jobs if job.queued}
    groups = waiting_suspects().values_list("job", "isolation_size").annotate(n=Count("*"))
    suspects, suspected = [], Counter[int]()
    for job_id, size, count in groups:
        if job := queued_jobs.get(job_id):
            suspected[job_id] += count
            tenant = backlog.tenants[job.tenant_id]
            allowed = count if tenant.limit is None else min(count, tenant.limit - tenant.leased)
            if allowed > 0:
                suspects.append(
                    Suspects(
                        job_id=job_id, isolation_size=size, count=allowed, promised=job.promised
                    )
                )
    jobs = [
        replace(job, queued=max(0, job.queued - suspected[job.id])) if job.id in suspected else job
        for job in backlog.jobs
    ]
    return jobs, suspects


def _tenant_usage(
    model: ServedModel, jobs: Sequence[OpenJob], flight: InFlight
) -> dict[int, TenantUsage]:
    shares = Share.objects.filter(served_model=model, tenant__in={job.tenant_id for job in jobs})
    rows = shares.values_list(
        "tenant_id", "served", "tenant__weight", "tenant__max_concurrent_requests"
    )
    return {
        key: TenantUsage(served=served, weight=weight, limit=limit, leased=flight.by_tenant[key])
        for key, served, weight, limit in rows
    }
