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


@shared_task(name=nudges.CHORES_TASK)
def do_chore(tenant_id: int, large: bool) -> None:
    chores.do_chore(tenant_id, large=large)


@shared_task(name="scheduling.sweep")
def sweep() -> None:
    """Move on whatever a lost message or a crash left standing."""
    with try_lock(Lock.PERIODIC, 0) as ours:
        if ours:
            expire_jobs()
            chores.request_due_chores()
            remove_dead_files()


@shared_task(name="scheduling.purge")
def purge() -> None:
    with alone("purge") as ours:
        if ours:
            purge_jobs()
