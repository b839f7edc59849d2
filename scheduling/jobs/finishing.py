"""Finishing a job: writing its result files, setting its final status and closing its hold."""

from collections.abc import Collection, Mapping
from datetime import datetime

from django.db import connection, transaction
from django.utils import timezone

from billing import ledger
from billing.rows import update_rows
from scheduling import bulk, notify
from scheduling.files.results import ResultFile, write_result_files
from scheduling.jobs import rolling, transitions
from scheduling.locks import lock_jobs
from scheduling.models import Job, StoredFile

_NOT_RUN = {
    Job.Stop.CANCELLED: "The batch was cancelled before this request was answered.",
    Job.Stop.EXPIRED: "The batch expired before this request was answered.",
    Job.Stop.MAX_COST: "This request could have taken the batch past its max_cost_usd.",
}
_FINAL_STATUS: dict[str, Job.Status] = {
    Job.Stop.CANCELLED: Job.Status.CANCELLED,
    Job.Stop.EXPIRED: Job.Status.EXPIRED,
}
_END_UNRUN = """
    WITH unrun AS (DELETE FROM scheduling_request WHERE job_id = %s RETURNING *)
    INSERT INTO scheduling_outcome (job_id, line, custom_id, error_code, body)
    SELECT job_id, line, custom_id, %s, %s FROM unrun
"""


def finish_jobs(job_ids: Collection[int]) -> None:
    """Finish finalizing or cancelling jobs: one, or several whose results are small.

    It is safe to repeat after a crash at any point.
    """
    if jobs := _end_unrun_requests(job_ids):
        batches = [job for job in jobs if not job.is_rolling]
        _end_jobs([job.pk for job in jobs], write_result_files(batches))


@transaction.atomic
def _end_unrun_requests(job_ids: Collection[int]) -> list[Job]:
    """Give each request that never ran an outcome. Returns the jobs that have not ended."""
    jobs = [job for job in lock_jobs(job_ids) if job.status in Job.ACTIVE]
    stopped = [job for job in jobs if job.open_requests]
    for job in stopped:
        stop = Job.Stop(job.stop)
        with connection.cursor() as cursor:
            body = bulk.not_run_body(stop, _NOT_RUN[stop])
            cursor.execute(_END_UNRUN, [job.pk, stop.value, body])
            job.count_failure(stop.value, job.open_worst_case, cursor.rowcount)
        job.open_repeats = job.open_repeat_input = job.open_repeat_limit = 0
    update_rows(stopped, Job.TOTALS)
    bulk.discard_shared_rows(*jobs)
    return jobs


@transaction.atomic
def _end_jobs(job_ids: Collection[int], files: Mapping[ResultFile, StoredFile]) -> None:
    jobs, now = lock_jobs(job_ids), timezone.now()
    StoredFile.objects.bulk_create(files.values())
    for job in jobs:
        job.output_file = files.get(ResultFile(job, "output"))
        job.error_file = files.get(ResultFile(job, "error"))
        if job.is_rolling:
            rolling.end_the_rest(job)
    update_rows(jobs, ["output_file_id", "error_file_id"])
    _close_holds(jobs, now)
    statuses = {job: _FINAL_STATUS.get(job.stop, Job.Status.COMPLETED) for job in jobs}
    transitions.end_all(statuses, now)
    notify.wake_dispatcher()  # Another job may be waiting for the released credit.


def _close_holds(jobs: Collection[Job], now: datetime) -> None:
    by_hold = {job.hold_id: job for job in jobs if job.hold_id}
    refunds = {}
    for hold in ledger.lock_holds(by_hold).values():
        job = by_hold[hold.pk]
        overpaid = max(0, hold.captured_micro_usd - job.late_price.cost(job.usage))
        refunds[hold] = overpaid if _is_repriced(job, now) else 0
    ledger.close_all(refunds, memo="Late, so repriced at the cheapest tier")


def _is_repriced(job: Job, now: datetime) -> bool:
    """Whether a batch drops to the cheapest tier: it was late, and never waited for credit."""
    is_late = (job.cancelling_at or now) > job.deadline_at
    return is_late and not (job.waited_for_credit or job.is_rolling)
