"""What workers measured. A missing measurement is null, never 0."""

from django.db import models

from scheduling.models.catalog import ModelRevision
from scheduling.models.jobs import Job
from scheduling.models.workers import Worker


class WorkerSample(models.Model):
    """What a worker did between two heartbeats, and its gauges at the second."""

    worker = models.ForeignKey(Worker, models.CASCADE, related_name="samples", db_index=False)
    generation = models.PositiveIntegerField()
    # Counts the worker's restarts and counter resets. No sample spans two epochs.
    counter_epoch = models.PositiveBigIntegerField(db_column="window")
    revision = models.ForeignKey(
        ModelRevision, models.PROTECT, related_name="samples", db_index=False
    )
    engine = models.CharField(max_length=200)
    hardware = models.CharField(max_length=200)
    slots = models.PositiveIntegerField()
    ended_at = models.DateTimeField()

    # Differences of `workers.messages.Counters`, which says what each means.
    seconds = models.FloatField()
    busy_seconds = models.FloatField(null=True)
    overlap_seconds = models.FloatField(null=True)
    request_seconds = models.FloatField(null=True)
    steps = models.FloatField(null=True)
    input_tokens = models.PositiveBigIntegerField(null=True)
    cached_tokens = models.PositiveBigIntegerField(null=True)
    output_tokens = models.PositiveBigIntegerField(null=True)
    preemptions = models.PositiveBigIntegerField(null=True)

    in_flight = models.PositiveIntegerField(null=True)
    running = models.PositiveIntegerField(null=True)
    waiting = models.PositiveIntegerField(null=True)
    kv_usage = models.FloatField("KV usage", null=True)
    gpu_utilization = models.FloatField("GPU utilisation", null=True)
    gpu_memory_used_bytes = models.PositiveBigIntegerField("GPU memory used", null=True)
    gpu_memory_total_bytes = models.PositiveBigIntegerField("GPU memory", null=True)
    gpu_power_watts = models.FloatField("GPU watts", null=True)

    class Meta:
        indexes = [
            models.Index(name="samples_of_a_worker", fields=["worker", "ended_at"]),
            models.Index(name="samples_of_a_revision", fields=["revision", "ended_at"]),
        ]

    def __str__(self) -> str:
        return f"{self.worker} until {self.ended_at:%Y-%m-%d %H:%M:%S}"

    @property
    def idle_seconds(self) -> float | None:
        return None if self.busy_seconds is None else max(0.0, self.seconds - self.busy_seconds)


class RequestTrace(models.Model):
    """When one accepted request passed each stage. It holds no prompt, output or credential."""

    job = models.ForeignKey(Job, models.CASCADE, db_constraint=False, related_name="traces")
    line = models.PositiveIntegerField()
    worker = models.ForeignKey(
        Worker, models.CASCADE, db_constraint=False, db_index=False, related_name="traces"
    )
    generation = models.PositiveIntegerField()
    status_code = models.PositiveSmallIntegerField()
    input_tokens = models.PositiveIntegerField()
    output_tokens = models.PositiveIntegerField()

    leased_at = models.DateTimeField()
    settled_at = models.DateTimeField(db_index=True)
    # Seconds on the worker's monotonic clock: comparable only within one worker's generation.
    taken = models.FloatField(null=True)
    started = models.FloatField(null=True)
    finished = models.FloatField(null=True)

    def __str__(self) -> str:
        return f"line {self.line} of {self.job}"
