"""Find a job's repeats: lines with the same body as an earlier one, and a deterministic answer.

PostgreSQL finds them, in bounded memory. `scheduling.dispatcher.repeats` copies their answers.
"""

import hashlib

import msgspec
from django.db import connection

from scheduling.models import Job, Request

_MARK = """
    WITH repeats AS (
        UPDATE scheduling_request AS request
        SET repeat_of = equal.first_line, rank = %(rank)s, body = '', token_ids = NULL
        FROM (
            SELECT id, line, min(line) OVER (PARTITION BY digest) AS first_line
            FROM scheduling_request WHERE job_id = %(job)s AND digest IS NOT NULL
        ) AS equal
        WHERE request.id = equal.id AND equal.line > equal.first_line
        RETURNING request.repeat_of, request.input_tokens, request.output_limit
    ), repeated AS (
        INSERT INTO scheduling_repeatedline (job_id, line)
        SELECT DISTINCT %(job)s, repeat_of FROM repeats
    )
    SELECT count(*), coalesce(sum(input_tokens), 0), coalesce(sum(output_limit), 0) FROM repeats
"""


class _Sampling(msgspec.Struct):
    temperature: float | None = None
    seed: int | None = None


_sampling_decoder = msgspec.json.Decoder(_Sampling)


def digest_of(body: str, *, is_sampled: bool) -> bytes | None:
    """A digest of the body, or None if its answer is sampled without a seed."""
    if is_sampled:
        sampling = _sampling_decoder.decode(body)
        # To vLLM a seed of -1 means no seed.
        if sampling.temperature != 0 and sampling.seed in (None, -1):
            return None
    return hashlib.blake2b(body.encode(), digest_size=16).digest()


def mark_repeats(job: Job) -> dict[str, int]:
    """Take the job's repeats out of its queue, and return their totals as `Job` fields."""
    with connection.cursor() as cursor:
        cursor.execute(_MARK, {"job": job.pk, "rank": Request.REPEAT_RANK})
        count, inputs, limits = cursor.fetchone()
    return {"open_repeats": count, "open_repeat_input": inputs, "open_repeat_limit": limits}
