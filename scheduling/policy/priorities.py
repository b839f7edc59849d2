"""Orders jobs by EDF, and marks the urgent ones. Dispatch and the estimator both use this order."""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

from scheduling.policy.backlog import OpenJob, Rules, Tenants, token_seconds, unfinished_share
from scheduling.policy.capacity import Capacity

# How far urgency may take a tenant ahead of the others, in fleet seconds. VTC repays it later.
URGENCY_SECONDS = 30
_LATE_SHARE = 1 / 8  # Of the slack of a tenant's jobs, what its late ones may take.


@dataclass(slots=True)
class JobOrder:
    promises: list[OpenJob] = field(default_factory=list)
    at_risk: set[int] = field(default_factory=set)  # Ids of promises that may take every slot.
    catch_up: float = 0  # The fleet seconds for which they will, until they are no longer at risk.
    late: set[int] = field(default_factory=set)  # Ids of jobs that will be late whatever is done.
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
    if capacity and order.promises:
        _rank_promises(order, jobs, capacity.for_promises, rules)
    if capacity and rules.deadline_aware:
        _rank_best_effort(order, tenants, capacity, rules, token_seconds(jobs, capacity))
    for queue in order.queues.values():
        queue.sort(key=_by_kind)
    return order


def _by_kind(job: OpenJob) -> tuple[bool, bool]:
    """A sort key: calls that wait, then batches and background responses, then flex calls."""
    return job.flex, not job.waiting


def _rank_promises(
    order: JobOrder, jobs: Sequence[OpenJob], capacity: Capacity, rules: Rules
) -> None:
    """Marks promises with less time than admission asks for as at risk. One that overruns its
    booking, or will be late anyway, goes behind any that it would make late."""
    within_booking = [job for job in order.promises if not job.overruns]
    overrunning = [job for job in order.promises if job.overruns]
    blocking = sum(job.leased * job.request_seconds(capacity) for job in jobs if job.leased)
    unfinished = unfinished_share(jobs, capacity)
    feasible, late, likely, due = [], [], 0.0, 0.0
    for job in _merge_by_slack(overrunning, within_booking, 1, capacity):
        seconds = job.queued * job.request_seconds(capacity)
        if likely + seconds > job.time_left:
            late.append(job)
            continue
        feasible.append(job)
        likely += seconds
        due += job.requests * job.request_seconds_bound(capacity)
        blocking -= job.leased * job.request_seconds(capacity)
        needed = partial(
            job.needed_seconds, blocking=unfinished * blocking, capacity=capacity, rules=rules
        )
        if (deficit := needed(due) - job.time_left) > 0:
            order.at_risk = {each.id for each in feasible}
            # At full speed it gains on its share, but not on its tail.
            gain = 1 / max(rules.reserved_share, 1e-9) - 1
            recovers = gain > 0 and needed(0) + due <= job.time_left
            order.catch_up = max(
                order.catch_up, min(likely, deficit / gain if recovers else likely)
            )
    order.late |= {job.id for job in late}
    order.promises = _merge_by_slack(late, feasible, rules.reserved_share, capacity)


def _merge_by_slack(
    lower: list[OpenJob], higher: list[OpenJob], share: float, capacity: Capacity
) -> list[OpenJob]:
    """Merges `lower` into `higher` by deadline, except that a `lower` job goes behind each
    `higher` one that it would make late."""
    if not lower:
        return higher
    due = accumulate(job.requests * job.request_seconds_bound(capacity) for job in higher)
    slacks = [
        share * (job.time_left - job.tail_seconds(capacity)) - seconds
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


def _rank_best_effort(
    order: JobOrder, tenants: Tenants, capacity: Capacity, rules: Rules, pace: float
) -> None:
    """Puts each tenant's feasible jobs first. One that needs over its fair share is urgent."""
    free_share = 1 - rules.reserved_share if order.promises else 1
    total_weight = sum(tenants[key].weight for key in order.queues)
    promised = sum(job.queued * job.request_seconds(capacity) for job in order.promises)
    for key, queue in order.queues.items():
        weight = tenants[key].weight
        share = free_share * weight / total_weight
        seconds = {job.id: job.queued * job.request_seconds(capacity) for job in queue}
        # Urgency spent on a job that would be late even so makes other jobs late for nothing.
        most = {}
        for job in queue:
            unpromised = max(
                free_share * (job.time_left - order.catch_up), job.time_left - promised
            )
            most[job.id] = min(unpromised, share * job.time_left + URGENCY_SECONDS)
        late_ids = _fewest_late(queue, seconds, most)
        feasible, due, slack = [], 0.0, math.inf
        for job in (job for job in queue if job.id not in late_ids):
            feasible.append(job)
            due += seconds[job.id]
            slack = min(slack, most[job.id] - due)
            if due > share * (job.time_left - job.lengths.longest * pace):
                _mark_urgent(order, feasible, weight, capacity)
        # The late ones go shortest first, and ahead of the others while that hardly delays them.
        late = sorted((j for j in queue if j.id in late_ids), key=lambda job: seconds[job.id])
        totals = accumulate(seconds[job.id] for job in late)
        ahead = sum(total <= _LATE_SHARE * slack for total in totals)
        if feasible and feasible[0].id in order.head_starts:
            _mark_urgent(order, late[:ahead], weight, capacity)
        order.queues[key] = late[:ahead] + feasible + late[ahead:]
        order.late |= late_ids


def _fewest_late(
    queue: Sequence[OpenJob], seconds: Mapping[int, float], most: Mapping[int, float]
) -> set[int]:
    """The fewest jobs to give up on, so that each of the others is done within its `most` seconds.

    This is Moore and Hodgson's rule: in order of deadline, drop the largest so far at each miss.
    """
    kept: list[tuple[float, int]] = []  # A heap, the largest first.
    dropped, due = set(), 0.0
    for job in queue:
        if seconds[job.id] > most[job.id]:
            dropped.add(job.id)
            continue
        heapq.heappush(kept, (-seconds[job.id], -job.id))
        if (due := due + seconds[job.id]) > most[job.id]:
            negative_seconds, negative_id = heapq.heappop(kept)
            due += negative_seconds
            dropped.add(-negative_id)
    return dropped


def _mark_urgent(order: JobOrder, jobs: list[OpenJob], weight: int, capacity: Capacity) -> None:
    """Gives a head start to these jobs of one tenant: an urgent one, and all that precede it."""
    for job in reversed(jobs):
        if job.id in order.head_starts:
            break
        tokens_per_second = job.request_weight / job.request_seconds(capacity)
        # A large job gets less, so that a small one, which is cheaper to save, goes before it.
        work = job.queued * job.request_seconds(capacity)
        seconds = max(URGENCY_SECONDS - work, URGENCY_SECONDS / 2)
        order.head_starts[job.id] = seconds * tokens_per_second / weight
