"""Read-only queries for a tenant's jobs."""

from collections.abc import Sequence

from django.db.models import QuerySet, prefetch_related_objects
from django.utils import timezone

from billing.errors import NotFoundError
from billing.models import Tenant
from billing.money import format_usd
from scheduling.fleet.workers import TAKES_IMAGES, live_workers, ready_workers, standby_workers
from scheduling.jobs.pool_waits import LOADING_REASON, pool_waits
from scheduling.models import Job, Lease, ScalingPlan
from scheduling.models.scaling import format_moment
from workers.messages import WorkerState

NEEDS_NEWER_WORKER = "Reranking needs a newer worker than this model has. The operator can add one."
IMAGES_NEED_NEWER_WORKER = (
    "Images need a newer worker than this model has. The operator can add one."
)
NO_WORKER_FOR_ADAPTER = "No ready worker can run this adapter. The operator can see why."
_MAKING_ROOM = "Waiting for a worker to reload the base model, with room for this adapter."
_RETRIED = "The server failed at this step, and will try again."
_STOPPED = "The tenant's limit on concurrent requests is 0. The operator can raise it."


def jobs_of(tenant: Tenant) -> QuerySet[Job]:
    related = ("hold", "input_file", "output_file", "error_file", "revision__served_model")
    jobs = tenant.jobs.filter(kind=Job.Kind.BATCH)
    jobs = jobs.select_related(*related, "adapter__served_model", "retry_of")
    return jobs.prefetch_related("predictions")


def get_job(tenant: Tenant, public_id: str) -> Job:
    """Return one of the tenant's batches. Raises NotFoundError.

    Clients poll this, so it joins fewer tables than `jobs_of`, whose query is slow to plan.
    """
    jobs = tenant.jobs.filter(kind=Job.Kind.BATCH).prefetch_related("predictions")
    jobs = jobs.select_related("hold", "input_file", "output_file", "revision__served_model")
    if public_id.isprintable() and (found := list(jobs.filter(public_id=public_id))):
        return found[0]
    raise NotFoundError(f"There is no batch {public_id[:80]!r}.", code="batch_not_found")


def waiting_reasons(jobs: Sequence[Job]) -> dict[int, str]:
    """A sentence for each unfinished job that is waiting, saying why, by job id."""
    retried = {job.pk: _RETRIED for job in jobs if job.is_being_retried}
    running = [job for job in jobs if job.status == Job.Status.IN_PROGRESS]
    if not running:
        return retried
    unpaused = (live_workers() | standby_workers()).filter(paused=False)
    workers = unpaused.values_list("revision", "state", "is_outdated")
    states = {(key, "outdated" if is_outdated else state) for key, state, is_outdated in workers}
    leased = set(Lease.objects.filter(job__in=running).values_list("job", flat=True))
    prefetch_related_objects(running, "tenant")
    unserved = [j.revision_id for j in running if (j.revision_id, WorkerState.READY) not in states]
    plans = ScalingPlan.objects.current(timezone.now()).in_bulk(unserved)
    reasons = {
        job.pk: _reason(job, states, plans.get(job.revision_id), is_leased=job.pk in leased)
        for job in running
    }
    funded = [job for job in running if not job.credit_needed_micro_usd]
    unready = [job for job in funded if (job.revision_id, WorkerState.READY) not in states]
    waits = pool_waits({job.revision_id for job in unready}, timezone.now()) if unready else {}
    reasons |= {job.pk: waits[job.revision_id] for job in unready if job.revision_id in waits}
    if with_images := [job for job in running if job.has_images]:
        served = set(unpaused.filter(TAKES_IMAGES).values_list("revision", flat=True))
        older = {revision for revision, _ in states} - served
        reasons |= {j.pk: IMAGES_NEED_NEWER_WORKER for j in with_images if j.revision_id in older}
    reasons |= adapter_waits([job for job in running if job.adapter_id])
    reasons |= {job.pk: _STOPPED for job in running if job.tenant.max_concurrent_requests == 0}
    return retried | {job_id: reason for job_id, reason in reasons.items() if reason}


def adapter_waits(jobs: Sequence[Job]) -> dict[int, str]:
    """Why each job waits whose base model has ready workers, none of which can run its adapter."""
    workers = list(ready_workers().filter(revision__in={job.revision_id for job in jobs}))
    waits = {}
    for job in jobs:
        own = [worker for worker in workers if worker.revision_id == job.revision_id]
        if own and job.adapter and not any(worker.takes_adapter(job.adapter) for worker in own):
            will_reload = any(worker.would_reload_for(job.adapter) for worker in own)
            waits[job.pk] = _MAKING_ROOM if will_reload else NO_WORKER_FOR_ADAPTER
    return waits


def _reason(
    job: Job, states: set[tuple[int, str]], plan: ScalingPlan | None, *, is_leased: bool
) -> str | None:
    if job.credit_needed_micro_usd:
        needed = format_usd(job.credit_needed_micro_usd)
        return f"Waiting for credit: the next request needs {needed} available in the wallet."
    if (job.revision_id, WorkerState.READY) not in states:
        if (job.revision_id, WorkerState.LOADING) in states:
            return LOADING_REASON
        if (job.revision_id, WorkerState.STANDBY) in states:
            return "Waiting for this model's server: it is in use, down, or outside its hours."
        if (job.revision_id, "outdated") in states:
            return NEEDS_NEWER_WORKER
        return _coming_start(plan) if plan else "No worker is ready for this model."
    if not is_leased and not job.answered_requests:
        return "Queued behind other requests."
    return None


def _coming_start(plan: ScalingPlan) -> str:
    """What `autoscale` will do, in words for a customer, who is not told the operator's limits."""
    if plan.blocker:
        return "No worker is ready for this model, and none can be started just now."
    if plan.wanted:
        return "No worker is ready for this model yet; one is starting."
    if not plan.starts_at:
        return "No worker is ready for this model yet; one will start in time for the deadline."
    return (
        f"A worker starts at {format_moment(plan.starts_at)}, in time for the deadline, or sooner "
        "if another job needs it. It starts late so that more jobs can share it."
    )
