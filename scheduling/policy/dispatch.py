"""Who gets the free room on one revision's workers.

Promises get their reserved share, or everything when at risk. The rest goes to the tenant that has
been served the fewest weighted tokens (after VTC: Sheng et al., OSDI 2024). A tenant's count never
lags behind the fair clock, so being idle banks no credit, and having many jobs gains nothing.
"""

import heapq
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scheduling.policy.backlog import OpenJob, Rules, TenantUsage
from scheduling.policy.lease_budget import WorkerLoad, much_slower
from scheduling.policy.priorities import JobOrder, prioritize
from scheduling.policy.reserve import Reserve
from scheduling.policy.speed import Capacity
from workers.messages import Priority

# A tenant's oldest job, once it is this old or late, gets this much of the tenant's turns.
AGING_SECONDS = 600
AGING_SHARE = 1 / 8


@dataclass(frozen=True, slots=True, kw_only=True)
class Grant:
    worker_id: int
    job_id: int
    count: int
    priority: Priority = Priority.NORMAL
    isolation_size: int | None = None  # Set for a grant of suspects; see `isolation`.


@dataclass(frozen=True, slots=True)
class SchedulerState:
    """What one plan hands on to the next."""

    virtual_time: float = 0
    owed_to_promises: float = 0  # Seconds, against their share.


@dataclass(frozen=True, slots=True)
class Plan:
    grants: list[Grant]
    state: SchedulerState


def plan(
    workers: Sequence[WorkerLoad],
    jobs: Sequence[OpenJob],
    tenants: Mapping[int, TenantUsage],
    state: SchedulerState,
    capacity: Capacity | None,
    rules: Rules,
) -> Plan:
    order = prioritize(jobs, tenants, capacity, rules)
    slots, budget = sum(w.slots for w in workers), sum(w.budget for w in workers)
    room = _Room(workers, tenants, Reserve.of(order, tenants, rules, slots=slots, budget=budget))
    promises, fair = (
        deque(order.promises),
        _FairQueue(order, tenants, state.virtual_time, room, rules),
    )
    owed = state.owed_to_promises
    while True:
        promise, other = room.first_promise(promises), fair.peek()
        is_contest = promise and other and promise.id not in order.at_risk
        job = promise if promise and (owed >= 0 or not is_contest) else other
        # A job of long requests keeps its turn until the workers have run their short ones.
        if job is None or not room.has_room_for(job):
            break
        if job is promise:
            count, gain = room.take(job, Priority.PROMISE), rules.reserved_share - 1
        else:
            count, gain = fair.take(job), rules.reserved_share
        owed = owed + gain * count * job.request_seconds(capacity) if is_contest and capacity else 0
    return Plan(room.grants, SchedulerState(fair.clock(), owed))


class _Room:
    """What is still free while a plan is made."""

    def __init__(
        self, workers: Sequence[WorkerLoad], tenants: Mapping[int, TenantUsage], reserve: Reserve
    ) -> None:
        self.grants: list[Grant] = []
        self.by_job = Counter[int]()
        self.by_tenant = Counter[int]()
        self.slots = max((worker.slots for worker in workers), default=0)
        self.unreserved = reserve.unreserved
        self._tenants, self._reserve = tenants, reserve
        self._workers = [worker for worker in workers if not worker.is_full]
        self._slow = much_slower(workers)
        self._leased = {worker.id: worker.leased for worker in workers}
        self._budgets: dict[int, list[tuple[WorkerLoad, int]]] = {}  # By job.

    def has_room_for(self, job: OpenJob) -> bool:
        return bool(self._open_windows(job))

    def wanted(self, job: OpenJob) -> int:
        tenant, queued = self._tenants[job.tenant_id], job.queued - self.by_job[job.id]
        if tenant.limit is None:
            return queued
        if job.tenant_id in self._reserve.tenant_ids and not job.promised:
            return 0
        return max(0, min(queued, tenant.limit - tenant.leased - self.by_tenant[job.tenant_id]))

    def first_wanting(self, jobs: deque[OpenJob]) -> OpenJob | None:
        while jobs and not self.wanted(jobs[0]):
            jobs.popleft()
        return jobs[0] if jobs else None

    def first_promise(self, jobs: deque[OpenJob]) -> OpenJob | None:
        while (job := self.first_wanting(jobs)) and not self._allowance(job):
            jobs.popleft()
        return job

    def take(self, job: OpenJob, priority: Priority) -> int:
        """One lease for the job, on the emptiest worker."""
        worker, budget = min(self._open_windows(job), key=lambda each: self._fullness(*each))
        free = budget - self._leased[worker.id]
        count = min(self.wanted(job), free, worker.lease_size(job), self._allowance(job))
        self.unreserved -= count * (job.id not in self._reserve.job_ids)
        self._leased[worker.id] += count
        self.by_job[job.id] += count
        self.by_tenant[job.tenant_id] += count
        self.grants.append(
            Grant(worker_id=worker.id, job_id=job.id, count=count, priority=priority)
        )
        return count

    def _open_windows(self, job: OpenJob) -> list[tuple[WorkerLoad, int]]:
        """The workers that have room for the job, each with its window."""
        if job.id not in self._budgets:
            self._budgets[job.id] = [
                (worker, budget)
                for worker in self._workers
                if (budget := worker.budget_for(job)) >= worker.leased + worker.smallest_refill(job)
            ]
        return [(w, budget) for w, budget in self._budgets[job.id] if self._leased[w.id] < budget]

    def _fullness(self, worker: WorkerLoad, budget: int) -> tuple[bool, bool, float]:
        """Free slots come before spare room, and those of a much slower worker come last."""
        leased = self._leased[worker.id]
        return leased >= worker.slots, worker.id in self._slow, leased / budget

    def _allowance(self, job: OpenJob) -> int:
        return job.queued if job.id in self._reserve.job_ids else self.unreserved


