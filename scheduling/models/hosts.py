from django.db import models
from django.utils import timezone

from scheduling.models.catalog import ServedModel
from workers.messages import Address


class Host(models.Model):
    """An untrusted machine, with a restricted Redis user for its one worker."""

    name = models.CharField(max_length=63, unique=True)  # Also its worker's name.
    served_model = models.ForeignKey(ServedModel, models.PROTECT, related_name="hosts")
    password_digest = models.CharField(max_length=64)  # SHA-256, as Redis stores it.
    max_slots = models.PositiveIntegerField()
    issued_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return self.name

    @property
    def address(self) -> Address:
        return Address(self.name, self.served_model.name)
