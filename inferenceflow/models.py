from django.db import models

from inferenceflow.sign_in.models import Identity
from inferenceflow.webhooks.models import Delivery, WebhookEndpoint

__all__ = ["BookCheck", "Delivery", "Identity", "WebhookEndpoint"]


class BookCheck(models.Model):
    """The last reconciliation."""

    ONLY = 1

    checked_at = models.DateTimeField()
    mismatch_count = models.PositiveIntegerField()
    mismatches = models.JSONField()  # The first of them, as sentences.

    class Meta:
        verbose_name = verbose_name_plural = "last reconciliation"

    def __str__(self) -> str:
        return f"Reconciliation of {self.checked_at:%Y-%m-%d %H:%M:%S}"
