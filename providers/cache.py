"""Cached inputs for choosing a GPU: providers' catalogs, model sizes and measured throughput."""

import logging
from dataclasses import asdict
from datetime import timedelta

import msgspec
from django.utils import timezone

from providers import fit
from providers.costs import Measurement
from providers.discovery import configured, discover_offers
from providers.fit import ModelSize
from providers.models import CachedOffers, CachedSize, Throughput
from providers.offers import Offer

logger = logging.getLogger(__name__)

REFRESH_AFTER = timedelta(minutes=15)  # Vast.ai has a daily quota of searches.
STALE_AFTER = timedelta(hours=1)
TYPICAL_DISK_GB = 80


def refresh_offers() -> None:
    """Fetches each catalog that is due. After a failure, the old one is used until it is stale."""
    now = timezone.now()
    for provider in configured():
        cached, _ = CachedOffers.objects.get_or_create(provider=provider)
        if cached.asked_at and now - cached.asked_at < REFRESH_AFTER:
            continue
        discovery = discover_offers(provider)
        cached.asked_at = now
        if failure := discovery.failures.get(provider):
            logger.warning("%s", failure)
        else:
            cached.offers, cached.fetched_at = msgspec.to_builtins(discovery.found), now
        cached.save()


def cheapest_fitting_offer(repository: str, revision: str, context_length: int) -> Offer | None:
    """The cached in-stock offer with the lowest hourly price, preferring complete quotes."""
    if not configured() or not (size := cached_size(repository, revision)):
        return None
    fresh = CachedOffers.objects.filter(
        provider__in=configured(), fetched_at__gte=timezone.now() - STALE_AFTER
    )
    fitting = [
        offer
        for catalog in fresh
        for offer in msgspec.convert(catalog.offers, list[Offer])
        if offer.in_stock and offer.hourly_micro_usd
        if not fit.unfit_reason(size, context_length, offer)
    ]
    return min(fitting, key=_hourly_rank, default=None)


def _hourly_rank(offer: Offer) -> tuple[bool, int, str]:
    disk = offer.storage_hourly_micro_usd(TYPICAL_DISK_GB) or 0
    return not offer.is_complete, (offer.hourly_micro_usd or 0) + disk, offer.id


def cached_size(repository: str, revision: str) -> ModelSize | None:
    row = CachedSize.objects.filter(repository=repository, revision=revision).first()
    return msgspec.convert(row.size, ModelSize) if row else None


def cache_size(repository: str, revision: str, size: ModelSize) -> None:
    CachedSize.objects.update_or_create(
        repository=repository, revision=revision, defaults={"size": msgspec.to_builtins(size)}
    )


def record_throughput(run: Measurement, repository: str, revision: str) -> None:
    """Stores a real engine's throughput on a GPU, replacing any earlier row from its source."""
    if run.seconds > 0 and run.input_tokens + run.output_tokens > 0:
        measured = {**asdict(run), "repository": repository, "revision": revision}
        Throughput.objects.update_or_create(source=run.source, defaults=measured)


def measurements_of(repository: str, revision: str) -> list[Measurement]:
    """The model's measured runs, fastest first: a low-concurrency run understates a GPU."""
    rows = Throughput.objects.filter(repository=repository, revision=revision)
    fields = ("source", "gpu_name", "gpu_count", "input_tokens", "output_tokens", "seconds")
    runs = [Measurement(**row) for row in rows.values(*fields)]
    return sorted(runs, key=lambda run: -run.output_tokens / run.seconds)
