"""Reads the errors of earlier first predictions, from which `policy.bounds` learns its margin."""

from datetime import datetime
from typing import NamedTuple

from django.db.models import Exists, OuterRef, Q, Value
from django.db.models.functions import Coalesce

from scheduling.models import Job, Prediction, WorkerStart
from scheduling.policy.bounds import Forecast
from scheduling.policy.lengths import SURPRISE_RATIO

_MAX_ERRORS = 200


class PastError(NamedTuple):
    error: float
    only_for: int | None  # Its tenant, if its outputs were far longer than expected.


def errors_for(tenant_id: int, past: list[PastError]) -> list[float]:
    return [each.error for each in past if each.only_for in (None, tenant_id)]


def read_errors(basis: str, now: datetime) -> list[PastError]:
    """The errors of completed jobs, and the errors so far of running jobs past their bound.

    Jobs that credit stopped or delayed are left out, as are those during which a worker started:
    one outage would widen every later bound.
    """
    if not basis:
        return []
    starts = WorkerStart.objects.filter(
        worker__served_model=OuterRef("job__revision__served_model"),
        started_at__range=(OuterRef("made_at"), OuterRef("ended_at")),
    )
    is_overdue = Q(job__status=Job.Status.IN_PROGRESS, finish_by__lt=now)
    firsts = Prediction.objects.annotate(ended_at=Coalesce("job__completed_at", Value(now))).filter(
        ~Exists(starts),
        Q(job__status=Job.Status.COMPLETED) | is_overdue,
        is_first=True,
        basis=basis,
        job__stop="",
        job__waited_for_credit=False,
    )
    rows = firsts.order_by("-pk").values(
        *("made_at", "finish_at", "ended_at", "contention_delay", "provenance__lengths__mean"),
        *("job__tenant", "job__answered_requests", "job__output_tokens"),
    )
    found = []
    for row in rows[:_MAX_ERRORS]:
        median = (row["finish_at"] - row["made_at"]).total_seconds()
        real = (row["ended_at"] - row["made_at"]).total_seconds()
        expected = row["job__answered_requests"] * row["provenance__lengths__mean"]
        is_surprising = row["job__output_tokens"] > SURPRISE_RATIO * expected
        error = Forecast(median, row["contention_delay"]).error(real)
        found.append(PastError(error, row["job__tenant"] if is_surprising else None))
    return found
