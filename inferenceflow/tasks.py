"""Periodic tasks of the layers above `scheduling`. Each is safe to lose and to repeat."""

from celery import shared_task
from django.contrib.sessions.backends.db import SessionStore
from django.utils import timezone

from billing import allowances
from inferenceflow.operations import reconciliation
from inferenceflow.webhooks import outbox, sender
from scheduling.locks import try_task_lock


@shared_task(name="inferenceflow.check_books")
def check_books() -> None:
    with try_task_lock("reconciliation") as acquired:
        if acquired:
            reconciliation.reconcile_if_due()


@shared_task(name="inferenceflow.send_webhooks")
def send_webhooks() -> None:
    outbox.relay_events()
    if outbox.due().exists():
        sender.start()


@shared_task(name="inferenceflow.forget_deliveries")
def forget_deliveries() -> None:
    outbox.delete_old_deliveries()


@shared_task(name="inferenceflow.refill_allowances")
def refill_allowances() -> None:
    allowances.refill_all(timezone.now())


@shared_task(name="inferenceflow.forget_sessions")
def forget_sessions() -> None:
    SessionStore.clear_expired()
