"""What forecasts and promises store: fitted speeds, predictions and the reserved share."""

from django.db import models

from scheduling.models.catalog import ModelRevision, ServedModel
from scheduling.models.jobs import Job


class SpeedFit(models.Model):
    """The speed fitted to the samples of one revision, engine and hardware: valid only there."""

    revision = models.ForeignKey(ModelRevision, models.CASCADE, related_name="+")
    engine = models.CharField(max_length=200)
    hardware = models.CharField(max_length=200)
    speed = models.JSONField()  # A `policy.speed.Speed`.
    slowness = models.JSONField(default=dict, db_default={})  # By worker id; see `KindSpeed`.
    samples = models.PositiveIntegerField()
    busy_seconds = models.FloatField()
    input_tokens = models.PositiveBigIntegerField(default=0)
    output_tokens = models.PositiveBigIntegerField()
    newest_sample_at = models.DateTimeField()

    class Meta:
        constraints = [
            models.UniqueConstraint(name="one_fit", fields=["revision", "engine", "hardware"])
        ]

    def __str__(self) -> str:
        return f"{self.engine} on {self.hardware}"


class Prediction(models.Model):
    """A predicted finish. A job keeps its latest, and its first to compare with the real finish."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="predictions")
    is_first = models.BooleanField()
    made_at = models.DateTimeField()
    finish_at = models.DateTimeField()  # The median.
    finish_by = models.DateTimeField()  # The 95% bound.
    # Seconds by which later arrivals could delay the job.
    contention_delay = models.FloatField(default=0, db_column="exposure")
    calibrated = models.BooleanField()
    source = models.TextField()
    provenance = models.JSONField()
    # A key shared by predictions made from enough samples of the same kinds of worker. Errors are
    # comparable only within one basis.
    basis = models.CharField(max_length=64, blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(name="first_and_latest", fields=["job", "is_first"])]
        indexes = [
            models.Index(
                name="first_predictions", fields=["basis", "id"], condition=models.Q(is_first=True)
            )
        ]

    def __str__(self) -> str:
        return f"{self.job} at {self.finish_at:%Y-%m-%d %H:%M:%S}"


class PromiseShare(models.Model):
    """Seconds by which dispatch is behind the promises' reserved share; negative if ahead."""

    served_model = models.OneToOneField(ServedModel, models.CASCADE, primary_key=True)
    owed_seconds = models.FloatField(default=0)
    # What protecting promises has cost so far, in estimated seconds of one worker.
    held_seconds = models.FloatField(default=0, db_default=0)
    aborted_seconds = models.FloatField(default=0, db_default=0)
    aborted_requests = models.PositiveBigIntegerField(default=0, db_default=0)
    held_at = models.DateTimeField(null=True)  # The last pass, if it held work off a worker.

    def __str__(self) -> str:
        return f"Promises on {self.served_model}"
