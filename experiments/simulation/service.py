"""The control plane in SimPy: its state is in memory, and it calls the real policies."""

import enum
import math
import random
from collections import Counter, defaultdict, deque
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import simpy

from billing.pricing import Tokens
from experiments.simulation.engine import SLOTS, Engine, SimRequest
from experiments.simulation.workload import TRUE_CAPACITY, WORKERS, OfferedJob, OfferedLoad
from scheduling.policy import dispatch
from scheduling.policy.admission import AdmissionTest
from scheduling.policy.backlog import OpenJob, Rules, TenantUsage, weighted_tokens
from scheduling.policy.estimator import DeadlineEstimator
from scheduling.policy.lease_budget import WorkerLoad
from scheduling.policy.lengths import (
    HISTORY_JOBS,
    Lengths,
    OpenRequests,
    OutputStats,
    expect_lengths,
)
from scheduling.policy.speed import Capacity, Sample, Speed, fit_speed

SimProcess = Generator[simpy.Event, Any, None]

BEAT_SECONDS = 5
LEASE_SECONDS = 30  # Until a lost worker's requests are given to others.
_SAMPLES = 400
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
    open_input: int
    open_output: int  # The true total, which only the clairvoyant policy may use.
    longest_input: int
    lengths: Lengths
    booked_output: float = math.inf
    promised: bool = False
    leased: int = 0
    answers: list[SimRequest] = field(default_factory=list)
    predicted_seconds: float | None = None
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
        self._rules = Rules(deadline_aware=policy in (Policy.INFERENCEFLOW, Policy.CLAIRVOYANT))
        self._open: dict[int, JobState] = {}
        self._history = defaultdict[int, deque[OutputStats]](partial(deque, maxlen=HISTORY_JOBS))
        self._served: dict[int, float] = defaultdict(float)
        self._state = dispatch.SchedulerState()
        self._samples: deque[Sample] = deque(maxlen=_SAMPLES)
        self._speed: Speed | None = None
        self._wake = self.env.event()
        on_sample = self._samples.appendleft
        self._engines = {
            n: Engine(self.env, random.Random(f"{seed}/{n}"), self._settle, on_sample)
            for n in range(WORKERS)
        }

    def run(self, *, lose_worker_at: float | None = None) -> list[JobState]:
        for process in (self._arrive(), self._dispatch(), self._beat()):
            self.env.process(process)
        if lose_worker_at is not None:
            self.env.process(self._lose_worker(lose_worker_at))
        self.env.run()
        return self.runs

    def _arrive(self) -> SimProcess:
        for job in self._workload.jobs:
            yield self.env.timeout(max(0, job.arrival - self.env.now))
            inputs = [request.input for request in job.requests]
            totals = sum(inputs), sum(request.output for request in job.requests)
            asked = self._open_requests(len(inputs), sum(inputs))
            lengths = expect_lengths(asked, self._history[job.tenant_id])
            run = JobState(job, deque(job.requests), *totals, max(inputs), lengths)
            self._learn_lengths(run)
            if self._speed is None:  # A short trace may be over before the first beat.
                self._learn_speed()
            # A refused job is resubmitted at once as best-effort.
            run.promised = job.strict and self._can_promise(run)
            if run.promised and self._policy == Policy.INFERENCEFLOW:
                run.booked_output = len(job.requests) * run.lengths.mean_bound
            self._open[job.id] = run
            self.runs.append(run)
            run.predicted_seconds = self._predict(run)
            self._wake_dispatcher()

    def _can_promise(self, run: JobState) -> bool:
        if not self._rules.deadline_aware or not (capacity := self._capacity()):
            return False
        jobs, tenants = self._backlog()
        tenants.setdefault(run.job.tenant_id, TenantUsage())
        if self._policy == Policy.CLAIRVOYANT:  # The plain test, with no allowance for others.
            jobs = [replace(j, queued=j.requests, leased=0) for j in jobs]
        return AdmissionTest(jobs, tenants, capacity, self._rules).can_promise(self._view(run))

    def _predict(self, run: JobState) -> float | None:
        if self._policy != Policy.INFERENCEFLOW or not (capacity := self._capacity()):
            return None
        estimator = DeadlineEstimator(capacity, self._rules)
        return estimator.medians(*self._backlog(), self._state.virtual_time)[run.job.id]

    def _beat(self) -> SimProcess:
        while self._rules.deadline_aware and self._is_work_to_come():
            yield self.env.timeout(BEAT_SECONDS)
            if any(engine.leased for engine in self._engines.values()):
                self._learn_speed()
            for run in self._open.values():
                if run.leased:
                    self._learn_lengths(run)

    def _dispatch(self) -> SimProcess:
        requests = [request for job in self._workload.jobs for request in job.requests]
        seconds = sum(TRUE_CAPACITY.seconds(r.input, r.output) for r in requests)
        mean_seconds = seconds / len(requests)
        while self._is_work_to_come():
            yield self._wake
            self._wake = self.env.event()
            if any(run.queue for run in self._open.values()):
                self._lease()
                if all(engine.leased > SLOTS for engine in self._engines.values()):
                    yield self.env.timeout(_REPORTS_A_PASS * mean_seconds)

    def _lease(self) -> None:
        workers = [
            WorkerLoad(id=n, slots=SLOTS, leased=engine.leased)
            for n, engine in self._engines.items()
        ]
        jobs, tenants = self._backlog()
        if self._policy == Policy.FIFO:
            jobs = [replace(job, tenant_id=0, time_left=job.id) for job in jobs]
            tenants = {0: TenantUsage()}
        plan = dispatch.plan(workers, jobs, tenants, self._state, self._capacity(), self._rules)
        self._state = plan.state
        for grant in plan.grants:
            run = self._open[grant.job_id]
            run.leased += grant.count
            for _ in range(grant.count):
                self._engines[grant.worker_id].take(run.queue.popleft(), grant.priority)
            if not run.queue:
                self._note_if_out_of_work(run.job.tenant_id)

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
        requests = self._engines.pop(0).lose()
        yield self.env.timeout(LEASE_SECONDS)
        for request in requests:
            self._open[request.job_id].queue.appendleft(request)
            self._open[request.job_id].leased -= 1
        self._wake_dispatcher()

    def _is_work_to_come(self) -> bool:
        return bool(self._open) or len(self.runs) < len(self._workload.jobs)

    def _wake_dispatcher(self) -> None:
        if not self._wake.triggered:
            self._wake.succeed()

    def _capacity(self) -> Capacity | None:
        if self._policy == Policy.CLAIRVOYANT:
            return TRUE_CAPACITY
        return Capacity.of([(self._speed, SLOTS)] * len(self._engines)) if self._speed else None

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
        if self._policy == Policy.INFERENCEFLOW:
            self._speed = fit_speed(self._samples)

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
