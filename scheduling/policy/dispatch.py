"""Decides which jobs get the free room on one revision's workers.

Promises get their reserved share by EDF, or everything when at risk. The rest is shared by VTC
(Virtual Token Counter: Sheng et al., OSDI 2024): the tenant with the fewest weighted tokens served
goes next. Counters never lag the virtual time, so neither idleness nor many jobs gain anything.
"""

import heapq
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from scheduling.policy.backlog import OpenJob, Rules, Tenants
from scheduling.policy.capacity import Capacity
from scheduling.policy.lease_budget import WorkerLoad, much_slower
from scheduling.policy.priorities import JobOrder, prioritize
from scheduling.policy.protection import Guard, Placement, protect
from scheduling.policy.reserve import Reserve
from workers.messages import Priority

# A tenant's oldest job, once it is this old or late, gets this share of the tenant's leases.
AGING_SECONDS = 600
AGING_SHARE = 1 / 8


@dataclass(frozen=True, slots=True, kw_only=True)
class Grant:
    """A decision to lease `count` requests of one job to one worker."""

    worker_id: int
    job_id: int
    count: int
    priority: Priority = Priority.NORMAL
    isolation_size: int | None = None  # Set for a grant of suspects; see `isolation`.


@dataclass(frozen=True, slots=True)
class SchedulerState:
    """The state that carries over from one plan to the next."""

    virtual_time: float = 0
    owed_to_promises: float = 0  # Fleet seconds by which promises are behind their share.


@dataclass(frozen=True, slots=True)
class Plan:
    grants: list[Grant]
    state: SchedulerState
    guards: Mapping[int, Guard]  # By worker id. The caller takes back the leases that they exclude.


def plan(
    workers: Sequence[WorkerLoad],
    jobs: Sequence[OpenJob],
    tenants: Tenants,
    state: SchedulerState,
    capacity: Capacity | None,
    rules: Rules,
) -> Plan:
    """Grants leases one by one, until no job that is left has room."""
    flex = [job for job in jobs if job.flex]
    jobs = [replace(job, queued=0) if job.flex else job for job in jobs]
    order = prioritize(jobs, tenants, capacity, rules)
    guards = protect(order, jobs, workers, capacity, rules) if capacity else {}
    slots, budget = sum(w.slots for w in workers), sum(w.budget for w in workers)
    reserve = Reserve.of(order, tenants, rules, slots=slots, budget=budget)
    room = _Room(workers, tenants, reserve, Placement(order, workers, guards, capacity, rules))
    promises = deque(order.promises)
    fair = _FairQueue(order, tenants, state.virtual_time, room, rules)
    owed, others_have_room = state.owed_to_promises, True
    while room.is_open:
        promise, other = room.first_promise(promises), fair.peek() if others_have_room else None
        is_shared = promise and other and promise.id not in order.at_risk
        job = promise if promise and (owed >= 0 or not is_shared) else other
        if job is None:
            break
        if not room.has_room_for(job):
            # A job of long requests has a smaller lease budget. It waits rather than lose its turn.
            room.close_workers_of(job)
            if job is promise:
                promises.popleft()
            else:
                others_have_room = False
            continue
        if job is promise:
            count, gain = room.take(job, Priority.PROMISE), rules.reserved_share - 1
        else:
            count, gain = fair.take(job), rules.reserved_share
        # A deficit counter: best-effort leases raise it, and promises' leases lower it.
        owed = owed + gain * count * job.request_seconds(capacity) if is_shared and capacity else 0
    room.fill_free_slots(flex)
    return Plan(room.grants, SchedulerState(fair.virtual_time(), owed), guards)


