"""Protects a promise at risk from other jobs' requests, so that its admission's assumptions hold.

A request in a full engine waits for every other request's prompt and tokens, so its pace has no
useful bound. Admission books the pace of an empty engine instead, and dispatch makes that true when
it must. A promise's *slack* on a worker is its time left, less the promised work there and its
tail (`OpenJob.tail_seconds`). Other jobs' leases there must fit in the slack:

1. Those of jobs that are not at risk must also leave time for a lost worker.
2. A job whose leases no longer fit gets no more, and its waiting ones are taken back.
3. With no slack at all, the running requests of jobs that are not at risk are aborted.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from scheduling.policy.backlog import OpenJob, Rules
from scheduling.policy.capacity import Capacity
from scheduling.policy.lease_budget import WorkerLoad
from scheduling.policy.priorities import JobOrder

_REFILL = 0.5  # The share of the spare seconds that a plan uses, or it would soon take them back.


class Limit(NamedTuple):
    exempt: Set[int]  # Job ids.
    spare_seconds: float  # Of the worker, for more leases of the other jobs. It may be negative.


@dataclass(slots=True)
class Guard:
    """The protection on one worker."""

    limits: list[Limit] = field(default_factory=list)
    aborted: Set[int] = frozenset()  # The jobs whose running requests are queued again.

    def spare_seconds(self, job_id: int) -> float:
        applying = (seconds for exempt, seconds in self.limits if job_id not in exempt)
        return min(applying, default=math.inf)

    def excludes(self, job_id: int) -> bool:
        return self.spare_seconds(job_id) < 0

    def limits_any(self, job_ids: Set[int]) -> bool:
        return any(not job_ids <= limit.exempt for limit in self.limits)


def protect(
    order: JobOrder,
    jobs: Sequence[OpenJob],
    workers: Sequence[WorkerLoad],
    capacity: Capacity,
    rules: Rules,
) -> dict[int, Guard]:
    """The guards that are needed now, by worker id."""
    if not order.promises:
        return {}
    fast, by_id = capacity.for_promises, {job.id: job for job in jobs}
    measured = [(w, capacity.workers[w.id]) for w in workers if w.id in capacity.workers]
    # Seconds of each worker: the promised work up to the job in turn, and all its other leases.
    promised = defaultdict[int, float](float)
    others = {w.id: _leased_seconds(w, by_id, alone) for w, alone in measured}
    costliest = max(jobs, key=lambda job: job.request_seconds(fast))
    guards, earlier, due = dict[int, Guard](), set[int](), 0.0
    for job in (job for job in order.promises if job.id not in order.late):
        earlier = earlier | {job.id}
        due += job.requests * job.request_seconds_bound(fast)
        for worker, alone in measured:
            count = worker.by_job.get(job.id, 0)
            promised[worker.id] += count * job.request_seconds_bound(alone)
            others[worker.id] -= count * job.request_seconds(alone)
        wanted = sorted(fast.workers.keys() & others.keys(), key=others.__getitem__)[: job.queued]
        for worker, alone in measured:
            if job.id not in worker.by_job and worker.id not in wanted:
                continue
            work = max(promised[worker.id], due if worker.id in wanted else 0)
            slack = job.time_left - work - job.tail_seconds(alone)
            spare = slack - others[worker.id]
            with_loss = spare - job.loss_seconds(fast, rules)
            if _REFILL * with_loss >= worker.budget * costliest.request_seconds(alone):
                continue  # A whole lease budget of any job would still fit.
            guard, needy = guards.setdefault(worker.id, Guard()), order.at_risk | earlier
            guard.limits += [Limit(needy, with_loss), Limit(earlier, spare)]
            if slack < 0 and not guard.aborted:
                guard.aborted = worker.by_job.keys() - needy
    return guards


class Placement:
    """Which workers may take a job's requests, while a plan is made."""

    def __init__(
        self,
        order: JobOrder,
        workers: Sequence[WorkerLoad],
        guards: Mapping[int, Guard],
        capacity: Capacity | None,
        rules: Rules,
    ) -> None:
        self._promises, self._guards, self._rules = order.promises, guards, rules
        self._capacity = capacity
        self._held = {worker.id: dict(worker.by_job) for worker in workers}
        self._granted_seconds = defaultdict[int, float](float)  # On the guarded workers.
        self._room: dict[int, dict[int, int]] = {}  # By promise, then by worker.

    def limit(self, job: OpenJob, worker_id: int) -> int:
        """The most requests of the job that the worker may get in one lease."""
        most = job.queued
        if guard := self._guards.get(worker_id):
            seconds = _REFILL * guard.spare_seconds(job.id) - self._granted_seconds[worker_id]
            most = int(max(0, min(most, seconds / self._request_seconds(job, worker_id))))
        if not (most and job.promised):
            return most
        if job.id not in self._room:
            self._room[job.id] = self._room_in_time(job)
        even_share = math.ceil(job.requests / len(self._held))
        return min(self._room[job.id].get(worker_id, 0), even_share, most)

    def add(self, job: OpenJob, worker_id: int, count: int) -> None:
        if worker_id in self._guards:
            self._granted_seconds[worker_id] += count * self._request_seconds(job, worker_id)
        if job.promised:
            self._held[worker_id][job.id] = self._held[worker_id].get(job.id, 0) + count
            self._room.clear()

    def _request_seconds(self, job: OpenJob, worker_id: int) -> float:
        seconds = job.request_seconds(self._capacity.workers[worker_id]) if self._capacity else 0
        return max(seconds, 1e-9)

    def _room_in_time(self, job: OpenJob) -> dict[int, int]:
        """How many more of a promise's requests each worker could end in time, at its own speed.

        One that promises do not count on gets none. If none has time, they all get any number.
        """
        capacity = self._capacity and self._capacity.for_promises
        if not capacity or not (fast := capacity.workers.keys() & self._held.keys()):
            return dict.fromkeys(self._held, job.queued)
        time_left = job.time_left - job.loss_seconds(capacity, self._rules)
        ahead = [*takewhile(lambda other: other is not job, self._promises), job]
        room = {}
        for worker_id in fast:
            alone, held = capacity.workers[worker_id], self._held[worker_id]
            work = sum(held[j.id] * j.request_seconds_bound(alone) for j in ahead if j.id in held)
            seconds = max(0, time_left - job.tail_seconds(alone) - work)
            room[worker_id] = int(seconds / max(job.request_seconds_bound(alone), 1e-9))
        return room if any(room.values()) else dict.fromkeys(fast, job.queued)


def _leased_seconds(worker: WorkerLoad, jobs: Mapping[int, OpenJob], alone: Capacity) -> float:
    held = worker.by_job.items()
    return sum(count * jobs[key].request_seconds(alone) for key, count in held if key in jobs)


def idle_share(alone: Capacity, running: int) -> float:
    """The share of a guarded worker's time that its smaller batch wastes."""
    if not running:
        return 1
    unused = alone.step * max(0, 1 - running / alone.batch)
    return unused / max(unused + running * alone.output, 1e-12)


def aborted_seconds(job: OpenJob, alone: Capacity) -> float:
    """The engine time that one aborted request had used: its prompt, and half of its answer."""
    return alone.seconds(job.computed_input(alone), job.lengths.mean / 2)
