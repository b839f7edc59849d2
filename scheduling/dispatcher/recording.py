"""Storing outcomes, and updating the usage, charges and job statuses that depend on them."""

from collections.abc import Mapping, Sequence

from django.db import connection

from billing.rows import update_rows
from scheduling import bulk
from scheduling.bulk import OutcomeRow
from scheduling.dispatcher import paying
from scheduling.jobs import rolling, transitions
from scheduling.jobs.usage import record_usage
from scheduling.models import Job

# Not a join: with stale statistics, that would scan the whole table once for each line.
_RELEASE_REPEATS = """
    UPDATE scheduling_repeatedline SET has_outcome = true
    WHERE id = ANY(ARRAY(
        SELECT (
            SELECT id FROM scheduling_repeatedline
            WHERE job_id = ended.job_id AND NOT has_outcome AND line = ended.line
        )
        FROM unnest(%s::bigint[], %s::integer[]) AS ended (job_id, line)
    ))
"""


def record_outcomes(rows: Sequence[OutcomeRow], jobs: Mapping[int, Job]) -> None:
    """Store and charge the outcomes, and begin finalizing each batch that has no request left.

    The caller holds the jobs' locks, and has added the outcomes to their totals.
    """
    touched = [jobs[job_id] for job_id in sorted({row.job_id for row in rows})]
    bulk.add_outcomes(rows)
    record_usage(rows)
    _release_repeats([row for row in rows if jobs[row.job_id].open_repeats])
    paying.capture(touched)
    rolling.end_singles([row for row in rows if jobs[row.job_id].is_rolling], jobs)
    batches = [job for job in touched if not job.is_rolling]
    update_rows(batches, Job.TOTALS)
    transitions.begin_finalizing_all([job for job in batches if not job.open_requests])


def _release_repeats(rows: Sequence[OutcomeRow]) -> None:
    if rows:
        columns = ([row.job_id for row in rows], [row.line for row in rows])
        with connection.cursor() as cursor:
            cursor.execute(_RELEASE_REPEATS, list(map(bulk.array_of, columns)))
