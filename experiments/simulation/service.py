"""The control plane in SimPy: its state is in memory, and it calls the real policies."""

import enum
import itertools
import math
import random
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import simpy

from billing.pricing import Tokens
from experiments.simulation.engine import Engine, SimRequest
from experiments.simulation.workload import OfferedJob, OfferedLoad, true_capacity
from scheduling.policy import dispatch
from scheduling.policy.admission import AdmissionTest
from scheduling.policy.arrivals import RECENT_JOBS, Arrival, Traffic
from scheduling.policy.backlog import OpenJob, Rules, TenantUsage, weighted_tokens
from scheduling.policy.bounds import Forecast, conformal_margin
from scheduling.policy.capacity import Capacity
from scheduling.policy.estimator import DeadlineEstimator
from scheduling.policy.lease_budget import WorkerLoad
from scheduling.policy.lengths import (
    HISTORY_JOBS,
    Lengths,
    OpenRequests,
    OutputStats,
    expect_lengths,
)
from scheduling.policy.protection import Guard
from scheduling.policy.speed import KindSpeed, Sample, fit_kind

SimProcess = Generator[simpy.Event, Any, None]

BEAT_SECONDS = 5
TICK_SECONDS = 0.5
SILENT_SECONDS = 10  # Until a dead worker is noticed.
LEASE_SECONDS = 30  # Until its best-effort requests are given to others.
_SAMPLES = 400
_SHORTEST_PASS_SECONDS = 0.025
_BEATS_A_FIT = 6
_REPORTS_A_PASS = 4  # On average. Reports that arrive during a pass wait for the next.


class Policy(enum.StrEnum):
    INFERENCEFLOW = "inferenceflow"
    FIFO = "fifo"
    FAIR = "fair"  # The service with its deadline switch off.
    CLAIRVOYANT = "clairvoyant"  # Admission knows every length and the true speed.


@dataclass(slots=True)
class JobState:
    """One job's progress."""

    job: OfferedJob
    queue: deque[SimRequest]
    total_input: int
    total_output: int
    open_input: int
    open_output: int  # The true total, which only the clairvoyant policy may use.
    longest_input: int
    lengths: Lengths
    booked_output: float = math.inf
    promised: bool = False
    leased: int = 0
    answers: list[SimRequest] = field(default_factory=list)
    forecast: Forecast | None = None
    finish_by: float = math.inf
    finished_at: float = float("inf")

    @property
    def on_time(self) -> bool:
        return self.finished_at <= self.job.deadline


