"""A trace's requests as jobs. The jobs, tenants and deadlines are all synthetic."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import simpy

from experiments.simulation.engine import SMALL_GPU, Engine, SimRequest
from experiments.simulation.traces import TracedRequest
from scheduling.policy.capacity import Capacity, WorkerSpeed

TRACE_FLEET = (SMALL_GPU,) * 4
TENANTS = 5
LARGEST_JOB = 1000
SLACK = (1.5, 20)  # The range of a job's deadline, as a multiple of its run time alone.
WARM_UP = 0.2


@dataclass(frozen=True, slots=True, kw_only=True)
class OfferedJob:
    id: int
    tenant_id: int
    arrival: float
    deadline: float
    strict: bool
    scored: bool
    requests: list[SimRequest]

    @property
    def tokens(self) -> int:
        return sum(request.input + request.output for request in self.requests)


@dataclass(frozen=True, slots=True)
class OfferedLoad:
    jobs: list[OfferedJob]  # In order of arrival.
    output_limit: int
    fleet: Sequence[WorkerSpeed] = TRACE_FLEET
    lose_worker_at: float | None = None  # When its first worker dies for good.


def true_capacity(fleet: Sequence[WorkerSpeed]) -> Capacity:
    return Capacity.of(dict(enumerate(fleet)))


def offer(trace: Sequence[TracedRequest], *, load: float, seed: int) -> OfferedLoad:
    """Group a trace into jobs. At a load of 1, work arrives as fast as full workers can do it."""
    rng = random.Random(seed)
    groups = _group(trace, rng)
    arrivals = _arrivals(trace, len(groups), rng)
    jobs = as_jobs(groups, arrivals, TRACE_FLEET, load, rng)
    return OfferedLoad(jobs, max(request.output for request in trace))


def as_jobs(
    groups: Sequence[list[SimRequest]],
    arrivals: Sequence[float],
    fleet: Sequence[WorkerSpeed],
    load: float,
    rng: random.Random,
    tenants: Sequence[int] = (),
) -> list[OfferedJob]:
    """Gives each group of requests a deadline. `arrivals` are from 0 to 1, and in order."""
    capacity = true_capacity(fleet)
    span = sum(capacity.seconds(r.input, r.output) for group in groups for r in group) / load
    warm_at = min(WARM_UP, arrivals[len(arrivals) // 2])  # A trace's last time may be far off.
    jobs = []
    for job_id, (requests, at) in enumerate(zip(groups, arrivals, strict=True)):
        allowed = _run_time_alone(requests, fleet) * log_uniform(rng, *SLACK)
        jobs.append(
            OfferedJob(
                id=job_id,
                tenant_id=tenants[job_id] if tenants else rng.randrange(TENANTS),
                arrival=at * span,
                deadline=at * span + allowed,
                strict=rng.random() < 0.5,
                scored=at >= warm_at,
                requests=requests,
            )
        )
    return jobs


def two_backlogs(trace: Sequence[TracedRequest], *, seed: int) -> OfferedLoad:
    """Give one tenant half of the trace as a single job, and another the rest as a hundred."""
    rng, half = random.Random(seed), len(trace) // 2
    parts = [trace[:half], *(trace[half + n :: 100] for n in range(100))]
    jobs = []
    for job_id, part in enumerate(filter(None, parts)):
        requests = [SimRequest(job_id, request.input, request.output) for request in part]
        deadline = _run_time_alone(requests, TRACE_FLEET) * log_uniform(rng, *SLACK)
        jobs.append(
            OfferedJob(
                id=job_id,
                tenant_id=min(job_id, 1),
                arrival=0,
                deadline=deadline,
                strict=False,
                scored=True,
                requests=requests,
            )
        )
    return OfferedLoad(jobs, max(request.output for request in trace))


def _group(trace: Sequence[TracedRequest], rng: random.Random) -> list[list[SimRequest]]:
    groups: list[list[SimRequest]] = []
    start, largest = 0, min(LARGEST_JOB, len(trace) // 10)
    while start < len(trace):
        end = start + round(log_uniform(rng, 1, largest))
        groups.append([SimRequest(len(groups), r.input, r.output) for r in trace[start:end]])
        start = end
    return groups


def _arrivals(trace: Sequence[TracedRequest], count: int, rng: random.Random) -> list[float]:
    """Arrival times from 0 to 1, drawn from the trace's own times so that its bursts remain."""
    first, duration = trace[0].at, trace[-1].at - trace[0].at
    times = rng.sample(trace, count)
    return sorted((r.at - first) / duration if duration else rng.random() for r in times)


def log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _run_time_alone(requests: Sequence[SimRequest], fleet: Sequence[WorkerSpeed]) -> float:
    """Seconds on the idle fleet, with the requests dealt out by its workers' speeds."""
    env = simpy.Environment()
    engines = [Engine(env, spec) for spec in fleet]
    rates = [spec.rate for spec in fleet]
    for request in requests:
        index = min(range(len(fleet)), key=lambda n: (engines[n].leased + 1) / rates[n])
        engines[index].take(request, 0)
    env.run()
    return float(env.now)
