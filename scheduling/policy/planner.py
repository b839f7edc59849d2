"""Advises whether a served model needs more workers, or fewer, to meet its deadlines.

This is an EDF demand test: the work due by each deadline, against the worker time available by
then. A best-effort job must also finish while other tenants take their fair shares. A new worker
is assumed to be as fast as the present ones. Times are seconds from now.
"""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from billing.money import format_usd
from scheduling.policy.durations import format_roughly

# Workers are released only if the rest would be at most this busy. This hysteresis keeps the
# advice from flapping, and leaves promises their reserved share.
RELEASE_LOAD = 0.5
MIN_IDLE_SECONDS = 60


class Action(enum.StrEnum):
    ADD = "add"
    KEEP = "keep"
    RELEASE = "release"


@dataclass(frozen=True, slots=True, kw_only=True)
class JobDemand:
    """One job's deadline, and the time that it needs by then."""

    due_in: float
    worker_seconds: float  # The job's own work, in seconds of one worker.
    shared_seconds: float = 0  # Likewise, all tenants' work that is done before it ends.
    shortest_seconds: float = 0  # Its shortest duration, with any number of workers.
    limited_seconds: float = 0  # Its shortest duration under its tenant's concurrency limit.
    promised: bool = False
    is_waited_for: bool = False  # Its callers hold their connections open.
    window: float = 0  # From its arrival to its deadline.

    @property
    def is_limited(self) -> bool:
        return self.limited_seconds > max(self.due_in, 0)


@dataclass(frozen=True, slots=True, kw_only=True)
class PlannedWorker:
    """One worker, or a rented machine that will become one."""

    ready_in: float = 0
    gone_in: float = math.inf
    rented: bool = False
    later_turns: tuple["PlannedWorker", ...] = ()  # If a pooled worker comes back to the model.

    def seconds_by(self, due_in: float) -> float:
        later = sum(turn.seconds_by(due_in) for turn in self.later_turns)
        return max(0, min(due_in, self.gone_in) - self.ready_in) + later


