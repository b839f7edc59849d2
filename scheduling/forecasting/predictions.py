"""Makes, stores and refreshes the predictions of when jobs will finish."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from billing.rows import update_rows
from scheduling.forecasting.history import LengthHistory
from scheduling.forecasting.pools.snapshot import PoolSnapshot
from scheduling.forecasting.prediction_errors import errors_for, read_errors
from scheduling.forecasting.scaling import ComingWorkers, coming_workers
from scheduling.forecasting.snapshot import Snapshot
from scheduling.forecasting.speeds import SpeedModel
from scheduling.locks import lock_jobs
from scheduling.models import Job, ModelRevision, Prediction
from scheduling.models.scaling import format_moment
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
    return next(iter(predict_all_new([job], snapshot)), None)


def predict_all_new(jobs: Sequence[Job], snapshot: Snapshot) -> list[Prediction]:
    """`predict_new` for jobs that arrive together, from one forecast."""
    if not settings.SCHEDULER_V2_ENABLED:
        return []
    by_id = {job.pk or 0: job for job in jobs}
    # The other validated jobs are about to share the engines with these.
    waiting = Job.objects.filter(status=Job.Status.VALIDATING, revision=snapshot.revision_id)
    others = waiting.exclude(pk__in=by_id).exclude(lengths={}).select_related("tenant")
    return _predict(by_id, [*jobs, *others.order_by("pk")], snapshot)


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
    pools = PoolSnapshot.read(timezone.now())
    for revision in ModelRevision.objects.filter(pk__in=running.values("revision")):
        jobs = running.filter(revision=revision).in_bulk()
        snapshot = Snapshot.read(revision, timezone.now(), pools=pools)
        if _relearn_lengths(jobs, snapshot):
            snapshot = Snapshot.read(revision, timezone.now(), pools=pools)
        made = _predict(jobs, [], snapshot) if settings.SCHEDULER_V2_ENABLED else []
        save_predictions(made)
        unpredicted = jobs.keys() - {prediction.job_id for prediction in made}
        Prediction.objects.filter(job__in=unpredicted, is_first=False).delete()
        Prediction.objects.filter(job__in=unpredicted).exclude(basis="").update(basis="")


def _relearn_lengths(jobs: dict[int, Job], snapshot: Snapshot) -> bool:
    history, changed = LengthHistory(), []
    for open_job in snapshot.backlog.jobs:
        if (job := jobs.get(open_job.id)) and job.requests_to_run:
            lengths = asdict(history.lengths_for(job, open_job.leased))
            if lengths != job.lengths:
                job.lengths = lengths
                changed.append(job)
    with transaction.atomic():
        lock_jobs([job.pk for job in changed])
        update_rows(changed, ["lengths"])
    return bool(changed)


def _predict(jobs: dict[int, Job], new: Sequence[Job], snapshot: Snapshot) -> list[Prediction]:
    """Predictions on the ready workers, or else on those that `autoscale` will start."""
    coming = coming_workers(snapshot, new)
    if not (speed_model := coming.speed_model if coming else snapshot.speed_model):
        return []
    made = _predictions(jobs, snapshot.forecast(speed_model, new, of=jobs), snapshot, speed_model)
    for prediction in made:
        prediction.provenance["other_jobs"] += max(0, len(new) - 1)
    return [_after_start(each, coming) for each in made] if coming else made


def _after_start(prediction: Prediction, coming: ComingWorkers) -> Prediction:
    wait = timedelta(seconds=coming.ready_in)
    prediction.finish_at += wait
    prediction.finish_by += wait
    how = "starts late, to be shared with later jobs," if coming.is_deferred else "is starting,"
    ready_at = format_moment(prediction.made_at + wait)
    prediction.source += f"; a worker {how} and should be ready at {ready_at}"
    prediction.basis = ""  # Another job may bring the start forward, which is no error of speed.
    return prediction


def _predictions(
    jobs: dict[int, Job], forecasts: dict[int, Forecast], snapshot: Snapshot, model: SpeedModel
) -> list[Prediction]:
    past = read_errors(model.basis, snapshot.now)
    return [
        _prediction(jobs[key], forecast, snapshot, model, errors_for(jobs[key].tenant_id, past))
        for key, forecast in forecasts.items()
        if not jobs[key].is_rolling  # It has no one finish to predict.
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
