"""Settlement: one transaction fences a group of results, stores them and charges for them."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from django.conf import settings
from django.db import connection, transaction
from django.utils import timezone

from billing.pricing import Tokens
from scheduling import bulk
from scheduling.bulk import OutcomeRow
from scheduling.dispatcher import function_calls
from scheduling.dispatcher.recording import record_outcomes
from scheduling.locks import lock_running_jobs
from scheduling.models import Job, Lease, RequestTrace, ServedModel, Worker
from scheduling.policy.backlog import weighted_tokens
from workers.messages import Result

logger = logging.getLogger(__name__)

# Fencing: a request is deleted only if the reporting worker's current generation holds its lease
# and the epoch matches. Once deleted, it cannot be accepted again.
_ACCEPT = f"""
    DELETE FROM scheduling_request AS request
    USING unnest(%s::bigint[], %s::integer[], %s::bigint[], %s::integer[])
            WITH ORDINALITY AS report (request_id, epoch, worker_id, generation, position)
    WHERE request.id = report.request_id
        AND request.epoch = report.epoch
        AND request.job_id + 0 = ANY(%s)
        AND (report.worker_id, report.generation) = (
            SELECT worker_id, generation FROM scheduling_lease WHERE id = request.lease_id
        )
    RETURNING report.position - 1, request.job_id, request.line, request.custom_id,
        request.input_tokens, request.output_limit, request.lease_id, {function_calls.REQUESTED}
"""
_ADD_SERVED = """
    UPDATE scheduling_share AS share
    SET served = greatest(share.served, %s) + added.tokens::float / tenant.weight
    FROM unnest(%s::bigint[], %s::bigint[]) AS added (tenant_id, tokens)
    JOIN billing_tenant AS tenant ON tenant.id = added.tenant_id
    WHERE share.served_model_id = %s AND share.tenant_id = added.tenant_id
"""


class _Report(NamedTuple):
    worker: Worker
    result: Result
    body: str


class _Accepted(NamedTuple):
    position: int
    job_id: int
    line: int
    custom_id: str
    input_tokens: int
    output_limit: int
    lease_id: int
    wants_function_call: bool


def settle(
    model: ServedModel, results: Mapping[Worker, Sequence[Result]], now: datetime | None = None
) -> int:
    """Settle the results, and return how many were accepted. The caller holds the model's lock."""
    reports = [report for worker, sent in results.items() for report in _reports(worker, sent)]
    if not reports:
        return 0
    with transaction.atomic():
        leases = Lease.objects.filter(worker__in=results)
        jobs = lock_running_jobs(set(leases.values_list("job", flat=True)))
        usage_before = {job.pk: job.usage for job in jobs.values()}
        accepted = _accept(reports, jobs)
        rows = [_count(jobs[each.job_id], each, reports[each.position]) for each in accepted]
        record_outcomes(rows, jobs)
        if model.trace_requests or settings.TRACE_REQUESTS:
            _trace(accepted, rows, reports, now or timezone.now())
        touched = [jobs[job_id] for job_id in {row.job_id for row in rows}]
        # Promises have their own share. Counted here, they would starve their tenant's other jobs.
        shared = [job for job in touched if not job.strict]
        _add_served(model, [(job, job.usage - usage_before[job.pk]) for job in shared])
    return len(rows)


def _reports(worker: Worker, results: Iterable[Result]) -> Iterable[_Report]:
    for result in results:
        if result.boot_id != worker.boot_id:
            continue
        try:
            # The body is copied into a result file unparsed, so it must be a single line.
            body = bytes(result.body).decode().replace("\n", " ").replace("\r", " ")
        except UnicodeError:
            body = ""
        if body.startswith("{"):
            yield _Report(worker, result, body)
        else:
            logger.warning("dropped a result of %s whose body is not a JSON object", worker)


def _accept(reports: Sequence[_Report], jobs: Mapping[int, Job]) -> list[_Accepted]:
    columns = (
        [report.result.request_id for report in reports],
        [report.result.epoch for report in reports],
        [report.worker.pk for report in reports],
        [report.worker.generation for report in reports],
    )
    with connection.cursor() as cursor:
        cursor.execute(_ACCEPT, [*map(bulk.array_of, columns), list(jobs)])
        return sorted(_Accepted(*row) for row in cursor.fetchall())


def _count(job: Job, request: _Accepted, report: _Report) -> OutcomeRow:
    """Add one result to the job's totals, and return its outcome."""
    result, worst = report.result, Tokens(request.input_tokens, request.output_limit)
    start = (job.pk, request.line, request.custom_id, result.status_code)
    if result.status_code != 200:
        code = _error_code(report)
        job.count_failure(code, worst)
        return OutcomeRow(*start, code, report.body)
    usage = result.usage
    billed = job.price.bound(Tokens(usage.input_tokens, usage.output_tokens), worst)
    job.count_answer(billed, worst, cached=usage.cached_tokens, reasoning=usage.reasoning_tokens)
    body = function_calls.reshape(report.body) if request.wants_function_call else report.body
    return OutcomeRow(*start, "", body, billed.input, billed.output)


def _error_code(report: _Report) -> str:
    """Map an error to one of three codes, so that a host cannot grow `errors_by_code` for ever."""
    if report.result.status_code >= 500:
        return "server_error"
    too_long = "context_length_exceeded"
    return too_long if f'"{too_long}"' in report.body else "invalid_parameter"


def _trace(
    accepted: Sequence[_Accepted],
    rows: Sequence[OutcomeRow],
    reports: Sequence[_Report],
    now: datetime,
) -> None:
    leases = Lease.objects.in_bulk({each.lease_id for each in accepted})
    traces = []
    for each, row in zip(accepted, rows, strict=True):
        lease, result = leases[each.lease_id], reports[each.position].result
        trace = RequestTrace(
            job_id=row.job_id,
            line=row.line,
            worker_id=lease.worker_id,
            generation=lease.generation,
            status_code=result.status_code,
            input_tokens=row.input_tokens,
            output_tokens=row.output_tokens,
            leased_at=lease.created_at,
            settled_at=now,
        )
        if timing := result.timing:
            trace.taken, trace.started = timing.taken, timing.started
            trace.finished = timing.finished
        traces.append(trace)
    RequestTrace.objects.bulk_create(traces)


def _add_served(model: ServedModel, usages: Iterable[tuple[Job, Tokens]]) -> None:
    """Add weighted tokens to each tenant's virtual token counter (VTC), for fair sharing."""
    served: Counter[int] = Counter()
    for job, usage in usages:
        served[job.tenant_id] += weighted_tokens(usage)
    with connection.cursor() as cursor:
        cursor.execute(_ADD_SERVED, [model.virtual_time, [*served], [*served.values()], model.pk])
