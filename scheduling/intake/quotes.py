"""Quotes: a file's cost and predicted finish in each tier. Nothing is held or stored."""

from dataclasses import asdict, dataclass

from django.utils import timezone

from billing import rates
from billing.models import Rate, Tenant, Wallet
from scheduling.files.store import get_file
from scheduling.forecasting.history import lengths_for
from scheduling.forecasting.predictions import predict_new
from scheduling.forecasting.promises import PromiseRefusedError, check_promise
from scheduling.forecasting.snapshot import Snapshot
from scheduling.intake.sampling import RejectedLine, estimate_file
from scheduling.models import Job, Prediction
from scheduling.policy.durations import format_duration
from scheduling.policy.funding import likely_usage
from scheduling.policy.lengths import Lengths


@dataclass(frozen=True, slots=True, kw_only=True)
class Quote:
    completion_window: str
    likely_cost_micro_usd: int
    worst_cost_micro_usd: int
    prediction: Prediction | None  # As a best-effort job.
    strict_available: bool
    rejections: list[RejectedLine]  # Such lines are left out of the costs.


def quote(tenant: Tenant, input_file_id: str, endpoint: str) -> list[Quote]:
    estimate = estimate_file(get_file(tenant, input_file_id, param="input_file_id"), endpoint)
    snapshot = Snapshot.read(
        estimate.revision, timezone.now(), for_images=estimate.has_images, adapter=estimate.adapter
    )
    job = Job(
        tenant=tenant,
        endpoint=endpoint,
        revision=estimate.revision,
        adapter=estimate.adapter,
        created_at=snapshot.now,
        total_requests=estimate.requests,
        open_input_tokens=estimate.worst.input,
        open_output_limit=estimate.worst.output,
        highest_limit=estimate.highest_limit,
        longest_input=estimate.longest_input,
        forces_lengths=estimate.forces_lengths,
        **estimate.profile,
    )
    job.lengths = asdict(lengths_for(job))
    tiers = rates.tiers_of(estimate.model.name)
    return [_tier_quote(job, tier, snapshot, estimate.rejections) for tier in tiers]


def _tier_quote(job: Job, tier: Rate, snapshot: Snapshot, rejections: list[RejectedLine]) -> Quote:
    job.completion_window = format_duration(tier.window)
    job.deadline_at = snapshot.now + tier.window
    likely = likely_usage(job.open_worst_case, job.open_requests, Lengths(**job.lengths))
    worst = tier.price.cost(job.open_worst_case)
    is_affordable = Wallet.objects.filter(pk=job.tenant_id, available_micro_usd__gte=worst).exists()
    return Quote(
        completion_window=job.completion_window,
        likely_cost_micro_usd=tier.price.cost(likely),
        worst_cost_micro_usd=worst,
        prediction=predict_new(job, snapshot),
        strict_available=is_affordable and _can_promise(job, snapshot),
        rejections=rejections,
    )


def _can_promise(job: Job, snapshot: Snapshot) -> bool:
    try:
        check_promise(job, snapshot)
    except PromiseRefusedError:
        return False
    return True
