"""Reserves slots for the promises of tenants that have a concurrency limit.

Such a tenant has no spare request waiting in the worker when one of its requests ends. Another
tenant's spare request would take the slot, for however long it runs.
"""

import math
import sys
from collections import Counter
from collections.abc import Set
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Self

from scheduling.policy.backlog import Rules, Tenants
from scheduling.policy.priorities import JobOrder


@dataclass(frozen=True, slots=True)
class Reserve:
    unreserved: int  # How many more requests the jobs outside `job_ids` may be leased.
    tenant_ids: Set[int] = frozenset()  # Tenants whose whole limit goes to their promises.
    job_ids: Set[int] = frozenset()  # Their promises, and the promises that are due sooner.

    @classmethod
    def of(
        cls, order: JobOrder, tenants: Tenants, rules: Rules, *, slots: int, budget: int
    ) -> Self:
        if not (limits := _binding_limits(order, tenants, budget)):
            return cls(sys.maxsize)
        ahead = takewhile(lambda job: job.tenant_id not in limits, order.promises)
        limited = (job for job in order.promises if job.tenant_id in limits)
        job_ids = {job.id for job in chain(ahead, limited)}
        jobs = chain(order.promises, *order.queues.values())
        others = sum(job.leased for job in jobs if job.id not in job_ids)
        reserved = min(sum(limits.values()), math.ceil(rules.reserved_share * slots))
        return cls(max(0, slots - reserved - others), set(limits), job_ids)


def _binding_limits(order: JobOrder, tenants: Tenants, budget: int) -> dict[int, int]:
    """The concurrency limits, by tenant id, that hold back queued promises."""
    queued = Counter[int]()
    for job in order.promises:
        queued[job.tenant_id] += job.queued
    return {
        key: limit
        for key, count in queued.items()
        if count
        and (limit := tenants[key].limit)
        and limit < min(budget, count + tenants[key].leased)
    }
