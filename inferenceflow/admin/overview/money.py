"""Revenue, GPU cost and margin, for the dashboard."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db.models import Exists, F, OuterRef, Q, Sum, Value
from django.db.models.functions import Coalesce

from billing.models import Hold
from billing.money import MICRO_PER_USD
from billing.tenants import internal_tenants
from inferenceflow.admin.overview.periods import Period
from providers.models import HOUR, Instance
from scheduling.models import ServedModel, WorkerStart


@dataclass(frozen=True, slots=True, kw_only=True)
class Earnings:
    """Revenue and cost in micro-USD, for each step. A cost is None if part of it is unknown.

    The totals are rounded alike, and the margin is their difference, so the figures shown add up.
    """

    period: Period
    labels: list[str]
    revenues: list[int]
    costs: list[int | None]
    exact_known_cost: int
    unpriced: list[ServedModel]  # Models whose workers ran with no hourly cost set.

    @property
    def revenue(self) -> int:
        return self._rounded(sum(self.revenues))

    @property
    def known_cost(self) -> int:
        return self._rounded(self.exact_known_cost)

    @property
    def cost(self) -> int | None:
        return None if self.unpriced else self.known_cost

    @property
    def margin(self) -> int | None:
        return None if self.cost is None else self.revenue - self.cost

    @property
    def plot(self) -> dict[str, object]:
        return {"labels": self.labels, "revenues": self.revenues, "costs": self.costs}

    def _rounded(self, total: int) -> int:
        """Round to the cent, or more finely if the smaller total would keep under two digits."""
        least = min(filter(None, [sum(self.revenues), self.exact_known_cost]), default=0)
        decimals = next((n for n in (2, 4) if least >= 10 * MICRO_PER_USD // 10**n), 6)
        return round(total, decimals - 6)


@dataclass(frozen=True, slots=True)
class _Uptime:
    start: datetime
    end: datetime
    hourly_micro_usd: int | None
    once_micro_usd: int = 0
    model_id: int | None = None

    def within(self, start: datetime, end: datetime) -> timedelta:
        return max(timedelta(0), min(self.end, end) - max(self.start, start))

    def known_cost(self, start: datetime, end: datetime) -> float:
        once = self.once_micro_usd if start <= self.start < end else 0
        return once + (self.hourly_micro_usd or 0) * (self.within(start, end) / HOUR)


def earnings(period: Period, now: datetime) -> Earnings:
    starts = period.starts(now)
    steps = [(start, start + period.step) for start in starts]
    uptimes = [*_rented_uptimes(starts[0], now), *_own_uptimes(starts[0])]
    unpriced = [u for u in uptimes if u.hourly_micro_usd is None and u.within(starts[0], now)]
    known = {step: round(sum(uptime.known_cost(*step) for uptime in uptimes)) for step in steps}
    revenues = _revenues(period, starts[0], now)
    return Earnings(
        period=period,
        labels=period.labels(starts),
        revenues=[revenues.get(start, 0) for start in starts],
        costs=[None if any(u.within(*step) for u in unpriced) else known[step] for step in steps],
        exact_known_cost=sum(known.values()),
        unpriced=list(ServedModel.objects.filter(pk__in={u.model_id for u in unpriced})),
    )


def _revenues(period: Period, since: datetime, now: datetime) -> dict[datetime, int]:
    """Revenue in micro-USD by step. A job's bill is dated when it ended, or now if it runs.

    Holds are summed, since a job has one. Postings would date each charge exactly, but there may be
    one for every request.
    """
    holds = Hold.objects.filter(Q(closed_at__gte=since) | Q(closed_at=None))
    totals = (
        holds.exclude(wallet__tenant__in=internal_tenants())
        .values_list(period.start_of(Coalesce("closed_at", Value(now))))
        .annotate(total=Sum(F("captured_micro_usd") - F("refunded_micro_usd")))
    )
    return {start: int(total) for start, total in totals}


def _rented_uptimes(since: datetime, now: datetime) -> Iterator[_Uptime]:
    for instance in Instance.objects.exclude(gone_at__lt=since):
        yield _Uptime(
            instance.created_at,
            instance.created_at + instance.paid_uptime(now),
            instance.all_in_hourly_micro_usd,
            once_micro_usd=instance.ancillary_micro_usd,
        )


def _own_uptimes(since: datetime) -> Iterator[_Uptime]:
    """Uptimes of the workers that are not rented, from each start to its last heartbeat."""
    rented = Instance.objects.filter(
        name=OuterRef("worker__name"), model_name=OuterRef("worker__served_model__name")
    )
    starts = WorkerStart.objects.filter(~Exists(rented)).annotate(
        end=Coalesce("ended_at", "worker__last_seen_at"),
        hourly=Coalesce(
            "worker__hourly_cost_micro_usd", "worker__served_model__hourly_cost_micro_usd"
        ),
    )
    rows = starts.filter(end__gt=since).values_list(
        "started_at", "end", "hourly", "worker__served_model"
    )
    for start, end, hourly, model_id in rows:
        yield _Uptime(start, end, hourly, model_id=model_id)
