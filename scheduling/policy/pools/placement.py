"""Plans every pooled worker's turns, so that swaps are rare and come in time.

Jobs are booked by earliest deadline first (EDF): the promises, and then the other jobs in the slack
that the promises leave. A job's work joins a turn that its model already has, for as long as no
later booking would miss its target. Only what is left over costs a swap. Waiting calls, and jobs
that cannot be on time, then take the earliest slack that remains.

The plan is made again every few seconds, and only each worker's first turn is acted on.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter

from scheduling.policy.pools.timeline import TINY, Booking, Gap, Timeline
from scheduling.policy.pools.values import ModelBacklog, Plan, PoolJob, PoolWorker, Reason

HELP_LOADS = 3  # An idle worker joins a backlog that would otherwise last this many of its loads.
# Beyond a model's first jobs, those whose deadlines are within this ratio are booked as one.
_SEPARATE_JOBS = 24
_MERGED_RATIO = 1.15

EndOf = Callable[[Booking], float]
_TARGET: EndOf = attrgetter("target")
_LIMIT: EndOf = attrgetter("limit")


def place(workers: Sequence[PoolWorker], backlogs: Mapping[int, ModelBacklog]) -> Plan:
    """The plan for these workers. `backlogs` is by model id, and has only models with jobs."""
    plan = _Planner(workers, backlogs).plan()
    if plan.late and any(worker.stays_for > 0 for worker in workers):
        # A model that has just been loaded is swapped out only if that saves a job.
        hasty = _Planner([replace(each, stays_for=0) for each in workers], backlogs).plan()
        if len(hasty.late) < len(plan.late):
            return hasty
    return plan


def late_promises(workers: Sequence[PoolWorker], backlogs: Mapping[int, ModelBacklog]) -> set[int]:
    """The ids of the promises that measured workers and swaps cannot be sure to keep."""
    planner = _Planner(workers, backlogs)
    planner.book_promises()
    return planner.late


class _Planner:
    def __init__(self, workers: Sequence[PoolWorker], backlogs: Mapping[int, ModelBacklog]) -> None:
        tails = {model: backlog.tail_seconds for model, backlog in backlogs.items()}
        self._timelines = [Timeline(worker, tails) for worker in workers]
        self._backlogs = backlogs
        self._holders = Counter(worker.model for worker in workers)
        self._work = {m: max(job.work for job in each.jobs) for m, each in backlogs.items()}
        self._booked = defaultdict[int, list[tuple[float, float]]](list)  # (Due in, work).
        self.late: set[int] = set()

    def plan(self) -> Plan:
        self.book_promises()
        self._keep_new_loads()
        overdue = []
        for model, job, ids in self._by_deadline(lambda job: not job.booked and not job.is_call):
            if not self._book_in_time(model, job):
                overdue.append((model, job))
                self.late |= ids
        for model, job, _ in self._by_deadline(lambda job: job.is_call):
            self._book_soonest(model, job, Reason.CALL, _TARGET)
        for model, job in overdue:
            self._book_soonest(model, job, Reason.LATE, _TARGET)
        self._linger()
        self._place_idle_workers()
        return self._as_plan()

    def book_promises(self) -> None:
        for model, job, ids in self._by_deadline(lambda job: bool(job.booked)):
            if not self._book_in_time(model, job):
                self.late |= ids
                self._book_soonest(model, job, Reason.PROMISE, _LIMIT)

    def _by_deadline(self, test: Callable[[PoolJob], bool]) -> list[tuple[int, PoolJob, set[int]]]:
        """The jobs that pass the test, each with its model and the ids that it stands for."""
        found = [
            (model, job, ids)
            for model, backlog in self._backlogs.items()
            for job, ids in _merged([job for job in backlog.jobs if test(job)])
        ]
        return sorted(found, key=lambda each: (each[1].due_in, each[1].id))

    def _unbooked(self, model: int, job: PoolJob) -> float:
        """The work that the job needs, beyond what its model has for jobs that are due no later."""
        booked = sum(work for due_in, work in self._booked[model] if due_in <= job.due_in)
        return (job.booked or job.work) - booked

    def _book_in_time(self, model: int, job: PoolJob) -> bool:
        """Books the job's work before its deadline, and returns whether it all fits. If not, a
        promise keeps what did fit, and another job keeps nothing."""
        left = needed = self._unbooked(model, job)
        able = self._able(model, only_measured=bool(job.booked))
        before = [list(timeline.bookings) for timeline in able]
        # In order of preference: (whose end to keep, its own end, whether it may cost a load).
        ways = [(_TARGET, job.target, False), (_TARGET, job.target, True)]
        ways += [(_LIMIT, job.limit, False), (_LIMIT, job.limit, True), (_LIMIT, job.due_in, True)]
        for way in ways:
            if left <= TINY:
                break
            left = self._fill(able, model, job, left, way)
            if TINY < left < needed and all(left < _load_of(each, model) for each in able):
                # Rather than load the model again for so little, use up some slack.
                left = self._fill(able, model, job, left, (_LIMIT, job.limit, False))
        fits = bool(able) and left <= TINY
        if fits or job.booked:
            self._booked[model].append((job.due_in, max(0, needed - left)))
        else:
            for timeline, bookings in zip(able, before, strict=True):
                timeline.bookings = bookings
        return fits

    def _fill(
        self,
        able: Sequence[Timeline],
        model: int,
        job: PoolJob,
        left: float,
        way: tuple[EndOf, float, bool],
    ) -> float:
        """Books as much of the work that is left as this way allows, and returns the rest."""
        end_of, end, may_load = way
        reason = Reason.PROMISE if job.booked else Reason.DEADLINE
        while left > TINY:
            gaps = (g for t in able for g in t.gaps(model, end_of, by=end, may_load=may_load))
            useful = [gap for gap in gaps if _is_useful(gap, model, left)]
            if not useful:
                break
            gap = min(useful, key=lambda gap: self._preference(gap, model, left))
            left -= _insert(gap, _booking(model, job, reason), left)
        return left

    def _preference(self, gap: Gap, model: int, work: float) -> tuple[float, ...]:
        """A sort key: the fewest loads, then the least delay to others, then the soonest."""
        fits = not gap.loads or gap.room * _speed(gap, model) >= work
        return not fits, gap.loads, gap.precedes_own_model, not gap.is_last, *self._soon(gap, model)

    def _soon(self, gap: Gap, model: int) -> tuple[float, ...]:
        """A sort key by time. A worker whose own model still needs it counts as free after that."""
        worker = gap.timeline.worker
        held, busy = worker.model, 0.0
        if held is not None and held != model:
            unbooked = self._work.get(held, 0) - sum(work for _, work in self._booked[held])
            busy = max(0, unbooked) / self._holders[held] + worker.lingers_for
        return gap.start + busy, worker.unloads_in

    def _book_soonest(self, model: int, job: PoolJob, reason: Reason, end_of: EndOf) -> None:
        """Books the job in the earliest slack. Nothing that is booked later may delay it."""
        left = self._unbooked(model, job)
        self._booked[model].append((job.due_in, max(0, left)))
        able = self._able(model, only_measured=bool(job.booked)) or self._able(model)
        while able and left > TINY:
            gaps = (g for t in able for g in t.gaps(model, end_of, by=math.inf, may_load=True))
            useful = [gap for gap in gaps if _is_useful(gap, model, left)]
            gap = min(useful, key=lambda gap: self._soon(gap, model))
            left -= _insert(gap, _booking(model, job, reason)._replace(target=0, limit=0), left)

    def _keep_new_loads(self) -> None:
        """Keeps each model that has jobs until it has run for as long as it took to load."""
        left = dict(self._work)
        for timeline in self._timelines:
            worker = timeline.worker
            if worker.model is not None and worker.stays_for > 0 and worker.model in left:
                most = worker.stays_for * worker.models[worker.model].speed
                work = self._book_first(timeline, min(most, left[worker.model]), _LIMIT)
                left[worker.model] -= work
                self._booked[worker.model].append((-math.inf, work))

    def _linger(self) -> None:
        """Keeps a model that has just answered a call, since more are likely to come."""
        for timeline in self._timelines:
            worker = timeline.worker
            is_kept = any(self._first_model(other) == worker.model for other in self._timelines)
            if worker.model is not None and worker.lingers_for > 0 and not is_kept:
                self._book_first(timeline, worker.lingers_for, _TARGET)

    def _book_first(self, timeline: Timeline, work: float, end_of: EndOf) -> float:
        """Books some work of the worker's present model, if there is slack. Returns how much."""
        model = timeline.worker.model
        if model is None or work <= TINY:
            return 0
        gaps = timeline.gaps(model, end_of, by=math.inf, may_load=False)
        gap = next((gap for gap in gaps if gap.position == 0), None)
        return _insert(gap, Booking(model, 0, 0, 0, Reason.LOADED), work) if gap else 0

    def _place_idle_workers(self) -> None:
        idle = [timeline for timeline in self._timelines if not timeline.bookings]
        for timeline in idle:
            worker = timeline.worker
            if worker.model in self._backlogs or worker.lingers_for > 0:
                _hold(timeline, worker.model, Reason.LOADED)
        for timeline in idle:
            worker = timeline.worker
            if not timeline.bookings:
                _hold(timeline, self._longest_backlog(worker), Reason.HELP)
            if not timeline.bookings and worker.unloads_in > 0:
                _hold(timeline, worker.model, Reason.LOADED)
        for timeline in idle:
            if not timeline.bookings and timeline.worker.is_new:
                held = {self._first_model(other) for other in self._timelines}
                unheld = (model for model in timeline.worker.models if model not in held)
                _hold(timeline, next(unheld, None), Reason.FIRST)

    def _longest_backlog(self, worker: PoolWorker) -> int | None:
        """The model that the worker would help most, if that is worth its load."""
        plan = self._as_plan()
        seconds = {
            model: plan.finish_in(model, self._work[model])
            for model, backlog in self._backlogs.items()
            if model in worker.models and backlog.is_divisible
        }
        long = [m for m in seconds if seconds[m] > HELP_LOADS * worker.models[m].load_bound]
        return max(long, key=seconds.__getitem__, default=None)

    def _able(self, model: int, *, only_measured: bool = False) -> list[Timeline]:
        able = [timeline for timeline in self._timelines if model in timeline.worker.models]
        return [t for t in able if not only_measured or t.worker.models[model].can_promise]

    @staticmethod
    def _first_model(timeline: Timeline) -> int | None:
        return timeline.bookings[0].model if timeline.bookings else None

    def _as_plan(self) -> Plan:
        turns = {timeline.worker.name: timeline.turns() for timeline in self._timelines}
        return Plan(turns=turns, late=frozenset(self.late))


