"""Check a job's file and load its lines, a chunk at a time.

Chunks may be checked in other processes, but only this one stores them, and in the file's order.
Each chunk of a large file commits on its own, since a long-open transaction would slow the
dispatcher. Nothing reads the rows until the job is admitted, and a second attempt discards them.
"""

import functools
import io
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import IO, Any, NamedTuple, cast

from django.conf import settings
from django.db import transaction
from django.db.models import Count, Max, Sum
from django.utils import timezone

from billing.rows import update_rows
from scheduling import bulk
from scheduling.files.store import open_file
from scheduling.forecasting.history import LengthHistory
from scheduling.intake import duplicates, ordering, repeats
from scheduling.intake.chunks import CheckedChunk, LineChecker, counter_for
from scheduling.intake.errors import LineError
from scheduling.intake.loading import store_requests
from scheduling.intake.profile import Profile
from scheduling.intake.reader import FileLimits, read_lines
from scheduling.locks import lock_jobs, update_jobs
from scheduling.media.reading import OutOfTimeError
from scheduling.models import Job, ModelRevision, Outcome, Request

MAX_ERRORS = 100
_CANCEL_POLL_SECONDS = 0.1
_GROUP_SECONDS = 0.5
_SMALL_IMAGE_SECONDS = 2  # A small file whose images take longer to decode counts as large.


class ValidationCancelledError(Exception):
    """The job was cancelled before its file had been read to the end."""


def validate_job(job: Job) -> list[LineError]:
    """Load a large file's lines and mark its job validated, or return the errors that fail it.

    Raises ValidationCancelledError as soon as the job is cancelled.
    """
    bulk.discard_lines(job)
    loader, poll = _Loader(job), _CancelPoll(job)
    with open_file(job.input_file) as stream:
        errors = _load(loader, LineChecker(job, on_progress=poll), stream, poll)
    if not errors:
        _mark_validated([loader])
    return errors


@transaction.atomic
def validate_small_jobs(contents: Mapping[Job, bytes]) -> dict[Job, list[LineError]]:
    """Validate jobs whose files have been read, and return the errors of those that fail.

    They share one short transaction. Any jobs that it has no time for stay as they were.
    """
    bulk.discard_lines(*contents)
    find_counter, ends_at = functools.cache(counter_for), time.monotonic() + _GROUP_SECONDS
    valid, failures, slow = [], {}, []
    for job, content in contents.items():
        loader = _Loader(job)
        until = time.monotonic() + _SMALL_IMAGE_SECONDS
        checker = LineChecker(job, find_counter, images_until=until)
        try:
            if errors := _load(loader, checker, io.BytesIO(content)):
                failures[job] = errors
            else:
                valid.append(loader)
        except OutOfTimeError:
            slow.append(job.pk)
        if time.monotonic() > ends_at:
            break
    _mark_validated(valid)
    if slow:
        update_jobs(slow, unpacks_large=True)
    return failures


def _load(
    loader: "_Loader",
    checker: LineChecker,
    stream: IO[bytes],
    check_for_cancel: Callable[[], None] = lambda: None,
) -> list[LineError]:
    """Store the file's lines and set its job's revision, or return the errors that fail it."""
    job, lines = loader.job, read_lines(stream, file_limits(), on_progress=check_for_cancel)
    with closing(checker.check(lines)) as chunks:
        for chunk in chunks:
            check_for_cancel()
            loader.store(chunk)
            if loader.has_max_errors:
                break
    # Chunks are read ahead, so the file's error may come after the last one that is listed.
    if checker.file_error and not loader.has_max_errors:
        return [*loader.errors[: MAX_ERRORS - 1], checker.file_error]
    if checker.revision is None:
        return loader.errors
    if job.skip_invalid_lines:
        duplicates.skip(job)
    else:
        repeated_ids = duplicates.find(job, MAX_ERRORS) if loader.may_repeat_an_id else []
        if errors := [*loader.errors, *repeated_ids]:
            return sorted(errors, key=lambda error: error.line or 0)[:MAX_ERRORS]
    check_for_cancel()
    job.revision, job.adapter = checker.revision, checker.adapter
    return []


def file_limits() -> FileLimits:
    return FileLimits(
        file_bytes=settings.MAX_FILE_BYTES,
        lines=settings.MAX_FILE_LINES,
        line_bytes=settings.MAX_LINE_BYTES,
    )


