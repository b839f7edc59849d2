"""A job's lines. Each is a `Request` until it ends, then an `Outcome`, and never both.

These tables take thousands of rows a second, so they have only the indexes that are read, and no
foreign key constraints, which would cost a lookup for each row.
"""

from django.db import models
from django.db.models import Q

from scheduling.models.files import StoredFile
from scheduling.models.jobs import Job
from scheduling.models.workers import Worker


class Lease(models.Model):
    """Some requests of one job, given to one generation of a worker until `expires_at`."""

    worker = models.ForeignKey(Worker, models.PROTECT, related_name="leases")
    generation = models.PositiveIntegerField()
    job = models.ForeignKey(Job, models.PROTECT, related_name="leases")
    priority = models.PositiveSmallIntegerField()
    started = models.BooleanField(default=False)  # A heartbeat has listed it.
    last_prefix = models.BinaryField(default=b"")  # Its worker gets the rest of that group.
    created_at = models.DateTimeField()
    expires_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"lease {self.pk}"


class PromptPrefix(models.Model):
    """Token ids with which several of a job's prompts start."""

    job = models.ForeignKey(Job, models.DO_NOTHING, db_constraint=False, related_name="+")
    token_ids = models.BinaryField()  # A list, as MessagePack.

    def __str__(self) -> str:
        return f"prefix {self.pk} of {self.job}"


class Attachment(models.Model):
    """An image or a PDF that some of a job's requests name, decoded and stored once."""

    job = models.ForeignKey(
        Job, models.DO_NOTHING, db_constraint=False, db_index=False, related_name="+"
    )
    digest = models.BinaryField()  # Of its base64, or of its file's id.
    pack = models.ForeignKey(
        StoredFile, models.DO_NOTHING, db_constraint=False, db_index=False, related_name="+"
    )
    entries = models.JSONField()  # A `media.packs.Entry` for each page.

    class Meta:
        constraints = [models.UniqueConstraint(name="one_attachment", fields=["job", "digest"])]

    def __str__(self) -> str:
        return f"attachment {self.pk} of {self.job}"


class RepeatedLine(models.Model):
    """A line whose outcome other lines of its job are waiting to copy."""

    job = models.ForeignKey(
        Job, models.DO_NOTHING, db_constraint=False, db_index=False, related_name="+"
    )
    line = models.PositiveIntegerField()
    has_outcome = models.BooleanField(db_default=False)

    class Meta:
        indexes = [models.Index(name="repeated_lines", fields=["job", "has_outcome", "line"])]

    def __str__(self) -> str:
        return f"line {self.line} of {self.job}"


class Request(models.Model):
    """A line with no outcome yet. Settlement deletes it, which can succeed only once."""

    REPEAT_RANK = 1  # Sorts repeats after queued requests, whose ranks are 0 or less.

    job = models.ForeignKey(
        Job, models.DO_NOTHING, db_constraint=False, db_index=False, related_name="requests"
    )
    line = models.PositiveIntegerField()
    custom_id = models.TextField()  # As JSON, since PostgreSQL's text cannot hold every string.
    body = models.TextField()
    input_tokens = models.PositiveIntegerField()
    output_limit = models.PositiveIntegerField()  # Of all its choices together.
    # The most bytes that it or its answer takes in a message. 0 means the size of its body.
    size_bytes = models.PositiveIntegerField(db_default=0)
    token_ids = models.BinaryField(null=True)  # A `messages.TokenIds`, if they are known exactly.
    shared_prefix = models.ForeignKey(
        PromptPrefix,
        models.DO_NOTHING,
        null=True,
        db_constraint=False,
        db_index=False,
        related_name="+",
    )
    digest = models.BinaryField(null=True)  # Of a deterministic body; see `intake.repeats`.
    repeat_of = models.PositiveIntegerField(null=True)  # The line whose outcome it will copy.
    # Within a job, requests are dispatched by rank, then prefix, then line.
    rank = models.IntegerField(db_default=0)  # See `intake.ordering`.
    prefix = models.BinaryField()  # See `policy.prefixes`.

    lease = models.ForeignKey(
        Lease,
        models.DO_NOTHING,
        null=True,
        db_constraint=False,
        db_index=False,
        related_name="requests",
    )
    epoch = models.PositiveIntegerField(db_default=0)  # The count of its leases: a fencing token.
    # The most requests that may run at once with it, after it was lost; see `policy.isolation`.
    isolation_size = models.PositiveIntegerField(null=True, db_column="crowd_limit")
    was_lost = models.BooleanField(db_default=False)
    losses_alone = models.PositiveSmallIntegerField(db_default=0)

    class Meta:
        indexes = [
            # One index finds a job's rows, a lease's rows, and the head of the job's queue.
            models.Index(
                name="requests_in_order",
                fields=["job", "lease", "isolation_size", "rank", "prefix", "line"],
            ),
            models.Index(
                name="queued_suspects",
                fields=["job", "isolation_size"],
                condition=Q(lease=None, isolation_size__isnull=False),
            ),
            models.Index(
                name="waiting_repeats",
                fields=["job", "repeat_of", "line"],
                condition=Q(repeat_of__isnull=False),
            ),
        ]

    def __str__(self) -> str:
        return f"line {self.line} of {self.job}"


class Outcome(models.Model):
    """A line's answer or error. Within a job, ids give the order of finishing."""

    job = models.ForeignKey(
        Job, models.DO_NOTHING, db_constraint=False, db_index=False, related_name="outcomes"
    )
    line = models.PositiveIntegerField()
    custom_id = models.TextField()  # As JSON; "null" for an invalid line that has none.
    status_code = models.PositiveSmallIntegerField(null=True)  # Null for a line that did not run.
    error_code = models.CharField(max_length=64, blank=True)  # Empty for an answer.
    body = models.TextField()  # JSON: the response's body, or the error of a line that did not run.
    input_tokens = models.PositiveIntegerField(db_default=0)
    output_tokens = models.PositiveIntegerField(db_default=0)

    class Meta:
        indexes = [
            models.Index(name="outcomes_in_order", fields=["job", "id"]),
            # For the console's filter. An answer, the usual outcome, adds nothing to it.
            models.Index(
                name="failures_by_code",
                fields=["job", "error_code", "line"],
                condition=~Q(error_code=""),
            ),
        ]
        constraints = [models.UniqueConstraint(name="one_outcome_a_line", fields=["job", "line"])]

    def __str__(self) -> str:
        return f"line {self.line} of {self.job}"
