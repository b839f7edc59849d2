from django.db import models
from django.utils import timezone

from scheduling.models.catalog import ServedModel
from workers.messages import Address, replica_names


class Host(models.Model):
    """An untrusted machine, with a restricted Redis user for its one worker or its replicas."""

    name = models.CharField(max_length=63, unique=True)  # Also its worker's, without replicas.
    served_model = models.ForeignKey(ServedModel, models.PROTECT, related_name="hosts")
    password_digest = models.CharField(max_length=64)  # SHA-256, as Redis stores it.
    max_slots = models.PositiveIntegerField()
    replicas = models.PositiveIntegerField(null=True)  # How many workers may share its user.
    # For a pooled host, the names of all the served models that it may load.
    pool_models = models.JSONField(null=True)
    issued_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.name

    @property
    def worker_names(self) -> list[str]:
        return replica_names(self.name, self.replicas)

    @property
    def model_names(self) -> list[str]:
        return list(self.pool_models or [self.served_model.name])

    @property
    def addresses(self) -> list[Address]:
        return [Address(name, model) for name in self.worker_names for model in self.model_names]
