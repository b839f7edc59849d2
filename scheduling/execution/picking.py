"""Which of a job's queued requests fill its grants."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from scheduling.models import Job, Request
from scheduling.policy.dispatch import Grant
from scheduling.policy.prefixes import place

# For each worker. A larger group is worth computing its prefix on a second one.
_LOOKAHEAD = 64


class Queued(NamedTuple):
    id: int
    input_tokens: int
    output_limit: int
    prefix: bytes


def pick(job: Job, grants: Sequence[Grant], workers: int) -> list[list[Queued]]:
    """The requests for each grant. `workers` is how many serve the job."""
    rooms = Counter[int]()
    for grant in grants:
        rooms[grant.worker_id] += grant.count
    head = _head_of_queue(job, rooms.total(), grants[0].crowd_limit)
    if workers == 1 or not any(request.prefix for request in head):
        in_order = iter(head)
        return [list(islice(in_order, grant.count)) for grant in grants]
    head = _head_of_queue(job, rooms.total() + workers * _LOOKAHEAD, grants[0].crowd_limit)
    begun = job.leases.order_by("-pk").values_list("worker", "last_prefix")
    placed = place([r.prefix for r in head], rooms, [(w, bytes(key)) for w, key in begun])
    turns = {worker: iter(positions) for worker, positions in placed.items()}
    return [[head[n] for n in islice(turns[grant.worker_id], grant.count)] for grant in grants]


def _head_of_queue(job: Job, count: int, crowd_limit: int | None) -> list[Queued]:
    queued = Request.objects.filter(job=job, lease=None, crowd_limit=crowd_limit)
    # The constant columns are named too, or PostgreSQL would sort instead of reading the index.
    head = queued.order_by("lease_id", "crowd_limit", "rank", "prefix", "line")[:count]
    return list(map(Queued._make, head.values_list(*Queued._fields)))
