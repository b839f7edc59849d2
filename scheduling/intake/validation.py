"""Check a job's file and load its lines, a chunk at a time.

Chunks may be checked in other processes, but only this one stores them, and in the file's order.
Each chunk commits on its own, since a long-open transaction would slow the dispatcher. Nothing
reads the rows until the job is admitted, and a second attempt starts by discarding them.
"""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict

from django.conf import settings
from django.db.models import Count, Max, Sum
from django.utils import timezone

from scheduling import bulk
from scheduling.files.store import open_file
from scheduling.forecasting.history import lengths_for
from scheduling.intake import duplicates, ordering, repeats
from scheduling.intake.chunks import CheckedChunk, LineChecker
from scheduling.intake.errors import LineError
from scheduling.intake.loading import store_requests
from scheduling.intake.profile import Profile
from scheduling.intake.reader import FileLimits, read_lines
from scheduling.models import Job, ModelRevision

MAX_ERRORS = 100
_CANCEL_POLL_SECONDS = 0.1


class ValidationCancelledError(Exception):
    """The job was cancelled before its file had been read to the end."""


def validate_job(job: Job, *, stop_on_cancel: bool = False) -> list[LineError]:
    """Load the job's lines and mark it validated, or return the errors that fail it."""
    check_for_cancel: Callable[[], None] = _CancelPoll(job) if stop_on_cancel else lambda: None
    bulk.discard_lines(job)
    checker, loader = LineChecker(job), _Loader(job)
    with open_file(job.input_file) as stream:
        lines = read_lines(stream, file_limits(), on_progress=check_for_cancel)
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
    elif errors := [*loader.errors, *duplicates.find(job, MAX_ERRORS)]:
        return sorted(errors, key=lambda error: error.line or 0)[:MAX_ERRORS]
    check_for_cancel()
    _mark_validated(job, checker.revision, loader)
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


class _Loader:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.errors: list[LineError] = []
        self.forces_lengths = False
        self.profile = Profile()

    @property
    def has_max_errors(self) -> bool:
        return len(self.errors) == MAX_ERRORS and not self.job.skip_invalid_lines

    def store(self, chunk: CheckedChunk) -> None:
        self.errors += chunk.errors[: MAX_ERRORS - len(self.errors)]
        self.forces_lengths |= chunk.forces_lengths
        if chunk.requests:
            store_requests(self.job.pk, chunk.requests)
            self.profile += chunk.requests.profile
        skipped = chunk.errors if self.job.skip_invalid_lines else []
        bulk.add_outcomes([error.as_outcome(self.job.pk) for error in skipped] + chunk.rejections)


def _mark_validated(job: Job, revision: ModelRevision, loader: _Loader) -> None:
    """Order the job's requests, mark its repeats and store its totals."""
    by_code = dict(job.outcomes.values_list("error_code").annotate(Count("pk")))
    runnable = job.requests.aggregate(
        count=Count("*"),
        input=Sum("input_tokens", default=0),
        output=Sum("output_limit", default=0),
        highest=Max("output_limit", default=0),
        longest_input=Max("input_tokens", default=0),
    )
    is_uneven = runnable["highest"] * runnable["count"] > runnable["output"]
    # Under a cost cap, starting with the most expensive request could end the job with none run.
    if revision.served_model.reorders_requests and is_uneven and job.max_cost_micro_usd is None:
        ordering.start_long_requests_first(job, runnable["count"])
    fields = {
        "validated_at": timezone.now(),
        "revision": revision,
        "forces_lengths": loader.forces_lengths,
        **loader.profile.job_fields(),
        "total_requests": runnable["count"] + sum(by_code.values()),
        "failed_requests": sum(by_code.values()),
        "errors_by_code": by_code,
        "open_input_tokens": runnable["input"],
        "open_output_limit": runnable["output"],
        **repeats.mark_repeats(job),
        "highest_limit": runnable["highest"],
        "longest_input": runnable["longest_input"],
    }
    if runnable["count"]:
        validated = Job(tenant_id=job.tenant_id, endpoint=job.endpoint, **fields)
        fields["lengths"] = asdict(lengths_for(validated))
    Job.objects.filter(pk=job.pk).update(**fields)
