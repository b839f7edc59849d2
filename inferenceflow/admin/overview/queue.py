"""The unfinished jobs that the dashboard lists, and their counts."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models import Count, F, FilteredRelation, Q

from inferenceflow.monitoring.stats import promises_at_risk
from scheduling.jobs.queries import waiting_reasons
from scheduling.models import Job

SHOWN_JOBS = 8


@dataclass(frozen=True, slots=True, kw_only=True)
class Queue:
    jobs: list[Job]  # Promises at risk first, then by deadline.
    active: int
    promises: int
    promises_at_risk: int
    late: int  # Running jobs that are not promises, and are past their deadline or will be.


def read_queue(now: datetime) -> Queue:
    running = Q(status=Job.Status.IN_PROGRESS)
    at_risk = Q(pk__in=promises_at_risk(now).values("pk"))
    late = running & (Q(deadline_at__lt=now) | Q(latest__finish_at__gt=F("deadline_at")))
    active = Job.objects.filter(status__in=Job.ACTIVE).annotate(
        latest=FilteredRelation("predictions", condition=Q(predictions__is_first=False))
    )
    counts = active.aggregate(
        active=Count("pk"),
        promises=Count("pk", filter=running & Q(strict=True)),
        promises_at_risk=Count("pk", filter=at_risk),
        late=Count("pk", filter=late & Q(strict=False)),
    )
    listed = active.annotate(at_risk=at_risk, finish_at=F("latest__finish_at"))
    listed = listed.select_related("tenant", "revision__served_model")
    jobs: list[Any] = list(listed.order_by("-at_risk", "deadline_at")[:SHOWN_JOBS])
    reasons = waiting_reasons(jobs)
    for job in jobs:
        job.waiting_reason = reasons.get(job.pk)
    return Queue(jobs=jobs, **counts)
