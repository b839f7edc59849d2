"""Answering repeats (duplicate lines): each copies its original's outcome, and is billed as usual.

`intake.repeats` finds them. The caller holds the model's lock.
"""

import uuid
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from django.db import connection, transaction

from billing.pricing import Tokens
from scheduling.backlog.leases import InFlight
from scheduling.bulk import OutcomeRow, array_of
from scheduling.dispatcher import paying, recording
from scheduling.locks import lock_running_jobs
from scheduling.models import Job, ServedModel

# Limits for one pass, so that a million duplicate lines delay nothing else.
MAX_REPEATS = 2000
MAX_BYTES = 16 * 2**20

_JOBS = """
    SELECT job.id FROM scheduling_job AS job
    JOIN scheduling_modelrevision AS revision ON revision.id = job.revision_id
    JOIN billing_wallet AS wallet ON wallet.tenant_id = job.tenant_id
    WHERE job.status = 'in_progress' AND job.open_repeats > 0 AND revision.served_model_id = %s
        AND job.credit_needed_micro_usd <= wallet.available_micro_usd
        AND EXISTS (
            SELECT FROM scheduling_repeatedline WHERE job_id = job.id AND has_outcome OFFSET 0
        )
"""
# Each job gets an equal part of the limits, and at least one repeat while any bytes are left.
_READY = """
    SELECT job_id, id, line, custom_id, input_tokens, output_limit, outcome_id, billed_input,
        billed_output
    FROM (
        SELECT *, sum(size) OVER (ORDER BY position, job_id) - size AS bytes_before
        FROM unnest(%(jobs)s::bigint[]) AS job (job_id)
        CROSS JOIN LATERAL (
            SELECT repeat.*, row_number() OVER () AS position, outcome.*
            FROM scheduling_repeatedline AS repeated
            CROSS JOIN LATERAL (
                SELECT id AS outcome_id, input_tokens AS billed_input,
                    output_tokens AS billed_output, octet_length(body) AS size
                FROM scheduling_outcome WHERE job_id = repeated.job_id AND line = repeated.line
                LIMIT 1
            ) AS outcome
            CROSS JOIN LATERAL (
                SELECT id, line, custom_id, input_tokens, output_limit FROM scheduling_request
                WHERE job_id = repeated.job_id AND repeat_of = repeated.line
                ORDER BY line LIMIT %(count)s
            ) AS repeat
            WHERE repeated.job_id = job.job_id AND repeated.has_outcome
            LIMIT %(count)s
        ) AS ready
    ) AS sized
    WHERE bytes_before < %(bytes)s
    ORDER BY job_id, position
"""
_ORIGINALS = """
    SELECT id, line, status_code, error_code, body FROM scheduling_outcome
    WHERE id = ANY(%s::bigint[])
"""
_DELETE = "DELETE FROM scheduling_request WHERE id = ANY(%s::bigint[])"
_DELETE_COPIED = """
    DELETE FROM scheduling_repeatedline
    WHERE id = ANY(ARRAY(
        SELECT (
            SELECT id FROM scheduling_repeatedline
            WHERE job_id = copied.job_id AND has_outcome AND line = copied.line
        )
        FROM unnest(%s::bigint[], %s::integer[]) AS copied (job_id, line)
        WHERE NOT EXISTS (
            SELECT FROM scheduling_request
            WHERE job_id = copied.job_id AND repeat_of = copied.line OFFSET 0
        )
    ))
"""


class _Repeat(NamedTuple):
    job_id: int
    id: int
    line: int
    custom_id: str
    input_tokens: int
    output_limit: int
    outcome_id: int
    billed_input: int
    billed_output: int

    @property
    def billed(self) -> Tokens:
        return Tokens(self.billed_input, self.billed_output)


class _Original(NamedTuple):
    line: int
    status_code: int | None
    error_code: str
    body: str


def answer_repeats(model: ServedModel, leased: InFlight) -> bool:
    """Answer a bounded number of repeats whose original has ended. Returns whether it did."""
    with connection.cursor() as cursor:
        cursor.execute(_JOBS, [model.pk])
        job_ids = [job_id for (job_id,) in cursor.fetchall()]
    if not job_ids:
        return False
    with transaction.atomic():
        jobs = lock_running_jobs(job_ids)
        ready = _ready(jobs)
        costs = {job_id: [each.billed for each in repeats] for job_id, repeats in ready.items()}
        counts = paying.fund([jobs[job_id] for job_id in ready], costs, leased)
        paid = [each for job_id, repeats in ready.items() for each in repeats[: counts[job_id]]]
        if paid:
            _answer(paid, jobs)
    return bool(paid)


def _ready(job_ids: Collection[int]) -> dict[int, list[_Repeat]]:
    limits = {"count": max(1, MAX_REPEATS // max(1, len(job_ids))), "bytes": MAX_BYTES}
    ready = defaultdict(list)
    with connection.cursor() as cursor:
        cursor.execute(_READY, {"jobs": array_of(job_ids), **limits})
        for repeat in map(_Repeat._make, cursor.fetchall()):
            ready[repeat.job_id].append(repeat)
    return ready


def _answer(repeats: Sequence[_Repeat], jobs: Mapping[int, Job]) -> None:
    with connection.cursor() as cursor:
        cursor.execute(_ORIGINALS, [array_of({each.outcome_id for each in repeats})])
        originals = {row[0]: _Original(*row[1:]) for row in cursor.fetchall()}
        cursor.execute(_DELETE, [array_of(each.id for each in repeats)])
        copied = {(each.job_id, originals[each.outcome_id].line) for each in repeats}
        cursor.execute(_DELETE_COPIED, [array_of(column) for column in zip(*copied, strict=True)])
    rows = [_count(jobs[each.job_id], each, originals[each.outcome_id]) for each in repeats]
    recording.record_outcomes(rows, jobs)


def _count(job: Job, repeat: _Repeat, original: _Original) -> OutcomeRow:
    """Add one repeat to the job's totals, and return its outcome."""
    start = (job.pk, repeat.line, repeat.custom_id, original.status_code, original.error_code)
    worst, billed = Tokens(repeat.input_tokens, repeat.output_limit), repeat.billed
    job.close_repeat(worst)
    if original.error_code:
        job.count_failure(original.error_code, worst)
        return OutcomeRow(*start, original.body)
    body, reasoning = _as_cached(original.body, billed.input)
    job.count_copy(billed, worst, reasoning=reasoning)
    return OutcomeRow(*start, body, billed.input, billed.output)


def _as_cached(body: str, input_tokens: int) -> tuple[str, int]:
    """Return the answer with a new id and all input marked cached, and its reasoning tokens."""
    try:
        parts = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        changes: dict[str, Any] = {"usage": (usage := msgspec.json.decode(parts["usage"]))}
        kinds = ("input", "output") if "input_tokens" in usage else ("prompt", "completion")
        read, written = (f"{kind}_tokens_details" for kind in kinds)
        usage[read] = (usage.get(read) or {}) | {"cached_tokens": input_tokens}
        reasoning = max(0, int((usage.get(written) or {}).get("reasoning_tokens") or 0))
        if "id" in parts:
            fresh = uuid.uuid4().hex
            changes["id"] = msgspec.json.decode(parts["id"], type=str)[: -len(fresh)] + fresh
        return msgspec.json.encode(parts | changes).decode(), reasoning
    except (msgspec.MsgspecError, AttributeError, KeyError, RecursionError, TypeError, ValueError):
        return body, 0  # An untrusted host may send any object.
