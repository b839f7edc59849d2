"""Choosing the request rows that fill each grant, keeping shared prefixes on one worker."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from django.db import connection

from scheduling.backlog.leases import SIZE_BYTES
from scheduling.bulk import array_of
from scheduling.models import Lease, Request
from scheduling.policy.dispatch import Grant
from scheduling.policy.prefixes import assign_by_prefix
from scheduling.policy.stealing import Move
from workers.messages import Priority

# Extra requests read for each worker. A larger prefix group is worth splitting over two workers.
_LOOKAHEAD = 64
_MAX_LOOKAHEAD = 1024

_COLUMNS = f"id, epoch, input_tokens, output_limit, prefix, {SIZE_BYTES}"
# The constant columns are named in ORDER BY, or PostgreSQL would sort instead of reading the index.
_HEADS = f"""
    SELECT wanted.job_id, head.*
    FROM unnest(%(jobs)s::bigint[], %(counts)s::integer[]) AS wanted (job_id, count)
    CROSS JOIN LATERAL (
        SELECT {_COLUMNS} FROM scheduling_request
        WHERE job_id = wanted.job_id AND lease_id IS NULL AND crowd_limit {{}}
            AND rank < {Request.REPEAT_RANK}
        ORDER BY lease_id, crowd_limit, rank, prefix, line
        LIMIT wanted.count
    ) AS head
"""
_OF_LEASES = f"""
    SELECT lease.id, held.*
    FROM scheduling_lease AS lease
    CROSS JOIN LATERAL (
        SELECT {_COLUMNS} FROM scheduling_request
        WHERE job_id = lease.job_id AND lease_id = lease.id
        ORDER BY crowd_limit, rank, prefix, line
    ) AS held
    WHERE lease.id = ANY(%(leases)s::bigint[])
"""


class PickedRequest(NamedTuple):
    id: int
    epoch: int
    input_tokens: int
    output_limit: int
    prefix: bytes
    size_bytes: int


class Pick(NamedTuple):
    grant: Grant
    requests: list[PickedRequest]


def pick_queued(grants: Sequence[Grant], workers: int) -> list[Pick]:
    """Pick queued requests for each grant. `workers` is how many serve the grants' revision."""
    by_job = defaultdict(list)
    for grant in grants:
        by_job[grant.job_id].append(grant)
    lookahead = min(workers * _LOOKAHEAD, _MAX_LOOKAHEAD // len(by_job)) if workers > 1 else 0
    counts = {job: sum(grant.count for grant in each) + lookahead for job, each in by_job.items()}
    heads = _heads_of_queues(counts, grants[0].isolation_size)
    grouped = [job for job, head in heads.items() if lookahead and any(r.prefix for r in head)]
    recent = defaultdict(list)
    leases = Lease.objects.filter(job__in=grouped).order_by("-pk")
    for job, worker, key in leases.values_list("job", "worker", "last_prefix"):
        recent[job].append((worker, bytes(key)))
    return [pick for job, each in by_job.items() for pick in _assign(heads[job], each, recent[job])]


def pick_moved(moves: Sequence[Move]) -> list[Pick]:
    """Pick leased requests for each move, from the end of its lease, which starts last."""
    held = _read(_OF_LEASES, {"leases": array_of({move.lease.id for move in moves})})
    picks = []
    for move in moves:
        lease, rows = move.lease, held[move.lease.id]
        grant = Grant(
            worker_id=move.worker_id,
            job_id=lease.job_id,
            count=move.count,
            priority=Priority(lease.priority),
        )
        picks.append(Pick(grant, rows[-move.count :]))
        del rows[-move.count :]
    return picks


def _assign(
    head: Sequence[PickedRequest], grants: Sequence[Grant], recent: Sequence[tuple[int, bytes]]
) -> list[Pick]:
    counts = Counter[int]()
    for grant in grants:
        counts[grant.worker_id] += grant.count
    if not any(request.prefix for request in head):
        in_order = iter(head)
        return [Pick(grant, list(islice(in_order, grant.count))) for grant in grants]
    placed = assign_by_prefix([request.prefix for request in head], counts, recent)
    positions = {worker: iter(each) for worker, each in placed.items()}
    return [Pick(g, [head[n] for n in islice(positions[g.worker_id], g.count)]) for g in grants]


def _heads_of_queues(
    counts: Mapping[int, int], isolation_size: int | None
) -> dict[int, list[PickedRequest]]:
    query = _HEADS.format("IS NULL" if isolation_size is None else f"= {isolation_size:d}")
    return _read(query, {"jobs": array_of(counts), "counts": array_of(counts.values())})


def _read(query: str, arrays: Mapping[str, str]) -> dict[int, list[PickedRequest]]:
    """Run a query, and return its requests grouped by its first column."""
    found = defaultdict(list)
    with connection.cursor() as cursor:
        cursor.execute(query, arrays)
        for row in cursor.fetchall():
            found[row[0]].append(PickedRequest._make(row[1:]))
    return found