class _Room:
    """Tracks the free room on the workers, and the grants so far, while a plan is made."""

    def __init__(
        self,
        workers: Sequence[WorkerLoad],
        tenants: Tenants,
        reserve: Reserve,
        placement: Placement,
    ) -> None:
        self.grants: list[Grant] = []
        self.by_job = Counter[int]()
        self.by_tenant = Counter[int]()
        self.slots = max((worker.slots for worker in workers), default=0)
        self.unreserved = reserve.unreserved
        self._tenants, self._reserve, self._placement = tenants, reserve, placement
        self._workers = [worker for worker in workers if not worker.is_full]
        self._slow = much_slower(workers)
        self._leased = {worker.id: worker.leased for worker in workers}
        self._budgets: dict[int, list[tuple[WorkerLoad, int]]] = {}  # By job.

    @property
    def is_open(self) -> bool:
        return bool(self._workers)

    def close_workers_of(self, job: OpenJob) -> None:
        """Grants nothing more on the workers that could run the job."""
        self._workers = [w for w in self._workers if not self._placement.limit(job, w.id)]
        self._budgets.clear()

    def has_room_for(self, job: OpenJob) -> bool:
        return bool(self._with_room(job))

    def leasable(self, job: OpenJob) -> int:
        """How many more requests the job may lease, within its tenant's concurrency limit."""
        tenant, queued = self._tenants[job.tenant_id], job.queued - self.by_job[job.id]
        if tenant.limit is None:
            return queued
        if job.tenant_id in self._reserve.tenant_ids and not job.promised:
            return 0
        return max(0, min(queued, tenant.limit - tenant.leased - self.by_tenant[job.tenant_id]))

    def first_leasable(self, jobs: deque[OpenJob]) -> OpenJob | None:
        while jobs and not self.leasable(jobs[0]):
            jobs.popleft()
        return jobs[0] if jobs else None

    def first_promise(self, jobs: deque[OpenJob]) -> OpenJob | None:
        """The first promise that can lease a request. Those before it are dropped from `jobs`."""
        while (job := self.first_leasable(jobs)) and not self._allowance(job):
            jobs.popleft()
        return job

    def take(self, job: OpenJob, priority: Priority) -> int:
        """Grants the job one lease on the emptiest worker, and returns its request count."""
        worker, budget = min(self._with_room(job), key=lambda each: self._fullness(*each))
        free = min(budget - self._leased[worker.id], self._placement.limit(job, worker.id))
        count = min(self.leasable(job), free, worker.lease_size(job), self._allowance(job))
        self.unreserved -= count * (job.id not in self._reserve.job_ids)
        self._leased[worker.id] += count
        self._placement.add(job, worker.id, count)
        self.by_job[job.id] += count
        self.by_tenant[job.tenant_id] += count
        self.grants.append(
            Grant(worker_id=worker.id, job_id=job.id, count=count, priority=priority)
        )
        return count

    def fill_free_slots(self, jobs: Sequence[OpenJob]) -> None:
        """Grants flex jobs the slots that are still free, to the least served tenant first."""
        for job in sorted(jobs, key=lambda job: (self._tenants[job.tenant_id].served, job.id)):
            while self.leasable(job) and self._allowance(job) and self.has_room_for(job):
                self.take(job, Priority.NORMAL)

    def _with_room(self, job: OpenJob) -> list[tuple[WorkerLoad, int]]:
        """The workers that have room for the job, each with its lease budget."""
        if job.id not in self._budgets:
            self._budgets[job.id] = [
                (worker, budget)
                for worker in self._workers
                if (budget := worker.budget_for(job)) >= worker.leased + worker.smallest_refill(job)
            ]
        return [
            (worker, budget)
            for worker, budget in self._budgets[job.id]
            if self._leased[worker.id] < budget and self._placement.limit(job, worker.id)
        ]

    def _fullness(self, worker: WorkerLoad, budget: int) -> tuple[bool, bool, float]:
        """A worker's sort key: free slots before spare room; in each, much slower workers last."""
        leased = self._leased[worker.id]
        return leased >= worker.slots, worker.id in self._slow, leased / budget

    def _allowance(self, job: OpenJob) -> int:
        """How many requests the job may lease without taking reserved slots; see `reserve`."""
        return job.queued if job.id in self._reserve.job_ids else self.unreserved


class _FairQueue:
    """The VTC queue of best-effort jobs: a heap of tenants, by weighted tokens served."""

    def __init__(
        self, order: JobOrder, tenants: Tenants, start: float, room: _Room, rules: Rules
    ) -> None:
        self._tenants, self._room, self._start = tenants, room, start
        self._head_starts = order.head_starts
        self._longest_head_start = max(order.head_starts.values(), default=0)
        self._queues = {key: deque(jobs) for key, jobs in order.queues.items()}
        self._aged = _aged_jobs(order) if rules.deadline_aware else {}
        self._settled = {key: max(tenants[key].served, start) for key in order.queues}
        self._in_flight = {
            key: sum(job.leased * job.request_weight for job in jobs) / tenants[key].weight
            for key, jobs in order.queues.items()
        }
        self._heap: list[tuple[float, int]] = []
        for key in self._queues:
            self._push(key)

    def peek(self) -> OpenJob | None:
        while self._heap and self._room.unreserved:
            if job := self._next_job(self._heap[0][1]):
                return job
            heapq.heappop(self._heap)
        return None

    def take(self, job: OpenJob) -> int:
        _, key = heapq.heappop(self._heap)
        # A tenant that cannot fill one worker would spend its limit on waiting behind spare work.
        limit = self._tenants[key].limit
        is_urgent = job.id in self._head_starts or (limit is not None and limit < self._room.slots)
        is_urgent |= job.waiting
        count = self._room.take(job, Priority.URGENT if is_urgent else Priority.NORMAL)
        self._in_flight[key] += count * job.request_weight / self._tenants[key].weight
        self._push(key)
        return count

    def virtual_time(self) -> float:
        """The fewest weighted tokens served to any tenant with queued work, or the most if none
        has any. A returning tenant starts from here, so being idle earns it no credit."""
        backlogged = [served for key, served in self._settled.items() if self._next_job(key)]
        return min(backlogged) if backlogged else max(self._settled.values(), default=self._start)

    def _push(self, key: int) -> None:
        if job := self._room.first_leasable(self._queues[key]):
            head_start = self._head_starts.get(job.id, 0)
            # A tenant with nothing in flight gets the longest head start, so none starves it.
            if not self._in_flight[key]:
                head_start = self._longest_head_start
            count = self._settled[key] + self._in_flight[key] - head_start
            heapq.heappush(self._heap, (count, key))

    def _next_job(self, key: int) -> OpenJob | None:
        """The tenant's next job: its aged one while that is under AGING_SHARE, else its first."""
        aged, room = self._aged.get(key), self._room
        if aged and room.leasable(aged):
            of_tenant = self._tenants[key].leased + room.by_tenant[key]
            if aged.leased + room.by_job[aged.id] <= AGING_SHARE * of_tenant:
                return aged
        return room.first_leasable(self._queues[key])


def _aged_jobs(order: JobOrder) -> dict[int, OpenJob]:
    oldest = (
        max(jobs, key=lambda job: (job.queued > 0, job.age)) for jobs in order.queues.values()
    )
    return {job.tenant_id: job for job in oldest if job.age > AGING_SECONDS or job.time_left < 0}
