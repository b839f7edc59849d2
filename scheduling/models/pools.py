"""Pooled workers, and the history of their loads."""

from django.db import models

from scheduling.models.catalog import ServedModel
from workers.pool_messages import PoolState


class PooledWorker(models.Model):
    """A worker that loads whichever of its models is due. Each model that it loads is a `Worker`
    of the same name, so leases, fencing and speeds know nothing of pools."""

    name = models.CharField(max_length=63, unique=True)

    # The dispatcher writes these, from its heartbeats.
    boot_id = models.CharField(max_length=200)
    replaced_boot_id = models.CharField(max_length=200, blank=True)
    offers = models.JSONField(default=list)  # `pool_messages.Offer`s.
    gpus = models.PositiveIntegerField(default=0)
    state = models.CharField(max_length=20, choices=[(s.value, s.value) for s in PoolState])
    model = models.ForeignKey(ServedModel, models.PROTECT, null=True, related_name="+")
    order_taken = models.PositiveBigIntegerField(default=0)
    loads = models.PositiveIntegerField(default=0)  # In this boot.
    loading_at = models.DateTimeField(null=True)  # When its last load began.
    ready_at = models.DateTimeField(null=True)  # When a load last ended well, in this boot.
    failures = models.JSONField(default=dict)  # `fleet.pools.Failure`s, by model name.
    started_at = models.DateTimeField()
    last_seen_at = models.DateTimeField()

    # Placement writes these.
    order = models.PositiveBigIntegerField(default=0)  # The number of its last `Placement`.
    wanted = models.ForeignKey(ServedModel, models.PROTECT, null=True, related_name="+")
    drain_seconds = models.FloatField(default=0)
    turns = models.JSONField(default=list)  # `fleet.pools.PlannedTurn`s.
    unloads_at = models.DateTimeField(null=True)
    planned_at = models.DateTimeField(null=True)  # Null until this boot is first placed.
    busy_at = models.DateTimeField(null=True)  # When its model last had work.
    called_at = models.DateTimeField(null=True)  # When its model last had a waiting call.

    def __str__(self) -> str:
        return self.name

    @property
    def model_names(self) -> list[str]:
        return [offer["model"] for offer in self.offers]


class ModelLoad(models.Model):
    """One time that a pooled worker held a model, from the start of its load."""

    worker = models.ForeignKey(PooledWorker, models.CASCADE, related_name="history")
    served_model = models.ForeignKey(ServedModel, models.CASCADE, related_name="+")
    engine = models.CharField(max_length=200)
    hardware = models.CharField(max_length=200)
    started_at = models.DateTimeField()
    load_seconds = models.FloatField(null=True)  # Null unless it became ready.
    ended_at = models.DateTimeField(null=True)  # Null while it is the worker's last heartbeat's.

    def __str__(self) -> str:
        return f"{self.served_model} on {self.worker}"
