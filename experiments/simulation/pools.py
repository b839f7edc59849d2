"""A week of jobs for several models on a pool, under the production placement policy.

A job is only an amount of work. Each model's workers are shared equally by the tenants that have
jobs for it, and a tenant's jobs run by deadline, as under dispatch. Placement sees only estimates.
"""

import math
import random
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from experiments.simulation.week import HOUR, WeekJob, week_of_jobs
from scheduling.policy.pools.placement import place
from scheduling.policy.pools.values import (
    LOAD_MARGIN,
    Ability,
    ModelBacklog,
    Plan,
    PoolJob,
    PoolWorker,
)

LOADS = (0.6,)
HIGHEST_LOAD = 0.9  # Beyond it, the backlog only grows.
MODELS = 8
WORKERS = 2
LOAD_SECONDS = 300
LOAD_SPREAD = 0.1  # A load takes up to this share more or less.
DRAIN_SECONDS = 15  # For a swap that interrupts a model's jobs. No work is done in them.
IDLE_SECONDS = 600
# Production plans every two seconds. Here a plan stands until something happens, or this long.
REPLAN_SECONDS = 120
_MIN_STEP_SECONDS = 2


@dataclass(slots=True)
class _Worker:
    name: str
    model: int | None = None
    ready_at: float = 0
    busy_at: float = 0


@dataclass(slots=True)
class PoolRun:
    """One week, job by job."""

    jobs: Sequence[WeekJob]
    workers: int = WORKERS
    models: int = MODELS
    seed: int = 0
    now: float = 0
    loads: int = 0
    loaded_seconds: float = 0
    ends: dict[int, float] = field(default_factory=dict)  # By job id.
    _left: dict[WeekJob, float] = field(default_factory=dict)
    _fleet: list[_Worker] = field(default_factory=list)

    def run(self) -> "PoolRun":
        rng, arriving = random.Random(self.seed), deque(self.jobs)
        self._fleet = [_Worker(f"worker-{number}") for number in range(self.workers)]
        while arriving or self._left:
            while arriving and arriving[0].arrival <= self.now:
                job = arriving.popleft()
                self._left[job] = job.work
            plan = place(self.pool_workers(), self.backlogs(self._left))
            self._obey(plan, rng)
            events = [self.now + REPLAN_SECONDS, arriving[0].arrival if arriving else math.inf]
            events += [each.ready_at for each in self._fleet if each.ready_at > self.now]
            swaps = [turns[1].starts_in for turns in plan.turns.values() if len(turns) > 1]
            self._work_until(
                min(*events, self.now + max(min(swaps, default=HOUR), _MIN_STEP_SECONDS))
            )
        return self

    def pool_workers(self) -> list[PoolWorker]:
        bound = LOAD_MARGIN * (1 + LOAD_SPREAD) * LOAD_SECONDS
        ability = Ability(load_seconds=LOAD_SECONDS, load_bound=bound)
        return [
            PoolWorker(
                name=each.name,
                models=dict.fromkeys(range(self.models), ability),
                model=each.model,
                ready_in=max(0, each.ready_at - self.now),
                stays_for=LOAD_SECONDS - max(0, self.now - each.ready_at),
                unloads_in=max(each.busy_at, each.ready_at) + IDLE_SECONDS - self.now,
            )
            for each in self._fleet
        ]

    def backlogs(self, left: Mapping[WeekJob, float]) -> dict[int, ModelBacklog]:
        backlogs = {}
        for model, queues in _queues(left).items():
            ahead: dict[WeekJob, float] = {}
            totals = []
            for queue in queues:
                total = 0.0
                for job in queue:
                    ahead[job] = total = total + left[job] * job.estimated_work / job.work
                totals.append(total)
            jobs = [
                PoolJob(
                    id=job.id,
                    due_in=job.deadline - self.now,
                    window=job.deadline - job.arrival,
                    work=sum(min(own, total) for total in totals),
                )
                for job, own in ahead.items()
            ]
            backlogs[model] = ModelBacklog(jobs=jobs)
        return backlogs

    def _obey(self, plan: Plan, rng: random.Random) -> None:
        busy = {job.model for job in self._left}
        for worker in self._fleet:
            if (model := plan.model_of(worker.name)) != worker.model:
                drain = DRAIN_SECONDS * (worker.model in busy and worker.ready_at <= self.now)
                load = LOAD_SECONDS * rng.uniform(1 - LOAD_SPREAD, 1 + LOAD_SPREAD)
                worker.model, worker.ready_at = model, self.now + drain + load
                self.loads += model is not None

    def _work_until(self, until: float) -> None:
        """Advances to that time, or to the end of a job if that comes first."""
        ready = [each for each in self._fleet if each.ready_at <= self.now]
        rates = {
            queue[0]: workers / len(queues)
            for model, queues in _queues(self._left).items()
            if (workers := sum(each.model == model for each in ready))
            for queue in queues
        }
        seconds = min([until - self.now, *(self._left[job] / rates[job] for job in rates)])
        self.now += seconds
        for job, rate in rates.items():
            self._left[job] -= rate * seconds
            if self._left[job] < 1e-6:
                del self._left[job]
                self.ends[job.id] = self.now
        for worker in ready:
            if any(job.model == worker.model for job in rates):
                worker.busy_at = self.now
        self.loaded_seconds += seconds * sum(each.model is not None for each in self._fleet)


def _queues(jobs: Iterable[WeekJob]) -> dict[int, list[list[WeekJob]]]:
    """By model, each tenant's jobs in order of deadline."""
    queues: dict[int, dict[int, list[WeekJob]]] = defaultdict(lambda: defaultdict(list))
    for job in sorted(jobs, key=lambda job: job.deadline):
        queues[job.model][job.tenant_id].append(job)
    return {model: list(by_tenant.values()) for model, by_tenant in queues.items()}


def pool_week(*, load: float, seeds: Iterable[int]) -> dict[str, float]:
    """The figures of a week for each seed, pooled."""
    runs = [
        PoolRun(week_of_jobs(load=load, workers=WORKERS, seed=s, models=MODELS), seed=s).run()
        for s in seeds
    ]
    on_time = [[run.ends[job.id] <= job.deadline for job in run.jobs] for run in runs]
    jobs, hours = sum(map(len, on_time)), sum(run.now for run in runs) / HOUR
    return {
        "models": MODELS,
        "workers": WORKERS,
        "jobs": jobs,
        "on_time": sum(map(sum, on_time)) / jobs,
        "on_time_in_worst_week": min(map(statistics.fmean, on_time)),
        "jobs_per_load": jobs / sum(run.loads for run in runs),
        "gpu_hours": sum(run.loaded_seconds for run in runs) / HOUR,
        "gpu_hours_always_on": WORKERS * hours,
        "gpu_hours_a_worker_for_each_model": MODELS * hours,
    }
