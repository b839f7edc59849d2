"""How earlier first predictions fared, and the bounds that follow from them."""

from dataclasses import dataclass
from typing import Self

from django.db.models import Exists, OuterRef

from scheduling.models import Job, Prediction, WorkerStart
from scheduling.policy.bounds import Bound, PastPrediction
from scheduling.policy.lengths import SURPRISE_RATIO

_ERRORS = 200


@dataclass(frozen=True, slots=True)
class PredictionErrors:
    # Each with the tenant that it alone counts for, if its answers were far longer than expected.
    judged: list[tuple[PastPrediction, int | None]]
    joined_now: int

    @classmethod
    def read(cls, basis: str) -> Self:
        joined = Prediction.objects.filter(
            joined=True, basis=basis, job__status=Job.Status.IN_PROGRESS
        )
        return cls(_judged(basis) if basis else [], joined.count())

    def bound_for(self, tenant_id: int, coming: int = 0) -> Bound:
        """`coming` counts jobs that are known to follow, but whose work is not known yet."""
        history = [judged for judged, only in self.judged if only in (None, tenant_id)]
        return Bound.learn(history, self.joined_now + coming)


def _judged(basis: str) -> list[tuple[PastPrediction, int | None]]:
    """Leaves out jobs that their own money cut short or held up, and those during which a worker
    started: one outage would widen every bound after it."""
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
    for row in rows[:_ERRORS]:
        if completed_at := row["job__completed_at"]:
            median = (row["finish_at"] - row["made_at"]).total_seconds()
            real = (completed_at - row["made_at"]).total_seconds()
            expected = row["job__answered_requests"] * row["provenance__lengths__mean"]
            only = (
                row["job__tenant"]
                if row["job__output_tokens"] > SURPRISE_RATIO * expected
                else None
            )
            found.append(
                (PastPrediction(median, row["contention_delay"], real, row["joined"]), only)
            )
    return found
