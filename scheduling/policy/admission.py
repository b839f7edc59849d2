"""Admission control for strict jobs: an earliest-deadline-first (EDF) feasibility test."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from scheduling.policy.backlog import OVERHEAD_MARGIN, OpenJob, Rules, Tenants, token_seconds
from scheduling.policy.speed import Capacity


@dataclass(frozen=True, slots=True)
class AdmissionTest:
    jobs: Sequence[OpenJob]  # All running jobs, promised or not.
    tenants: Tenants
    capacity: Capacity
    rules: Rules

    def can_promise(self, new: OpenJob) -> bool:
        """Whether the new job's deadline can be promised without breaking an earlier promise.

        At its deadline and each later one, the promised work then due must fit in the reserved
        share, with room for the longest request. Promises due sooner run first, so are unaffected.
        """
        share = self.rules.reserved_share
        if self.tenants[new.tenant_id].limit == 0 or not share * self.rules.tenant_share:
            return False
        promises = [job for job in self.jobs if job.promised and job.time_left > 0] + [new]
        pace = self._slowest_pace(new)
        # Leased requests are not preempted, so those of jobs not yet due can block a promise.
        blocking = sum(self._leased_seconds(job, new) for job in self.jobs)
        due = tenant_due = longest = 0.0  # `tenant_due` is the new job's tenant's part of `due`.
        any_limited = False
        for job in sorted(promises, key=lambda job: (job.time_left, job is new)):
            seconds = self._booked_seconds(job)
            due += seconds
            tenant_due += seconds if job.tenant_id == new.tenant_id else 0
            blocking -= self._leased_seconds(job, new)
            longest = max(longest, job.longest_seconds_bound(self.capacity, pace))
            # A job under a concurrency limit cannot make up for a wait by taking every slot later.
            any_limited |= self._is_limited(job)
            behind_leases = due / share + blocking if any_limited else due + blocking
            tenant_needed = tenant_due / (share * self.rules.tenant_share)
            needed = max(due / share, behind_leases, tenant_needed)
            if job.time_left >= new.time_left and needed + longest > job.time_left:
                return False
        return True

    def shortest_window(self, new: OpenJob, windows: range) -> int | None:
        """The shortest of these completion windows, in seconds, that could be promised."""
        index = bisect_left(
            windows, True, key=lambda s: self.can_promise(replace(new, time_left=s))
        )
        return windows[index] if index < len(windows) else None

    def _booked_seconds(self, job: OpenJob) -> float:
        """The fleet seconds that a promise books. If its tenant's concurrency limit keeps it from
        filling the reserved share, it still occupies that share for as long as it runs."""
        limited = self._under_limit(job, job.engine_seconds_bound(self.capacity))
        unlimited = job.request_seconds_bound(self.capacity)
        return job.requests * max(unlimited, self.rules.reserved_share * limited)

    def _is_limited(self, job: OpenJob) -> bool:
        return self._booked_seconds(job) > job.requests * job.request_seconds_bound(self.capacity)

    def _leased_seconds(self, job: OpenJob, new: OpenJob) -> float:
        """The seconds for which the job's leased requests can block the new one. That is longer
        within one tenant, where they may hold the few slots that its concurrency limit allows."""
        if job.tenant_id == new.tenant_id and self._is_limited(job):
            return job.leased * self._under_limit(job, job.engine_seconds(self.capacity))
        return job.leased * job.request_seconds(self.capacity)

    def _under_limit(self, job: OpenJob, engine_seconds: float) -> float:
        """Seconds per request under the tenant's concurrency limit, with the engines full."""
        limit = self.tenants[job.tenant_id].limit
        round_trip = OVERHEAD_MARGIN * self.capacity.overhead.round_trip
        in_flight = engine_seconds * self.capacity.max_concurrency + round_trip
        return 0 if limit is None else in_flight / max(limit, 1)

    def _slowest_pace(self, new: OpenJob) -> float:
        """Seconds per output token with every batch full, since other jobs may come at any time."""
        full_batch = self.capacity.max_concurrency * self.capacity.output
        return max(full_batch, token_seconds([*self.jobs, new], self.capacity))