class _FairQueue:
    """The jobs that are not promises, in their tenants' turns."""

    def __init__(
        self,
        order: JobOrder,
        tenants: Mapping[int, TenantUsage],
        clock: float,
        room: _Room,
        rules: Rules,
    ) -> None:
        self._tenants, self._room, self._clock = tenants, room, clock
        self._head_starts = order.head_starts
        self._longest_head_start = max(order.head_starts.values(), default=0)
        self._queues = {key: deque(jobs) for key, jobs in order.queues.items()}
        self._aged = _aged_jobs(order) if rules.deadline_aware else {}
        self._settled = {key: max(tenants[key].served, clock) for key in order.queues}
        self._in_flight = {
            key: sum(job.leased * job.request_weight for job in jobs) / tenants[key].weight
            for key, jobs in order.queues.items()
        }
        self._turns: list[tuple[float, int]] = []
        for key in self._queues:
            self._line_up(key)

    def peek(self) -> OpenJob | None:
        while self._turns and self._room.unreserved:
            if job := self._next_of(self._turns[0][1]):
                return job
            heapq.heappop(self._turns)
        return None

    def take(self, job: OpenJob) -> int:
        _, key = heapq.heappop(self._turns)
        # A tenant that cannot fill one worker would spend its limit on waiting behind spare work.
        limit = self._tenants[key].limit
        is_urgent = job.id in self._head_starts or (limit is not None and limit < self._room.slots)
        count = self._room.take(job, Priority.URGENT if is_urgent else Priority.NORMAL)
        self._in_flight[key] += count * job.request_weight / self._tenants[key].weight
        self._line_up(key)
        return count

    def clock(self) -> float:
        """It follows the least served of those left wanting. If nobody is, nobody is owed."""
        wanting = [served for key, served in self._settled.items() if self._next_of(key)]
        return min(wanting) if wanting else max(self._settled.values(), default=self._clock)

    def _line_up(self, key: int) -> None:
        if job := self._room.first_wanting(self._queues[key]):
            head_start = self._head_starts.get(job.id, 0)
            # Another's urgency never shuts a tenant out: with nothing in flight, it has as much.
            if not self._in_flight[key]:
                head_start = self._longest_head_start
            count = self._settled[key] + self._in_flight[key] - head_start
            heapq.heappush(self._turns, (count, key))

    def _next_of(self, key: int) -> OpenJob | None:
        aged, room = self._aged.get(key), self._room
        if aged and room.wanted(aged):
            of_tenant = self._tenants[key].leased + room.by_tenant[key]
            if aged.leased + room.by_job[aged.id] <= AGING_SHARE * of_tenant:
                return aged
        return room.first_wanting(self._queues[key])


def _aged_jobs(order: JobOrder) -> dict[int, OpenJob]:
    oldest = (
        max(jobs, key=lambda job: (job.queued > 0, job.age)) for jobs in order.queues.values()
    )
    return {job.tenant_id: job for job in oldest if job.age > AGING_SECONDS or job.time_left < 0}
