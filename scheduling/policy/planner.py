"""Whether a served model needs more workers, or fewer, to meet its deadlines.

Work is laid end to end, the earliest deadline first, against the time that workers will have by
each deadline. A best-effort job must also make it with the turns that other tenants take meanwhile.
A new worker is taken to be as fast as the present ones. Times are seconds from now.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from billing.money import format_usd
from scheduling.policy.durations import format_duration

# Workers are released only if the rest would be at most this busy. The gap to adding one keeps the
# advice from swinging, and leaves promises their reserved share.
RELEASE_LOAD = 0.5
MIN_IDLE_SECONDS = 60


class Action(enum.StrEnum):
    ADD = "add"
    KEEP = "keep"
    RELEASE = "release"


@dataclass(frozen=True, slots=True, kw_only=True)
class JobDemand:
    due_in: float
    worker_seconds: float
    shared_seconds: float = 0  # Of one worker: all the work that dispatch does before it ends.
    shortest_seconds: float = 0  # No number of workers can beat this.
    limited_seconds: float = 0  # Nor this, which its tenant's limit on requests in flight sets.
    promised: bool = False

    @property
    def is_held_back(self) -> bool:
        return self.limited_seconds > max(self.due_in, 0)


@dataclass(frozen=True, slots=True, kw_only=True)
class PlannedWorker:
    """One worker, or a rented machine that will become one."""

    ready_in: float = 0
    gone_in: float = math.inf
    rented: bool = False

    def seconds_by(self, due_in: float) -> float:
        return max(0, min(due_in, self.gone_in) - self.ready_in)


@dataclass(frozen=True, slots=True, kw_only=True)
class Rental:
    offer_id: str
    gpus: int
    hourly_micro_usd: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Ceilings:
    free_gpus: int  # Those that may still be rented.
    rental_seconds: float
    rental_micro_usd: int


@dataclass(frozen=True, slots=True)
class Advice:
    action: Action
    count: int
    reason: str
    too_late: bool = False  # Some job will be late before a new worker could help it.


@dataclass(frozen=True, slots=True, kw_only=True)
class CapacityPlanner:
    fleet: Sequence[PlannedWorker]
    startup_seconds: float
    ceilings: Ceilings
    rental: Rental | None = None

    def advise_idle(self, idle_seconds: float) -> Advice:
        """To wait as long as a start takes costs at most twice what hindsight would have."""
        # The last of the operator's own workers stays: without one, nothing can be promised.
        spare = len(self.fleet) - any(not worker.rented for worker in self.fleet)
        if spare and idle_seconds >= max(self.startup_seconds, MIN_IDLE_SECONDS):
            return Advice(Action.RELEASE, spare, f"No job has run for {_span(idle_seconds)}.")
        return _keep("No job is waiting.")

    def advise(self, backlog: Sequence[JobDemand] | None) -> Advice:
        """For a model that has jobs to run. `backlog` is None while their time is not known."""
        held = [job for job in backlog or [] if job.is_held_back]
        needed, missed, lost = self._shortfall([j for j in backlog or [] if not j.is_held_back])
        notes = []
        if lost:
            notes.append(f"A new worker would come too late for {_jobs(lost)}.")
        if held:
            notes.append(f"{_jobs(held)} will be late for a tenant's limit on concurrent requests.")
        if needed:
            advice = self._add(needed, f"{_jobs(missed)} would be late with the present workers.")
        elif not self.fleet:
            advice = self._add(1, "Jobs are waiting, and no worker is running.")
        elif backlog is None:
            advice = _keep("The workers' speed is not known yet: run `inferenceflow calibrate`.")
        elif lost:
            advice = _keep(f"A worker takes {_span(self.startup_seconds)} to start.")
        elif held:
            advice = _keep("More workers would not help.")
        elif spare := self._spare(backlog):
            reason = f"Every deadline holds with {spare} fewer of the rented workers."
            advice = Advice(Action.RELEASE, spare, reason)
        else:
            advice = _keep("The present workers meet every deadline.")
        return Advice(advice.action, advice.count, " ".join([advice.reason, *notes]), bool(lost))

    @property
    def _newcomer(self) -> PlannedWorker:
        life = self.ceilings.rental_seconds
        if self.rental and self.rental.hourly_micro_usd:
            life = min(life, 3600 * self.ceilings.rental_micro_usd / self.rental.hourly_micro_usd)
        return PlannedWorker(ready_in=self.startup_seconds, gone_in=life, rented=True)

    @property
    def _allowed(self) -> int:
        return max(0, self.ceilings.free_gpus) // (self.rental.gpus if self.rental else 1)

    def _shortfall(
        self, backlog: Sequence[JobDemand]
    ) -> tuple[int, list[JobDemand], list[JobDemand]]:
        """The workers to add, the jobs that need them, and those that none would save."""
        needed, ahead, missed, lost = 0, 0.0, list[JobDemand](), list[JobDemand]()
        first_ready_in = min([self.startup_seconds, *(worker.ready_in for worker in self.fleet)])
        for job in sorted(backlog, key=lambda job: job.due_in):
            lack = max(ahead + job.worker_seconds, job.shared_seconds) - _supply(
                self.fleet, job.due_in
            )
            more = math.ceil(lack / max(self._newcomer.seconds_by(job.due_in), 1))
            # A worker that would start for longer than it works is worth only a deadline saved.
            is_marginal = job.due_in < 2 * self.startup_seconds and more > max(self._allowed, 1)
            unreachable = job.due_in < first_ready_in + job.shortest_seconds
            if unreachable or (lack > 0 and (job.due_in <= self.startup_seconds or is_marginal)):
                lost.append(job)
                # Dispatch rescues no lost cause, but a promise stays first even when it is late.
                ahead += job.worker_seconds * job.promised
                continue
            ahead += job.worker_seconds
            if lack > 0:
                needed = max(needed, more)
                missed.append(job)
        return needed, missed, lost

    def _add(self, needed: int, why: str) -> Advice:
        newcomer, count = self._newcomer, min(needed, self._allowed)
        start = f"A worker takes {_span(self.startup_seconds)} to start"
        if newcomer.gone_in <= newcomer.ready_in:
            limit = f"the ceilings on length and spend end a rental after {_span(newcomer.gone_in)}"
            return _keep(f"{why} {start}, but {limit}.")
        if not count:
            return _keep(f"{why} The ceiling on rented GPUs allows none: only your own can help.")
        capped = f" That needs {needed} more, but the ceiling on rented GPUs allows {count}."
        why += capped if count < needed else ""
        offer = "no provider's offer is known to fit"
        if self.rental:
            price = format_usd(self.rental.hourly_micro_usd)
            offer = f"the cheapest offer that fits is {self.rental.offer_id}, at {price} an hour"
        return Advice(Action.ADD, count, f"{why} {start}, and {offer}.")

    def _spare(self, backlog: Sequence[JobDemand]) -> int:
        """Only rented workers: while there are jobs, the operator's own may as well run them."""
        order = sorted(self.fleet, key=lambda worker: (not worker.rented, worker.gone_in))
        most = min(sum(worker.rented for worker in order), len(order) - 1)
        return next((n for n in range(most, 0, -1) if _fits_easily(backlog, order[n:])), 0)


def _supply(fleet: Sequence[PlannedWorker], due_in: float) -> float:
    return sum(worker.seconds_by(due_in) for worker in fleet)


def _fits_easily(backlog: Sequence[JobDemand], fleet: Sequence[PlannedWorker]) -> bool:
    ahead = 0.0
    for job in sorted(backlog, key=lambda job: job.due_in):
        ahead += job.worker_seconds
        if max(ahead, job.shared_seconds) > RELEASE_LOAD * _supply(fleet, job.due_in):
            return False
    return True


def _keep(reason: str) -> Advice:
    return Advice(Action.KEEP, 0, reason)


def _span(seconds: float) -> str:
    return format_duration(
        timedelta(seconds=max(1, seconds) if seconds < 600 else round(seconds / 60) * 60)
    )


def _jobs(jobs: Sequence[JobDemand]) -> str:
    text = "1 job" if len(jobs) == 1 else f"{len(jobs)} jobs"
    promised = sum(job.promised for job in jobs)
    return f"{text} ({promised} promised)" if promised else text
