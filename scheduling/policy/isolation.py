"""Finding a request that kills engines, without failing its neighbours.

Whatever a lost worker had becomes a suspect, and reruns in a smaller crowd after each loss. One
worker at a time is set aside for suspects, so that the others keep their full windows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from scheduling.policy.dispatch import Grant, WorkerLoad

MAX_LOSSES_ALONE = 3
_SHRINK = 4  # Each loss costs an engine start, so the crowd shrinks fast.


def crowd_limit_after_loss(crowd: int) -> int:
    return max(1, crowd // _SHRINK)


@dataclass(frozen=True, slots=True, kw_only=True)
class Suspects:
    job_id: int
    revision_id: int
    crowd_limit: int
    count: int


@dataclass(frozen=True, slots=True)
class Quarantine:
    grants: list[Grant]
    worker_ids: frozenset[int]  # These take nothing else for now.


def quarantine(workers: Sequence[WorkerLoad], waiting: Sequence[Suspects]) -> Quarantine:
    set_aside = {worker.id for worker in workers if worker.crowd_limit is not None}
    grants = []
    for revision_id in {worker.revision_id for worker in workers}:
        groups = [group for group in waiting if group.revision_id == revision_id]
        if not groups:
            continue
        # The least suspected go first, and so finish before the next crash.
        group = max(groups, key=lambda group: (group.crowd_limit, -group.job_id))
        # The emptiest stays the emptiest once it gets no other work, so the choice is stable.
        fit = [worker for worker in workers if worker.revision_id == revision_id]
        worker = min(fit, key=lambda w: (w.crowd_limit is None, w.leased, w.id))
        set_aside.add(worker.id)
        limit = min(group.crowd_limit, worker.crowd_limit or worker.window, worker.window)
        if (count := min(group.count, limit - worker.leased)) > 0:
            grants.append(
                Grant(
                    worker_id=worker.id,
                    job_id=group.job_id,
                    count=count,
                    crowd_limit=group.crowd_limit,
                )
            )
    return Quarantine(grants, frozenset(set_aside))
