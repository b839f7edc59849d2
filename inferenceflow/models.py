from django.db import models

from inferenceflow.sign_in.models import Identity
from inferenceflow.webhooks.models import Delivery, WebhookEndpoint

__all__ = ["BookCheck", "Delivery", "Identity", "WebhookEndpoint"]


class BookCheck(models.Model):
    """The result of the last reconciliation, in a table of one row."""

    ONLY = 1  # The row's primary key.

    checked_at = models.DateTimeField()
    mismatch_count = models.PositiveIntegerField()
    mismatches = models.JSONField()  # The first mismatches, as sentences.

    class Meta:
        verbose_name = verbose_name_plural = "last reconciliation"

    def __str__(self) -> str:
        return f"Reconciliation of {self.checked_at:%Y-%m-%d %H:%M:%S}"
