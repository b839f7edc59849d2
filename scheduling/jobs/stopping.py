"""Cancelling and expiring jobs. One change of status fences all of a job's unfinished requests."""

from django.db import transaction
from django.utils import timezone

from billing.errors import ConflictError
from scheduling import notify
from scheduling.jobs.transitions import begin_finalizing
from scheduling.locks import lock_job, lock_running_jobs
from scheduling.models import Job


@transaction.atomic
def cancel_job(job_id: int) -> None:
    job = lock_job(job_id)
    if job.status == Job.Status.CANCELLING:
        return
    if job.status not in (Job.Status.VALIDATING, Job.Status.IN_PROGRESS):
        message = f"The batch has nothing left to cancel: its status is {job.status}."
        raise ConflictError(message, code="batch_not_cancellable")
    begin_finalizing(job, Job.Stop.CANCELLED)
    notify.wake_dispatcher()


def expire_jobs() -> None:
    overdue = Job.objects.filter(status=Job.Status.IN_PROGRESS, expires_at__lte=timezone.now())
    for job_id in overdue.values_list("pk", flat=True):
        with transaction.atomic():
            for job in lock_running_jobs([job_id]).values():
                begin_finalizing(job, Job.Stop.EXPIRED)
