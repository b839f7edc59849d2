"""A sitting is the time in which a run has its served model's settings.

What the settings were is stored in the transaction that changes them, so any process can restore
them: the command itself, the next one, or beat. Between sittings the run's job is parked, since a
request that ran under another policy would spoil the figures.
"""

from contextlib import AbstractContextManager
from typing import TypedDict

from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from billing.models import Tenant
from experiments.models import Run
from experiments.runs.recorder import record
from scheduling import notify
from scheduling.fleet.slots import set_slot_policy
from scheduling.locks import Lock, lock, try_lock
from scheduling.models import Job, ServedModel


class Settings(TypedDict):
    fixed: int | None
    adaptive: bool | None
    trace: bool


def try_model(model_id: int) -> AbstractContextManager[bool]:
    """Held by the process that may change a model's runs. PostgreSQL frees it if that one dies."""
    return try_lock(Lock.EXPERIMENT, model_id)


@transaction.atomic
def begin(run: Run) -> None:
    model = run.served_model
    lock(Lock.MODEL, model.pk)
    # Adaptive slots must not start where earlier work left them.
    model.workers.update(slot_state=None)
    before = set_slot_policy(model, fixed=run.slots, adaptive=run.slots is None)
    run.settings_before = Settings(**before, trace=model.trace_requests)
    run.sittings.append(timezone.now().timestamp())
    run.save(update_fields=["settings_before", "sittings"])
    ServedModel.objects.filter(pk=model.pk).update(trace_requests=True)


def is_in_force(run: Run, model: ServedModel) -> bool:
    return (model.fixed_slots, model.adaptive_slots) == (run.slots, run.slots is None)


def unpark(run: Run) -> None:
    Tenant.objects.filter(pk=run.tenant_id).update(max_concurrent_requests=None)
    notify.wake_dispatcher()


@transaction.atomic
def try_end(run: Run) -> bool:
    """Parks the job, and restores the settings once nothing of it is in flight."""
    if run.settings_before is None:
        return True
    lock(Lock.MODEL, run.revision.served_model_id)  # So that no pass is just leasing.
    Tenant.objects.filter(pk=run.tenant_id).update(max_concurrent_requests=0)
    job, model = run.job, run.served_model
    if job and job.status == Job.Status.IN_PROGRESS and job.requests.exclude(lease=None).exists():
        return False
    before: Settings = run.settings_before
    if is_in_force(run, model):  # Otherwise an operator has since chosen others, which stay.
        set_slot_policy(model, fixed=before["fixed"], adaptive=before["adaptive"])
    if not before["trace"]:
        ServedModel.objects.filter(pk=model.pk).update(trace_requests=False)
    run.settings_before = None
    run.save(update_fields=["settings_before"])
    return True


def tidy(model_id: int) -> bool:
    """Ends what dead commands left of a model's runs. False if some of it must wait."""
    for run in _untidy_runs().filter(revision__served_model=model_id):
        if not try_end(run):
            return False
        if (job := run.job) and job.status not in Job.ACTIVE:
            record(run, job)
    return True


def tidy_abandoned_runs() -> None:
    for model_id in set(_untidy_runs().values_list("revision__served_model", flat=True)):
        with try_model(model_id) as ours:
            if ours:
                tidy(model_id)


def _untidy_runs() -> QuerySet[Run]:
    ended = Job.objects.filter(tenant=OuterRef("tenant")).exclude(status__in=Job.ACTIVE)
    return Run.objects.filter(Q(settings_before__isnull=False) | Exists(ended), finished_at=None)
