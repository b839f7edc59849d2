"""Create a job idempotently: a repeated call returns the job that the first one made."""

import hashlib
import json
from dataclasses import asdict, dataclass
from datetime import timedelta

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from billing.errors import ConflictError, DomainError, LimitReachedError
from billing.models import ApiKey, Tenant
from scheduling import notify
from scheduling.files.store import get_file
from scheduling.locks import Lock, lock
from scheduling.models import Job, StoredFile
from scheduling.policy.durations import LONGEST_WINDOW, SHORTEST_WINDOW, parse_duration

MIN_JOB_LIFETIME = timedelta(hours=24)
# The SDK waits ten minutes for a reply before it tries again, and tries three times.
SDK_RETRY_PERIOD = timedelta(minutes=25)
# The key that a job is sent with, or the tenant itself for a person who signed in without one.
Submitter = ApiKey | Tenant


@dataclass(frozen=True, slots=True)
class Submission:
    """What a customer asks for. Each field but `input_file_id` is copied to the `Job` as is."""

    input_file_id: str
    endpoint: str
    completion_window: str
    metadata: dict[str, str] | None = None
    strict: bool = False
    max_cost_micro_usd: int | None = None
    skip_invalid_lines: bool = False
    output_expires_after: timedelta | None = None
    retry_of_id: int | None = None

    @property
    def digest(self) -> str:
        # Each call to retry a job copies its lines into a new file, so ignore the file's id.
        fields = asdict(self) | ({"input_file_id": None} if self.retry_of_id else {})
        canonical = json.dumps(fields, sort_keys=True, default=str)
        return hashlib.sha256(canonical.encode()).hexdigest()


@transaction.atomic
def submit_job(
    submitter: Submitter,
    submission: Submission,
    *,
    idempotency_key: str = "",
    is_retry: bool = False,
) -> Job:
    """Create a job. `is_retry` marks an SDK's automatic retry, which has no idempotency key."""
    window = parse_window(submission.completion_window)
    tenant, api_key = _tenant_and_key(submitter)
    lock(Lock.SUBMISSION, tenant.pk)
    if earlier := earlier_job(submitter, submission, idempotency_key, is_retry):
        return earlier
    _check_active_job_limit(tenant.pk)
    now = timezone.now()
    fields = asdict(submission)
    job = Job.objects.create(
        tenant=tenant,
        api_key=api_key,
        input_file=_input_file(tenant, fields.pop("input_file_id")),
        **fields,
        idempotency_key=idempotency_key,
        submission_digest=submission.digest,
        created_at=now,
        deadline_at=now + window,
        expires_at=now + max(window, MIN_JOB_LIFETIME),
    )
    notify.request_task_for(job)
    return job


def parse_window(text: str) -> timedelta:
    window = parse_duration(text, param="completion_window")
    if not SHORTEST_WINDOW <= window <= LONGEST_WINDOW or len(text) > 20:
        raise DomainError("The completion window is from 10s to 7d.", param="completion_window")
    return window


def earlier_job(
    submitter: Submitter, submission: Submission, idempotency_key: str, is_retry: bool
) -> Job | None:
    """The job that this call already made, by idempotency key or, for an SDK retry, by body."""
    tenant, api_key = _tenant_and_key(submitter)
    jobs = Job.objects.filter(tenant=tenant)
    if idempotency_key:
        job = jobs.filter(idempotency_key=idempotency_key).first()
        if job and job.submission_digest != submission.digest:
            raise ConflictError(
                f"This Idempotency-Key made {job} from another body: use a new key.",
                code="idempotency_key_reused",
            )
        return job
    if not is_retry:
        return None
    recent = jobs.filter(api_key=api_key, created_at__gte=timezone.now() - SDK_RETRY_PERIOD)
    return recent.filter(submission_digest=submission.digest).last()


def _tenant_and_key(submitter: Submitter) -> tuple[Tenant, ApiKey | None]:
    return (submitter.tenant, submitter) if isinstance(submitter, ApiKey) else (submitter, None)


def _check_active_job_limit(tenant_id: int) -> None:
    limit = settings.MAX_ACTIVE_JOBS
    batches = Job.objects.filter(tenant=tenant_id, kind=Job.Kind.BATCH)
    if batches.filter(status__in=Job.ACTIVE).count() >= limit:
        raise LimitReachedError(
            f"A tenant has at most {limit:,} unfinished batches: wait for one, or cancel one.",
            code="too_many_active_batches",
        )


def _input_file(tenant: Tenant, public_id: str) -> StoredFile:
    # Locked, so that a delete either comes first or sees this job and keeps the bytes for it.
    file = get_file(tenant, public_id, lock=True, param="input_file_id")
    if file.purpose != StoredFile.Purpose.BATCH:
        kind = "a result" if file.purpose == StoredFile.Purpose.BATCH_OUTPUT else "an attachment"
        message = f"{file} is {kind}: a batch needs a file uploaded with the purpose 'batch'."
        raise DomainError(message, param="input_file_id")
    return file
