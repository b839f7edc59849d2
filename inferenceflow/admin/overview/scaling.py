"""The coming starts of `autoscale`, its open launches and their GPU-hours, for the dashboard."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db.models import Count, F, Max, Min, Sum, Value
from django.db.models.functions import Coalesce, Greatest

from inferenceflow.admin.overview.pools import USAGE_PERIOD
from scheduling.models import Launch, ScalingPlan

_HOUR = timedelta(hours=1)


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """GPU-hours since a time, from each launch to its end. A worker counts as one GPU."""

    since: datetime
    launches: int
    used: float
    most_at_once: int
    always_on: float  # If that many workers had never stopped.


@dataclass(frozen=True, slots=True, kw_only=True)
class Scaling:
    plans: Sequence[ScalingPlan]
    launches: Sequence[Launch]
    usage: Usage | None


def read_scaling(now: datetime) -> Scaling | None:
    """None if `autoscale` is not running, and has launched nothing lately."""
    plans = ScalingPlan.objects.current(now).select_related("revision__served_model")
    launches = Launch.objects.filter(ended_at=None).select_related("revision__served_model")
    scaling = Scaling(
        plans=list(plans.order_by("starts_at", "revision__served_model__name")),
        launches=list(launches.order_by("pk")),
        usage=_usage(now),
    )
    return scaling if scaling.plans or scaling.usage else None


def _usage(now: datetime) -> Usage | None:
    begin = Greatest("created_at", Value(now - USAGE_PERIOD))
    launches = Launch.objects.annotate(end=Coalesce("ended_at", "seen_at"))
    launches = launches.filter(end__gt=now - USAGE_PERIOD)
    totals = launches.aggregate(
        since=Min(begin), held=Sum(F("end") - begin), most=Max("place") + 1, count=Count("pk")
    )
    if not totals["count"]:
        return None
    return Usage(
        since=totals["since"],
        launches=totals["count"],
        used=totals["held"] / _HOUR,
        most_at_once=totals["most"],
        always_on=totals["most"] * (now - totals["since"]) / _HOUR,
    )
