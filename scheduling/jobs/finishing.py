"""Finishing a job: writing its result files, setting its final status and closing its hold."""

from datetime import datetime

from django.db import connection, transaction
from django.utils import timezone

from billing import ledger
from scheduling import bulk, notify
from scheduling.files.results import write_result_files
from scheduling.jobs import transitions
from scheduling.locks import lock_job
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


def finish_job(job_id: int) -> None:
    """Finish a finalizing or cancelling job. Safe to repeat after a crash at any point."""
    job = _end_unrun_requests(job_id)
    if job.status in Job.ACTIVE:
        _end_job(job_id, *write_result_files(job))


@transaction.atomic
def _end_unrun_requests(job_id: int) -> Job:
    job = lock_job(job_id)
    if job.open_requests:
        stop = Job.Stop(job.stop)
        with connection.cursor() as cursor:
            body = bulk.not_run_body(stop, _NOT_RUN[stop])
            cursor.execute(_END_UNRUN, [job.pk, stop.value, body])
            job.count_failure(stop.value, job.open_worst_case, cursor.rowcount)
        job.open_repeats = job.open_repeat_input = job.open_repeat_limit = 0
        job.save(update_fields=Job.TOTALS)
    bulk.discard_shared_rows(job)
    return job


@transaction.atomic
def _end_job(job_id: int, output_file: StoredFile | None, error_file: StoredFile | None) -> None:
    job, now = lock_job(job_id), timezone.now()
    StoredFile.objects.bulk_create(file for file in (output_file, error_file) if file)
    job.output_file, job.error_file = output_file, error_file
    if job.hold_id:
        hold = ledger.lock_holds([job.hold_id])[job.hold_id]
        refund = max(0, hold.captured_micro_usd - job.late_price.cost(job.usage))
        memo = "Late, so repriced at the cheapest tier"
        ledger.close(hold, refund_micro_usd=refund if _is_repriced(job, now) else 0, memo=memo)
    transitions.end(job, _FINAL_STATUS.get(job.stop, Job.Status.COMPLETED), now)
    notify.wake_dispatcher()  # Another job may be waiting for the released credit.


def _is_repriced(job: Job, now: datetime) -> bool:
    """Whether the job drops to the cheapest tier: it was late, and never waited for credit."""
    return (job.cancelling_at or now) > job.deadline_at and not job.waited_for_credit
