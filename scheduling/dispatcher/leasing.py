"""Turning grants into leases: pick, fund, claim and send. The caller holds the model's lock."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import cached_property

from django.db import transaction
from django.db.models import Q

from billing.pricing import Tokens
from scheduling.backlog import open_jobs
from scheduling.backlog.leases import InFlight, LeasedRow, in_flight
from scheduling.dispatcher import claiming, paying, requeueing
from scheduling.dispatcher.granting import Decision, decide
from scheduling.dispatcher.picking import Pick, pick_moved, pick_queued
from scheduling.dispatcher.protection_cost import count_cost
from scheduling.fleet.broker import WorkerBroker
from scheduling.locks import lock_running_jobs
from scheduling.models import Adapter, Job, ServedModel, Worker
from scheduling.policy import stealing
from scheduling.policy.dispatch import Grant
from scheduling.policy.lease_budget import WorkerLoad, fit_bytes
from scheduling.policy.protection import Guard
from workers.messages import Attempt, Priority, Revocation

PASS_BYTES = 32 * 2**20  # The most that one pass leases, since it is all in memory.


class Leaser:
    """Leases requests to one revision's ready workers, for one pass."""

    def __init__(
        self,
        model: ServedModel,
        workers: Collection[Worker],
        now: datetime,
        broker: WorkerBroker,
        *,
        unread: Collection[str],
    ) -> None:
        """`unread` names the workers with reports left in Redis. Nothing is taken from them."""
        self._unread = {worker.pk for worker in workers if worker.name in unread}
        self.has_leased = self.was_urgent = False
        self._model, self._now, self._broker = model, now, broker
        self._workers = {worker.pk: worker for worker in workers}
        self._revision_id = next(iter(workers)).revision_id
        self._bytes_left = PASS_BYTES
        self._protected = set(self._unread)  # Workers from which no more is taken in this pass.

    @property
    def is_out_of_bytes(self) -> bool:
        return self._bytes_left <= 0

    def requeue_overdue(self, leased: InFlight) -> bool:
        """Requeue requests that have waited too long for a slot. Returns whether any had."""
        return self._take_back(stealing.overdue(*self._movable(leased)))

    def lease_requests(self, leased: InFlight) -> None:
        """Fill the workers' lease budgets from the queue, then by work stealing."""
        alike = defaultdict[frozenset[int], list[Worker]](list)
        for worker in self._workers.values():
            barred = (job.pk for job in self._demanding_jobs if not self._can_run(worker.pk, job))
            alike[frozenset(barred)].append(worker)
        # Apart, or a job that waits for some of the workers would keep the others idle.
        for number, excluded in enumerate(sorted(alike, key=len)):
            self._fill(alike[excluded], set(excluded), in_flight(self._model) if number else leased)

    @cached_property
    def _demanding_jobs(self) -> list[Job]:
        """The running jobs that some of the workers may be unable to run."""
        if not self._model.has_adapters and all(w.takes_images for w in self._workers.values()):
            return []
        running = Job.objects.filter(status=Job.Status.IN_PROGRESS, revision=self._revision_id)
        demanding = running.filter(Q(has_images=True) | Q(adapter__isnull=False))
        return list(demanding.select_related("adapter").only("has_images", "adapter"))

    @cached_property
    def _adapters(self) -> dict[int | None, Adapter | None]:
        return {job.adapter_id: job.adapter for job in self._demanding_jobs}

    def _can_run(self, worker_id: int, job: Job | None) -> bool:
        worker = self._workers[worker_id]
        if job is None or (job.has_images and not worker.takes_images):
            return False
        return worker.takes_adapter(self._adapters.get(job.adapter_id) or job.adapter)

    def _fill(self, workers: Sequence[Worker], excluded: set[int], leased: InFlight) -> None:
        """A job that cannot fill its grants is excluded from the next round, so that others can."""
        while not self.is_out_of_bytes:
            decision = decide(self._model, workers, leased, self._now, excluded=excluded)
            if self._protect(decision, leased):
                self.was_urgent = True
            elif decision.grants:
                unfilled = self._lease(decision.grants, leased)
                if not unfilled and all(each.isolation_size is None for each in decision.grants):
                    return
                excluded |= unfilled
            else:
                if leased.leases:
                    self._steal(leased, decision.guards)
                return
            leased = in_flight(self._model)

    def _protect(self, decision: Decision, leased: InFlight) -> bool:
        """Requeue the requests that the guards exclude. Returns whether there were any."""
        if not decision.guards:
            return False
        workers = [each for key, each in self._workers.items() if key not in self._protected]
        loads = open_jobs.worker_loads(workers, leased)
        leases = open_jobs.held_leases(leased, self._now)
        waiting, running = stealing.excluded(loads, leases, decision.guards)
        count_cost(self._model, decision, running, leased, self._now)
        self._protected |= {move.worker_id for move in (*waiting, *running)}
        return self._take_back([*waiting, *running])

    def _take_back(self, moves: Sequence[stealing.Move]) -> bool:
        """Requeue requests, free to their owners and not as suspects. Returns whether any were."""
        if not moves:
            return False
        picks = pick_moved(moves)
        requeueing.requeue(
            [
                LeasedRow(each.id, each.epoch, move.lease.job_id, move.lease.id)
                for move, pick in zip(moves, picks, strict=True)
                for each in pick.requests
            ]
        )
        self._revoke(moves, picks)
        return True

    def _lease(self, grants: Sequence[Grant], leased: InFlight) -> set[int]:
        """Lease the granted requests. Returns the ids of jobs that could not fill their grants."""
        with transaction.atomic():
            jobs = lock_running_jobs({grant.job_id for grant in grants})
            picked = [
                pick
                for pick in pick_queued(grants, len(self._workers))
                if self._can_run(pick.grant.worker_id, jobs.get(pick.grant.job_id))
            ]
            fitting = self._within_bytes(picked, leased)
            paid = _first_of_each_job(fitting, paying.fund(jobs.values(), _costs(fitting), leased))
            outgoing = claiming.claim(paid, jobs, self._workers, self._now)
        self._send(outgoing, paid, leased)
        unfilled = Counter[int]()
        for grant in grants:
            unfilled[grant.job_id] += grant.count
        for grant, requests in paid:
            unfilled[grant.job_id] -= len(requests)
        return set(+unfilled)

    def _steal(self, leased: InFlight, guards: Mapping[int, Guard]) -> None:
        moves = [
            move
            for move in stealing.steal(*self._movable(leased))
            if move.worker_id not in guards
            or not guards[move.worker_id].limits_any({move.lease.job_id})
        ]
        suspects = open_jobs.waiting_suspects().filter(job__revision=self._revision_id)
        # While suspects wait, one worker is being drained to run them.
        if not moves or suspects.filter(job__status=Job.Status.IN_PROGRESS).exists():
            return
        with transaction.atomic():
            jobs = lock_running_jobs({move.lease.job_id for move in moves})
            moves = [m for m in moves if self._can_run(m.worker_id, jobs.get(m.lease.job_id))]
            picks = self._within_bytes(pick_moved(moves), leased)
            outgoing = claiming.claim(picks, jobs, self._workers, self._now)
        self._send(outgoing, picks, leased)
        self._revoke(moves, picks)

    def _movable(self, leased: InFlight) -> tuple[list[WorkerLoad], list[stealing.HeldLease]]:
        """Return the workers that work stealing may use, and the leases in flight.

        Workers that run suspects are left out, as are those whose results may be waiting in Redis.
        """
        loads = open_jobs.worker_loads(list(self._workers.values()), leased)
        movable = [
            each for each in loads if each.isolation_size is None and each.id not in self._unread
        ]
        return movable, open_jobs.held_leases(leased, self._now)

    def _revoke(self, moves: Sequence[stealing.Move], picks: Sequence[Pick]) -> None:
        revoked = defaultdict[int, list[Attempt]](list)
        for move, pick in zip(moves, picks, strict=True):
            revoked[move.lease.worker_id] += [(each.id, each.epoch) for each in pick.requests]
        for worker_id, attempts in revoked.items():
            worker = self._workers[worker_id]
            self._broker.send(worker.address, Revocation(boot_id=worker.boot_id, attempts=attempts))

    def _within_bytes(self, picks: Sequence[Pick], leased: InFlight) -> list[Pick]:
        sizes = [(g.worker_id, [each.size_bytes for each in requests]) for g, requests in picks]
        loads = open_jobs.worker_loads(list(self._workers.values()), leased)
        free = {load.id: load.free_bytes for load in loads}
        counts = fit_bytes(sizes, free, self._bytes_left)
        return [Pick(p.grant, p.requests[:n]) for p, n in zip(picks, counts, strict=True)]

    def _send(
        self, outgoing: Sequence[claiming.OutgoingLease], picks: Sequence[Pick], leased: InFlight
    ) -> None:
        self._bytes_left -= sum(each.size_bytes for pick in picks for each in pick.requests)
        self.has_leased |= bool(outgoing)
        self.was_urgent |= any(
            lease.priority != Priority.NORMAL or leased.by_worker[worker.pk] < worker.slots
            for worker, lease, _ in outgoing
        )
        claiming.send(outgoing, self._broker)


def _costs(picks: Sequence[Pick]) -> dict[int, list[Tokens]]:
    """Each picked request's worst-case tokens, by job id."""
    costs = defaultdict[int, list[Tokens]](list)
    for grant, requests in picks:
        costs[grant.job_id] += [Tokens(each.input_tokens, each.output_limit) for each in requests]
    return costs


def _first_of_each_job(picks: Sequence[Pick], counts: dict[int, int]) -> list[Pick]:
    kept: list[Pick] = []
    for grant, requests in picks:
        kept.append(Pick(grant, requests[: counts[grant.job_id]]))
        counts[grant.job_id] -= len(kept[-1].requests)
    return kept
