"""Decides when to start workers, and when to stop them, from the planner's demand.

A start costs minutes of a GPU, so it is put off for as long as one more worker could still meet
every deadline. The jobs that arrive meanwhile share it. Times are seconds from now.
"""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from scheduling.policy.planner import RELEASE_LOAD, JobDemand, PlannedWorker, fits_easily

WORK_MARGIN = 1.5  # Work is planned as if it took this many times its estimate.
# A job is planned to end this share of its window early, and at least one start-up time early:
# that leaves time for a start that fails, or for jobs that arrive later and go first.
SPARE_SHARE = 0.1
MIN_SPARE_SECONDS = 60  # The longest time between two decisions.
MAX_WORKERS = 256
IDLE_SECONDS = 60  # By default, a launched worker exits after this long without a request.


@dataclass(frozen=True, slots=True, kw_only=True)
class Load:
    """One revision's jobs and workers."""

    backlog: Sequence[JobDemand] | None  # None if jobs wait, and the speed is unknown.
    fleet: Sequence[PlannedWorker]  # Ready or starting. The last is the first to be stopped.
    startup_seconds: float
    busy_workers: float = 0  # How many full workers the last minutes' traffic amounts to.
    launched: int = 0  # How many of the last workers in `fleet` may be stopped.
    pool_suffices: bool = False  # A pool's own plan has every job on time.

    @property
    def is_unserved(self) -> bool:
        has_jobs = self.backlog is None or bool(self.backlog)
        return has_jobs and not (self.fleet or self.pool_suffices)

    def with_more(self, count: int) -> "Load":
        new = [PlannedWorker(ready_in=self.startup_seconds)] * count
        return replace(self, fleet=[*self.fleet, *new])

    def with_fewer(self, count: int) -> "Load":
        fleet = self.fleet[: len(self.fleet) - count]
        return replace(self, fleet=fleet, launched=max(0, self.launched - count))


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    wanted: int  # Workers that should be ready or starting now, whatever the limit.
    start: int = 0  # Workers to start now.
    stop: int = 0
    next_start_in: float = math.inf  # When one more will be needed, if no other job arrives.
    reason: str


def plan_workers(load: Load) -> Plan:
    """The plan for one revision by itself."""
    present = len(load.fleet)
    if load.backlog is None:
        if present or load.pool_suffices:
            return Plan(wanted=present, reason="The workers' speed is not known yet.")
        reason = "Jobs are waiting, and cannot wait safely while the workers' speed is not known."
        return Plan(wanted=1, start=1, reason=reason)
    test, count = _DemandTest(load), 0
    start_in = math.inf if load.pool_suffices else test.latest_start()
    while start_in <= 0 and count < MAX_WORKERS:
        count += 1
        start_in = test.latest_start(count)
    if count:
        reason = "A deadline allows no later start."
        if not present and any(job.is_waited_for or job.promised for job in load.backlog):
            reason = "A call or a promise is waiting."
        return Plan(wanted=present + count, start=count, next_start_in=start_in, reason=reason)
    if start_in < math.inf:
        reason = "The deadlines allow a later start, which more jobs can share."
        return Plan(wanted=present, next_start_in=start_in, reason=reason)
    wanted = _fewest_to_keep(load, load.backlog)
    # The last ready worker stays until it exits by itself, in case another job comes at once.
    stays = any(worker.ready_in == 0 for worker in load.fleet)
    stop = min(load.launched, present - max(wanted, stays))
    who = "Its turns in the pool" if load.pool_suffices else "The present workers"
    reason = f"{who} meet every deadline." if load.backlog else "No job is waiting."
    return Plan(wanted=wanted, stop=stop, reason="Fewer workers will do." if stop else reason)


def plan_together(
    loads: Mapping[int, Load], *, room: int, stopping: int = 0, idle_seconds: float
) -> dict[int, Plan]:
    """Plans for revisions that share a limit: `room` more workers now, and `stopping` soon."""
    plans = {key: plan_workers(load) for key, load in loads.items()}
    seconds = {key: _run_seconds(load) + idle_seconds for key, load in loads.items()}
    unserved = [key for key, load in loads.items() if load.is_unserved]
    unserved.sort(key=lambda key: _DemandTest(loads[key]).latest_start())
    _take_turns(plans, unserved, seconds, lanes=max(1, room))
    left = _share_room(plans, unserved, room)
    stopping += sum(plan.stop for plan in plans.values())
    for key in left[stopping:]:
        _make_room(plans, loads, seconds[key])
    return plans


