"""Which jobs come first, and which need more than their share. Dispatch follows this order, and
the estimator predicts from it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from scheduling.policy.backlog import OpenJob, Rules, TenantUsage, token_seconds
from scheduling.policy.speed import Capacity

# How far urgency may take a tenant ahead of the others, in seconds of all workers. It is repaid.
URGENCY_SECONDS = 30


@dataclass(slots=True)
class JobOrder:
    promises: list[OpenJob] = field(default_factory=list)
    at_risk: set[int] = field(default_factory=set)  # Job ids. They may take everything.
    queues: dict[int, list[OpenJob]] = field(
        default_factory=lambda: defaultdict(list)
    )  # By tenant.
    head_starts: dict[int, float] = field(default_factory=dict)  # In tokens served, by job id.


def prioritize(
    jobs: Sequence[OpenJob],
    tenants: Mapping[int, TenantUsage],
    capacity: Capacity | None,
    rules: Rules,
) -> JobOrder:
    order = JobOrder()
    for job in sorted(jobs, key=lambda job: (job.time_left, job.id)):
        (order.promises if job.promised else order.queues[job.tenant_id]).append(job)
    if capacity is None:
        order.at_risk = {job.id for job in order.promises}  # Nothing shows that they are not.
        return order
    _rank_promises(order, capacity, rules, token_seconds(jobs, capacity))
    if rules.deadline_aware:
        _rank_the_rest(order, tenants, capacity, rules, token_seconds(jobs, capacity))
    return order


def _rank_promises(order: JobOrder, capacity: Capacity, rules: Rules, pace: float) -> None:
    """One that overruns its booking, or is lost already, must not drag the others down with it."""
    sound = [job for job in order.promises if not job.overruns]
    overrunning = [job for job in order.promises if job.overruns]
    kept, lost, likely, bound = [], [], 0.0, 0.0
    for job in _fit_in(overrunning, sound, 1, capacity, pace):
        seconds = job.queued * job.request_seconds(capacity)
        if likely + seconds > job.time_left:
            lost.append(job)
            continue
        kept.append(job)
        likely += seconds
        bound += job.requests * job.request_seconds_bound(capacity)
        if bound > rules.reserved_share * _time_to_start(job, capacity, pace):
            order.at_risk = {each.id for each in kept}
    order.promises = _fit_in(lost, kept, rules.reserved_share, capacity, pace)


def _fit_in(
    guests: Sequence[OpenJob],
    hosts: Sequence[OpenJob],
    share: float,
    capacity: Capacity,
    pace: float,
) -> list[OpenJob]:
    """Each guest goes by its deadline, but behind any host that could not spare it the time."""
    due = accumulate(job.requests * job.request_seconds_bound(capacity) for job in hosts)
    slacks = [
        share * _time_to_start(job, capacity, pace) - seconds
        for job, seconds in zip(hosts, due, strict=True)
    ]
    spare_from = list(accumulate(reversed(slacks), min, initial=math.inf))[::-1]
    merged, place, taken = list[OpenJob](), 0, 0.0
    for guest in guests:
        taken += guest.requests * guest.request_seconds_bound(capacity)
        while place < len(hosts) and (
            hosts[place].time_left <= guest.time_left or spare_from[place] < taken
        ):
            merged.append(hosts[place])
            place += 1
        merged.append(guest)
    return [*merged, *hosts[place:]]


def _time_to_start(job: OpenJob, capacity: Capacity, pace: float) -> float:
    """Until its last request must have started."""
    return job.time_left - job.longest_seconds_bound(capacity, pace)


def _rank_the_rest(
    order: JobOrder,
    tenants: Mapping[int, TenantUsage],
    capacity: Capacity,
    rules: Rules,
    pace: float,
) -> None:
    free_share = 1 - rules.reserved_share if order.promises else 1
    total_weight = sum(tenants[key].weight for key in order.queues)
    for key, queue in order.queues.items():
        share = free_share * tenants[key].weight / total_weight
        hopeful, lost, due = [], [], 0.0
        for job in queue:
            seconds = job.queued * job.request_seconds(capacity)
            # Urgency spent on a job that would be late even so makes other jobs late for nothing.
            if due + seconds > min(job.time_left, share * job.time_left + URGENCY_SECONDS):
                lost.append(job)
                continue
            hopeful.append(job)
            due += seconds
            if due > share * (job.time_left - job.lengths.longest * pace):
                _hurry(order, hopeful, tenants[key], capacity)
        order.queues[key] = hopeful + lost


def _hurry(order: JobOrder, jobs: list[OpenJob], tenant: TenantUsage, capacity: Capacity) -> None:
    """An urgent job, and with it those of its tenant that run before it."""
    for job in reversed(jobs):
        if job.id in order.head_starts:
            break
        tokens_per_second = job.request_weight / job.request_seconds(capacity)
        order.head_starts[job.id] = URGENCY_SECONDS * tokens_per_second / tenant.weight
