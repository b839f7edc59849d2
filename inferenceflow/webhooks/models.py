import base64
import secrets

from django.db import models
from django.db.models import Q
from django.utils import timezone

from billing.models import Tenant


def new_endpoint_id() -> str:
    return f"we_{secrets.token_hex(12)}"


def new_event_id() -> str:
    return f"evt_{secrets.token_hex(12)}"


def new_signing_secret() -> str:
    return f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"


class WebhookEndpoint(models.Model):
    """A tenant's webhook URL. Deletion keeps the row, so its id still works as a page cursor."""

    public_id = models.CharField(max_length=40, unique=True, default=new_endpoint_id)
    tenant = models.ForeignKey(Tenant, models.PROTECT, related_name="+")
    name = models.CharField(max_length=256)
    url = models.CharField(max_length=2048)
    event_types = models.JSONField()
    secret = models.CharField(max_length=100, default=new_signing_secret)
    old_secret = models.CharField(max_length=100, blank=True)
    old_secret_expires_at = models.DateTimeField(null=True)
    created_at = models.DateTimeField(default=timezone.now)
    updated_at = models.DateTimeField(default=timezone.now)
    disabled_at = models.DateTimeField(null=True)  # It answered 410.
    deleted_at = models.DateTimeField(null=True)
    last_error = models.CharField(max_length=200, blank=True)

    def __str__(self) -> str:
        return self.public_id

    @property
    def signing_secrets(self) -> list[str]:
        overlaps = self.old_secret_expires_at and self.old_secret_expires_at > timezone.now()
        return [self.secret, self.old_secret] if overlaps else [self.secret]


class Delivery(models.Model):
    """The delivery of one event to one endpoint, with its retry state."""

    endpoint = models.ForeignKey(WebhookEndpoint, models.PROTECT, related_name="deliveries")
    event_id = models.CharField(max_length=40, default=new_event_id)
    event_type = models.CharField(max_length=40)
    batch_id = models.CharField("batch or response", max_length=40)
    created_at = models.DateTimeField(default=timezone.now)
    attempts = models.PositiveSmallIntegerField(default=0)
    next_attempt_at = models.DateTimeField(null=True, default=timezone.now)  # Null once it ends.
    delivered_at = models.DateTimeField(null=True)
    last_error = models.CharField(max_length=200, blank=True)

    class Meta:
        verbose_name = "webhook delivery"
        verbose_name_plural = "webhook deliveries"
        indexes = [
            models.Index(
                name="deliveries_to_make",
                fields=["next_attempt_at"],
                condition=Q(next_attempt_at__isnull=False),
            ),
            models.Index(
                name="deliveries_by_endpoint",
                fields=["endpoint", "next_attempt_at", "id"],
                condition=Q(next_attempt_at__isnull=False),
            ),
        ]

    def __str__(self) -> str:
        return f"{self.event_id} to {self.endpoint}"
