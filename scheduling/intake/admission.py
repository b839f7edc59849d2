"""Admission: start validated jobs or refuse them. No credit is held for a refused job."""

import logging
import math
from collections.abc import Collection, Sequence
from itertools import groupby

from django.conf import settings
from django.db import transaction
from django.db.models import prefetch_related_objects
from django.utils import timezone

from billing import ledger, rates
from billing.errors import DomainError, InsufficientCreditError
from billing.models import Rate
from billing.money import format_usd
from billing.rows import update_rows
from scheduling import bulk, notify
from scheduling.fleet.pools import pooled_workers_of
from scheduling.forecasting import predictions
from scheduling.forecasting.promises import PromiseRefusedError, check_promise
from scheduling.forecasting.snapshot import Snapshot
from scheduling.intake.errors import LineError
from scheduling.jobs import transitions
from scheduling.locks import Lock, lock, lock_job, lock_jobs
from scheduling.models import Job, ModelRevision, Prediction, Share
from scheduling.policy import funding
from scheduling.policy.lengths import Lengths

logger = logging.getLogger(__name__)

_SET_AT_ADMISSION = (
    *("status", "in_progress_at", "hold_id", "booked_output"),
    *("input_rate", "output_rate", "late_input_rate", "late_output_rate"),
)


def admit_jobs(jobs: Sequence[Job]) -> None:
    """Freeze each job's rates, take its hold and start it, or fail it with the reason.

    The jobs are one tenant's, and get its credit in their order. Neighbours that are best-effort
    and share a revision are admitted together, with one forecast and in one transaction.
    """
    for _, alike in groupby(
        jobs, lambda job: (job.revision_id, job.adapter_id, job.has_images, job.strict and job.pk)
    ):
        group = list(alike)
        try:
            refusals = _admit(group)
        except DomainError as refusal:
            refusals = dict.fromkeys(group, refusal)
        for job, error in refusals.items():
            offer = error.counter_offer if isinstance(error, PromiseRefusedError) else ""
            fail_job(job.pk, [LineError(error.code, str(error), param=error.param)], offer)


@transaction.atomic
def fail_job(job_id: int, errors: Sequence[LineError], counter_offer: str = "") -> None:
    """End a job that was never admitted, and discard its loaded lines."""
    job = lock_job(job_id)
    if job.status not in Job.ACTIVE:  # It was cancelled and finished while it was being refused.
        return
    bulk.discard_lines(job)
    job.errors, job.counter_offer = [error.as_json() for error in errors], counter_offer
    job.total_requests = job.failed_requests = job.open_input_tokens = job.open_output_limit = 0
    job.open_repeats = job.open_repeat_input = job.open_repeat_limit = 0
    job.errors_by_code = {}
    was_cancelled = job.status == Job.Status.CANCELLING
    transitions.end(job, Job.Status.CANCELLED if was_cancelled else Job.Status.FAILED)


@transaction.atomic
def _admit(group: Sequence[Job]) -> dict[Job, DomainError]:
    """Start the jobs, and return those that lack credit. A refusal of them all is raised."""
    revision = ModelRevision.objects.select_related("served_model").get(jobs=group[0])
    # Two promises must not reserve the same time. Only they take the lock, as it blocks dispatch.
    if group[0].strict:
        if pooled_workers_of(revision.served_model, timezone.now()).exists():
            lock(Lock.POOLS, 0)  # Nor may the promises of two models, on one pool.
        lock(Lock.MODEL, revision.served_model_id)
    jobs = [j for j in lock_jobs([job.pk for job in group]) if j.status == Job.Status.VALIDATING]
    if not jobs:
        return {}
    predicted = _forecast([job for job in jobs if job.open_requests], revision)
    tiers = rates.tiers_of((jobs[0].adapter or revision).served_model.name)
    for job in jobs:
        _freeze_rates(job, tiers)
    refusals = _open_holds(jobs)
    if admitted := {job.pk: job for job in jobs if job not in refusals}:
        predictions.save_predictions([each for each in predicted if each.job_id in admitted])
        _start(admitted.values(), revision)
    return refusals


def _forecast(jobs: Sequence[Job], revision: ModelRevision) -> list[Prediction]:
    """Predict the jobs' finishes. Raises PromiseRefusedError if a strict job cannot be promised."""
    if not (jobs and (jobs[0].strict or settings.SCHEDULER_V2_ENABLED)):
        return []
    prefetch_related_objects(jobs, "tenant")
    snapshot = Snapshot.read(
        revision, timezone.now(), for_images=jobs[0].has_images, adapter=jobs[0].adapter
    )
    if (job := jobs[0]).strict:
        check_promise(job, snapshot)
        job.booked_output = math.ceil(job.open_requests * Lengths(**job.lengths).mean_bound)
    return predictions.predict_all_new(jobs, snapshot)


def _freeze_rates(job: Job, tiers: Sequence[Rate]) -> None:
    chosen = rates.tier_for(job.deadline_at - job.created_at, tiers)
    cheapest = min(tiers, key=lambda tier: tier.price.cost(job.open_worst_case))
    job.input_rate, job.output_rate = chosen.input_rate, chosen.output_rate
    job.late_input_rate, job.late_output_rate = cheapest.input_rate, cheapest.output_rate


def _open_holds(jobs: Sequence[Job]) -> dict[Job, DomainError]:
    """Give each job its hold. Returns those that the wallet cannot cover."""
    holds = ledger.open_holds(
        jobs[0].tenant_id, {job.public_id: _opening_hold(job) for job in jobs}
    )
    refusals: dict[Job, DomainError] = {}
    for job in jobs:
        if isinstance(hold := holds[job.public_id], DomainError):
            refusals[job] = hold
        else:
            job.hold = hold
    return refusals


def _start(jobs: Collection[Job], revision: ModelRevision) -> None:
    for job in jobs:
        job.status, job.in_progress_at = Job.Status.IN_PROGRESS, timezone.now()
        logger.info("admitted with %d requests", job.open_requests, extra={"job": job.public_id})
    update_rows(jobs, _SET_AT_ADMISSION)
    Share.objects.get_or_create(served_model=revision.served_model, tenant_id=job.tenant_id)
    transitions.begin_finalizing_all([job for job in jobs if not job.open_requests])
    notify.wake_dispatcher()


def _opening_hold(job: Job) -> int:
    """The micro-USD to hold at admission."""
    worst, cap = job.open_worst_case, job.max_cost_micro_usd
    if not job.open_requests:
        return 0
    if not job.strict:
        likely = funding.likely_usage(worst, job.open_requests, Lengths(**job.lengths))
        return funding.opening_hold(job.price, likely=likely, worst=worst, cap=cap)
    # A strict job holds its worst case, so that it never pauses for credit.
    if cap is not None and cap < job.price.cost(worst):
        raise InsufficientCreditError(
            f"A strict batch holds its worst case, {format_usd(job.price.cost(worst))}, which is "
            "more than max_cost_usd: raise that, or lower max_tokens.",
            param="max_cost_usd",
        )
    return job.price.cost(worst)
