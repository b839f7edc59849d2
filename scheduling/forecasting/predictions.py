"""Makes, stores and refreshes the predictions of when jobs will finish."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta

from django.conf import settings
from django.utils import timezone

from scheduling.forecasting.history import lengths_for
from scheduling.forecasting.prediction_errors import errors_for, read_errors
from scheduling.forecasting.snapshot import Snapshot
from scheduling.forecasting.speeds import SpeedModel
from scheduling.models import Job, ModelRevision, Prediction
from scheduling.policy.bounds import Forecast, conformal_margin

_MAX_SECONDS = 10 * 365 * 86400  # A cap, since a host may report any speed.
_FIELDS = [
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
    """An unsaved prediction for a job that is not in the backlog yet, if one can be made."""
    speed_model = snapshot.speed_model
    if not settings.SCHEDULER_V2_ENABLED or speed_model is None:
        return None
    forecast = snapshot.forecast(speed_model, [job, *_arriving_with(job)]).get(job.pk or 0)
    if forecast is None:
        return None
    errors = errors_for(job.tenant_id, read_errors(speed_model.basis, snapshot.now))
    return _prediction(job, forecast, snapshot, speed_model, errors)


def _arriving_with(job: Job) -> list[Job]:
    """The other validated jobs, which are about to share the engines with this one."""
    waiting = Job.objects.filter(status=Job.Status.VALIDATING, revision=job.revision_id)
    others = waiting.select_related("tenant").order_by("pk")
    return [other for other in others if other.lengths and other != job]


def save_predictions(predictions: Sequence[Prediction]) -> None:
    """Stores each prediction as its job's latest, and also as its first if it has none."""
    firsts = [
        Prediction(job_id=p.job_id, is_first=True, **{name: getattr(p, name) for name in _FIELDS})
        for p in predictions
    ]
    Prediction.objects.bulk_create(firsts, ignore_conflicts=True)
    Prediction.objects.bulk_create(
        predictions,
        update_conflicts=True,
        unique_fields=["job", "is_first"],
        update_fields=_FIELDS,
    )


def refresh_forecasts() -> None:
    """Updates running jobs' predictions. Lengths and speeds are learnt even with predictions
    switched off, since promises made before the switch still need them."""
    running = Job.objects.filter(status=Job.Status.IN_PROGRESS)
    for revision in ModelRevision.objects.filter(pk__in=running.values("revision")):
        jobs = running.filter(revision=revision).in_bulk()
        snapshot = Snapshot.read(revision, timezone.now())
        if _relearn_lengths(jobs, snapshot):
            snapshot = Snapshot.read(revision, timezone.now())
        made = _predict_running(jobs, snapshot)
        save_predictions(made)
        unpredicted = jobs.keys() - {prediction.job_id for prediction in made}
        Prediction.objects.filter(job__in=unpredicted, is_first=False).delete()
        Prediction.objects.filter(job__in=unpredicted).exclude(basis="").update(basis="")


def _relearn_lengths(jobs: dict[int, Job], snapshot: Snapshot) -> bool:
    changed = False
    for open_job in snapshot.backlog.jobs:
        if (job := jobs.get(open_job.id)) and job.requests_to_run:
            lengths = asdict(lengths_for(job, open_job.leased))
            if lengths != job.lengths:
                job.lengths, changed = lengths, True
                Job.objects.filter(pk=job.pk).update(lengths=lengths)
    return changed


def _predict_running(jobs: dict[int, Job], snapshot: Snapshot) -> list[Prediction]:
    speed_model = snapshot.speed_model
    if not settings.SCHEDULER_V2_ENABLED or speed_model is None:
        return []
    past = read_errors(speed_model.basis, snapshot.now)
    return [
        _prediction(job, forecast, snapshot, speed_model, errors_for(job.tenant_id, past))
        for job_id, forecast in snapshot.forecast(speed_model).items()
        if (job := jobs.get(job_id))
    ]


def _prediction(
    job: Job, forecast: Forecast, snapshot: Snapshot, speed_model: SpeedModel, errors: list[float]
) -> Prediction:
    now, kinds = snapshot.now, " and ".join(map(str, speed_model.fits))
    copying = job.open_repeats * speed_model.capacity.overhead.handling
    forecast = forecast._replace(median=max(forecast.median, copying))
    margin, time_left = conformal_margin(errors), (job.deadline_at - now).total_seconds()
    latest = forecast.bound_of_promise(margin, time_left) if job.strict else forecast.bound(margin)
    return Prediction(
        job_id=job.pk,
        is_first=False,
        made_at=now,
        finish_at=now + timedelta(seconds=min(forecast.median, _MAX_SECONDS)),
        finish_by=now + timedelta(seconds=min(latest, _MAX_SECONDS)),
        contention_delay=forecast.contention_delay,
        calibrated=speed_model.calibrated,
        source=f"speed of {kinds}; output lengths from {job.lengths['source']}",
        basis=speed_model.basis,
        provenance={
            "workers": speed_model.workers,
            "speeds": speed_model.provenance(now),
            "lengths": job.lengths,
            "other_jobs": sum(other.id != job.pk for other in snapshot.backlog.jobs),
            "measured_errors": len(errors),
        },
    )
