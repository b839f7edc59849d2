"""Jobs, which the API calls batches, and their events."""

import secrets

from django.db import models
from django.db.models import F, Q
from django.utils import timezone

from billing.models import ApiKey, Hold, Tenant
from billing.pricing import Price, Tokens
from scheduling.models.catalog import Adapter, ModelRevision, ServedModel
from scheduling.models.files import StoredFile


def new_batch_id() -> str:
    return f"batch_{secrets.token_hex(12)}"


class Job(models.Model):
    """One batch, or a rolling job. Its row lock guards its status, its totals and its requests."""

    class Kind(models.TextChoices):
        """All but a batch are rolling jobs, which gather single requests; see `jobs.rolling`."""

        BATCH = "batch"
        WAITING = "waiting", "Calls that wait"
        FLEX = "flex", "Flex calls"
        BACKGROUND = "background", "Background responses"

    class Endpoint(models.TextChoices):
        CHAT = "/v1/chat/completions"
        COMPLETIONS = "/v1/completions"
        EMBEDDINGS = "/v1/embeddings"
        RESPONSES = "/v1/responses"
        RERANK = "/v1/rerank"
        SCORE = "/v1/score"

    class Status(models.TextChoices):
        """OpenAI's statuses. Each but the first has a `<status>_at` field."""

        VALIDATING = "validating"
        IN_PROGRESS = "in_progress"
        FINALIZING = "finalizing"
        CANCELLING = "cancelling"
        COMPLETED = "completed"
        FAILED = "failed"
        EXPIRED = "expired"
        CANCELLED = "cancelled"

    class Stop(models.TextChoices):
        """Why a job ended early, as the error code of the lines that did not run."""

        CANCELLED = "batch_cancelled"
        EXPIRED = "batch_expired"
        MAX_COST = "max_cost_reached"

    ACTIVE = (Status.VALIDATING, Status.IN_PROGRESS, Status.FINALIZING, Status.CANCELLING)
    IN_BACKGROUND = (Status.VALIDATING, Status.FINALIZING, Status.CANCELLING)  # Awaiting a task.
    WAITED_FOR = (Kind.WAITING, Kind.FLEX)
    ROLLING_PREFIX = "calls_"  # Of a rolling job's public id.
    TOTALS = (
        *("answered_requests", "failed_requests", "errors_by_code"),
        *("input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens"),
        *("open_input_tokens", "open_output_limit"),
        *("open_repeats", "open_repeat_input", "open_repeat_limit"),
        *("copied_requests", "copied_input_tokens", "copied_output_tokens"),
        *("output_squares", "longest_output", "answered_limit"),
    )

    # What was asked for.
    public_id = models.CharField(max_length=40, unique=True, default=new_batch_id)
    kind = models.CharField(max_length=20, choices=Kind, default=Kind.BATCH, db_default="batch")
    tenant = models.ForeignKey(Tenant, models.PROTECT, related_name="jobs")
    api_key = models.ForeignKey(ApiKey, models.PROTECT, null=True, related_name="+")
    input_file = models.ForeignKey(StoredFile, models.PROTECT, related_name="jobs")
    endpoint = models.CharField(max_length=40, choices=Endpoint)
    completion_window = models.CharField(max_length=20)
    metadata = models.JSONField(null=True)
    strict = models.BooleanField(default=False)
    max_cost_micro_usd = models.PositiveBigIntegerField(null=True)
    skip_invalid_lines = models.BooleanField(default=False)
    output_expires_after = models.DurationField(null=True)
    retry_of = models.ForeignKey("self", models.PROTECT, null=True, related_name="retries")
    # These distinguish a retried submission from a new one.
    idempotency_key = models.CharField(max_length=255, blank=True)
    submission_digest = models.CharField(max_length=64)

    # Its state.
    status = models.CharField(max_length=20, choices=Status, default=Status.VALIDATING)
    stop = models.CharField(max_length=20, choices=Stop, blank=True)
    errors = models.JSONField(default=list)  # Why it failed: code, message, param and line.
    counter_offer = models.CharField(max_length=20, blank=True)  # A feasible completion window.
    output_file = models.ForeignKey(StoredFile, models.PROTECT, null=True, related_name="+")
    error_file = models.ForeignKey(StoredFile, models.PROTECT, null=True, related_name="+")
    # Attempts at its current background task, one under way included, and when to retry.
    attempts = models.PositiveIntegerField(default=0, db_column="setbacks")
    retry_at = models.DateTimeField(null=True)
    last_failure = models.CharField(max_length=200, blank=True, default="", db_default="")
    # Set by the queues for small files, to pass the job on to those for large ones.
    unpacks_large = models.BooleanField(default=False, db_default=False)
    has_large_results = models.BooleanField(default=False, db_default=False)

    created_at = models.DateTimeField(default=timezone.now)
    deadline_at = models.DateTimeField()
    expires_at = models.DateTimeField()
    validated_at = models.DateTimeField(null=True)
    in_progress_at = models.DateTimeField(null=True)
    finalizing_at = models.DateTimeField(null=True)
    cancelling_at = models.DateTimeField(null=True)
    completed_at = models.DateTimeField(null=True)
    failed_at = models.DateTimeField(null=True)
    expired_at = models.DateTimeField(null=True)
    cancelled_at = models.DateTimeField(null=True)
    purged_at = models.DateTimeField(null=True)  # Its lines were deleted; its totals stay.

    # Frozen by validation and admission.
    revision = models.ForeignKey(ModelRevision, models.PROTECT, null=True, related_name="jobs")
    adapter = models.ForeignKey(Adapter, models.PROTECT, null=True, related_name="jobs")
    hold = models.OneToOneField(Hold, models.PROTECT, null=True, related_name="+")
    input_rate = models.PositiveBigIntegerField(default=0)
    output_rate = models.PositiveBigIntegerField(default=0)
    late_input_rate = models.PositiveBigIntegerField(default=0)
    late_output_rate = models.PositiveBigIntegerField(default=0)
    booked_output = models.PositiveBigIntegerField(null=True)  # Output tokens reserved for it.
    has_images = models.BooleanField(default=False, db_default=False)
    longest_input = models.PositiveIntegerField(default=0)
    # The share of its input that repeats the start of an earlier prompt.
    shared_input_share = models.FloatField(default=0, db_default=0)
    # The size of its result files: so many bytes, and so many more for each output token.
    result_bytes = models.PositiveBigIntegerField(default=0, db_default=0)
    result_bytes_per_token = models.FloatField(default=0, db_default=0)

    # While it waits for credit: how much its next request needs.
    credit_needed_micro_usd = models.PositiveBigIntegerField(default=0)
    waited_for_credit = models.BooleanField(default=False)

    # Totals, kept here because adding up a million rows is too slow for a status call.
    total_requests = models.PositiveIntegerField(default=0)
    answered_requests = models.PositiveIntegerField(default=0)
    failed_requests = models.PositiveIntegerField(default=0)
    errors_by_code = models.JSONField(default=dict)
    input_tokens = models.PositiveBigIntegerField(default=0)
    output_tokens = models.PositiveBigIntegerField(default=0)
    cached_tokens = models.PositiveBigIntegerField(default=0)
    reasoning_tokens = models.PositiveBigIntegerField(default=0)
    open_input_tokens = models.PositiveBigIntegerField(default=0)
    open_output_limit = models.PositiveBigIntegerField(default=0)

    # The repeats' part in those totals. They need no engine, and say nothing of output lengths.
    open_repeats = models.PositiveIntegerField(default=0, db_default=0)
    open_repeat_input = models.PositiveBigIntegerField(default=0, db_default=0)
    open_repeat_limit = models.PositiveBigIntegerField(default=0, db_default=0)
    copied_requests = models.PositiveIntegerField(default=0, db_default=0)
    copied_input_tokens = models.PositiveBigIntegerField(default=0, db_default=0)
    copied_output_tokens = models.PositiveBigIntegerField(default=0, db_default=0)

    # For a rolling job: when it last ended a request or stopped being idle, and the part of its
    # usage that was repriced at its late rates.
    active_at = models.DateTimeField(null=True)
    late_input_tokens = models.PositiveBigIntegerField(default=0, db_default=0)
    late_output_tokens = models.PositiveBigIntegerField(default=0, db_default=0)

    # Statistics of output lengths so far, and the estimate for the unfinished requests.
    output_squares = models.FloatField(default=0)
    longest_output = models.PositiveIntegerField(default=0)
    answered_limit = models.PositiveBigIntegerField(default=0)
    highest_limit = models.PositiveIntegerField(default=0)
    forces_lengths = models.BooleanField(default=False)  # By `ignore_eos` or `min_tokens`.
    lengths = models.JSONField(default=dict)  # A `policy.lengths.Lengths`.

    class Meta:
        indexes = [models.Index(name="jobs_by_status", fields=["status", "tenant"])]
        constraints = [
            models.UniqueConstraint(
                name="one_job_an_idempotency_key",
                fields=["tenant", "idempotency_key"],
                condition=~Q(idempotency_key=""),
            ),
            models.CheckConstraint(
                name="no_more_outcomes_than_requests",
                condition=Q(total_requests__gte=F("answered_requests") + F("failed_requests")),
            ),
            models.CheckConstraint(
                name="running_job_is_admitted",
                condition=~Q(status="in_progress") | Q(hold__isnull=False, revision__isnull=False),
            ),
        ]

    def __str__(self) -> str:
        return self.public_id

    @property
    def model(self) -> ServedModel | None:
        """The model that its lines name. It is scheduled as a job of `revision.served_model`."""
        named = self.adapter or self.revision
        return named.served_model if named else None

    @property
    def is_being_retried(self) -> bool:
        return self.status in self.IN_BACKGROUND and bool(self.last_failure)

    @property
    def is_rolling(self) -> bool:
        return self.kind != self.Kind.BATCH

    @property
    def is_waited_for(self) -> bool:
        return self.kind in self.WAITED_FOR

    @property
    def price(self) -> Price:
        return Price(self.input_rate, self.output_rate)

    @property
    def late_price(self) -> Price:
        return Price(self.late_input_rate, self.late_output_rate)

    @property
    def usage(self) -> Tokens:
        return Tokens(self.input_tokens, self.output_tokens)

    @property
    def late_usage(self) -> Tokens:
        return Tokens(self.late_input_tokens, self.late_output_tokens)

    @property
    def open_requests(self) -> int:
        return self.total_requests - self.answered_requests - self.failed_requests

    @property
    def open_worst_case(self) -> Tokens:
        """The most tokens that the requests with no outcome yet could use."""
        return Tokens(self.open_input_tokens, self.open_output_limit)

    @property
    def requests_to_run(self) -> int:
        """The number of open requests that need an engine: all but the repeats."""
        return self.open_requests - self.open_repeats

    @property
    def worst_case_to_run(self) -> Tokens:
        return self.open_worst_case - Tokens(self.open_repeat_input, self.open_repeat_limit)

    def count_answer(self, billed: Tokens, worst: Tokens, *, cached: int, reasoning: int) -> None:
        self.output_squares += billed.output**2
        self.longest_output = max(self.longest_output, billed.output)
        self.answered_limit += worst.output
        self._count_usage(billed, worst, cached, reasoning)

    def count_copy(self, billed: Tokens, worst: Tokens, *, reasoning: int) -> None:
        self.copied_requests += 1
        self.copied_input_tokens += billed.input
        self.copied_output_tokens += billed.output
        self._count_usage(billed, worst, billed.input, reasoning)

    def count_late(self, billed: Tokens) -> None:
        self.late_input_tokens += billed.input
        self.late_output_tokens += billed.output

    def close_repeat(self, worst: Tokens) -> None:
        """Remove a repeat from the open totals. Also call `count_copy` or `count_failure`."""
        self.open_repeats -= 1
        self.open_repeat_input -= worst.input
        self.open_repeat_limit -= worst.output

    def _count_usage(self, billed: Tokens, worst: Tokens, cached: int, reasoning: int) -> None:
        self.answered_requests += 1
        self.input_tokens += billed.input
        self.output_tokens += billed.output
        self.cached_tokens += min(cached, billed.input)
        self.reasoning_tokens += min(reasoning, billed.output)
        self._close(worst)

    def count_failure(self, code: str, worst: Tokens, requests: int = 1) -> None:
        self.failed_requests += requests
        self.errors_by_code[code] = self.errors_by_code.get(code, 0) + requests
        self._close(worst)

    def _close(self, worst: Tokens) -> None:
        self.open_input_tokens -= worst.input
        self.open_output_limit -= worst.output


class Event(models.Model):
    """The end of a batch or a background response, for `inferenceflow` to send as a webhook."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="events")
    kind = models.CharField(max_length=40)  # "batch.completed", and so on.
    response_id = models.CharField(max_length=40, blank=True, default="", db_default="")
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [
            models.UniqueConstraint(name="one_event_a_kind", fields=["job", "kind", "response_id"])
        ]

    def __str__(self) -> str:
        return f"{self.kind} {self.response_id or self.job}"
