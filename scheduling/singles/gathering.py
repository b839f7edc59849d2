"""Finding or starting the rolling job that a single request joins, and holding its credit."""

import secrets
from dataclasses import asdict, dataclass
from datetime import datetime, timedelta
from typing import Self

from billing import ledger, rates
from billing.models import Hold
from billing.pricing import Price, Tokens
from scheduling.forecasting.history import lengths_for
from scheduling.intake.token_counter import CountedRequest
from scheduling.models import Adapter, Job, ModelRevision, Share, StoredFile
from scheduling.policy import funding
from scheduling.policy.durations import LONGEST_WINDOW, format_duration
from scheduling.policy.lengths import Lengths
from scheduling.singles.calls import LONGEST_WAIT, Call

# A job is due at most this share of a request's window before the request itself.
_EARLY_SHARE = 1 / 8
# With this many unfinished jobs on the same terms, a request joins the nearest one.
_MAX_JOBS = 64
_COUNTED = (
    *("total_requests", "open_input_tokens", "open_output_limit", "highest_limit"),
    *("longest_input", "forces_lengths", "lengths", "active_at"),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Terms:
    """How a single request is scheduled and priced."""

    kind: Job.Kind
    window: timedelta
    price: Price
    late_price: Price
    has_images: bool
    adapter: Adapter | None

    @classmethod
    def of(cls, call: Call, counted: CountedRequest, adapter: Adapter | None) -> Self:
        tiers, worst = rates.tiers_of(call.model), counted.worst
        cheapest = min(tiers, key=lambda tier: tier.price.cost(worst))
        tier = cheapest if call.flex else rates.tier_for(call.window or timedelta(), tiers)
        window = call.window or min(tier.window, LONGEST_WINDOW)
        if call.background:
            kind, late_price = Job.Kind.BACKGROUND, cheapest.price
        else:  # For a call that waits, a late answer is one that was never sent.
            kind, late_price = Job.Kind.FLEX if call.flex else Job.Kind.WAITING, Price(0, 0)
            window = window if call.flex else LONGEST_WAIT
        return cls(
            kind=kind,
            window=window,
            price=tier.price,
            late_price=late_price,
            has_images=bool(counted.images),
            adapter=adapter,
        )


def lock_job_for(call: Call, revision: ModelRevision, terms: Terms, now: datetime) -> Job:
    """Lock a rolling job that suits the request, or start one. Needs the tenant's lock."""
    shared = {
        "kind": terms.kind,
        "status": Job.Status.IN_PROGRESS,
        "tenant_id": call.api_key.tenant_id,
        "api_key": call.api_key,
        "revision": revision,
        "adapter": terms.adapter,
        "endpoint": call.endpoint,
        "input_rate": terms.price.input,
        "output_rate": terms.price.output,
        "late_input_rate": terms.late_price.input,
        "late_output_rate": terms.late_price.output,
        "has_images": terms.has_images,  # Such a job runs only on workers that take images.
        "waited_for_credit": False,  # That ends repricing, which a new request has not forfeited.
    }
    deadline_at, early = now + terms.window, _EARLY_SHARE * terms.window
    earlier = Job.objects.filter(**shared, deadline_at__lte=deadline_at).order_by("deadline_at")
    locking = earlier.select_for_update(no_key=True)
    job = locking.filter(deadline_at__gte=deadline_at - early).last()
    if job is None and earlier.count() >= _MAX_JOBS:
        job = locking.last()
    return job or _start(Job(**shared, deadline_at=deadline_at - early / 2), terms, now)


def add_request(job: Job, counted: CountedRequest, now: datetime) -> None:
    """Add a request to the job's totals. Its line is then the job's `total_requests`."""
    worst = counted.worst
    is_unlike_others = not job.lengths or worst.output > job.highest_limit
    if not job.open_requests:
        job.active_at = now
    job.total_requests += 1
    job.open_input_tokens += worst.input
    job.open_output_limit += worst.output
    job.highest_limit = max(job.highest_limit, worst.output)
    job.longest_input = max(job.longest_input, worst.input)
    job.forces_lengths |= counted.forces_length
    if is_unlike_others:  # Otherwise the periodic forecast keeps them current.
        job.lengths = asdict(lengths_for(job))
    job.save(update_fields=_COUNTED)


def hold_credit(job: Job, worst: Tokens) -> None:
    """Grow the hold for a request that was just added. Raises InsufficientCreditError.

    Calls that wait hold their worst case, since they cannot pause for credit. Background responses
    hold what a batch of them would, and at least enough to run the new one.
    """
    held = job.open_worst_case
    if not job.is_waited_for:
        likely = funding.likely_usage(held, job.open_requests, Lengths(**job.lengths))
        usual = funding.opening_hold(job.price, likely=likely, worst=held, cap=None)
        needed = max(job.price.cost(job.usage) + usual, job.price.cost(job.usage + worst))
    else:
        needed = job.price.cost(job.usage + held)
    hold_id = job.hold_id or 0
    if job.open_requests > 1 and needed <= Hold.objects.get(pk=hold_id).funded_micro_usd:
        return
    hold = ledger.lock_holds([hold_id])[hold_id]
    missing = max(0, needed - hold.funded_micro_usd)
    # Grow by 10% extra, or every call would write to the ledger.
    extra = min(hold.held_micro_usd // 10, max(0, hold.wallet.available_micro_usd - missing))
    with ledger.batch() as postings:
        postings.grow(hold, missing + extra)


def _start(job: Job, terms: Terms, now: datetime) -> Job:
    job.public_id = f"{Job.ROLLING_PREFIX}{secrets.token_hex(12)}"
    job.completion_window = format_duration(terms.window)
    job.created_at = job.validated_at = job.in_progress_at = job.active_at = now
    job.expires_at = now + 2 * LONGEST_WINDOW  # Each of its requests expires on its own, sooner.
    # Every job has an input file. This one is empty, and hidden as a deleted file is.
    job.input_file = StoredFile.objects.create(
        tenant_id=job.tenant_id, purpose=StoredFile.Purpose.BATCH, size_bytes=0, deleted_at=now
    )
    job.hold = ledger.open_hold(job.tenant_id, 0, reference=job.public_id)
    job.save()
    model_id = job.revision.served_model_id if job.revision else 0
    Share.objects.get_or_create(served_model_id=model_id, tenant_id=job.tenant_id)
    return job
