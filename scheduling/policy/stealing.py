"""Decides which leased requests move to an idle worker (work stealing), or back to the queue.

Requests that wait for a slot move once they have waited longer than the lease budget intended.
Running ones move only from a much slower worker (a straggler), since they restart from nothing.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from scheduling.policy.lease_budget import SPARE_SECONDS, WorkerLoad, much_slower
from scheduling.policy.protection import Guard

MAX_EPOCH = 3  # A request that was leased more often stays where it is.
# On equal hardware a worker may be slow because its work is harder, so only young leases restart.
MAX_REDONE_SECONDS = 30
OVERDUE_SECONDS = 3 * SPARE_SECONDS


@dataclass(frozen=True, slots=True, kw_only=True)
class HeldLease:
    id: int
    worker_id: int
    job_id: int
    priority: int
    age: float  # Seconds.
    count: int  # Its unfinished requests.
    epoch: int  # The highest among them.


@dataclass(frozen=True, slots=True)
class Move:
    lease: HeldLease
    count: int  # Requests, taken from the end of the lease.
    worker_id: int


def steal(workers: Sequence[WorkerLoad], leases: Collection[HeldLease]) -> list[Move]:
    """Moves that fill free slots with other workers' requests, from the slowest workers first."""
    slow = much_slower(workers)
    fast_first = sorted(workers, key=lambda worker: worker.id in slow)
    free = {w: w.slots - w.leased for w in fast_first if w.leased < w.slots}
    by_worker = _by_worker(leases if free else ())
    moves = []
    for source in reversed(fast_first):
        for lease, waiting in _waiting(source, by_worker[source.id], source.slots):
            if lease.epoch > MAX_EPOCH or not (waiting or source.id in slow):
                continue
            moved = 0
            for target in list(free):
                wanted = _movable(lease, waiting, source, target) - moved
                if (count := min(wanted, free[target])) > 0:
                    moves.append(Move(lease, count, target.id))
                    moved += count
                    free[target] -= count
                    if not free[target]:
                        del free[target]
    return moves


def overdue(workers: Sequence[WorkerLoad], leases: Collection[HeldLease]) -> list[Move]:
    """Spare requests to requeue, because outputs proved longer than the lease budget assumed.

    Left in place, they would keep promises and other tenants out of the worker until they had run.
    """
    by_worker = _by_worker(leases)
    return [
        Move(lease, waiting, worker.id)
        for worker in workers
        for lease, waiting in _waiting(worker, by_worker[worker.id], worker.budget)
        if waiting and lease.age > OVERDUE_SECONDS
    ]


def excluded(
    workers: Sequence[WorkerLoad], leases: Collection[HeldLease], guards: Mapping[int, Guard]
) -> tuple[list[Move], list[Move]]:
    """The requests that guards send back to the queue: those that wait, and those that run."""
    by_worker = _by_worker(leases)
    taken_back, aborted = [], []
    for worker in workers:
        if guard := guards.get(worker.id):
            for lease, waiting in _waiting(worker, by_worker[worker.id], worker.slots):
                if waiting and guard.excludes(lease.job_id):
                    taken_back.append(Move(lease, waiting, worker.id))
                if lease.count > waiting and lease.job_id in guard.aborted:
                    aborted.append(Move(lease, lease.count - waiting, worker.id))
    return taken_back, aborted


def _by_worker(leases: Collection[HeldLease]) -> dict[int, list[HeldLease]]:
    by_worker = defaultdict(list)
    for lease in leases:
        by_worker[lease.worker_id].append(lease)
    return by_worker


def _waiting(
    worker: WorkerLoad, leases: Collection[HeldLease], ahead: int
) -> list[tuple[HeldLease, int]]:
    """Each lease, newest first, with how many of its requests come after the first `ahead`.

    A worker starts requests by priority, but an old low-priority one may already be running. So a
    request counts only if it comes that late both by priority and by age.
    """

    def last_ones(in_order: list[HeldLease]) -> dict[HeldLease, int]:
        counts, left = {}, max(0, worker.leased - max(ahead, worker.running))
        for lease in reversed(in_order):
            counts[lease] = min(left, lease.count)
            left -= counts[lease]
        return counts

    by_age = last_ones(sorted(leases, key=lambda lease: lease.id))
    by_priority = last_ones(sorted(leases, key=lambda lease: (lease.priority, lease.id)))
    return [(lease, min(count, by_priority[lease])) for lease, count in by_age.items()]


def _movable(lease: HeldLease, waiting: int, source: WorkerLoad, target: WorkerLoad) -> int:
    """How many of the lease's requests may move from `source` to `target`."""
    ours, theirs = source.throughput, target.throughput
    if ours and theirs and theirs.is_much_slower_than(ours):
        return 0
    is_straggler = ours and theirs and ours.is_much_slower_than(theirs)
    if is_straggler and (source.hardware != target.hardware or lease.age <= MAX_REDONE_SECONDS):
        return lease.count
    return waiting if is_straggler or lease.age > SPARE_SECONDS else 0
