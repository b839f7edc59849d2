"""Seeded families of synthetic workloads, made to find the traffic on which promises break."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from experiments.simulation.engine import LARGE_GPU, SMALL_GPU, SimRequest
from experiments.simulation.workload import TENANTS, TRACE_FLEET, OfferedLoad, as_jobs, log_uniform
from scheduling.policy.capacity import WorkerSpeed

JOBS = 100
_TENANT_SPREAD = 0.4  # Each tenant has a task of its own: the sigma of the log of its lengths.
_JOB_SPREAD = 0.1
_SHIFT = 4  # How much longer a tenant's answers suddenly become.
_BURSTS = 8


class Tokens(NamedTuple):
    """A log-normal distribution of lengths. A sigma of 1 or more is a heavy tail."""

    median: float
    sigma: float
    limit: int

    def draw(self, scale: float, rng: random.Random) -> int:
        return max(
            1, min(self.limit, round(scale * self.median * rng.lognormvariate(0, self.sigma)))
        )


@dataclass(frozen=True, slots=True)
class Family:
    input: Tokens
    output: Tokens
    fleet: Sequence[WorkerSpeed] = TRACE_FLEET
    largest_job: int = 500
    bursty: bool = False
    shifts: bool = False  # Halfway, one tenant's answers grow, and nothing else shows it.
    loses_worker: bool = False
    held_out: bool = False  # The policies were never adjusted to its results.

    def offer(self, *, load: float, seed: int) -> OfferedLoad:
        rng = random.Random(seed)
        arrivals = self._arrivals(rng)
        tenants = [rng.randrange(TENANTS) for _ in arrivals]
        inputs, outputs = (
            [rng.lognormvariate(0, _TENANT_SPREAD) for _ in range(TENANTS)] for _ in range(2)
        )
        groups = []
        for job_id, (at, tenant) in enumerate(zip(arrivals, tenants, strict=True)):
            shift = _SHIFT if self.shifts and tenant == 0 and at > 0.5 else 1
            scale = outputs[tenant] * shift * rng.lognormvariate(0, _JOB_SPREAD)
            groups.append(
                [
                    SimRequest(
                        job_id, self.input.draw(inputs[tenant], rng), self.output.draw(scale, rng)
                    )
                    for _ in range(round(log_uniform(rng, 1, self.largest_job)))
                ]
            )
        jobs = as_jobs(groups, arrivals, self.fleet, load, rng, tenants)
        loss = rng.uniform(0.3, 0.9) * jobs[-1].arrival if self.loses_worker else None
        return OfferedLoad(jobs, self.output.limit, self.fleet, loss)

    def _arrivals(self, rng: random.Random) -> list[float]:
        if not self.bursty:
            return sorted(rng.random() for _ in range(JOBS))
        starts = [rng.random() for _ in range(_BURSTS)]
        return sorted(rng.choice(starts) + rng.expovariate(25 * _BURSTS) for _ in range(JOBS))


def _slowed(worker: WorkerSpeed, factor: float) -> WorkerSpeed:
    return worker._replace(speed=worker.speed.slowed(factor))


_CHAT = Family(Tokens(800, 0.8, 8000), Tokens(180, 0.7, 1000))
_SMALL_CACHE = SMALL_GPU._replace(kv_tokens=60_000)
_LARGE_FLEET = (LARGE_GPU,) * 2
FAMILIES = {
    "chat": _CHAT,
    "code": Family(Tokens(1400, 0.9, 8000), Tokens(13, 1.2, 1900)),
    "long_context": Family(Tokens(12_000, 0.6, 30_000), Tokens(100, 0.9, 2000), largest_job=200),
    "reasoning": Family(Tokens(200, 0.5, 2000), Tokens(900, 0.8, 4000), largest_job=300),
    "shifting_tenant": replace(_CHAT, output=Tokens(80, 0.6, 1000), shifts=True),
    "slow_worker": replace(_CHAT, fleet=(SMALL_GPU, SMALL_GPU, _slowed(SMALL_GPU, 10))),
    "lost_worker": replace(_CHAT, loses_worker=True),
    "large_gpus": Family(Tokens(1500, 0.8, 8000), Tokens(200, 0.9, 2000), _LARGE_FLEET, 1500),
    **{
        name: replace(family, held_out=True)
        for name, family in {
            "classify": Family(Tokens(2000, 0.3, 8000), Tokens(1, 0.5, 4), (SMALL_GPU,), 500),
            "short_prompts": Family(Tokens(20, 0.3, 100), Tokens(300, 0.4, 800)),
            "heavy_tails": Family(Tokens(1000, 1.5, 30_000), Tokens(60, 1.5, 4000)),
            "bursts": Family(Tokens(3000, 0.7, 16_000), Tokens(120, 0.8, 1000), bursty=True),
            "small_kv_cache": Family(
                Tokens(4000, 0.8, 30_000), Tokens(300, 0.7, 2000), (_SMALL_CACHE,) * 4, 200
            ),
            "mixed_workers": Family(
                Tokens(2500, 0.8, 16_000),
                Tokens(150, 1.0, 1500),
                tuple(_slowed(SMALL_GPU, factor) for factor in (1, 1, 1.5, 2.5, 8)),
            ),
            "shift_and_bursts": Family(
                Tokens(1500, 0.6, 8000), Tokens(50, 0.8, 2000), bursty=True, shifts=True
            ),
            "large_gpus_one_lost": Family(
                Tokens(8000, 0.7, 30_000),
                Tokens(150, 1.0, 2000),
                (LARGE_GPU,) * 3,
                loses_worker=True,
            ),
        }.items()
    },
}
