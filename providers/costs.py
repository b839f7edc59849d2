"""Ranks offers by a workload's total cost: compute, storage and traffic. No I/O."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta

from providers import fit, gpus
from providers.fit import GB, ModelSize
from providers.offers import Offer, Stock

# The assumptions, which `compare_costs` prints with its ranking.
COMPUTE_SHARE = 0.4
BANDWIDTH_SHARE = 0.6
TENSOR_PARALLEL_EFFICIENCY = 0.8  # The fraction of its speed that each GPU keeps.
MAX_SEQUENCES = 128
IMAGE_GB = 12
BYTES_PER_TOKEN = 8  # Including the JSON around it.
UNKNOWN_RELIABILITY = 0.98


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    input_tokens: int
    output_tokens: int
    requests: int
    size: ModelSize
    context_length: int

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class Conditions:
    deadline: timedelta
    startup: timedelta
    disk_gb: int
    min_reliability: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Measurement:
    source: str
    gpu_name: str
    gpu_count: int
    input_tokens: int
    output_tokens: int
    seconds: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Estimate:
    offer: Offer
    seconds: float  # From the create call to the last answer.
    tokens_per_second: float
    throughput_basis: str
    compute_micro_usd: int
    storage_micro_usd: int
    traffic_micro_usd: int

    @property
    def total_micro_usd(self) -> int:
        return self.compute_micro_usd + self.storage_micro_usd + self.traffic_micro_usd


@dataclass(frozen=True, slots=True)
class Exclusion:
    offer: Offer
    reasons: list[str]
    # A lower bound on its cost, if unknown fees are the only reason.
    at_least_micro_usd: int | None = None


def rank(
    offers: Iterable[Offer],
    workload: Workload,
    conditions: Conditions,
    measurements: Sequence[Measurement] = (),
) -> tuple[list[Estimate], list[Exclusion]]:
    """Returns the estimates, cheapest first, and the exclusions. A GPU's first measurement wins."""
    results = [_evaluate(offer, workload, conditions, measurements) for offer in offers]
    ranked = [result for result in results if isinstance(result, Estimate)]
    ranked.sort(key=lambda estimate: (estimate.total_micro_usd, estimate.offer.id))
    return ranked, [result for result in results if isinstance(result, Exclusion)]


def _evaluate(
    offer: Offer, workload: Workload, conditions: Conditions, measurements: Sequence[Measurement]
) -> Estimate | Exclusion:
    reasons = _unmet_conditions(offer, conditions)
    unknown = [f"unknown: {', '.join(offer.unknown_fees)}"] if offer.unknown_fees else []
    if unfit := fit.unfit_reason(workload.size, workload.context_length, offer):
        return Exclusion(offer, [unfit, *reasons, *unknown])
    estimate = _estimate(offer, workload, conditions, measurements)
    if estimate.seconds > conditions.deadline.total_seconds():
        reasons.append(f"it would miss the deadline, taking {estimate.seconds / 3600:,.2f} hours")
    if estimate.seconds > (offer.max_seconds or math.inf):
        reasons.append("the offer ends before the work would")
    if reasons or offer.hourly_micro_usd is None:
        return Exclusion(offer, reasons + unknown)
    return Exclusion(offer, unknown, estimate.total_micro_usd) if unknown else estimate


def _unmet_conditions(offer: Offer, conditions: Conditions) -> list[str]:
    reasons = []
    if not offer.in_stock:
        reasons.append("sold out" if offer.stock == Stock.NONE else "its stock is unknown")
    if offer.reliability is not None and offer.reliability < conditions.min_reliability:
        reasons.append(f"reliability {offer.reliability:g} is below {conditions.min_reliability:g}")
    if (offer.max_disk_gb or math.inf) < conditions.disk_gb:
        reasons.append(f"its disk has {offer.max_disk_gb:g} GB, not {conditions.disk_gb}")
    return reasons


def _estimate(
    offer: Offer, workload: Workload, conditions: Conditions, measurements: Sequence[Measurement]
) -> Estimate:
    """Estimates time and cost. An unknown fee counts as 0, so such an offer must not be ranked."""
    running, basis = _running_seconds(offer, workload, measurements)
    reliability = UNKNOWN_RELIABILITY if offer.reliability is None else offer.reliability
    seconds = conditions.startup.total_seconds() + running / max(reliability, 0.01)
    hours = seconds / 3600
    storage_hourly = offer.storage_hourly_micro_usd(conditions.disk_gb) or 0
    down_gb = download_gb(workload.size) + workload.input_tokens * BYTES_PER_TOKEN / GB
    up_gb = workload.output_tokens * BYTES_PER_TOKEN / GB
    return Estimate(
        offer=offer,
        seconds=seconds,
        tokens_per_second=workload.tokens / running,
        throughput_basis=basis,
        compute_micro_usd=math.ceil((offer.hourly_micro_usd or 0) * hours),
        storage_micro_usd=math.ceil(storage_hourly * hours),
        traffic_micro_usd=math.ceil(
            (offer.download_micro_usd_per_gb or 0) * down_gb
            + (offer.upload_micro_usd_per_gb or 0) * up_gb
        ),
    )


def download_gb(size: ModelSize) -> float:
    return IMAGE_GB + size.weights_bytes / GB


def _running_seconds(
    offer: Offer, workload: Workload, measurements: Sequence[Measurement]
) -> tuple[float, str]:
    per_input, per_output = _assumed_seconds_per_token(offer, workload)
    assumed = workload.input_tokens * per_input + workload.output_tokens * per_output
    hardware = (gpus.words(offer.gpu_name), offer.gpu_count)
    for run in measurements:
        if (gpus.words(run.gpu_name), run.gpu_count) == hardware:
            # The run sets the speed; the model only gives the cost ratio of input to output.
            expected = run.input_tokens * per_input + run.output_tokens * per_output
            return assumed * run.seconds / expected, f"measured ({run.source})"
    return assumed, "assumed" if gpus.datasheet(offer.gpu_name) else "assumed (unlisted GPU)"


def _assumed_seconds_per_token(offer: Offer, workload: Workload) -> tuple[float, float]:
    """Seconds per input token and per output token, by a roofline model.

    Prefill is compute-bound. Each decode step also reads the weights and the KV cache.
    """
    size, sheet = workload.size, gpus.datasheet(offer.gpu_name) or gpus.SLOW_GPU
    split = fit.gpus_for_one_copy(size, workload.context_length, offer) or 1
    copies = min((offer.gpu_count or 1) // split, workload.requests)
    effective_gpus = copies * split * (TENSOR_PARALLEL_EFFICIENCY if split > 1 else 1)
    request_tokens = min(workload.tokens / workload.requests, workload.context_length)
    request_bytes = size.kv_bytes_per_token * request_tokens
    room = fit.kv_room_bytes(size, offer.vram_gb or 0, split)
    sequences = max(1, min(MAX_SEQUENCES, workload.requests / copies, room // request_bytes))
    computing = 2 * size.active_parameters / (sheet.teraflops * 1e12 * COMPUTE_SHARE)
    read_bytes = size.weights_bytes / sequences + request_bytes
    reading = read_bytes / (sheet.memory_gb_per_second * 1e9 * BANDWIDTH_SHARE)
    return computing / effective_gpus, (computing + reading) / effective_gpus
