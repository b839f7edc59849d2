"""The control worker's tasks. Each is safe to lose and safe to repeat."""

from celery import shared_task
from django.utils import timezone

from scheduling import background, notify
from scheduling.files.retention import purge_jobs
from scheduling.files.store import remove_dead_files
from scheduling.fleet import samples
from scheduling.forecasting import planning, predictions
from scheduling.jobs.stopping import expire_jobs
from scheduling.locks import Lock, try_lock, try_task_lock
from scheduling.queues import Queue


@shared_task(name=notify.SERVE_QUEUE_TASK)
def serve_queue(queue: str) -> None:
    background.serve_queue(Queue(queue))


@shared_task(name="scheduling.do_chore")
def forward_legacy_task(tenant_id: int, large: bool) -> None:
    """Release 0.1.0 sends this to the periodic queue, where no file may be worked on."""
    for queue in Queue:
        notify.request_task(queue)


@shared_task(name=notify.SWEEP_TASK)
def sweep() -> None:
    """Move on whatever a lost message or a crash left standing."""
    with try_lock(Lock.PERIODIC, 0) as acquired:
        if acquired:
            expire_jobs()
            background.request_due_tasks()
            background.end_cancelled_inputs()
            remove_dead_files()


@shared_task(name="scheduling.purge")
def purge() -> None:
    with try_task_lock("purge") as acquired:
        if acquired:
            purge_jobs()


@shared_task(name="scheduling.refresh_forecasts")
def refresh_forecasts() -> None:
    with try_task_lock("refresh_forecasts") as acquired:
        if acquired:
            predictions.refresh_forecasts()


@shared_task(name="scheduling.prune_telemetry")
def prune_telemetry() -> None:
    samples.prune(timezone.now())


@shared_task(name="scheduling.plan_capacity")
def plan_capacity() -> None:
    planning.refresh_recommendations(timezone.now())
