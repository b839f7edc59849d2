"""Cancel and expiry. One change of status ends every unfinished request, however many."""

from django.db import transaction
from django.utils import timezone

from billing.errors import ConflictError
from scheduling import nudges
from scheduling.execution.transitions import wind_up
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
    wind_up(job, Job.Stop.CANCELLED)
    nudges.wake_dispatcher()


def expire_jobs() -> None:
    overdue = Job.objects.filter(status=Job.Status.IN_PROGRESS, expires_at__lte=timezone.now())
    for job_id in overdue.values_list("pk", flat=True):
        with transaction.atomic():
            for job in lock_running_jobs([job_id]).values():
                wind_up(job, Job.Stop.EXPIRED)
