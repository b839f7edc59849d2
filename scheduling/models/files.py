import secrets

from django.db import models
from django.utils import timezone

from billing.models import Tenant


def new_file_id() -> str:
    return f"file-{secrets.token_hex(12)}"


def new_upload_id() -> str:
    return f"upload_{secrets.token_hex(12)}"


class StoredFile(models.Model):
    """An uploaded or result file. Deleting it removes its bytes; the row stays for its jobs."""

    class Purpose(models.TextChoices):
        BATCH = "batch"
        BATCH_OUTPUT = "batch_output"
        # For an image or a PDF, which requests name by its id. The two mean the same here.
        VISION = "vision"
        USER_DATA = "user_data"

    UPLOAD_PURPOSES = [Purpose.BATCH.value, Purpose.VISION.value, Purpose.USER_DATA.value]

    public_id = models.CharField(max_length=40, unique=True, default=new_file_id)
    tenant = models.ForeignKey(Tenant, models.PROTECT, related_name="files")
    purpose = models.CharField(max_length=20, choices=Purpose)
    filename = models.CharField(max_length=255)
    size_bytes = models.PositiveBigIntegerField()
    storage_name = models.CharField(max_length=255, blank=True)  # Empty once the bytes are gone.
    created_at = models.DateTimeField(default=timezone.now)
    expires_at = models.DateTimeField(null=True)
    deleted_at = models.DateTimeField(null=True)
    # If set, this is only a part of a file, and the Files API does not show it.
    part_of = models.ForeignKey("Upload", models.PROTECT, null=True, related_name="parts")
    # If set, this holds decoded images of that job, and is not shown either.
    images_of = models.ForeignKey("Job", models.PROTECT, null=True, related_name="image_packs")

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


class Upload(models.Model):
    """A file that is being sent in parts. Its row lock guards its status and its parts."""

    class Status(models.TextChoices):
        PENDING = "pending"
        COMPLETED = "completed"
        CANCELLED = "cancelled"
        EXPIRED = "expired"

    public_id = models.CharField(max_length=40, unique=True, default=new_upload_id)
    tenant = models.ForeignKey(Tenant, models.PROTECT, related_name="uploads")
    filename = models.CharField(max_length=255)
    size_bytes = models.PositiveBigIntegerField()
    purpose = models.CharField(max_length=20, default="batch", db_default="batch")
    file_expires_after = models.DurationField(null=True)
    created_at = models.DateTimeField(default=timezone.now)
    expires_at = models.DateTimeField(db_index=True)
    cancelled_at = models.DateTimeField(null=True)
    file = models.OneToOneField(StoredFile, models.PROTECT, null=True, related_name="+")
    # Of the part ids that completed it, to tell a repeated call from a different one.
    parts_digest = models.CharField(max_length=64, blank=True)

    def __str__(self) -> str:
        return self.public_id

    @property
    def status(self) -> Status:
        if self.file_id:
            return Upload.Status.COMPLETED
        if self.cancelled_at:
            return Upload.Status.CANCELLED
        return Upload.Status.PENDING if timezone.now() < self.expires_at else Upload.Status.EXPIRED
