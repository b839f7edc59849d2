"""Work stealing: which leased requests move to workers that have free slots and nothing to run.

Requests that wait for a slot move once they have waited longer than a window is sized for. Running
ones move only from a much slower worker, since they start again from nothing.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from scheduling.policy.windows import SPARE_SECONDS, WorkerLoad, much_slower

MAX_EPOCH = 3  # A request that was leased more often stays where it is.
# On equal hardware, harder work may be what makes a worker slow. So little of it is put at stake.
MOST_REDONE_SECONDS = 30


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
    count: int  # From the lease's end.
    worker_id: int


def steal(workers: Sequence[WorkerLoad], leases: Collection[HeldLease]) -> list[Move]:
    slow = much_slower(workers)
    free = {w: w.slots - w.leased for w in workers if w.leased < w.slots and w.id not in slow}
    by_worker = defaultdict(list)
    for lease in leases if free else ():
        by_worker[lease.worker_id].append(lease)
    moves = []
    for source in sorted(workers, key=lambda worker: worker.id not in slow):
        for lease, waiting in _last_to_start_first(source, by_worker[source.id]):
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


def _last_to_start_first(
    worker: WorkerLoad, leases: Collection[HeldLease]
) -> Iterator[tuple[HeldLease, int]]:
    """Each lease, with how many of its requests wait for a slot."""
    waiting = max(0, worker.leased - worker.slots)
    for lease in sorted(leases, key=lambda lease: (lease.priority, lease.id), reverse=True):
        yield lease, min(waiting, lease.count)
        waiting = max(0, waiting - lease.count)


def _movable(lease: HeldLease, waiting: int, source: WorkerLoad, target: WorkerLoad) -> int:
    ours, theirs = source.throughput, target.throughput
    is_straggler = ours and theirs and ours.is_much_slower_than(theirs)
    if is_straggler and (source.hardware != target.hardware or lease.age <= MOST_REDONE_SECONDS):
        return lease.count
    return waiting if is_straggler or lease.age > SPARE_SECONDS else 0
