"""The control worker's tasks. Each is safe to lose and safe to repeat."""

from celery import shared_task

from scheduling import chores, nudges
from scheduling.execution.stopping import expire_jobs
from scheduling.files.retention import purge_jobs
from scheduling.files.store import remove_dead_files
from scheduling.fleet import tasks as fleet_tasks  # noqa: F401
from scheduling.forecasting import tasks as forecasting_tasks  # noqa: F401
from scheduling.locks import Lock, try_lock
from scheduling.periodic import alone
from scheduling.queues import Queue


@shared_task(name=nudges.SERVE_QUEUE_TASK)
def serve_queue(queue: str) -> None:
    chores.serve_queue(Queue(queue))


@shared_task(name="scheduling.do_chore")
def do_chore(tenant_id: int, large: bool) -> None:
    """Release 0.1.0 sends this to the periodic queue, where no file may be worked on."""
    for queue in Queue:
        nudges.request_chore(queue)


@shared_task(name=nudges.SWEEP_TASK)
def sweep() -> None:
    """Move on whatever a lost message or a crash left standing."""
    with try_lock(Lock.PERIODIC, 0) as ours:
        if ours:
            expire_jobs()
            chores.request_due_chores()
            chores.end_cancelled_inputs()
            remove_dead_files()


@shared_task(name="scheduling.purge")
def purge() -> None:
    with alone("purge") as ours:
        if ours:
            purge_jobs()
