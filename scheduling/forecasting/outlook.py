"""A served model's backlog in seconds of one worker, for the capacity planner."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from django.utils import timezone

from scheduling.execution.demand import read_backlog
from scheduling.execution.flight import in_flight
from scheduling.forecasting.speeds import evidence_of
from scheduling.models import ServedModel


@dataclass(frozen=True, slots=True)
class DueWork:
    deadline: datetime
    worker_seconds: float
    promised: bool
    shortest_seconds: float  # What no number of workers can beat.


def backlog(model: ServedModel) -> list[DueWork] | None:
    """None if there is work whose speed is not known. Workers that have stopped still tell it."""
    now, flight, due = timezone.now(), in_flight(model), []
    for revision in model.revisions.all():
        if not (jobs := read_backlog(model, revision.pk, flight, now).jobs):
            continue
        evidence = evidence_of(list(revision.workers.all()), now)
        if evidence is None:
            return None
        capacity = evidence.capacity
        due += [
            DueWork(
                deadline=now + timedelta(seconds=job.time_left),
                worker_seconds=evidence.workers * job.requests * job.request_seconds(capacity),
                promised=job.promised,
                shortest_seconds=job.lengths.longest * capacity.step,
            )
            for job in jobs
        ]
    return due
