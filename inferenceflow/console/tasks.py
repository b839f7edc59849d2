"""The console's Celery tasks. Each is safe to lose and to repeat."""

from celery import shared_task

from inferenceflow.console import background, retention
from scheduling.locks import try_task_lock


@shared_task(name=background.RUN_TASK)
def run_step(tenant_id: int, is_large: bool) -> None:
    background.run_next(tenant_id, is_large)


@shared_task(name="console.sweep")
def sweep() -> None:
    background.request_due_runs()


@shared_task(name="console.purge")
def purge() -> None:
    with try_task_lock("console.purge") as acquired:
        if acquired:
            retention.purge()
