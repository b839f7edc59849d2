"""What a rolling job does when some of its single requests end. The caller holds its lock.

A rolling job gathers one API key's single requests that have the same model, endpoint and rates,
and nearly the same deadline. They share its hold and its totals, so each costs little more than a
line. Unlike a batch it gains requests while it runs, and it writes no files.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta

import msgspec
from django.conf import settings
from django.db import connection
from django.db.models import F, QuerySet
from django.utils import timezone

from billing import ledger
from billing.pricing import Tokens, cost_of
from billing.rows import update_rows
from scheduling.bulk import OutcomeRow
from scheduling.models import Event, Job, SingleRequest

Status = SingleRequest.Status

ENDED_CHANNEL = "inferenceflow_singles_ended"  # Each payload is ids, with commas.
CANCELLED = "request_cancelled"  # An error code.
_IDS_PER_NOTIFICATION = 300  # A payload has under 8,000 bytes.
_FIELDS = ("active_at", "credit_needed_micro_usd", "late_input_tokens", "late_output_tokens")


class _Response(msgspec.Struct):
    status: str = "completed"


def end_singles(rows: Sequence[OutcomeRow], jobs: Mapping[int, Job]) -> None:
    """End the single requests of these outcomes, which have been counted and charged."""
    if not rows:
        return
    now, outcomes = timezone.now(), {json.loads(row.custom_id): row for row in rows}
    singles = SingleRequest.objects.filter(public_id__in=outcomes)
    ends, waited_for, events = defaultdict(list), [], []
    for pk, public_id, deadline_at in singles.values_list("pk", "public_id", "deadline_at"):
        row = outcomes[public_id]
        job = jobs[row.job_id]
        status = _status_of(row, job)
        is_repriced = status == Status.ANSWERED and now > deadline_at and not job.waited_for_credit
        if is_repriced:
            job.count_late(Tokens(row.input_tokens, row.output_tokens))
        ends[status, is_repriced].append(pk)
        if job.is_waited_for:
            waited_for.append(pk)
        else:
            events.append(Event(job=job, kind=_event_kind(row, status), response_id=public_id))
    for (status, is_repriced), ids in ends.items():
        _set_status(ids, status, is_repriced, now)
    Event.objects.bulk_create(events)
    _notify(waited_for)
    touched = [jobs[job_id] for job_id in {row.job_id for row in rows}]
    for job in touched:
        job.active_at = now
        job.credit_needed_micro_usd = 0  # The request that needed it may have been cancelled.
    save_and_refund(touched)


def save_and_refund(jobs: Collection[Job]) -> None:
    """Save the jobs, refund what their late tokens overpaid, and release idle jobs' holds."""
    update_rows(jobs, [*Job.TOTALS, *_FIELDS])
    due = {j.hold_id or 0: j for j in jobs if j.late_usage != Tokens() or not j.open_requests}
    if not due:
        return
    with ledger.batch() as postings:
        for hold in ledger.lock_holds(due).values():
            job = due[hold.pk]
            refund = max(0, hold.cost_micro_usd - repriced_cost(job))
            memo = "Never sent" if job.is_waited_for else "Late, so repriced at the cheapest tier"
            postings.post_for_hold(hold, ledger.Kind.REFUND, refund, memo)
            if not job.open_requests:
                postings.release(hold)


def repriced_cost(job: Job) -> int:
    """The job's cost in micro-USD, with its late tokens at its late rates."""
    return cost_of([(job.price, job.usage - job.late_usage), (job.late_price, job.late_usage)])


def refund_unsent(job: Job, singles: QuerySet[SingleRequest]) -> None:
    """Refund and delete the answers that no call has taken, as after a web server's death."""
    unsent = singles.filter(status=Status.UNSENT).select_for_update()
    lines = dict(unsent.values_list("pk", "line"))
    outcomes = job.outcomes.filter(line__in=lines.values())
    for tokens in outcomes.values_list("input_tokens", "output_tokens"):
        job.count_late(Tokens(*tokens))
    outcomes.update(body="")
    SingleRequest.objects.filter(pk__in=lines).delete()
    save_and_refund([job])


def end_the_rest(job: Job) -> None:
    """End the single requests of a job that was stopped, once each has its outcome."""
    lines = job.singles.filter(status=Status.OPEN).values("line")
    outcomes = job.outcomes.filter(line__in=lines).values_list(*OutcomeRow._fields)
    end_singles([OutcomeRow(*row) for row in outcomes], {job.pk: job})
    refund_unsent(job, job.singles.all())


def _status_of(row: OutcomeRow, job: Job) -> SingleRequest.Status:
    if not row.error_code:
        return Status.UNSENT if job.is_waited_for else Status.ANSWERED
    is_cancelled = row.error_code in (CANCELLED, Job.Stop.CANCELLED)
    return Status.CANCELLED if is_cancelled else Status.FAILED


def _event_kind(row: OutcomeRow, status: SingleRequest.Status) -> str:
    if status != Status.ANSWERED:
        return f"response.{status}"
    try:
        is_cut = msgspec.json.decode(row.body, type=_Response).status == "incomplete"
    except (msgspec.MsgspecError, RecursionError):
        is_cut = False  # An untrusted host may send anything.
    return "response.incomplete" if is_cut else "response.completed"


def _set_status(ids: list[int], status: str, is_repriced: bool, now: datetime) -> None:
    unsent_for = timedelta(seconds=settings.UNSENT_ANSWER_SECONDS)
    expires_at = now + (unsent_for if status == Status.UNSENT else F("keep_for"))
    singles = SingleRequest.objects.filter(pk__in=ids)
    singles.update(status=status, is_repriced=is_repriced, expires_at=expires_at)


def _notify(ids: Sequence[int]) -> None:
    """Tell the web processes, once the transaction commits."""
    with connection.cursor() as cursor:
        for start in range(0, len(ids), _IDS_PER_NOTIFICATION):
            payload = ",".join(map(str, ids[start : start + _IDS_PER_NOTIFICATION]))
            cursor.execute("SELECT pg_notify(%s, %s)", [ENDED_CHANNEL, payload])