class Service:
    def __init__(self, workload: OfferedLoad, policy: Policy, *, seed: int) -> None:
        self.env = simpy.Environment()
        self.runs: list[JobState] = []
        self.served_log: list[tuple[int, int]] = []  # A tenant and weighted tokens, as settled.
        self.settled_when_a_tenant_ran_out: int | None = None
        self._workload, self._policy = workload, policy
        self._rules = Rules(
            deadline_aware=policy in (Policy.INFERENCEFLOW, Policy.CLAIRVOYANT),
            loss_seconds=SILENT_SECONDS if policy == Policy.INFERENCEFLOW else None,
        )
        self._open: dict[int, JobState] = {}
        self._history = defaultdict[int, deque[OutputStats]](partial(deque, maxlen=HISTORY_JOBS))
        self._served: dict[int, float] = defaultdict(float)
        self._state = dispatch.SchedulerState()
        self._samples: deque[tuple[int, Sample]] = deque(maxlen=_SAMPLES)
        self._speed: KindSpeed | None = None
        self._capacity: Capacity | None = None
        self._wake = self.env.event()
        self.engines = [
            Engine(self.env, spec, random.Random(f"{seed}/{n}"), self._settle, self._sampler(n))
            for n, spec in enumerate(workload.fleet)
        ]
        self._ready = dict(enumerate(self.engines))

    def run(self) -> list[JobState]:
        if self._rules.deadline_aware:
            self._calibrate()
            self.env.process(self._beat())
            self.env.process(self._tick())
        self.env.process(self._arrive())
        self.env.process(self._dispatch())
        if self._workload.lose_worker_at is not None:
            self.env.process(self._lose_worker(self._workload.lose_worker_at))
        self.env.run()
        return self.runs

    def _sampler(self, worker_id: int) -> Callable[[Sample], None]:
        return lambda sample: self._samples.appendleft((worker_id, sample))

    def _calibrate(self) -> None:
        """Measures each worker as `inferenceflow calibrate` does, before the clock starts."""
        for n, spec in enumerate(self._workload.fleet):
            env = simpy.Environment()
            engine = Engine(env, spec, random.Random(n), on_sample=self._sampler(n))
            for count, prompt, output in ((1, 8, 800), (200, 400, 2), (spec.slots, 8, 300)):
                for _ in range(count):
                    engine.take(SimRequest(0, prompt, output), 0)
                env.run()
        self._learn_speed()

    def _arrive(self) -> SimProcess:
        for job in self._workload.jobs:
            yield self.env.timeout(max(0, job.arrival - self.env.now))
            inputs = [request.input for request in job.requests]
            totals = sum(inputs), sum(request.output for request in job.requests)
            asked = self._open_requests(len(inputs), sum(inputs))
            lengths = expect_lengths(asked, self._history[job.tenant_id])
            run = JobState(job, deque(job.requests), *totals, *totals, max(inputs), lengths)
            self._learn_lengths(run)
            # A refused job is resubmitted at once as best-effort.
            run.promised = job.strict and self._can_promise(run)
            if run.promised and self._policy == Policy.INFERENCEFLOW:
                run.booked_output = len(job.requests) * run.lengths.mean_bound
            self._open[job.id] = run
            self._predict(run)
            self.runs.append(run)
            self._wake_dispatcher()

    def _can_promise(self, run: JobState) -> bool:
        if not self._rules.deadline_aware or not self._capacity:
            return False
        jobs, tenants = self._backlog()
        tenants.setdefault(run.job.tenant_id, TenantUsage())
        if self._policy == Policy.CLAIRVOYANT:  # The plain test, with no allowance for others.
            jobs = [replace(j, queued=j.requests, leased=0) for j in jobs]
        test = AdmissionTest(jobs, tenants, self._capacity.for_promises, self._rules)
        return test.can_promise(self._view(run))

    def _predict(self, run: JobState) -> None:
        if self._policy != Policy.INFERENCEFLOW or not self._capacity:
            return
        now, job = self.env.now, run.job
        traffic = Traffic.of([self._arrival(other) for other in self.runs[-RECENT_JOBS:]])
        estimator = DeadlineEstimator(self._capacity, self._rules, traffic)
        backlog = (*self._backlog(), self._state.virtual_time)
        run.forecast = forecast = estimator.forecasts(*backlog, of=[job.id])[job.id]
        errors = [
            other.forecast.error(min(now, other.finished_at) - other.job.arrival)
            for other in self.runs
            if other.forecast and min(other.finished_at, other.finish_by) <= now
        ]
        margin = conformal_margin(errors)
        bound = forecast.bound_of_promise(margin, job.deadline - now)
        run.finish_by = now + (bound if run.promised else forecast.bound(margin))

    def _arrival(self, run: JobState) -> Arrival:
        job = run.job
        is_answered = len(run.answers) == len(job.requests)
        return Arrival(
            tenant_id=job.tenant_id,
            created=self.env.now - job.arrival,
            started=self.env.now - job.arrival,
            ended=max(0, self.env.now - run.finished_at),
            window=job.deadline - job.arrival,
            promised=run.promised,
            requests=len(job.requests),
            mean_input=run.total_input / len(job.requests),
            mean_output=run.total_output / len(job.requests) if is_answered else run.lengths.mean,
        )

    def _beat(self) -> SimProcess:
        for beat in itertools.count():
            yield self.env.timeout(BEAT_SECONDS)
            if not self._is_work_to_come():
                return
            if self._open and not beat % _BEATS_A_FIT:
                self._learn_speed()
            for run in self._open.values():
                if run.leased:
                    self._learn_lengths(run)

    def _tick(self) -> SimProcess:
        while self._is_work_to_come():
            yield self.env.timeout(TICK_SECONDS)
            if any(run.promised for run in self._open.values()):
                self._wake_dispatcher()

    def _dispatch(self) -> SimProcess:
        requests = [request for job in self._workload.jobs for request in job.requests]
        capacity = true_capacity(self._workload.fleet)
        mean_seconds = sum(capacity.seconds(r.input, r.output) for r in requests) / len(requests)
        while self._is_work_to_come():
            yield self._wake
            self._wake = self.env.event()
            if any(run.queue or run.promised for run in self._open.values()):
                if self._lease():
                    self._lease()
                spare = min(each.leased - each.slots for each in self._ready.values())
                pause = max(_REPORTS_A_PASS, spare) * mean_seconds if spare > 0 else 0
                yield self.env.timeout(min(max(pause, _SHORTEST_PASS_SECONDS), TICK_SECONDS))

    def _lease(self) -> bool:
        """One round of dispatch. Returns whether it took leases back, which leaves more room."""
        workers = [
            WorkerLoad(id=n, slots=engine.slots, leased=engine.leased, by_job=engine.by_job)
            for n, engine in self._ready.items()
        ]
        jobs, tenants = self._backlog()
        if self._policy == Policy.FIFO:
            jobs = [replace(job, tenant_id=0, time_left=job.id) for job in jobs]
            tenants = {0: TenantUsage()}
        plan = dispatch.plan(workers, jobs, tenants, self._state, self._capacity, self._rules)
        self._state = plan.state
        has_taken_back = self._enforce(plan.guards)
        for grant in plan.grants:
            run = self._open[grant.job_id]
            run.leased += grant.count
            for _ in range(grant.count):
                self._ready[grant.worker_id].take(run.queue.popleft(), grant.priority)
            if not run.queue:
                self._note_if_out_of_work(run.job.tenant_id)
        return has_taken_back

    def _enforce(self, guards: Mapping[int, Guard]) -> bool:
        taken = []
        for n, engine in self._ready.items():
            if guard := guards.get(n):
                taken += engine.take_back(set(filter(guard.excludes, engine.by_job)), guard.aborted)
        self._requeue(taken)
        queued = {job_id for job_id, run in self._open.items() if run.queue} if guards else set()
        for n, engine in self._ready.items():
            engine.hold(n in guards and guards[n].limits_any(queued))
        return bool(taken)

    def _requeue(self, requests: list[SimRequest]) -> None:
        for request in requests:
            self._open[request.job_id].queue.appendleft(request)
            self._open[request.job_id].leased -= 1

    def _note_if_out_of_work(self, tenant_id: int) -> None:
        has_more = any(run.queue for run in self._open.values() if run.job.tenant_id == tenant_id)
        if not has_more and self.settled_when_a_tenant_ran_out is None:
            self.settled_when_a_tenant_ran_out = len(self.served_log)

    def _settle(self, request: SimRequest) -> None:
        run = self._open[request.job_id]
        run.leased -= 1
        run.open_input -= request.input
        run.open_output -= request.output
        run.booked_output -= request.output
        run.answers.append(request)
        tenant, tokens = run.job.tenant_id, weighted_tokens(Tokens(request.input, request.output))
        if not run.promised:
            self._served[tenant] = max(self._served[tenant], self._state.virtual_time) + tokens
            self.served_log.append((tenant, tokens))
        if not run.queue and not run.leased:
            run.finished_at = self.env.now
            self._history[tenant].appendleft(self._output_stats(run))
            del self._open[request.job_id]
        self._wake_dispatcher()

    def _lose_worker(self, at: float) -> SimProcess:
        yield self.env.timeout(at)
        self.engines[0].die()
        yield self.env.timeout(SILENT_SECONDS)
        engine = self._ready.pop(0)
        self._learn_speed()
        self._requeue(engine.lose({job_id for job_id, run in self._open.items() if run.promised}))
        self._wake_dispatcher()
        yield self.env.timeout(LEASE_SECONDS - SILENT_SECONDS)
        self._requeue(engine.lose(self._open))
        self._wake_dispatcher()

    def _is_work_to_come(self) -> bool:
        return bool(self._open) or len(self.runs) < len(self._workload.jobs)

    def _wake_dispatcher(self) -> None:
        if not self._wake.triggered:
            self._wake.succeed()

    def _backlog(self) -> tuple[list[OpenJob], dict[int, TenantUsage]]:
        jobs, leased = [self._view(run) for run in self._open.values()], Counter[int]()
        for job in jobs:
            leased[job.tenant_id] += job.leased
        return jobs, {k: TenantUsage(served=self._served[k], leased=n) for k, n in leased.items()}

    def _view(self, run: JobState) -> OpenJob:
        return OpenJob(
            id=run.job.id,
            tenant_id=run.job.tenant_id,
            time_left=run.job.deadline - self.env.now,
            age=self.env.now - run.job.arrival,
            promised=run.promised,
            queued=len(run.queue),
            leased=run.leased,
            mean_input=run.open_input / (len(run.queue) + run.leased),
            longest_input=min(run.longest_input, run.open_input),
            lengths=run.lengths,
            booked_output=run.booked_output,
        )

    def _learn_speed(self) -> None:
        """All workers count as one kind, as if their hardware had one name."""
        workers = {n: engine.spec for n, engine in self._ready.items()}
        if self._policy == Policy.INFERENCEFLOW:
            self._speed = speed = fit_kind(self._samples, self._speed)
            if speed is None:
                return
            workers = {n: spec._replace(speed=speed.of_worker(n)) for n, spec in workers.items()}
        if self._rules.deadline_aware:
            self._capacity = Capacity.of(workers)

    def _learn_lengths(self, run: JobState) -> None:
        count = len(run.queue) + run.leased
        if self._policy == Policy.CLAIRVOYANT:
            mean, longest = run.open_output / count, max(r.output for r in run.job.requests)
            run.lengths = replace(
                run.lengths, mean=mean, mean_bound=mean, longest=longest, longest_bound=longest
            )
            return
        own = self._output_stats(run) if run.answers else None
        asked = self._open_requests(count, run.open_input)
        run.lengths = expect_lengths(asked, self._history[run.job.tenant_id], own, run.leased)

    def _open_requests(self, count: int, input_tokens: int) -> OpenRequests:
        limit, mean_input = self._workload.output_limit, input_tokens / count
        return OpenRequests(count=count, limit=limit, highest_limit=limit, input=mean_input)

    def _output_stats(self, run: JobState) -> OutputStats:
        outputs = [request.output for request in run.answers]
        return OutputStats.of_totals(
            count=len(outputs),
            inputs=sum(request.input for request in run.answers),
            outputs=sum(outputs),
            squares=sum(output**2 for output in outputs),
            limits=len(outputs) * self._workload.output_limit,
            longest=max(outputs),
        )
