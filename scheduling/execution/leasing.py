"""Turning the policy's grants into funded leases. The caller holds the model's lock."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

import msgspec
from django.db import connection, transaction

from billing import ledger
from billing.models import Hold, Tenant
from billing.pricing import Tokens
from scheduling.bulk import array_of
from scheduling.execution import transitions
from scheduling.execution.flight import Flight, in_flight
from scheduling.execution.granting import decide
from scheduling.execution.picking import Queued, pick
from scheduling.execution.upkeep import lease_duration
from scheduling.fleet.link import Link
from scheduling.fleet.workers import ready_workers
from scheduling.locks import lock_running_jobs
from scheduling.models import Job, Lease, ServedModel, Worker
from scheduling.policy import funding
from scheduling.policy.dispatch import Grant
from workers import messages

logger = logging.getLogger(__name__)

_CLAIM = """
    UPDATE scheduling_request AS request
    SET lease_id = claim.lease_id, epoch = request.epoch + 1
    FROM unnest(%s::bigint[], %s::bigint[]) WITH ORDINALITY AS claim (id, lease_id, position)
    WHERE request.id = claim.id
    RETURNING claim.position, claim.lease_id, request.id, request.epoch, request.input_tokens,
        request.body
"""
# Each round leaves out the jobs that ran short of credit, so that others get their room.
_MAX_ROUNDS = 8

Batch = tuple[Grant, list[Queued]]  # A grant, and the requests that fill it.


def hand_out(model: ServedModel, now: datetime, link: Link) -> None:
    by_revision: dict[int | None, dict[int, Worker]] = defaultdict(dict)
    for worker in ready_workers(now).filter(served_model=model):
        by_revision[worker.revision_id][worker.pk] = worker
    for workers in by_revision.values():
        _fill(model, workers, now, link)


def _fill(model: ServedModel, workers: Mapping[int, Worker], now: datetime, link: Link) -> None:
    unfunded: set[int] = set()
    for _ in range(_MAX_ROUNDS):
        flight = in_flight(model)
        grants = decide(model, list(workers.values()), flight, now, unfunded=unfunded)
        if not grants:
            return
        with transaction.atomic():
            jobs = lock_running_jobs({grant.job_id for grant in grants})
            batches, short = _fund(jobs, grants, flight, len(workers))
            orders = list(_claim(batches, jobs, workers, now))
        # After the commit: a result must find its lease. A lease that is not sent just expires.
        for worker, order in orders:
            link.send(messages.Address(worker.name, model.name), order)
            ids = {"job": order.job, "lease": order.id, "worker": worker.name}
            logger.info("leased %d request(s)", len(order.requests), extra=ids)
        if not short and all(grant.crowd_limit is None for grant in grants):
            return
        unfunded |= short


def _fund(
    jobs: Mapping[int, Job], grants: Sequence[Grant], flight: Flight, workers: int
) -> tuple[list[Batch], set[int]]:
    """The requests that can be paid for, and the jobs that could not fill their grants."""
    by_job = defaultdict(list)
    for grant in grants:
        by_job[grant.job_id].append(grant)
    holds = ledger.lock_holds([job.hold_id for job in jobs.values() if job.hold_id])
    batches, short = [], set(by_job) - set(jobs)
    # In this order, so that the earliest deadline has first call on a wallet.
    for job in sorted(jobs.values(), key=lambda job: (job.deadline_at, job.pk)):
        picks = pick(job, by_job[job.pk], workers)
        worst_cases = [Tokens(r.input_tokens, r.output_limit) for each in picks for r in each]
        count = _pay_for(job, holds[job.hold_id or 0], worst_cases, flight)
        if count < sum(grant.count for grant in by_job[job.pk]):
            short.add(job.pk)
        for grant, requests in zip(by_job[job.pk], picks, strict=True):
            if paid := requests[:count]:
                batches.append((grant, paid))
                count -= len(paid)
    return batches, short


def _pay_for(job: Job, hold: Hold, worst_cases: Sequence[Tokens], flight: Flight) -> int:
    budget = funding.Budget(
        price=job.price,
        committed=job.usage + flight.worst_by_job[job.pk],
        funded=hold.funded_micro_usd,
        available=hold.wallet.available_micro_usd,
        worst_cost=job.price.cost(job.usage + job.open_worst_case),
        cap=job.max_cost_micro_usd,
    )
    decision = funding.fund(budget, worst_cases)
    if decision.growth:
        ledger.grow(hold, decision.growth)
    if decision.count and job.credit_needed_micro_usd:
        job.credit_needed_micro_usd = 0
        job.save(update_fields=["credit_needed_micro_usd"])
    elif not decision.count and not flight.by_job[job.pk] and decision.next_cost is not None:
        _run_dry(job, hold, decision.next_cost)
    return decision.count


def _run_dry(job: Job, hold: Hold, next_cost: int) -> None:
    if job.max_cost_micro_usd is not None and next_cost > job.max_cost_micro_usd:
        transitions.wind_up(job, Job.Stop.MAX_COST)
        return
    # Were it to keep its hold, several jobs could each hold too little to run.
    ledger.release(hold)
    job.credit_needed_micro_usd = next_cost - hold.captured_micro_usd
    job.waited_for_credit = True
    job.save(update_fields=["credit_needed_micro_usd", "waited_for_credit"])


def _claim(
    batches: Sequence[Batch], jobs: Mapping[int, Job], workers: Mapping[int, Worker], now: datetime
) -> Iterator[tuple[Worker, messages.Lease]]:
    leases = Lease.objects.bulk_create(
        Lease(
            worker_id=grant.worker_id,
            generation=workers[grant.worker_id].generation,
            job_id=grant.job_id,
            priority=grant.priority,
            created_at=now,
            expires_at=now + lease_duration(),
            last_prefix=picked[-1].prefix,
        )
        for grant, picked in batches
    )
    requests = _attach(
        {lease.pk: picked for lease, (_, picked) in zip(leases, batches, strict=True)}
    )
    tenants = Tenant.objects.filter(pk__in={job.tenant_id for job in jobs.values()})
    salts = dict(tenants.values_list("pk", "cache_salt"))
    for lease in leases:
        worker, job = workers[lease.worker_id], jobs[lease.job_id]
        yield (
            worker,
            messages.Lease(
                boot_id=worker.boot_id,
                id=lease.pk,
                job=job.public_id,
                endpoint=job.endpoint,
                priority=messages.Priority(lease.priority),
                cache_salt=salts[job.tenant_id],
                requests=requests[lease.pk],
            ),
        )


def _attach(picks: Mapping[int, list[Queued]]) -> dict[int, list[messages.LeasedRequest]]:
    ids = [request.id for picked in picks.values() for request in picked]
    lease_ids = [lease_id for lease_id, picked in picks.items() for _ in picked]
    requests = defaultdict(list)
    with connection.cursor() as cursor:
        cursor.execute(_CLAIM, [array_of(ids), array_of(lease_ids)])
        for _, lease_id, request_id, epoch, input_tokens, body in sorted(cursor.fetchall()):
            leased = messages.LeasedRequest(request_id, epoch, input_tokens, msgspec.Raw(body))
            requests[lease_id].append(leased)
    return requests
