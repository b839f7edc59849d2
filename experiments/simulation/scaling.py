"""A week of jobs under three ways to scale, and the GPU-hours that each of them costs.

Work is a fluid that the ready workers share. As in dispatch, tenants get equal shares, and each
tenant's jobs run by deadline. A GPU is paid for from its start until its worker has exited.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from experiments.simulation.week import HOUR, WEEK, WeekJob, week_of_jobs
from scheduling.policy.planner import JobDemand, PlannedWorker
from scheduling.policy.scaling import IDLE_SECONDS, Load, plan_together

COLD_START = 300
REACTIVE_IDLE = 300
STEP = 20  # Seconds between decisions.
WORKERS = 4
LOADS = (0.1, 0.3, 0.6)
HIGHEST_LOAD = 1  # Beyond it, the backlog only grows.


@dataclass(slots=True)
class _Running:
    job: WeekJob
    left: float

    @property
    def estimate(self) -> float:
        return self.left * self.job.estimated_work / self.job.work


class _AlwaysOn:
    """The service with a fixed fleet. Subclasses start workers, which exit when idle."""

    idle_seconds = math.inf

    def __init__(self, workers: int) -> None:
        self.most, self.now, self.busy_at = workers, 0.0, 0.0
        self.ready_at: list[float] = []  # Of each worker, in the order of their starts.
        self.queues = defaultdict[int, list[_Running]](list)  # By tenant, in order of deadline.
        self.gpu_seconds, self.starts, self.on_time = 0.0, 0, 0

    def run(self, jobs: Sequence[WeekJob]) -> None:
        coming = deque(jobs)
        while self.now < WEEK or coming or self.queues:
            while coming and coming[0].arrival <= self.now:
                queue = self.queues[(job := coming.popleft()).tenant_id]
                queue.append(_Running(job, job.work))
                queue.sort(key=lambda running: running.job.deadline)
            self.scale()
            self._work(STEP * sum(at <= self.now for at in self.ready_at))
            self.gpu_seconds += STEP * len(self.ready_at)
            self.now += STEP
            self.ready_at = [
                at for at in self.ready_at if self.now - max(at, self.busy_at) < self.idle_seconds
            ]

    def scale(self) -> None:
        self.ready_at = self.ready_at or [0.0] * self.most

    def start(self, count: int) -> None:
        self.ready_at += [self.now + COLD_START] * count
        self.starts += count

    def _work(self, seconds: float) -> None:
        while seconds > 1e-9 and self.queues:
            self.busy_at = self.now + STEP
            share = min(seconds / len(self.queues), *(q[0].left for q in self.queues.values()))
            seconds -= share * len(self.queues)
            for tenant, queue in list(self.queues.items()):
                queue[0].left -= share
                if queue[0].left <= 0:
                    self.on_time += self.now + STEP <= queue.pop(0).job.deadline
                if not queue:
                    del self.queues[tenant]


class _Reactive(_AlwaysOn):
    """Starts a worker for each unfinished job, at once."""

    idle_seconds = REACTIVE_IDLE

    def scale(self) -> None:
        jobs = sum(map(len, self.queues.values()))
        self.start(max(0, min(jobs, self.most) - len(self.ready_at)))


class _Autoscale(_AlwaysOn):
    """Follows the production policy."""

    idle_seconds = IDLE_SECONDS

    def scale(self) -> None:
        if not (self.queues or self.ready_at):
            return
        fleet = [PlannedWorker(ready_in=max(0, at - self.now)) for at in self.ready_at]
        load = Load(
            backlog=list(self._demands()),
            fleet=fleet,
            startup_seconds=COLD_START,
            busy_workers=sum(at <= self.busy_at for at in self.ready_at),
            launched=len(fleet),
        )
        room = self.most - len(fleet)
        plan = plan_together({0: load}, room=room, idle_seconds=self.idle_seconds)[0]
        del self.ready_at[len(fleet) - plan.stop :]
        self.start(plan.start)

    def _demands(self) -> Iterator[JobDemand]:
        totals = [sum(running.estimate for running in queue) for queue in self.queues.values()]
        for queue in self.queues.values():
            ahead = 0.0
            for running in queue:
                ahead += running.estimate
                yield JobDemand(
                    due_in=running.job.deadline - self.now,
                    worker_seconds=running.estimate,
                    shared_seconds=sum(min(total, ahead) for total in totals),
                    window=running.job.deadline - running.job.arrival,
                )


def compare_scaling(*, load: float, seeds: range, workers: int = WORKERS) -> dict[str, float]:
    """The figures of a mean week, by JSON key. `load` is a share of `workers` that never stop."""
    weeks = [week_of_jobs(load=load, workers=workers, seed=seed) for seed in seeds]
    jobs, work = sum(map(len, weeks)), sum(job.work for week in weeks for job in week)
    figures = {"jobs": round(jobs / len(weeks)), "work_hours": work / HOUR / len(weeks)}
    for suffix, kind in (("", _Autoscale), ("_reactive", _Reactive), ("_always_on", _AlwaysOn)):
        services = [kind(workers) for _ in weeks]
        for service, week in zip(services, weeks, strict=True):
            service.run(week)
        figures[f"gpu_hours{suffix}"] = sum(s.gpu_seconds for s in services) / HOUR / len(weeks)
        figures[f"on_time{suffix}"] = sum(s.on_time for s in services) / jobs
        if kind is not _AlwaysOn:
            figures[f"starts{suffix}"] = round(sum(s.starts for s in services) / len(weeks))
    for other in ("reactive", "always_on"):
        figures[f"saved_vs_{other}"] = 1 - figures["gpu_hours"] / figures[f"gpu_hours_{other}"]
    return figures
