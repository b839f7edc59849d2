"""A trace's requests as jobs. The jobs, tenants and deadlines are all synthetic."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import simpy

from experiments.simulation.engine import SLOTS, TRUE_SPEED, Engine, Task
from experiments.simulation.traces import TracedRequest
from scheduling.policy.speed import Capacity

WORKERS = 4
TENANTS = 5
LARGEST_JOB = 1000
SLACK = (1.5, 20)  # A deadline, over the job's run time alone.
WARM_UP = 0.2
TRUE_CAPACITY = Capacity.of([(TRUE_SPEED, SLOTS)] * WORKERS)


@dataclass(frozen=True, slots=True, kw_only=True)
class OfferedJob:
    id: int
    tenant_id: int
    arrival: float
    deadline: float
    strict: bool
    scored: bool
    tasks: list[Task]

    @property
    def tokens(self) -> int:
        return sum(task.input + task.output for task in self.tasks)


@dataclass(frozen=True, slots=True)
class Workload:
    jobs: list[OfferedJob]  # In order of arrival.
    output_limit: int


def offer(trace: Sequence[TracedRequest], *, load: float, seed: int) -> Workload:
    """At a load of 1, work arrives exactly as fast as full workers could do it."""
    draw = random.Random(seed)
    groups = _group(trace, draw)
    span = sum(TRUE_CAPACITY.seconds(r.input, r.output) for r in trace) / load
    jobs, arrivals = [], _arrivals(trace, len(groups), draw)
    warm_at = min(WARM_UP, arrivals[len(arrivals) // 2])  # A trace's last time may be far off.
    for job_id, (tasks, at) in enumerate(zip(groups, arrivals, strict=True)):
        window = _run_time_alone(tasks) * _log_uniform(draw, *SLACK)
        jobs.append(
            OfferedJob(
                id=job_id,
                tenant_id=draw.randrange(TENANTS),
                arrival=at * span,
                deadline=at * span + window,
                strict=draw.random() < 0.5,
                scored=at >= warm_at,
                tasks=tasks,
            )
        )
    return Workload(jobs, max(request.output for request in trace))


def two_backlogs(trace: Sequence[TracedRequest], *, seed: int) -> Workload:
    """One tenant has half of the trace in a single job, and another the rest in a hundred."""
    draw, half = random.Random(seed), len(trace) // 2
    parts = [trace[:half], *(trace[half + n :: 100] for n in range(100))]
    jobs = []
    for job_id, part in enumerate(filter(None, parts)):
        tasks = [Task(job_id, request.input, request.output) for request in part]
        deadline = _run_time_alone(tasks) * _log_uniform(draw, *SLACK)
        jobs.append(
            OfferedJob(
                id=job_id,
                tenant_id=min(job_id, 1),
                arrival=0,
                deadline=deadline,
                strict=False,
                scored=True,
                tasks=tasks,
            )
        )
    return Workload(jobs, max(request.output for request in trace))


def _group(trace: Sequence[TracedRequest], draw: random.Random) -> list[list[Task]]:
    groups: list[list[Task]] = []
    start, largest = 0, min(LARGEST_JOB, len(trace) // 10)
    while start < len(trace):
        end = start + round(_log_uniform(draw, 1, largest))
        groups.append([Task(len(groups), r.input, r.output) for r in trace[start:end]])
        start = end
    return groups


def _arrivals(trace: Sequence[TracedRequest], count: int, draw: random.Random) -> list[float]:
    """From 0 to 1, drawn from the trace's own times, so that its bursts remain."""
    first, duration = trace[0].at, trace[-1].at - trace[0].at
    times = draw.sample(trace, count)
    return sorted((r.at - first) / duration if duration else draw.random() for r in times)


def _log_uniform(draw: random.Random, low: float, high: float) -> float:
    return math.exp(draw.uniform(math.log(low), math.log(high)))


def _run_time_alone(tasks: Sequence[Task]) -> float:
    env = simpy.Environment()
    engines = [Engine(env, None, lambda _: None, lambda _: None) for _ in range(WORKERS)]
    for index, task in enumerate(tasks):
        engines[index % WORKERS].take(task, 0)
    env.run()
    return float(env.now)
