"""Taking workers out of service, with warnings about jobs that would be left without one."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from scheduling.fleet.pools import (
    live_pooled_workers,
    paused_names,
    pool_served_models,
    with_other_models,
)
from scheduling.fleet.workers import live_workers, ready_workers
from scheduling.locks import Lock, lock
from scheduling.models import Job, ModelRevision, Worker

_NAMED_JOBS = 3


@transaction.atomic
def drain(workers: Iterable[Worker]) -> None:
    """Pause the workers: they finish their leases, and get no more until they are resumed."""
    workers = list(with_other_models(list(workers)))
    for model_id in sorted({worker.served_model_id for worker in workers}):
        lock(Lock.MODEL, model_id)  # Waits for any pass that is leasing to them.
    Worker.objects.filter(pk__in=[worker.pk for worker in workers]).update(paused=True)


def resume(workers: Iterable[Worker]) -> None:
    with_other_models(list(workers)).update(paused=False)


def drain_warnings(workers: Iterable[Worker]) -> list[str]:
    """Warn of each revision whose jobs have no ready worker but these. Call it before draining."""
    workers, now = list(workers), timezone.now()
    ids, names = [worker.pk for worker in workers], [worker.name for worker in workers]
    leaving = defaultdict[int | None, set[str]](set)  # By revision id.
    for worker in live_workers().filter(pk__in=ids, paused=False):
        leaving[worker.revision_id].add(worker.name)
    pooled = list(live_pooled_workers(now).filter(name__in=names))
    paused = paused_names(pooled)
    for each in (each for each in pooled if each.name not in paused):
        for revision in ModelRevision.objects.filter(served_model__name__in=each.model_names):
            leaving[revision.pk].add(each.name)
    staying = ready_workers().exclude(pk__in=ids).filter(revision__isnull=False)
    staying = staying.exclude(name__in=[each.name for each in pooled])
    # A job runs only on the revision that it was admitted with.
    unserved = ModelRevision.objects.filter(pk__in=list(leaving)).exclude(
        pk__in=staying.values("revision")
    )
    unserved = unserved.exclude(served_model__name__in=pool_served_models(now, without=names))
    return [
        _warning(revision, sorted(leaving[revision.pk]), jobs)
        for revision in unserved.order_by("pk")
        if (jobs := _jobs_that_need(revision)).exists()
    ]


def _jobs_that_need(revision: ModelRevision) -> QuerySet[Job]:
    waiting = (Job.Status.VALIDATING, Job.Status.IN_PROGRESS)
    return revision.jobs.filter(status__in=waiting).order_by("deadline_at")


def _warning(revision: ModelRevision, names: Collection[str], waiting: QuerySet[Job]) -> str:
    jobs = list(waiting)
    promises = [job for job in jobs if job.strict and job.status == Job.Status.IN_PROGRESS]
    model = f"{'' if revision.is_current else 'an earlier revision of '}{revision.served_model}"
    requests = _plural(sum(job.open_requests for job in jobs), "unanswered request")
    text = (
        f"Without {', '.join(names)}, {model} has no ready worker, and "
        f"{_plural(len(jobs), 'job')} with {requests} will wait for one: {_list_ids(jobs)}."
    )
    if promises:
        text += (
            f" That puts {_plural(len(promises), 'promise')} at risk, the first due at "
            f"{promises[0].deadline_at:%Y-%m-%d %H:%M:%S} UTC: {_list_ids(promises)}."
        )
    return text


def _plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _list_ids(jobs: list[Job]) -> str:
    more = f" and {len(jobs) - _NAMED_JOBS:,} more" if len(jobs) > _NAMED_JOBS else ""
    return ", ".join(job.public_id for job in jobs[:_NAMED_JOBS]) + more
