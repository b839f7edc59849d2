"""Who gets a served model's free room.

The tenant that has been served the fewest weighted tokens goes next, with its job of the earliest
deadline (after VTC: Sheng et al., OSDI 2024). A tenant's count never lags behind the model's fair
clock, so being idle banks no credit, and having many jobs gains nothing.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from billing.pricing import Tokens
from workers.messages import Priority

OUTPUT_WEIGHT = 2  # An output token costs the engine more than an input token.
MAX_LEASE_SIZE = 64


def weigh(tokens: Tokens) -> int:
    return tokens.input + OUTPUT_WEIGHT * tokens.output


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerLoad:
    id: int
    revision_id: int
    slots: int
    leased: int
    crowd_limit: int | None = None  # The lowest among the requests that it has.

    @property
    def window(self) -> int:
        """Its slots and one refill: the engine never waits, yet the order is decided late."""
        return self.slots + (self.slots + 1) // 2

    @property
    def lease_size(self) -> int:
        return max(1, min(self.slots // 4, MAX_LEASE_SIZE))


@dataclass(frozen=True, slots=True, kw_only=True)
class JobDemand:
    id: int
    tenant_id: int
    revision_id: int
    deadline: datetime
    queued: int
    request_weight: float  # The expected weighted tokens of one request.


@dataclass(frozen=True, slots=True, kw_only=True)
class TenantStanding:
    served: float  # Weighted tokens that are settled, over the tenant's weight.
    in_flight: float = 0  # The same, as expected of its leased requests.
    weight: int = 1
    room: int | None = None  # Left under its concurrency limit.


@dataclass(frozen=True, slots=True, kw_only=True)
class Grant:
    worker_id: int
    job_id: int
    count: int
    priority: Priority = Priority.NORMAL
    crowd_limit: int | None = None  # Set for a grant of suspects; see `isolation`.


@dataclass(frozen=True, slots=True)
class Plan:
    grants: list[Grant]
    fair_clock: float


class _Room:
    """What is still free while a plan is made."""

    def __init__(
        self,
        workers: Sequence[WorkerLoad],
        jobs: Sequence[JobDemand],
        tenants: Mapping[int, TenantStanding],
    ) -> None:
        self.workers = workers
        self.free = {worker.id: worker.window - worker.leased for worker in workers}
        self.queued = {job.id: job.queued for job in jobs}
        self.allowed = {key: t.room for key, t in tenants.items() if t.room is not None}

    def wanted(self, job: JobDemand) -> int:
        return min(self.queued[job.id], self.allowed.get(job.tenant_id, job.queued))

    def take(self, job: JobDemand) -> Grant | None:
        """One lease for the job, on the emptiest worker that serves its revision."""
        fit = [w for w in self.workers if w.revision_id == job.revision_id and self.free[w.id] > 0]
        if not fit or self.wanted(job) <= 0:
            return None
        worker = max(fit, key=lambda w: self.free[w.id] / w.window)
        count = min(self.wanted(job), self.free[worker.id], worker.lease_size)
        self.free[worker.id] -= count
        self.queued[job.id] -= count
        if job.tenant_id in self.allowed:
            self.allowed[job.tenant_id] -= count
        return Grant(worker_id=worker.id, job_id=job.id, count=count)


def plan(
    workers: Sequence[WorkerLoad],
    jobs: Sequence[JobDemand],
    tenants: Mapping[int, TenantStanding],
    fair_clock: float,
) -> Plan:
    revisions = {worker.revision_id for worker in workers}
    jobs = [job for job in jobs if job.revision_id in revisions]
    room = _Room(workers, jobs, tenants)
    queues: dict[int, deque[JobDemand]] = defaultdict(deque)
    for job in sorted(jobs, key=lambda job: (job.deadline, job.id)):
        queues[job.tenant_id].append(job)
    served = {key: max(tenants[key].served, fair_clock) for key in queues}

    grants = []
    turns = sorted((served[key] + tenants[key].in_flight, key) for key in queues)
    while turns:
        count, key = heapq.heappop(turns)
        job = queues[key][0]
        if grant := room.take(job):
            grants.append(grant)
            count += grant.count * job.request_weight / tenants[key].weight
        else:
            queues[key].popleft()
        if queues[key]:
            heapq.heappush(turns, (count, key))

    # The clock follows the least served of those left wanting. If nobody is, nobody is owed.
    wanting = [served[job.tenant_id] for job in jobs if room.wanted(job) > 0]
    return Plan(grants, min(wanting) if wanting else max(served.values(), default=fair_clock))
