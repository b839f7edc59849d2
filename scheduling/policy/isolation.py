"""Isolates a poison request, one that crashes engines, without failing those that ran beside it.

Every request of a lost worker becomes a *suspect*, and reruns in a smaller batch after each loss.
One worker at a time is set aside for suspects, so that the others keep their full lease budgets.

A promise must survive the loss of a worker, so its requests become suspects only at a second loss.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from scheduling.policy.dispatch import Grant
from scheduling.policy.lease_budget import WorkerLoad

MAX_LOSSES_ALONE = 3
_SHRINK_FACTOR = 4  # Each loss costs an engine start, so the batch shrinks fast.


def isolation_size_after_loss(lost_together: int) -> int:
    return max(1, lost_together // _SHRINK_FACTOR)


@dataclass(frozen=True, slots=True, kw_only=True)
class Suspects:
    job_id: int
    isolation_size: int
    count: int
    promised: bool = False


@dataclass(frozen=True, slots=True)
class Quarantine:
    grant: Grant | None
    worker_ids: frozenset[int]  # Workers that take only suspects for now.


def quarantine(workers: Sequence[WorkerLoad], waiting: Sequence[Suspects]) -> Quarantine:
    """Sets one worker aside for the waiting suspects, and grants it the next batch of them."""
    set_aside = frozenset(worker.id for worker in workers if worker.isolation_size is not None)
    if not waiting:
        return Quarantine(None, set_aside)
    # Promises go first. Then the least suspected (largest batch), to finish before the next crash.
    group = max(waiting, key=lambda group: (group.promised, group.isolation_size, -group.job_id))
    # Prefer a worker that has slots, then one already set aside, then the emptiest. That one gets
    # no other work from now on, so the next pass chooses it again.
    worker = min(workers, key=lambda w: (not w.budget, w.isolation_size is None, w.leased, w.id))
    limit = min(group.isolation_size, worker.isolation_size or worker.budget, worker.budget)
    count = min(group.count, limit - worker.leased)
    grant = Grant(
        worker_id=worker.id, job_id=group.job_id, count=count, isolation_size=group.isolation_size
    )
    return Quarantine(grant if count > 0 else None, set_aside | {worker.id})
