"""Returning leased requests to the queue. The caller holds the model's lock."""

import json
import logging
from collections.abc import Collection, Sequence
from typing import NamedTuple

from django.db import transaction
from django.db.models import F, QuerySet, Value
from django.db.models.functions import Least

from billing.pricing import Tokens
from scheduling.backlog.leases import LeasedRow, leased_requests
from scheduling.bulk import OutcomeRow
from scheduling.dispatcher.recording import record_outcomes
from scheduling.locks import lock_running_jobs
from scheduling.models import Job, Lease, Request
from scheduling.policy import isolation
from workers.messages import error_body

logger = logging.getLogger(__name__)


class Loss(NamedTuple):
    """A way to lose a lease that one of its requests may have caused."""

    reason: str  # For the log.
    code: str  # The error code for a request that keeps being lost this way when it runs alone.
    message: str


CRASHED = Loss(
    "its worker died, hung or stopped sending heartbeats",
    "engine_crashed",
    "The engine was lost {} times while running only this request.",
)
UNSENT = Loss(
    "Redis refused it",
    "server_error",
    "This request could not be sent to a worker in {} tries. It may be too large: split it.",
)


@transaction.atomic
def requeue(rows: Sequence[LeasedRow]) -> None:
    """Return requests to the queue without making them suspects."""
    _of_running_jobs(rows, lock_running_jobs({row.job_id for row in rows})).update(lease=None)


@transaction.atomic
def withdraw(lease_ids: Collection[int]) -> None:
    """End leases that the worker never received or gave up cleanly, and requeue their requests."""
    requeue(leased_requests(lease_ids))
    _end(lease_ids, "its worker does not have it")


@transaction.atomic
def requeue_as_lost(lease_ids: Collection[int], loss: Loss = CRASHED) -> None:
    """End leases that were lost together, as when a worker died, and requeue their requests.

    These become suspects, which rerun in smaller groups: see `policy.isolation`. A request that is
    lost alone `MAX_LOSSES_ALONE` times fails.
    """
    rows = leased_requests(lease_ids)
    jobs = lock_running_jobs({row.job_id for row in rows})
    lost = _of_running_jobs(rows, jobs)
    alone = len(rows) == 1
    limit = isolation.isolation_size_after_loss(len(rows))
    promises = [job.pk for job in jobs.values() if job.strict]
    lost.exclude(job__in=promises, was_lost=False).update(
        isolation_size=Least("isolation_size", Value(limit)),  # PostgreSQL's LEAST skips nulls.
        losses_alone=F("losses_alone") + int(alone),
    )
    lost.update(lease=None, was_lost=True)
    _end(lease_ids, loss.reason)
    for request in lost.filter(losses_alone__gte=isolation.MAX_LOSSES_ALONE):
        _fail_poison(jobs[request.job_id], request, loss)


def _end(lease_ids: Collection[int], cause: str) -> None:
    leases = Lease.objects.filter(pk__in=lease_ids)
    for ids in leases.values_list("job__public_id", "pk", "worker__name"):
        extra = dict(zip(("job", "lease", "worker"), ids, strict=True))
        logger.warning("took back a lease, since %s", cause, extra=extra)
    leases.delete()


def _of_running_jobs(rows: Sequence[LeasedRow], jobs: Collection[int]) -> QuerySet[Request]:
    return Request.objects.filter(pk__in=[row.id for row in rows if row.job_id in jobs])


def _fail_poison(job: Job, request: Request, loss: Loss) -> None:
    message = loss.message.format(request.losses_alone)
    body = json.dumps(error_body(message, status_code=500, code=loss.code))
    job.count_failure(loss.code, Tokens(request.input_tokens, request.output_limit))
    logger.error("line %d failed: %s", request.line, message, extra={"job": job.public_id})
    request.delete()
    row = OutcomeRow(job.pk, request.line, request.custom_id, 500, loss.code, body)
    record_outcomes([row], {job.pk: job})
