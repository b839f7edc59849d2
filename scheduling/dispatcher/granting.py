"""Running the dispatch policy for one revision's workers. The caller holds the model's lock."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime

from scheduling.backlog import open_jobs
from scheduling.backlog.leases import InFlight
from scheduling.dispatcher import paying
from scheduling.forecasting.speeds import speed_model_of
from scheduling.models import PromiseShare, ServedModel, Worker
from scheduling.policy import dispatch, isolation
from scheduling.policy.dispatch import Grant, SchedulerState


def decide(
    model: ServedModel,
    workers: Sequence[Worker],
    leased: InFlight,
    now: datetime,
    *,
    excluded: Collection[int],
) -> list[Grant]:
    """Return the grants: how many requests of which job each worker gets next.

    A job gets at most what it can pay for. `excluded` jobs get none, but their leases still count.
    """
    loads = open_jobs.worker_loads(workers, leased)
    if all(load.is_full for load in loads):
        return []
    revision_id = workers[0].revision_id or 0
    backlog = open_jobs.read_backlog(model, revision_id, leased, now)
    if not any(job.queued for job in backlog.jobs):
        return []
    limits = paying.affordable_requests(revision_id, leased) | dict.fromkeys(excluded, 0)
    funded = [
        replace(job, queued=min(job.queued, limits[job.id])) if job.id in limits else job
        for job in backlog.jobs
    ]
    if not any(job.queued for job in funded):
        return []
    jobs, suspects = open_jobs.split_off_suspects(backlog._replace(jobs=funded))
    quarantine = isolation.quarantine(loads, suspects)
    if quarantine.grant:
        return [quarantine.grant]  # Alone in its round, so that its tenant's limit holds.

    rules, has_promises = open_jobs.scheduling_rules(), any(job.promised for job in jobs)
    speeds = speed_model_of(workers, now) if rules.deadline_aware or has_promises else None
    share = PromiseShare.objects.get_or_create(served_model=model)[0] if has_promises else None
    free = [load for load in loads if load.id not in quarantine.worker_ids]
    state = SchedulerState(model.virtual_time, share.owed_seconds if share else 0)
    capacity = speeds.capacity if speeds else None
    plan = dispatch.plan(free, jobs, backlog.tenants, state, capacity, rules)
    _save_state(model, share, plan.state)
    return plan.grants


def _save_state(model: ServedModel, share: PromiseShare | None, state: SchedulerState) -> None:
    if state.virtual_time != model.virtual_time:
        model.virtual_time = state.virtual_time
        model.save(update_fields=["virtual_time"])
    if share and state.owed_to_promises != share.owed_seconds:
        share.owed_seconds = state.owed_to_promises
        share.save()
