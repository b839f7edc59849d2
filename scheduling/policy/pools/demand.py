"""Converts one revision's backlog to the jobs that placement takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from scheduling.policy.admission import AdmissionTest
from scheduling.policy.backlog import OpenJob, Rules, Tenants
from scheduling.policy.capacity import Capacity
from scheduling.policy.estimator import DeadlineEstimator
from scheduling.policy.pools.values import ModelBacklog, PoolJob

# The work of a job whose speed is unknown: enough to earn a turn, in which the speed is measured.
_GUESSED_SHARE = 0.05  # Of its window.
_GUESSED_SECONDS = 60


@dataclass(frozen=True, slots=True, kw_only=True)
class Demand:
    jobs: Sequence[OpenJob]
    tenants: Tenants
    virtual_time: float
    capacity: Capacity | None  # Of one typical worker.
    rules: Rules

    def backlog(self) -> ModelBacklog:
        if self.capacity is None:
            return ModelBacklog(jobs=list(map(_guess, self.jobs)), is_divisible=False)
        # Dispatch puts a job last if it would be late, but it may get more workers than one.
        estimates = [
            DeadlineEstimator(self.capacity, each).medians(
                self.jobs, self.tenants, self.virtual_time
            )
            for each in {self.rules, replace(self.rules, deadline_aware=False)}
        ]
        promises = self.promises()
        promised = {job.id: job for job in promises.jobs}
        jobs = [
            replace(promised.get(job.id) or _guess(job), work=work, is_guess=False)
            for job in self.jobs
            for work in [min(each[job.id] for each in estimates)]
        ]
        is_divisible = any(j.queued and self.tenants[j.tenant_id].limit is None for j in self.jobs)
        return replace(promises, jobs=jobs, is_divisible=is_divisible)

    def promises(self) -> ModelBacklog:
        """The promises alone. One that is late, or overruns its booking, is an ordinary job."""
        if self.capacity is None:
            return ModelBacklog(jobs=[])
        kept = [j for j in self.jobs if j.promised and j.time_left > 0 and not j.overruns]
        tail = max((job.tail_seconds(self.capacity) for job in kept), default=0)
        return ModelBacklog(jobs=list(self._booked(kept, self.capacity)), tail_seconds=tail)

    def _booked(self, promises: list[OpenJob], capacity: Capacity) -> Iterator[PoolJob]:
        test, booked = AdmissionTest(self.jobs, self.tenants, capacity, self.rules), 0.0
        for job in sorted(promises, key=lambda job: (job.time_left, job.id)):
            seconds = test.booked_seconds(job) / max(self.rules.reserved_share, 1e-9)
            booked += seconds
            # Under a concurrency limit, a second worker saves no time.
            early = job.tail_seconds(capacity) + (seconds if test.is_limited(job) else 0)
            window = job.age + job.time_left
            yield PoolJob(
                id=job.id, due_in=job.time_left - early, window=window, work=booked, booked=booked
            )


def _guess(job: OpenJob) -> PoolJob:
    window = job.age + job.time_left
    return PoolJob(
        id=job.id,
        due_in=job.time_left,
        window=window,
        work=min(_GUESSED_SHARE * window, _GUESSED_SECONDS),
        is_call=job.waiting or job.flex,
        is_guess=True,
    )
