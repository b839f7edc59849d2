from django.db import models

from scheduling.models.catalog import ModelRevision, ServedModel
from scheduling.models.jobs import Job


class SpeedFit(models.Model):
    """The speed of one kind of worker. Evidence counts only for what produced it."""

    revision = models.ForeignKey(ModelRevision, models.CASCADE, related_name="+")
    engine = models.CharField(max_length=200)
    hardware = models.CharField(max_length=200)
    speed = models.JSONField()  # A `policy.speed.Speed`.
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
    """A job keeps its first one, to be held against its real finish, and its latest."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="predictions")
    is_first = models.BooleanField()
    made_at = models.DateTimeField()
    finish_at = models.DateTimeField()  # The median.
    finish_by = models.DateTimeField()  # The 95% bound.
    contention_delay = models.FloatField(
        default=0, db_column="exposure"
    )  # Seconds that later jobs could cost it.
    joined = models.BooleanField(default=False)  # A job that it could not count came while it ran.
    calibrated = models.BooleanField()
    source = models.TextField()
    provenance = models.JSONField()
    # The same for predictions that rest on enough evidence from the same kinds of worker. Only
    # their errors say anything of each other.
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
    """How far dispatch is behind the promises' share of a served model, or ahead of it."""

    served_model = models.OneToOneField(ServedModel, models.CASCADE, primary_key=True)
    owed_seconds = models.FloatField(default=0)

    def __str__(self) -> str:
        return f"Promises on {self.served_model}"
