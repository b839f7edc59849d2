"""What beat runs for providers. Without a provider's key, neither task makes a call."""

from celery import shared_task

from inferenceflow.renting import catalog, supervision


@shared_task(name="renting.watchdog")
def watchdog() -> None:
    supervision.supervise()


@shared_task(name="renting.refresh_offers")
def refresh_offers() -> None:
    catalog.refresh()
