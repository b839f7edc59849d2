"""Reads the errors of earlier first predictions, from which `policy.bounds` learns its bounds."""

from dataclasses import dataclass
from typing import Self

from django.db.models import Exists, OuterRef

from scheduling.models import Job, Prediction, WorkerStart
from scheduling.policy.bounds import Bound, PastPrediction
from scheduling.policy.lengths import SURPRISE_RATIO

_MAX_ERRORS = 200


@dataclass(frozen=True, slots=True)
class PredictionErrors:
    # A prediction whose outputs were far longer than expected counts only for the tenant given.
    past: list[tuple[PastPrediction, int | None]]
    joined_now: int

    @classmethod
    def read(cls, basis: str) -> Self:
        joined = Prediction.objects.filter(
            joined=True, basis=basis, job__status=Job.Status.IN_PROGRESS
        )
        return cls(_read_past(basis) if basis else [], joined.count())

    def bound_for(self, tenant_id: int, coming: int = 0) -> Bound:
        """The tenant's bound. `coming` counts jobs that are submitted but not validated yet."""
        history = [each for each, only in self.past if only in (None, tenant_id)]
        return Bound.learn(history, self.joined_now + coming)


def _read_past(basis: str) -> list[tuple[PastPrediction, int | None]]:
    """Completed jobs' first predictions. Jobs that credit stopped or delayed are left out, as are
    those during which a worker started: one outage would widen every later bound."""
    starts = WorkerStart.objects.filter(
        worker__served_model=OuterRef("job__revision__served_model"),
        started_at__range=(OuterRef("made_at"), OuterRef("job__completed_at")),
    )
    firsts = Prediction.objects.filter(
        ~Exists(starts),
        is_first=True,
        basis=basis,
        job__status=Job.Status.COMPLETED,
        job__stop="",
        job__waited_for_credit=False,
    ).order_by("-pk")
    rows = firsts.values(
        "made_at",
        "finish_at",
        "contention_delay",
        "joined",
        "provenance__lengths__mean",
        "job__completed_at",
        "job__tenant",
        "job__answered_requests",
        "job__output_tokens",
    )
    found = []
    for row in rows[:_MAX_ERRORS]:
        if completed_at := row["job__completed_at"]:
            median = (row["finish_at"] - row["made_at"]).total_seconds()
            real = (completed_at - row["made_at"]).total_seconds()
            expected = row["job__answered_requests"] * row["provenance__lengths__mean"]
            is_surprising = row["job__output_tokens"] > SURPRISE_RATIO * expected
            past = PastPrediction(median, row["contention_delay"], real, row["joined"])
            found.append((past, row["job__tenant"] if is_surprising else None))
    return found
