"""What is leased just now. It is counted from the rows, so that no counter can drift."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from django.db import connection

from billing.pricing import Tokens
from scheduling.models import ServedModel

# LATERAL keeps to the index however stale the statistics are: the request table swings between
# empty and millions of rows within seconds.
_TOTALS = """
    SELECT lease.worker_id, lease.job_id, job.tenant_id, held.*
    FROM scheduling_lease AS lease
    JOIN scheduling_job AS job ON job.id = lease.job_id
    JOIN scheduling_worker AS worker ON worker.id = lease.worker_id
    CROSS JOIN LATERAL (
        SELECT count(*), sum(input_tokens), sum(output_limit), min(crowd_limit)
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
    WHERE lease.id = ANY(%s)
"""


@dataclass(slots=True)
class Flight:
    by_worker: Counter[int] = field(default_factory=Counter)
    by_job: Counter[int] = field(default_factory=Counter)
    by_tenant: Counter[int] = field(default_factory=Counter)
    worst_by_job: dict[int, Tokens] = field(default_factory=lambda: defaultdict(Tokens))
    crowd_limits: dict[int, int] = field(default_factory=dict)  # The lowest, by worker.


class LeasedRow(NamedTuple):
    id: int
    epoch: int
    job_id: int
    lease_id: int


def in_flight(model: ServedModel) -> Flight:
    flight = Flight()
    with connection.cursor() as cursor:
        cursor.execute(_TOTALS, [model.pk])
        for worker_id, job_id, tenant_id, count, *worst, crowd_limit in cursor:
            flight.by_worker[worker_id] += count
            flight.by_job[job_id] += count
            flight.by_tenant[tenant_id] += count
            flight.worst_by_job[job_id] += Tokens(*worst)
            if crowd_limit is not None:
                lowest = flight.crowd_limits.get(worker_id, crowd_limit)
                flight.crowd_limits[worker_id] = min(lowest, crowd_limit)
    return flight


def leased_requests(lease_ids: Collection[int]) -> list[LeasedRow]:
    if not lease_ids:
        return []
    with connection.cursor() as cursor:
        cursor.execute(_REQUESTS, [list(lease_ids)])
        return [LeasedRow(*row) for row in cursor]
