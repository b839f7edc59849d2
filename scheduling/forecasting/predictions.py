"""Making, keeping and refreshing jobs' predictions."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta

from django.conf import settings
from django.db.models import Exists, OuterRef
from django.utils import timezone

from scheduling.forecasting.history import lengths_for
from scheduling.forecasting.situation import Forecast, Situation
from scheduling.forecasting.speeds import Evidence
from scheduling.models import Job, ModelRevision, Prediction, WorkerStart
from scheduling.policy.bounds import Bound, Judged

_ERRORS = 200
_FURTHEST_SECONDS = 10 * 365 * 86400  # A host may report any speed.
_UPDATED = [
    "made_at",
    "finish_at",
    "finish_by",
    "calibrated",
    "source",
    "provenance",
    "basis",
    "exposure",
]


def predict_new(job: Job, situation: Situation) -> Prediction | None:
    """For a job that is not in the backlog yet. Nothing is saved."""
    evidence = situation.evidence
    if not settings.SCHEDULER_V2_ENABLED or evidence is None:
        return None
    forecast = situation.forecast(evidence, [job, *_arriving_with(job)]).get(job.pk or 0)
    if forecast is None:
        return None
    unread = Job.objects.filter(
        tenant=job.tenant_id, status=Job.Status.VALIDATING, validated_at=None
    )
    return _prediction(job, forecast, situation, evidence, _learn_bound(evidence, unread.count()))


def _arriving_with(job: Job) -> list[Job]:
    """Jobs that are validated, and so about to share the engines with it."""
    waiting = Job.objects.filter(status=Job.Status.VALIDATING, revision=job.revision_id)
    others = waiting.select_related("tenant").order_by("pk")
    return [other for other in others if other.lengths and other != job]


def note_arrival(job: Job) -> None:
    """Mark the running jobs whose first prediction could not count this one."""
    Prediction.objects.filter(
        is_first=True,
        joined=False,
        made_at__lt=job.validated_at,
        job__status=Job.Status.IN_PROGRESS,
        job__revision=job.revision_id,
    ).update(joined=True)


def keep(predictions: Sequence[Prediction]) -> None:
    """Each becomes its job's latest, and its first if it has none."""
    firsts = [
        Prediction(job_id=p.job_id, is_first=True, **{name: getattr(p, name) for name in _UPDATED})
        for p in predictions
    ]
    Prediction.objects.bulk_create(firsts, ignore_conflicts=True)
    Prediction.objects.bulk_create(
        predictions,
        update_conflicts=True,
        unique_fields=["job", "is_first"],
        update_fields=_UPDATED,
    )


def refresh_forecasts() -> None:
    """Lengths and speeds are learnt even with predictions off: promises outlive the switch."""
    running = Job.objects.filter(status=Job.Status.IN_PROGRESS)
    for revision in ModelRevision.objects.filter(pk__in=running.values("revision")):
        jobs = running.filter(revision=revision).in_bulk()
        situation = Situation.read(revision, timezone.now())
        if _relearn_lengths(jobs, situation):
            situation = Situation.read(revision, timezone.now())
        made = _predict_running(jobs, situation)
        keep(made)
        baseless = jobs.keys() - {prediction.job_id for prediction in made}
        Prediction.objects.filter(job__in=baseless, is_first=False).delete()
        Prediction.objects.filter(job__in=baseless).exclude(basis="").update(basis="")


def _learn_bound(evidence: Evidence, coming: int = 0) -> Bound:
    """`coming` counts jobs that are known to follow, but whose work is not known yet."""
    joined = Prediction.objects.filter(
        joined=True, basis=evidence.basis, job__status=Job.Status.IN_PROGRESS
    )
    return Bound.learn(judged_predictions(evidence), joined.count() + coming)


def judged_predictions(evidence: Evidence) -> list[Judged]:
    """Recent first predictions, leaving out jobs that their own money cut short or held up, and
    those during which a worker started: one outage would widen every bound after it."""
    if not evidence.basis:
        return []
    starts = WorkerStart.objects.filter(
        worker__served_model=OuterRef("job__revision__served_model"),
        started_at__range=(OuterRef("made_at"), OuterRef("job__completed_at")),
    )
    judged = Prediction.objects.filter(
        ~Exists(starts),
        is_first=True,
        basis=evidence.basis,
        job__status=Job.Status.COMPLETED,
        job__stop="",
        job__waited_for_credit=False,
    ).order_by("-pk")
    rows = judged.values_list("made_at", "finish_at", "exposure", "job__completed_at", "joined")
    return [
        Judged((predicted - made).total_seconds(), exposure, (real - made).total_seconds(), joined)
        for made, predicted, exposure, real, joined in rows[:_ERRORS]
        if real
    ]


def _relearn_lengths(jobs: dict[int, Job], situation: Situation) -> bool:
    changed = False
    for view in situation.backlog.jobs:
        if (job := jobs.get(view.id)) and job.open_requests:
            lengths = asdict(lengths_for(job, view.leased))
            if lengths != job.lengths:
                job.lengths, changed = lengths, True
                Job.objects.filter(pk=job.pk).update(lengths=lengths)
    return changed


def _predict_running(jobs: dict[int, Job], situation: Situation) -> list[Prediction]:
    evidence = situation.evidence
    if not settings.SCHEDULER_V2_ENABLED or evidence is None:
        return []
    bound = _learn_bound(evidence)
    return [
        _prediction(jobs[job_id], forecast, situation, evidence, bound)
        for job_id, forecast in situation.forecast(evidence).items()
        if job_id in jobs
    ]


def _prediction(
    job: Job, forecast: Forecast, situation: Situation, evidence: Evidence, bound: Bound
) -> Prediction:
    now, kinds = situation.now, " and ".join(map(str, evidence.fits))
    return Prediction(
        job_id=job.pk,
        is_first=False,
        made_at=now,
        finish_at=now + timedelta(seconds=min(forecast.median, _FURTHEST_SECONDS)),
        finish_by=now + timedelta(seconds=min(bound.of(*forecast), _FURTHEST_SECONDS)),
        exposure=forecast.exposure,
        calibrated=evidence.calibrated,
        source=f"speed of {kinds}; output lengths from {job.lengths['source']}",
        basis=evidence.basis,
        provenance={
            "workers": evidence.workers,
            "speeds": evidence.provenance(now),
            "lengths": job.lengths,
            "other_jobs": sum(other.id != job.pk for other in situation.backlog.jobs),
            "measured_errors": bound.evidence,
        },
    )