def _merged(jobs: list[PoolJob]) -> Iterator[tuple[PoolJob, set[int]]]:
    """One model's jobs, of which the distant ones are merged, so that planning time is bounded."""
    groups: list[list[PoolJob]] = []
    for job in sorted(jobs, key=lambda job: job.due_in):
        first = groups[-1][0] if len(groups) > _SEPARATE_JOBS else None
        if first and job.due_in <= _MERGED_RATIO * max(first.due_in, 0):
            groups[-1].append(job)
        else:
            groups.append([job])
    for first, *rest in groups:
        if rest:
            booked = max(job.booked or 0 for job in (first, *rest)) or None
            first = replace(first, work=max(job.work for job in (first, *rest)), booked=booked)
        yield first, {first.id, *(job.id for job in rest)}


def _booking(model: int, job: PoolJob, reason: Reason) -> Booking:
    likely_share = min(1, job.work / job.booked) if job.booked else 1
    return Booking(model, 0, job.target, job.limit, reason, job.due_in, likely_share)


def _insert(gap: Gap, booking: Booking, work: float) -> float:
    """Books as much of the work as the gap has room for, and returns how much that is."""
    speed = _speed(gap, booking.model)
    work = min(work, gap.room * speed)
    gap.timeline.bookings.insert(gap.position, booking._replace(seconds=work / speed))
    return work


def _hold(timeline: Timeline, model: int | None, reason: Reason) -> None:
    if model is not None:
        timeline.bookings.append(Booking(model, 0, math.inf, math.inf, reason))


def _is_useful(gap: Gap, model: int, work: float) -> bool:
    """Whether the gap has room: for all the work, or for as long as the load that it costs."""
    return not gap.loads or gap.room >= min(
        work / _speed(gap, model), _load_of(gap.timeline, model)
    )


def _speed(gap: Gap, model: int) -> float:
    return gap.timeline.worker.models[model].speed


def _load_of(timeline: Timeline, model: int) -> float:
    return timeline.worker.models[model].load_seconds
