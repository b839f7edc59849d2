"""Growing holds to cover requests, and charging for usage. The caller holds the jobs' locks."""

from collections.abc import Iterable, Mapping, Sequence

from django.db.models import F, FloatField, Q
from django.db.models.functions import Cast

from billing import ledger
from billing.models import Hold
from billing.pricing import MILLION, Tokens
from billing.rows import update_rows
from scheduling.backlog.leases import InFlight
from scheduling.jobs import transitions
from scheduling.models import Job
from scheduling.policy import funding


def fund(
    jobs: Iterable[Job], costs: Mapping[int, Sequence[Tokens]], leased: InFlight
) -> dict[int, int]:
    """Grow the holds, and return how many of each job's next requests they now cover.

    A job that can pay for none and has none in flight pauses for credit, or ends at its cost cap.
    """
    # Jobs that share a wallet are funded earliest deadline first.
    jobs = sorted(jobs, key=lambda job: (job.deadline_at, job.pk))
    holds = ledger.lock_holds([job.hold_id or 0 for job in jobs])
    counts, changed = {}, []
    with ledger.batch() as postings:
        for job in jobs:
            hold, needed_before = holds[job.hold_id or 0], job.credit_needed_micro_usd
            decision = funding.fund(_funds(job, hold, leased), costs[job.pk])
            counts[job.pk] = decision.count
            if decision.growth:
                postings.grow(hold, decision.growth)
            if decision.count:
                job.credit_needed_micro_usd = 0
            elif not leased.by_job[job.pk] and decision.next_cost is not None:
                _pause_for_credit(job, hold, decision.next_cost, postings)
            if job.credit_needed_micro_usd != needed_before:
                changed.append(job)
    update_rows(changed, ["credit_needed_micro_usd", "waited_for_credit"])
    return counts


def affordable_requests(revision_id: int, leased: InFlight) -> dict[int, int]:
    """Estimate how many more requests each job can pay for, if it has a cap or lacks credit."""
    worst_cost = (
        Cast("open_input_tokens", FloatField()) * F("input_rate")
        + Cast("open_output_limit", FloatField()) * F("output_rate")
    ) / MILLION
    credit = F("hold__held_micro_usd") + F("hold__wallet__available_micro_usd")
    jobs = (
        Job.objects.filter(status=Job.Status.IN_PROGRESS, revision_id=revision_id)
        .alias(shortfall=worst_cost - credit)
        .filter(Q(shortfall__gt=0) | Q(max_cost_micro_usd__isnull=False))
        .select_related("hold__wallet")
    )
    return {
        job.pk: funding.affordable(
            _funds(job, job.hold, leased),
            queued=job.open_requests - leased.by_job[job.pk],
            leased=leased.by_job[job.pk],
        )
        for job in jobs
        if job.hold
    }


def capture(jobs: Iterable[Job]) -> None:
    """Charge each job for the usage that it has not yet paid for."""
    costs = {job.hold_id: job.price.cost(job.usage) for job in jobs if job.hold_id}
    with ledger.batch() as postings:
        for hold in ledger.lock_holds(costs).values():
            postings.capture_up_to(hold, costs[hold.pk])


def _funds(job: Job, hold: Hold, leased: InFlight) -> funding.JobFunds:
    return funding.JobFunds(
        price=job.price,
        committed=job.usage + leased.worst_by_job[job.pk],
        funded=hold.funded_micro_usd,
        available=hold.wallet.available_micro_usd,
        worst_cost=job.price.cost(job.usage + job.open_worst_case),
        cap=job.max_cost_micro_usd,
    )


def _pause_for_credit(job: Job, hold: Hold, next_cost: int, postings: ledger.Batch) -> None:
    if job.max_cost_micro_usd is not None and next_cost > job.max_cost_micro_usd:
        transitions.begin_finalizing(job, Job.Stop.MAX_COST)
        return
    # If paused jobs kept their holds, several could each hold too little to run.
    postings.release(hold)
    job.credit_needed_micro_usd = next_cost - hold.captured_micro_usd
    job.waited_for_credit = True
