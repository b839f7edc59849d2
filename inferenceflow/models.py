from django.contrib.messages.storage.cookie import MessageDecoder, MessageEncoder
from django.db import models
from django.utils import timezone

from inferenceflow.sign_in.models import Identity
from inferenceflow.webhooks.models import Delivery, WebhookEndpoint

__all__ = ["BookCheck", "Delivery", "Identity", "SentForm", "WebhookEndpoint"]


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


class SentForm(models.Model):
    """The outcome of an admin form, which a repeat of it gets too. None of its values is kept."""

    fingerprint = models.CharField(max_length=64, primary_key=True)
    location = models.TextField()  # Where it redirected to.
    messages = models.JSONField(encoder=MessageEncoder, decoder=MessageDecoder)
    sent_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return f"Form sent at {self.sent_at:%Y-%m-%d %H:%M:%S}"
