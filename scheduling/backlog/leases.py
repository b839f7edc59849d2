"""Reads what is leased now. It is counted from the rows, so that no counter can drift."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from django.db import connection

from billing.pricing import Tokens
from scheduling.bulk import array_of
from scheduling.models import ServedModel

SIZE_BYTES = "greatest(size_bytes, octet_length(body))"  # A request's size, in SQL.

# LATERAL forces the index however stale the statistics are: the request table swings between
# empty and millions of rows within seconds.
_TOTALS = f"""
    SELECT lease.id, lease.worker_id, lease.job_id, job.tenant_id, lease.priority,
        lease.created_at, held.*
    FROM scheduling_lease AS lease
    JOIN scheduling_job AS job ON job.id = lease.job_id
    JOIN scheduling_worker AS worker ON worker.id = lease.worker_id
    CROSS JOIN LATERAL (
        SELECT count(*), sum(input_tokens), sum(output_limit), sum({SIZE_BYTES}), max(epoch),
            min(crowd_limit)
        FROM scheduling_request WHERE job_id = lease.job_id AND lease_id = lease.id
    ) AS held
    WHERE worker.served_model_id = %s AND held.count > 0
"""
_REQUESTS = """
    SELECT held.*
    FROM scheduling_lease AS lease
    CROSS JOIN LATERAL (
        SELECT id, epoch, job_id, lease_id FROM scheduling_request
        WHERE job_id = lease.job_id AND lease_id = lease.id OFFSET 0
    ) AS held
    WHERE lease.id = ANY(%s::bigint[])
"""


class LeaseTotals(NamedTuple):
    id: int
    worker_id: int
    job_id: int
    tenant_id: int
    priority: int
    created_at: datetime
    requests: int
    input_tokens: int
    output_limit: int
    size_bytes: int
    epoch: int  # The highest among its requests.
    isolation_size: int | None  # The lowest among its requests.


@dataclass(slots=True)
class InFlight:
    """One served model's leased requests, totalled by worker, job and tenant."""

    leases: list[LeaseTotals] = field(default_factory=list)
    by_worker: Counter[int] = field(default_factory=Counter)
    by_job: Counter[int] = field(default_factory=Counter)
    by_tenant: Counter[int] = field(default_factory=Counter)
    bytes_by_worker: Counter[int] = field(default_factory=Counter)
    jobs_by_worker: dict[int, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    worst_by_job: dict[int, Tokens] = field(default_factory=lambda: defaultdict(Tokens))
    isolation_sizes: dict[int, int] = field(default_factory=dict)  # The lowest, by worker.

    def add(self, lease: LeaseTotals) -> None:
        self.leases.append(lease)
        self.by_worker[lease.worker_id] += lease.requests
        self.by_job[lease.job_id] += lease.requests
        self.jobs_by_worker[lease.worker_id][lease.job_id] += lease.requests
        self.by_tenant[lease.tenant_id] += lease.requests
        self.bytes_by_worker[lease.worker_id] += lease.size_bytes
        self.worst_by_job[lease.job_id] += Tokens(lease.input_tokens, lease.output_limit)
        if lease.isolation_size is not None:
            lowest = self.isolation_sizes.get(lease.worker_id, lease.isolation_size)
            self.isolation_sizes[lease.worker_id] = min(lowest, lease.isolation_size)


class LeasedRow(NamedTuple):
    id: int
    epoch: int
    job_id: int
    lease_id: int


def in_flight(model: ServedModel) -> InFlight:
    flight = InFlight()
    with connection.cursor() as cursor:
        cursor.execute(_TOTALS, [model.pk])
        for row in cursor.fetchall():
            flight.add(LeaseTotals(*row))
    return flight


def leased_requests(lease_ids: Collection[int]) -> list[LeasedRow]:
    if not lease_ids:
        return []
    with connection.cursor() as cursor:
        cursor.execute(_REQUESTS, [array_of(lease_ids)])
        return list(map(LeasedRow._make, cursor.fetchall()))
