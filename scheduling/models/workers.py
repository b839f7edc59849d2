"""GPU workers, and the history of their starts."""

from django.db import models
from django.utils import timezone

from scheduling.models.catalog import Adapter, ModelRevision, ServedModel
from workers.messages import Address, Feature, WorkerState


class Worker(models.Model):
    """A GPU worker, as its heartbeats describe it. Its served model's lock guards it."""

    class SlotPolicy(models.TextChoices):
        CONFIGURED = "configured"  # What the worker was started with.
        FIXED = "fixed"  # The served model's number.
        ADAPTIVE = "adaptive"

    name = models.CharField(max_length=63)
    served_model = models.ForeignKey(ServedModel, models.PROTECT, related_name="workers")
    revision = models.ForeignKey(ModelRevision, models.PROTECT, null=True, related_name="workers")
    paused = models.BooleanField(default=False, help_text="A paused worker gets no new leases.")
    hourly_cost_micro_usd = models.PositiveBigIntegerField(
        "hourly cost", null=True, blank=True, help_text="In USD. Empty for its served model's."
    )

    generation = models.PositiveIntegerField(default=0)
    boot_id = models.CharField(max_length=200, blank=True)
    sequence = models.PositiveBigIntegerField(default=0)
    state = models.CharField(
        max_length=20,
        choices=[(state.value, state.value) for state in WorkerState],
        default=WorkerState.STOPPED.value,
    )
    engine = models.CharField(max_length=200, blank=True)
    hardware = models.CharField(max_length=200, blank=True)
    configured_slots = models.PositiveIntegerField(default=0)
    slots = models.PositiveIntegerField(default=0, help_text="In force. At 0 it gets no leases.")
    # The most requests that it could run at once, given its slot ceiling and its KV cache.
    kv_limited_concurrency = models.PositiveIntegerField(default=0, db_column="reach")
    reported_slots = models.PositiveIntegerField(default=0, help_text="In its last heartbeat.")
    slot_policy = models.CharField(max_length=20, choices=SlotPolicy, default=SlotPolicy.CONFIGURED)
    slot_state = models.JSONField(null=True)  # A `SlotState`, while slots are adaptive.
    telemetry = models.JSONField(default=dict)
    features = models.JSONField(default=list)  # The `messages.Feature`s that it announces.
    # It lacks a feature that every request of its revision needs, so it gets no leases.
    is_outdated = models.BooleanField(default=False, db_default=False)
    recent_work = models.JSONField(null=True)  # A `policy.throughput.Throughput`.
    measured_at = models.DateTimeField(null=True)  # When its telemetry last changed.
    # Counts restarts and counter resets; see `WorkerSample`.
    counter_epoch = models.PositiveBigIntegerField(default=0, db_column="window")
    sampled_counters = models.JSONField(default=dict)  # Where its next sample begins.
    started_at = models.DateTimeField(null=True)
    last_seen_at = models.DateTimeField(null=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(name="one_worker_a_name", fields=["served_model", "name"])
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def has_no_output(self) -> bool:
        """Whether its model only reads, so that its speed is counted in input tokens."""
        return bool(self.revision and not self.revision.writes_text)

    @property
    def takes_images(self) -> bool:
        return Feature.IMAGES in self.features

    @property
    def adapter_rank(self) -> int:
        """The highest rank of an adapter that its engine has room for."""
        return int(self.telemetry.get("adapter_rank", 0)) * (Feature.ADAPTERS in self.features)

    def takes_adapter(self, adapter: Adapter | None) -> bool:
        missing = self.telemetry.get("missing_adapters", ())
        return adapter is None or (adapter.rank <= self.adapter_rank and adapter.pk not in missing)

    def would_reload_for(self, adapter: Adapter) -> bool:
        return Feature.ADAPTERS in self.features and adapter.rank > self.adapter_rank

    @property
    def address(self) -> Address:
        return Address(self.name, self.served_model.name)


class WorkerStart(models.Model):
    """One boot of a worker and its generation, kept so that an old boot is never taken as new."""

    worker = models.ForeignKey(Worker, models.CASCADE, related_name="starts")
    boot_id = models.CharField(max_length=200)
    generation = models.PositiveIntegerField()
    engine = models.CharField(max_length=200, blank=True)
    started_at = models.DateTimeField(default=timezone.now)
    ready_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)  # Its last heartbeat, once another has replaced it.

    class Meta:
        constraints = [
            models.UniqueConstraint(name="one_start_a_boot", fields=["worker", "boot_id"])
        ]

    def __str__(self) -> str:
        return f"{self.worker}, generation {self.generation}"
