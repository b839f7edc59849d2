"""Longest-first (LPT) ordering, so a job does not end on one long request in an idle engine."""

from django.db import connection

from scheduling.models import Job
from scheduling.policy.prefixes import group_bytes

# In a larger job the tail is a small part of the run, and not worth rewriting every row.
MAX_RANKED_REQUESTS = 50_000

_FIRST_AND_LAST_KEYS = """
    SELECT first_value(prefix) OVER (ORDER BY prefix),
        first_value(prefix) OVER (ORDER BY prefix DESC)
    FROM scheduling_request WHERE job_id = %s AND prefix <> '' LIMIT 1
"""
# Requests that share a prefix get one rank. Apart, each would compute the prefix again.
_RANK = """
    UPDATE scheduling_request AS request SET rank = -ranked.longest
    FROM (
        SELECT id, max(output_limit) OVER (
            PARTITION BY substring(prefix FOR %(depth)s),
                CASE WHEN length(prefix) < %(depth)s THEN id END
        ) AS longest
        FROM scheduling_request WHERE job_id = %(job)s
    ) AS ranked
    WHERE request.id = ranked.id
"""


def start_long_requests_first(job: Job, requests: int) -> None:
    if requests > MAX_RANKED_REQUESTS:
        return
    with connection.cursor() as cursor:
        cursor.execute(_FIRST_AND_LAST_KEYS, [job.pk])
        depth = group_bytes(map(bytes, cursor.fetchone() or ()))
        cursor.execute(_RANK, {"job": job.pk, "depth": depth})
