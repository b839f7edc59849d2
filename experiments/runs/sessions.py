"""Sessions: the periods in which a run overrides its served model's slot settings.

The earlier settings are stored in the transaction that changes them, so any process can restore
them: the command itself, the next one, or beat. Between sessions the run's job is paused, since a
request that ran under another policy would skew the figures.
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
    """Try the model's experiment lock, which PostgreSQL frees if its holder dies."""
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


def resume_job(run: Run) -> None:
    Tenant.objects.filter(pk=run.tenant_id).update(max_concurrent_requests=None)
    notify.wake_dispatcher()


@transaction.atomic
def try_end(run: Run) -> bool:
    """Pause the job and restore the settings. False while any of its requests is in flight."""
    if run.settings_before is None:
        return True
    lock(Lock.MODEL, run.revision.served_model_id)  # Waits for any dispatcher pass.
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


def clean_up(model_id: int) -> bool:
    """End and record the runs that dead commands left on a model. False if one must wait."""
    for run in _unrecorded_runs().filter(revision__served_model=model_id):
        if not try_end(run):
            return False
        if (job := run.job) and job.status not in Job.ACTIVE:
            record(run, job)
    return True


def clean_up_abandoned_runs() -> None:
    for model_id in set(_unrecorded_runs().values_list("revision__served_model", flat=True)):
        with try_model(model_id) as ours:
            if ours:
                clean_up(model_id)


def _unrecorded_runs() -> QuerySet[Run]:
    ended = Job.objects.filter(tenant=OuterRef("tenant")).exclude(status__in=Job.ACTIVE)
    return Run.objects.filter(Q(settings_before__isnull=False) | Exists(ended), finished_at=None)
