"""Admission control for strict jobs: an earliest-deadline-first (EDF) feasibility test."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from scheduling.policy.backlog import OVERHEAD_MARGIN, OpenJob, Rules, Tenants, unfinished_share
from scheduling.policy.capacity import Capacity
from scheduling.policy.isolation import Suspects


@dataclass(frozen=True, slots=True)
class AdmissionTest:
    jobs: Sequence[OpenJob]  # All running jobs, promised or not.
    tenants: Tenants
    capacity: Capacity  # The fleet's `for_promises`.
    rules: Rules
    suspects: Sequence[Suspects] = ()
    # For a pooled model: whether a promise also fits between the loads and the other models' ones.
    fits_pool: Callable[[OpenJob], bool] | None = None

    def can_promise(self, new: OpenJob) -> bool:
        """Whether the new job's deadline can be promised without breaking an earlier promise.

        The promised work due by its deadline, and by each later one, must leave the time that
        `OpenJob.needed_seconds` asks for. Promises due sooner run first, so are unaffected.
        """
        share = self.rules.reserved_share
        if self.tenants[new.tenant_id].limit == 0 or not share * self.rules.tenant_share:
            return False
        promises = [job for job in self.jobs if job.promised and job.time_left > 0] + [new]
        # Aborting is a last resort, so a promise books the wait for other jobs' leases.
        unfinished = unfinished_share(self.jobs, self.capacity)
        blocking = sum(self._leased_seconds(job, new) for job in self.jobs)
        rerun = self._rerun_seconds()
        due = tenant_due = 0.0  # `tenant_due` is the new job's tenant's part of `due`.
        any_limited = False
        for job in sorted(promises, key=lambda job: (job.time_left, job is new)):
            seconds = self.booked_seconds(job)
            due += seconds
            tenant_due += seconds if job.tenant_id == new.tenant_id else 0
            blocking -= self._leased_seconds(job, new)
            # A wait normally comes out of the unreserved share, since a promise can catch up by
            # taking every slot. One under a concurrency limit cannot, so it books the wait as work.
            any_limited |= self.is_limited(job)
            work, wait = (
                (due + share * blocking, 0) if any_limited else (due, unfinished * blocking)
            )
            work = max(work, tenant_due / self.rules.tenant_share)
            needed = job.needed_seconds(work, wait + rerun, self.capacity, self.rules)
            if job.time_left >= new.time_left and needed > job.time_left:
                return False
        return self.fits_pool is None or self.fits_pool(new)

    def shortest_window(self, new: OpenJob, windows: range) -> int | None:
        """The shortest of these completion windows, in seconds, that could be promised."""
        index = bisect_left(
            windows, True, key=lambda s: self.can_promise(replace(new, time_left=s))
        )
        return windows[index] if index < len(windows) else None

    def booked_seconds(self, job: OpenJob) -> float:
        """The fleet seconds that a promise books. If its tenant's concurrency limit keeps it from
        filling the reserved share, it still occupies that share for as long as it runs."""
        limited = self._under_limit(job, job.engine_seconds_bound(self.capacity))
        unlimited = job.request_seconds_bound(self.capacity)
        return job.requests * max(unlimited, self.rules.reserved_share * limited)

    def _rerun_seconds(self) -> float:
        """The time for promises' suspects to rerun, in small batches on one worker. Best-effort
        suspects take none: they wait for any promise that needs their worker."""
        jobs, workers = {job.id: job for job in self.jobs}, max(1, len(self.capacity.workers))
        seconds = 0.0
        for group in self.suspects:
            if group.promised and (job := jobs.get(group.job_id)):
                steps = math.ceil(group.count / group.isolation_size) * job.lengths.longest
                work = workers * group.count * job.request_seconds(self.capacity)
                seconds += work + steps * self.capacity.step
        return seconds

    def is_limited(self, job: OpenJob) -> bool:
        return self.booked_seconds(job) > job.requests * job.request_seconds_bound(self.capacity)

    def _leased_seconds(self, job: OpenJob, new: OpenJob) -> float:
        """The seconds for which the job's leased requests can block the new one. That is longer
        within one tenant, where they may hold the few slots that its concurrency limit allows."""
        if job.tenant_id == new.tenant_id and self.is_limited(job):
            return job.leased * self._under_limit(job, job.engine_seconds(self.capacity))
        return job.leased * job.request_seconds(self.capacity)

    def _under_limit(self, job: OpenJob, engine_seconds: float) -> float:
        """Seconds per request under the tenant's concurrency limit, with the engines full."""
        limit = self.tenants[job.tenant_id].limit
        round_trip = OVERHEAD_MARGIN * self.capacity.overhead.round_trip
        in_flight = engine_seconds * self.capacity.max_concurrency + round_trip
        return 0 if limit is None else in_flight / max(limit, 1)
