"""Whether a deadline can be promised without endangering those that were promised before."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from scheduling.policy.backlog import OpenJob, Rules, TenantStanding, token_seconds
from scheduling.policy.speed import Capacity


@dataclass(frozen=True, slots=True)
class PromiseBook:
    jobs: Sequence[OpenJob]  # All that are running, promised or not.
    tenants: Mapping[int, TenantStanding]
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
        blocking = sum(
            job.leased * job.request_seconds(self.capacity) for job in self.jobs if not job.promised
        )
        due = own = longest = 0.0
        for job in sorted(promises, key=lambda job: (job.time_left, job is new)):
            seconds = self._booking(job)
            due += seconds
            own += seconds if job.tenant_id == new.tenant_id else 0
            longest = max(longest, job.lengths.longest_bound * pace)
            needed = max(due / share, due + blocking, own / (share * self.rules.tenant_share))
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
        seconds = job.requests * job.request_seconds_bound(self.capacity)
        limit = self.tenants[job.tenant_id].limit
        if limit is None:
            return seconds
        # A tenant that may not fill the reserved share still occupies it for as long as it runs.
        return seconds * max(1, self.rules.reserved_share * self.capacity.crowd / max(limit, 1))

    def _slowest_pace(self, new: OpenJob) -> float:
        """With every batch full: other jobs may arrive at any time."""
        full_batch = self.capacity.crowd * self.capacity.output
        return max(full_batch, token_seconds([*self.jobs, new], self.capacity))
