"""Asking the policies who gets one revision's free room. The caller holds the model's lock."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime

from scheduling.execution import demand, paying
from scheduling.execution.flight import Flight
from scheduling.forecasting.speeds import evidence_of
from scheduling.models import PromiseShare, ServedModel, Worker
from scheduling.policy import dispatch, isolation
from scheduling.policy.dispatch import Grant, Turns


def decide(
    model: ServedModel,
    workers: Sequence[Worker],
    flight: Flight,
    now: datetime,
    *,
    left_out: Collection[int],
) -> list[Grant]:
    """A job asks for what it can pay for, and one in `left_out` for nothing.

    What they have in flight still counts.
    """
    loads = demand.worker_loads(workers, flight)
    if all(load.is_full for load in loads):
        return []
    revision_id = workers[0].revision_id or 0
    backlog = demand.read_backlog(model, revision_id, flight, now)
    if not any(job.queued for job in backlog.jobs):
        return []
    limits = paying.affordable_requests(revision_id, flight) | dict.fromkeys(left_out, 0)
    funded = [
        replace(job, queued=min(job.queued, limits[job.id])) if job.id in limits else job
        for job in backlog.jobs
    ]
    if not any(job.queued for job in funded):
        return []
    jobs, suspects = demand.split_off_suspects(backlog._replace(jobs=funded))
    quarantine = isolation.quarantine(loads, suspects)
    if quarantine.grant:
        return [quarantine.grant]  # In a round of its own, so that its tenant's limit holds.

    rules, has_promises = demand.scheduling_rules(), any(job.promised for job in jobs)
    evidence = evidence_of(workers, now) if rules.deadline_aware or has_promises else None
    share = PromiseShare.objects.get_or_create(served_model=model)[0] if has_promises else None
    free = [load for load in loads if load.id not in quarantine.worker_ids]
    turns = Turns(model.fair_clock, share.owed_seconds if share else 0)
    capacity = evidence.capacity if evidence else None
    plan = dispatch.plan(free, jobs, backlog.tenants, turns, capacity, rules)
    _keep_turns(model, share, plan.turns)
    return plan.grants


def _keep_turns(model: ServedModel, share: PromiseShare | None, turns: Turns) -> None:
    if turns.fair_clock != model.fair_clock:
        model.fair_clock = turns.fair_clock
        model.save(update_fields=["fair_clock"])
    if share and turns.owed_to_promises != share.owed_seconds:
        share.owed_seconds = turns.owed_to_promises
        share.save()
