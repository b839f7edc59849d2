"""Cancelling, failing and deleting single requests. A request that is stopped costs nothing."""

from collections import defaultdict
from collections.abc import Collection

from django.db import transaction
from django.db.models import QuerySet

from billing.pricing import Tokens
from scheduling import bulk, notify
from scheduling.bulk import OutcomeRow
from scheduling.dispatcher.recording import record_outcomes
from scheduling.jobs.rolling import CANCELLED
from scheduling.locks import lock_running_jobs
from scheduling.models import Outcome, Request, SingleRequest
from scheduling.singles import retries
from scheduling.singles.calls import Call

EXPIRED, NO_CAPACITY = "request_expired", "no_capacity"
_MESSAGES = {  # By error code.
    CANCELLED: "The request was cancelled before it was answered.",
    EXPIRED: "The request expired before it was answered.",
    NO_CAPACITY: "No worker had room for this request: try later, or send it in a batch.",
}


def cancel(single: SingleRequest) -> None:
    """Cancel the request, unless it has ended."""
    stop(single.job_id, SingleRequest.objects.filter(pk=single.pk), CANCELLED)


def expire(single: SingleRequest) -> None:
    stop(single.job_id, SingleRequest.objects.filter(pk=single.pk), EXPIRED)


def hang_up(call: Call, single: SingleRequest) -> None:
    """Cancel the request of a call whose client has left, unless a retry has taken it over."""
    own = SingleRequest.objects.filter(pk=single.pk, calls=single.calls)
    with transaction.atomic():
        if stop(single.job_id, own, CANCELLED):
            retries.note_unanswered(call)


@transaction.atomic
def stop(job_id: int, singles: QuerySet[SingleRequest], code: str) -> int:
    """End those of one job's single requests that are open, and return how many.

    Deleting a request fences its result. Its worker's next heartbeat leads to a revocation.
    """
    if not (jobs := lock_running_jobs([job_id])):
        return 0
    still_open = singles.filter(status=SingleRequest.Status.OPEN).select_for_update()
    requests = Request.objects.filter(pk__in=list(still_open.values_list("request_id", flat=True)))
    body, rows = bulk.not_run_body(code, _MESSAGES[code]), []
    columns = ("line", "custom_id", "input_tokens", "output_limit")
    for line, custom_id, *worst in requests.values_list(*columns):
        jobs[job_id].count_failure(code, Tokens(*worst))
        rows.append(OutcomeRow(job_id, line, custom_id, None, code, body))
    if rows:
        requests.delete()
        record_outcomes(rows, jobs)
        notify.wake_dispatcher()
    return len(rows)


def delete(single: SingleRequest) -> None:
    cancel(single)
    forget([single])


@transaction.atomic
def forget(singles: Collection[SingleRequest]) -> None:
    """Delete ended requests and their answers. Their token counts stay, for reconciliation."""
    SingleRequest.objects.filter(pk__in=[single.pk for single in singles]).delete()
    lines = defaultdict(list)
    for single in singles:
        lines[single.job_id].append(single.line)
    for job_id, numbers in lines.items():
        Outcome.objects.filter(job=job_id, line__in=numbers).update(body="")
