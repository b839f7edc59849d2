"""Turning the policies' decisions into funded leases. The caller holds the model's lock."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from datetime import datetime

from django.db import transaction

from billing.pricing import Tokens
from scheduling.backlog import open_jobs
from scheduling.backlog.leases import InFlight, LeasedRow, in_flight
from scheduling.dispatcher import claiming, paying, requeueing
from scheduling.dispatcher.granting import decide
from scheduling.dispatcher.picking import Batch, pick, pick_moved
from scheduling.fleet.broker import WorkerBroker
from scheduling.locks import lock_running_jobs
from scheduling.models import Job, ServedModel, Worker
from scheduling.policy import stealing
from scheduling.policy.dispatch import Grant
from scheduling.policy.lease_budget import WorkerLoad, fit_bytes
from workers.messages import Attempt, Priority, Revocation

PASS_BYTES = 32 * 2**20  # What one pass leases, it has in memory.


class Leasing:
    """One pass's leases to the ready workers of one revision."""

    def __init__(
        self,
        model: ServedModel,
        workers: Collection[Worker],
        now: datetime,
        broker: WorkerBroker,
        *,
        unread: Collection[str],
    ) -> None:
        """`unread` names the workers whose reports are not all drained: those may hold results."""
        self._unread = {worker.pk for worker in workers if worker.name in unread}
        self.has_leased = self.was_awaited = False
        self._model, self._now, self._broker = model, now, broker
        self._workers = {worker.pk: worker for worker in workers}
        self._revision_id = next(iter(workers)).revision_id
        self._bytes_left = PASS_BYTES

    @property
    def is_cut_short(self) -> bool:
        return self._bytes_left <= 0

    def requeue_overdue(self, flight: InFlight) -> bool:
        """Returns whether there were any."""
        if not (moves := stealing.overdue(*self._movable(flight))):
            return False
        batches = pick_moved(moves)
        requeueing.requeue(
            [
                LeasedRow(each.id, each.epoch, move.lease.job_id, move.lease.id)
                for move, batch in zip(moves, batches, strict=True)
                for each in batch.requests
            ]
        )
        self._revoke(moves, batches)
        return True

    def hand_out(self, flight: InFlight) -> None:
        """Each round leaves out the jobs that could not fill their grants, so that others get the
        room. Slots that no job wants then steal from other workers."""
        workers, short = list(self._workers.values()), set[int]()
        while not self.is_cut_short:
            grants = decide(self._model, workers, flight, self._now, left_out=short)
            if not grants:
                if flight.leases:
                    self._steal(flight)
                return
            unfilled = self._lease(grants, flight)
            if not unfilled and all(grant.isolation_size is None for grant in grants):
                return
            short |= unfilled
            flight = in_flight(self._model)

    def _lease(self, grants: Sequence[Grant], flight: InFlight) -> set[int]:
        """Returns the jobs that could not fill their grants."""
        with transaction.atomic():
            jobs = lock_running_jobs({grant.job_id for grant in grants})
            picked = [b for b in pick(grants, len(self._workers)) if b.grant.job_id in jobs]
            fitting = self._within_bytes(picked, flight)
            paid = _first_of_each_job(fitting, paying.fund(jobs.values(), _costs(fitting), flight))
            orders = claiming.claim(paid, jobs, self._workers, self._now)
        self._send(orders, paid, flight)
        unfilled = Counter[int]()
        for grant in grants:
            unfilled[grant.job_id] += grant.count
        for grant, requests in paid:
            unfilled[grant.job_id] -= len(requests)
        return set(+unfilled)

    def _steal(self, flight: InFlight) -> None:
        moves = stealing.steal(*self._movable(flight))
        suspects = open_jobs.waiting_suspects().filter(job__revision=self._revision_id)
        # While suspects wait, one worker is being emptied for them.
        if not moves or suspects.filter(job__status=Job.Status.IN_PROGRESS).exists():
            return
        with transaction.atomic():
            jobs = lock_running_jobs({move.lease.job_id for move in moves})
            moves = [move for move in moves if move.lease.job_id in jobs]
            batches = self._within_bytes(pick_moved(moves), flight)
            orders = claiming.claim(batches, jobs, self._workers, self._now)
        self._send(orders, batches, flight)
        self._revoke(moves, batches)

    def _movable(self, flight: InFlight) -> tuple[list[WorkerLoad], list[stealing.HeldLease]]:
        """The workers that run no suspects, and the leases that are known to be unfinished."""
        loads = open_jobs.worker_loads(list(self._workers.values()), flight)
        sound = [
            each for each in loads if each.isolation_size is None and each.id not in self._unread
        ]
        return sound, open_jobs.held_leases(flight, self._now)

    def _revoke(self, moves: Sequence[stealing.Move], batches: Sequence[Batch]) -> None:
        revoked = defaultdict[int, list[Attempt]](list)
        for move, batch in zip(moves, batches, strict=True):
            revoked[move.lease.worker_id] += [(each.id, each.epoch) for each in batch.requests]
        for worker_id, attempts in revoked.items():
            worker = self._workers[worker_id]
            self._broker.send(worker.address, Revocation(boot_id=worker.boot_id, attempts=attempts))

    def _within_bytes(self, batches: Sequence[Batch], flight: InFlight) -> list[Batch]:
        sizes = [(g.worker_id, [each.size_bytes for each in requests]) for g, requests in batches]
        loads = open_jobs.worker_loads(list(self._workers.values()), flight)
        free = {load.id: load.free_bytes for load in loads}
        counts = fit_bytes(sizes, free, self._bytes_left)
        return [Batch(b.grant, b.requests[:n]) for b, n in zip(batches, counts, strict=True)]

    def _send(
        self, orders: Sequence[claiming.Order], batches: Sequence[Batch], flight: InFlight
    ) -> None:
        self._bytes_left -= sum(each.size_bytes for batch in batches for each in batch.requests)
        self.has_leased |= bool(orders)
        self.was_awaited |= any(
            lease.priority != Priority.NORMAL or flight.by_worker[worker.pk] < worker.slots
            for worker, lease in orders
        )
        claiming.send(orders, self._broker)


def _costs(batches: Sequence[Batch]) -> dict[int, list[Tokens]]:
    """The requests' worst cases, by job."""
    costs = defaultdict[int, list[Tokens]](list)
    for grant, requests in batches:
        costs[grant.job_id] += [Tokens(each.input_tokens, each.output_limit) for each in requests]
    return costs


def _first_of_each_job(batches: Sequence[Batch], counts: dict[int, int]) -> list[Batch]:
    kept: list[Batch] = []
    for grant, requests in batches:
        kept.append(Batch(grant, requests[: counts[grant.job_id]]))
        counts[grant.job_id] -= len(kept[-1].requests)
    return kept
