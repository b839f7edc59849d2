"""Running the dispatch policy for one revision's workers. The caller holds the model's lock."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from scheduling.backlog import open_jobs
from scheduling.backlog.leases import InFlight
from scheduling.backlog.open_jobs import Backlog
from scheduling.dispatcher import paying
from scheduling.forecasting.speeds import speed_model_of
from scheduling.models import Job, PromiseShare, ServedModel, Worker
from scheduling.policy import dispatch, isolation
from scheduling.policy.backlog import OpenJob, Rules
from scheduling.policy.capacity import Capacity
from scheduling.policy.dispatch import Grant, SchedulerState
from scheduling.policy.lease_budget import WorkerLoad
from scheduling.policy.priorities import prioritize
from scheduling.policy.protection import Guard, Limit


@dataclass(frozen=True, slots=True)
class Decision:
    grants: Sequence[Grant] = ()
    guards: Mapping[int, Guard] = field(default_factory=dict)  # By worker id.
    # What it was based on.
    jobs: Sequence[OpenJob] = ()
    capacity: Capacity | None = None


def decide(
    model: ServedModel,
    workers: Sequence[Worker],
    leased: InFlight,
    now: datetime,
    *,
    excluded: Collection[int],
) -> Decision:
    """Decide which jobs' requests each worker gets next, and which it must give back.

    A job gets at most what it can pay for. `excluded` jobs get none, but their leases still count.
    """
    loads, revision_id = open_jobs.worker_loads(workers, leased), workers[0].revision_id or 0
    promises = Job.objects.filter(status=Job.Status.IN_PROGRESS, revision=revision_id, strict=True)
    if all(load.is_full for load in loads) and not promises.exists():
        return Decision()
    backlog = open_jobs.read_backlog(model, revision_id, leased, now)
    if not any(job.queued or job.promised for job in backlog.jobs):
        return Decision()
    limits = paying.affordable_requests(revision_id, leased) | dict.fromkeys(excluded, 0)
    funded = [
        replace(job, queued=min(job.queued, limits[job.id])) if job.id in limits else job
        for job in backlog.jobs
    ]
    if not any(job.queued or job.promised for job in funded):
        return Decision()
    jobs, suspects = open_jobs.split_off_suspects(backlog._replace(jobs=funded))
    rules, has_promises = open_jobs.scheduling_rules(), any(job.promised for job in jobs)
    speeds = speed_model_of(workers, now) if rules.deadline_aware or has_promises else None
    capacity = speeds.capacity if speeds else None

    backlog = backlog._replace(jobs=jobs)
    without_one = replace(rules, reserved_share=rules.reserved_share * (1 - 1 / len(loads)))
    if suspects and _promise_waits(backlog, capacity, without_one):
        suspects = [group for group in suspects if group.promised]
    if guards := _evict_suspects(loads, backlog, capacity, rules):
        return Decision((), guards, jobs, capacity)
    quarantine = isolation.quarantine(loads, suspects)
    if quarantine.grant:
        return Decision([quarantine.grant])  # Alone in its round, so that its tenant's limit holds.

    share = PromiseShare.objects.get_or_create(served_model=model)[0] if has_promises else None
    free = [load for load in loads if load.id not in quarantine.worker_ids]
    state = SchedulerState(model.virtual_time, share.owed_seconds if share else 0)
    plan = dispatch.plan(free, jobs, backlog.tenants, state, capacity, rules)
    _save_state(model, share, plan.state)
    return Decision(plan.grants, plan.guards, jobs, capacity)


def _promise_waits(backlog: Backlog, capacity: Capacity | None, rules: Rules) -> bool:
    """Whether a promise with queued requests is at risk under these rules."""
    at_risk = prioritize(*backlog, capacity, rules).at_risk
    return any(job.queued and job.id in at_risk for job in backlog.jobs)


def _evict_suspects(
    loads: Sequence[WorkerLoad], backlog: Backlog, capacity: Capacity | None, rules: Rules
) -> dict[int, Guard]:
    """Guards that empty the workers which rerun best-effort suspects, if a promise needs them."""
    promised = {job.id for job in backlog.jobs if job.promised}
    set_aside = [w for w in loads if w.isolation_size and promised.isdisjoint(w.by_job)]
    if not (promised and set_aside and capacity and _promise_waits(backlog, capacity, rules)):
        return {}
    return {
        worker.id: Guard([Limit(promised, -math.inf)], set(worker.by_job)) for worker in set_aside
    }


def _save_state(model: ServedModel, share: PromiseShare | None, state: SchedulerState) -> None:
    if state.virtual_time != model.virtual_time:
        model.virtual_time = state.virtual_time
        model.save(update_fields=["virtual_time"])
    if share and state.owed_to_promises != share.owed_seconds:
        share.owed_seconds = state.owed_to_promises
        share.save(update_fields=["owed_seconds"])
