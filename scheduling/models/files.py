import secrets

from django.db import models
from django.utils import timezone

from billing.models import Tenant


def new_file_id() -> str:
    return f"file-{secrets.token_hex(12)}"


class StoredFile(models.Model):
    """An uploaded or result file. Deleting it removes its bytes; the row stays for its jobs."""

    class Purpose(models.TextChoices):
        BATCH = "batch"
        BATCH_OUTPUT = "batch_output"

    public_id = models.CharField(max_length=40, unique=True, default=new_file_id)
    tenant = models.ForeignKey(Tenant, models.PROTECT, related_name="files")
    purpose = models.CharField(max_length=20, choices=Purpose)
    filename = models.CharField(max_length=255)
    size_bytes = models.PositiveBigIntegerField()
    storage_name = models.CharField(max_length=255, blank=True)  # Empty once the bytes are gone.
    created_at = models.DateTimeField(default=timezone.now)
    expires_at = models.DateTimeField(null=True)
    deleted_at = models.DateTimeField(null=True)

    class Meta:
        indexes = [
            models.Index(
                name="files_with_bytes",
                fields=["deleted_at", "expires_at"],
                condition=~models.Q(storage_name=""),
            )
        ]

    def __str__(self) -> str:
        return self.public_id
