"""Let a validated job run, or turn it down. Nothing is held for a job that is turned down."""

import logging
from collections.abc import Sequence

from django.db import transaction
from django.utils import timezone

from billing import ledger, rates
from billing.errors import DomainError
from scheduling import bulk, nudges
from scheduling.execution import transitions
from scheduling.intake.faults import Fault
from scheduling.locks import Lock, lock, lock_job
from scheduling.models import Job, ServedModel, Share
from scheduling.policy import funding

logger = logging.getLogger(__name__)


def admit_job(job_id: int) -> None:
    try:
        _admit(job_id)
    except DomainError as refusal:
        fail_job(job_id, [Fault(refusal.code, str(refusal), param=refusal.param)])


@transaction.atomic
def fail_job(job_id: int, faults: Sequence[Fault]) -> None:
    job = lock_job(job_id)
    bulk.discard_lines(job)
    job.errors = [fault.as_json() for fault in faults]
    job.total_requests = job.failed_requests = job.open_input_tokens = job.open_output_limit = 0
    job.errors_by_code = {}
    was_cancelled = job.status == Job.Status.CANCELLING
    transitions.end(job, Job.Status.CANCELLED if was_cancelled else Job.Status.FAILED)


@transaction.atomic
def _admit(job_id: int) -> None:
    model = ServedModel.objects.get(revisions__jobs=job_id)
    lock(Lock.MODEL, model.pk)
    job = lock_job(job_id)
    if job.status != Job.Status.VALIDATING:
        return
    if job.strict:
        message = "This service makes no promises yet: submit the batch as best_effort."
        raise DomainError(message, code="estimator_uncalibrated", param="admission")
    _freeze_rates(job, model)
    job.hold = ledger.open_hold(job.tenant_id, _opening_hold(job), reference=job.public_id)
    job.status, job.in_progress_at = Job.Status.IN_PROGRESS, timezone.now()
    job.save()
    Share.objects.get_or_create(served_model=model, tenant_id=job.tenant_id)
    logger.info("%s admitted with %d requests", job, job.open_requests)
    if job.open_requests:
        nudges.wake_dispatcher()
    else:
        transitions.wind_up(job)


def _freeze_rates(job: Job, model: ServedModel) -> None:
    tiers = rates.tiers_of(model.name)
    own = rates.tier_for(job.deadline_at - job.created_at, tiers)
    cheapest = min(tiers, key=lambda tier: tier.input_rate + tier.output_rate)
    job.input_rate, job.output_rate = own.input_rate, own.output_rate
    job.late_input_rate, job.late_output_rate = cheapest.input_rate, cheapest.output_rate


def _opening_hold(job: Job) -> int:
    worst = job.open_worst_case
    likely = funding.likely_usage(worst, job.open_requests)
    return funding.opening_hold(job.price, likely=likely, worst=worst, cap=job.max_cost_micro_usd)
