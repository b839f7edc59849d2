"""A new job of the lines that an ended one did not answer.

A request's row goes when it ends, so its line is copied from the input file into a new one.
"""

from collections.abc import Iterator
from dataclasses import replace
from tempfile import TemporaryFile
from typing import IO, Any

from django.core.files import File
from django.db import transaction
from django.db.models import Q

from billing.errors import ConflictError
from billing.models import ApiKey
from scheduling.files import store
from scheduling.files.results import in_index_order
from scheduling.intake.errors import LineError
from scheduling.intake.reader import TextLine, read_lines
from scheduling.intake.submission import Submission, earlier_job, parse_window, submit_job
from scheduling.intake.validation import file_limits
from scheduling.locks import Lock, lock
from scheduling.models import Job, StoredFile

_PAGE_ROWS = 10_000


def retry_job(
    api_key: ApiKey,
    job: Job,
    changes: dict[str, Any],
    *,
    idempotency_key: str = "",
    is_retry: bool = False,
) -> Job:
    """`changes` are fields of a Submission; the others stay as they were for `job`."""
    submission = replace(_again(job), **changes)
    parse_window(submission.completion_window)

    def made_before() -> Job | None:
        repeated = earlier_job(api_key, submission, idempotency_key, is_retry)
        return repeated or _standing_retry(job, submission)

    if retry := made_before():
        return retry
    _check_retryable(job)
    # One that was never admitted has no outcomes, so its whole file is what is left.
    file = _copy_unanswered(job) if job.total_requests else job.input_file
    try:
        with transaction.atomic():
            lock(Lock.SUBMISSION, job.tenant_id)
            with_file = replace(submission, input_file_id=file.public_id)
            return made_before() or submit_job(api_key, with_file, idempotency_key=idempotency_key)
    finally:
        if not file.jobs.exists():  # It was refused, or another call came first.
            store.delete_file(job.tenant, file.public_id)


def _again(job: Job) -> Submission:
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


def _standing_retry(job: Job, submission: Submission) -> Job | None:
    """One that may have been paid for. A second beside it would pay for the same lines again."""
    may_cost = Q(status__in=Job.ACTIVE) | Q(answered_requests__gt=0) | Q(retries__isnull=False)
    retry = job.retries.filter(may_cost).last()
    if retry and retry.submission_digest != submission.digest:
        raise _already_retried(retry)
    # A retry that answered nothing made way for another of the same lines.
    if job.retry_of and (rival := job.retry_of.retries.filter(may_cost).exclude(pk=job.pk).last()):
        raise _already_retried(rival)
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
        except LineError as fault:  # The limits have been lowered since.
            raise ConflictError(str(fault), code=fault.code) from None
        _check_outcomes_remain(job)  # Or some may have gone while they were read.
        if not copy.tell():
            message = "Only malformed lines got no answer: mend them, and send a new file."
            raise ConflictError(message, code="nothing_to_retry")
        content = File(copy, f"{job.public_id}_retry.jsonl")
        content.size = copy.tell()
        original = job.input_file
        life = original.expires_at - original.created_at if original.expires_at else None
        return store.save_upload(
            job.tenant, content, filename=str(content.name), expires_after=life
        )


def _write_unanswered(job: Job, copy: IO[bytes]) -> None:
    with store.open_file(job.input_file) as stream:
        lines = read_lines(stream, file_limits(), survey=False)
        for number in _unanswered(job):
            line = next(line for line in lines if _number_of(line) == number)
            if isinstance(line, LineError):
                raise line
            copy.write(line.text.encode(errors="surrogatepass") + b"\n")


def _number_of(line: TextLine | LineError) -> int | None:
    return line.number if isinstance(line, TextLine) else line.line


def _unanswered(job: Job) -> Iterator[int]:
    last = 0
    while page := _unanswered_after(job, last):
        yield from page
        last = page[-1]


@in_index_order()
def _unanswered_after(job: Job, line: int) -> list[int]:
    """Without the malformed lines: alone, a repeated custom_id or another model's would run."""
    well_formed = Q(status_code__isnull=False) | Q(error_code__in=Job.Stop.values)
    failures = job.outcomes.filter(well_formed, line__gt=line).exclude(error_code="")
    return list(failures.order_by("line").values_list("line", flat=True)[:_PAGE_ROWS])
