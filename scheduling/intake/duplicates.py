"""Duplicate `custom_id`s among a job's loaded lines. PostgreSQL finds them, in bounded memory."""

import json
from collections.abc import Iterator
from itertools import islice

from django.db import connection

from scheduling import bulk
from scheduling.intake.errors import LineError
from scheduling.models import Job

# A malformed line does not use up its id: a corrected copy of it may follow.
_DUPLICATES = """
    SELECT line, custom_id, first_line
    FROM (
        SELECT line, custom_id, min(line) OVER (PARTITION BY custom_id COLLATE "C") AS first_line
        FROM (
            SELECT line, custom_id FROM scheduling_request WHERE job_id = %(job)s
            UNION ALL
            SELECT line, custom_id FROM scheduling_outcome
            WHERE job_id = %(job)s AND status_code IS NOT NULL
        ) AS lines
    ) AS numbered
    WHERE line > first_line
    ORDER BY line
    LIMIT %(limit)s
"""
_CHUNK_ROWS = 20_000


def skip(job: Job) -> None:
    """Keep the first line with each id, and send the others to the error file."""
    errors = find(job)
    while chunk := list(islice(errors, _CHUNK_ROWS)):
        lines = [error.line for error in chunk]
        job.requests.filter(line__in=lines).delete()
        job.outcomes.filter(line__in=lines).delete()
        bulk.add_outcomes([error.as_outcome(job.pk) for error in chunk])


def find(job: Job, limit: int | None = None) -> Iterator[LineError]:
    with connection.chunked_cursor() as cursor:
        cursor.execute(_DUPLICATES, {"job": job.pk, "limit": limit})
        for line, stored_id, first_line in cursor:
            custom_id = json.loads(stored_id)
            message = f"The custom_id {custom_id!r:.80} was already used on line {first_line}."
            yield LineError(
                "duplicate_custom_id", message, line=line, param="custom_id", custom_id=custom_id
            )
