"""Making, keeping and refreshing jobs' predictions."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta
from functools import cache

from django.conf import settings
from django.utils import timezone

from scheduling.forecasting.history import lengths_for
from scheduling.forecasting.prediction_errors import PredictionErrors
from scheduling.forecasting.snapshot import Forecast, Snapshot
from scheduling.forecasting.speeds import SpeedModel
from scheduling.models import Job, ModelRevision, Prediction
from scheduling.policy.bounds import Bound, cap_at_deadline

_FURTHEST_SECONDS = 10 * 365 * 86400  # A host may report any speed.
_UPDATED = [
    "made_at",
    "finish_at",
    "finish_by",
    "calibrated",
    "source",
    "provenance",
    "basis",
    "contention_delay",
]


def predict_new(job: Job, snapshot: Snapshot) -> Prediction | None:
    """For a job that is not in the backlog yet. Nothing is saved."""
    speed_model = snapshot.speed_model
    if not settings.SCHEDULER_V2_ENABLED or speed_model is None:
        return None
    forecast = snapshot.forecast(speed_model, [job, *_arriving_with(job)]).get(job.pk or 0)
    if forecast is None:
        return None
    unread = Job.objects.filter(
        tenant=job.tenant_id, status=Job.Status.VALIDATING, validated_at=None
    )
    bound = PredictionErrors.read(speed_model.basis).bound_for(job.tenant_id, unread.count())
    return _prediction(job, forecast, snapshot, speed_model, bound)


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


def save_predictions(predictions: Sequence[Prediction]) -> None:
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
        snapshot = Snapshot.read(revision, timezone.now())
        if _relearn_lengths(jobs, snapshot):
            snapshot = Snapshot.read(revision, timezone.now())
        made = _predict_running(jobs, snapshot)
        save_predictions(made)
        baseless = jobs.keys() - {prediction.job_id for prediction in made}
        Prediction.objects.filter(job__in=baseless, is_first=False).delete()
        Prediction.objects.filter(job__in=baseless).exclude(basis="").update(basis="")


def _relearn_lengths(jobs: dict[int, Job], snapshot: Snapshot) -> bool:
    changed = False
    for view in snapshot.backlog.jobs:
        if (job := jobs.get(view.id)) and job.requests_to_run:
            lengths = asdict(lengths_for(job, view.leased))
            if lengths != job.lengths:
                job.lengths, changed = lengths, True
                Job.objects.filter(pk=job.pk).update(lengths=lengths)
    return changed


def _predict_running(jobs: dict[int, Job], snapshot: Snapshot) -> list[Prediction]:
    speed_model = snapshot.speed_model
    if not settings.SCHEDULER_V2_ENABLED or speed_model is None:
        return []
    bound_for = cache(PredictionErrors.read(speed_model.basis).bound_for)
    return [
        _prediction(
            jobs[job_id], forecast, snapshot, speed_model, bound_for(jobs[job_id].tenant_id)
        )
        for job_id, forecast in snapshot.forecast(speed_model).items()
        if job_id in jobs
    ]


def _prediction(
    job: Job, forecast: Forecast, snapshot: Snapshot, speed_model: SpeedModel, bound: Bound
) -> Prediction:
    now, kinds = snapshot.now, " and ".join(map(str, speed_model.fits))
    copying = job.open_repeats * speed_model.capacity.overhead.handling
    forecast = forecast._replace(median=max(forecast.median, copying))
    latest = bound.of(*forecast)
    if job.strict:
        latest = cap_at_deadline(latest, forecast.median, (job.deadline_at - now).total_seconds())
    return Prediction(
        job_id=job.pk,
        is_first=False,
        made_at=now,
        finish_at=now + timedelta(seconds=min(forecast.median, _FURTHEST_SECONDS)),
        finish_by=now + timedelta(seconds=min(latest, _FURTHEST_SECONDS)),
        contention_delay=forecast.contention_delay,
        calibrated=speed_model.calibrated,
        source=f"speed of {kinds}; output lengths from {job.lengths['source']}",
        basis=speed_model.basis,
        provenance={
            "workers": speed_model.workers,
            "speeds": speed_model.provenance(now),
            "lengths": job.lengths,
            "other_jobs": sum(other.id != job.pk for other in snapshot.backlog.jobs),
            "measured_errors": bound.evidence,
        },
    )
