"""A generated week of jobs with daily peaks. A job is only an amount of work, with no requests."""

import math
import random
from dataclasses import dataclass

from experiments.simulation.workload import TENANTS, log_uniform

HOUR = 3600
DAY = 24 * HOUR
WEEK = 7 * DAY
WINDOWS = (HOUR, DAY)
WORK_SECONDS = (10, 1800)  # The range of a job's work, on one worker.
SWING = 0.6  # Jobs arrive this much faster than the average at noon, and slower at midnight.
ESTIMATE_ERROR = 0.3  # The standard deviation of the logarithm of estimated over real work.


@dataclass(frozen=True, slots=True, kw_only=True)
class WeekJob:
    """Times are seconds from the week's start, and work is in seconds of one worker."""

    id: int
    tenant_id: int
    model: int
    arrival: float
    deadline: float
    work: float
    estimated_work: float  # All that a policy may know of `work`.


def week_of_jobs(*, load: float, workers: int, seed: int, models: int = 1) -> list[WeekJob]:
    """Jobs in order of arrival, whose work would keep `workers` busy for `load` of the week."""
    rng, works, left = random.Random(seed), [], load * workers * WEEK
    while left > 0:
        works.append(log_uniform(rng, *WORK_SECONDS))
        left -= works[-1]
    arrivals = sorted(_arrival(rng) for _ in works)
    return [
        WeekJob(
            id=number,
            tenant_id=rng.randrange(TENANTS),
            model=rng.randrange(models),
            arrival=arrival,
            deadline=arrival + log_uniform(rng, *WINDOWS),
            work=work,
            estimated_work=work * rng.lognormvariate(0, ESTIMATE_ERROR),
        )
        for number, (arrival, work) in enumerate(zip(arrivals, works, strict=True))
    ]


def _arrival(rng: random.Random) -> float:
    """A time of the week, by rejection sampling from the daily curve."""
    while True:
        at = rng.uniform(0, WEEK)
        if rng.uniform(0, 1 + SWING) <= 1 - SWING * math.cos(2 * math.pi * at / DAY):
            return at
