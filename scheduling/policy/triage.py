"""Which jobs come first, and which need more than their share. Dispatch follows this order, and
the estimator predicts from it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from scheduling.policy.backlog import OpenJob, Rules, TenantStanding, token_seconds
from scheduling.policy.speed import Capacity

# How far urgency may take a tenant ahead of the others, in seconds of all workers. It is repaid.
URGENCY_SECONDS = 30


@dataclass(slots=True)
class Triage:
    promises: list[OpenJob] = field(default_factory=list)
    at_risk: set[int] = field(default_factory=set)  # Job ids. They may take everything.
    queues: dict[int, list[OpenJob]] = field(
        default_factory=lambda: defaultdict(list)
    )  # By tenant.
    head_starts: dict[int, float] = field(default_factory=dict)  # In tokens served, by job id.


def triage(
    jobs: Sequence[OpenJob],
    tenants: Mapping[int, TenantStanding],
    capacity: Capacity | None,
    rules: Rules,
) -> Triage:
    order = Triage()
    for job in sorted(jobs, key=lambda job: (job.time_left, job.id)):
        (order.promises if job.promised else order.queues[job.tenant_id]).append(job)
    if capacity is None:
        order.at_risk = {job.id for job in order.promises}  # Nothing shows that they are not.
        return order
    _rank_promises(order, capacity, rules, token_seconds(jobs, capacity))
    if rules.deadline_aware:
        _rank_the_rest(order, tenants, capacity, rules, token_seconds(jobs, capacity))
    return order


def _rank_promises(order: Triage, capacity: Capacity, rules: Rules, pace: float) -> None:
    """One that is lost already goes last, or it would drag the others down with it."""
    kept, lost, likely, bound = [], [], 0.0, 0.0
    for job in order.promises:
        seconds = job.queued * job.request_seconds(capacity)
        if likely + seconds > job.time_left:
            lost.append(job)
            continue
        kept.append(job)
        likely += seconds
        bound += job.requests * job.request_seconds_bound(capacity)
        if bound > rules.reserved_share * (job.time_left - job.lengths.longest_bound * pace):
            order.at_risk = {each.id for each in kept}
    order.promises = kept + lost


def _rank_the_rest(
    order: Triage,
    tenants: Mapping[int, TenantStanding],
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


def _hurry(order: Triage, jobs: list[OpenJob], tenant: TenantStanding, capacity: Capacity) -> None:
    """An urgent job, and with it those of its tenant that run before it."""
    for job in reversed(jobs):
        if job.id in order.head_starts:
            break
        tokens_a_second = job.request_weight / job.request_seconds(capacity)
        order.head_starts[job.id] = URGENCY_SECONDS * tokens_a_second / tenant.weight
