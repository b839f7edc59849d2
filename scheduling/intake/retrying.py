"""Retry a finished job: submit its unanswered lines as a new job.

A request's row is deleted when it ends, so the lines are copied from the input file.
"""

from collections.abc import Iterator
from dataclasses import replace
from tempfile import TemporaryFile
from typing import IO, Any

from django.core.files import File
from django.db import transaction
from django.db.models import Q

from billing.errors import ConflictError
from scheduling.files import store
from scheduling.files.results import in_index_order
from scheduling.intake import oversized
from scheduling.intake.errors import LineError
from scheduling.intake.reader import Line, TextLine, read_lines
from scheduling.intake.submission import (
    Submission,
    Submitter,
    earlier_job,
    parse_window,
    submit_job,
)
from scheduling.intake.validation import file_limits
from scheduling.locks import Lock, lock
from scheduling.models import Job, StoredFile

_PAGE_ROWS = 10_000


def retry_job(
    submitter: Submitter,
    job: Job,
    changes: dict[str, Any],
    *,
    idempotency_key: str = "",
    is_retry: bool = False,
) -> Job:
    """Create the retry, or return an existing one. `changes` overrides `Submission` fields."""
    submission = replace(_resubmission(job), **changes)
    parse_window(submission.completion_window)

    def existing_job() -> Job | None:
        repeated = earlier_job(submitter, submission, idempotency_key, is_retry)
        return repeated or _existing_retry(job, submission)

    if retry := existing_job():
        return retry
    _check_retryable(job)
    # A job that was never admitted has no outcomes, so its whole file is retried.
    file = _copy_unanswered(job) if job.total_requests else job.input_file
    try:
        with transaction.atomic():
            lock(Lock.SUBMISSION, job.tenant_id)
            with_file = replace(submission, input_file_id=file.public_id)
            return existing_job() or submit_job(
                submitter, with_file, idempotency_key=idempotency_key
            )
    finally:
        if not file.jobs.exists():  # The retry was refused, or a concurrent call won.
            store.delete_file(job.tenant, file.public_id)


def _resubmission(job: Job) -> Submission:
    return Submission(
        input_file_id=job.input_file.public_id,
        endpoint=job.endpoint,
        completion_window=job.completion_window,
        metadata=job.metadata,
        strict=job.strict,
        max_cost_micro_usd=job.max_cost_micro_usd,
        skip_invalid_lines=job.skip_invalid_lines,
        output_expires_after=job.output_expires_after,
        retry_of_id=job.pk,
    )


def _existing_retry(job: Job, submission: Submission) -> Job | None:
    """The job's retry that may have been charged, if any. A second would charge again."""
    may_cost = Q(status__in=Job.ACTIVE) | Q(answered_requests__gt=0) | Q(retries__isnull=False)
    retry = job.retries.filter(may_cost).last()
    if retry and retry.submission_digest != submission.digest:
        raise _already_retried(retry)
    # If this job is a retry that answered nothing, its parent may have been retried again.
    if job.retry_of and (
        sibling := job.retry_of.retries.filter(may_cost).exclude(pk=job.pk).last()
    ):
        raise _already_retried(sibling)
    return retry


def _already_retried(retry: Job) -> ConflictError:
    message = f"These lines were retried as {retry}: once that has ended, retry it instead."
    return ConflictError(message, code="batch_already_retried")


def _check_retryable(job: Job) -> None:
    if job.status in Job.ACTIVE:
        message = f"The batch is still {job.status}: wait for its end, or cancel it."
        raise ConflictError(message, code="batch_not_finished")
    if job.total_requests and not job.failed_requests:
        raise ConflictError("Every line of the batch was answered.", code="nothing_to_retry")
    _check_outcomes_remain(job)
    if not store.files_of(job.tenant).filter(pk=job.input_file_id).exists():
        message = "The batch's input file has expired or was deleted: upload the lines again."
        raise ConflictError(message, code="input_file_deleted")


def _check_outcomes_remain(job: Job) -> None:
    if Job.objects.filter(pk=job.pk, purged_at__isnull=False).exists():
        message = "The batch's results have expired or were deleted: upload the lines again."
        raise ConflictError(message, code="results_deleted")


def _copy_unanswered(job: Job) -> StoredFile:
    with TemporaryFile() as copy:
        try:
            _write_unanswered(job, copy)
        except LineError as error:  # The limits have been lowered since.
            raise ConflictError(str(error), code=error.code) from None
        _check_outcomes_remain(job)  # They may have been purged while they were read.
        if not copy.tell():
            message = "Only malformed lines got no answer: fix them, and send a new file."
            raise ConflictError(message, code="nothing_to_retry")
        content = File(copy, f"{job.public_id}_retry.jsonl")
        content.size = copy.tell()
        original = job.input_file
        ttl = original.expires_at - original.created_at if original.expires_at else None
        return store.save_upload(job.tenant, content, filename=str(content.name), expires_after=ttl)


def _write_unanswered(job: Job, copy: IO[bytes]) -> None:
    with store.open_file(job.input_file) as stream:
        lines = read_lines(stream, file_limits(), precheck=False)
        for number in _unanswered(job):
            line = next(line for line in lines if _number_of(line) == number)
            if isinstance(line, TextLine):
                copy.write(line.text.encode(errors="surrogatepass") + b"\n")
            elif line.code != oversized.CODE:
                raise line


def _number_of(line: Line) -> int | None:
    return line.number if isinstance(line, TextLine) else line.line


def _unanswered(job: Job) -> Iterator[int]:
    last = 0
    while page := _unanswered_after(job, last):
        yield from page
        last = page[-1]


@in_index_order()
def _unanswered_after(job: Job, line: int) -> list[int]:
    """A page of the numbers of unanswered lines after `line`, without the malformed ones.

    In a new file, a line with a duplicate `custom_id` or another model could pass and run.
    """
    well_formed = Q(status_code__isnull=False) | Q(error_code__in=Job.Stop.values)
    failures = job.outcomes.filter(well_formed, line__gt=line).exclude(error_code="")
    return list(failures.order_by("line").values_list("line", flat=True)[:_PAGE_ROWS])
