"""Daily usage records, and reports on them. Charges are summed from the ledger itself."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time

from django.db import connection
from django.utils import timezone

from scheduling.bulk import OutcomeRow

GROUPS = {
    "day": "used.day",
    "tenant": "tenant.name",
    "key": "trim(concat(api_key.name, ' ', api_key.hint))",
    "model": "model.name",
    "job": "CASE job.kind WHEN 'batch' THEN job.public_id END",  # Null for single requests.
}

_RECORD = """
    INSERT INTO scheduling_dailyusage AS used (job_id, day, requests, input_tokens, output_tokens)
    VALUES {}
    ON CONFLICT (job_id, day) DO UPDATE SET
        requests = used.requests + excluded.requests,
        input_tokens = used.input_tokens + excluded.input_tokens,
        output_tokens = used.output_tokens + excluded.output_tokens
"""
_SUM = """
    SELECT {columns}
        sum(used.requests)::bigint AS requests,
        sum(used.input_tokens)::bigint AS input_tokens,
        sum(used.output_tokens)::bigint AS output_tokens,
        sum(used.charged)::bigint AS charged_micro_usd,
        sum(used.refunded)::bigint AS refunded_micro_usd
    FROM (
        SELECT job_id, day, requests, input_tokens, output_tokens, 0 AS charged, 0 AS refunded
        FROM scheduling_dailyusage
        WHERE day >= %(since)s AND day < %(until)s
        UNION ALL
        SELECT job.id, day, 0, 0, 0, charged, refunded
        FROM (  -- A job has a posting for each settlement, so they are summed before any join.
            SELECT hold_id, (created_at AT TIME ZONE 'UTC')::date AS day,
                sum(CASE kind WHEN 'capture' THEN amount_micro_usd ELSE 0 END) AS charged,
                sum(CASE kind WHEN 'refund' THEN amount_micro_usd ELSE 0 END) AS refunded
            FROM billing_posting
            WHERE kind IN ('capture', 'refund')
                AND created_at >= %(since_time)s AND created_at < %(until_time)s
                AND (%(tenant)s::bigint IS NULL OR wallet_id = %(tenant)s)
            GROUP BY hold_id, day
        ) AS posted
        JOIN scheduling_job AS job USING (hold_id)
    ) AS used
    JOIN scheduling_job AS job ON job.id = used.job_id
    JOIN billing_tenant AS tenant ON tenant.id = job.tenant_id
    JOIN scheduling_modelrevision AS revision ON revision.id = job.revision_id
    LEFT JOIN scheduling_adapter AS adapter ON adapter.id = job.adapter_id
    JOIN scheduling_servedmodel AS model
        ON model.id = coalesce(adapter.served_model_id, revision.served_model_id)
    LEFT JOIN billing_apikey AS api_key ON api_key.id = job.api_key_id
    WHERE %(tenant)s::bigint IS NULL OR job.tenant_id = %(tenant)s
    GROUP BY {groups}
    ORDER BY {groups}
"""


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """One row of a usage report. Of the first five fields, only those grouped by are set."""

    day: date | None = None
    tenant: str | None = None
    key: str | None = None
    model: str | None = None
    job: str | None = None
    requests: int
    input_tokens: int
    output_tokens: int
    charged_micro_usd: int
    refunded_micro_usd: int

    @property
    def cost_micro_usd(self) -> int:
        """Charges less refunds. Negative if the refunded charges fall in an earlier period."""
        return self.charged_micro_usd - self.refunded_micro_usd


def record_usage(outcomes: Iterable[OutcomeRow]) -> None:
    """Add answers to today's usage, under the jobs' locks, in the transaction that charges them."""
    totals: dict[int, list[int]] = {}
    for outcome in outcomes:
        if not outcome.error_code:
            total = totals.setdefault(outcome.job_id, [0, 0, 0])
            total[0] += 1
            total[1] += outcome.input_tokens
            total[2] += outcome.output_tokens
    if totals:
        day, rows = timezone.now().date(), ", ".join(["(%s, %s, %s, %s, %s)"] * len(totals))
        values: list[int | date] = []
        for job_id, total in totals.items():
            values += [job_id, day, *total]
        with connection.cursor() as cursor:
            cursor.execute(_RECORD.format(rows), values)


def usage_by(
    groups: Sequence[str], *, since: date, until: date, tenant_id: int | None = None
) -> list[Usage]:
    """Sum usage from `since` up to but excluding `until` (UTC), grouped and sorted by `GROUPS`."""
    query = _SUM.format(
        columns="".join(f"{GROUPS[name]} AS {name}, " for name in groups),
        groups=", ".join(GROUPS[name] for name in groups),
    )
    bounds = {
        "since": since,
        "until": until,
        "since_time": datetime.combine(since, time.min, UTC),
        "until_time": datetime.combine(until, time.min, UTC),
        "tenant": tenant_id,
    }
    with connection.cursor() as cursor:
        cursor.execute(query, bounds)
        names = [column.name for column in cursor.description]
        return [Usage(**dict(zip(names, row, strict=True))) for row in cursor.fetchall()]
