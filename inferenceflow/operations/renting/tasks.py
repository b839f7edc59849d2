"""Periodic tasks for providers. Without a provider's key, neither task makes a call."""

from celery import shared_task

from inferenceflow.operations.renting import catalog, supervision
from providers.watchdog import record_scheduled_run


@shared_task(name="renting.watchdog")
def watchdog() -> None:
    if supervision.supervise() is not None:
        record_scheduled_run()


@shared_task(name="renting.refresh_offers")
def refresh_offers() -> None:
    catalog.refresh()
