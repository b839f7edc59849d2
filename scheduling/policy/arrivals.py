"""Predicts the delay that later jobs will cause, if jobs keep arriving as they lately have."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from scheduling.policy.backlog import OpenJob, Rules, Tenants
from scheduling.policy.capacity import Capacity
from scheduling.policy.priorities import JobOrder

RECENT_JOBS = 100
_ITERATIONS = 12

Vector = NDArray[np.float64]  # A value for each recent job.


class Arrival(NamedTuple):
    """A job that was admitted lately. Its times are in seconds ago."""

    tenant_id: int
    created: float
    started: float
    ended: float  # 0 while it runs.
    window: float  # Its completion window, in seconds.
    promised: bool
    requests: int
    mean_input: float
    mean_output: float

    def overlaps(self, other: "Arrival") -> bool:
        """Whether it was sent while that job of its own tenant ran."""
        return self.tenant_id == other.tenant_id and other.started > self.created > other.ended


@dataclass(frozen=True, slots=True)
class Traffic:
    arrivals: Sequence[Arrival] = ()
    overlapping: Sequence[bool] = ()  # For each, whether its tenant had a job running.
    seconds: float = 1  # The time over which they came.

    @classmethod
    def of(cls, recent: Sequence[Arrival]) -> Self:
        """Leaves out each tenant's oldest job: it starts the clock, and one job is not a rate."""
        oldest = {job.tenant_id: job for job in sorted(recent, key=lambda job: job.created)}
        arrivals = [job for job in recent if job is not oldest[job.tenant_id]]
        overlapping = [any(map(job.overlaps, recent)) for job in arrivals]
        return cls(arrivals, overlapping, max([1, *(job.created for job in recent)]))


class LaterWork:
    """The work that will arrive, and be dispatched ahead of a job's last request.

    Each recent job is expected to come again once in `Traffic.seconds`, but never twice, so that
    one burst is not taken for a lasting rate. Work is in fleet seconds.
    """

    def __init__(
        self, traffic: Traffic, order: JobOrder, tenants: Tenants, capacity: Capacity, rules: Rules
    ) -> None:
        self._order, self._tenants, self._capacity = order, tenants, capacity
        self._period, self._share = traffic.seconds, min(max(rules.reserved_share, 1e-6), 1 - 1e-6)
        jobs = traffic.arrivals
        each = [capacity.seconds(job.mean_input, job.mean_output) for job in jobs]
        self._work = np.maximum(each, capacity.overhead.handling) * [job.requests for job in jobs]
        self._windows = np.array([job.window for job in jobs])
        self._promised = np.array([job.promised for job in jobs], dtype=bool)
        self._overlapping = np.array(traffic.overlapping, dtype=bool)
        self._tenant_ids = np.array([job.tenant_id for job in jobs], dtype=int)
        # The tenants that sent them, and each job's index among those.
        self._senders, self._sender = np.unique(self._tenant_ids, return_inverse=True)
        senders = self._senders.tolist()
        self._backlogs = np.array([self._queued(order.queues.get(key, ())) for key in senders])
        self._weights = np.array([tenants[k].weight if k in tenants else 1 for k in senders])
        self._all_promised = self._queued(order.promises)
        self._all_others = sum(map(self._queued, order.queues.values()))

    def load(self, job: OpenJob) -> float:
        """The share of the fleet's time that later work will take while the job runs."""
        return min(1, float(self._work_beside(job).sum()) / self._period)

    def delay(self, job: OpenJob, wait: float) -> float:
        """The seconds that it adds to `wait`, after which the job's last request would start."""
        if not (job.queued and (work := self._work_beside(job)).any()):
            return 0
        queue = self._order.promises if job.promised else self._order.queues[job.tenant_id]
        own = self._queued([*takewhile(lambda other: other is not job, queue), job])
        ahead = self._ahead_of_promise if job.promised else self._ahead_of_best_effort
        delay = 0.0
        for _ in range(_ITERATIONS):  # A longer wait lets more arrive.
            delay = float(ahead(job, work, own, wait + delay))
        return delay

    def _work_beside(self, job: OpenJob) -> Vector:
        """A tenant that waits for each job before it sends the next never competes with itself."""
        return np.where((self._tenant_ids != job.tenant_id) | self._overlapping, self._work, 0)

    def _ahead_of_promise(self, job: OpenJob, work: Vector, own: float, wait: float) -> float:
        """Promises that are due sooner, and the unreserved share of best-effort work."""
        sooner: float = (self._due_sooner(job, wait) * work)[self._promised].sum()
        ratio = 0 if job.id in self._order.at_risk else (1 - self._share) / self._share
        others: float = self._arriving(work, wait, ratio * own)[~self._promised].sum()
        served = min(self._all_others + others, ratio * (own + sooner))
        return sooner + served - min(self._all_others, ratio * own)

    def _ahead_of_best_effort(self, job: OpenJob, work: Vector, own: float, wait: float) -> float:
        """Its tenant's jobs that are due sooner, other tenants' turns, and promises."""
        times = self._due_sooner(job, wait)
        if job.id in self._order.late:  # It gives way to any job that can still be on time.
            times = np.where(work < self._windows * (1 - self._share), self._times(wait), times)
        sooner = (times * work)[(self._tenant_ids == job.tenant_id) & ~self._promised].sum()
        # Under VTC another tenant gets as much as this one does, by weight, or all that it has.
        weights = self._weights / self._tenants[job.tenant_id].weight
        weights *= self._senders != job.tenant_id
        arriving = self._arriving(work, wait, own + sooner) * ~self._promised
        wanted = self._backlogs + np.bincount(self._sender, arriving)
        before = np.minimum(self._backlogs, weights * own).sum()
        more = sooner + np.minimum(wanted, weights * (own + sooner)).sum() - before
        ratio = self._share / (1 - self._share)
        promised = self._all_promised + self._arriving(work, wait, wait)[self._promised].sum()
        served = min(promised, ratio * (own + before + more))
        return float(more + served - min(self._all_promised, ratio * (own + before)))

    def _times(self, wait: float) -> float:
        """How often a recent job comes again within the wait."""
        return min(1, wait / self._period)

    def _due_sooner(self, job: OpenJob, wait: float) -> Vector:
        """How often each recent job comes again early enough to be due before this one."""
        return np.clip(np.minimum(wait, job.time_left - self._windows) / self._period, 0, 1)

    def _arriving(self, work: Vector, wait: float, most: float) -> Vector:
        """Each recent job's expected work. On average one comes halfway through the wait, so it
        gets half of the `most` that it could have had."""
        return self._times(wait) * np.minimum(work, most / 2)

    def _queued(self, jobs: Iterable[OpenJob]) -> float:
        return sum(job.queued * job.request_seconds(self._capacity) for job in jobs)