class _CancelPoll:
    """A callable that raises if the job was cancelled. Throttled, so it can be called often."""

    def __init__(self, job: Job) -> None:
        self._cancelled = Job.objects.filter(pk=job.pk, status=Job.Status.CANCELLING)
        self._due_at = 0.0

    def __call__(self) -> None:
        if time.monotonic() >= self._due_at:
            if self._cancelled.exists():
                raise ValidationCancelledError
            self._due_at = time.monotonic() + _CANCEL_POLL_SECONDS


class _Runnable(NamedTuple):
    """The totals of a job's stored requests."""

    requests: int = 0
    input_tokens: int = 0
    output_limit: int = 0
    highest_limit: int = 0
    longest_input: int = 0


class _Loader:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.errors: list[LineError] = []
        self.forces_lengths = self.has_images = False
        # In a file of one chunk these are known here, which saves a small job two queries.
        self.may_repeat_an_id = self.may_repeat_a_request = False
        self._has_chunk = False
        self.profile = Profile()

    @property
    def has_max_errors(self) -> bool:
        return len(self.errors) == MAX_ERRORS and not self.job.skip_invalid_lines

    def store(self, chunk: CheckedChunk) -> None:
        self.errors += chunk.errors[: MAX_ERRORS - len(self.errors)]
        self.forces_lengths |= chunk.forces_lengths
        self.has_images |= chunk.has_images
        rows = chunk.requests.rows if chunk.requests else []
        ids = [row.custom_id for row in rows] + [row.custom_id for row in chunk.rejections]
        digests = [row.digest for row in rows if row.digest]
        self.may_repeat_an_id = self._has_chunk or len(set(ids)) < len(ids)
        self.may_repeat_a_request = self._has_chunk or len(set(digests)) < len(digests)
        self._has_chunk = True
        if chunk.requests:
            store_requests(self.job.pk, chunk.requests)
            self.profile += chunk.requests.profile
        skipped = chunk.errors if self.job.skip_invalid_lines else []
        bulk.add_outcomes([error.as_outcome(self.job.pk) for error in skipped] + chunk.rejections)


def _mark_validated(loaders: Sequence[_Loader]) -> None:
    """Order the jobs' requests, mark their repeats and store their totals."""
    jobs, history = [loader.job for loader in loaders], LengthHistory()
    failed: dict[int, dict[str, int]] = defaultdict(dict)
    outcomes = Outcome.objects.filter(job__in=jobs)
    for job_id, code, count in outcomes.values_list("job", "error_code").annotate(Count("pk")):
        failed[job_id][code] = count
    requests = Request.objects.filter(job__in=jobs).values_list("job")
    sums = (Count("pk"), Sum("input_tokens"), Sum("output_limit"))
    rows = requests.annotate(*sums, Max("output_limit"), Max("input_tokens"))
    runnable = {job_id: _Runnable(*totals) for job_id, *totals in rows}
    names: set[str] = set()
    for loader in loaders:
        job = loader.job
        fields = _prepare(loader, runnable.get(job.pk, _Runnable()), failed[job.pk])
        vars(job).update(fields)
        names |= fields.keys()
        if job.open_requests:
            job.lengths = asdict(history.lengths_for(job))
    with transaction.atomic():
        lock_jobs([job.pk for job in jobs])
        update_rows(jobs, [*names, "revision_id", "adapter_id", "lengths"])


def _prepare(loader: _Loader, runnable: _Runnable, by_code: dict[str, int]) -> dict[str, Any]:
    """Order one job's requests and mark its repeats. Returns its new fields."""
    job = loader.job
    is_uneven = runnable.highest_limit * runnable.requests > runnable.output_limit
    reorders = cast(ModelRevision, job.revision).served_model.reorders_requests
    # Under a cost cap, starting with the most expensive request could end the job with none run.
    if reorders and is_uneven and job.max_cost_micro_usd is None:
        ordering.start_long_requests_first(job, runnable.requests)
    return {
        "validated_at": timezone.now(),
        "forces_lengths": loader.forces_lengths,
        "has_images": loader.has_images,
        **loader.profile.job_fields(),
        "total_requests": runnable.requests + sum(by_code.values()),
        "failed_requests": sum(by_code.values()),
        "errors_by_code": by_code,
        "open_input_tokens": runnable.input_tokens,
        "open_output_limit": runnable.output_limit,
        **(repeats.mark_repeats(job) if loader.may_repeat_a_request else {}),
        "highest_limit": runnable.highest_limit,
        "longest_input": runnable.longest_input,
    }
