"""Orders jobs by EDF, and marks the urgent ones. Dispatch and the estimator both use this order."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from scheduling.policy.backlog import OpenJob, Rules, Tenants, token_seconds
from scheduling.policy.speed import Capacity

# How far urgency may take a tenant ahead of the others, in fleet seconds. VTC repays it later.
URGENCY_SECONDS = 30


@dataclass(slots=True)
class JobOrder:
    promises: list[OpenJob] = field(default_factory=list)
    at_risk: set[int] = field(default_factory=set)  # Ids of promises that may take every slot.
    # Best-effort jobs, by tenant id.
    queues: dict[int, list[OpenJob]] = field(default_factory=lambda: defaultdict(list))
    head_starts: dict[int, float] = field(default_factory=dict)  # VTC credit, by urgent job id.


def prioritize(
    jobs: Sequence[OpenJob], tenants: Tenants, capacity: Capacity | None, rules: Rules
) -> JobOrder:
    """Orders the promises, and each tenant's best-effort jobs."""
    order = JobOrder()
    for job in sorted(jobs, key=lambda job: (job.time_left, job.id)):
        (order.promises if job.promised else order.queues[job.tenant_id]).append(job)
    if capacity is None:
        order.at_risk = {job.id for job in order.promises}  # With no known speed, assume so.
        return order
    _rank_promises(order, capacity, rules, token_seconds(jobs, capacity))
    if rules.deadline_aware:
        _rank_best_effort(order, tenants, capacity, rules, token_seconds(jobs, capacity))
    return order


def _rank_promises(order: JobOrder, capacity: Capacity, rules: Rules, pace: float) -> None:
    """Marks promises that no longer fit the reserved share as at risk. One that overruns its
    booking, or will be late anyway, goes behind any that it would make late."""
    within_booking = [job for job in order.promises if not job.overruns]
    overrunning = [job for job in order.promises if job.overruns]
    feasible, late, likely, bound = [], [], 0.0, 0.0
    for job in _merge_by_slack(overrunning, within_booking, 1, capacity, pace):
        seconds = job.queued * job.request_seconds(capacity)
        if likely + seconds > job.time_left:
            late.append(job)
            continue
        feasible.append(job)
        likely += seconds
        bound += job.requests * job.request_seconds_bound(capacity)
        if bound > rules.reserved_share * _time_to_start(job, capacity, pace):
            order.at_risk = {each.id for each in feasible}
    order.promises = _merge_by_slack(late, feasible, rules.reserved_share, capacity, pace)


def _merge_by_slack(
    lower: list[OpenJob], higher: list[OpenJob], share: float, capacity: Capacity, pace: float
) -> list[OpenJob]:
    """Merges `lower` jobs into `higher` by deadline, but behind any with too little slack."""
    due = accumulate(job.requests * job.request_seconds_bound(capacity) for job in higher)
    slacks = [
        share * _time_to_start(job, capacity, pace) - seconds
        for job, seconds in zip(higher, due, strict=True)
    ]
    min_slack_from = list(accumulate(reversed(slacks), min, initial=math.inf))[::-1]
    merged, index, taken = list[OpenJob](), 0, 0.0
    for job in lower:
        taken += job.requests * job.request_seconds_bound(capacity)
        while index < len(higher) and (
            higher[index].time_left <= job.time_left or min_slack_from[index] < taken
        ):
            merged.append(higher[index])
            index += 1
        merged.append(job)
    return [*merged, *higher[index:]]


def _time_to_start(job: OpenJob, capacity: Capacity, pace: float) -> float:
    """Seconds until the job's last request must have started."""
    return job.time_left - job.longest_seconds_bound(capacity, pace)


def _rank_best_effort(
    order: JobOrder, tenants: Tenants, capacity: Capacity, rules: Rules, pace: float
) -> None:
    """Puts each tenant's feasible jobs first. One that needs over its fair share is urgent."""
    free_share = 1 - rules.reserved_share if order.promises else 1
    total_weight = sum(tenants[key].weight for key in order.queues)
    for key, queue in order.queues.items():
        share = free_share * tenants[key].weight / total_weight
        feasible, late, due = [], [], 0.0
        for job in queue:
            seconds = job.queued * job.request_seconds(capacity)
            # Urgency spent on a job that would be late even so makes other jobs late for nothing.
            if due + seconds > min(job.time_left, share * job.time_left + URGENCY_SECONDS):
                late.append(job)
                continue
            feasible.append(job)
            due += seconds
            if due > share * (job.time_left - job.lengths.longest * pace):
                _mark_urgent(order, feasible, tenants[key].weight, capacity)
        order.queues[key] = feasible + late


def _mark_urgent(order: JobOrder, jobs: list[OpenJob], weight: int, capacity: Capacity) -> None:
    """Gives a head start to the last job, which is urgent, and to those that run before it."""
    for job in reversed(jobs):
        if job.id in order.head_starts:
            break
        tokens_per_second = job.request_weight / job.request_seconds(capacity)
        order.head_starts[job.id] = URGENCY_SECONDS * tokens_per_second / weight
