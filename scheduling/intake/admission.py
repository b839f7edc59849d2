"""Admission: start a validated job or refuse it. No credit is held for a refused job."""

import logging
import math
from collections.abc import Sequence

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from billing import ledger, rates
from billing.errors import DomainError, InsufficientCreditError
from billing.money import format_usd
from scheduling import bulk, notify
from scheduling.forecasting import predictions
from scheduling.forecasting.promises import PromiseRefusedError, check_promise
from scheduling.forecasting.snapshot import Snapshot
from scheduling.intake.errors import LineError
from scheduling.jobs import transitions
from scheduling.locks import Lock, lock, lock_job
from scheduling.models import Job, ModelRevision, Share
from scheduling.policy import funding
from scheduling.policy.lengths import Lengths

logger = logging.getLogger(__name__)


def admit_job(job_id: int) -> None:
    """Freeze the job's rates, take its hold and start it, or fail it with the reason."""
    try:
        _admit(job_id)
    except DomainError as refusal:
        offer = refusal.counter_offer if isinstance(refusal, PromiseRefusedError) else ""
        fail_job(job_id, [LineError(refusal.code, str(refusal), param=refusal.param)], offer)


@transaction.atomic
def fail_job(job_id: int, errors: Sequence[LineError], counter_offer: str = "") -> None:
    """End a job that was never admitted, and discard its loaded lines."""
    job = lock_job(job_id)
    bulk.discard_lines(job)
    job.errors, job.counter_offer = [error.as_json() for error in errors], counter_offer
    job.total_requests = job.failed_requests = job.open_input_tokens = job.open_output_limit = 0
    job.open_repeats = job.open_repeat_input = job.open_repeat_limit = 0
    job.errors_by_code = {}
    was_cancelled = job.status == Job.Status.CANCELLING
    transitions.end(job, Job.Status.CANCELLED if was_cancelled else Job.Status.FAILED)


@transaction.atomic
def _admit(job_id: int) -> None:
    revision = ModelRevision.objects.select_related("served_model").get(jobs=job_id)
    # Two promises must not reserve the same time. Only they take the lock, as it blocks dispatch.
    if Job.objects.filter(pk=job_id, strict=True).exists():
        lock(Lock.MODEL, revision.served_model_id)
    job = lock_job(job_id)
    if job.status != Job.Status.VALIDATING:
        return
    if job.open_requests:
        _forecast(job, revision)
    _freeze_rates(job, revision.served_model.name)
    job.hold = ledger.open_hold(job.tenant_id, _opening_hold(job), reference=job.public_id)
    job.status, job.in_progress_at = Job.Status.IN_PROGRESS, timezone.now()
    job.save()
    Share.objects.get_or_create(served_model=revision.served_model, tenant_id=job.tenant_id)
    logger.info("admitted with %d requests", job.open_requests, extra={"job": job.public_id})
    if job.open_requests:
        notify.wake_dispatcher()
    else:
        transitions.begin_finalizing(job)


def _forecast(job: Job, revision: ModelRevision) -> None:
    """Predict the job's finish. Raises PromiseRefusedError if a strict job cannot be promised."""
    if not (job.strict or settings.SCHEDULER_V2_ENABLED):
        return
    snapshot = Snapshot.read(revision, timezone.now())
    if job.strict:
        check_promise(job, snapshot)
        job.booked_output = math.ceil(job.open_requests * Lengths(**job.lengths).mean_bound)
    if prediction := predictions.predict_new(job, snapshot):
        predictions.save_predictions([prediction])


def _freeze_rates(job: Job, model_name: str) -> None:
    tiers = rates.tiers_of(model_name)
    chosen = rates.tier_for(job.deadline_at - job.created_at, tiers)
    cheapest = min(tiers, key=lambda tier: tier.price.cost(job.open_worst_case))
    job.input_rate, job.output_rate = chosen.input_rate, chosen.output_rate
    job.late_input_rate, job.late_output_rate = cheapest.input_rate, cheapest.output_rate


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
