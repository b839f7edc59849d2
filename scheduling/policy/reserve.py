"""Slots that are kept for the promises of tenants with a limit on requests in flight.

Such a tenant has nothing waiting in the worker when one of its requests ends. Were anyone else's
waiting there, it would take the slot, for however long it runs.
"""

import math
import sys
from collections import Counter
from collections.abc import Mapping, Set
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Self

from scheduling.policy.backlog import Rules, TenantUsage
from scheduling.policy.priorities import JobOrder


@dataclass(frozen=True, slots=True)
class Reserve:
    unreserved: int  # How many more requests the jobs outside `job_ids` may be leased.
    tenant_ids: Set[int] = frozenset()  # Their whole limit goes to their promises.
    job_ids: Set[int] = frozenset()  # Those promises, and any that come before them all.

    @classmethod
    def of(
        cls,
        order: JobOrder,
        tenants: Mapping[int, TenantUsage],
        rules: Rules,
        *,
        slots: int,
        budget: int,
    ) -> Self:
        if not (limits := _binding_limits(order, tenants, budget)):
            return cls(sys.maxsize)
        ahead = takewhile(lambda job: job.tenant_id not in limits, order.promises)
        confined = (job for job in order.promises if job.tenant_id in limits)
        job_ids = {job.id for job in chain(ahead, confined)}
        jobs = chain(order.promises, *order.queues.values())
        others = sum(job.leased for job in jobs if job.id not in job_ids)
        kept = min(sum(limits.values()), math.ceil(rules.reserved_share * slots))
        return cls(max(0, slots - kept - others), set(limits), job_ids)


def _binding_limits(
    order: JobOrder, tenants: Mapping[int, TenantUsage], budget: int
) -> dict[int, int]:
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
