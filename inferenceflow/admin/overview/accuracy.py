"""Prediction accuracy: recent jobs' first predicted finish against their real one."""

import statistics
from dataclasses import asdict, dataclass

from billing.tenants import internal_tenants
from scheduling.models import Job, Prediction

RECENT_JOBS = 200


@dataclass(frozen=True, slots=True, kw_only=True)
class Finish:
    """One job's predicted and real finish, in seconds after the prediction was made."""

    job: str
    predicted: float
    real: float
    within_bound: bool


@dataclass(frozen=True, slots=True)
class Accuracy:
    finishes: list[Finish]

    @property
    def within_bound(self) -> int:
        return sum(finish.within_bound for finish in self.finishes)

    @property
    def median_error_percent(self) -> float:
        return 100 * statistics.median(abs(f.predicted - f.real) / f.real for f in self.finishes)

    @property
    def plot(self) -> list[dict[str, object]]:
        return [asdict(finish) for finish in self.finishes]


def accuracy() -> Accuracy | None:
    """Accuracy over recent completed jobs, except those that were stopped or lacked credit."""
    predictions = Prediction.objects.filter(
        is_first=True, job__status=Job.Status.COMPLETED, job__stop="", job__waited_for_credit=False
    ).exclude(job__tenant__in=internal_tenants())
    rows = predictions.order_by("-pk").values_list(
        "job__public_id", "made_at", "finish_at", "finish_by", "job__completed_at"
    )
    finishes = [
        Finish(
            job=job,
            predicted=(finish_at - made_at).total_seconds(),
            real=(completed_at - made_at).total_seconds(),
            within_bound=completed_at <= finish_by,
        )
        for job, made_at, finish_at, finish_by, completed_at in rows[:RECENT_JOBS]
        if completed_at and completed_at > made_at
    ]
    return Accuracy(finishes) if finishes else None
