"""The control worker's Celery tasks. Each is safe to lose and safe to repeat."""

from celery import shared_task
from django.utils import timezone

from scheduling import background, notify
from scheduling.files.retention import purge_jobs
from scheduling.files.store import purge_files
from scheduling.files.uploads import forget_old_uploads
from scheduling.fleet import samples
from scheduling.forecasting import planning, predictions
from scheduling.forecasting.pools import placing
from scheduling.jobs.stopping import expire_jobs
from scheduling.locks import Lock, try_lock, try_task_lock
from scheduling.media.packs import forget_removed_packs
from scheduling.queues import Queue
from scheduling.singles import sweeping


@shared_task(name=notify.SERVE_QUEUE_TASK)
def serve_queue(queue: str) -> None:
    background.serve_queue(Queue(queue))


@shared_task(name="scheduling.do_chore")
def forward_legacy_task(tenant_id: int, large: bool) -> None:
    """Forward release 0.1.0's task to the job queues: the periodic queue must not work on files."""
    for queue in Queue:
        notify.request_task(queue)


@shared_task(name=notify.SWEEP_TASK)
def sweep() -> None:
    """Expire jobs, remove dead files, and request the work that a lost message or crash left."""
    with try_lock(Lock.PERIODIC, 0) as acquired:
        if acquired:
            expire_jobs()
            sweeping.sweep()
            background.request_due_tasks()
            background.end_cancelled_inputs()
            purge_files()


@shared_task(name="scheduling.purge")
def purge() -> None:
    with try_task_lock("purge") as acquired:
        if acquired:
            purge_jobs()
            forget_old_uploads()
            forget_removed_packs()
            sweeping.purge()


@shared_task(name="scheduling.refresh_forecasts")
def refresh_forecasts() -> None:
    with try_task_lock("refresh_forecasts") as acquired:
        if acquired:
            predictions.refresh_forecasts()


@shared_task(name="scheduling.place_workers")
def place_workers() -> None:
    with try_task_lock("place_workers") as acquired:
        if acquired:
            placing.place_workers(timezone.now())


@shared_task(name="scheduling.prune_telemetry")
def prune_telemetry() -> None:
    samples.prune(timezone.now())


@shared_task(name="scheduling.plan_capacity")
def plan_capacity() -> None:
    planning.refresh_recommendations(timezone.now())
