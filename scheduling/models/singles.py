"""Single requests: those that came in a call of their own, not in a file."""

from django.db import models
from django.db.models import Q
from django.utils import timezone

from billing.models import ApiKey, Tenant
from scheduling.models.jobs import Job


class SingleRequest(models.Model):
    """One line of a rolling job, with its own id, deadline and status.

    It runs as a `Request` and ends as an `Outcome`, like any line. Their `custom_id` is its id.
    """

    class Status(models.TextChoices):
        OPEN = "open"
        UNSENT = "unsent"  # Answered and charged, but the call that waits has yet to take it.
        ANSWERED = "answered"
        FAILED = "failed"
        CANCELLED = "cancelled"

    public_id = models.TextField()
    tenant = models.ForeignKey(
        Tenant, models.DO_NOTHING, db_constraint=False, db_index=False, related_name="+"
    )
    job = models.ForeignKey(Job, models.DO_NOTHING, db_constraint=False, related_name="singles")
    line = models.PositiveIntegerField()
    request_id = models.BigIntegerField()  # Of its `Request`, while it is open.
    status = models.CharField(max_length=20, choices=Status, default=Status.OPEN)
    is_repriced = models.BooleanField(default=False)  # It was late.
    echoed = models.TextField(blank=True)  # JSON: the parameters that a Response repeats.

    # These distinguish a retried call from a new one.
    idempotency_key = models.CharField(max_length=255, blank=True)
    digest = models.BinaryField()
    retry_count = models.PositiveIntegerField(default=0)  # The SDK's, in its latest call.
    calls = models.PositiveIntegerField(default=1)  # Only the latest cancels it by hanging up.

    created_at = models.DateTimeField()
    deadline_at = models.DateTimeField()
    # When it fails if it is open, is refunded if it is unsent, and is deleted otherwise.
    expires_at = models.DateTimeField(db_index=True)
    keep_for = models.DurationField()  # After it has ended.

    class Meta:
        indexes = [models.Index(name="singles_by_body", fields=["digest", "id"])]
        constraints = [
            models.UniqueConstraint(name="one_single_an_id", fields=["public_id"]),
            models.UniqueConstraint(
                name="one_single_an_idempotency_key",
                fields=["tenant", "idempotency_key"],
                condition=~Q(idempotency_key=""),
            ),
        ]

    def __str__(self) -> str:
        return self.public_id


class UnansweredCall(models.Model):
    """An SDK's call that was refused or hung up. Its retry must not take an equal call's answer."""

    api_key = models.ForeignKey(
        ApiKey, models.DO_NOTHING, db_constraint=False, db_index=False, related_name="+"
    )
    digest = models.BinaryField()
    retry_count = models.PositiveIntegerField()
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        indexes = [models.Index(name="unanswered_by_body", fields=["digest"])]

    def __str__(self) -> str:
        return f"unanswered call {self.pk}"
