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
from scheduling.intake.reader import FileLimits, read_lines
from scheduling.models import Job, ModelRevision

MAX_FAULTS = 100
_CANCEL_POLL_SECONDS = 0.1


class ValidationCancelledError(Exception):
    """The job was cancelled before its file had been read to the end."""


def validate_job(job: Job, *, stop_on_cancel: bool = False) -> list[LineError]:
    """The faults that fail the job, or none once it is marked as validated."""
    check_for_cancel: Callable[[], None] = _CancelPoll(job) if stop_on_cancel else lambda: None
    bulk.discard_lines(job)
    checker, loader = LineChecker(job), _Loader(job)
    with open_file(job.input_file) as stream:
        lines = read_lines(stream, file_limits(), on_progress=check_for_cancel)
        with closing(checker.check(lines)) as chunks:
            for chunk in chunks:
                check_for_cancel()
                loader.store(chunk)
                if loader.has_enough_faults:
                    break
    # Chunks are read ahead, so this fault may lie beyond the last that would be listed.
    if checker.fault_of_the_file and not loader.has_enough_faults:
        return [*loader.faults[: MAX_FAULTS - 1], checker.fault_of_the_file]
    if checker.revision is None:
        return loader.faults
    if job.skip_invalid_lines:
        duplicates.skip(job)
    elif faults := loader.faults + duplicates.find(job, MAX_FAULTS):
        return sorted(faults, key=lambda fault: fault.line or 0)[:MAX_FAULTS]
    check_for_cancel()
    _mark_validated(job, checker.revision, forces_lengths=loader.forces_lengths)
    return []


def file_limits() -> FileLimits:
    return FileLimits(
        file_bytes=settings.MAX_FILE_BYTES,
        lines=settings.MAX_FILE_LINES,
        line_bytes=settings.MAX_LINE_BYTES,
    )


class _CancelPoll:
    """Raises when it is called and the job has been cancelled. It is cheap to call often."""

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
        self.faults: list[LineError] = []
        self.forces_lengths = False

    @property
    def has_enough_faults(self) -> bool:
        return len(self.faults) == MAX_FAULTS and not self.job.skip_invalid_lines

    def store(self, chunk: CheckedChunk) -> None:
        self.faults += chunk.faults[: MAX_FAULTS - len(self.faults)]
        self.forces_lengths |= chunk.forces_lengths
        if chunk.requests:
            store_requests(self.job.pk, chunk.requests)
        skipped = chunk.faults if self.job.skip_invalid_lines else []
        bulk.add_outcomes([fault.as_outcome(self.job.pk) for fault in skipped] + chunk.rejections)


def _mark_validated(job: Job, revision: ModelRevision, *, forces_lengths: bool) -> None:
    errors = dict(job.outcomes.values_list("error_code").annotate(Count("pk")))
    runnable = job.requests.aggregate(
        count=Count("*"),
        input=Sum("input_tokens", default=0),
        output=Sum("output_limit", default=0),
        highest=Max("output_limit", default=0),
        longest_input=Max("input_tokens", default=0),
    )
    is_uneven = runnable["highest"] * runnable["count"] > runnable["output"]
    # Under a cap, the dearest request could end the job before any had run.
    if revision.served_model.reorders_requests and is_uneven and job.max_cost_micro_usd is None:
        ordering.start_long_requests_first(job, runnable["count"])
    found = {
        "validated_at": timezone.now(),
        "revision": revision,
        "forces_lengths": forces_lengths,
        "total_requests": runnable["count"] + sum(errors.values()),
        "failed_requests": sum(errors.values()),
        "errors_by_code": errors,
        "open_input_tokens": runnable["input"],
        "open_output_limit": runnable["output"],
        **repeats.mark_repeats(job),
        "highest_limit": runnable["highest"],
        "longest_input": runnable["longest_input"],
    }
    if runnable["count"]:
        measured = Job(tenant_id=job.tenant_id, endpoint=job.endpoint, **found)
        found["lengths"] = asdict(lengths_for(measured))
    Job.objects.filter(pk=job.pk).update(**found)