@dataclass(frozen=True, slots=True, kw_only=True)
class Rental:
    offer_id: str
    gpus: int
    hourly_micro_usd: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Ceilings:
    free_gpus: int  # GPUs that may still be rented.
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
    drained: Mapping[str, PlannedWorker] = field(default_factory=dict)  # By name; not in `fleet`.

    def advise_idle(self, idle_seconds: float) -> Advice:
        """Advice for a model with no jobs: release workers after one start-up time of idleness.
        As in the ski rental problem, that costs at most twice the best choice in hindsight."""
        # The last of the operator's own workers stays: without one, nothing can be promised.
        spare = len(self.fleet) - any(not worker.rented for worker in self.fleet)
        if spare and idle_seconds >= max(self.startup_seconds, MIN_IDLE_SECONDS):
            return Advice(
                Action.RELEASE, spare, f"No job has run for {format_roughly(idle_seconds)}."
            )
        return _keep("No job is waiting.")

    def advise(self, backlog: Sequence[JobDemand] | None) -> Advice:
        """Advice for a model with jobs to run. `backlog` is None while the speed is unknown."""
        limited = [job for job in backlog or [] if job.is_limited]
        needed, missed, too_late = self._shortfall([j for j in backlog or [] if not j.is_limited])
        if self.drained and (needed or too_late or not self.fleet):
            return self._resume(backlog)
        notes = []
        if too_late:
            notes.append(f"A new worker would come too late for {_jobs(too_late)}.")
        if limited:
            cause = "a tenant's limit on concurrent requests"
            notes.append(f"{_jobs(limited)} will be late for {cause}.")
        if needed:
            advice = self._add(needed, f"{_jobs(missed)} would be late with the present workers.")
        elif not self.fleet:
            advice = self._add(1, "Jobs are waiting, and no worker is running.")
        elif backlog is None:
            advice = _keep("The workers' speed is not known yet: run `inferenceflow calibrate`.")
        elif too_late:
            advice = _keep(f"A worker takes {format_roughly(self.startup_seconds)} to start.")
        elif limited:
            advice = _keep("More workers would not help.")
        elif spare := self._spare(backlog):
            reason = f"Every deadline holds with {spare} fewer of the rented workers."
            advice = Advice(Action.RELEASE, spare, reason)
        else:
            advice = _keep("The present workers meet every deadline.")
        reason = " ".join([advice.reason, *notes])
        return Advice(advice.action, advice.count, reason, bool(too_late))

    @property
    def _new_worker(self) -> PlannedWorker:
        lifetime = self.ceilings.rental_seconds
        if self.rental and self.rental.hourly_micro_usd:
            affordable = 3600 * self.ceilings.rental_micro_usd / self.rental.hourly_micro_usd
            lifetime = min(lifetime, affordable)
        return PlannedWorker(ready_in=self.startup_seconds, gone_in=lifetime, rented=True)

    @property
    def _allowed(self) -> int:
        return max(0, self.ceilings.free_gpus) // (self.rental.gpus if self.rental else 1)

    def _shortfall(self, backlog: list[JobDemand]) -> tuple[int, list[JobDemand], list[JobDemand]]:
        """The number of workers to add, the jobs that need them, and the jobs late even so."""
        needed, ahead, missed, too_late = 0, 0.0, list[JobDemand](), list[JobDemand]()
        first_ready_in = min([self.startup_seconds, *(worker.ready_in for worker in self.fleet)])
        for job in sorted(backlog, key=lambda job: job.due_in):
            demand = max(ahead + job.worker_seconds, job.shared_seconds)
            deficit = demand - _supply(self.fleet, job.due_in)
            more = math.ceil(deficit / max(self._new_worker.seconds_by(job.due_in), 1))
            # Workers that spend longer starting than working are added only if that saves the job.
            is_marginal = job.due_in < 2 * self.startup_seconds and more > max(self._allowed, 1)
            unreachable = job.due_in < first_ready_in + job.shortest_seconds
            if unreachable or (deficit > 0 and (job.due_in <= self.startup_seconds or is_marginal)):
                too_late.append(job)
                # Dispatch puts a late best-effort job last, but a late promise stays first.
                ahead += job.worker_seconds * job.promised
                continue
            ahead += job.worker_seconds
            if deficit > 0:
                needed = max(needed, more)
                missed.append(job)
        return needed, missed, too_late

    def _resume(self, backlog: Sequence[JobDemand] | None) -> Advice:
        """Advice to resume the drained workers, which costs nothing, before any is added."""
        resume = f"Resume what is drained: {', '.join(sorted(self.drained))}."
        then = replace(self, fleet=[*self.fleet, *self.drained.values()], drained={})
        advice = then.advise(backlog)
        if advice.action == Action.ADD:
            return replace(advice, reason=f"{resume} That is not enough. {advice.reason}")
        why = "Jobs would be late with the present workers." if self.fleet else "Jobs are waiting."
        return Advice(Action.KEEP, 0, f"{why} {resume}", advice.too_late)

    def _add(self, needed: int, why: str) -> Advice:
        worker, count = self._new_worker, min(needed, self._allowed)
        start = f"A worker takes {format_roughly(self.startup_seconds)} to start"
        if worker.gone_in <= worker.ready_in:
            lifetime = format_roughly(worker.gone_in)
            limit = f"the ceilings on length and spend end a rental after {lifetime}"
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
        """How many rented workers can go. The operator's own may as well run the jobs."""
        order = sorted(self.fleet, key=lambda worker: (not worker.rented, worker.gone_in))
        most = min(sum(worker.rented for worker in order), len(order) - 1)
        return next((n for n in range(most, 0, -1) if fits_easily(backlog, order[n:])), 0)


def _supply(fleet: Sequence[PlannedWorker], due_in: float) -> float:
    return sum(worker.seconds_by(due_in) for worker in fleet)


def fits_easily(backlog: Sequence[JobDemand], fleet: Sequence[PlannedWorker]) -> bool:
    ahead = 0.0
    for job in sorted(backlog, key=lambda job: job.due_in):
        ahead += job.worker_seconds
        if max(ahead, job.shared_seconds) > RELEASE_LOAD * _supply(fleet, job.due_in):
            return False
    return True


def _keep(reason: str) -> Advice:
    return Advice(Action.KEEP, 0, reason)


def _jobs(jobs: Sequence[JobDemand]) -> str:
    text = "1 job" if len(jobs) == 1 else f"{len(jobs)} jobs"
    promised = sum(job.promised for job in jobs)
    return f"{text} ({promised} promised)" if promised else text
