"""Launches workers as rentals, within the ceilings on renting and a budget for each day."""

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from django.conf import settings
from django.db.models import Q
from django.utils import timezone

from billing.errors import DomainError
from billing.money import format_usd
from inferenceflow.operations.autoscaling.launcher import Launcher
from inferenceflow.operations.renting import catalog, service
from providers import cache, fit, rentals
from providers.discovery import runpod
from providers.errors import ProviderError
from providers.models import HOUR, Instance
from providers.offers import Offer
from scheduling.models import Launch, ModelRevision

_OFFERS_SECONDS = 300


@dataclass(kw_only=True)
class RunPodLauncher(Launcher):
    image: str
    offer_id: str = ""  # Empty for the cheapest that fits.
    disk_gb: int = service.DEFAULT_DISK_GB
    registry: str = ""
    share_hf_token: bool = False
    _offers: list[Offer] = field(default_factory=list)
    _offers_read_at: float = -math.inf

    name = "runpod"

    def worker_name(self, launch_name: str) -> str:
        return launch_name

    def room(self) -> int:
        return max(0, int(settings.MAX_RENTED_GPUS) - rentals.rented_gpus())

    def blocker(self, revision: ModelRevision, startup_seconds: float) -> str:
        if not settings.PROVISIONING_ENABLED:
            return "Renting is switched off: set PROVISIONING_ENABLED=true."
        try:
            service.check_real_rental(revision.served_model)
            hourly = self._hourly(self._offer(revision))
        except (DomainError, ProviderError) as error:
            return str(error)
        # A rental must be able to work for at least as long as it takes to start.
        hours = 2 * startup_seconds / 3600
        if (
            hours > settings.MAX_RENTAL_HOURS
            or hours * hourly > settings.MAX_RENTAL_SPEND_MICRO_USD
        ):
            return "MAX_RENTAL_HOURS or MAX_RENTAL_SPEND_USD would end a rental too soon to help."
        if hours * hourly > budget_left(timezone.now()):
            budget = format_usd(settings.AUTOSCALE_DAILY_BUDGET_MICRO_USD)
            return f"Today's AUTOSCALE_DAILY_BUDGET_USD, {budget}, is spent or set aside."
        return ""

    def start(self, launch: Launch, arguments: Sequence[str]) -> str:
        try:
            offer = self._offer(launch.revision)
        except ProviderError as error:
            raise DomainError(str(error)) from None
        self._offers_read_at = -math.inf  # This rental may take the last one, or find it gone.
        longest = math.ceil(self._hourly(offer) * settings.MAX_RENTAL_HOURS)
        return service.rent(
            offer_id=offer.id,
            model=launch.revision.served_model,
            image=self.image,
            duration=HOUR * settings.MAX_RENTAL_HOURS,
            budget_micro_usd=min(
                longest, settings.MAX_RENTAL_SPEND_MICRO_USD, budget_left(timezone.now())
            ),
            disk_gb=self.disk_gb,
            name=launch.name,
            worker_arguments=arguments,
            share_hf_token=self.share_hf_token,
            registry=self.registry,
        ).provider_id

    def running(self, launches: Collection[Launch]) -> set[str]:
        """An instance's own intent is settled by the watchdog, so its row is the truth."""
        instances = Instance.objects.open().filter(name__in=[launch.name for launch in launches])
        return {*instances.values_list("name", flat=True)}

    def stop(self, launch: Launch, *, force: bool) -> None:
        service.release(Instance.objects.get(name=launch.name), drain=timedelta(0))

    def end_reason(self, launch: Launch) -> str:
        instance = Instance.objects.filter(name=launch.name).first()
        return instance.end_reason if instance else "It was never rented."

    def _offer(self, revision: ModelRevision) -> Offer:
        if time.monotonic() - self._offers_read_at > _OFFERS_SECONDS:
            self._offers, self._offers_read_at = runpod().offers(), time.monotonic()
        offers = [offer for offer in self._offers if offer.in_stock and offer.is_complete]
        if self.offer_id:
            offers = [offer for offer in offers if offer.id == self.offer_id]
        else:
            size, context = _size_of(revision), revision.context_length
            offers = [offer for offer in offers if not fit.unfit_reason(size, context, offer)]
        if not offers:
            what = self.offer_id or f"that fits {revision.served_model}"
            raise DomainError(f"RunPod has no offer {what} in stock: see `inferenceflow offers`.")
        return min(offers, key=self._hourly)

    def _hourly(self, offer: Offer) -> int:
        return offer.hourly_with_disk_micro_usd(self.disk_gb)


def budget_left(now: datetime) -> int:
    """The micro-USD of this UTC day's budget that launches have neither spent nor may yet spend.

    An open rental sets aside all of its own budget, at which the watchdog ends it. So the day's
    budget holds even if `autoscale` dies.
    """
    midnight = now.replace(hour=0, minute=0, second=0, microsecond=0)
    launched = Instance.objects.filter(name__in=Launch.objects.values("name"))
    used = 0
    for instance in launched.filter(Q(gone_at=None) | Q(gone_at__gt=midnight)):
        total = max(instance.spend_micro_usd(now), instance.is_open * instance.budget_micro_usd)
        earlier = max(timedelta(0), midnight - instance.created_at) / HOUR
        used += max(0, total - math.floor(earlier * instance.all_in_hourly_micro_usd))
    return max(0, int(settings.AUTOSCALE_DAILY_BUDGET_MICRO_USD) - used)


def _size_of(revision: ModelRevision) -> fit.ModelSize:
    if not (size := cache.cached_size(revision.repository, revision.revision)):
        size = catalog.size_of(catalog.snapshot_of(revision))
        cache.cache_size(revision.repository, revision.revision, size)
    return size
