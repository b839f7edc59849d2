"""Converts a served model's backlog to seconds of one worker, for the capacity planner."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

from scheduling.backlog.leases import in_flight
from scheduling.backlog.open_jobs import Backlog, read_backlog, scheduling_rules
from scheduling.forecasting.speeds import SpeedModel, speed_model_of
from scheduling.models import ServedModel
from scheduling.policy.capacity import Overhead
from scheduling.policy.estimator import DeadlineEstimator
from scheduling.policy.planner import JobDemand


def backlog(model: ServedModel, now: datetime) -> list[JobDemand] | None:
    """Each running job's demand, or None if a speed is unknown. Stopped workers' speeds count."""
    flight, demands = in_flight(model), list[JobDemand]()
    for revision in model.revisions.all():
        waiting = read_backlog(model, revision.pk, flight, now)
        if not waiting.jobs:
            continue
        speed_model = speed_model_of(list(revision.workers.all()), now)
        if speed_model is None:
            return None
        demands += demands_of(waiting, speed_model, model.virtual_time)
    return demands


def demands_of(
    waiting: Backlog, speed_model: SpeedModel, virtual_time: float
) -> Iterator[JobDemand]:
    # More workers would not make the control plane quicker.
    capacity, rules = replace(speed_model.capacity, overhead=Overhead()), scheduling_rules()
    # Dispatch puts a late job last, but with enough workers it would get its plain fair share.
    estimates = [
        DeadlineEstimator(capacity, each).work_by_ends(*waiting, virtual_time)
        for each in (rules, replace(rules, deadline_aware=False))
    ]
    totals = defaultdict[int, float](float)  # By tenant: seconds if its requests ran singly.
    for job in sorted(waiting.jobs, key=lambda job: job.time_left):
        work = speed_model.workers * job.requests * job.request_seconds(capacity)
        steps = job.requests * job.lengths.mean * capacity.step
        round_trips = job.requests * speed_model.capacity.overhead.round_trip
        totals[job.tenant_id] += max(work, steps) + round_trips
        limit, serial = waiting.tenants[job.tenant_id].limit, totals[job.tenant_id]
        shared = min(work_by_end[job.id] for work_by_end in estimates)
        yield JobDemand(
            due_in=job.time_left,
            worker_seconds=work,
            shared_seconds=0 if job.promised else speed_model.workers * shared,
            shortest_seconds=job.lengths.longest * capacity.step,
            limited_seconds=0 if limit is None else serial / limit if limit else math.inf,
            promised=job.promised,
            is_waited_for=job.waiting or job.flex,
            window=job.age + job.time_left,
        )
