"""A worker's lease budget: its slots, plus spare requests (prefetch) sized by time and bytes."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from scheduling.policy.backlog import OpenJob
from scheduling.policy.throughput import Throughput
from workers.messages import MAX_PREFETCH

SPARE_SECONDS = 1
MAX_SPARE_PER_SLOT = 16  # A host reports its own speed, but the operator limits its slots.
BUDGET_BYTES = 64 * 2**20
LEASE_BYTES = 4 * 2**20
_MAX_BASE_LEASE_SIZE = 64


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerLoad:
    id: int
    slots: int
    leased: int
    running: int = 0  # At its last heartbeat. After its slots were lowered, it may be more.
    leased_bytes: int = 0
    by_job: Mapping[int, int] = field(default_factory=dict, compare=False)  # Leased requests.
    isolation_size: int | None = None  # The lowest among its leased requests.
    hardware: str = ""
    throughput: Throughput | None = None

    @property
    def budget(self) -> int:
        """The lease budget in requests while the throughput is unknown: 1.5 times the slots."""
        return self.slots + (self.slots + 1) // 2

    @property
    def free_bytes(self) -> int:
        return BUDGET_BYTES - self.leased_bytes

    @property
    def is_full(self) -> bool:
        """Whether the worker has no room for a request of any job."""
        most = self.slots + self._max_spare if self.throughput else self.budget
        return self.leased >= most or self.free_bytes <= 0

    def budget_for(self, job: OpenJob) -> int:
        """The lease budget in requests of this job: the slots, and a second of spare work. The
        engine then never waits, yet the order of work is decided late."""
        if job.flex:
            return self.slots
        if self.throughput is None:
            return self.budget
        rate = self.throughput.requests_per_second(job.mean_input, job.lengths.mean)
        spare = max(rate * SPARE_SECONDS, self.slots / 4)
        if job.waiting:  # It need not wait for a backlog to leave room.
            spare += math.ceil(self.slots / 4)
        return self.slots + math.ceil(min(spare, self._max_spare))

    def smallest_refill(self, job: OpenJob) -> int:
        """The free room, in requests, needed for another lease. This keeps messages few."""
        if job.waiting or not self.throughput:
            return 1
        return max(1, (self.budget_for(job) - self.slots) // 4)

    def lease_size(self, job: OpenJob) -> int:
        return max(2 * self.smallest_refill(job) - 1, min(self.slots // 4, _MAX_BASE_LEASE_SIZE))

    @property
    def _max_spare(self) -> int:
        return min(MAX_SPARE_PER_SLOT * self.slots, MAX_PREFETCH)


def much_slower(workers: Collection[WorkerLoad]) -> set[int]:
    """The ids of the workers that are much slower than the fastest."""
    known = {worker.id: worker.throughput for worker in workers if worker.throughput}
    if not known:
        return set()
    fastest = max(known.values(), key=lambda each: each.tokens_per_second)
    return {key for key, each in known.items() if each.is_much_slower_than(fastest)}


def fit_bytes(
    grants: Sequence[tuple[int, Sequence[int]]], free_bytes: Mapping[int, int], total_bytes: int
) -> list[int]:
    """How many requests of each grant fit. A grant is a worker's id and its requests' sizes.

    The bytes are shared max-min fairly, so large requests do not keep small ones out. The last
    request may overshoot a limit, or one that is larger than the limit could never run.
    """
    ends = sorted(
        (end, index, size)
        for index, (_, sizes) in enumerate(grants)
        for end, size in zip(accumulate(sizes), sizes, strict=True)
    )
    counts, used = [0] * len(grants), Counter[int]()
    for _, index, size in ends:
        worker = grants[index][0]
        if total_bytes > 0 and used[worker] < free_bytes[worker]:
            counts[index] += 1
            used[worker] += size
            total_bytes -= size
    return counts


def split_by_bytes(sizes: Sequence[int]) -> list[slice]:
    """Splits a grant's requests into leases of at most LEASE_BYTES, or of one request."""
    slices, start, total = [], 0, 0
    for index, size in enumerate(sizes):
        if total and total + size > LEASE_BYTES:
            slices.append(slice(start, index))
            start, total = index, 0
        total += size
    return [*slices, slice(start, len(sizes))] if sizes else []
