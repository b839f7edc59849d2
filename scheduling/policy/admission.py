"""Whether a deadline can be promised without endangering those that were promised before."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from scheduling.policy.backlog import OVERHEAD_MARGIN, OpenJob, Rules, TenantUsage, token_seconds
from scheduling.policy.speed import Capacity


@dataclass(frozen=True, slots=True)
class AdmissionTest:
    jobs: Sequence[OpenJob]  # All that are running, promised or not.
    tenants: Mapping[int, TenantUsage]
    capacity: Capacity
    rules: Rules

    def can_promise(self, new: OpenJob) -> bool:
        """At its deadline and each later one, the work due must fit in the reserved share, with
        room for the longest request. Earlier promises run before it, so it cannot harm them."""
        share = self.rules.reserved_share
        if self.tenants[new.tenant_id].limit == 0 or not share * self.rules.tenant_share:
            return False
        promises = [job for job in self.jobs if job.promised and job.time_left > 0] + [new]
        pace = self._slowest_pace(new)
        # What is leased cannot be taken back, whatever the shares are.
        blocking = sum(self._leased_seconds(job, new) for job in self.jobs)
        due = own = longest = 0.0
        any_confined = False
        for job in sorted(promises, key=lambda job: (job.time_left, job is new)):
            seconds = self._booking(job)
            due += seconds
            own += seconds if job.tenant_id == new.tenant_id else 0
            blocking -= self._leased_seconds(job, new)
            longest = max(longest, job.longest_seconds_bound(self.capacity, pace))
            # With few slots, it cannot make up for a wait by taking everything afterwards.
            any_confined |= self._is_confined(job)
            behind_leases = due / share + blocking if any_confined else due + blocking
            needed = max(due / share, behind_leases, own / (share * self.rules.tenant_share))
            if job.time_left >= new.time_left and needed + longest > job.time_left:
                return False
        return True

    def shortest_window(self, new: OpenJob, windows: range) -> int | None:
        """The first of these, in seconds, that could be promised."""
        index = bisect_left(
            windows, True, key=lambda s: self.can_promise(replace(new, time_left=s))
        )
        return windows[index] if index < len(windows) else None

    def _booking(self, job: OpenJob) -> float:
        """A tenant that may not fill the reserved share still occupies it while it runs."""
        confined = self._through_limit(job, job.engine_seconds_bound(self.capacity))
        alone = job.request_seconds_bound(self.capacity)
        return job.requests * max(alone, self.rules.reserved_share * confined)

    def _is_confined(self, job: OpenJob) -> bool:
        return self._booking(job) > job.requests * job.request_seconds_bound(self.capacity)

    def _leased_seconds(self, job: OpenJob, new: OpenJob) -> float:
        """Those of the new job's own tenant may be holding the few slots that it is allowed."""
        if job.tenant_id == new.tenant_id and self._is_confined(job):
            return job.leased * self._through_limit(job, job.engine_seconds(self.capacity))
        return job.leased * job.request_seconds(self.capacity)

    def _through_limit(self, job: OpenJob, engine_seconds: float) -> float:
        """The time for each request that its tenant's limit allows, with the engines full."""
        limit = self.tenants[job.tenant_id].limit
        round_trip = OVERHEAD_MARGIN * self.capacity.overhead.round_trip
        in_flight = engine_seconds * self.capacity.max_concurrency + round_trip
        return 0 if limit is None else in_flight / max(limit, 1)

    def _slowest_pace(self, new: OpenJob) -> float:
        """With every batch full: other jobs may arrive at any time."""
        full_batch = self.capacity.max_concurrency * self.capacity.output
        return max(full_batch, token_seconds([*self.jobs, new], self.capacity))
