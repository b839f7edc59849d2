"""Periodic tasks for providers. Without a provider's key, neither task makes a call."""

from celery import shared_task

from inferenceflow.operations.renting import catalog, supervision
from providers.watchdog import note_scheduled_patrol


@shared_task(name="renting.watchdog")
def watchdog() -> None:
    if supervision.supervise() is not None:
        note_scheduled_patrol()


@shared_task(name="renting.refresh_offers")
def refresh_offers() -> None:
    catalog.refresh()