@dataclass(frozen=True)
class _DemandTest:
    """The planner's earliest-deadline-first test, solved for the time of the next start."""

    load: Load

    def latest_start(self, added: int = 0) -> float:
        """When the next worker must start, if `added` start now. Infinite if it need not."""
        startup, fleet = self.load.startup_seconds, self.load.with_more(added).fleet
        is_first = all(worker.ready_in > startup for worker in fleet)  # A pool's turn may be far.
        latest = math.inf if self.load.backlog is not None else 0
        for due, work, serial in self._needs:
            if not is_first:
                # However late a job is, a further worker must get as much work as its start
                # costs. And more workers do not shorten what has to run in sequence.
                due, serial = max(due, 2 * startup, serial), 0
            if (deficit := work - sum(worker.seconds_by(due) for worker in fleet)) > 0:
                latest = min(latest, due - startup - max(deficit, serial))
        return latest

    @cached_property
    def _needs(self) -> list[tuple[float, float, float]]:
        """For each job: when to have it done, the work due by then, and its shortest duration."""
        needs, ahead = [], 0.0
        for job in sorted(self.load.backlog or (), key=lambda job: job.due_in):
            ahead += job.worker_seconds
            spare = max(SPARE_SHARE * job.window, self.load.startup_seconds, MIN_SPARE_SECONDS)
            due = job.due_in - spare
            if job.is_waited_for or (job.promised and not self.load.fleet):
                due = 0
            work = max(ahead, job.shared_seconds)
            serial = max(job.shortest_seconds, job.limited_seconds)
            needs.append((due, WORK_MARGIN * work, WORK_MARGIN * serial))
        return needs


def _fewest_to_keep(load: Load, backlog: Sequence[JobDemand]) -> int:
    """A worker stays if it has a start-up time's work left, or if traffic or a job needs it."""
    present = len(load.fleet)
    if any(job.promised for job in backlog):
        return present
    work = sum(job.worker_seconds for job in backlog)
    least = math.ceil(max(work / load.startup_seconds, load.busy_workers / RELEASE_LOAD))
    enough = (n for n in range(least, present) if fits_easily(backlog, load.fleet[:n]))
    return next(enough, present)


def _run_seconds(load: Load) -> float:
    """The time from one worker's start until it has emptied the backlog."""
    work = sum(job.worker_seconds for job in load.backlog or ())
    return load.startup_seconds + WORK_MARGIN * work


def _take_turns(
    plans: dict[int, Plan], unserved: Sequence[int], seconds: Mapping[int, float], *, lanes: int
) -> None:
    """Moves first starts forward until they fit in `lanes`, by list scheduling from the last."""
    negated_ends = [-math.inf] * min(lanes, len(unserved))  # A heap: when each lane is next taken.
    for key in reversed(unserved):
        plan, latest = plans[key], -heapq.heappop(negated_ends) - seconds[key]
        start_in = 0 if plan.start else min(plan.next_start_in, latest)
        heapq.heappush(negated_ends, -start_in)
        if plan.start or start_in == plan.next_start_in:
            continue
        reason = "It has to finish before another model needs its place."
        if start_in > 0:
            plans[key] = replace(plan, next_start_in=start_in, reason=reason)
        else:
            plans[key] = Plan(wanted=1, start=1, reason=reason)


def _share_room(plans: dict[int, Plan], unserved: Sequence[int], room: int) -> list[int]:
    """Cuts the starts to `room`, first workers first. Returns the revisions left with none."""
    firsts = [key for key in unserved if plans[key].start]
    turns = sorted(
        (number, firsts.index(key) if key in firsts else len(firsts), key)
        for key, plan in plans.items()
        for number in range(plan.start)
    )
    granted = [key for *_, key in turns[: max(0, room)]]
    for key, plan in plans.items():
        if (count := granted.count(key)) < plan.start:
            reason = f"{plan.reason} The limit on workers holds back {plan.start - count}."
            plans[key] = replace(plan, start=count, next_start_in=math.inf, reason=reason)
    return [key for key in firsts if key not in granted]


def _make_room(plans: dict[int, Plan], loads: Mapping[int, Load], seconds: float) -> None:
    """Stops a worker whose own jobs can do without it for `seconds`, if there is one."""
    for key, load in loads.items():
        stop = plans[key].stop + 1
        if stop > load.launched or any(job.promised for job in load.backlog or ()):
            continue
        if load.backlog is not None and _DemandTest(load.with_fewer(stop)).latest_start() > seconds:
            reason = "Another model needs a worker sooner."
            plans[key] = Plan(wanted=len(load.fleet) - stop, stop=stop, reason=reason)
            return
